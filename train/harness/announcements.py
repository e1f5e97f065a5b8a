"""What a run says of itself in its log, as it starts and as it ends."""

from __future__ import annotations

from typing import Any

from harness.engine import model_notes
from harness.kernels import describe_kernels
from harness.micro_batches import micro_batch_plan
from harness.parameters import count_parameters
from harness.ranks import device_name


def introduce(trainer: Any) -> None:
    cfg = trainer.cfg
    data = trainer.data
    kernels = trainer.model.kernels
    say = trainer.world.say
    say(f"model: {count_parameters(trainer.model):,} parameters, {cfg.shape_in_words()}")
    say(
        f"data: {data.folder}: {data.train.length:,} tokens ({data.tokenizer}, vocabulary {data.vocab}), "
        f"{trainer.schedule.steps:,} steps of {cfg.batch_rows} rows, {len(trainer.val_rows):,} validation rows"
    )
    for rows in trainer.extra_val_rows:
        extra = rows.data
        sizes = f"{extra.train.length:,} tokens, {len(rows):,} validation rows"
        say(f"mixed with {extra.name}: {extra.folder}: {sizes}")
    hardware = [
        f"{trainer.world.size} x {device_name(trainer.world.device)}",
        describe_kernels(trainer.kernels_in_use()),
        f"micro-batches of up to {micro_batch_plan(cfg, trainer.world.size, trainer.engine.micro)[0]}",
    ]
    if trainer.model.recompute:
        hardware.append("activation checkpointing")
    peak = f"{trainer.peak / 1e12:.3g} TFLOP/s"
    if not cfg.peak_tflops:
        peak += " (measured)"
    say(f"hardware: {', '.join(hardware)}; MFU is against {peak}")
    if groups := cfg.count_groups(cfg.batch_rows, trainer.world.size):
        say(f"meta-gradient step: {groups} groups, {len(trainer.engine.plastic)} plastic matrices")
    if data.left_out:
        say(f"note: {len(data.left_out)} files beside the data are not used, such as {data.left_out[0]}")
    data_notes = (*data.notes, *trainer.loader.notes, *trainer.val_rows.notes)
    for note in (*data_notes, *kernels.notes, *model_notes(trainer.model, trainer.world.size)):
        say(f"note: {note}")
    for warning in data.warnings:
        say(f"warning: {warning}")


def announce_result(trainer: Any, scores: dict[str, float], saved: str, track: dict[str, Any] | None) -> None:
    """`saved` names the score of the weights that the run hands on."""
    say = trainer.world.say
    lowest = min(scores.values())
    minutes = trainer.progress.train_seconds / 60
    listed = ", ".join(f"{name} {loss:.4f}" for name, loss in scores.items())
    say(f"completed: best_val_loss {lowest:.4f} after {minutes:.2f} min of training ({listed})")
    say(f"model.safetensors holds the weights of {saved}, with val_loss {scores[saved]:.4f}")
    # Only a run on Slowrun's data and hardware could be an entry. `verify --track` judges any run.
    if track and track["rules"]["official_data"] and track["rules"]["hardware"]:
        missed = ", ".join(rule.replace("_", " ") for rule, met in track["rules"].items() if not met)
        verdict = f"not met ({missed})" if missed else "met"
        say(f"rules of the {track['name']} track: {verdict}")
    # Slowrun's scripts end with these two lines.
    say(f"Total training time: {minutes:.2f}m")
    say(f"Min val Loss: {lowest:.6f}")
