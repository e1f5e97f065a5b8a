"""Run folders with lively weights, made without training, for every option of the model and for edited copies."""

import dataclasses
import importlib.util
import shutil

import torch
import train_gpt as gpt
from saved_model import SavedModel
from support import missing
from trainers import CPU, after, config, enliven, write_copy

BOS = 256
OPTIONS = {
    "tiny": ["--recipe=tiny"],
    "three_passes": ["--recipe=tiny", "--num-iterations=3", "--xsa-layers=2"],
    "slow": ["--recipe=slow"],
    "two_hour": ["--recipe=two_hour"],
    "nanochat": ["--recipe=nanochat"],
    "documents": ["--doc-attention", "--copy-pointer"],
}
IN_GPT = "            self.embedding = normal(1.0, stored_vocab, width)"
EDITS = {
    "cosine": [("F.silu(", "torch.cos(")],
    "smear": [("            x = embedded\n", "            x = embedded + F.pad(embedded, (0, 0, 2, 0))[:, :-2]\n")],
    "positions": [
        after(IN_GPT, 'self.register_buffer("places", torch.randn(cfg.seq_len, width), persistent=False)'),
        ("            x = embedded\n", "            x = embedded + self.places[: tokens.size(1)]\n"),
    ],
    "own_logits": [
        ("            logits = self.head_logits(h)\n", "            logits = self.head_logits(h.cumsum(1))\n")
    ],
}


def needs_package(*names):
    if absent := [name for name in names if not importlib.util.find_spec(name)]:
        missing(f"needs {', '.join(absent)}; .ci/run shows how to install it")


def save_run(folder, *flags, trainer=None, **about):
    """A finished run's weights, in its last phase."""
    module = gpt.import_trainer(trainer) if trainer else gpt
    cfg = config("--n-layer=4", "--n-head=2", "--mlp-hidden=48", *flags, module=module)
    model = enliven(module.GPT(cfg, about.get("vocab", 257), module.Kernels(), CPU))
    fixed = [field.name for field in dataclasses.fields(cfg) if not gpt.is_free(field)]
    about = {
        "config": {name: getattr(cfg, name) for name in fixed},
        "phase": {"stage": len(cfg.windows) - 1, "reuse": cfg.reuse != "none"},
        "precision": "fp32",
        "tokenizer": "bytes",
        "vocab": 257,
        "bos": BOS,
        "trainer_sha256": gpt.sha256_of(trainer) if trainer else gpt.own_digest(),
    } | about
    folder.mkdir(parents=True)
    module.write_tensors(folder / "model.safetensors", module.copy_weights(model), about)
    if trainer:
        shutil.copy(trainer, folder / "trainer.py")
    return SavedModel.open(folder)


def saved_by_name(top, release):
    """A function from a name in EVERY_MODEL to that model."""
    old = release / "train/train_gpt.py"

    def get(name):
        if (top / name).exists():
            return SavedModel.open(top / name)
        if name in OPTIONS:
            return save_run(top / name, *OPTIONS[name])
        if name in EDITS:
            return save_run(top / name, trainer=write_copy(top / f"{name}.py", *EDITS[name]))
        edits = {"release": [], "edited_release": EDITS["cosine"]}[name]
        return save_run(top / name, trainer=write_copy(top / f"{name}.py", *edits, original=old))

    return get


EVERY_MODEL = [*OPTIONS, *EDITS, "release", "edited_release"]


@torch.no_grad()
def plain_greedy(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(model.logits(torch.tensor(tokens[-model.cfg.seq_len :]))[-1].argmax()))
    return tokens
