"""Triton kernels for the two residual sums of a layer, each with the norm that follows it.

One program takes one token. They spare passes over the activations in ways that the compiler does not find:

- The mixed stream is never written. It is its normed self over the norm's scale, to the same precision.
- Dropout's mask is never written. The backward pass draws it again from the seed.
- The embedding's gradient is added to its sum, and the scales' are taken, while the stream's is in registers.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.layers import NORM_EPSILON
from harness.operators import define_operator

tl: Any = None  # triton.language, once `jitted` has imported it; a CPU build of torch comes without


@functools.cache
def jitted(kernel: Callable[..., None]) -> Any:
    global tl
    tl = importlib.import_module("triton.language")
    return importlib.import_module("triton").jit(kernel)


def for_each_token(kernel: Callable[..., None], x: Tensor, *others: Any) -> None:
    """Launch a kernel with one program for each row of x, which is [B, T, D]."""
    width = x.size(-1)
    block = max(16, 2 ** (width - 1).bit_length())
    warps = min(16, max(1, block // 256))  # 8 values a thread make one load of 16 bytes
    jitted(kernel)[(x.numel() // width,)](x, *others, width, block, num_warps=warps)


def mix_kernel(
    x: tl.tensor,
    embedded: tl.tensor,
    early: tl.tensor,
    factors: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    epsilon: float,
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    stream = tl.load(factors) * tl.load(x + at, inside, 0.0).to(tl.float32)
    stream += tl.load(factors + 1) * tl.load(embedded + at, inside, 0.0).to(tl.float32)
    if early is not None:
        stream += tl.load(factors + 2) * tl.load(early + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(stream * stream) / width + epsilon)
    tl.store(normed + at, stream * scale, inside)
    tl.store(scales + token, scale)


def mix_backward_kernel(
    x: tl.tensor,
    embedded: tl.tensor,
    early: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    stream_grad: tl.tensor,
    normed_grad: tl.tensor,
    x_grad: tl.tensor,
    embedded_sum: tl.tensor,
    early_grad: tl.tensor,
    factor_grads: tl.tensor,  # [factors, tokens]
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    tokens = tl.num_programs(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    # The factors' gradients need the terms, so the norm is worked out from them and not read.
    its_x = tl.load(x + at, inside, 0.0).to(tl.float32)
    its_embedded = tl.load(embedded + at, inside, 0.0).to(tl.float32)
    stream = tl.load(factors) * its_x + tl.load(factors + 1) * its_embedded
    if early is not None:
        its_early = tl.load(early + at, inside, 0.0).to(tl.float32)
        stream += tl.load(factors + 2) * its_early
    scale = tl.load(scales + token)
    u = stream * scale

    u_grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
    grad = tl.load(stream_grad + at, inside, 0.0).to(tl.float32)
    grad += scale * (u_grad - u * (tl.sum(u_grad * u) / width))

    so_far = tl.load(embedded_sum + at, inside, 0.0).to(tl.float32)
    tl.store(x_grad + at, tl.load(factors) * grad, inside)
    tl.store(embedded_sum + at, so_far + tl.load(factors + 1) * grad, inside)
    tl.store(factor_grads + token, tl.sum(grad * its_x))
    tl.store(factor_grads + tokens + token, tl.sum(grad * its_embedded))
    if early is not None:
        tl.store(early_grad + at, tl.load(factors + 2) * grad, inside)
        tl.store(factor_grads + 2 * tokens + token, tl.sum(grad * its_early))


def add_kernel(
    branch: tl.tensor,
    last_normed: tl.tensor,
    last_scales: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    dropout: float,
    epsilon: float,
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    added = tl.load(branch + at, inside, 0.0).to(tl.float32)
    if seed is not None:  # one round of Philox gives four numbers
        a, b, c, d = tl.rand4x(tl.load(seed), token * (block // 4) + tl.arange(0, block // 4))
        drawn = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
        added = tl.where(drawn >= dropout, added * (1 / (1 - dropout)), 0.0)
    stream = tl.load(last_normed + at, inside, 0.0).to(tl.float32) * (1 / tl.load(last_scales + token)) + added
    scale = tl.rsqrt(tl.sum(stream * stream) / width + epsilon)
    tl.store(total + at, stream, inside)
    tl.store(normed + at, stream * scale, inside)
    tl.store(scales + token, scale)


def add_backward_kernel(
    normed: tl.tensor,
    scales: tl.tensor,
    seed: tl.tensor,
    total_grad: tl.tensor,
    normed_grad: tl.tensor,
    stream_grad: tl.tensor,
    branch_grad: tl.tensor,
    dropout: float,
    width: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    inside = tl.arange(0, block) < width
    at = token.to(tl.int64) * width + tl.arange(0, block)

    u = tl.load(normed + at, inside, 0.0).to(tl.float32)
    u_grad = tl.load(normed_grad + at, inside, 0.0).to(tl.float32)
    grad = tl.load(total_grad + at, inside, 0.0).to(tl.float32)
    grad += tl.load(scales + token) * (u_grad - u * (tl.sum(u_grad * u) / width))
    tl.store(stream_grad + at, grad, inside)
    if seed is not None:  # as in add_kernel
        a, b, c, d = tl.rand4x(tl.load(seed), token * (block // 4) + tl.arange(0, block // 4))
        drawn = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
        tl.store(branch_grad + at, tl.where(drawn >= dropout, grad * (1 / (1 - dropout)), 0.0), inside)


def define_norm_operators() -> None:
    mixed = "Tensor x, Tensor embedded, Tensor? early, Tensor factors"
    define_operator(
        "mix",
        f"{mixed}, Tensor(a!) normed, Tensor(b!) scales, float epsilon",
        functools.partial(for_each_token, mix_kernel),
    )
    define_operator(
        "mix_backward",
        f"{mixed}, Tensor scales, Tensor stream_grad, Tensor normed_grad, "
        "Tensor(a!) x_grad, Tensor(b!) embedded_sum, Tensor(c!)? early_grad, Tensor(d!) factor_grads",
        functools.partial(for_each_token, mix_backward_kernel),
    )
    define_operator(
        "add",
        "Tensor branch, Tensor last_normed, Tensor last_scales, Tensor? seed, "
        "Tensor(a!) total, Tensor(b!) normed, Tensor(c!) scales, float dropout, float epsilon",
        functools.partial(for_each_token, add_kernel),
    )
    define_operator(
        "add_backward",
        "Tensor normed, Tensor scales, Tensor? seed, Tensor total_grad, Tensor normed_grad, "
        "Tensor(a!) stream_grad, Tensor(b!)? branch_grad, float dropout",
        functools.partial(for_each_token, add_backward_kernel),
    )


class MixAndNorm(torch.autograd.Function):
    """The stream factors[0] * x + factors[1] * embedded + factors[2] * early, as its norm and that norm's scales.

    The first result holds no values. It stands for the stream in autograd's graph, to bring its gradient here.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, embedded: Tensor, early: Tensor | None, factors: Tensor, embedded_sum: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        normed = torch.empty_like(x)
        scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
        torch.ops.slowrun.mix(x, embedded, early, factors, normed, scales, NORM_EPSILON)
        ctx.save_for_backward(x, embedded, early, factors, scales)
        ctx.embedded_sum = embedded_sum
        ctx.mark_non_differentiable(scales)
        return x.new_zeros(()).expand(x.shape), normed, scales

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, embedded, early, factors, scales = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        embedded_grad = torch.zeros_like(x) if ctx.embedded_sum is None else None
        early_grad = None if early is None else torch.empty_like(x)
        factor_grads = scales.new_empty(len(factors), scales.numel())
        embedded_sum = ctx.embedded_sum if embedded_grad is None else embedded_grad
        given = (x, embedded, early, factors, scales, upstream[0].contiguous(), upstream[1].contiguous())
        torch.ops.slowrun.mix_backward(*given, x_grad, embedded_sum, early_grad, factor_grads)
        return x_grad, embedded_grad, early_grad, factor_grads.sum(1), None


class AddAndNorm(torch.autograd.Function):
    """stream + dropout(branch), and its norm. The stream is given as MixAndNorm's three results."""

    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        last_normed: Tensor,
        last_scales: Tensor,
        branch: Tensor,
        seed: Tensor | None,
        dropout: float,
    ) -> tuple[Tensor, Tensor]:
        total = torch.empty_like(last_normed)
        normed = torch.empty_like(last_normed)
        scales = torch.empty_like(last_scales)
        torch.ops.slowrun.add(branch, last_normed, last_scales, seed, total, normed, scales, dropout, NORM_EPSILON)
        ctx.save_for_backward(normed, scales, seed)
        ctx.dropout = dropout
        return total, normed

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        normed, scales, seed = ctx.saved_tensors
        total_grad, normed_grad = (grad.contiguous() for grad in upstream)
        stream_grad = torch.empty_like(normed)
        branch_grad = None if seed is None else torch.empty_like(normed)
        torch.ops.slowrun.add_backward(
            normed, scales, seed, total_grad, normed_grad, stream_grad, branch_grad, ctx.dropout
        )
        return stream_grad, None, None, stream_grad if branch_grad is None else branch_grad, None, None
