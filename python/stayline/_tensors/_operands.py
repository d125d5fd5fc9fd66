"""From PyTorch's tensors and operators to the library's buffers and operations."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils.dlpack import to_dlpack

from stayline import _core
from stayline.errors import UnsupportedError

_OPERATORS = {getattr(ReduceOp, op.name): op for op in _core.ReduceOp}


def buffer_of(tensor: Tensor) -> _core.Buffer:
    """The memory of a contiguous tensor, as it will be after all that the current stream holds."""
    stream = 0
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
    elif not tensor.is_cpu:
        raise UnsupportedError(f"a tensor is on {tensor.device}; only cpu and cuda will do")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnsupportedError(f"a {type(tensor).__name__} has no memory of its own to send")
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return _core.Buffer.from_dlpack(to_dlpack(tensor), stream)


def all_reduce_of(
    tensor: Tensor, op: _core.ReduceOp, output: Tensor | None = None
) -> _core.Operation:
    """For the package's own tensors, which are contiguous. By default it is in place."""
    buffer = buffer_of(tensor)
    result = buffer if output is None or output is tensor else buffer_of(output)
    operation = _core.Operation(_core.Kind.all_reduce, buffer, result)
    operation.reduce_op = op
    return operation


def reducing(operation: _core.Operation, op: Any) -> _core.Operation:
    """Gives `operation` an operator of torch.distributed's, in either of its two types."""
    operation.reduce_op = _OPERATORS[getattr(op, "op", op)]
    if operation.reduce_op is _core.ReduceOp.PREMUL_SUM:
        operation.scale = float(op.__getstate__()[1])
    return operation


class Operands:
    """The tensors of one operation. One that is sparse or not contiguous goes by way of a copy."""

    __slots__ = ("copies", "gpu", "outputs")

    def __init__(self) -> None:
        self.outputs: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.gpu: torch.device | None = None

    def read(self, tensor: Tensor) -> _core.Buffer:
        return buffer_of(self._plain(tensor))

    def write(self, tensor: Tensor) -> _core.Buffer:
        """The buffer starts with the tensor's values, so it may be the input too."""
        plain = self._plain(tensor)
        self.outputs.append(tensor)
        if plain is not tensor:
            self.copies.append((tensor, plain))
        return buffer_of(plain)

    def read_all(self, tensors: Iterable[Tensor]) -> list[_core.Buffer]:
        return [self.read(tensor) for tensor in tensors]

    def write_all(self, tensors: Iterable[Tensor]) -> list[_core.Buffer]:
        return [self.write(tensor) for tensor in tensors]

    def copy_back(self) -> None:
        """For when the operation is over. Afterwards the outputs are good on any stream."""
        with torch.inference_mode():
            for tensor, plain in self.copies:
                if not tensor.is_sparse:
                    tensor.copy_(plain)
                    continue
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(plain.to_sparse(tensor.sparse_dim()))
        if self.gpu is not None:
            torch.cuda.current_stream(self.gpu).synchronize()
        self.copies = []

    def _plain(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            self.gpu = tensor.device
        if tensor.is_sparse:
            return tensor.detach().to_dense()
        if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return tensor.detach().resolve_conj().resolve_neg().contiguous()
