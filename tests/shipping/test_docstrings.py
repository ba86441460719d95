"""Every public function explains its parameters, result and errors, with an example that runs.

An example starts in an empty folder, with `np` and `rs` imported.
"""

import doctest
import inspect
import re
import typing

import numpy as np
import pytest
from support.engines import tuned
from support.manual import ROOT

import restride as rs

griffe = pytest.importorskip("griffe")


def exported():
    for module in (rs, rs.memory):
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", thing


def functions():
    """The exported functions and classes, and the methods that those classes get from Restride."""
    for name, thing in exported():
        yield name, thing
        for member, method in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            is_ours = str(getattr(method, "__module__", "")).startswith("restride")
            if is_ours and inspect.isroutine(method) and not member.startswith("_"):
                yield f"{name}.{member}", method


def parameters_of(function):
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "self":
            yield parameter.name
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            yield from typing.get_args(parameter.annotation)[0].__annotations__


def gaps_in(function, may_raise=True):
    docstring = griffe.Docstring(inspect.getdoc(function) or "")
    sections = {part.kind.value: part.value for part in docstring.parse("numpy", warnings=False)}
    entries = [*sections.get("parameters", ()), *sections.get("other parameters", ())]
    described = {entry.name.lstrip("*") for entry in entries if entry.description}
    needed = {"text", "examples"}
    if inspect.isclass(function) and not entries:
        expected = set()  # users get it from a function, and never call it
    else:
        expected = set(parameters_of(function))
        needed |= {"raises"} if may_raise else set()
    if not inspect.isclass(function) and "yields" not in sections:
        result = inspect.signature(function).return_annotation
        needed |= set() if result in (None, "None") else {"returns"}
    return [
        *(f"no entry for {name}" for name in sorted(expected - described)),
        *(f"{name} is no parameter" for name in sorted(described - expected)),
        *(f"no {kind} section" for kind in sorted(needed - sections.keys())),
    ]


def run_examples(name, function):
    names = {"np": np, "rs": rs}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(function) or "", names, name, None, 0)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with tuned(threads=rs.get_num_threads()):  # which undoes an example's set_num_threads
        runner.run(test, out=report.append)
    assert not report, "".join(report)


FUNCTIONS = dict(functions())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_is_whole(name):
    function = FUNCTIONS[name]
    takes_arguments = inspect.isclass(function) or any(parameters_of(function))
    assert not gaps_in(function, may_raise=takes_arguments)
    assert "+SKIP" not in inspect.getdoc(function)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name, FUNCTIONS[name])


def test_the_reference_has_every_name_once():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(r"^::: (restride(?:\.[^\W_]\w*)+)$", text, re.MULTILINE)
    assert sorted(listed) == sorted(name for name, _ in exported())


def test_gaps_and_wrong_examples_are_found():
    def halve(x, exactly=False) -> float:
        """Half of x.

        Parameters
        ----------
        x
            A number.
        y
            Gone.

        Examples
        --------
        >>> 4 / 2
        3.0
        """

    assert gaps_in(halve) == [
        "no entry for exactly",
        "y is no parameter",
        "no raises section",
        "no returns section",
    ]
    with pytest.raises(AssertionError, match="Expected"):
        run_examples("halve", halve)
