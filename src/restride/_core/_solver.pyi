from collections.abc import Callable

import numpy as np
import numpy.typing as npt

class Planner:
    def __init__(self, items: npt.NDArray[np.int64], uses: npt.NDArray[np.int64]) -> None:
        """Makes a first plan. Rows of `items` are (size, alignment, pin, hint), with -1 for none.

        Rows of `uses` are (item, lower, upper, start, stop), sorted by item and time. None is
        empty, every item has one, and pinned items do not collide.
        """
    def run(
        self, enough: int, known_bound: int, seconds: float, report: Callable[[int, int], object]
    ) -> None:
        """Improves it to the height `enough`, or to the least if that is -1. Call it once.

        `report(height, lower_bound)` is called ten times a second. The plan outlasts an exception.
        """
    def copy_offsets(self, out: npt.NDArray[np.int64]) -> None: ...
    @property
    def lower_bound(self) -> int: ...
