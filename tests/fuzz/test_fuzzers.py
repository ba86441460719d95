"""A short, blind run of every fuzzer, so that they keep working without atheris."""

import importlib
from collections import Counter
from pathlib import Path

import pytest

from fuzz import driver

MODULES = sorted(path.stem for path in Path(__file__).parent.glob("*.py"))
FUZZERS = [name for name in MODULES if not name.startswith(("_", "test_", "driver"))]


@pytest.mark.parametrize("name", FUZZERS)
def test_a_fuzzer_finds_nothing_and_reaches_both_outcomes(name):
    fuzzer = importlib.import_module(f"fuzz.{name}")
    count = 300 if name.endswith(("_files", "_models")) else 1000  # those write several files
    accepted = Counter(driver.run(fuzzer, data) for data in driver.mutations(fuzzer, count))
    assert accepted.keys() == {True, False}
    assert min(accepted.values()) >= 10


@pytest.mark.parametrize("message", ["invalid literal; try again", "x.npy is odd"])
def test_an_error_without_a_subject_or_a_cure_is_a_finding(message):
    with pytest.raises(AssertionError, match="unclear"):
        driver.check_refusal(ValueError(message), "x.npy")
