"""The head and its cross-entropy in one pass, with no logits kept.

It stands in for the trainer's code only while that is the code of LossPattern.

Shapes: N tokens in a chunk, K targets for each, D values in a hidden state, and V rows in the head.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.cpu_products import product
from harness.errors import UserError
from harness.fp8 import exact_scale, fp8_product
from harness.kernels import without_autocast
from harness.layers import linear
from harness.ledger import LEDGER
from harness.same_code import Names, attribute_at, match_method
from harness.sizes import round_up

# Slowrun's fixed scales for the head in fp8. Its input is normed and its gradient at most 1, so only a weight can
# outgrow its scale.
FP8_HIDDEN = 100 / 448
FP8_WEIGHT = 1.6 / 448
FP8_GRADIENT = 0.75 / 448

HeadScale = Tensor | None  # of the head's weights in fp8; None for a product that is not in fp8

# correction(losses [N, K], log of the softmax's sum [N, 1], per_token [N, ...]) gives other losses, [N, K].
Correction = Callable[[Tensor, Tensor, Tensor], Tensor]


class LossPattern:
    """The code that the kernels below equal. It is never run. Change one only with the other."""

    def head_logits(self: Any, h: Tensor) -> Tensor:
        z = linear(h, self.head)[..., : self.vocab].float()
        cap = self.cap
        return cap * torch.tanh(z / cap)

    def chunk_loss(self: Any, h: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head_logits(h)
        losses = -logits.log_softmax(-1).gather(1, targets)
        objective = (losses * weights).sum()
        first = (losses[:, 0] * weights[:, 0]).sum()
        return objective, first.detach()

    def corrected_chunk_loss(
        self: Any, h: Tensor, targets: Tensor, weights: Tensor, per_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logits = self.head_logits(h)
        losses = -logits.log_softmax(-1).gather(1, targets)
        if per_token is not None:
            losses = self.correction(losses, logits.logsumexp(-1, keepdim=True), per_token)
        objective = (losses * weights).sum()
        first = (losses[:, 0] * weights[:, 0]).sum()
        return objective, first.detach()

    def logits_from(self: Any, h: Tensor, tokens: Tensor) -> Tensor:
        with self.autocast():
            logits = self.head_logits(h)
            return logits

    def corrected_logits_from(self: Any, h: Tensor, tokens: Tensor) -> Tensor:
        with self.autocast():
            logits = self.head_logits(h)
            if self.corrector is not None:
                logits = self.correct(logits, h, tokens, self.documents(tokens))
            return logits


class CappedHead(NamedTuple):
    """The model's own values for `head`, `vocab`, `cap` and `correction` in LossPattern."""

    weight: Tensor
    vocab: int
    cap: float
    correction: Correction | None = None


def capped_head(model: Any, names: Names | None, corrected: bool = False) -> CappedHead | None:
    """The model's head, if its head_logits matches the pattern. `names` come from matching a method that calls it."""
    if not names:
        return None
    in_head = match_method(model, names["head_logits"], LossPattern.head_logits)
    if not in_head:
        return None
    head = CappedHead(
        weight=attribute_at(model, in_head["head"]),
        vocab=attribute_at(model, in_head["vocab"]),
        cap=attribute_at(model, in_head["cap"]),
    )
    if not (isinstance(head.weight, Tensor) and isinstance(head.cap, int | float)):  # a learned cap needs its gradient
        return None
    if not corrected:
        return head
    if "correction" not in names:
        return None
    return head._replace(correction=attribute_at(model, names["correction"]))


def head_for_training(model: Any, corrected: bool = False) -> CappedHead | None:
    """None if the trainer's own code must run."""
    if torch.compiler.is_compiling():  # someone compiles the whole model, and that fuses the plain code
        return None
    names = match_method(model, "chunk_loss", LossPattern.chunk_loss, LossPattern.corrected_chunk_loss)
    return capped_head(model, names, corrected)


def prediction_names(model: Any) -> Names | None:
    """None unless logits_from is the head alone, or the head and a correction."""
    return match_method(model, "logits_from", LossPattern.logits_from, LossPattern.corrected_logits_from)


