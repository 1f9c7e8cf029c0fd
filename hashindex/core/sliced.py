"""Long work that is done a slice at a time, within the calls that wait for it.

The work has a thread only to keep its stack. It does not run beside its caller, except up to its
next pause after Ctrl-C. So it takes no core from searches, and a fork or an exit does not find it
inside a library.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

_own = threading.local()


class _Cancelled(BaseException):
    pass


class _Turns:
    """The caller sends a time to stop at, or None to cancel. The work replies when it stops: with
    None, its result or its error.
    """

    def __init__(self) -> None:
        self.deadlines: SimpleQueue[float | None] = SimpleQueue()
        self.replies: SimpleQueue[Any] = SimpleQueue()
        self.deadline = 0.0

    def wait(self) -> None:
        if (deadline := self.deadlines.get()) is None:
            raise _Cancelled
        self.deadline = deadline

    def run(self, work: Callable[[], Any]) -> None:
        _own.turns = self
        try:
            self.wait()
            self.replies.put(work())
        except _Cancelled:
            pass
        except BaseException as error:
            self.replies.put(error)


def pause() -> None:
    """Where sliced work may stop. Any other work goes straight on."""
    if (turns := getattr(_own, "turns", None)) and time.monotonic() >= turns.deadline:
        turns.replies.put(None)
        turns.wait()


class Sliced[T]:
    """Dropping the object cancels the work."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._turns = turns = _Turns()
        self._thread = threading.Thread(
            target=turns.run, name="hashindex", args=(work,), daemon=True, context=copy_context()
        )
        weakref.finalize(self, turns.deadlines.put, None).atexit = False
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        """False in a forked child."""
        return self._thread.is_alive()

    def advance(self, seconds: float) -> T | None:
        """Work until the first pause after so long. Gives the result once there is one."""
        self._turns.deadlines.put(time.monotonic() + seconds)
        try:
            reply = self._turns.replies.get()
        except BaseException:  # Ctrl-C, after which the work must stop too
            self._turns.deadline = 0
            raise
        if isinstance(reply, BaseException):
            raise reply
        return reply
