"""A progress bar on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

_SECONDS_BETWEEN_FRAMES = 0.05


class Advance(Protocol):
    def __call__(self, label: str, done: int, total: int) -> None: ...


def printable(text: str) -> str:
    """`text` with line breaks and escape codes spelled out. File and case names may hold them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@contextmanager
def progress_bar(*, counts_bytes: bool, stays: bool = False) -> Iterator[Advance]:
    """A bar that leaves no trace, and is drawn only on a terminal.

    One that `stays` is drawn in a notebook too, and a log gets its last state.
    """
    if not (sys.stderr and (stays or sys.stderr.isatty())):
        yield lambda label, done, total: None
        return

    # Imported late: it would double the time that a script spends on a small file.
    from rich import progress
    from rich.console import Console

    amounts: list[progress.ProgressColumn] = (
        [progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()]
        if counts_bytes
        else [progress.MofNCompleteColumn(), progress.TimeElapsedColumn()]
    )
    # A notebook redraws a line as a terminal does, and rich's own way there needs ipywidgets.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    with progress.Progress(
        progress.BarColumn(),
        *amounts,
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, force_jupyter=False, force_terminal=is_notebook or None),
        transient=not stays,
        auto_refresh=False,  # a thread that draws would disturb timings
        redirect_stdout=False,
    ) as bar:
        task, shown, next_frame = bar.add_task("", total=None), None, 0.0

        def advance(label: str, done: int, total: int) -> None:
            nonlocal shown, next_frame
            bar.update(task, description=printable(label), completed=done, total=total)
            if label != shown or time.monotonic() >= next_frame:
                shown, next_frame = label, time.monotonic() + _SECONDS_BETWEEN_FRAMES
                bar.refresh()

        yield advance
