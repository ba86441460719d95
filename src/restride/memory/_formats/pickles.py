"""Reads the lists, dicts, strings and numbers of a pickle that may be damaged or hostile."""

import io
import pickle
import pickletools
import re
from typing import Any, NoReturn

# Runs of common opcodes that need no attention. Stepping through them would take far longer.
_HARMLESS = re.compile(
    rb"(?:[(\]}Naesu\x88\x89\x94]|[Khq].|M..|[Jj].{4}|G.{8}|[\x8a\x8c](?:%b)){0,4096}"
    % b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256)),
    re.DOTALL,
)
# Hashing a nested tuple can overflow the C stack or never end, so every tuple becomes None.
_STAND_INS = {
    "TUPLE": pickle.POP_MARK + pickle.NONE,
    "FROZENSET": pickle.POP_MARK + pickle.NONE,
    **{f"TUPLE{count}": pickle.POP * count + pickle.NONE for count in (1, 2, 3)},
    "FRAME": b"",  # the lengths change
}


class _PlainUnpickler(pickle.Unpickler):
    """A pickle runs code only through the classes and functions that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module[:60]}.{name[:60]}, which could run code")


def plain_values(data: bytes) -> Any:
    """ValueError with the cause, for anything else."""
    try:
        return _PlainUnpickler(io.BytesIO(_screened(data))).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(str(error)[:200] or "it is damaged") from None


def _screened(data: bytes) -> bytes:
    """The same pickle in one frame, without what would make the unpickler crash or fill memory."""
    source, kept = io.BytesIO(data), io.BytesIO()
    while True:
        while (run := _HARMLESS.match(data, source.tell())) and run[0]:
            kept.write(run[0])
            source.seek(run.end())
        start = source.tell()
        opcode, argument, _ = next(pickletools.genops(source))  # which checks stated lengths
        # The unpickler fills a table up to the index.
        if opcode.name.endswith("PUT") and int(argument or 0) > start:
            raise ValueError(f"it is damaged at byte {start:,}")
        kept.write(_STAND_INS.get(opcode.name, data[start : source.tell()]))
        if opcode.name == "STOP":
            return pickle.FRAME + kept.tell().to_bytes(8, "little") + kept.getvalue()
