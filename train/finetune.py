"""Train on from another run's weights, with that run's own trainer unless --trainer names another copy.

    python train/finetune.py --init-from runs/base --input-bin DATA --run-dir runs/tuned

It takes the trainer's flags, runs under torchrun, and resumes as the trainer does, also once the source has gone.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType

import init_source
import with_trainer
from train_gpt import UserError, leave, make_parser


def enter(start: init_source.Start) -> ModuleType:
    """fine_tuning.py, built on the chosen trainer."""
    if start.trainer != init_source.SHIPPED_TRAINER:
        if b"\nFORMAT_VERSION" not in start.trainer.read_bytes():  # another program might train as it is imported
            raise UserError(f"{start.trainer} is no copy of train_gpt.py, so it cannot start from a run: name one")
        try:
            with_trainer.use_trainer(start.trainer)
        except Exception as error:
            raise UserError(
                f"{with_trainer.place_in(error, start.trainer) or start.trainer} does not load as a copy of "
                f"train_gpt.py ({type(error).__name__}: {error}): fix it, or name another trainer"
            ) from None
    import fine_tuning

    fine_tuning.start_from(start.source)
    return fine_tuning


def main(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        from fine_tuning import FineTuneConfig

        parser = make_parser(FineTuneConfig)
        parser.description = __doc__
        parser.print_help()
        return
    try:
        start = init_source.find_start(argv)
        fine_tuning = enter(start)
    except (UserError, OSError) as error:
        leave(1, f"error: {error}")
    if os.environ.get("RANK", "0") == "0":
        for note in start.notes:
            print(f"note: {note}", flush=True)
    sys.argv[1:] = start.flags
    fine_tuning.gpt.launch(lambda cfg, world: fine_tuning.FineTuner(cfg, world, start.trainer).run())


if __name__ == "__main__":
    main(sys.argv[1:])
