import shlex
from typing import NamedTuple

import pytest

from restride._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refusal(self, status=1):
        """The message, once it is known to be one line with a cause and a cure."""
        assert (self.status, self.out) == (status, "")
        (line,) = self.err.splitlines()
        assert line.startswith("restride")
        assert "; " in line
        return line


def _words(line):
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = ""  # Windows' paths have backslashes
    return list(words)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `restride LINE` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: Outcome(main(_words(line)), *capsys.readouterr())
