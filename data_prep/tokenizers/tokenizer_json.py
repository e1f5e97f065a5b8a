"""Any tokenizer but gpt2 and bytes is held as a tokenizer.json, the format of the `tokenizers` library.

The file is stored with the data. It is put in a standard form first, and everything else follows from that form alone:
BOS, the name and each token's bytes. So a stored file that is given as TOKENIZER again is the same tokenizer.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ..common import BadSource, UserError, first_line, well_formed
from .builtin import CHAT_TOKENS, Tokenizer, dtype_for

Definition = dict[str, Any]  # a parsed tokenizer.json, whose fields are the library's

FILE_NAMES = ("tokenizer.json", "token_bytes.json")
NEW_BOS = "<|bos|>"
START_NAMES = ("bos", "sos", "beginoftext", "beginofsentence", "startoftext", "s", "cls")
END_NAMES = ("endoftext", "eos", "eod", "eot", "sep")  # between documents, these do as well
MOST_CHANGE = 0.001  # of a text's bytes
PROBE = "It's 1234567 o'clock,\tWE'LL see:  naïve İ ﬁn café\r\n\n   x=f(y)/z; 日本語 Привет 🙂 <|endoftext|>  \n \n  "


def library(needed_by: str = "this TOKENIZER") -> ModuleType:
    try:
        import tokenizers
    except ImportError:
        raise UserError(f"{needed_by} needs the tokenizers library: EXTRAS=tokenizers bash setup_env.sh") from None
    if not tokenizers.__version__.startswith("0."):  # 1.0 has another interface, and cannot train
        raise UserError(f"tokenizers {tokenizers.__version__} is too new: EXTRAS=tokenizers bash setup_env.sh")
    return tokenizers


def byte_level(model: Any, pattern: str) -> Any:
    """One of the library's tokenizers, which splits text by a pattern and gives the model each piece's bytes."""
    tokenizers = library()
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine = tokenizers.Tokenizer(model)
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, to_bytes])
    engine.decoder = tokenizers.decoders.ByteLevel()
    return engine


def byte_spelling() -> Callable[[bytes], str]:
    """Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
    table = {byte: 0x100 + index for index, byte in enumerate(unprintable)}
    return lambda token: token.decode("latin-1").translate(table)


def special_token(content: str, token_id: int) -> dict[str, Any]:
    """An entry of "added_tokens"."""
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, **matching, "special": True}


def special_ids(definition: Definition) -> dict[str, int]:
    """The tokens that text must never turn into. The one for unknown text is not among them."""
    model = definition["model"]
    return {
        token["content"]: token["id"]
        for token in definition["added_tokens"]
        if token["special"] and token["content"] != model.get("unk_token") and token["id"] != model.get("unk_id")
    }


def bos_of(definition: Definition) -> str | None:
    """The special token that best marks a document's start, by the letters of its name."""
    specials = special_ids(definition)
    for wanted in (*START_NAMES, *END_NAMES):
        for content in sorted(specials, key=len):  # <s> before </s>
            if re.sub("[^a-z]", "", content.lower()) == wanted:
                return content
    return None


def standard_form(content: bytes, origin: str) -> bytes:
    """Without truncation, padding, dropout and added markers, and with a BOS, which is appended if there is none."""
    tokenizers = library()
    try:
        text = content.decode("utf-8-sig")
        vocabulary = tokenizers.Tokenizer.from_str(text).get_vocab()
        definition = json.loads(text)
        size = max(vocabulary.values()) + 1
    except Exception as error:  # the library raises nothing more specific
        raise BadSource(f"{origin} is not a tokenizer.json of the tokenizers library ({first_line(error)})") from None
    definition.update(truncation=None, padding=None, post_processor=None)
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None
    for token in definition.setdefault("added_tokens", []):
        token["id"] = vocabulary[token["content"]]  # the library goes by this, whatever the file says
    if not bos_of(definition):
        definition["added_tokens"].append(special_token(NEW_BOS, vocabulary.get(NEW_BOS, size)))
    return json.dumps(definition, ensure_ascii=False).encode()


