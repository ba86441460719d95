"""The arenas of one plan or planned step, and the counts of a run in one."""

from restride._core import _native

_MOST_IDLE = 16


class Arenas:
    """Lends an arena to each run, so that runs on several threads do not take each other's places.

    That is for speed alone: the native core checks every place that it hands out.
    """

    def __init__(self) -> None:
        self._idle: list[_native.Arena] = []  # `pop` and `append` are atomic

    def take(self, size: int, operation: str) -> _native.Arena:
        try:
            arena = self._idle.pop()
            if arena.size == size:
                return arena
            del arena  # before its successor is mapped
        except IndexError:
            pass
        try:
            return _native.Arena(size)
        except MemoryError:
            raise MemoryError(
                f"{operation}: the system refused an arena of {size:,} bytes; "
                "free memory, or plan a smaller step"
            ) from None

    def put_back(self, arena: _native.Arena) -> None:
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(arena)


class Replay:
    """Where the requests of one replay went, in numbers and in bytes."""

    def __init__(self, session: _native.Session) -> None:
        self._session = session

    @property
    def hits(self) -> int:
        """Temporaries that were served as planned."""
        return self._session.counts()[0]

    @property
    def hit_bytes(self) -> int:
        return self._session.counts()[1]

    @property
    def misses(self) -> int:
        """Requests that went to the host pool against the plan, other threads' included."""
        return sum(self._session.counts()[4::2])

    @property
    def miss_bytes(self) -> int:
        return sum(self._session.counts()[5::2])

    def __repr__(self) -> str:
        results, result_bytes = self._session.counts()[2:4]
        return (
            f"<Replay: {self.hits:,} hits ({self.hit_bytes:,} bytes), "
            f"{self.misses:,} misses ({self.miss_bytes:,} bytes), "
            f"{results:,} results ({result_bytes:,} bytes)>"
        )
