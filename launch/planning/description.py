"""What a trainer says of a run: its answer to --describe. train/harness/describe.py documents the request."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..files import Json
from ..plan import ExtraSet, TrainingData, spelled


@dataclass(frozen=True)
class Description:
    """A key that only newer trainers send has a default, since a run keeps the trainer that it was started with."""

    # The data.
    input_bin: str
    input_val_bin: str
    missing: str  # why it cannot be read; the sizes are then assumed
    train_tokens: int

    # The model and its hardware.
    recipe: Json
    device: str
    torch_cuda: str | None
    precision: str
    compile: bool
    parameters: int

    # The length.
    steps: int
    tokens: int
    flops_per_token: list[float]  # at the first step and at the last
    executed_flops_per_token: float
    validations: int
    validation_tokens: int
    time_budget_minutes: float

    # Memory and disk.
    micro_batch: int
    accumulation: int
    recompute: bool
    memory_bytes: float  # per rank
    checkpoint_bytes: float
    snapshots: int
    disk_bytes: float

    trials: bool = False  # it will time its candidate kernels before it starts
    notes: list[str] = field(default_factory=list)
    init: Json = field(default_factory=dict)  # of a run that fine-tunes another: see train/programs/finetune.py
    config: Json = field(default_factory=dict)  # the recipe with the flags over it, as config.json will have it
    defaults: Json = field(default_factory=dict)  # of the trainer's Config, without the recipe
    idle_defaults: list[str] = field(default_factory=list)  # they would stand for other fields only as flags
    given: list[str] = field(default_factory=list)  # the fields that a flag or a variable has set
    weights: Json = field(default_factory=dict)  # what its file of weights will say of itself, and its shapes
    fork: Json = field(default_factory=dict)  # of a fork that has not begun: see train/harness/fork_description.py
    self_check: Json = field(default_factory=dict)  # its verdict, as far as that is known without running it

    # These are sent only for a mixture of several sets.
    extra_sets: list[Json] = field(default_factory=list)  # the fields of an ExtraSet, for each beside the first
    missing_sets: dict[str, str] = field(default_factory=dict)  # by place, why each cannot be read
    mixture: Json = field(default_factory=dict)  # see describe_mixture in train/harness/describe.py

    # These are sent only for data that could be read.
    tokenizer: str = ""
    source: str = ""
    files: dict[str, list[str]] = field(default_factory=dict)  # by split
    files_left_out: list[str] = field(default_factory=list)
    fingerprint: str = ""
    preview: str = ""  # its first tokens, as text
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_answer(cls, answer: Json) -> Description:
        return cls(**{key: value for key, value in answer.items() if key in cls.__dataclass_fields__})

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def data(self) -> TrainingData:
        return TrainingData(
            input_bin=self.input_bin,
            input_val_bin=self.input_val_bin,
            train_files=self.files.get("train", []),
            val_files=self.files.get("val", []),
            fingerprint=self.fingerprint,
            extra=[ExtraSet(**about) for about in self.extra_sets],
        )

    @property
    def extra_data(self) -> str:
        """The flag's value, with names and absolute paths."""
        return spelled(self.data.extra)
