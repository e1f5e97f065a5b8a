"""The files of GPT-2's tokenizer, which set-up puts into tiktoken's cache."""

from __future__ import annotations

import os
from pathlib import Path

GPT2_VOCABULARY = "6c7ea1a7e38e3a7f062df639a5b80947f075ffe6"  # tiktoken's name for its vocab.json
GPT2_MERGES = "6d1cbeee0f20b3d9449abfede4726ed8212e3aee"  # and that for its merges


def in_tiktoken_cache(name: str) -> Path:
    return Path(os.environ.get("TIKTOKEN_CACHE_DIR", "/nonexistent"), name)
