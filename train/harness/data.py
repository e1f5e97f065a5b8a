"""A run's training and validation tokens, checked against what is known of them."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.config import RunConfig
from harness.corpus import READERS, SCAN_LIMIT, Corpus
from harness.errors import MissingData, ReplacedData, UserError
from harness.files import sha256_of
from harness.mixtures import extra_places, one_set
from harness.splits import by_split, split_of
from harness.surveys import survey_of
from harness.token_files import SUFFIXES, find_files
from harness.token_formats import PREPARE, File, Shard, damaged, datatrove_shard, open_shard, refuse_pointer
from harness.vocabulary import (
    GPT2_VOCABULARY_SHA256,
    OutsideVocabulary,
    TokenFolder,
    cached_gpt2_vocabulary,
    settle_vocabulary,
    vocabulary_in_run,
)

OFFICIAL_FILES = (  # SHA-256 of Slowrun's training and validation files, in the current layout and the old one
    (
        "36e7c95c1e7f6ed952fb002d76a03044e8617fea7e696a68d7dc1ce78465dcaf",
        "6868ed375b289a89c72c2f9df1ecbdcff700c4b9478ca806435d2dbfad8573b1",
    ),
    (
        "e7e089aedbccb6865ce76c78453fa473c823969846fccd4000f5f13aef54e70e",
        "80e7e430d3a7d10892c2ff32579370c5b65fbe833579d7ea5d55cbd0504c8462",
    ),
)
TOKENIZER_FILES = ("tokenizer.json", "token_bytes.json")  # prepare_data writes them for all but gpt2 and bytes


def spans_folders(files: list[File]) -> bool:
    return len({os.path.dirname(file.name) for file in files}) > 1


class Data:
    """The training and validation tokens, and what is known about them.

    In a mixture this is the first set, and holds the others as `extra`. Only they have a name.
    """

    def __init__(self, cfg: RunConfig, name: str = "") -> None:
        if not cfg.input_bin:
            raise UserError(f"give --input-bin a token file or folder. Make one with: {PREPARE}")
        self.name = name
        self.notes: list[str] = []
        self.near: dict[str, File] = {}  # the files beside the tokens, such as manifests and indexes, by name
        self.files = self.sort_files(cfg)
        self.folder = os.path.dirname(self.files["train"][0].name)
        self.manifests = self.read_manifests()  # by file
        self.manifest = self.manifest_of("train")
        self.content = self.settle_content()  # text or conversations

        self.train = self.open(self.files["train"])
        surveys = {"train": survey_of(self.train)}
        if self.files["val"]:
            self.val = self.open(self.files["val"])
            surveys["val"] = survey_of(self.val)
        self.facts: dict[str, Any] = {"surveys": surveys, "manifest": self.manifest}
        self.identify(cfg, surveys)
        if not self.files["val"]:
            self.hold_out_validation(cfg)
        self.facts["official"] = self.official()
        if cfg.held_out_rows() and not name:
            self.hold_out_rows(cfg)
        self.warnings: list[str] = []  # see admit_data

        self.extra: list[Data] = []
        for extra_name, place in extra_places(cfg).items():
            self.mix_in(Data(one_set(cfg, place), extra_name))

    def named(self, message: str) -> str:
        """A message about this set, for a user who may have several."""
        return f"the set {self.name}: {message}" if self.name else message

    def mix_in(self, other: Data) -> None:
        if other.content != self.content:
            raise UserError(
                f"{self.folder} holds {self.content}, and {other.folder} {other.content}: mix sets of one kind"
            )
        if (other.tokenizer, other.vocab, other.bos) != (self.tokenizer, self.vocab, self.bos):
            raise UserError(
                f"{self.folder} holds {self.tokenizer} tokens (vocabulary {self.vocab}), and {other.folder} "
                f"{other.tokenizer} tokens ({other.vocab}). The sets of a mixture need one tokenizer: "
                f"prepare {other.name} in another DATA_DIR, with TOKENIZER={self.folder}"
            )
        self.extra.append(other)
        self.notes += map(other.named, other.notes)
        # The surveys are the data's fingerprint, by which a run, a fork and `compare` know it.
        self.facts["surveys"].setdefault("extra", []).append(other.facts["surveys"])
        about = {key: value for key, value in other.facts.items() if key in ("manifest", "held_out_tokens")}
        self.facts.setdefault("extra", []).append({"name": other.name, **about})

    @property
    def holds_conversations(self) -> bool:
        return self.content == "conversations"

    @property
    def special_tokens(self) -> dict[str, int]:
        """The ids of the tokens that mark a conversation's turns; empty for a tokenizer without them."""
        return (self.described.manifest or {}).get("special_tokens", {})

    @property
    def left_out(self) -> list[str]:
        """The files beside the tokens that might have been taken for tokens, and are not used."""
        used = {file.name for file in self.files["train"] + self.files["val"]}
        used |= {name.removesuffix(".bin") + ".idx" for name in used}
        return sorted(name for name in self.near if name.endswith(SUFFIXES) and name not in used)

    def find(self, spec: str) -> list[File]:
        files, near = find_files(spec)
        self.near |= near
        return files

    def sort_files(self, cfg: RunConfig) -> dict[str, list[File]]:
        """The training files and the validation files."""
        files = self.find(cfg.input_bin)
        splits = by_split(files) if len(files) > 1 else {"train": files, "val": [], "test": []}
        if splits["test"] and splits["train"]:
            self.notes.append(f"test files are left out: {', '.join(file.name for file in splits['test'][:3])}")

        val = splits["val"]
        if cfg.input_val_bin:
            given = self.find(cfg.input_val_bin)
            val = by_split(given)["val"] or given
        val_names = {file.name for file in val}
        candidates = splits["train"] or splits["test"]  # test files are trained on only if there are no others
        train = [file for file in candidates if file.name not in val_names]
        if candidates and not train:
            raise UserError(
                f"--input-val-bin names all the training files of {cfg.input_bin}: give it other files, or leave it "
                "out to have the end of those held out"
            )
        if not train:
            raise UserError(f"{cfg.input_bin} holds only validation files: give --input-bin the training files")
        return {"train": train, "val": val}

    def open(self, files: list[File]) -> Corpus:
        def open_one(file: File) -> Shard:
            if file.name.endswith(".ds") and f"{file.name}.metadata" in self.near:
                return datatrove_shard(file, self.near[f"{file.name}.metadata"])
            index = self.near.get(file.name[:-4] + ".idx")  # Megatron's, beside a .bin
            return open_shard(file, index)

        return Corpus(list(READERS.map(open_one, files)))

    def hold_out_validation(self, cfg: RunConfig) -> None:
        whole = self.train
        size = min(cfg.eval_tokens, whole.length // 10)
        cut = whole.next_document(whole.length - size, self.bos, size // 2)
        self.train = whole.part(0, cut)
        self.val = whole.part(cut, whole.length)
        self.facts["held_out_tokens"] = self.val.length  # it depends on the BOS, which the surveys do not
        self.notes.append(f"no validation files: the last {self.val.length:,} tokens are held out")

    def hold_out_rows(self, cfg: RunConfig) -> None:
        """Hold out the last training tokens. The document that the cut would divide is not trained on either."""
        whole = self.train
        size = cfg.held_out_rows() * (cfg.seq_len + 1)
        if size > whole.length // 4:
            most = whole.length // 4 // (cfg.seq_len + 1)
            raise UserError(f"{cfg.held_out_rows()} held-out rows are over a quarter of the data: use at most {most}")
        cut = whole.length - size
        reach = min(cut, 3 * size, 2**21)  # how far back to look for the start of that document
        starts = np.flatnonzero(whole.read(cut - reach, cut + 1) == self.bos)
        self.held = whole.part(cut, whole.length)
        end_of_training = cut
        if len(starts):
            end_of_training = cut - reach + int(starts[-1])
        self.train = whole.part(0, end_of_training)

    def read_json(self, name: str) -> Any:
        """The content of a file beside the tokens; None if there is no such file."""
        if name not in self.near:
            return None
        file = self.near[name]
        refuse_pointer(file)
        try:
            return json.loads(file.read(0, file.size))
        except (ValueError, RecursionError):
            raise damaged(name, "it is not JSON") from None

    def read_manifests(self) -> dict[str, dict[str, Any] | None]:
        manifests: dict[str, dict[str, Any] | None] = {}
        for files in self.files.values():
            by_folder: dict[str, list[str]] = {}
            for file in files:
                by_folder.setdefault(os.path.dirname(file.name), []).append(file.name)
            for folder, names in by_folder.items():
                manifests |= dict.fromkeys(names, self.read_manifest(folder, names))
        return manifests

    def manifest_of(self, split: str) -> dict[str, Any] | None:
        """The manifest of a split's files; None if they have none, or lie in several folders."""
        files = self.files[split]
        if spans_folders(files):
            return None
        return self.manifests[files[0].name]

    def read_manifest(self, folder: str, names: list[str]) -> dict[str, Any] | None:
        """The manifest that prepare_data left beside these files, if it speaks of them."""
        manifest = self.read_json(f"{folder}/manifest.json")
        work = f"{folder}/.prepare"
        if manifest is None and (os.path.exists(f"{work}/publishing.json") or work in self.near):
            raise MissingData(f"the data in {folder} is unfinished. Finish it with: {PREPARE}")
        if not isinstance(manifest, dict) or manifest.get("format") != "slowrun-playbook-data":
            return None
        if not manifest.keys() >= {"files", "splits", "source", "tokenizer", "vocab_size", "bos_id"}:
            raise damaged(f"{folder}/manifest.json", "some of its keys are missing")

        listed = {f"{folder}/{name}": entry for name, entry in manifest["files"].items()}
        strays = [name for name in names if name not in listed]
        if strays == names:
            return None
        if strays:
            raise UserError(f"{strays[0]} is not part of the data that was prepared in {folder}: move it away")
        for name, entry in listed.items():
            if name in self.near:
                refuse_pointer(self.near[name])
            if name not in self.near or self.near[name].size != entry["bytes"]:
                raise damaged(name, f"its manifest calls for {entry['bytes']:,} bytes")
        return manifest

    def settle_content(self) -> str:
        """Conversations are packed and scored in another way than text, so all the files must hold the same."""
        examples = {}  # a file for each kind of content
        for name, manifest in self.manifests.items():
            content = manifest.get("content", "text") if manifest else "text"
            examples[content] = name
        if len(examples) > 1:
            holdings = ", and ".join(f"{name} holds {content}" for content, name in examples.items())
            raise UserError(f"{holdings}: give data of one kind")
        return next(iter(examples))

    def token_folders(self) -> list[TokenFolder]:
        """The files by folder. Those that a folder's manifest lists stand apart from those that it does not."""
        shards = list(self.train.shards)
        if self.files["val"]:
            shards += self.val.shards
        folders: dict[tuple[str, bool], TokenFolder] = {}
        for file, shard in zip(self.files["train"] + self.files["val"], shards, strict=True):
            manifest = self.manifests[file.name]
            key = (os.path.dirname(file.name), bool(manifest))
            folder = folders.setdefault(key, TokenFolder(file, [], manifest))
            folder.shards.append(shard)
        return list(folders.values())

    def identify(self, cfg: RunConfig, surveys: dict[str, Any]) -> None:
        """Settle the tokenizer, the vocabulary and the BOS id, and check the tokens against them."""
        folders = self.token_folders()
        # The folder in which the tokenizer's files are looked for.
        with_manifest = [folder for folder in folders if folder.manifest]
        self.described = with_manifest[0] if with_manifest else folders[0]

        # A run that has begun keeps its vocabulary, and a fork takes its parent's.
        vocabulary = None
        for run in (cfg.run_dir, cfg.fork_from):
            if run and not vocabulary:
                vocabulary = vocabulary_in_run(Path(run), self)
        if not vocabulary:
            highest = max(survey["ids"][1] for survey in surveys.values())
            vocabulary = settle_vocabulary(cfg, folders, highest)
        elif cfg.tokenizer not in ("", vocabulary.tokenizer) or cfg.bos_id not in (-1, vocabulary.bos):
            raise UserError("a run that has begun, and its forks, cannot change --tokenizer or --bos-id: start anew")
        self.tokenizer, self.vocab, self.bos = vocabulary
        if self.bos >= self.vocab:
            self.notes.append("no BOS is known, so the tokens count as one document; --bos-id names it")
        for split, survey in surveys.items():
            self.check_against_manifest(split, survey)
            low, high = survey["ids"]
            if low < 0:
                raise self.outside(low, getattr(self, split))
            if high >= self.vocab:
                raise self.outside(high, getattr(self, split))

    def check_against_manifest(self, split: str, survey: dict[str, Any]) -> None:
        name = self.files[split][0].name
        manifest = self.manifest_of(split)
        if not manifest:
            return
        recorded = manifest["splits"][split_of(name)]
        comparable = survey["tokens"] == recorded["tokens"] and "sha256" in survey
        if comparable and survey["sha256"] != recorded["sha256"]:
            raise damaged(name, "the tokens are not those that its manifest records")

    def outside(self, token: int, corpus: Corpus) -> OutsideVocabulary:
        message = (
            f"token {token} in {os.path.dirname(corpus.shards[0].name)} is outside the vocabulary of {self.vocab}. "
            f"Give your tokenizer's size as --vocab-size, or make the data again with: {PREPARE}"
        )
        recorded_vocab = (self.described.manifest or {}).get("vocab_size", 0)
        return OutsideVocabulary(message, self.tokenizer, recorded_vocab)

    def official(self) -> bool:
        """Whether these are Slowrun's published files."""
        names = [file.name for file in self.files["train"] + self.files["val"]]
        if len(names) != 2 or not names[0].endswith(".pt"):
            return False
        if not 99e6 < self.train.length <= 1e8:  # this spares hashing files that cannot be them
            return False
        digests = tuple(sha256_of(name) for name in names)
        return digests in OFFICIAL_FILES

    def gpt2_token_bytes(self) -> list[int]:
        """The length in bytes of each GPT-2 token. Its vocab.json spells a token with one character per byte."""
        content = cached_gpt2_vocabulary()
        beside = self.near.get(f"{self.described.place}/vocab.json")
        if not content and beside:
            content = beside.read(0, beside.size)
        if not content or hashlib.sha256(content).hexdigest() != GPT2_VOCABULARY_SHA256:  # another tokenizer's
            return []
        ids = json.loads(content)
        tokens = sorted(ids, key=lambda token: ids[token])
        return [len(token) for token in tokens[: self.bos]]

    def tokenizer_files(self) -> dict[str, bytes]:
        """By name, what the data's folder holds of its tokenizer."""
        listed = self.described.manifest["files"] if self.described.manifest else {}
        files = {name: self.near[f"{self.described.place}/{name}"] for name in TOKENIZER_FILES if name in listed}
        return {name: file.read(0, file.size) for name, file in files.items()}

    def has_added_tokens(self, known: int) -> bool:
        """Whether validation has ids beyond the tokenizer's own, whose text is unknown. Those of a chat have none."""
        if self.special_tokens or self.vocab <= max(known, self.bos + 1):
            return False
        blocks = self.val.part(0, min(self.val.length, SCAN_LIMIT)).blocks()
        return any(((tokens >= known) & (tokens != self.bos)).any() for _, tokens in blocks)

    def token_bytes(self) -> Tensor | None:
        """Each token's length in bytes, 0 for BOS; None where the tokenizer is unknown."""
        lengths = []
        if self.tokenizer == "bytes":
            lengths = [1] * 256
        elif self.tokenizer == "gpt2":
            lengths = self.gpt2_token_bytes()
        elif self.described.manifest:
            lengths = self.read_json(f"{self.described.place}/token_bytes.json")
        if not lengths or self.has_added_tokens(len(lengths)):
            return None
        padding = [0] * (self.vocab - len(lengths))
        return torch.tensor(lengths + padding)


def refuse_replaced(data: Data) -> None:
    """The launcher passes on a digest of the data that it checked, as a job may wait for days."""
    expected = os.environ.get("SLOWRUN_DATA_SHA256")
    if not expected:
        return
    fingerprint = json.dumps(data.facts["surveys"])
    if expected != hashlib.sha256(fingerprint.encode()).hexdigest():
        raise ReplacedData(
            f"the data in {data.folder} has changed since this run was submitted: put it back, or submit a new run"
        )
