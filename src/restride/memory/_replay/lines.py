"""Which line of the user's code made each request.

The allocator hooks cannot look, since PyTorch calls them without the GIL. So a trace function
reads the count of requests at every line.
"""

import bisect
import sys
from types import FrameType
from typing import Any

from restride._core import _native

_LIBRARIES = ("contextlib", "numpy", "restride", "torch")


class Lines:
    """Under a debugger or a coverage tool, which have the trace function, it knows no lines."""

    def __init__(self, session: _native.Session) -> None:
        self._session = session
        self._counts = [0]  # the requests from _counts[i] until _counts[i + 1] came from _lines[i]
        self._lines: list[tuple[str, int] | None] = []
        self._here: tuple[str, int] | None = None
        self._block: FrameType | None = None

    def __enter__(self) -> None:
        if sys.gettrace() is None and (block := _users_frame(sys._getframe())):
            self._block, block.f_trace = block, self._on_event
            self._move_to(block)
            sys.settrace(self._on_call)

    def __exit__(self, *error: object) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if self._block and self._block.f_trace == self._on_event:
            self._block.f_trace = None
        self._block = None
        self._move_to(None)

    def of_request(self, index: int) -> str | None:
        run = bisect.bisect_right(self._counts, index) - 1
        line = self._lines[run] if run < len(self._lines) else None
        return f"{line[0]}:{line[1]}" if line else None

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        return self._on_event if _is_users(frame) else None

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        self._move_to(_users_frame(frame.f_back) if event == "return" else frame)
        return self._on_event

    def _move_to(self, frame: FrameType | None) -> None:
        if (count := self._session.request_count) > self._counts[-1]:
            self._counts.append(count)
            self._lines.append(self._here)
        self._here = (frame.f_code.co_filename, frame.f_lineno) if frame else None


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and not _is_users(frame):
        frame = frame.f_back
    return frame
