"""Finishes the job when the program ends, unless what it was to do has not all been done."""

import logging
import sys
from collections.abc import Callable
from functools import cached_property, partial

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

    def note_possible_end(self) -> None:
        """For after each pass and each update, since a loop that keeps its iterator ends unseen."""
        self._weights_after_loop = self._versions()
        self._led_after_loop = self._job.loop.info.is_leader

    def finish(self, passes: Passes | None) -> None:
        job = self._job
        _runtime.forget_at_exit(self._at_exit)
        if job.loop.finished:
            return
        if passes is None:
            job.log.set_writing(job.leads)
            return job.manager.shutdown(wait=False)
        weights, has_led = self._weights_after_loop, self._led_after_loop
        passes.close()
        passes.catch_up()
        passes.ended = True
        is_unchanged = weights == self._versions() and not self._has_other_parameters()
        who_has_led = partial(job.gather, "end", has_led)
        if passes.steps.has_committed and not any(passes.between_steps(who_has_led, [True])):
            job.loop.give_up(None, whole=is_unchanged)
            raise AbortedError(
                "the main process was lost after the last step, and with it what it was to save; "
                "a restart goes through the program's end again"
            )
        job.manager._finish(audit=is_unchanged)

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    def _has_other_parameters(self) -> bool:
        """As after merging an adapter. With shards, others stand in for them after a forward."""
        now = [id(parameter) for model in self._models for parameter in model.parameters()]
        return not self._job.is_sharded and now != list(map(id, self._parameters))

    @cached_property
    def _parameters(self) -> list[nn.Parameter]:
        return [parameter for model in self._models for parameter in model.parameters()]

    def _at_exit(self) -> None:
        if sys.exc_info()[1] or getattr(sys, "last_value", None) or self._job.has_stopped:
            return
        try:
            self._end()
        except (JobFinished, LeftJob, StaylineError) as error:
            _log.warning("the job was not finished: %s", error)
            _core.replace_success(getattr(error, "_STATUS", 1))
