"""Lightning's loops over epochs and batches, with the batches shared out.

A step is taken when Lightning wants its first batch. Once that has committed, each of its rounds
goes through Lightning's own counters, hooks and optimizer, as if it were being computed then.
"""

import math
from collections import deque
from typing import Any, NoReturn

from stayline._tensors._optimizers import parameters_of
from stayline._trainers._job import StateReplaced
from stayline.errors import JobFinished, UnsupportedError
from stayline.lightning import _logged, _order
from stayline.lightning._api import call_hooks, pl, to_device
from stayline.lightning._batches import Round
from stayline.lightning._epoch_starts import as_of_epoch
from stayline.lightning._fit import Fit
from stayline.lightning._validation import ValidationLoop


class _BatchWantedError(Exception):
    pass


class _Fetcher:
    """Lightning's `advance` first sees to what a resume has left to do, and then asks this."""

    fetched = 0

    def __iter__(self) -> "_Fetcher":
        return self

    def __next__(self) -> NoReturn:
        raise _BatchWantedError

    def teardown(self) -> None:
        pass


def install(trainer: Any, fit: Fit | None) -> None:
    """The loops keep what the Trainer has set in them. With None they are Lightning's again."""
    fit_loop = trainer.fit_loop
    loops = (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop)
    for loop, kind in zip(loops, (FitLoop, EpochLoop, ValidationLoop), strict=True):
        loop.__class__, loop.fit = kind.__base__ if fit is None else kind, fit
    if fit is not None:
        fit_loop._combined_loader = None
        fit_loop.epoch_loop.val_loop.loaded_at = None
        fit_loop.epoch_loop.forget_step()


