"""What a trainer and its program see in the place of the DataLoader that has been taken over."""

from collections.abc import Iterator
from typing import Any

from stayline.torch_loader import TorchLoader


class LoaderView:
    """Its length is in the batches that one process would have. All else is the original's."""

    def __init__(self, original: Any, loader: TorchLoader) -> None:
        self._original, self.loader = original, loader

    def __len__(self) -> int:
        if (rounds := self.loader.rounds_per_epoch) is None:
            raise TypeError("the stream has no length")
        return rounds

    def __iter__(self) -> Iterator[Any]:
        yield from self._original

    def __getattr__(self, name: str) -> Any:
        # A trainer would save the original's position, which does not move.
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._original, name)
