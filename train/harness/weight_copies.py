"""Cast the layers' matrices once for several micro-batches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from harness.code_scan import bypasses_autograd
from harness.model import Model
from harness.optimizer import Optimizer
from harness.parameters import ONLY_MULTIPLIED, has_tag, is_hooked


class WeightCopies:
    """The layers' large matrices in the activations' precision, to stand in for them over several micro-batches."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.places: list[tuple[nn.Module, str, Tensor]] = []  # a module, an attribute, and its parameter
        self.copies: dict[Tensor, nn.Parameter] = {}
        if not model.kernels.weight_copies or bypasses_autograd(type(model)):
            return
        in_layers = dict.fromkeys(module for block in model.layer_calls() for module in block.modules())
        attributes = [(module, *named) for module in in_layers for named in module.named_parameters(recurse=False)]
        for module, name, p in attributes:
            if has_tag(p, ONLY_MULTIPLIED) and p.requires_grad and not is_hooked(p):
                self.places.append((module, name, p))
                self.copies[p] = nn.Parameter(torch.empty_like(p, dtype=model.dtype))
                self.copies[p].gradient_sum = getattr(p, "gradient_sum", None)  # type: ignore[attr-defined]
                self.copies[p].register_post_accumulate_grad_hook(functools.partial(self.pass_gradient_on, p))

    def pass_gradient_on(self, p: Any, its_copy: Tensor) -> None:
        if its_copy.grad is not None:
            p.grad.add_(its_copy.grad)
        its_copy.grad = None
        self.optimizer.on_gradient(p)

    def originals(self, ids: set[int]) -> set[int]:
        return ids | {id(p) for p, its_copy in self.copies.items() if id(its_copy) in ids}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The copies are made afresh each time, so whatever changed the weights in between takes effect."""
        try:
            for module, name, p in self.places:
                self.copies[p].data.copy_(p.detach())
                self.copies[p].requires_grad_(p.requires_grad)  # an edit may freeze it for some steps
                self.copies[p].grad = None  # a pass that ran out of memory may have left one
                setattr(module, name, self.copies[p])
            trainable = {p: p.requires_grad for p in self.copies}
            versions = [its_copy._version for its_copy in self.copies.values()]
            yield
        finally:
            for module, name, p in self.places:
                setattr(module, name, p)
        for _, _, p in self.places:
            if self.copies[p].requires_grad != trainable[p]:  # the pass itself has frozen or released it
                p.requires_grad_(not trainable[p])
        if versions != [its_copy._version for its_copy in self.copies.values()]:
            self.places = []  # a constraint changes the weights in place, and would be lost. Warming up shows that
