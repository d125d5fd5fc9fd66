"""What the package needs of any optimizer."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """It computes the loss again and again within one update, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def keep_dtypes(optimizer: Optimizer, when: Callable[[], bool]) -> None:
    """Optimizer.load_state_dict casts state to its parameter's dtype. An optimizer that keeps
    float32 moments for bfloat16 weights would heal with other bits than its peers have."""
    # One around another, such as a Lookahead, may never have called Optimizer.__init__.
    if "_optimizer_load_state_dict_pre_hooks" not in vars(optimizer):
        return
    loading: list[dict[str, Any]] = []

    def remember(_: Optimizer, state_dict: dict[str, Any]) -> None:
        loading[:] = [state_dict] if when() else []

    def repair(loaded: Optimizer) -> None:
        if not loading:
            return
        saved = loading.pop()
        for theirs, ours in zip(saved["param_groups"], loaded.param_groups, strict=True):
            for index, parameter in zip(theirs["params"], ours["params"], strict=True):
                for key, value in saved["state"].get(index, {}).items():
                    cast = loaded.state[parameter].get(key)
                    if isinstance(value, Tensor) and isinstance(cast, Tensor):
                        loaded.state[parameter][key] = value.to(cast.device)

    optimizer.register_load_state_dict_pre_hook(remember)
    optimizer.register_load_state_dict_post_hook(repair)