def head_for_validation(model: Any, corrected: bool) -> CappedHead | None:
    """None if the trainer's own code must run."""
    if torch.compiler.is_compiling():
        return None
    names = prediction_names(model)
    if not names:
        return None
    has_corrector = "corrector" in names and attribute_at(model, names["corrector"]) is not None
    if corrected != has_corrector:
        return None
    head = capped_head(model, names)
    if head and corrected:  # the correction of the losses is found in chunk_loss
        return head_for_training(model, corrected)
    return head


def has_fused_loss(model: Any) -> bool:
    return head_for_training(model) is not None and not model.learns_target_weights


def capped_odds(z: Tensor, cap: float, vocab: int) -> tuple[Tensor, Tensor]:
    """The logits squashed between 0 and 1, and the odds that they give once capped. It may overwrite `z`.

    cap * tanh(z / cap) is 2 * cap * sigmoid(2 * z / cap) less a constant, which a softmax ignores. Being bounded,
    it needs no running maximum. Sigmoid and exp2 are several times faster on a CPU than tanh and exp.
    """
    if torch.compiler.is_compiling():
        scaled = z.float() * (2 / cap)
    else:
        scaled = z.float().mul_(2 / cap)
    squashed = scaled.sigmoid_()  # [N, V]
    odds = (squashed * (2 * cap / math.log(2))).exp2_()
    odds[:, vocab:] = 0  # the head's rows that only pad
    return squashed, odds


def head_forward(
    h: Tensor, head: Tensor, targets: Tensor, cap: float, vocab: int, scale: HeadScale
) -> tuple[Tensor, Any]:
    """The targets' losses, [N, K], and what head_backward needs.

    The two are separate graphs because fp8 needs the logits' gradient by rows and by columns. Alone, both are written
    in tiles. Fused into the sum, which works row by row, the second would be written one scattered byte at a time.
    """
    head = head.to(h.dtype)
    if scale is None:
        z = product(h, head)  # [N, V], the logits before the cap
    else:
        z = fp8_product(h, head, FP8_HIDDEN, scale)
    picked = (z.gather(1, targets).float() * (2 / cap)).sigmoid()  # [N, K], the targets' squashed logits
    squashed, odds = capped_odds(z, cap, vocab)
    total = odds.sum(1, keepdim=True)  # [N, 1], the softmax's denominator
    losses = total.log() - 2 * cap * picked  # -log(the target's odds / total)
    if torch.compiler.is_compiling():  # a fused kernel works the odds out again faster than it reads them
        return losses, (total, z)
    return losses, (total, (squashed, odds))


def head_backward(
    kept: Any,
    weights: Tensor,
    head_grad: Tensor | None,
    h: Tensor,
    head: Tensor,
    targets: Tensor,
    cap: float,
    vocab: int,
    scale: HeadScale,
    log_total_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradient of `h`, [N, D], and that of the head, [V, D], which is added to `head_grad` if that is given.

    The gradient of a capped logit is its probability times the token's total weight, less its own weight as a target.
    That is multiplied by the slope of the cap, which is 4 s (1 - s) for the squashed logit s.
    """
    head = head.to(h.dtype)
    total, logits = kept
    factor = 4 if scale is None else 4 / FP8_GRADIENT  # the slope's 4, and in fp8 the division by the scale
    weights = weights * factor  # [N, K]
    on_softmax = weights.sum(1, keepdim=True)  # [N, 1]
    if log_total_grad is not None:
        on_softmax = on_softmax + factor * log_total_grad
    per_odds = on_softmax / total
    if torch.compiler.is_compiling():
        squashed, odds = capped_odds(logits, cap, vocab)
        grad = odds * per_odds
        columns = torch.arange(len(head), dtype=torch.int32, device=h.device)
        for k in range(targets.size(1)):  # a comparison fuses with its neighbours; a scatter would not
            is_target = columns == targets[:, k, None].int()
            grad = torch.where(is_target, grad - weights[:, k, None], grad)
        grad = grad * squashed * (1 - squashed)
    else:
        squashed, odds = logits
        grad = odds.mul_(per_odds).scatter_add_(1, targets, -weights)
        torch.ops.aten.sigmoid_backward(grad, squashed, grad_input=grad)  # grad *= s * (1 - s), in place

    if scale is not None:
        grad = grad.to(torch.float8_e5m2)
        of_head = fp8_product(grad.T, h.T, FP8_GRADIENT, FP8_HIDDEN)
        of_h = fp8_product(grad, head.T, FP8_GRADIENT, scale)
    else:
        grad = grad.to(h.dtype)
        # Each device's order is the one in which the head is stored there.
        if h.device.type == "cpu":
            of_head = product(h.T, grad.T).T
        else:
            of_head = product(grad.T, h.T)
        of_h = product(grad, head.T)
    if head_grad is None:
        return of_h, of_head
    return of_h, head_grad.add_(of_head)


def corrected_losses(head: CappedHead, losses: Tensor, total: Tensor, per_token: Tensor) -> Tensor:
    """Apply the head's correction to head_forward's results, whose odds are e ** (logit + cap)."""
    assert head.correction
    return head.correction(losses, total.log() - head.cap, per_token)


def through_correction(
    head: CappedHead, losses: Tensor, total: Tensor, per_token: Tensor, weights: Tensor
) -> list[Tensor]:
    """The corrected losses, and their weighted sum's gradients with respect to `losses`, log(total) and `per_token`."""
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (losses, total, per_token)]
        corrected = corrected_losses(head, *inputs)
        loss_grad, total_grad, per_token_grad = torch.autograd.grad(corrected, inputs, weights)
    return [corrected.detach(), loss_grad, total_grad * total, per_token_grad]


