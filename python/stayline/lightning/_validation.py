"""Lightning's validation, with the batches shared out and then played back in their order."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from stayline._trainers._job import StateReplaced
from stayline._trainers._reachable import Reachable
from stayline._trainers._validation import CannotShareError, shared_results
from stayline.lightning import _logged, _order
from stayline.lightning._api import call, call_hooks, pl, to_device
from stayline.lightning._epoch_starts import as_of_epoch
from stayline.lightning._fit import Fit


class ValidationLoop(pl.loops._EvaluationLoop):
    fit: Fit
    _combined_loader: Any
    _has_run: bool
    _seen_batches_per_dataloader: dict[int, int]
    # The epoch in which this process has made its loaders.
    loaded_at: float | None

    def setup_data(self) -> None:
        before = self._combined_loader
        super().setup_data()
        if self._combined_loader is not before:
            self.loaded_at = self.trainer.current_epoch

    def load_as_the_job_has(self) -> None:
        """For after a heal. Making them later would start the count of their batches anew."""
        trainer, epoch = self.trainer, self._last_val_dl_reload_epoch
        is_stale = trainer.reload_dataloaders_every_n_epochs and epoch != self.loaded_at
        if epoch >= 0 and (is_stale or self._combined_loader is None):
            self._combined_loader, seen = None, self._seen_batches_per_dataloader
            with as_of_epoch(trainer, epoch):
                trainer.validating = True
                self.setup_data()
                trainer.training = True
            self._seen_batches_per_dataloader = seen

    def run(self) -> list[Any]:
        is_reloaded = self._should_reload_val_dl
        self.setup_data()
        by_iterator = pl.utilities.signature_utils.is_param_in_hook_signature(
            self.trainer.lightning_module.validation_step, "dataloader_iter", explicit=True
        )
        if self.skip or not self.fit.job.is_running or not self._is_sequential or by_iterator:
            return list(super().run())
        is_first = is_reloaded or not (self._has_run or self.trainer.num_sanity_val_steps)
        self._has_run = False
        self._logged_outputs: list[Any] = []
        self.batch_progress.reset_on_run()
        with torch.no_grad():
            self.on_run_start()
            try:
                for number, loader in enumerate(self._combined_loader.flattened):
                    _order.note_validation(self.fit.loader, loader, is_first)
                    self._run_loader(number, loader)
            except StateReplaced:
                self._on_evaluation_model_train()
                self._results.reset(metrics=False)
                raise
            self.on_iteration_done()
            return list(self.on_run_end())

    def _run_loader(self, number: int, loader: Any) -> None:
        limit = self.max_batches[number]
        key = number if self.num_dataloaders > 1 else None
        reachable = Reachable(self.fit.owners)
        measure = partial(self._measure, key)
        results = shared_results(
            self.fit.job, loader, limit, measure, partial(self._check, reachable)
        )
        if results is None:
            self._data_fetcher = pl.loops.fetchers._PrefetchDataFetcher()  # Only its type is read.
            batches: Iterable[Any] = (
                loader if limit == float("inf") else itertools.islice(loader, limit)
            )
            for index, batch in enumerate(batches):
                self._evaluation_step(batch, index, number, None)
        for effects in results or ():
            self._play(number, key, effects)
        self.batch_progress.is_last_batch = number == self.num_dataloaders - 1
        self._store_dataloader_outputs()

    def _check(self, reachable: Reachable) -> None:
        if (name := reachable.changed()) is not None:
            reachable.restore()
            raise CannotShareError(
                f"a batch changes {name}; use self.log or torchmetrics, or append to a list"
            )

    def _measure(self, key: int | None, index: int, batch: Any) -> dict[str, Any]:
        trainer = self.trainer
        with self.fit.effects.capture() as effects:
            batch = to_device(trainer, batch, key or 0)
            arguments = self._build_kwargs(batch, index, key)
            call_hooks(trainer, "on_validation_batch_start", *arguments.values())
            for_step = self._build_step_args_from_hook_kwargs(arguments, "validation_step")
            output = call._call_strategy_hook(trainer, "validation_step", *for_step)
            call_hooks(trainer, "on_validation_batch_end", output, *arguments.values())
        calls = effects.get("logged", [])
        if any(
            logged.batch_size is None and not logged.metric
            for logged in map(_logged.Call._make, calls)
        ):
            effects["logged"] = _logged.merged(
                [(pl.utilities.data.extract_batch_size(batch), calls)]
            )
        return effects

    def _play(self, number: int, key: int | None, effects: dict[str, Any]) -> None:
        connector, seen = self.trainer._logger_connector, self._seen_batches_per_dataloader
        self.batch_progress.increment_by(1)
        connector.on_batch_start(None, key)
        self.fit.effects.apply(effects)
        connector.on_batch_end()
        self._has_run = True
        connector.update_eval_step_metrics(seen[number])
        seen[number] += 1
