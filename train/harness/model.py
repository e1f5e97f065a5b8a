"""What the harness does for a trainer's model, and what it asks of one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.attention import Window
from harness.config import RunConfig
from harness.errors import UserError
from harness.fused_block import block_forward
from harness.fused_loss import loss_chunk_rows
from harness.gradient_sums import leading_back_to, looked_up
from harness.kernels import DTYPES, Kernels, compile_with, recomputed
from harness.ledger import LEDGER
from harness.rules import Rule


class Model(nn.Module):
    """A trainer's model extends this, and defines the methods at the end."""

    has_small_head_weights = True  # in fp8 they then take Slowrun's fixed scale, for as long as they are within 1.6

    def __init__(self, cfg: Any, vocab: int, kernels: Kernels, device: torch.device) -> None:
        super().__init__()
        self.cfg = cfg
        self.vocab = vocab
        self.bos = vocab - 1  # the token that starts a document; the harness sets the data's
        self.kernels = kernels
        self.device = device
        self.dtype = DTYPES[kernels.precision]  # of the activations; parameters are always fp32
        self.phase: Any = None  # the one that loaded weights were saved in
        self.weigh_targets: Callable[[Tensor], Tensor] | None = None  # set by chat fine-tuning; see target_weights

        self.learns_target_weights = False  # the fused loss would give them no gradient
        self.recompute = False  # activation checkpointing
        self.spares_on_host = False  # see BaseEngine.weights_moved
        self.chunk_rows = loss_chunk_rows(vocab, device.type != "cpu", kernels.compile)
        self.functions: dict[Any, Callable[..., Any]] = {}  # those that are compiled, by the plain one or by a class

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in self.functions:
            self.functions[function] = compile_with(self.kernels, function)
        return self.functions[function]

    def call(self, function: Callable[..., Any], *inputs: Any, recompute: bool, **named: Any) -> Any:
        """What it logs and adds to the loss counts once, even if the backward pass calls it again."""
        if recompute:
            result, entries = recomputed(LEDGER.collect, function, *inputs, **named)
        else:
            result, entries = LEDGER.collect(function, *inputs, **named)
        if self.training:
            LEDGER.entries += entries
        return result

    def run(self, function: Callable[..., Any], *inputs: Any, recompute: bool = False, **named: Any) -> Any:
        """function(*inputs), compiled if the run is. With `recompute`, only its inputs are kept for the gradient."""
        return self.call(self.compiled(function), *inputs, recompute=recompute, **named)

    def run_block(self, block: nn.Module, x: Tensor, *inputs: Any) -> Tensor:
        """block(x, *inputs), by the fastest kernel, and with activation checkpointing if memory demands it.

        Compiling by the layer takes seconds, where the whole model takes minutes. Layers can then be replayed or
        dropped with no new graph.
        """
        kind = type(block)
        if kind not in self.functions:
            self.functions[kind] = block_forward(block, self.kernels)
        x = leading_back_to(inputs, x)
        return self.call(self.functions[kind], block, x, *inputs, recompute=self.recompute)

    def look_up(self, table: Tensor, tokens: Tensor) -> Tensor:
        """F.embedding(tokens, table) in the activations' precision, by the fastest kernel."""
        return looked_up(table, tokens, self.dtype, self.compiled)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Matrix products within it are taken in the activations' precision, whatever their inputs are."""
        if self.dtype == torch.float32 or self.device.type == "meta":
            return contextlib.nullcontext()
        # A cast that was cached in a pass without gradients would lose the next pass's gradient.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def documents(self, tokens: Tensor) -> Tensor:
        """[B, T]: which of its row's documents each token belongs to."""
        return (tokens == self.bos).cumsum(1)

    def target_weights(self, rows: Tensor, real: Tensor) -> Tensor:
        """[B, T]: the weight in the loss of each next token of `rows`, which are [B, T + 1].

        In text it is 1, or 0 in a row that only pads the micro-batch. In conversations only the assistant's tokens
        have a weight, which is such that the mean over all of a step's positions is the mean over those tokens.
        """
        weights = real[:, None].expand(-1, rows.size(1) - 1)
        if self.weigh_targets is None:
            return weights
        return weights * self.weigh_targets(rows)

    def window_calling(self, attention: Callable[..., Tensor], argument: Any) -> Window:
        """A window for which `attend` gives attention(q, k, v, argument). A key-value cache comes in by this."""
        return Window(attention, argument, takes_groups=True)

    def logits(self, tokens: Tensor, phase: Any = None) -> Tensor:
        """[B, T] to the logits of each next token, [B, T, V], for any T up to the context."""
        if not 0 < tokens.size(-1) <= self.cfg.seq_len:
            raise UserError(f"the model takes 1 to {self.cfg.seq_len} tokens at a time, not {tokens.size(-1)}")
        if tokens.dim() == 1:
            return self.logits(tokens[None], phase)[0]
        tokens = tokens.to(self.device)
        return self.logits_from(self(tokens, phase or self.phase), tokens)

    # What a trainer defines, beside forward(tokens, phase), which gives the final hidden states.

    def loss(self, h: Tensor, rows: Tensor, real: Tensor, phase: Any) -> tuple[Tensor, Tensor]:
        """The training objective and the next-token loss, each summed over tokens."""
        raise NotImplementedError

    def logits_from(self, h: Tensor, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def token_losses(self, rows: Tensor, phase: Any) -> Tensor:
        raise NotImplementedError

    def update_rules(self) -> dict[str, Rule]:
        """By the ends of parameters' names."""
        raise NotImplementedError

    def default_rule(self, rules: dict[str, Rule], module: nn.Module, p: Tensor) -> Rule:
        """For a parameter of this module that update_rules does not name."""
        raise NotImplementedError

    def is_plastic(self, name: str, rule: Rule) -> bool:
        """Whether a step that forms groups moves this parameter for a while."""
        return False

    def layer_calls(self) -> list[nn.Module]:
        """The blocks that the longest pass with gradients runs, in order. The memory estimate goes by them."""
        raise NotImplementedError

    def parameters_by_first_use(self) -> list[Any]:
        """Gradients leave for other ranks in the opposite order. Any that are left out go last."""
        return list(self.parameters())

    def other_bytes_per_token(self) -> int:
        """What a pass keeps outside the blocks and the head."""
        return 0

    def trial_phase(self, whole_step: bool) -> Any:
        """The phase in which fast kernels are compared with the plain code. `whole_step` has everything switched on."""
        raise NotImplementedError


def build_model(cfg: RunConfig, vocab: int, kernels: Kernels, device: torch.device) -> Any:
    return cfg.build_model(vocab, kernels, device)


def shapes_only(cfg: RunConfig, vocab: int, kernels: Kernels, on_gpu: bool) -> Any:
    """The model for counting and estimating. On the meta device it takes no memory."""
    try:
        model = build_model(cfg, vocab, Kernels(kernels.precision), torch.device("meta"))
    except RuntimeError:  # an edit reads a tensor's values while it builds the model
        model = build_model(cfg, vocab, Kernels(kernels.precision), torch.device("cpu"))
    model.kernels = kernels
    model.chunk_rows = loss_chunk_rows(vocab, on_gpu, kernels.compile)
    return model


def saved_phase(phase: Any) -> dict[str, Any]:
    """All of a phase that JSON can hold. An edit's forward pass may read any of it."""
    values = {name: value.item() if isinstance(value, np.generic) else value for name, value in phase._asdict().items()}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str | tuple)}


def restored_phase(like: Any, saved: dict[str, Any]) -> Any:
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
    return like._replace(**{name: value for name, value in values.items() if name in like._fields})