def head_scale(model: Any, head: Tensor) -> HeadScale:
    if not model.kernels.fp8:
        return None
    scale = model.compiled(exact_scale)(head.detach())
    # Slowrun's fixed scale would cut off larger weights, such as those of a head that is tied to the embedding.
    return scale.clamp_min(FP8_WEIGHT) if model.has_small_head_weights else scale


class CappedLoss(torch.autograd.Function):
    """The weighted sum of losses, and its part from the first targets.

    Gradients are taken chunk by chunk in the forward pass, so no logits are kept.
    """

    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        model: Any,
        capped: CappedHead,
        per_token: Any = None,
    ) -> tuple[Tensor, Tensor]:
        ctx.head_sum = getattr(head, "gradient_sum", None) if head.requires_grad else None
        scale = head_scale(model, head)
        in_one_chunk = len(h) <= model.chunk_rows
        if not (in_one_chunk and model.kernels.fp8):  # else it goes to fp8 at once
            head = head.to(h.dtype)
        if h.device.type == "cpu":  # its products are faster with the head stored by columns
            head = head.T.contiguous().T

        head_grad = None if in_one_chunk else torch.zeros_like(head, dtype=torch.float32)
        h_grads = []
        per_token_grad: Any = None if per_token is None else torch.empty_like(per_token)
        losses = torch.empty_like(weights)
        for start in range(0, len(h), model.chunk_rows):
            chunk = slice(start, start + model.chunk_rows)
            inputs = (h[chunk], head, targets[chunk], capped.cap, capped.vocab, scale)
            losses[chunk], kept = model.compiled(head_forward)(*inputs)
            its_weights = weights[chunk]
            log_total_grad = None
            if per_token is not None:
                losses[chunk], its_weights, log_total_grad, per_token_grad[chunk] = through_correction(
                    capped, losses[chunk], kept[0], per_token[chunk], its_weights
                )
            h_grad, head_grad = model.compiled(head_backward)(kept, its_weights, head_grad, *inputs, log_total_grad)
            h_grads.append(h_grad)
            del kept  # before the next chunk's logits are made

        all_h_grads = h_grad if in_one_chunk else torch.cat(h_grads)
        ctx.save_for_backward(all_h_grads, head_grad, per_token_grad)
        sums = (losses * weights).sum(0)  # [K]
        first = sums[0].clone()
        ctx.mark_non_differentiable(first)
        return sums.sum(), first

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The forward pass has taken the gradients, so they only need scaling by that of the objective.
        h_grad, head_grad, per_token_grad = ctx.saved_tensors
        if ctx.head_sum is None:
            head_grad = (head_grad.float() * upstream[0]).contiguous()
        else:
            ctx.head_sum.addcmul_(head_grad, upstream[0])
            head_grad = None
        grads = (h_grad * upstream[0], head_grad, None, None, None, None)
        if per_token_grad is None:
            return grads
        return (*grads, per_token_grad * upstream[0])


