"""Predict one token after another, keeping the keys and values of those before. See runner.py for the method."""

from __future__ import annotations

import torch
from torch import Tensor

from harness.attention import attend
from inference.runner import Places, Runner

PROBE_LENGTH = 24


class KVCache:
    """One growing sequence, of at most the model's context."""

    def __init__(self, runner: Runner, overlap: int) -> None:
        self.runner = runner
        self.overlap = overlap
        self.context = runner.model.cfg.seq_len
        self.length = 0  # of the sequence so far

        # A layer that runs several times has other keys each time, so there is a pair for each call of `attend`.
        self.pairs: list[tuple[Tensor, Tensor]] = []  # each [1, context, key-value heads, E]
        self.calls = 0  # in the present forward pass
        self.states: Tensor | None = None  # [1, context, D]: the final hidden states, which a copy pointer reads

    def room_for(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), self.context, *x.shape[2:])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: Tensor) -> Tensor:
        """The model's `attend` calls this. The overlap's keys and values are kept already, and are right only there."""
        if self.calls == len(self.pairs):
            self.pairs.append((self.room_for(k), self.room_for(v)))
        keys, values = self.pairs[self.calls]
        self.calls += 1
        end = window.size(-1)
        new = end - self.length
        keys[:, self.length : end] = k[:, -new:]
        values[:, self.length : end] = v[:, -new:]
        return attend(q, keys[:, :end], values[:, :end], window)

    def next_logits(self, tokens: Tensor) -> Tensor:
        """[V], after the sequence [1, T], which is the last call's and one or more tokens."""
        runner = self.runner
        end = tokens.size(1)
        start = max(0, self.length - self.overlap)
        keys = Places(torch.arange(end, device=tokens.device)[None], (tokens == runner.bos).cumsum(1))
        queries = Places(keys.position[:, start:], keys.document[:, start:])

        self.calls = 0
        stage = runner.stage_at(queries, keys)
        short, long = (runner.model.window_calling(self.attend, mask) for mask in (stage.short, stage.long))
        h = runner.hidden_at(tokens[:, start:], stage._replace(short=short, long=long))
        if self.states is None:
            self.states = self.room_for(h)
        self.states[:, self.length : end] = h[:, self.length - start :]
        self.length = end
        return runner.logits(self.states[:, :end], tokens, keys.position == end - 1)[0]


def find_overlap(runner: Runner) -> int | None:
    """None if this model cannot be run with a cache."""
    length = min(PROBE_LENGTH, runner.model.cfg.seq_len)
    first = length - 3
    tokens = runner.probe(length)[None]
    expected = runner.all_logits(tokens)[0, first - 1 :]

    def error_with(overlap: int) -> float:
        cache = KVCache(runner, overlap)
        found = torch.stack([cache.next_logits(tokens[:, :end]) for end in range(first, length + 1)])
        return (found - expected).abs().max().item()

    return runner.smallest_overlap(error_with, most=first - 1)


class Predictor:
    """The logits of each next token of one text: from the cache while it fits the context, then from its end."""

    def __init__(self, runner: Runner, overlap: int | None) -> None:
        self.runner = runner
        self.cache = None if overlap is None else KVCache(runner, overlap)

    def next_logits(self, text: list[int]) -> Tensor:
        model = self.runner.model
        tokens = torch.tensor([text[-model.cfg.seq_len :]], device=model.device)
        if self.cache and self.cache.overlap < len(text) <= model.cfg.seq_len:
            return self.cache.next_logits(tokens)
        # Once the first token has dropped out, every key above the first layer is another, so none can be kept.
        last = torch.arange(tokens.size(1), device=model.device) == tokens.size(1) - 1
        return self.runner.logits(self.runner.hidden(tokens), tokens, last[None])[0]
