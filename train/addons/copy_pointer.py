"""--copy-pointer: a head that copies earlier tokens of the document."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from harness import constant, linear, norm, normal


class CopyPointer(nn.Module):
    """One attention head on the final hidden states, which predicts that a token that it attends to comes next.

    It is from modded-nanogpt's pull request 379. The head gives it some probability through a spare row, and it gives
    back what falls on its sink.
    """

    SIZE = 128

    def __init__(self, width: int, cap: float, matrix: Callable[[int, int], nn.Parameter]) -> None:
        super().__init__()
        self.cap = cap
        self.wq = matrix(self.SIZE, width)
        self.wk = matrix(self.SIZE, width)
        self.gain = constant(1)
        self.sink = normal(1.0, self.SIZE)
        self.spare_row = normal(0.001, width)

    def forward(self, h: Tensor, documents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Attention on the document's earlier positions [B, T, T] and on the sink [B, T, 1], and the spare logit."""
        q = norm(linear(h, self.wq)) * (self.gain * self.SIZE**-0.5)  # [B, T, SIZE]
        k = norm(linear(h, self.wk))
        positions = torch.arange(h.size(1), device=h.device)
        visible = (positions[:, None] > positions) & (documents[:, :, None] == documents[:, None, :])
        on_tokens = (q @ k.mT).float().masked_fill(~visible, -math.inf)
        on_sink = linear(q, norm(self.sink)[None]).float()
        attention = torch.cat([on_tokens, on_sink], -1).softmax(-1)
        spare = self.cap * torch.tanh(linear(h, self.spare_row[None]).float() / self.cap)  # [B, T, 1]
        return attention[..., :-1], attention[..., -1:], spare

    def on_next_tokens(self, h: Tensor, rows: Tensor, documents: Tensor) -> Tensor:
        """[B, T, 3]: the attention on the tokens that equal the next one, that on the sink, and the spare logit."""
        attention, sink, spare = self(h, documents)
        is_next = rows[:, None, :-1] == rows[:, 1:, None]  # [B, T, T]
        return torch.cat([(attention * is_next).sum(-1, keepdim=True), sink, spare], -1)

    def correct_losses(self, losses: Tensor, log_total: Tensor, pointed: Tensor) -> Tensor:
        """The head's losses, [N, K], with the next token's as the pointer makes it. `pointed` is on_next_tokens'."""
        log_p = with_copies(-losses[:, :1], log_total, *pointed.split(1, -1))
        return torch.cat([-log_p, losses[:, 1:]], 1)

    def correct_logits(
        self, logits: Tensor, h: Tensor, tokens: Tensor, documents: Tensor, wanted: Tensor | None = None
    ) -> Tensor:
        """The head's logits, [B, T, V], with the copies. Or those of the N places where `wanted` is true, [N, V]."""
        attention, sink, spare = self(h, documents)
        attended = tokens[:, None, :].expand_as(attention)
        if wanted is not None:
            attention, sink, spare, attended = (x[wanted] for x in (attention, sink, spare, attended))
        copied = torch.zeros_like(logits).scatter_add(-1, attended, attention)
        return with_copies(logits.log_softmax(-1), logits.logsumexp(-1, keepdim=True), copied, sink, spare)


def with_copies(log_p: Tensor, log_total: Tensor, copied: Tensor, sink: Tensor, spare: Tensor) -> Tensor:
    """Log-probabilities with a copy pointer, from the head's own and the log-sum-exp of its logits."""
    share = (spare - log_total).sigmoid()  # the spare row's part of a softmax that includes it
    mixed = log_p.exp() * (1 - share + share * sink) + share * copied
    return mixed.clamp_min(1e-30).log()
