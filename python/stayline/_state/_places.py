"""Where a joiner puts a tensor that it does not have yet, such as an optimizer's state. The current
device may be another process's, and is none of the model's if that was only moved `.to(device)`."""

import re
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from stayline._tensors._tree import Spec

_OPTIMIZER_STATE = re.compile(r"\['state'\]\[(\d+)\]")


class Places:
    def __init__(self, modules: Iterable[nn.Module], registered: Iterable[object]) -> None:
        optimizers = (part for part in registered if isinstance(part, Optimizer))
        # As an optimizer's state_dict numbers them. One that is not registered by itself most
        # likely has a module's.
        self._parameters = [[p for g in o.param_groups for p in g["params"]] for o in optimizers]
        self._parameters += [list(module.parameters()) for module in modules]
        gpus = (p.device for parameters in self._parameters for p in parameters if p.is_cuda)
        self._default = next(gpus, torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    def device_for(self, spec: Spec) -> torch.device:
        if not spec.on_gpu:
            return torch.device("cpu")
        if (match := _OPTIMIZER_STATE.search(spec.name)) is None:
            return self._default
        index = int(match[1])
        owners = [p for all_ in self._parameters for p in all_[index : index + 1] if p.is_cuda]
        owners.sort(key=lambda parameter: list(parameter.shape) != spec.shape)
        return owners[0].device if owners else self._default
