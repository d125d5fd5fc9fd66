"""The program's exception, while the job finds out whether a sample or a replica caused it."""

import logging
import traceback

from stayline.errors import BadSampleError, StaylineError

_LONGEST_SUMMARY = 300


def summary_of(error: BaseException) -> str:
    """One line. That of a loader's worker comes after the worker's whole traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and "in DataLoader worker process" in lines[0]:
        text = lines[-1]
    else:
        text = ": ".join([type(error).__name__, *([" ".join(lines)] if lines else [])])
    return "".join(c if c.isprintable() else "?" for c in text[:_LONGEST_SUMMARY])


def is_lasting(error: BaseException) -> bool:
    """Storage and networks come back, and what is no Exception is no fault at all."""
    return isinstance(error, Exception) and not isinstance(error, OSError)


class Failure:
    """The last exception that the present step has kept from the program."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def keep(self, error: Exception) -> None:
        # Its frames may hold the very memory that was short.
        traceback.clear_frames(error.__traceback__)
        self._error = error

    def end_of_step(self, number: int) -> None:
        """The step has committed after all, so the traceback is shown now or never."""
        if self._error is not None:
            error, self._error = self._error, None
            logging.getLogger("stayline").warning(
                "step %d has committed, after this exception:", number, exc_info=error
            )

    def explain(self, stop: StaylineError) -> None:
        """Raises the exception, or `stop` with that as its cause, if that is why the job stops."""
        error = self._error
        if error is not None and isinstance(stop, BadSampleError):
            raise stop from error
        if error is not None and summary_of(error)[: _LONGEST_SUMMARY // 4] in str(stop):
            logging.getLogger("stayline").warning("%s", stop)
            raise error from error.__cause__