class FitLoop(pl.loops._FitLoop):
    fit: Fit
    _data_fetcher: Any
    _combined_loader: Any
    # The epoch in which this process has made its loader.
    _loaded_at: int

    def setup_data(self) -> None:
        before, fit = self._combined_loader, self.fit
        fit.wants_train_loader = True
        try:
            super().setup_data()
        finally:
            fit.wants_train_loader = False
        if self._combined_loader is before:
            return
        if len(self._combined_loader.flattened) > 1 or self._data_is_by_iterator():
            raise UnsupportedError(
                "training_step must take one batch of one loader; combine several data sets into "
                "one, as with StackDataset, and take `batch` and not `dataloader_iter`"
            )
        self._loaded_at = self.trainer.current_epoch
        self._data_fetcher.teardown()
        self._data_fetcher = _Fetcher()
        is_limited = self.max_batches not in (fit.loader.rounds_per_epoch, float("inf"))
        limit = self._combined_loader.limits[0]
        fit.loader.limit_epochs(int(limit) if is_limited or limit < self.max_batches else None)

    def run(self) -> None:
        self.setup_data()
        if self._combined_loader is None or not self.max_batches:
            return super().run()
        job = self.fit.job
        self.reset()
        self.on_run_start()
        if self.trainer.current_epoch and not self.trainer.ckpt_path:
            _order.begin_at(self.fit.loader, self.trainer.current_epoch)
            _order.note_new_loader(self.fit.loader, self.fit.original)
        self.fit.register()
        job.loop.core.expect_steps(self._expected_steps())
        with job.running():
            is_in_epoch = False
            while not job.loop.finished:
                try:
                    self._run_epochs(is_in_epoch)
                    job.next_step()  # One that is late learns here that the others have gone on.
                    job.finish()
                except StateReplaced:
                    is_in_epoch = self._go_where_the_job_is()
                except JobFinished:
                    if not job.finish_late():
                        raise
        _order.hand_back(self.fit.loader)
        self._restarting = False
        self.on_run_end()

    def on_advance_start(self) -> None:
        if self._should_reload_train_dl:
            self.setup_data()
            _order.note_new_loader(self.fit.loader, self.fit.original)
        with self.fit.epoch_starts.watching():
            super().on_advance_start()

    def _expected_steps(self) -> int:
        """Or 0. Lightning's own estimate would go through the loader again."""
        length = self.max_batches / self.trainer.accumulate_grad_batches
        by_epochs = math.ceil(length) * (self.max_epochs or 0) if math.isfinite(length) else 0
        return min((end for end in (by_epochs, self.max_steps) if end > 0), default=0)

    def _run_epochs(self, is_in_epoch: bool) -> None:
        while is_in_epoch or not self.done:
            if not is_in_epoch:
                self.on_advance_start()
            self.epoch_loop.goes_on, is_in_epoch = is_in_epoch, False
            self.advance()
            self.on_advance_end()
            self.on_iteration_done()

    def _go_where_the_job_is(self) -> bool:
        """Says whether that is inside an epoch."""
        trainer, epoch_loop = self.trainer, self.epoch_loop
        for loop in (self, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        trainer.training, trainer.lightning_module._current_fx_name = True, None
        epoch_loop.forget_step()
        with self.fit.job.alone():
            self._load_as_the_job_has()
            epoch_loop.val_loop.load_as_the_job_has()
        self.fit.epoch_starts.catch_up()
        self.fit.metrics.forget()
        return bool(self.epoch_progress.current.started > self.epoch_progress.current.processed)

    def _load_as_the_job_has(self) -> None:
        """What `train_dataloader` gives may depend on the epoch in which it is called."""
        epoch = self._last_train_dl_reload_epoch
        if self.trainer.reload_dataloaders_every_n_epochs and epoch != self._loaded_at:
            self._combined_loader = None
            with as_of_epoch(self.trainer, epoch):
                self.setup_data()

    def _data_is_by_iterator(self) -> bool:
        return isinstance(self._data_fetcher, pl.loops.fetchers._DataLoaderIterDataFetcher)


class EpochLoop(pl.loops._TrainingEpochLoop):
    fit: Fit
    # The epoch was begun by other replicas, or by this one before it healed.
    goes_on = False

    def forget_step(self) -> None:
        self._rounds: deque[Round] = deque()
        self._last_outputs: dict[str, Any] = {}

    def reset(self) -> None:
        if self.goes_on:
            return
        super().reset()
        self._rounds.clear()
        progress = self.batch_progress
        # A checkpoint from the middle of an accumulation has none of its gradients.
        progress.increment_by(
            -(progress.current.ready % self.fit.loader.rounds), progress.is_last_batch
        )
        self.fit.loader.seek(self.trainer.current_epoch, progress.current.ready)

    def advance(self, data_fetcher: Any) -> None:
        try:
            return super().advance(data_fetcher)
        except _BatchWantedError:
            pass
        if self.trainer.accumulate_grad_batches != self.fit.loader.rounds:
            raise UnsupportedError(
                "accumulate_grad_batches has changed, and the global batch cannot; keep it constant"
            )
        if not self._rounds:
            self._rounds.extend(self.fit.batches.commit_step())
            self._count_rounds_with_no_loss()
        self._play(self._rounds.popleft())

    def _count_rounds_with_no_loss(self) -> None:
        """The step's gradient is a mean over the others. Lightning's has a zero for each."""
        if len(self._rounds) == 1 or self.fit.updates_in_step:
            return
        share = sum(each.loss is not None for each in self._rounds) / len(self._rounds)
        for parameter in parameters_of(self.trainer.optimizers[0]) if share < 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(share)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        is_due = bool(super()._should_check_val_fx(data_fetcher))
        by_the_clock = self.trainer._val_check_time_interval is not None
        return bool(self.fit.job.gather("validation time", is_due)[0]) if by_the_clock else is_due

    def _play(self, played: Round) -> None:
        trainer, progress = self.trainer, self.batch_progress
        connector, index = trainer._logger_connector, self.batch_idx + 1
        progress.is_last_batch = played.is_last
        progress.increment_ready()
        batch, outputs = self._batch_and_outputs(played, index)
        connector.on_batch_start(batch)
        self._apply_effects(played)
        if ends_epoch := any("ends_epoch" in record for record in played.records):
            progress.is_last_batch = True
        else:
            progress.increment_started()
            if (loss := played.loss) is not None:
                loss = (loss / trainer.accumulate_grad_batches).to(trainer.strategy.root_device)
                outputs = {"loss": loss, **outputs}
            if not self.fit.updates_in_step:
                self._update(index, loss)
        progress.increment_processed()
        for interval in ("step", "epoch")[: 1 + self._num_ready_batches_reached()]:
            self.update_lr_schedulers(interval, update_plateau_schedulers=False)
        if ends_epoch:
            raise StopIteration
        call_hooks(trainer, "on_train_batch_end", outputs, batch, index)
        connector.on_batch_end()
        progress.increment_completed()
        connector.update_train_step_metrics()

    def _batch_and_outputs(self, played: Round, index: int) -> tuple[Any, dict[str, Any]]:
        """Those of the whole round if they have travelled, and otherwise the nearest to that."""
        batch, outputs = played.whole("batch"), played.whole("outputs")
        if played.own is not None:
            self._last_outputs = played.own[1]
            return played.own if batch is None or outputs is None else (batch, outputs)
        some = [record for record in played.records if "outputs" in record]
        self._last_outputs = some[0]["outputs"] if some else self._last_outputs
        if batch is None or outputs is None:
            batch, outputs = (
                to_device(self.trainer, self.fit.loader.any_batch()),
                self._last_outputs,
            )
        # The hook may prepare for `on_train_batch_end`, as by starting a timer.
        with self.fit.job.alone(), self.fit.effects.capture():
            call_hooks(self.trainer, "on_train_batch_start", batch, index)
        return batch, outputs

    def _apply_effects(self, played: Round) -> None:
        calls = []
        for i, record in enumerate(played.records):
            effects = record["effects"]
            calls.append((record["samples"], effects.pop("logged", [])))
            if i:
                effects.pop("entries", None)  # Each batch has made those of the round.
            self.fit.effects.apply(effects)
            self.trainer.should_stop |= "stops" in record
        self.fit.effects.apply({"logged": _logged.merged(calls)})

    def _update(self, index: int, loss: Any) -> None:
        optimization, trainer = self.automatic_optimization, self.trainer
        calls = 0

        def closure() -> Any:
            nonlocal calls
            if (calls := calls + 1) > 1:
                raise UnsupportedError(
                    f"{type(trainer.optimizers[0]).__name__} calls its closure twice; give the "
                    "`closure` of its `step` no default, which tells Stayline so"
                )
            if index % trainer.accumulate_grad_batches == 0:
                optimization._on_before_zero_grad(trainer.optimizers[0])
                optimization.optim_progress.optimizer.zero_grad.increment_completed()
            if loss is not None:
                trainer.precision_plugin.post_backward(loss, trainer.lightning_module)
            return loss

        closure() if self._should_accumulate() else optimization._optimizer_step(index, closure)
