"""Which tokenizer a set of token files is of. A manifest, a BOS or a flag must say so: it is never guessed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.config import RunConfig
from harness.corpus import READERS, Corpus
from harness.errors import UserError
from harness.files import read_json
from harness.gpt2_files import GPT2_VOCABULARY, in_tiktoken_cache
from harness.saved_files import read_header
from harness.surveys import has_all_tokens
from harness.token_formats import File, Shard

TOKENIZERS = {"bytes": (257, 256), "gpt2": (50257, 50256), "llama3": (128256, 128000)}  # vocabulary, BOS
UNKNOWN = "unknown"
GPT2_VOCABULARY_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
GLANCE = 8192  # tokens
# Shares of distinct pairs of neighbours. Text that GPT-2 encoded whole had up to 0.0001, and line by line up to 0.008.
MOST_UNMERGED = 0.001  # for ids to be taken for GPT-2's
MOST_UNMERGED_IF_NAMED = 0.012  # for them to be believed to be
WIDE_LLMC = struct.pack("<i", 20240801)  # llm.c writes this header for Llama 3's tokens


class OutsideVocabulary(UserError):
    """A token does not fit the model. `tokenizer` and `vocab` are the data's own; `vocab` is 0 if it is unknown."""

    def __init__(self, message: str, tokenizer: str, vocab: int) -> None:
        super().__init__(message)
        self.tokenizer = tokenizer
        self.vocab = vocab


class UnknownTokenizer(UserError):
    """Nothing says how large the vocabulary is."""

    def __init__(self, folder: str, highest: int) -> None:
        message = (
            f"the tokenizer of {folder} is unknown: it has no manifest, and its highest id, {highest}, is not the BOS "
            f"of bytes or of GPT-2. Give the tokenizer's size, as in --vocab-size {highest + 1}"
        )
        if highest == TOKENIZERS["gpt2"][1]:
            message = (
                f"the ids in {folder} reach {highest}, but they do not look like GPT-2's. Give your tokenizer a name "
                f"and its size, as in --tokenizer mine --vocab-size {highest + 1}. If it is GPT-2's, and the text was "
                "encoded line by line, give --tokenizer gpt2"
            )
        elif 49_000 < highest < TOKENIZERS["gpt2"][1]:
            message += ". If it is GPT-2's and the text has no BOS, as in nanoGPT's Shakespeare, give --tokenizer gpt2"
        super().__init__(message)
        self.highest = highest


class Vocabulary(NamedTuple):
    tokenizer: str
    size: int
    bos: int  # `size`, which is no token, if it is unknown


class TokenFolder(NamedTuple):
    """Those of a folder's files that a run reads."""

    first: File
    shards: list[Shard]
    manifest: dict[str, Any] | None

    @property
    def place(self) -> str:
        return os.path.dirname(self.first.name)


def recorded_surveys(run: Path) -> dict[str, Any]:
    return read_json(run / "config.json").get("data", {}).get("surveys", {})


def vocabulary_in_run(run: Path, data: Any) -> Vocabulary | None:
    """A run's own tokens keep the meaning that they had for it, though an older release may have guessed that."""
    with contextlib.suppress(UserError):
        if not has_all_tokens(data, recorded_surveys(run)):
            return None
        for path in (
            run / "model.safetensors",
            run / "state.safetensors",
            *run.glob("checkpoints/*/state.safetensors"),
        ):
            with contextlib.suppress(UserError):  # it is damaged, and another may do
                about, _ = read_header(path)
                return Vocabulary(about["tokenizer"], about["vocab"], about["bos"])
    return None


def highest_at_a_glance(shards: Sequence[Shard]) -> int:
    return int(Corpus(list(shards)).read(0, GLANCE).max(initial=0))


