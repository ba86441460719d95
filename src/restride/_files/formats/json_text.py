"""JSON that comes from strangers, and goes back to a file."""

import json
from typing import Any

_INDENTED_LEVELS = 5


def parse_json(text: str | bytes) -> dict[str, Any]:
    """A JSON object in which no key is repeated. A ValueError says why not, in a clause."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            # The dict keeps the order, so the two first differ at a repeat.
            keys = [*fields, None]
            repeats.append(next(key for i, (key, _) in enumerate(pairs) if key != keys[i]))
        return fields

    repeats: list[str] = []
    fields = parse_leniently(text, object_pairs_hook=without_repeats)
    if repeats:
        raise ValueError(f"it names {repeats[0][:200]!r} twice")
    return fields


def parse_leniently(text: str | bytes, **hooks: Any) -> dict[str, Any]:
    """As `parse_json`, but the last of a repeated key counts."""
    try:
        fields = json.loads(text, **hooks)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON at line {error.lineno}, column {error.colno}") from None
    except (ValueError, RecursionError):  # bad UTF-8, endless digits or endless nesting
        raise ValueError("it is not JSON that can be read") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return fields


def encode_json(fields: dict[str, Any], path: str) -> bytes:
    try:
        return f"{_spelled(fields, 1)}\n".encode()
    except RecursionError:
        raise ValueError(
            f"{path} would have a field that is nested too deeply; take it out"
        ) from None


def _spelled(value: Any, level: int) -> str:
    """Only the outer objects are indented: all the way down, the text could grow a thousandfold."""
    if not (isinstance(value, dict) and value) or level > _INDENTED_LEVELS:
        return json.dumps(value)
    lines = (f"{'  ' * level}{json.dumps(k)}: {_spelled(v, level + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + "\n" + "  " * (level - 1) + "}"
