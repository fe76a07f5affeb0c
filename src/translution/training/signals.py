"""Holding Ctrl-C and SIGTERM back until the run has been saved."""

import signal
import threading
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved a checkpoint."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    """While entered, SIGINT and SIGTERM only set `number`.

    A second signal does no more than the first: `timeout` and schedulers often send two.
    """

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self.number != 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: object) -> None:
        self.number = number
