"""Reads a pickle as data. Nothing that it names is imported or called.

Python's own unpickler can be kept from importing, but not from allocating what a pickle asks for,
or from overflowing the C stack on a deeply nested key.
"""

import pickletools
import warnings
from collections.abc import Callable
from typing import Any, BinaryIO

_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
}
_NEW: dict[str, Callable[[], Any]] = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "NEWFALSE": bool,
    "NEWTRUE": lambda: True,
}
_KEYS = (str, int, float, bool, type(None))


class RefusedError(Exception):
    """The pickle is sound, but holds what is not read here. The message follows "it"."""


def read_pickle(
    stream: BinaryIO, find: Callable[[str, str], Any], load_id: Callable[[Any], Any]
) -> Any:
    """`find` says what stands for a name. Only the functions that it returns are ever called.

    `load_id` says what stands for a persistent id. A ValueError means that the pickle is damaged.
    """
    machine = _Machine(find, load_id)
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in old strings
            for opcode, argument, _ in pickletools.genops(stream):
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError, ValueError):
        raise ValueError("its pickle cannot be read") from None


class _Machine:
    def __init__(self, find: Callable[[str, str], Any], load_id: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._find, self._load_id = find, load_id

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name in _VALUES:
            stack.append(argument)
            return
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else _key(argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._take(self._marks.pop())))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(len(stack) - int(name[-1]))))
            case "REDUCE":
                function, arguments = self._take(len(stack) - 2)
                stack.append(function(*tuple.__iter__(arguments)))
            case "BINPERSID":
                stack.append(self._load_id(stack.pop()))
            case "GLOBAL":
                stack.append(self._find(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._find(*map(str.__str__, self._take(len(stack) - 2))))
            case "APPEND" | "APPENDS":
                items = self._take(len(stack) - 1 if name == "APPEND" else self._marks.pop())
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(len(stack) - 2 if name == "SETITEM" else self._marks.pop())
                dict.update(stack[-1], checked_pairs(zip(items[::2], items[1::2], strict=True)))
            case "BUILD":  # a state dict's attributes, such as the versions of its modules
                stack.pop()
                dict.keys(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _NEW:
                stack.append(_NEW[name]())
            case _:
                raise RefusedError(f"uses the pickle instruction {name}")

    def _take(self, first: int) -> list[Any]:
        if not 0 <= first <= len(self.stack):
            raise IndexError
        items = self.stack[first:]
        del self.stack[first:]
        return items


def checked_pairs(pairs: Any) -> list[tuple[Any, Any]]:
    return [(_key(key), value) for key, value in pairs]


def _key(key: Any) -> Any:
    if type(key) not in _KEYS:
        raise RefusedError("has a dict whose keys are neither text nor numbers")
    if type(key) is int and key.bit_length() > 64:  # many could share a hash, at quadratic cost
        raise RefusedError("has a key of more than 64 bits")
    return key
