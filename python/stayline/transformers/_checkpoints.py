"""The Trainer's own `checkpoint-N` folders, which appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from stayline._trainers import _sharding
from stayline._trainers._job import Job

_DRAFT = ".saving-"


@contextlib.contextmanager
def in_place_of_theirs(job: Job) -> Iterator[None]:
    """An override would come before any subclass that Stayline's is combined with, and hide its."""
    base: Any = transformers.Trainer
    theirs, base._save_checkpoint = base._save_checkpoint, lambda self, *_, **__: _save(self, job)
    try:
        yield
    finally:
        base._save_checkpoint = theirs


def _save(trainer: Any, job: Job) -> None:
    state, root = trainer.state, trainer.args.output_dir
    trainer.store_flos()
    best = os.path.join(root, f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
    if state.best_global_step == state.global_step or os.path.isdir(best):
        state.best_model_checkpoint = best

    def save() -> None:
        with _sharding.gathered(job, [trainer.model, trainer.optimizer]):
            if job.leads:
                _write(trainer, Path(root))

    job.once("checkpoint", save)


def _write(trainer: Any, root: Path) -> None:
    state, args = trainer.state, trainer.args
    folder = root / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
    for left_by_the_dead in root.glob(f"{_DRAFT}*"):
        shutil.rmtree(left_by_the_dead, ignore_errors=True)
    draft = root / f"{_DRAFT}{state.global_step}-{os.getpid()}"
    trainer.save_model(str(draft), _internal_call=True)
    if not args.save_only_model:
        trainer._save_optimizer_and_scheduler(str(draft))
        trainer._save_scaler(str(draft))
        trainer._save_rng_state(str(draft))
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
    state.save_to_json(str(draft / TRAINER_STATE_NAME))
    # A predecessor may have got this far, the job may have gone back, or a subclass has files here.
    replaced = draft.with_name(f"{draft.name}-replaced")
    if folder.exists():
        for other in (file for file in list(folder.iterdir()) if not (draft / file.name).exists()):
            other.rename(draft / other.name)
        folder.rename(replaced)
    draft.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)
    if args.push_to_hub:
        if trainer.hub_model_id is None:  # Only the first leader has done this.
            trainer.init_hf_repo()
        trainer._push_from_checkpoint(str(folder))
    rotate_checkpoints(
        str(root), args.save_total_limit, state.best_model_checkpoint, use_mtime=True
    )
