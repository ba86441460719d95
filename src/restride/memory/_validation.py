"""What `Plan.validate` yields."""


class Validation:
    """The verdict on a block, once that has ended. It is true if the block kept to the plan."""

    def __init__(self) -> None:
        self._has_ended = False
        self._found: tuple[int, str] | None = None

    @property
    def is_valid(self) -> bool:
        return self._verdict() is None

    @property
    def departure(self) -> str | None:
        """The first departure in words, with the line of code that made the request."""
        found = self._verdict()
        return found[1] if found else None

    @property
    def index(self) -> int | None:
        """The request that it concerns, which is also an index into `trace.buffers`."""
        found = self._verdict()
        return found[0] if found else None

    def __bool__(self) -> bool:
        return self.is_valid

    def __repr__(self) -> str:
        verdict = (self.departure or "valid") if self._has_ended else "running"
        return f"<Validation: {verdict}>"

    def _verdict(self) -> tuple[int, str] | None:
        if not self._has_ended:
            raise RuntimeError("validate: the block is still running; read the verdict after it")
        return self._found

    def _end(self, departure: tuple[int, str] | None) -> None:
        self._found, self._has_ended = departure, True
