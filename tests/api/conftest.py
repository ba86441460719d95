import importlib

import pytest

import restride as rs


@pytest.fixture
def general(monkeypatch):
    """The public functions, without their native paths."""
    for module, names in {
        "convert": ("convert_if_plain", "copy_if_plain", "copy_tree_if_plain"),
        "stack": ("stack_if_plain", "collate_if_plain"),
        "stacker": ("stack_if_plain",),
        "trees": ("to_if_plain",),
    }.items():
        for name in names:
            home = importlib.import_module(f"restride._api.{module}")
            monkeypatch.setattr(home, name, lambda *arguments: None)
    return rs
