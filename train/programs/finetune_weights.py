"""What a fine-tuned run takes over from its source: the weights, and the optimizer's state if it is asked for."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoints import Checkpoints
from harness.config import flag
from harness.errors import UserError
from harness.files import read_tensors, sha256_of
from harness.model import shapes_only
from harness.older_formats import with_present_names
from harness.parameters import named_state
from harness.saving import rows_of, whole_shape
from programs.finetune_config import own_fields
from programs.init_source import Source

TokenAxes = dict[str, list[int]]  # by a tensor's name, the axes that have an entry for each token


def growing_tables(source: Source, model: Any) -> TokenAxes:
    """Empty unless the data has more tokens than the source knows.

    Tables are found by building the model for another vocabulary, as a matrix may have a table's shape by chance.
    """
    if model.vocab <= source.about["vocab"]:
        return {}
    larger = named_state(shapes_only(model.cfg, 2 * model.vocab + 64, model.kernels, False))
    tables = {}
    for name, x in named_state(model).items():
        if axes := [axis for axis, size in enumerate(x.shape) if size != larger[name].size(axis)]:
            tables[name] = axes
    return tables


def apart_from(shape: Any, axes: list[int]) -> list[int]:
    return [size for axis, size in enumerate(shape) if axis not in axes]


def check_weights(source: Source, model: Any, tables: TokenAxes) -> list[str]:
    """Refuse weights that do not fit. Returns the names of the model's that the source lacks."""
    wanted = named_state(model)
    shapes = with_present_names(source.shapes, source.about)
    extra_block = ("mtp_map", f"blocks.{model.cfg.n_layer}.")  # it only helps training, so it may be left behind
    for name, shape in shapes.items():
        if name not in wanted and not name.startswith(extra_block):
            raise UserError(
                f"{source.name} has {name}, and this model has no place for it: "
                "leave out the flag that removes it, or leave TRAINER out to use the source's own"
            )
        axes = tables.get(name, [])
        if name in wanted and apart_from(wanted[name].shape, axes) != apart_from(shape, axes):
            raise UserError(
                f"{name} is {shape} in {source.name}, and {list(wanted[name].shape)} here: "
                "leave out the flag that changes it, or leave TRAINER out to use the source's own"
            )
    return [name for name in wanted if name not in shapes]


