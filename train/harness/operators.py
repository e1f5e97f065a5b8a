"""Make a function an operator, which the compiler calls as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def operator_library() -> Any:
    """Operators last while this does."""
    return torch.library.Library("slowrun", "FRAGMENT")


def define_operator(name: str, arguments: str, function: Callable[..., None]) -> None:
    """It writes into the arguments that are marked with `!`, and returns nothing."""
    if hasattr(torch.ops.slowrun, name):  # this or another run's trainer has defined it already
        return
    library = operator_library()
    library.define(f"{name}({arguments}) -> ()")
    library.impl(name, function, "CompositeExplicitAutograd")
    library.impl(name, lambda *_: None, "Meta")
