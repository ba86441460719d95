"""Records the public API and the command's flags in public_api.json.

Usage: python tests/public_api.py [--allow-breaking]

Each entry is one promise: a name, a parameter or a flag, with the facts that callers rely on.
"""

import argparse
import ast
import inspect
import json
import re
import sys
import textwrap
import typing
from pathlib import Path

SNAPSHOT = Path(__file__).with_suffix(".json")

_PROTOCOLS = re.compile(
    r"__(array.*|cuda_.*|dlpack.*|await|call|contains|enter|exit|getitem|iter|len|next|setitem)__"
)
# In reach, but not in the manual: how results are built, and the columns behind `Trace.buffers`.
_UNPROMISED = re.compile(r"restride\.(Timing|Comparison)\(|returned Buffers\.(?!__)")
# Losing one of these facts breaks no caller, and gaining it may.
_DEMANDS = {"required"}
# Gaining one of these breaks no caller, and losing it may.
_OFFERS = {"position", "keyword", "default", "writable"}


def describe_package(package, also_returned=()):
    """Its `__all__`, and the classes of the package that those names return."""
    promises, returned, seen = {}, [*also_returned], set()

    def is_ours(thing):
        return getattr(thing, "__module__", "").partition(".")[0] == package.__name__

    def note_classes(annotation, module):
        if isinstance(annotation, str):
            found = (vars(module).get(word) for word in re.findall(r"\w+", annotation))
            returned.extend(filter(inspect.isclass, found))
        elif typing.get_origin(annotation):
            for argument in typing.get_args(annotation):
                note_classes(argument, module)
        elif inspect.isclass(annotation):
            returned.append(annotation)

    def add_function(name, function, kind, bound=0):
        promises[name] = {"kind": kind}
        promises.update(_parameters(name, function, bound))
        note_classes(inspect.signature(function).return_annotation, inspect.getmodule(function))

    def add_class(name, cls, is_exported):
        seen.add(cls)
        promises[name] = {"kind": "class"}
        for base in filter(is_ours, reversed(cls.__mro__)):
            for attribute in filter(_is_public, _instance_attributes(base)):
                promises[f"{name}.{attribute}"] = {"kind": "attribute"}
                note_classes(inspect.get_annotations(base).get(attribute), inspect.getmodule(base))
        for position, field in enumerate(getattr(cls, "_fields", ())):
            promises[f"{name}.{field}"] = {"kind": "attribute", "position": position}
        # Others' Python bases count too: Mapping gives `keys`.
        for member in filter(_is_public, dir(cls)):
            value, path = inspect.getattr_static(cls, member), f"{name}.{member}"
            if isinstance(value, property):
                promises[path] = {"kind": "attribute"} | ({"writable": True} if value.fset else {})
                note_classes(
                    value.fget.__annotations__.get("return"), inspect.getmodule(value.fget)
                )
            elif isinstance(value, classmethod | staticmethod):
                add_function(path, getattr(cls, member), "class method")
            elif inspect.isfunction(value) and is_ours(value):
                add_function(path, value, "method", bound=1)
            elif not hasattr(tuple, member) or inspect.isfunction(value):
                promises.setdefault(path, {"kind": "method" if callable(value) else "attribute"})
        if is_exported and any(map(inspect.isfunction, (cls.__init__, cls.__new__))):
            promises.update(_parameters(name, cls, 0))

    def add_module(module):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if inspect.ismodule(value):
                promises[name] = {"kind": "module"}
                add_module(value)
            elif inspect.isclass(value):
                add_class(name, value, is_exported=True)
            else:
                add_function(name, value, "function")

    add_module(package)
    for cls in returned:  # which grows meanwhile
        if is_ours(cls) and cls not in seen:
            add_class(f"returned {cls.__name__}", cls, is_exported=False)
    return promises


def _is_public(name):
    return not name.startswith("_") or _PROTOCOLS.fullmatch(name)