def token_bytes(definition: Definition, engine: Any, size: int) -> list[int] | None:
    """Each id's length in raw bytes. Only a byte-level BPE that leaves its text as it is has such lengths."""
    model = definition["model"]
    is_byte_level = '"ByteLevel"' in json.dumps(definition.get("pre_tokenizer"))
    if not is_byte_level or "merges" not in model or model.get("end_of_word_suffix"):
        return None
    lengths = [0] * size
    for token, token_id in model["vocab"].items():
        lengths[token_id] = len(token)  # it is spelt with one character for each byte
    for token in definition["added_tokens"]:
        lengths[token["id"]] = 0 if token["special"] else len(token["content"].encode())
    ids = engine.encode(PROBE).ids
    is_lossless = engine.decode(ids) == PROBE and sum(lengths[token_id] for token_id in ids) == len(PROBE.encode())
    return lengths if is_lossless else None


def load(content: bytes) -> Tokenizer:
    """`content` is in standard form."""
    definition = json.loads(content)
    engine = library().Tokenizer.from_str(content.decode())
    engine.encode_special_tokens = True  # their names in a text are plain text
    size = max(engine.get_vocab().values()) + 1
    dtype = dtype_for(size)
    bos = engine.token_to_id(bos_of(definition))
    specials = set(special_ids(definition).values())

    def without_specials(text: str) -> list[int]:
        """SentencePiece's models hold </s> and the like as pieces of text too. Cut in half, they no longer match."""
        encoding = engine.encode(text)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        cuts = [(start + stop) // 2 for token_id, (start, stop) in spans if token_id in specials]
        pieces = [text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)])]
        return [token_id for piece in pieces for token_id in engine.encode(piece).ids if token_id not in specials]

    def encode(documents: list[str]) -> np.ndarray:
        texts = [well_formed(text) for text in documents]
        tokens = []
        for text, encoding in zip(texts, engine.encode_batch_fast(texts), strict=True):
            ids = encoding.ids
            tokens.append(bos)
            tokens += ids if specials.isdisjoint(ids) else without_specials(text)
        return np.array(tokens, dtype)

    files = {"tokenizer.json": content}
    if lengths := token_bytes(definition, engine, size):
        files["token_bytes.json"] = json.dumps(lengths).encode()
    digest = hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()
    name = f"{type(engine.model).__name__.lower()}-{size}-{digest[:12]}"
    chat_tokens = {token: token_id for token, token_id in special_ids(definition).items() if token in CHAT_TOKENS}
    return Tokenizer(bos, encode, name, size, files, chat_tokens)


def changes_size(tokenizer: Tokenizer, texts: list[str]) -> bool:
    """Whether the tokens of these texts stand for another number of bytes, by more than a stray accent would.

    NFC composes letters, and an added token may swallow the spaces beside it.
    """
    lengths = np.array(json.loads(tokenizer.files["token_bytes.json"]))
    size = sum(len(well_formed(text).encode()) for text in texts)
    return bool(abs(lengths[tokenizer.encode(texts)].sum() - size) > MOST_CHANGE * size)


def share_lost(tokenizer: Tokenizer, texts: list[str]) -> float:
    """Of the texts' bytes but for whitespace: those that a loaded tokenizer drops, or reads as its unknown token."""
    letters = np.array([len(b"".join(piece.split())) for piece in tokenizer.spelling().pieces])  # (ids,)
    model = json.loads(tokenizer.files["tokenizer.json"])["model"]
    if model.get("unk_id") is not None:
        letters[model["unk_id"]] = 0
    elif model.get("unk_token") and model["unk_token"] in model["vocab"]:
        letters[model["vocab"][model["unk_token"]]] = 0
    size = sum(len("".join(well_formed(text).split()).encode()) for text in texts)
    try:
        spelt = int(letters[tokenizer.encode(texts)].sum())
    except Exception:  # it has no unknown token. Tokenizing fails too, and names the document
        return 0.0
    return (size - spelt) / max(1, size)
