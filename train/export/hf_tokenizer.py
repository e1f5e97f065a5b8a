"""A run's tokenizer as the files that AutoTokenizer reads. It puts BOS first, as training did."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from harness.data import GPT2_VOCABULARY
from harness.errors import UserError
from inference.saved_model import SavedModel

GPT2_MERGES = hashlib.sha1(b"https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/vocab.bpe").hexdigest()


def byte_level(vocabulary: dict[str, int], merges: list[tuple[str, str]], bos_name: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=bool(merges))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([bos_name])
    return tokenizer


def for_bytes() -> Any:
    """Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    spelling = {byte: chr(0x100 + index) for index, byte in enumerate(unprintable)}
    return byte_level({spelling.get(byte, chr(byte)): byte for byte in range(256)}, [], "<|bos|>")


def for_gpt2() -> Any:
    """From the two files in tiktoken's cache."""
    cache = Path(os.environ["TIKTOKEN_CACHE_DIR"])
    vocabulary = json.loads((cache / GPT2_VOCABULARY).read_bytes())
    _, *lines = (cache / GPT2_MERGES).read_text("utf-8").strip().split("\n")
    merges = [(left, right) for left, right in map(str.split, lines)]
    return byte_level(vocabulary, merges, "<|endoftext|>")


def write(saved: SavedModel, folder: Path) -> None:
    import tokenizers

    name = saved.about["tokenizer"]
    if name == "bytes":
        tokenizer = for_bytes()
    elif name == "gpt2":
        tokenizer = for_gpt2()
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(saved.folder / "tokenizer.json"))
    bos = saved.about["bos"]
    bos_name = tokenizer.id_to_token(bos)
    if bos_name is None:
        raise UserError(f"the tokenizer.json in {saved.folder} is not the run's own: restore it from the run's data")

    # A template is cut at spaces and colons, so it names BOS by a label.
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="BOS $A", pair="BOS $A BOS:1 $B:1", special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [bos_name]}]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos_name,
        "eos_token": bos_name,  # the next document's start is this one's end
        "pad_token": bos_name,
        "padding_side": "left",
        "model_max_length": saved.about["config"]["seq_len"],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")
