"""Restride's own format for traces and plans: JSON with a version, and a list for each field."""

import json
from typing import Any, NamedTuple

from restride.memory._buffers import NONE, Buffers, Column, as_column, optional_offset

VERSION = 1
TRACE, PLAN = FORMATS = ("restride-trace", "restride-plan")


class Content(NamedTuple):
    """What a file holds: a trace, and for a plan its offsets."""

    buffers: Buffers
    details: dict[str, Any]
    offsets: Column | None = None
    lower_bound: int = 0


def encode(content: Content) -> str:
    buffers = content.buffers
    fields: dict[str, Any] = {"id": buffers.ids}
    fields |= {name: getattr(buffers, name).tolist() for name in ("lower", "upper", "size")}
    if (buffers.alignment != 1).any():
        fields["alignment"] = buffers.alignment.tolist()
    for name, column in {"offset": buffers.offset, "hint": buffers.hint}.items():
        if (column != NONE).any():
            fields[name] = [None if value == NONE else value for value in column.tolist()]
    if buffers.gaps:
        fields["gaps"] = [buffers.gaps.get(row, ()) for row in range(len(buffers))]
    document = {"format": TRACE, "version": VERSION, "buffers": fields, "details": content.details}
    if content.offsets is not None:
        offsets = content.offsets.tolist()
        document |= {"format": PLAN, "offsets": offsets, "lower_bound": content.lower_bound}
    return json.dumps(document, separators=(",", ":")) + "\n"


def decode(document: dict[str, Any]) -> Content:
    version = _field(document, "version", int)
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"its format has version {version}, and this release reads up to {VERSION}; "
            "upgrade Restride"
        )
    fields = _field(document, "buffers", dict)
    ids = _field(fields, "id", list)

    def column(name: str, default: int | None = None) -> Any:
        if default is not None and name not in fields:
            return default
        values = _field(fields, name, list)
        if len(values) != len(ids):
            raise ValueError(f"it has {len(ids)} ids but {len(values)} of {name!r}; save it again")
        return [optional_offset(value) for value in values] if default == NONE else values

    buffers = Buffers(
        column("lower"),
        column("upper"),
        column("size"),
        ids=[str(name) for name in ids],
        alignment=column("alignment", 1),
        offset=column("offset", NONE),
        gaps=dict(enumerate(column("gaps"))) if "gaps" in fields else None,
        hint=column("hint", NONE),
    )
    details = _field(document, "details", dict) if "details" in document else {}
    if document["format"] == TRACE:
        return Content(buffers, details)
    offsets = as_column(_field(document, "offsets", list), "offset", len(ids), "buffer {}".format)
    return Content(buffers, details, offsets, _field(document, "lower_bound", int))


def _field(parent: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(parent.get(name), kind):
        raise ValueError(f"its field {name!r} is missing or damaged; save it again")
    return parent[name]
