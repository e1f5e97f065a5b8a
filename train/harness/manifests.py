"""What prepare_data has recorded beside the tokens. This takes only what the Data of every release has."""

from __future__ import annotations

from typing import Any

from harness.data import Data
from harness.letters import Spelling
from harness.overlap import spelling_for


def manifests_of(data: Data) -> list[dict[str, Any] | None]:
    """The Data of an older release has only one."""
    return list(data.manifests.values()) if hasattr(data, "manifests") else [data.manifest]


def holds_conversations(data: Data) -> bool:
    return any(manifest and manifest.get("content") == "conversations" for manifest in manifests_of(data))


def stored_tokenizer(data: Data) -> bytes | None:
    """The tokenizer.json that prepare_data left beside the tokens, if it left one."""
    if not any(manifest and "tokenizer.json" in manifest["files"] for manifest in manifests_of(data)):
        return None
    file = next(file for name, file in data.near.items() if name.endswith("/tokenizer.json"))
    return file.read(0, file.size)


def spelling_of(data: Data) -> Spelling:
    return spelling_for(data.tokenizer, data.vocab, data.bos, stored_tokenizer(data))
