"""The loss and bits per byte of a model, or of a mixture of a run's saved weights, on tokens or on a text."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.batches import ValidationRows
from harness.checkpoints import Checkpoints
from harness.codec import Codec, TokenizerUnavailable, load_codec
from harness.data import Data
from harness.errors import UserError
from harness.files import read_json, read_tensors
from harness.model import restored_phase
from harness.older_formats import with_present_names
from harness.outputs import of_the_last_code
from harness.parameters import misfit, named_state
from harness.ranks import World
from harness.surveys import has_tokens
from harness.token_files import SUFFIXES
from harness.vocabulary import recorded_surveys
from inference.saved_model import SavedModel
from train_gpt import GPT

LARGEST_TEXT = 2**27  # bytes
NOT_PLAIN_TEXT = (".json", ".jsonl", ".parquet", ".gz", ".zst", ".zip", *SUFFIXES)
MOST_LOST = 0.001  # of a text's bytes, as a normalisation of Unicode may change
PLAIN_TEXT = "The first line,  with two spaces.\n\nAnd the second.\n"


@dataclass(frozen=True)
class Rows:
    """One rank's share of what is scored."""

    tokens: Tensor  # [N, T + 1]
    is_scored: Tensor  # [N, T]: false for padding, and in conversations for all but the assistant's tokens
    has_bytes: Tensor  # [N, T]: false for BOS too
    bytes: int  # of the text that the targets spell; 0 on all ranks if that is unknown


class Loss(NamedTuple):
    val_loss: float
    bits_per_byte: float | None
    tokens: int


# Validation tokens


def validation_share(rows: ValidationRows, world: World) -> Rows:
    tokens = rows.share(world)
    is_scored = rows.scored_targets(tokens)
    token_bytes = rows.data.token_bytes()
    if token_bytes is None:
        return Rows(tokens, is_scored, is_scored, bytes=0)
    lengths = token_bytes[tokens[:, 1:]] * is_scored  # [N, T]
    return Rows(tokens, is_scored, lengths > 0, int(lengths.sum()))


def codec_of(data: Data) -> Codec:
    try:
        return load_codec(data.tokenizer, data.bos, data.tokenizer_files().get("tokenizer.json"))
    except TokenizerUnavailable as error:
        raise UserError(f"{data.folder}: {error}") from None


def loses_text(codec: Codec, documents: Sequence[str]) -> bool:
    """Whether the tokens leave out a part of the text, such as its whitespace, its case or unknown characters."""
    surplus = np.zeros(256, np.int64)  # of each byte, in the text over what its tokens spell
    size = 0
    for text in documents:
        decoded = codec.decode(codec.encode(text))
        ours, theirs = (np.frombuffer(each.strip(" ").encode(), np.uint8) for each in (text, decoded))
        surplus += np.bincount(ours, minlength=256) - np.bincount(theirs, minlength=256)
        size += len(ours)
    return bool(surplus.clip(0).sum() > MOST_LOST * size)


def validation_text(data: Data, most_tokens: int) -> list[str]:
    """The first validation documents."""
    codec = codec_of(data)
    if loses_text(codec, [PLAIN_TEXT]):
        raise UserError(
            f"the tokenizer of {data.folder} loses a part of its text, such as whitespace, so --retokenize would score "
            "another text: give DATA_DIR data of another tokenizer, or give a file as --text"
        )
    tokens = data.val.read(0, most_tokens)
    documents = np.split(tokens, np.flatnonzero(tokens == data.bos))
    return [text for document in documents if (text := codec.decode(document.tolist()))]


def is_own_validation(saved: SavedModel, data: Data) -> bool:
    """Whether the run was validated on these tokens."""
    theirs = recorded_surveys(saved.folder)
    ours = data.facts["surveys"]
    split = "val" if "val" in ours else "train"  # without validation files, the end of the training tokens is held out
    if ("val" in ours) != ("val" in theirs) or split not in theirs:
        return False
    return has_tokens(data, split, theirs[split])


# Text


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"--text {path} is no file: give one of plain text")
    if path.name.lower().endswith(NOT_PLAIN_TEXT) or path.stat().st_size > LARGEST_TEXT:
        raise UserError(
            f"--text takes plain text of up to {LARGEST_TEXT >> 20} MB, which {path} is not: "
            "make it into tokens with prepare_data, and give their folder as DATA_DIR"
        )
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"--text {path} is not text in UTF-8: save it as that")
    if not text.strip():
        raise UserError(f"--text {path} is empty: give a file with text")
    return text


def text_rows(documents: Sequence[str], encode: Callable[[str], list[int]], context: int) -> Tensor:
    """[N, T + 1], with -1 for padding. A row starts with the last token of the one before, so each is scored once."""
    tokens = torch.cat([torch.tensor(encode(text)) for text in documents])
    padding = -(len(tokens) - 1) % context
    return torch.nn.functional.pad(tokens, (0, padding), value=-1).unfold(0, context + 1, context)


def text_share(rows: Tensor, bos: int, size: int) -> Rows:
    """`size` is the bytes that this rank accounts for."""
    is_scored = rows[:, 1:] >= 0
    return Rows(rows.clamp_min(0), is_scored, is_scored & (rows[:, 1:] != bos), size)


