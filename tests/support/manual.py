"""The examples in the README and under docs/."""

import doctest
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(
    r"^ *``` *(?P<language>\S*)[^\n]*\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
_OUTPUT = re.compile(
    r"\s*(?P<varies><!-- output varies -->\s*)?```text\n(?P<text>.*?)```", re.DOTALL
)
_SHELLS = ("sh", "bash", "shell", "console")


class Example(NamedTuple):
    """Python source, or the arguments of each `restride` command of a block."""

    code: str | list[list[str]]
    line: int
    output: str | None  # the `text` block that follows it
    output_varies: bool


def examples_of(page):
    text, found = page.read_text("utf-8"), []
    for block in _BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("text")) + 1
        where = f"{page.name}:{line}"
        assert block["language"], f"{where}: name the block's language; `text` is not run"
        if block["language"] in ("python", "py"):
            code = textwrap.dedent(block["text"])
        else:
            code = _commands(block["text"]) if block["language"] in _SHELLS else []
        if code:
            output = _OUTPUT.match(text, block.end())
            shown = (output["text"], bool(output["varies"])) if output else (None, False)
            found.append(Example(code, line, *shown))
    return found


def _commands(script):
    lines = script.replace("\\\n", "").splitlines()
    matches = (re.match(r"\s*(?:\$ )?(?:python3? -m |\S*/)?restride (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


def is_as_shown(printed, shown):
    """As doctest compares: `...` stands for any text, and any run of spaces is like another."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


def commands_in_prose(page):
    """The words after `restride` of each command that stands in a sentence or a table."""
    prose = _BLOCK.sub("", page.read_text("utf-8"))
    return [command.split() for command in re.findall(r"`restride ([a-z-][^`]*)`", prose)]
