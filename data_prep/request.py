"""What a preparation is asked to make."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .common import ALL
from .overlap import LEAST_HELD_TOKENS

CLIMBMIX = "hf:karpathy/climbmix-400b-shuffle"
ALIASES = {
    "fineweb": "hf:HuggingFaceFW/fineweb:sample-10BT:train",
    "fineweb-edu": "hf:HuggingFaceFW/fineweb-edu:sample-100BT:train",
    "climbmix": CLIMBMIX,
}
OFFICIAL_SEQ_SIZE = 2049
OFFICIAL = {  # the request that gives Slowrun's published files
    "source": ALIASES["fineweb"],
    "tokenizer": "gpt2",
    "train_tokens": 10**8,
    "val_tokens": 10**7,
    "format": "slowrun",
    "seq_size": OFFICIAL_SEQ_SIZE,
    "revision": None,
}
OFFICIAL_SHA256 = {
    "fineweb_val.pt": "6868ed375b289a89c72c2f9df1ecbdcff700c4b9478ca806435d2dbfad8573b1",
    "fineweb_train.pt": "36e7c95c1e7f6ed952fb002d76a03044e8617fea7e696a68d7dc1ce78465dcaf",
}
VALIDATION_SHARE = 0.05  # of the tokens of conversations, unless VAL_TOKENS is set
NO_OWN_VALIDATION = "VAL_TOKENS=all needs a source with a validation split of its own: give a count"
TOO_WIDE = "Slowrun's files hold only ids below 65,536: use DATA_FORMAT=llmc or megatron"


@dataclass
class Request:
    """The flags, which `flags.make_parser` explains, with their defaults filled in."""

    source: str
    out: str
    tokenizer: str | None  # None when token files are converted as they are
    vocab_size: int | None
    train_tokens: int
    val_tokens: int
    format: str
    shard_tokens: int
    seq_size: int
    text_column: str
    split_at: str | None
    ignore_splits: bool
    keep_repeats: bool
    encoding: str
    revision: str | None
    workers: int
    work_dir: str | None
    part: int | None
    parts: int
    download: bool
    describe: str | None
    content: str  # "text" or "conversations"
    max_conversation_tokens: int
    skip_malformed: bool
    shards: int | None
    awaited_vocab: int | None = None
    awaited_chat_tokens: bool = False
    is_mix: bool = False  # whether the source is a mix file
    val_is_share: bool = False  # whether validation that is cut from the source is also held to VALIDATION_SHARE of it
    convert: bool = False  # whether the source is token files
    format_is_default: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def on_hub(self) -> bool:
        return self.source.startswith("hf:")

    @property
    def from_files(self) -> bool:
        return self.source.startswith("/") and not self.is_mix

    @property
    def holds_conversations(self) -> bool:
        return self.content == "conversations"

    @property
    def work(self) -> Path:
        """The folder for unfinished work."""
        if self.to_s3:
            return Path(str(self.work_dir))
        return Path(self.out, ".prepare")

    @property
    def to_s3(self) -> bool:
        return self.out.startswith("s3://")

    @property
    def wanted(self) -> int:
        """The most tokens that the source's training text must give: validation may have to come out of it."""
        return self.train_tokens + (self.val_tokens if self.val_tokens < ALL else 0)

    @property
    def held_tokens(self) -> int:
        """How far the source's own validation and test text are read, to be kept out of training."""
        return max(self.val_tokens, LEAST_HELD_TOKENS)

    @property
    def budgets(self) -> dict[str, int]:
        """The tokens asked for, by split."""
        return {"val": self.val_tokens, "train": self.train_tokens}


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """How two identities differ, in words; empty if they do not."""
    changed = [key for key in {**new, **old} if old.get(key) != new.get(key)]
    if changed == ["source_files"]:
        return "the source files have changed since"
    if changed == ["tokenizer_file"]:
        return "the tokenizer's file has changed since"
    shown = [key for key in changed if key not in ("source_files", "tokenizer_file")] or changed
    return ", ".join(f"{key} was {old.get(key)}, now {new.get(key)}" for key in shown)


def is_official(args: Request) -> bool:
    return args.text_column == "text" and all(getattr(args, key) == value for key, value in OFFICIAL.items())
