"""A hook must be there before the first pass. One that a pass adds could not be told from a late switch, or undone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from harness.errors import UserError

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
HOOK_OPTIONS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")


def count_hooks(model: nn.Module) -> int:
    return sum(len(getattr(module, table)) for module in model.modules() for table in HOOK_TABLES)


@contextlib.contextmanager
def without_new_hooks(model: nn.Module) -> Iterator[None]:
    before = count_hooks(model)
    yield
    if count_hooks(model) > before:
        raise UserError(
            "a training pass leaves a new hook on a module, which warming up would add too early, or twice: "
            "register it in an __init__, and let the hook itself decide when to act"
        )
