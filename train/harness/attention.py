"""Causal attention within a sliding window, by any of several kernels.

Shapes: B rows, T tokens in a row, H heads, and E values in a head.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import inspect
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.errors import UserError, first_line
from harness.kernels import Kernels


def load_cudnn() -> Callable[..., Tensor]:
    """cuDNN's attention, from nvidia-cudnn-frontend. The import registers an operator that has a backward pass."""
    importlib.import_module("cudnn.sdpa.fwd.torch_op")

    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        left = window + 1 if window + 1 < q.size(1) else -1  # cuDNN counts the token itself; -1 is no limit
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, H, T, E]
        scale = q.size(-1) ** -0.5
        out, _ = torch.ops.cudnn.sdpa_fwd(q, k, v, scale, is_causal=True, window_left=left)
        return out.transpose(1, 2)

    return attention


FA3_ON_THE_HUB = "kernels-community/flash-attn3"


def load_fa3() -> Callable[..., Tensor]:
    """FlashAttention 3, as the package `kernels` has it in the hub's cache. Set-up fetches it, and a job never does."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    fa3 = importlib.import_module("kernels").get_kernel(FA3_ON_THE_HUB, version=1)
    flash_attn_func = fa3.flash_attn_func

    def attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        out = flash_attn_func(q, k, v, causal=True, window_size=(window, 0))
        return out[0] if isinstance(out, tuple) else out  # older builds add the log-sum-exp

    return attention


def load_fa4() -> Callable[..., Tensor]:
    """FlashAttention 4, from the package flash-attn-4. torch.compile cannot trace it, so it becomes two operators."""
    fa4 = importlib.import_module("flash_attn.cute.interface")

    @torch.library.custom_op("slowrun::fa4_forward", mutates_args=())
    def forward(q: Tensor, k: Tensor, v: Tensor, window: int) -> tuple[Tensor, Tensor]:
        band = {"causal": True, "window_size_left": window, "window_size_right": 0}
        out, log_sum_exp, *_ = fa4._flash_attn_fwd(q, k, v, return_lse=True, **band)
        return out.contiguous(), log_sum_exp.contiguous()

    @torch.library.custom_op("slowrun::fa4_backward", mutates_args=())
    def backward(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, log_sum_exp: Tensor, window: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        band = {"causal": True, "window_size_left": window, "window_size_right": 0}
        q_grad, k_grad, v_grad = fa4._flash_attn_bwd(q, k, v, out, grad, log_sum_exp, **band)
        return q_grad.contiguous(), k_grad.contiguous(), v_grad.contiguous()

    def forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        rows, length, heads, _size = q.shape
        out = q.new_empty(q.shape)
        log_sum_exp = q.new_empty((rows, heads, length), dtype=torch.float32)
        return out, log_sum_exp

    def backward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in (q, k, v))

    def keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        q, k, v, ctx.window = inputs
        ctx.save_for_backward(q, k, v, *output)

    def gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        q_grad, k_grad, v_grad = backward(q, k, v, out, grad, log_sum_exp, ctx.window)
        return q_grad, k_grad, v_grad, None  # the window has no gradient

    # The compiler runs these in place of the operators, to learn the shapes of their results.
    forward.register_fake(forward_shapes)
    backward.register_fake(backward_shapes)
    forward.register_autograd(gradients, setup_context=keep)
    return lambda q, k, v, window: forward(q, k, v, window)[0]


class AttentionKernel(NamedTuple):
    oldest_gpu: float = 0  # a compute capability
    package: str = ""  # the distribution that it needs
    load: Callable[[], Callable[..., Tensor]] | None = None  # gives attention(q, k, v, window) on [B, T, H, E]
    newest_gpu: float = math.inf


# The likeliest to be fastest come first, as an earlier one wins a close race.
# PyTorch's own three serve the layers that have a window, and leave the others to scaled_dot_product_attention.
ATTENTION = {
    "fa3": AttentionKernel(8.0, "kernels", load_fa3, newest_gpu=9.0),
    "cudnn": AttentionKernel(8.0, "nvidia-cudnn-frontend", load_cudnn),
    "fa4": AttentionKernel(9.0, "flash-attn-4", load_fa4),
    "flex": AttentionKernel(7.0),
    "flash": AttentionKernel(8.0),
    "mask": AttentionKernel(),
}


def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def flash_has_windows() -> bool:
    try:
        from torch.nn.attention import varlen
    except ImportError:  # it came with torch 2.10
        return False
    return "window_size" in inspect.signature(varlen.varlen_attn).parameters


@functools.cache
def load_attention(kernel: str) -> Callable[..., Tensor]:
    load = ATTENTION[kernel].load
    assert load
    try:
        return load()
    except Exception as error:
        raise UserError(
            f"the attention kernel {kernel} does not load ({first_line(error)}): EXTRAS={kernel} bash setup_env.sh"
        ) from None


class Window(NamedTuple):
    """A window that brings its own function: a kernel from another package, or a cache of keys and values."""

    attention: Callable[..., Tensor]
    size: Any  # what that function takes after q, k and v
    takes_groups: bool = False  # whether keys and values may have fewer heads


def window_mask(size: int, length: int, kernel: str, device: torch.device) -> Any:
    """A sliding window in the form that a kernel takes: a Window, a size, a BlockMask, or a table of what is seen."""
    if ATTENTION[kernel].load:
        return Window(load_attention(kernel), size)
    if kernel == "flash":
        return size
    reach = torch.tensor(size, device=device)  # a tensor, so that another size compiles nothing

    def visible(row: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key <= reach)

    if kernel == "flex":
        from torch.nn.attention.flex_attention import create_block_mask

        return create_block_mask(visible, None, None, length, length, device=device)
    positions = torch.arange(length, device=device)
    return visible(0, 0, positions[:, None], positions)  # [T, T], by query and key


def sliding_window(size: int, length: int, kernels: Kernels, device: torch.device, always_whole: bool = False) -> Any:
    """A window for `attend`, in which a token sees itself and `size` tokens before it.

    A window that always spans the row needs no mask. It is then None, which selects PyTorch's faster causal kernel.
    """
    if always_whole and size >= length - 1 and not ATTENTION[kernels.windows].load:
        return None
    return window_mask(size, length, kernels.windows, device)


def document_window(size: int, documents: Tensor, context: int, kernels: Kernels) -> Any:
    """A sliding window that stops at the start of a document. `documents`, [B, T], has each token's document number."""
    rows, length = documents.shape
    device = documents.device
    reach = torch.full((), size, device=device)

    def visible(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        in_window = (query >= key) & (query - key <= reach)
        return in_window & (documents[row, query] == documents[row, key])

    if kernels.windows == "flex" and length == context:
        from torch.nn.attention.flex_attention import create_block_mask

        return create_block_mask(visible, rows, None, length, length, device=device)
    positions = torch.arange(length, device=device)
    each_row = torch.arange(rows, device=device)[:, None, None, None]  # [B, 1, 1, 1]
    return visible(each_row, 0, positions[:, None], positions)  # [B, 1, T, T]


def shortened_window(window: Any, length: int, device: torch.device) -> Any:
    """The same window, for rows that are shorter than the context."""
    if isinstance(window, Tensor):
        return window[:length, :length]
    if hasattr(window, "mask_mod"):  # FlexAttention's blocks hold for one length
        positions = torch.arange(length, device=device)
        return window.mask_mod(0, 0, positions[:, None], positions)
    return window


def flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """PyTorch's own FlashAttention 2, which takes the rows laid end to end."""
    from torch.nn.attention.varlen import varlen_attn

    rows, length = q.shape[:2]
    edges = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=q.device)  # [B + 1]
    flat_q, flat_k, flat_v = (x.flatten(0, 1) for x in (q, k, v))  # [B * T, H, E]
    out: Any = varlen_attn(flat_q, flat_k, flat_v, edges, edges, length, length, window_size=(window, 0))
    return out.view_as(q)


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """On [B, H, T, E]. For short rows in bf16, a CPU's fused kernel is five times slower than this."""
    length = q.size(2)
    scale = q.size(3) ** -0.5
    if visible is None:
        visible = torch.ones(length, length, dtype=torch.bool).tril()
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -math.inf)  # [T, T]
    scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)  # [B * H, T, T]
    out = scores.softmax(-1) @ v.flatten(0, 1)  # [B * H, T, E]
    return out.view(q.shape)


