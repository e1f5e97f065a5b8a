"""Run one of the programs in this folder on an edited copy of train_gpt.py.

    python train/with_trainer.py my_gpt.py chain.py --recipe unlimited --input-bin DATA --run-dir RUN

The program's `import train_gpt` then gives the copy, and the copy finds the recipes that lie here. A copy of the first
release is given what the programs have come to use since.
"""

from __future__ import annotations

import importlib.util
import math
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

HERE = Path(__file__).absolute().parent


def import_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def keep_old_recipes(old: Any, present: Any) -> None:
    """The first release has no meta-gradient step, so tiny and slow stay what they were then."""
    load_recipe = old.load_recipe
    layer_of = old.layer_of

    def load_old_recipe(kind: Any, name: str, *more: Any) -> Any:
        dated = present.OLD_RECIPES.get(name)
        is_there = Path(old.__file__).with_name("recipes").joinpath(f"{dated}.toml").exists()
        return load_recipe(kind, dated if is_there else name, *more)

    def without_the_switch(kind: Any, values: dict[str, Any], origin: str) -> Any:
        return layer_of(kind, {key: value for key, value in values.items() if (key, value) != ("mg_every", 0)}, origin)

    old.load_recipe = load_old_recipe
    old.layer_of = without_the_switch


def add_later_names(old: Any, present: Any) -> None:
    """Each of these reads only what the first release's classes already have."""

    def shapes_only(cfg: Any, vocab: int, kernels: Any, on_gpu: bool) -> Any:
        model = old.GPT(cfg, vocab, old.Kernels(kernels.precision), old.torch.device("meta"))
        model.kernels = kernels
        model.chunk_rows = old.loss_chunk_rows(vocab, on_gpu, kernels.compile)
        return model

    def micro_batch_plan(cfg: Any, ranks: int, most: int) -> tuple[int, int]:
        share = math.ceil(cfg.batch_rows / ranks)
        return present.even_size(share, most), math.ceil(share / most)

    def model_notes(model: Any, ranks: int) -> list[str]:
        return ["this trainer is from before the meta-gradient step, so tiny and slow are the recipes of July 2026"]

    names = {"shapes_only": shapes_only, "micro_batch_plan": micro_batch_plan, "model_notes": model_notes}
    for name in ("USABLE_MEMORY", "ceil_div", "head_parameters", "named_state", "running_averages"):
        names[name] = getattr(present, name)
    for name, value in names.items():
        vars(old).setdefault(name, value)
    vars(old).setdefault("check_outputs", lambda cfg: None)
    vars(old).setdefault("tunes", lambda cfg, on_gpu: False)

    members = {
        old.Data: {"warnings": (), "left_out": (), "tokenizer_files": lambda data: {}},
        old.GPT: {
            "head_logits": present.GPT.head_logits,
            "logits": present.version_1_logits,
            "autocast": lambda model: old.contextlib.nullcontext(),
        },
        old.Optimizer: {"broadcast_weights": present.Optimizer.broadcast_weights},
    }
    for kind, added in members.items():
        for name, value in added.items():
            if not hasattr(kind, name):
                setattr(kind, name, value)


def use_trainer(path: Path) -> ModuleType:
    """Make `import train_gpt` give this file."""
    # A file beside the copy may be named as one of ours is. The copy gets its own, and the programs get ours.
    ours = {file.stem for file in HERE.glob("*.py")} - {"train_gpt"}
    loaded = {name: sys.modules.pop(name) for name in ours & sys.modules.keys()}
    sys.path.insert(0, str(path.parent))
    trainer = import_file(path, "train_gpt")
    sys.path.remove(str(path.parent))
    sys.path[:] = [str(HERE), *sys.path, str(path.parent)]
    for name in ours:
        sys.modules.pop(name, None)
    sys.modules.update(loaded)

    if not (path.parent / "recipes/tiny.toml").exists():
        trainer.__file__ = str(HERE / "train_gpt.py")
    if trainer.FORMAT_VERSION == 1:
        present = import_file(HERE / "train_gpt.py", "present_train_gpt")
        keep_old_recipes(trainer, present)
        add_later_names(trainer, present)
    return trainer


def place_in(error: Exception, path: Path) -> str:
    """The last line of the copy that an error passed through; empty if it passed through none."""
    if isinstance(error, SyntaxError) and error.filename == str(path):
        return f"{path}, line {error.lineno}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else ""


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        sys.exit(__doc__)
    path = Path(argv[0]).absolute()
    program = HERE / argv[1]
    try:
        use_trainer(path)
        sys.argv = [str(program), *argv[2:]]
        runpy.run_path(str(program), run_name="__main__")
    except Exception as error:
        place = place_in(error, path)
        first_line = "".join(str(error).splitlines()[:1])
        message = f"error: {place or path}: {type(error).__name__}: {first_line}"
        if program.name == "describe.py":
            sys.exit(f"{message}. Fix that; or, if the file runs only on a compute node, set CHECK_TRAINER=0")
        if not place:
            raise
        sys.exit(message)


if __name__ == "__main__":
    main(sys.argv[1:])
