"""Trainers in this process: engines with lively weights, and edited copies of train_gpt.py."""

import zlib

import numpy as np
import torch
import train_gpt as gpt
from support import SMALL, TRAINER

CPU = torch.device("cpu")


def config(*flags, module=gpt):
    return module.parse_config([*SMALL, *flags])[0]


def enliven(model):
    """Weights far from the quiet start, where most gradients are zero. They follow from their names alone."""
    for name, p in model.named_parameters():
        drawn = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(p.shape)
        p.data.copy_(torch.tensor(drawn * (p.size(1) ** -0.5 if p.dim() == 2 else 0.5)))
    return model


def engine_for(*flags, module=gpt, lively=True, **kernels):
    engine = module.Engine(config(*flags, module=module), 257, module.Kernels(**kernels), module.World(CPU))
    if lively:
        enliven(engine.model)
    return engine


def some_rows(count=16, length=33, seed=0):
    """Each has a document's start or two in it."""
    tokens = np.random.RandomState(seed).randint(270, size=(count, length))
    return torch.tensor(tokens).clamp(max=256)


def write_copy(path, *edits, original=TRAINER):
    """Each edit is a piece of the original that it has once, and what replaces it."""
    text = original.read_text()
    for old, new in edits:
        assert text.count(old) == 1, f"{old!r} is there {text.count(old)} times"
        text = text.replace(old, new)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def edited(path, *edits):
    return gpt.import_trainer(write_copy(path, *edits))


def after(line, *added):
    """An edit that adds lines below one, at its indentation."""
    indent = line[: len(line) - len(line.lstrip())]
    return line + "\n", "".join(f"{text}\n" for text in (line, *(indent + new for new in added)))
