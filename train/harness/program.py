"""What a job does with a trainer: train it, or run something that is built on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from harness.data import Data
from harness.ranks import World

Json = dict[str, Any]


class Program:
    """Plain training. Each file of train/programs/ that is built on a trainer extends this."""

    is_checked = True  # whether the trainer must pass its self-check first
    takes_init_from = False

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.config_class = trainer.config_class
        self.schedule_class = trainer.schedule_class
        self.engine_class = trainer.engine_class

    @contextlib.contextmanager
    def flags(self, given: Sequence[str]) -> Iterator[list[str]]:
        """The flags to parse, for those that were given."""
        yield list(given)

    def settle(self, cfg: Any) -> Any:
        """The config as the run will have it."""
        return cfg

    def open_data(self, cfg: Any) -> Data:
        """The points of a sweep may share the result, so what concerns one run belongs in `check_data`."""
        return Data(cfg)

    def check_data(self, cfg: Any, data: Data) -> None:
        """Refuse data that does not suit this run, and note on it what the run starts from."""

    def held_out_tokens(self, cfg: Any) -> int:
        """The most that `open_data` takes out of the training data, beside the config's own held-out rows."""
        return 0

    def data_to_expect(self) -> Json:
        """Of data that cannot be read yet: the size of Slowrun's."""
        return {"train_tokens": 10**8, "val_tokens": 10**7, "vocab": 50257}

    def check_sizes(self, cfg: Any, train_tokens: int, val_tokens: int) -> None:
        """Refuse too little text, where the usual advice would not fit this program."""

    def extra_bytes(self, parameters: int) -> int:
        """What it holds beside the trainer's own, on each device and in each checkpoint."""
        return 0

    def amend_description(self, run: Json, model: Any) -> None:
        """Add to what `--describe` says of a run, or refuse the run."""

    def run(self, cfg: Any, world: World) -> None:
        self.trainer(cfg, world).run()