def loss_chunk_rows(vocab: int, on_gpu: bool, compiled: bool) -> int:
    """Tokens per chunk of logits: enough to fill a GPU, or few enough for a CPU's cache."""
    if not on_gpu:
        return round_up(max(1, 6 * 2**20 // vocab), 64)
    # A power of two divides the usual micro-batches, so that one compiled shape serves.
    most_logits = 2**31 - 1 if compiled else 2**26  # the first is as far as 32-bit indices reach
    most_tokens = most_logits // round_up(vocab, 64)
    return 2 ** (most_tokens.bit_length() - 1)


def loss_in_chunks(
    model: Any, h: Tensor, targets: Tensor, weights: Tensor, *per_token: Tensor | None, **shared: Any
) -> tuple[Tensor, Tensor]:
    """model.chunk_loss, summed over chunks of the tokens so that whole logits are never held.

    The tensors are [B, T, ...], and chunk_loss gets them as [N, ...]. Keyword arguments are passed on whole.
    """
    flat = [None if x is None else x.flatten(0, 1) for x in (h, targets, weights, *per_token)]
    flat_h, flat_targets, flat_weights, *flat_per_token = flat
    further = [x for x in flat_per_token if x is not None]
    head = head_for_training(model, corrected=bool(further))
    if weights.requires_grad:
        model.learns_target_weights = True
    if head and not shared and not model.learns_target_weights:
        with without_autocast(h.device):
            if not (model.kernels.fp8 and model.weigh_targets):
                return CappedLoss.apply(flat_h, head.weight, flat_targets, flat_weights, model, head, *further)
            # In conversations a weight may be in the hundreds, and FP8_GRADIENT is for weights of up to 1.
            largest = weights.amax().clamp_min(1)
            scaled = weights.flatten(0, 1) / largest
            objective, first = CappedLoss.apply(flat_h, head.weight, flat_targets, scaled, model, head, *further)
            return largest * objective, largest * first

    size = max(1, model.chunk_rows // 4)  # autograd keeps several copies of a chunk's logits
    objective = first = h.new_zeros((), dtype=torch.float32)
    earlier = len(LEDGER.entries)
    for start in range(0, h.size(0) * h.size(1), size):
        chunk = [None if x is None else x[start : start + size] for x in flat]
        its_objective, its_first = model.run(type(model).chunk_loss, model, *chunk, recompute=True, **shared)
        objective = objective + its_objective
        first = first + its_first
    if any(entry.is_loss for entry in LEDGER.entries[earlier:]):
        raise UserError(
            "add_loss within chunk_loss or head_logits would count once for each chunk of tokens: "
            "add the term in chunk_loss, as in objective = objective + (term * weights[:, 0]).sum()"
        )
    return objective, first


def next_token_losses(model: Any, h: Tensor, rows: Tensor, per_token: Tensor | None = None) -> Tensor:
    """The cross-entropy of model.logits_from at each position, [B, T]. It is taken in chunks, and never in fp8."""
    losses = []
    head = head_for_validation(model, corrected=per_token is not None)
    if head:
        weight = head.weight.to(model.dtype)
        states = h.flatten(0, 1).split(model.chunk_rows)
        targets = rows[:, 1:].reshape(-1, 1).split(model.chunk_rows)
        totals = []
        for chunk, its_targets in zip(states, targets, strict=True):
            its_losses, kept = model.compiled(head_forward)(chunk, weight, its_targets, head.cap, head.vocab, None)
            losses.append(its_losses)
            totals.append(kept[0])
            del kept  # before the next chunk's logits are made
        if per_token is not None:
            losses = [corrected_losses(head, torch.cat(losses), torch.cat(totals), per_token.flatten(0, 1))]
    else:
        size = max(1, model.chunk_rows // 4 // h.size(1))  # in whole rows
        for chunk, its_rows in zip(h.split(size), rows.split(size), strict=True):
            logits = model.logits_from(chunk, its_rows[:, :-1])
            its_targets = its_rows[:, 1:].flatten()
            losses.append(F.cross_entropy(logits.flatten(0, 1).float(), its_targets, reduction="none"))
    return torch.cat(losses).view(len(rows), -1)
