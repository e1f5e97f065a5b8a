"""Runs that are really trained, in this process."""

import contextlib
import signal
import sys

import eval_model
import eval_request
import finetune
import init_source
import train_gpt as gpt
from support import SMALL
from trainers import CPU

SHORT = [*SMALL, "--max-train-steps=12", "--eval-every=3", "--eval-tokens=1024", "--wandb-project="]


def run_here(trainer, stop_at=None):
    """A trainer takes the signals of its process, and keeps its folder locked."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    poll = trainer.poll

    def stopping(step, wish=False):
        trainer.stop_requested = step == stop_at
        return poll(step, wish)

    trainer.poll = stopping
    try:
        trainer.run()
    finally:
        trainer.claim.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return trainer.folder


def train_here(data, folder, *flags, module=gpt, stop_at=None):
    cfg, _ = module.parse_config([*SHORT, f"--input-bin={data}", f"--run-dir={folder}", *flags])
    return run_here(module.Trainer(cfg, module.World(CPU)), stop_at)


@contextlib.contextmanager
def fine_tuning_of(*argv):
    """finetune.py changes what `import train_gpt` gives, so that is put back."""
    path, parse_config = list(sys.path), gpt.parse_config
    try:
        start = init_source.find_start(list(map(str, argv)))
        module = finetune.enter(start)
        yield module, module.parse_config(start.flags)[0], start
    finally:
        sys.modules.pop("fine_tuning", None)
        sys.modules["train_gpt"], sys.path[:], gpt.parse_config = gpt, path, parse_config


def fine_tune_here(source, data, folder, *flags, stop_at=None):
    words = [f"--init-from={source}", f"--input-bin={data}", f"--run-dir={folder}", "--wandb-project="]
    with fine_tuning_of(*words, "--max-train-steps=10", *flags) as (module, cfg, start):
        return run_here(module.FineTuner(cfg, module.gpt.World(CPU), start.trainer), stop_at)


def evaluate_here(model, folder, *flags):
    """eval.json; empty if the evaluation has stopped."""
    args = eval_request.parse([f"--model={model}", f"--run-dir={folder}", *map(str, flags)])
    evaluation = eval_model.Evaluation(args, gpt.World(CPU))
    try:
        evaluation.run()
    finally:
        if hasattr(evaluation, "claim"):
            evaluation.claim.close()
    return gpt.read_json(folder / "eval.json")
