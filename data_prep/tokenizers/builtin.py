"""The two built-in tokenizers, and the cache that lets jobs use GPT-2's without a network."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..common import UserError, sha256_of, well_formed, write_atomically
from ..letters import Spelling

OPENAI = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/"
GPT2_FILES = {  # tiktoken's name: the hub's name for the same bytes, and their SHA-256
    "encoder.json": ("vocab.json", "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"),
    "vocab.bpe": ("merges.txt", "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"),
}
SIZES = {"gpt2": (50257, 50256), "bytes": (257, 256)}  # vocabulary, BOS
CHAT_TOKENS = (  # in nanochat's order, in which they follow its BOS
    "<|user_start|>",
    "<|user_end|>",
    "<|assistant_start|>",
    "<|assistant_end|>",
    "<|python_start|>",
    "<|python_end|>",
    "<|output_start|>",
    "<|output_end|>",
)

# GPT-2's pattern looks ahead, to leave a run of whitespace's last character for the next word. That one look-ahead puts
# the whole pattern on a backtracking engine, where most of the time goes. This pattern has none: mark_cuts finds those
# places first, and puts there a character that nothing matches. The tokens are the same.
CUT = "\0"
START = "\1"  # stands for BOS while a batch's documents are joined
PLAIN_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}\x00]+|\s+"
# Unicode's White_Space, which is Python's less four separators. U+3000 is the last.
IS_SPACE = np.array([chr(code).isspace() and not 0x1C <= code <= 0x1F for code in range(0x3002)])


class NotCached(UserError):
    """A tokenizer must be fetched, and the network may not be used."""


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@dataclass
class Tokenizer:
    bos: int
    encode: Callable[[list[str]], np.ndarray]  # each document after a BOS, as one array of `dtype`
    name: str  # for the manifest: it differs whenever the tokenizer does
    vocab_size: int
    files: dict[str, bytes] = field(default_factory=dict)  # to store with the data, by name
    chat_tokens: dict[str, int] = field(default_factory=dict)  # the ids of those CHAT_TOKENS that it has
    appended_tokens: int = 0  # how many of them were appended for conversations, and so are not in `files`

    @property
    def dtype(self) -> np.dtype:
        return dtype_for(self.vocab_size)

    def spelling(self) -> Spelling:
        if self.name == "bytes":
            return Spelling.of_bytes(self.bos)
        if self.name == "gpt2":
            return Spelling.of_gpt2(cached_file("encoder.json").read_bytes(), self.bos)
        return Spelling.of_tokenizer(self.files["tokenizer.json"], self.bos)


def cache_folder() -> Path:
    """tiktoken's, which is set here if the user has not."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slowrun-playbook/tiktoken")
    return Path(os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(default)))


def cached_file(name: str) -> Path:
    """Where tiktoken looks for one of GPT-2's files, so that other trainers find it too."""
    return cache_folder() / hashlib.sha1((OPENAI + name).encode()).hexdigest()


def read_url(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=20) as reply:
        return reply.read()


def fetch_into(path: Path, urls: list[str], digest: str) -> None:
    """From the first address that gives the right bytes."""
    failures = []
    for url in urls:
        try:
            content = read_url(url)
        except OSError as error:
            failures.append(str(error))
            continue
        if hashlib.sha256(content).hexdigest() == digest:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
            return
        failures.append("wrong checksum")
    raise UserError(
        f"GPT-2's tokenizer is not in {path.parent} and cannot be fetched ({'; '.join(failures)}): "
        "run `bash setup_env.sh` where there is internet"
    )


def fetch_gpt2() -> None:
    """Fill the cache. tiktoken's own download has no timeout, and only one source."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    for name, (hub_name, digest) in GPT2_FILES.items():
        path = cached_file(name)
        if not path.exists() or sha256_of(path) != digest:
            fetch_into(path, [f"{endpoint}/openai-community/gpt2/resolve/main/{hub_name}", OPENAI + name], digest)


def encode_bytes(documents: list[str]) -> np.ndarray:
    # 0xFF never occurs in UTF-8, so it can stand for BOS while the documents are joined.
    joined = b"\xff".join([b"", *(well_formed(text).encode() for text in documents)])
    tokens = np.frombuffer(joined, np.uint8).astype(np.uint16)
    tokens[tokens == 0xFF] = 256
    return tokens


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def cut_places(codes: np.ndarray) -> np.ndarray:
    """Before the last of several whitespace characters, where a word or sign follows."""
    space = IS_SPACE.take(codes, mode="clip")
    return np.flatnonzero(space[:-2] & space[1:-1] & ~space[2:]) + 1


def mark_cuts(text: str) -> str:
    codes = code_points(text)
    places = cut_places(codes)
    places = places[codes[places + 1] != ord(START)]  # whitespace that ends a document stays whole
    return np.insert(codes, places, ord(CUT)).tobytes().decode("utf-32-le")


def cut_up(text: str) -> list[str]:
    """Pieces that need no look-ahead, which would overflow tiktoken's stack on a million spaces."""
    edges = [0, *cut_places(code_points(text)).tolist(), len(text)]
    return [text[start:stop] for start, stop in itertools.pairwise(edges)]


def load_gpt2() -> Tokenizer:
    import tiktoken
    from tiktoken_ext.openai_public import gpt2

    fetch_gpt2()
    size, bos = SIZES["gpt2"]
    definition = gpt2()
    exact = tiktoken.Encoding(**definition)
    quick = tiktoken.Encoding(
        "quick", pat_str=PLAIN_PATTERN, mergeable_ranks=definition["mergeable_ranks"], special_tokens={START: bos}
    )

    def encode(documents: list[str]) -> np.ndarray:
        # One call for a whole batch holds no GIL for milliseconds at a time, so threads scale to every core.
        joined = START.join(["", *documents])
        if CUT not in joined and joined.count(START) == len(documents):
            with contextlib.suppress(UnicodeEncodeError):
                return quick.encode_to_numpy(mark_cuts(joined), allowed_special="all").astype(np.uint16)
        if len(documents) > 1:  # only the document that holds our marks, or half a surrogate pair, need be slow
            return np.concatenate([encode([text]) for text in documents])
        pieces = map(exact.encode_ordinary, cut_up(well_formed(documents[0])))
        return np.fromiter(itertools.chain([bos], *pieces), np.uint16)

    return Tokenizer(bos, encode, "gpt2", size)


def load(name: str) -> Tokenizer:
    if name == "gpt2":
        return load_gpt2()
    size, bos = SIZES[name]
    return Tokenizer(bos, encode_bytes, name, size)
