"""The plain attributes that a trainer has set on its model, as to switch on a feature for the last scores."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from harness.errors import UserError

Attributes = dict[tuple[str, str], Any]  # by the module's name and their own


def plain_attributes(model: nn.Module) -> Attributes:
    """What no state dict holds, less the kernels and what every module has."""
    left_out = {"kernels", *vars(nn.Module())}
    found = {}
    for prefix, module in model.named_modules():
        unsaved_buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | unsaved_buffers).items():
            if name not in left_out:
                found[prefix, name] = value
    return found


def changes_in_place(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


class Switches:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.saved_names = set(model.state_dict())
        self.at_first = plain_attributes(model)
        self.versions = {key: changes_in_place(value) for key, value in self.at_first.items()}

    def is_as_at_first(self, key: tuple[str, str], value: Any) -> bool:
        return key in self.at_first and value is self.at_first[key] and changes_in_place(value) == self.versions[key]

    def changed(self) -> Attributes:
        if other_names := self.saved_names ^ set(self.model.state_dict()):
            raise UserError(
                f"it scores a model to which {min(other_names)} was added, or from which it was removed, so that model "
                "can be neither checked nor loaded. Make every module in __init__, and switch with a buffer"
            )
        now = plain_attributes(self.model)
        return {key: value for key, value in now.items() if not self.is_as_at_first(key, value)}


def set_attributes(model: nn.Module, attributes: Attributes) -> None:
    modules = dict(model.named_modules())
    for (prefix, name), value in attributes.items():
        if prefix in modules:
            setattr(modules[prefix], name, value)
