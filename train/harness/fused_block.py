"""Run a layer with fused norms, while its code is what those kernels compute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.fused_norms import AddAndNorm, MixAndNorm, define_norm_operators
from harness.gradient_sums import diverted, gradient_sum_of
from harness.kernels import Kernels, compile_with
from harness.layers import norm
from harness.same_code import Names, attribute_at, match_method


class BlockPattern(nn.Module):
    """The code that `fused_forward` equals. It is never run. Change one only with the other."""

    def forward(
        self: Any, x: Tensor, embedded: Tensor, early: Any, cos: Tensor, sin: Tensor, gain: Tensor, window: Any
    ) -> Tensor:
        x = self.mix(x, embedded, early)
        u = norm(x).to(self.dtype)
        x = x + F.dropout(self.attn(u, embedded, cos, sin, gain, window), self.dropout, self.training)
        u = norm(x).to(self.dtype)
        x = x + F.dropout(self.mlp(u), self.mlp_dropout, self.training)
        return x

    def mix(self: Any, x: Tensor, embedded: Tensor, early: Tensor | None) -> Tensor:
        if self.skip is not None and early is not None:
            x = x + self.skip * early
        if self.keep is not None and self.blend is not None:
            x = self.keep * x + self.blend * embedded
        return x


def fusable_names(block: nn.Module) -> Names | None:
    """The block's own names for BlockPattern's; None if its code is another."""
    in_forward = match_method(block, "forward", BlockPattern.forward)
    if in_forward is None:
        return None
    in_mix = match_method(block, in_forward["mix"], BlockPattern.mix)
    return None if in_mix is None else in_forward | in_mix


def mixes_by_single_factors(block: nn.Module, names: Names) -> bool:
    keep, blend, skip = (attribute_at(block, names[name]) for name in ("keep", "blend", "skip"))
    factors = [keep, blend] if skip is None else [keep, blend, skip]
    return all(isinstance(factor, Tensor) and factor.dim() == 0 for factor in factors)


def has_fusable_block(model: nn.Module) -> bool:
    return any(fusable_names(block) for block in model.modules())


def why_no_fused_norms(model: nn.Module) -> str:
    """Empty if some layer of the model can take them."""
    matched = [(block, names) for block in model.modules() if (names := fusable_names(block))]
    if not matched:
        return "cannot follow your edit of Block.forward, Block.mix or norm"
    if not any(mixes_by_single_factors(block, names) for block, names in matched):
        return "is for layers that mix in the embedding"
    return ""


def plain_forward(block: nn.Module, x: Tensor, *inputs: Any) -> Tensor:
    return block(x, *(diverted(other) if isinstance(other, Tensor) else other for other in inputs))


def fused_forward(
    names: Names, block: nn.Module, x: Tensor, embedded: Tensor, early: Tensor | None, *for_attention: Any
) -> Tensor:
    own = {name: attribute_at(block, path) for name, path in names.items() if name != "mix"}
    has_like_terms = all(term is None or (term.shape, term.dtype) == (x.shape, x.dtype) for term in (embedded, early))
    has_hooks = block._forward_pre_hooks or block._forward_hooks or block._backward_pre_hooks or block._backward_hooks
    if has_hooks or not (mixes_by_single_factors(block, names) and has_like_terms and x.dtype == own["dtype"]):
        return plain_forward(block, x, embedded, early, *for_attention)

    factors = [own["keep"], own["blend"]]
    if own["skip"] is not None and early is not None:
        factors.append(own["keep"] * own["skip"])
        early = early.contiguous()
    else:
        early = None
    x = x.contiguous().view_as(x)  # it may be one of the other two, and the compiler takes no tensor twice
    stream, u, scales = MixAndNorm.apply(
        x, embedded.contiguous(), early, torch.stack(factors), gradient_sum_of(embedded)
    )
    branch = own["attn"](u, diverted(embedded), *for_attention).expand_as(x).contiguous()

    drops = own["training"] and own["dropout"] > 0
    seed = torch.randint(2**62, (1,), device=x.device) if drops else None
    x, u = AddAndNorm.apply(stream, u, scales, branch, seed, float(own["dropout"]))
    return x + F.dropout(own["mlp"](u), own["mlp_dropout"], own["training"])


def block_forward(block: nn.Module, kernels: Kernels) -> Callable[..., Tensor]:
    """What runs for each block of this one's class. It takes the block, and then the block's arguments."""
    if kernels.fused_norms and (names := fusable_names(block)):
        define_norm_operators()
        return compile_with(kernels, lambda *inputs: fused_forward(names, *inputs))
    if kernels.compile or kernels.fused_sums:
        return compile_with(kernels, plain_forward)
    return type(block).__call__
