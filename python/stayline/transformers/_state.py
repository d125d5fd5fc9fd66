"""All that a Trainer changes as it trains, besides the model, its optimizer and its scheduler."""

import json
import time
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from stayline._trainers._attributes import attributes_of, numbered
from stayline.transformers._callbacks import is_reporter

# The other fields of TrainerState follow from the arguments, or from who leads.
_OF_THE_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_OF_THE_TRAINER = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen", "_seconds_trained"),
)


class _History:
    """The log's entries as a tensor of text, since plain values may have only 16 MiB in all."""

    def __init__(self) -> None:
        self._count, self._text = 0, torch.empty(0, dtype=torch.uint8)

    def encode(self, entries: list[dict[str, Any]]) -> Tensor:
        if len(entries) < self._count:
            self._count, self._text = 0, self._text[:0]
        if new := entries[self._count :]:
            lines = "".join(json.dumps(entry, default=_plain) + "\n" for entry in new)
            added = torch.frombuffer(bytearray(lines.encode()), dtype=torch.uint8)
            self._count, self._text = len(entries), torch.cat([self._text, added])
        return self._text

    def decode(self, text: Tensor) -> list[dict[str, Any]]:
        entries = [json.loads(line) for line in text.numpy().tobytes().splitlines()]
        self._count, self._text = len(entries), text
        return entries


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class TrainerState:
    def __init__(self, trainer: Any, callbacks: list[Any]) -> None:
        self._trainer = trainer
        self._history = _History()
        self._folders = [c for c in callbacks if hasattr(c, "logging_dir") and is_reporter(c)]
        self.callbacks = numbered([c for c in callbacks if not is_reporter(c)])
        self._attributes = attributes_of(self.callbacks, trainer.model, lambda *_: False)

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": {name: getattr(state, name) for name in _OF_THE_STATE},
            "max_steps": state.max_steps,
            "history": self._history.encode(state.log_history),
            "control": asdict(trainer.control),
            "sums": {name: getattr(trainer, name) for name in _OF_THE_TRAINER},
            "folders": [callback.logging_dir for callback in self._folders],
            "attributes": self._attributes.save(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, state = self._trainer, self._trainer.state
        vars(state).update(saved["state"], log_history=self._history.decode(saved["history"]))
        vars(trainer.control).update(saved["control"])
        # A job may be resumed to train for longer.
        stopped_early = (
            trainer.control.should_training_stop and state.global_step < saved["max_steps"]
        )
        trainer.control.should_training_stop = stopped_early or state.global_step >= state.max_steps
        vars(trainer).update(saved["sums"])
        trainer._start_time = time.time() - trainer._seconds_trained
        for callback, folder in zip(self._folders, saved["folders"], strict=False):
            callback.logging_dir = folder
        self._attributes.load(saved["attributes"])