# Mixtures


class Mixture(NamedTuple):
    name: str  # as among the run's scores
    weights: dict[Path, float]  # they sum to 1


def mixtures_of(saved: SavedModel) -> dict[str, dict[Path, float]]:
    """Each mixture that the run has scored, with weights in any scale."""
    folder = saved.folder
    metrics = saved.metrics()
    if members := read_json(folder / "ensemble.json").get("weights"):
        sizes = map(int, re.findall(r"\btop_(\d+)", " ".join(metrics.get("scores", {}))))  # the largest is its result
        heaviest = sorted(members, key=lambda name: -members[name])[: max(sizes, default=None)]
        return {f"top_{len(heaviest)}": {folder / name: members[name] for name in heaviest}}

    elsewhere = read_json(folder / "config.json").get("config", {}).get("logit_avg_dir")
    snapshots = Path(folder, Path(elsewhere or "snapshots").expanduser())
    found = {}
    if fitted := metrics.get("mixture"):
        found["fitted_mixture"] = {snapshots / f"{name}.safetensors": weight for name, weight in fitted.items()}
    steps = of_the_last_code(sorted(snapshots.glob("step_*.safetensors")), metrics)
    if "recent_mixture" in metrics.get("scores", {}):
        found["recent_mixture"] = {path: float(number) for number, path in enumerate(steps, start=1)}
    if "equal_mixture" in metrics.get("scores", {}):
        found["equal_mixture"] = dict.fromkeys(steps, 1.0)
    return found


def count_averaged(saved: SavedModel) -> int:
    """How many members the run's probability average had, as its last checkpoint says. It is 0 if that is gone."""
    checkpoints = Checkpoints(saved.folder).whole()
    if not checkpoints:
        return 0
    return SavedModel.open(checkpoints[-1] / "state.safetensors").about["progress"]["averaged"]


def choose_mixture(saved: SavedModel, wanted: str) -> Mixture:
    """`wanted` is best, recent, equal or fitted."""
    found = mixtures_of(saved)
    if not found:
        raise UserError(
            f"{saved.folder} has no mixture of checkpoints: leave --mixture out. "
            "A finished run has one if it averaged probabilities, took --mixture-rows, or is an ensemble"
        )
    scores = saved.metrics().get("scores", {})
    name = f"{wanted}_mixture"
    if wanted == "best":
        name = min(found, key=lambda each: scores.get(each, math.inf))
    if name not in found:
        raise UserError(f"{saved.folder} has no {name}, only {', '.join(found)}: give --mixture alone")
    weights = found[name]
    least = 1
    if name in ("recent_mixture", "equal_mixture"):  # these take the files that are there, so a lost one would not show
        least = max(2, count_averaged(saved))
    if len(weights) < least or not all(path.is_file() for path in weights):
        raise UserError(
            f"saved weights of the {name} are missing from {saved.folder}: restore them, "
            f"or score its single model, {saved.path}"
        )
    if not all(weight >= 0 for weight in weights.values()):  # written so that NaN fails too
        raise UserError(
            f"the {name} of {saved.folder} has a weight that is negative or not a number, so it has no true "
            f"probabilities: score its single model, {saved.path}"
        )
    total = sum(weights.values())
    return Mixture(name, {path: weight / total for path, weight in weights.items() if weight > 0})


def is_the_same_model(one: SavedModel, other: SavedModel) -> bool:
    """But for its weights. A mixture may have members from before a fork, or from before the trainer was edited."""
    settings = [saved.about["config"] | {"seed": 0} for saved in (one, other)]  # an ensemble's chains differ in that
    return settings[0] == settings[1] and one.about.get("trainer_sha256") == other.about.get("trainer_sha256")


def take_member(model: GPT, path: Path) -> None:
    """Give the model a member's weights, and the windows and reuse that they were trained with."""
    tensors, about = read_tensors(path)
    # Older weights go into the present model, or into that of their own trainer, which has the older names too.
    tensors = with_present_names(tensors, about)
    state = with_present_names(named_state(model), about)
    if problem := misfit(state, tensors):
        raise UserError(f"{path} is of another model than its run ({problem}): restore it")
    for name, x in state.items():
        x.detach().copy_(tensors[name])
    model.phase = restored_phase(model.phase, about["phase"])


# The sums


def total_loss(losses: Tensor, rows: Rows, world: World) -> Loss:
    """From this rank's loss at each target, [N, T]."""
    scored = losses[rows.is_scored]
    mine = [scored.sum().item(), len(scored), losses[rows.has_bytes].sum().item(), rows.bytes]
    sums = world.sum(torch.tensor(mine, dtype=torch.float64, device=world.device))
    nats, tokens, text_nats, size = sums.tolist()
    if not math.isfinite(nats):
        raise UserError("the loss is not finite: try --precision fp32, or an earlier checkpoint")
    bits_per_byte = text_nats / math.log(2) / size if size else None
    return Loss(nats / tokens, bits_per_byte, round(tokens))
