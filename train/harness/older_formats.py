"""Read what earlier releases stored.

Version 1 had no meta-gradient step, and its recipes tiny and slow are now tiny_2026_07 and slow_2026_07. Version 2 only
added keys. In both, a block held the parameters of its attention and its MLP itself, and the optimizer's state was
stored by bank.
"""

from __future__ import annotations

import re
import types
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.errors import UserError
from harness.files import read_json

VERSION_1_RECIPES = {"tiny": "tiny_2026_07", "slow": "slow_2026_07"}
VERSION_1_SETTINGS = {"mg_every": 0}
# The SHA-256 of each release's trainer, unedited. The present one computes the same.
RELEASED_TRAINERS = {
    1: "06baeb8b666c652f1359069cada4974739d22503446dce8bd4b6a7de81ca27be",
    2: "332ed95ff5a65130c07ae9d9e48dacf6db1291355cbffd58ac5dc345d9d16f72",
}
IN_ATTENTION = "wq|wk|wv|wo|mix_q|mix_k|mix_v|value_map|value_gate|xsa|head_gate"
IN_MLP = "w1|w2|w3"


def has_old_recipes(run_dir: str) -> bool:
    """Whether version 1 began this run, which then keeps the recipe that it had."""
    saved = read_json(Path(run_dir, "config.json"))
    return saved.get("schema_version") == 1 or saved.get("old_recipes", False)


def settings_then(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A saved config, for comparing with the present one. Without the meta-gradient step, its settings did nothing."""
    then = VERSION_1_SETTINGS | saved
    if then["mg_every"]:
        return then
    return then | {name: value for name, value in now.items() if re.match("mg_(?!every)", name)}


def present_name(name: str) -> str:
    """Of a parameter of version 1 or 2."""
    name = re.sub(rf"^(blocks\.\d+)\.({IN_ATTENTION})$", r"\1.attn.\2", name)
    return re.sub(rf"^(blocks\.\d+)\.({IN_MLP})$", r"\1.mlp.\2", name)


def with_present_names(by_name: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """`about` is what their file says of itself."""
    if about["schema_version"] >= 3:
        return by_name
    return {present_name(name): value for name, value in by_name.items()}


def present_checkpoint(
    tensors: dict[str, Tensor], about: dict[str, Any], banks: list[dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Versions 1 and 2 stacked a bank's state under its first parameter's name. The banks are still the same."""
    if about["schema_version"] >= 3:
        return tensors
    members = {next(iter(bank)): bank for bank in banks}
    present = {}
    for stored, x in tensors.items():
        key, _, name = stored.rpartition("/")
        name = present_name(name)
        if key == "kept":
            owner, dot, rest = name.partition(".")  # a chain's teacher is a model too
            present[f"kept/{owner}{dot}{present_name(rest)}"] = x
        elif not key:
            present[name] = x
        elif name in members:
            kind = "averages" if key in ("ema", "average") else "optimizer"
            is_by_rows = x.shape == members[name][name].shape
            parts = [x] if is_by_rows else x
            present |= {f"{kind}/{key}/{member}": part for member, part in zip(members[name], parts, strict=False)}
    return present


def version_1_logits(model: Any, tokens: Tensor, phase: Any = None) -> Tensor:
    """Model.logits, which version 1 lacks. Its rotary tables have one length, so the rows are padded to it."""
    length = tokens.size(-1)
    if not 0 < length <= model.cfg.seq_len:
        raise UserError(f"the model takes 1 to {model.cfg.seq_len} tokens at a time, not {length}")
    padded = F.pad(tokens.to(model.device), (0, model.cfg.seq_len - length))
    h = model(padded.view(-1, model.cfg.seq_len), phase or model.phase)
    return version_1_head(model, h[:, :length]).view(*tokens.shape, -1)


def version_1_head(model: Any, h: Tensor) -> Tensor:
    z = F.linear(h, model.head.to(h.dtype))[..., : model.vocab].float()
    return model.cfg.logit_cap * torch.tanh(z / model.cfg.logit_cap)


def as_a_present_model(model: Any, phase: Any) -> Any:
    """A model that version 1's own trainer has built, with what a present one has."""
    if not hasattr(model, "logits"):
        model.phase = phase
        model.logits = types.MethodType(version_1_logits, model)
    return model