def listed(names: list[str]) -> str:
    """Among many, the same parameter of each block is named once."""
    if len(names) > 12:
        names = list(dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.*", name) for name in names))
    return ", ".join(names)


def notes_on_source(source: Source, model: Any) -> Iterator[str]:
    tables = growing_tables(source, model)
    if new := check_weights(source, model, tables):
        yield f"{source.name} lacks these, which start as in a new model: {listed(new)}"
    if tables:
        added = model.vocab - source.about["vocab"]
        yield f"the vocabulary grows by {added} chat tokens, whose rows start as in a new model"
    if unknown := sorted(source.about["config"].keys() - own_fields()):
        yield f"this trainer lacks these settings of {source.name}: {', '.join(map(flag, unknown))}"


def is_there(source: Source, digest: str) -> bool:
    path = Path(source.weights)
    return path.exists() and sha256_of(path) == digest


def read_weights(source: Source, digest: str) -> dict[str, Tensor]:
    path = Path(source.weights)
    if not is_there(source, digest):
        raise UserError(f"{path} has gone or changed, and this run has no checkpoint yet: start a new run")
    return with_present_names(*read_tensors(path))


def known_part(x: Tensor, axes: list[int], vocab: int) -> Tensor:
    """A view of a table's entries for the first `vocab` tokens."""
    for axis in axes:
        x = x.narrow(axis, 0, vocab)
    return x


@torch.no_grad()
def take_weights(source: Source, model: Any, weights: dict[str, Tensor], world: Any) -> None:
    """Every rank calls this. Only rank 0 has the source's weights."""
    tables = growing_tables(source, model)
    vocab = source.about["vocab"]
    for name, x in named_state(model).items():
        if name in weights:
            axes = tables.get(name, [])
            known_part(x, axes, vocab).copy_(known_part(weights[name], axes, vocab))
        world.share(x)


@torch.no_grad()
def take_weights_if_there(source: Source, digest: str, world: Any, model: Any) -> None:
    """A resumed run can do without its source. A copy that an edit takes of NaN cannot pass for the source's, then."""
    check_weights(source, model, growing_tables(source, model))
    if world.tell(world.rank == 0 and is_there(source, digest)):
        take_weights(source, model, read_weights(source, digest) if world.rank == 0 else {}, world)
        return
    world.say(f"note: {source.weights} has gone or changed, so the weights are NaN until the checkpoint is loaded")
    for name, p in model.named_parameters():
        if name in source.shapes:
            p.fill_(math.nan)


def changed_weights(source: Source, model: Any, weights: dict[str, Tensor]) -> list[str]:
    """Those of the source's weights that the model does not have as they are."""
    tables = growing_tables(source, model)
    changed = []
    for name, x in named_state(model).items():
        if name in weights:
            ours, theirs = (known_part(y, tables.get(name, []), source.about["vocab"]) for y in (x, weights[name]))
            if not torch.equal(ours, theirs.to(ours)):
                changed.append(name)
    return changed


def code_that_sets_up(trainer: type, engine: type, model: type) -> list[str]:
    """The source of Trainer.set_up and Engine.__init__, and of the functions of that file that they lead to by name."""
    owners = (trainer, engine, model, inspect.getmodule(trainer))
    members = [getattr(owner, name) for owner in owners for name in vars(owner)]
    helpers = [each for each in members if inspect.isfunction(each) and each.__module__ == trainer.__module__]
    reached = [method for method in (vars(trainer).get("set_up"), vars(engine).get("__init__")) if method]
    for function in reached:  # which grows
        named = set(re.findall(r"\w+", inspect.getsource(function))) - {"__init__"}
        reached += [helper for helper in helpers if helper.__name__ in named and helper not in reached]
    return [inspect.getsource(function) for function in reached]


def read_optimizer_state(source: Source, weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header of the checkpoint that holds these very weights; empty if there is none.

    Final weights come without the optimizer's state, so that is looked for in the source's run folder.
    """
    origin = source.lineage[0]
    step = origin.get("steps") or 0
    if any(name.startswith("optimizer/") for name in weights):  # the source is a checkpoint itself
        return weights, source.about
    checkpoint = Path(origin["folder"], "checkpoints", f"step_{step:09d}")
    if not Checkpoints.is_sound(checkpoint):
        return {}, {}
    tensors, about = read_tensors(checkpoint / "state.safetensors", already_checked=True)
    # The folder may hold another run by now, and final weights may be an average that no checkpoint has.
    if all(name in tensors and torch.equal(tensors[name], x) for name, x in weights.items()):
        return tensors, about
    return {}, {}


def rules_state(optimizer: Any) -> Iterator[tuple[str, Any, Tensor]]:
    """Optimizer.state_parts, less the running averages of the weights, which start anew."""
    return (part for part in optimizer.state_parts() if part[0].startswith("optimizer/"))


def without_fitting_state(optimizer: Any, tensors: dict[str, Tensor], tables: TokenAxes) -> list[str]:
    """The parameters that are new, or have another rule than in the source. A part of a rule's state would mislead."""
    names = set()
    for key, shard, x in rules_state(optimizer):
        for name, part in shard.by_parameter(x).items():
            saved = tensors.get(f"{key}/{name}")
            axes = tables.get(name, [])
            if saved is None or apart_from(saved.shape, axes) != apart_from(whole_shape(shard, part), axes):
                names.add(name)
    return sorted(names)


@torch.no_grad()
def take_optimizer_state(optimizer: Any, tensors: dict[str, Tensor], tables: TokenAxes, world: Any) -> list[str]:
    """Every rank calls this, and only rank 0 has the tensors. They do not depend on the source's number of ranks.

    Returns the parameters that keep their rule's first state. So do the rows by which a table has grown.
    """
    fresh = world.tell(without_fitting_state(optimizer, tensors, tables))
    for key, shard, x in rules_state(optimizer):
        world.share(x, shard.owner)  # only the owner has the first state
        for name, part in shard.by_parameter(x).items():
            if not tensors or name in fresh:
                continue
            saved = rows_of(shard, tensors[f"{key}/{name}"])
            common = tuple(slice(min(sizes)) for sizes in zip(part.shape, saved.shape, strict=True))
            part[common] = saved[common]
        world.share(x)
    return fresh
