"""Shares out an evaluation's batches, and plays their predictions to the Trainer's own loop."""

import contextlib
from collections.abc import Iterator, Sized
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.state import GradientState
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.trainer_pt_utils import find_batch_size

from stayline._trainers._effects import Effects, Lists
from stayline._trainers._job import Job
from stayline._trainers._validation import shared_results
from stayline.transformers._callbacks import is_in_callback


class _Playback:
    """Stands for the loader. Accelerate reads its two attributes to trim the last batch."""

    def __init__(self, loader: Any, results: list[Any], effects: Effects) -> None:
        self._effects = effects
        self.dataset, self._results = getattr(loader, "dataset", None), results
        self.end_of_dataloader, self.remainder = False, -1
        if isinstance(loader, DataLoaderDispatcher) and results:
            self.remainder = find_batch_size(results[-1][0]) or -1
        elif isinstance(loader, DataLoaderShard) and isinstance(self.dataset, Sized):
            whole = loader._drop_last
            self.remainder = -1 if whole else len(self.dataset) % (loader.total_batch_size or 1)
        self.prediction: Any = None

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Any]:
        GradientState()._add_dataloader(self)
        try:
            for i, (inputs, prediction, changes) in enumerate(self._results, 1):
                self._effects.apply(changes)
                self.prediction = prediction
                self.end_of_dataloader = i == len(self._results)
                yield inputs
        finally:
            GradientState()._remove_dataloader(self)


@contextlib.contextmanager
def shared(trainer: Any, job: Job | None, loader: Any, *arguments: Any) -> Iterator[Any]:
    """Gives the loader for Trainer.evaluation_loop. `arguments` are prediction_step's last two."""
    if isinstance(loader, DataLoaderDispatcher):
        # It would wait for the main process to send it the batches of a stream.
        loader.state = SimpleNamespace(process_index=0, num_processes=1, device=trainer.args.device)
    # batch_eval_metrics is there to keep few predictions in memory, and these are all of them.
    if job is None or not job.is_running or trainer.args.batch_eval_metrics:
        yield loader
        return
    trainer.model.eval()
    if callable(to_eval := getattr(trainer.optimizer, "eval", None)):
        to_eval()
    trainer.callback_handler.eval_dataloader = loader
    effects = Effects(lists=Lists([trainer], with_new=False))
    predict = partial(_predict, trainer, effects, *arguments)
    # What the leader runs for a callback must not be taken for the others' next evaluation.
    what = "a callback's evaluation" if is_in_callback() else "evaluation"
    original = getattr(loader, "base_dataloader", loader)
    results = shared_results(job, original, float("inf"), predict, what=what)
    if results is None:
        yield loader
        return
    playback, preprocess = (
        _Playback(loader, results, effects),
        trainer.preprocess_logits_for_metrics,
    )
    trainer.preprocess_logits_for_metrics = None
    trainer.prediction_step = lambda *_, **__: playback.prediction
    try:
        yield playback
    finally:
        trainer.preprocess_logits_for_metrics = preprocess
        del trainer.prediction_step


def _predict(
    trainer: Any, effects: Effects, loss_only: bool, ignore_keys: Any, _: int, inputs: Any
) -> Any:
    """Returns what stands for the inputs, the loss, logits and labels, and the other effects."""
    name = getattr(trainer.model, "main_input_name", "input_ids")
    wanted = "inputs" in trainer.args.include_for_metrics
    stand_in = {name: inputs[name] if wanted else torch.empty(find_batch_size(inputs) or 0, 0)}
    with effects.capture() as changes:
        loss, logits, labels = trainer.prediction_step(
            trainer.model, inputs, loss_only, ignore_keys=ignore_keys
        )
    if logits is not None and trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    return *tree_map_only(Tensor, Tensor.cpu, (stand_in, (loss, logits, labels))), changes
