"""The methods of torchft's Manager, which ours has too."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed import ReduceOp
from torch.futures import Future

from stayline import _core
from stayline._replica import HasReplica
from stayline._runtime import Duration
from stayline._step._loop import Loop
from stayline._tensors._operands import Operands, reducing
from stayline.errors import BadArgumentError, StaylineError
from stayline.work import Work

_T = TypeVar("_T")


class WorldSizeMode(enum.Enum):
    """With FIXED_WITH_SPARES, replicas beyond `min_replica_size` wait as spares."""

    DYNAMIC = 0
    FIXED_WITH_SPARES = 1


class TorchftMethods(HasReplica):
    """Every Manager has these too, under the names that torchft gives them."""

    _loop: Loop

    def register_state_dict_fn(
        self, key: str, load_state_dict: Callable[[Any], object], state_dict: Callable[[], object]
    ) -> None:
        self._replica.registry.add(key, state_dict, load_state_dict).reshards = True

    def set_state_dict_fns(
        self, load_state_dict: Callable[[Any], object], state_dict: Callable[[], object]
    ) -> None:
        piece = self._replica.registry.add("default", state_dict, load_state_dict, replace=True)
        piece.reshards = True

    def allow_state_dict_read(self) -> None:
        """Does nothing: state is read between steps, on the training thread."""

    disallow_state_dict_read = allow_state_dict_read

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: Duration | None = None
    ) -> None:
        """Opens a step. When it returns, there is a quorum and this replica has healed."""
        self._loop.core.set_shrink_only(shrink_only)
        if not self._loop.training or self._loop.activity.touched:
            self._loop.open()

    def wait_quorum(self) -> None:
        self._loop.open_if_armed()

    def allreduce(
        self, tensor: Tensor, should_quantize: bool = False, reduce_op: Any = ReduceOp.AVG
    ) -> Work:
        """Starts reducing `tensor` in place over the contributors. A failure fails the step.
        `should_quantize` sends 8 bits for each element of a SUM or an AVG of floats, and leaves
        other reductions exact; docs/reference/collectives.md gives the error."""
        use = Operands()
        buffer = use.write(tensor)
        operation = reducing(_core.Operation(_core.Kind.all_reduce, buffer, buffer), reduce_op)
        adds = operation.reduce_op in (_core.ReduceOp.SUM, _core.ReduceOp.AVG)
        operation.quantized = bool(should_quantize) and adds and tensor.is_floating_point()
        return Work(self._loop.submit(operation, by_user=True), use, in_step=True, value=tensor)

    def report_error(self, e: Exception) -> None:
        """Vetoes the open step."""
        self._loop.veto(repr(e))

    def errored(self) -> StaylineError | None:
        """Why the open step, or else the last one, has failed."""
        return self._loop.core.error() if self._loop.is_open else self._loop.reason

    def wrap_future(
        self, fut: "Future[_T]", default: _T, timeout: Duration | None = None
    ) -> "Future[_T]":
        """If `fut` fails, the result is `default`, and the step that is open now is vetoed."""
        self._loop.require_open("wrap_future")
        serial = self._loop.serial

        def recover(done: "Future[_T]") -> _T:
            try:
                return done.value()
            except Exception as error:
                if self._loop.is_open and self._loop.serial == serial:
                    self.report_error(error)
                return default

        return fut.then(recover)

    def should_commit(self, timeout: Duration | None = None) -> bool:
        """Votes, and closes the step. Apply it if and only if this is true."""
        if self._loop.activity.scoped:
            raise BadArgumentError("`with step:` votes by itself; read step.committed after it")
        return self._loop.vote()

    def current_step(self) -> int:
        """Training steps that the job has committed, as far as this replica knows."""
        return self._loop.tell_number()

    def batches_committed(self) -> int:
        """The contributors of all those steps, added up."""
        self._loop.open_if_armed()
        return self._loop.batches

    def num_participants(self) -> int:
        """The contributors to the open step, or else to the last one."""
        self._loop.open_if_armed()
        return len(self._loop.info.contributors)

    def participating_rank(self) -> int | None:
        if not self.is_participating():
            return None
        return self._loop.info.contributors.index(self._loop.info.rank)

    def is_participating(self) -> bool:
        self._loop.open_if_armed()
        return self._loop.info.contributes

    def state_dict(self) -> dict[str, int]:
        """The counters, for a checkpoint of your own."""
        return {"step": self._loop.number, "batches_committed": self._loop.batches}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """For before the first step, along with the rest of that checkpoint."""
        self._replica.load_counters(state_dict["step"], state_dict["batches_committed"])
