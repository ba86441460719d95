"""What type checkers are told of the frameworks' arrays. Nothing imports this at run time.

An argument is known by a method, and not by its class: a class that is not installed would match
every argument.
"""

from typing import Any, Protocol


class Array(Protocol):
    """Of any framework."""

    @property
    def __dlpack__(self) -> Any: ...


class FromTorch(Protocol):
    @property
    def untyped_storage(self) -> Any: ...


class FromJax(Protocol):
    @property
    def addressable_data(self) -> Any: ...