def _instance_attributes(cls):
    names = set(inspect.get_annotations(cls))
    initialiser = vars(cls).get("__init__")
    if inspect.isfunction(initialiser) and Path(initialiser.__code__.co_filename).is_file():
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(initialiser)))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
    return names


def _parameters(name, function, bound):
    for position, parameter in enumerate(
        list(inspect.signature(function).parameters.values())[bound:]
    ):
        kind, facts = parameter.kind, {}
        if kind is parameter.VAR_POSITIONAL:
            yield f"{name}(*)", {"position": position}
        elif kind is not parameter.VAR_KEYWORD:
            if kind is not parameter.KEYWORD_ONLY:
                facts["position"] = position
            if kind is not parameter.POSITIONAL_ONLY:
                facts["keyword"] = True
            if parameter.default is parameter.empty:
                facts["required"] = True
            else:
                facts["default"] = repr(parameter.default)
            yield f"{name}({parameter.name})", facts | _choices(parameter.annotation)
        elif typing.get_origin(parameter.annotation) is typing.Unpack:
            (keywords,) = typing.get_args(parameter.annotation)
            for keyword, annotation in keywords.__annotations__.items():
                yield f"{name}({keyword})", {"keyword": True} | _choices(annotation)
        else:
            yield f"{name}(**)", {}


def _choices(annotation):
    def literals(annotation):
        arguments = typing.get_args(annotation)
        if typing.get_origin(annotation) is typing.Literal:
            return list(arguments)
        return [value for argument in arguments for value in literals(argument)]

    return {"choices": sorted(found)} if (found := literals(annotation)) else {}


def describe_command(parser, name):
    promises = {name: {"kind": "command"}}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                promises |= describe_command(subparser, f"{name} {word}")
            continue
        facts = {"values": 1 if action.nargs is None else action.nargs}
        if action.required and action.nargs not in ("?", "*"):
            facts["required"] = True
        elif action.default != argparse.SUPPRESS:
            facts["default"] = repr(action.default)
        if action.choices:
            facts["choices"] = sorted(map(str, action.choices))
        for spelling in action.option_strings or [f"#{positionals.index(action) + 1}"]:
            promises[f"{name}({spelling})"] = facts
    return promises


def describe_restride():
    import restride
    from restride._cli import _build_parser
    from restride.memory._replay.arenas import Replay
    from restride.memory._validation import Validation

    found = describe_package(restride, also_returned=[Replay, Validation])
    found |= describe_command(_build_parser(), "$ restride")
    return {name: facts for name, facts in found.items() if not _UNPROMISED.match(name)}


def breaks(old, new):
    """What code that was written against `old` may trip over in `new`."""
    found = [f"{name} is gone" for name in old.keys() - new.keys()]
    for name, facts in new.items():
        if name in old:
            found += [
                f"{name}: {fact} was {old[name].get(fact)} and is now {facts.get(fact)}"
                for fact in old[name].keys() | facts.keys()
                if not _is_compatible(fact, old[name].get(fact), facts.get(fact))
            ]
        elif facts.get("required") and name.partition("(")[0] in old:
            found.append(f"{name} is new and required")
    return sorted(found)


def _is_compatible(fact, old, new):
    if fact == "choices":
        return new is None or (old is not None and set(old) <= set(new))
    if fact == "values" and (old, new) in {(1, "?"), (1, "+"), (1, "*"), ("?", "*"), ("+", "*")}:
        return True
    return old == new or (fact in _DEMANDS and new is None) or (fact in _OFFERS and old is None)


def record(promises, path, allow_breaking=False):
    if (
        path.exists()
        and not allow_breaking
        and (found := breaks(json.loads(path.read_text()), promises))
    ):
        sys.exit("\n".join([*found, "Nothing recorded. Restore these, or pass --allow-breaking."]))
    lines = (f"{json.dumps(name)}: {json.dumps(promises[name])}" for name in sorted(promises))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--allow-breaking", action="store_true", help="even if callers would break")
    record(describe_restride(), SNAPSHOT, parser.parse_args().allow_breaking)
