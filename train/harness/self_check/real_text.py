"""Look for a leak that needs a certain context, such as a line break, at many places in real rows.

Short windows of them are cheap, so that hundreds can be tried in the time of a few whole rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

WINDOW = 64  # tokens
ALL_TOKENS = 512 * WINDOW
BATCH_TOKENS = 32 * WINDOW
COMPARED = 4  # positions before the cut
LEAST_HITS = 3  # rounding may tip a router's choice in one or two windows


class Windows:
    def __init__(self, model: Any, phase: Any, real_rows: Sequence[Tensor], length: int) -> None:
        self.model = model
        self.phase = phase
        self.length = length
        self.cut = 3 * length // 4
        every = torch.cat([row.flatten() for row in real_rows]).unfold(0, length, 1)  # [starts, length]
        chosen = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))[: ALL_TOKENS // length]
        self.batches = every[chosen.to(every.device)].split(max(2, BATCH_TOKENS // length))

    def logits(self, tokens: Tensor) -> Tensor:
        """[B, length] to [B, COMPARED, V]."""
        torch.manual_seed(0)  # in case an edit draws at random even in evaluation
        near = slice(max(0, self.cut - COMPARED), self.cut + 1)  # an edit of the head may use the next token
        return self.model.logits_from(self.model(tokens, self.phase)[:, near], tokens[:, near])[:, :-1]

    def moves(self, tokens: Tensor, changed: Tensor) -> list[bool]:
        """For each window, whether the change moves its logits before the cut."""
        pairs = zip(self.logits(tokens), self.logits(changed), strict=True)
        return [not torch.allclose(one, other, rtol=0, atol=1e-3, equal_nan=True) for one, other in pairs]

    def sees_past_cut(self, tokens: Tensor, shift: int) -> list[bool]:
        later = (tokens[:, self.cut :] + shift) % self.model.vocab
        return self.moves(tokens, torch.cat([tokens[:, : self.cut], later], 1))

    def sees_later_tokens(self) -> bool:
        hits = 0
        for tokens in self.batches:
            for window in itertools.compress(tokens, self.sees_past_cut(tokens, shift=1)):
                hits += all(self.sees_past_cut(window[None], shift)[0] for shift in (1, 2, 3))
                if hits == LEAST_HITS:
                    return True
        return False

    def sees_other_rows(self) -> bool:
        """Every second window changes as a whole, and then every other one."""
        tokens = self.batches[0]
        moved = []
        for parity in (0, 1):
            changed = tokens.clone()
            changed[parity::2] = (changed[parity::2] + 1) % self.model.vocab
            moved += self.moves(tokens, changed)[1 - parity :: 2]
        return sum(moved) >= max(2, len(moved) // 4)


def windows_of(model: Any, phase: Any, real_rows: Sequence[Tensor]) -> Windows:
    windows = Windows(model, phase, real_rows, min(WINDOW, model.cfg.seq_len))
    try:
        windows.logits(windows.batches[0][:1])
    except (RuntimeError, ValueError, AssertionError):  # an edit may take only whole rows
        return Windows(model, phase, real_rows, model.cfg.seq_len)
    return windows
