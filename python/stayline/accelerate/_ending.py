"""Finishes the job when the program ends, unless what it was to do has not all been done."""

import logging
import sys
from collections.abc import Callable

from torch import nn

from stayline import _core, _runtime
from stayline._trainers._job import Job
from stayline.accelerate._passes import Passes
from stayline.errors import AbortedError, JobFinished, LeftJob, StaylineError

_log = logging.getLogger("stayline")


class Ending:
    """`end` is what a clean exit calls."""

    def __init__(self, job: Job, models: list[nn.Module], end: Callable[[], None]) -> None:
        self._job, self._models, self._end = job, models, end
        self._weights_after_loop: list[int] = []
        self._led_after_loop = False
        _runtime.call_at_exit(self._at_exit)

    def note_end_of_loop(self) -> None:
        self._weights_after_loop = self._weight_versions()
        self._led_after_loop = self._job.loop.info.is_leader

    def finish(self, passes: Passes | None) -> None:
        job = self._job
        _runtime.forget_at_exit(self._at_exit)
        if job.loop.finished:
            return
        if passes is None:
            job.log.set_writing(job.leads)
            return job.manager.shutdown(wait=False)
        passes.close()
        passes.catch_up()
        passes.ended = True
        is_unchanged = self._weights_after_loop == self._weight_versions()
        if passes.has_committed and not any(passes.between_steps(self._who_has_led, [True])):
            job.loop.give_up(None, whole=is_unchanged)
            raise AbortedError(
                "the main process was lost after the last step, and with it what it was to save; "
                "a restart goes through the program's end again"
            )
        job.manager._finish(audit=is_unchanged)

    def _weight_versions(self) -> list[int]:
        return [p._version for model in self._models for p in model.parameters()]

    def _who_has_led(self) -> list[bool]:
        return self._job.gather("end", self._led_after_loop)

    def _at_exit(self) -> None:
        if sys.exc_info()[1] or getattr(sys, "last_value", None) or self._job.has_stopped:
            return
        try:
            self._end()
        except (JobFinished, LeftJob, StaylineError) as error:
            _log.warning("the job was not finished: %s", error)
            _core.replace_success(getattr(error, "_STATUS", 1))
