"""What happens to gradients inside a sharded replica, before Gradients sees this shard's pieces.

FSDP computes gradients for the whole parameters that it gathers, and averages them over the shards
as if their samples were equally many and they had all used the same parameters. So each shard's
are weighed first, FSDP is told to send zeros for the unused ones, and after each backward pass the
shards tell each other which those were.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from stayline._gradients._shards import Shards, sharded_units
from stayline._tensors._dtensors import is_dtensor
from stayline.errors import BadArgumentError

# How the running backward pass has reached a parameter on this shard.
_WITHOUT_WEIGHT, _WITH_WEIGHT = 1, 2


class GatheredParameters:
    """Parameters go by their position in `parameters`, which are the sharded ones. `on_gradient`
    is called before FSDP gets each gradient."""

    def __init__(
        self, shards: Shards, parameters: list[Tensor], on_gradient: Callable[[], None]
    ) -> None:
        self._shards = shards
        self._parameters = parameters
        self._on_gradient = on_gradient
        self._gathered: dict[int, Tensor] = {}
        self._hooked: set[Tensor] = set()
        self._names: dict[int, str] = {}
        self._unit_names: list[str] = []
        self._sends_zeros = True
        self._factor = 1
        self._scale = 1.0
        # Since the last backward pass: the units that have run, in order, and what it has reached.
        self._calls: list[int] = []
        self._reached: dict[int, int] = {}

    def add(self, root: nn.Module) -> None:
        position = {parameter: index for index, parameter in enumerate(self._parameters)}
        self._names |= {position[p]: name for name, p in root.named_parameters()}
        names = {module: name for name, module in root.named_modules()}
        for unit in sharded_units(root):
            places = [
                (module._parameters, name, position[parameter])
                for module in unit.modules()
                for name, parameter in module._parameters.items()
                if parameter is not None and is_dtensor(parameter)
            ]
            unit.register_forward_pre_hook(partial(self._enter, len(self._unit_names), places))
            self._unit_names.append(names[unit] or "the root")
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:
                self._sends_zeros = False

    def weigh(self, count: int, own: int) -> int:
        """The next passes are over `count` samples, `own` of them on this shard. Returns the factor
        that makes sums over those samples of the pieces that FSDP will deliver."""
        # Passes that FSDP adds up share the first one's factor, and the rest goes into the scale.
        if not (self._factor and self.unreduced()):
            self._factor = count
        self._scale = own * self._shards.count / (self._factor or 1)
        return self._factor

    def weigh_equally(self) -> None:
        self._factor, self._scale = 1, 1.0

    def unreduced(self) -> bool:
        """FSDP holds gradients, as it does after set_requires_gradient_sync(False)."""
        return any(parameter.grad is not None for parameter in self._gathered.values())

    def discard(self, index: int) -> None:
        if (parameter := self._gathered.get(index)) is not None:
            parameter.grad = None

    def reset(self) -> None:
        self.weigh_equally()
        self._calls, self._reached = [], {}
        for parameter in self._gathered.values():
            parameter.grad = None

    def end_pass(self) -> set[int]:
        """The parameters that the pass has used on any shard's samples. A collective."""
        count = len(self._parameters)
        order = [0] * len(self._unit_names)
        for ordinal, unit in enumerate(self._calls, 1):
            order[unit] += ordinal
        reached = [self._reached.get(index, 0) for index in range(count)]
        self._calls, self._reached = [], {}
        least, most = self._shards.extremes(reached + order)
        ranges = zip(self._unit_names, least[count:], most[count:], strict=True)
        if units := [name for name, low, high in ranges if low != high]:
            raise BadArgumentError(
                f"the shards of a replica have not run the same units in the same order "
                f"({', '.join(units[:4])}), so FSDP has mixed up their parameters; make the module "
                "that chooses among them a unit in their place"
            )
        partly = [name for index, name in self._names.items() if most[index] and not least[index]]
        if partly and not self._sends_zeros:
            raise BadArgumentError(
                f"only some shards have used {partly[0]}, which the FSDP of this PyTorch cannot "
                "reduce; upgrade it, or have the others add 0 * parameter.sum() to the output"
            )
        return {index for index in range(count) if most[index] == _WITH_WEIGHT}

    @torch._disable_dynamo
    def _enter(
        self, unit: int, places: list[tuple[dict[str, Tensor], str, int]], *_: object
    ) -> None:
        """FSDP has just put the unit's gathered parameters in the places of the sharded ones."""
        self._calls.append(unit)
        for parameters, name, index in places:
            parameter = parameters[name]
            if not parameter.requires_grad or parameter is self._parameters[index]:
                continue
            self._gathered[index] = parameter
            if parameter not in self._hooked:
                self._hooked.add(parameter)
                parameter.register_hook(partial(self._weigh_gradient, index))

    @torch._disable_dynamo
    def _weigh_gradient(self, index: int, gradient: Tensor) -> Tensor:
        self._on_gradient()
        self._reached[index] = _WITH_WEIGHT if self._scale else _WITHOUT_WEIGHT
        if self._scale == 1:
            return gradient
        return gradient * self._scale if self._scale else torch.zeros_like(gradient)