def highest_in_samples(shards: Sequence[Shard]) -> int:
    """A second look, where the start of the files leaves a doubt."""
    corpus = Corpus(list(shards))
    step = max(GLANCE, corpus.length // (64 if corpus.remote else 1024))
    samples = corpus.read_many((at, at + GLANCE) for at in range(0, corpus.length, step))
    return max((int(sample.max()) for sample in samples), default=0)


def cached_gpt2_vocabulary() -> bytes | None:
    """Its vocab.json, if setup_env.sh has fetched that."""
    path = in_tiktoken_cache(GPT2_VOCABULARY)
    return path.read_bytes() if path.exists() else None


@functools.lru_cache(maxsize=1)  # each folder of tokens asks again
def names_and_ids(vocabulary: bytes | None) -> tuple[dict[int, str], dict[str, int]]:
    """A vocab.json, to look up both ways."""
    ids = json.loads(vocabulary or "{}")
    return {number: name for name, number in ids.items()}, ids


def could_be_gpt2(shards: Sequence[Shard], most_unmerged: float) -> bool:
    """Other tokenizers have GPT-2's size. Read as its own, their ids leave neighbours that it would have merged."""
    names, ids = names_and_ids(cached_gpt2_vocabulary())
    words = [names.get(token, "<unknown>") for token in Corpus(list(shards)).read(0, GLANCE).tolist()]
    pairs = set(itertools.pairwise(words))
    # GPT-2 itself keeps two line breaks apart before a word. It spells one as Ċ.
    unmerged = sum(first + second in ids and "Ċ" not in first + second for first, second in pairs)
    return unmerged <= max(3, most_unmerged * len(pairs))


def shown_by_tokens(folder: TokenFolder, highest: int) -> str:
    """The highest id of a known tokenizer is its BOS, or for Llama 3 another of its special tokens."""
    size, bos = TOKENIZERS["llama3"]
    if bos <= highest < size and folder.first.read(0, 4) == WIDE_LLMC:
        return "llama3"
    if highest == TOKENIZERS["gpt2"][1] and could_be_gpt2(folder.shards, MOST_UNMERGED):
        return "gpt2"
    return "bytes" if highest == TOKENIZERS["bytes"][1] else UNKNOWN


def mixed(place: str, holds: str, other_place: str, other_holds: str) -> UserError:
    return UserError(
        f"{place} holds {holds}, and {other_place} {other_holds}: give data of one tokenizer. "
        "If files without a manifest are of that one too, name it with --tokenizer"
    )


def refuse_narrow_files(shards: Sequence[Shard], highest: int) -> None:
    """Any few pages reach into the last quarter of a vocabulary of words. A file that does not is of a smaller one."""
    if highest < 1024:  # characters are not spread so evenly
        return
    judged = [shard for shard in shards if shard.length >= GLANCE // 2]
    glances = list(READERS.map(lambda shard: highest_at_a_glance([shard]), judged))
    for shard, glance in zip(judged, glances, strict=True):
        its_highest = glance if glance >= 0.75 * highest else highest_in_samples([shard])
        if 0 < its_highest < 0.75 * highest:  # a file of zeros has a message of its own
            raise mixed(shard.name, f"ids up to {its_highest}", "other files", f"ids up to {highest}")


def names_shown(folders: Sequence[TokenFolder], highest: int) -> list[str]:
    """Each folder's tokenizer, by its manifest or else by its tokens. `highest` is the highest id seen in any."""
    names = []
    for folder in folders:
        if folder.manifest:
            names.append(folder.manifest["tokenizer"])
        else:
            names.append(shown_by_tokens(folder, highest if len(folders) == 1 else highest_at_a_glance(folder.shards)))
    may_be_known = len(folders) == 1 or set(names) != {UNKNOWN} or shown_by_tokens(folders[0], highest) != UNKNOWN
    for index, folder in enumerate(folders):
        if may_be_known and names[index] == UNKNOWN and not folder.manifest:
            seen = highest if len(folders) == 1 else 0
            names[index] = shown_by_tokens(folder, max(seen, highest_in_samples(folder.shards)))
    return names


def name_of_tokenizer(cfg: RunConfig, folders: Sequence[TokenFolder], highest: int) -> str:
    """The one that all the files agree on."""
    if cfg.tokenizer:
        for folder in folders:
            if folder.manifest and folder.manifest["tokenizer"] not in (cfg.tokenizer, UNKNOWN):
                raise UserError(
                    f"{folder.place} holds {folder.manifest['tokenizer']} tokens, by its manifest: "
                    "give --tokenizer that name, or leave it out"
                )
            is_said_to_be_gpt2 = cfg.tokenizer == "gpt2" and not folder.manifest
            if is_said_to_be_gpt2 and not could_be_gpt2(folder.shards, MOST_UNMERGED_IF_NAMED):
                raise UserError(
                    f"GPT-2's tokenizer would not write the ids in {folder.place}: give data of that tokenizer, "
                    "or give --tokenizer another name, with --vocab-size"
                )
        return cfg.tokenizer
    names = names_shown(folders, highest)
    for folder, name in zip(folders, names, strict=True):
        if name != names[0]:
            raise mixed(folder.first.name, f"{name} tokens", folders[0].first.name, f"{names[0]} tokens")
    unlisted = [folder for folder in folders if not folder.manifest or names[0] == UNKNOWN]
    refuse_narrow_files([shard for folder in unlisted for shard in folder.shards], highest)
    return names[0]


def refuse_wrapped_ids(place: str, size: int, highest: int) -> None:
    """numpy stores a larger id in 16 bits without an error. The ids then reach up to that type's limit, and stop."""
    if size > 1.1 * 2**16 and 0.99 * 2**16 < highest < 2**16:
        raise UserError(
            f"the ids in {place} stop at {highest}, though the vocabulary has {size}, so larger ones seem to have "
            "wrapped around in 16 bits: write them again as uint32, or correct --vocab-size"
        )


def settle_vocabulary(cfg: RunConfig, folders: Sequence[TokenFolder], highest: int) -> Vocabulary:
    name = name_of_tokenizer(cfg, folders, highest)
    manifests = [folder.manifest for folder in folders if folder.manifest]
    if name in TOKENIZERS:
        size, bos = TOKENIZERS[name]
        size = max([size, *(manifest["vocab_size"] for manifest in manifests)])  # chat tokens may be appended
    elif manifests:
        size = max(manifest["vocab_size"] for manifest in manifests)
        bos = manifests[0]["bos_id"]
    elif cfg.vocab_size:
        size = bos = cfg.vocab_size
    elif highest:
        raise UnknownTokenizer(folders[0].place, highest)
    else:
        raise UserError(f"the token files in {folders[0].place} hold nothing but zeros: copy or make them again")

    has_bos = bos < size
    size = cfg.vocab_size or size
    if not manifests:
        refuse_wrapped_ids(folders[0].place, size, highest)
    for manifest in manifests:
        # A size that a fine-tuning inherits is that of the tokenizer before the chat tokens were appended.
        if size >= manifest.get("base_vocab_size", manifest["vocab_size"]):
            size = max(size, manifest["vocab_size"])
    if cfg.bos_id < 0:
        return Vocabulary(name, size, bos if has_bos else size)
    if name in TOKENIZERS and cfg.bos_id != bos:
        raise UserError(f"the BOS of {name} tokens is {bos}: leave --bos-id out")
    if cfg.bos_id >= size:
        raise UserError(f"--bos-id {cfg.bos_id} is outside the vocabulary of {size}")
    return Vocabulary(name, size, cfg.bos_id)
