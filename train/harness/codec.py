"""Between text and token ids, for each tokenizer that prepare_data knows. It never downloads."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from harness.gpt2_files import GPT2_MERGES, GPT2_VOCABULARY, in_tiktoken_cache

# C0 and C1 controls but for tab and newline, overrides of the writing direction, and surrogates.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class TokenizerUnavailable(Exception):
    """The tokenizer is unknown, or is not on this machine. The message says what to do."""


@dataclass(frozen=True)
class Codec:
    encode: Callable[[str], list[int]]  # adds no BOS; a special token's spelling is plain text
    decode: Callable[[list[int]], str]  # leaves special tokens out


def byte_codec() -> Codec:
    def decode(ids: list[int]) -> str:
        return bytes(i for i in ids if i < 256).decode(errors="replace")

    return Codec(lambda text: list(text.encode()), decode)


def gpt2_codec() -> Codec:
    # The cache may hold other tokenizers, and tiktoken would download a file that it lacks.
    if not all(in_tiktoken_cache(name).is_file() for name in (GPT2_VOCABULARY, GPT2_MERGES)):
        raise TokenizerUnavailable(
            "GPT-2's tokenizer is not in TIKTOKEN_CACHE_DIR: run `bash setup_env.sh`, and use submit.sh"
        )
    import tiktoken

    encoding = tiktoken.get_encoding("gpt2")
    return Codec(encoding.encode_ordinary, lambda ids: encoding.decode([i for i in ids if i < encoding.eot_token]))


def stored_codec(content: bytes, bos: int) -> Codec:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise TokenizerUnavailable("this tokenizer needs an extra: EXTRAS=tokenizers bash setup_env.sh") from None
    tokenizer = Tokenizer.from_str(content.decode())
    tokenizer.encode_special_tokens = True

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    return Codec(encode, lambda ids: tokenizer.decode([i for i in ids if i != bos]))


def load_codec(name: str, bos: int, stored: bytes | None = None) -> Codec:
    """`stored` is the tokenizer.json of the data or the run, if it has one."""
    if name == "bytes":
        return byte_codec()
    if name == "gpt2":
        return gpt2_codec()
    if stored:
        return stored_codec(stored, bos)
    raise TokenizerUnavailable(f"the tokenizer is {name}, and no tokenizer.json says how its ids become text")


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey. No-break spaces and joiners are text, and stay."""
    return CONTROL_CHARACTERS.sub("\ufffd", text)
