"""The methods that torch.distributed calls on a group, each turned into one operation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stayline._core import Kind, Operation
from stayline._tensors._operands import Operands, buffer_of, reducing
from stayline.errors import BadArgumentError
from stayline.work import Work

Tensors = Sequence[Tensor]


def _only(tensors: Tensor | Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise BadArgumentError(f"expected one tensor on each rank, and got {len(tensors)}")
    return tensors[0]


def _per_rank(nested: Sequence[Any]) -> Tensors:
    """PyTorch puts a list with a tensor for each rank into another, which is empty if unused."""
    return nested[0] if nested and not isinstance(nested[0], Tensor) else nested


def operator_in(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _counts(tensor: Tensor, rows: Sequence[int]) -> list[int]:
    row = math.prod(tensor.shape[1:]) * (2 if tensor.is_complex() else 1)
    if any(count < 0 for count in rows):
        raise BadArgumentError(f"the split sizes {list(rows)} include a negative one")
    return [count * row for count in rows]


class Collectives:
    """`opts` is PyTorch's options object, or just the operator or the root, or None. The arguments
    have the names that torchft gives them."""

    def _run(self, operation: Operation, operands: Operands, opts: Any) -> Work:
        raise NotImplementedError

    def _run_all(self, operations: list[Operation], operands: Operands, opts: Any) -> Work:
        whole = operations[0] if len(operations) == 1 else Operation.batch(operations)
        return self._run(whole, operands, opts)

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None, *, op: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts if op is None else op)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        use, op = Operands(), operator_in(opts)
        operations = [
            reducing(Operation(Kind.all_reduce, buffer, buffer), op)
            for buffer in use.write_all(tensors)
        ]
        return self._run_all(operations, use, opts)

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> Work:
        use = Operands()
        buffer = use.write(_only(tensors))
        operation = Operation(Kind.reduce, buffer, buffer, root=_root(opts))
        return self._run(reducing(operation, getattr(opts, "reduceOp", operator_in(op))), use, opts)

    def broadcast(self, tensor_list: Tensor | Tensors, opts: Any = None, *, root: int = 0) -> Work:
        use = Operands()
        buffer = use.write(_only(tensor_list))
        operation = Operation(Kind.broadcast, buffer, buffer, root=_root(opts) or root)
        return self._run(operation, use, opts)

    def allgather(
        self, output_tensors: Sequence[Any], input_tensor: Tensor | Tensors, opts: Any = None
    ) -> Work:
        use = Operands()
        parts = use.write_all(_per_rank(output_tensors))
        operation = Operation(Kind.all_gather, use.read(_only(input_tensor)), outputs=parts)
        return self._run(operation, use, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        use = Operands()
        operations = [
            Operation(Kind.all_gather, use.read(input), outputs=use.write_all(by_rank))
            for input, *by_rank in zip(inputs, *outputs, strict=True)
        ]
        return self._run_all(operations, use, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> Work:
        use = Operands()
        operations = [
            Operation(Kind.all_gather, use.read(input), outputs=[use.write(output)])
            for output, input in zip(output_tensors, input_tensors, strict=True)
        ]
        return self._run_all(operations, use, opts)

    def gather(self, outputs: Sequence[Any], inputs: Tensor | Tensors, opts: Any = None) -> Work:
        use = Operands()
        parts = use.write_all(_per_rank(outputs))
        operation = Operation(Kind.gather, use.read(_only(inputs)), outputs=parts, root=_root(opts))
        return self._run(operation, use, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.gather([output], input, opts)

    def scatter(self, outputs: Tensor | Tensors, inputs: Sequence[Any], opts: Any = None) -> Work:
        use = Operands()
        parts, output = use.read_all(_per_rank(inputs)), use.write(_only(outputs))
        operation = Operation(Kind.scatter, inputs=parts, output=output, root=_root(opts))
        return self._run(operation, use, opts)

    def reduce_scatter(
        self, output_tensors: Tensor | Tensors, input_tensors: Sequence[Any], opts: Any = None
    ) -> Work:
        use = Operands()
        parts, output = use.read_all(_per_rank(input_tensors)), use.write(_only(output_tensors))
        operation = Operation(Kind.reduce_scatter, inputs=parts, output=output)
        return self._run(reducing(operation, operator_in(opts)), use, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> Work:
        use, op = Operands(), operator_in(opts)
        operations = [
            reducing(Operation(Kind.reduce_scatter, inputs=[use.read(i)], output=use.write(o)), op)
            for o, i in zip(output_tensors, input_tensors, strict=True)
        ]
        return self._run_all(operations, use, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        use = Operands()
        operation = Operation(
            Kind.all_to_all, inputs=use.read_all(inputs), outputs=use.write_all(outputs)
        )
        return self._run(operation, use, opts)

    def all_to_all_single(
        self,
        output_buffer: Tensor,
        input_buffer: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        use = Operands()
        operation = Operation(
            Kind.all_to_all,
            inputs=[use.read(input_buffer)],
            outputs=[use.write(output_buffer)],
            input_counts=_counts(input_buffer, input_split_sizes),
            output_counts=_counts(output_buffer, output_split_sizes),
        )
        return self._run(operation, use, opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._run(Operation(Kind.barrier), Operands(), opts)

    def send(self, tensors: Tensor | Tensors, dst_rank: int, tag: int = 0) -> Work:
        use = Operands()
        operation = Operation(Kind.send, use.read(_only(tensors)), root=dst_rank, tag=tag)
        return self._run(operation, use, None)

    def recv(self, tensors: Tensor | Tensors, src_rank: int, tag: int = 0) -> Work:
        use = Operands()
        operation = Operation(Kind.recv, output=use.write(_only(tensors)), root=src_rank, tag=tag)
        work = self._run(operation, use, None)
        work.sender = src_rank
        return work

    def recv_anysource(self, tensors: Tensor | Tensors, tag: int = 0) -> Work:
        use, sender = Operands(), torch.full((), -1, dtype=torch.int32, device="cpu")
        operation = Operation.recv_from_any(use.write(_only(tensors)), buffer_of(sender), tag)
        work = self._run(operation, use, None)
        work.sender = sender
        return work

    # The names up to PyTorch 2.12.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