def for_each_query_head(x: Tensor, heads: int) -> Tensor:
    """[B, T, key-value heads, E] to [B, T, H, E]. In grouped-query attention, neighbouring heads share one."""
    if x.size(2) == heads:
        return x
    return x.repeat_interleave(heads // x.size(2), 2)


def attend(q: Tensor, k: Tensor, v: Tensor, window: Any) -> Tensor:
    """Causal attention over [B, T, H, E], scaled by E ** -0.5. Keys and values may have fewer heads than queries."""
    q = q.to(v.dtype)  # a gain in fp32 would have promoted them
    k = k.to(v.dtype)
    if isinstance(window, Window) and window.takes_groups:
        return window.attention(q, k, v, window.size)
    k = for_each_query_head(k, q.size(2))
    v = for_each_query_head(v, q.size(2))
    if isinstance(window, Window):
        return window.attention(q, k, v, window.size)
    if isinstance(window, int):
        return flash_attention(q, k, v, window)

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, H, T, E]
    out: Any
    one_for_all_rows = window is None or (isinstance(window, Tensor) and window.dim() == 2)
    is_cpu_bf16 = q.device.type == "cpu" and q.dtype == torch.bfloat16
    if is_cpu_bf16 and q.size(2) <= 256 and one_for_all_rows:
        out = unfused_attention(q, k, v, window)
    elif window is None or isinstance(window, Tensor):
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=window, is_causal=window is None)
    else:
        from torch.nn.attention.flex_attention import flex_attention

        out = flex_attention(q, k, v, block_mask=window)
    return out.transpose(1, 2)
