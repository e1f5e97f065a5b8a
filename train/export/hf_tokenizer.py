"""A run's tokenizer as the files that AutoTokenizer reads. It puts BOS first, as training did."""

from __future__ import annotations

import json
import re
from typing import Any

from export import hf_chat
from harness.errors import UserError
from harness.gpt2_files import GPT2_MERGES, GPT2_VOCABULARY, in_tiktoken_cache
from inference.saved_model import SavedModel

PAD = "<|pad|>"
NOT_IN_UTF8 = (*range(0xFF, 0xF4, -1), 0xC1, 0xC0)  # no text has these bytes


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
    vocabulary = json.loads(in_tiktoken_cache(GPT2_VOCABULARY).read_bytes())
    _, *lines = in_tiktoken_cache(GPT2_MERGES).read_text("utf-8").strip().split("\n")
    merges = [(left, right) for left, right in map(str.split, lines)]
    return byte_level(vocabulary, merges, "<|endoftext|>")


def with_a_pad_token(tokenizer: Any, bos: int) -> tuple[Any, str | None]:
    """The tokenizer, and the name of a token that no text is made of; None if it has no id to spare.

    The token that ends a document will not do: collators leave padding out of the loss, so a tuned model would never
    learn to stop. A new id would need a new logit, and so change all the probabilities.
    """
    spec = json.loads(tokenizer.to_str())
    for token in spec["added_tokens"]:
        if token["special"] and token["id"] != bos and re.search(r"(?i)\bpad", token["content"]):
            return tokenizer, token["content"]

    model = spec["model"]
    if model["type"] != "BPE" or tokenizer.token_to_id(PAD) is not None:
        return tokenizer, None
    spellings = []
    if '"ByteLevel"' in json.dumps(spec["pre_tokenizer"]):
        spellings = [chr(byte) for byte in NOT_IN_UTF8]
    elif model["byte_fallback"]:
        spellings = [f"<0x{byte:02X}>" for byte in NOT_IN_UTF8]
    merged = {part for pair in model["merges"] for part in pair}
    for spelling in spellings:
        if spelling not in merged and model["vocab"].get(spelling, bos) != bos:
            model["vocab"][PAD] = model["vocab"].pop(spelling)
            renamed = type(tokenizer).from_str(json.dumps(spec))
            renamed.add_special_tokens([PAD])
            return renamed, PAD
    return tokenizer, None


def files_of(saved: SavedModel) -> tuple[dict[str, str], int | None]:
    """Each file's name and text, and the id that pads."""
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

    end_name = bos_name  # the next document's start is this one's end
    if saved.is_chat_model:
        tokenizer = hf_chat.with_chat_tokens(tokenizer, saved.about["special_tokens"])
        end_name = "<|assistant_end|>"
    tokenizer, pad_name = with_a_pad_token(tokenizer, bos)
    # A template is cut at spaces and colons, so it names BOS by a label.
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="BOS $A", pair="BOS $A BOS:1 $B:1", special_tokens=[{"id": "BOS", "ids": [bos], "tokens": [bos_name]}]
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos_name,
        "eos_token": end_name,
        "pad_token": pad_name,
        "padding_side": "right",  # after padding on the left, a loss would count the prediction of BOS from it
        "model_max_length": saved.about["config"]["seq_len"],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config, indent=1) + "\n"}
    if saved.is_chat_model:
        files["chat_template.jinja"] = hf_chat.template_for(tokenizer)
    return files, tokenizer.token_to_id(pad_name) if pad_name else None
