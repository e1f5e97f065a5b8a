"""A source's own splits: marked in the names of its folders, files and archive members, or in a `split` column."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import TypeVar

from . import text_files
from .common import BadSource, Notes, Place, some_of
from .containers import Content
from .file_names import kind_of, names_archive
from .text_files import Filter, Options

SPLITS = ("train", "val", "test")  # where marks disagree, the later one wins, so that test is never trained on
WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
VAGUE_WORDS = {"training": "train", "dev": "val", "eval": "val", "evaluation": "val", "testing": "test"}
ALL_WORDS = WORDS | VAGUE_WORDS
FILLERS = {"of", "split", "set", "data"}  # test_set and test-00000-of-00004 say no more than test does
ANY_WORD = "|".join(ALL_WORDS)
ENDINGS = r"(?i)(\.(txt|text|md|rst|jsonl?|ndjson|[ct]sv|parquet|arrow|raw|tokens|tar|t?gz|t?bz2|t?xz|zstd?))+$"
PEEK_MEMBERS = 2000  # an archive is judged by its start, since listing it means decompressing it
PEEK_BYTES = 2**26
IGNORE = "To read everything as one text: -- --ignore-splits"

Item = TypeVar("Item")
Family = tuple[str, ...]  # the words of a name besides its split: wiki.train.raw and wiki.test.raw share one


def words_of(name: str) -> list[str]:
    """TinyStoriesV2-valid gives tiny, stories, v, valid. Digits only number the shards."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return [word.removesuffix("set") for word in words if word not in FILLERS]


def read_name(name: str, vocabulary: dict[str, str]) -> tuple[str, Family]:
    """The split that one folder's or file's name has a word for, if any, and its other words."""
    words = words_of(name)
    named = [vocabulary[word] for word in words if word in vocabulary]
    return named[-1] if named else "", tuple(word for word in words if word not in vocabulary)


def parts_of(path: str) -> list[str]:
    """Its folders' names and its own, less the endings that give a format."""
    return [re.sub(ENDINGS, "", part) for part in path.split("/")]


def strictest(splits: Iterable[str]) -> str:
    return max(filter(None, splits), key=SPLITS.index, default="")


def by_split(items: list[Item], split_of: Callable[[Item], str]) -> dict[str, list[Item]]:
    groups: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for item in items:
        groups[split_of(item)].append(item)
    return groups


class Marks:
    """Which words in a source's names mark splits.

    A name that is only such a word does. In a longer name it may be a title, as in test_anxiety.txt, so it counts
    only if the same name occurs with another such word or with none, or if every path in the source has one.
    Where nothing is marked for training, the source is more likely a tree of documents: there dev/ is for developers,
    and library/test.rst is a page.
    """

    def __init__(self, paths: list[str], shared: int = 0, complete: bool = True) -> None:
        """The first `shared` names are the same in all paths, and mark nothing. `complete` says that these are all."""
        self.shared = shared
        self.has_train = True
        suspects = [path for path in paths if re.search(ANY_WORD, path.lower())]
        names = {name for path in paths for name in self.names_in(path)} if suspects else set()
        splits_by_family = collections.defaultdict(set)
        marked = set()
        for name in names:
            split, family = read_name(name, ALL_WORDS)
            splits_by_family[family].add(split)
            if split:
                marked.add(name)
        self.families = {(), *(family for family, splits in splits_by_family.items() if len(splits) > 1)}
        self.everywhere = all(marked.intersection(self.names_in(path)) for path in paths)
        self.has_train = not complete or any(self.mark_of(path) == "train" for path in suspects)

    def names_in(self, path: str) -> list[str]:
        return parts_of(path)[self.shared :]

    def mark_of(self, path: str) -> str:
        if not re.search(ANY_WORD, path.lower()):  # most paths, and there may be millions
            return ""
        names = self.names_in(path)
        if not self.has_train and kind_of(PurePath(path)) == "text":
            names = names[:1]
        readings = [read_name(name, ALL_WORDS if self.has_train else WORDS) for name in names]
        split = strictest(split for split, family in readings if family in self.families)
        if not split and self.everywhere:
            return strictest(split for split, _ in readings)
        return split

    def split_of(self, path: str) -> str:
        return self.mark_of(path) or "train"


@dataclass(frozen=True)
class Side:
    """The files to read for one split. `keep` picks its members and rows, where files hold more than one split."""

    files: list[Path]
    keep: Filter | None = None


@dataclass(frozen=True)
class Division:
    train: Side
    val: Side
    several_texts: bool  # whether training has more than one file or member


@dataclass(frozen=True)
class Peek:
    """What the start of a file shows."""

    members: list[str]  # empty unless it is an archive
    complete: bool  # whether those are all
    has_column: bool = False


def peek(path: Path, options: Options) -> Peek:
    members = []
    size = 0
    with text_files.explained(Place(str(path))):
        for content in text_files.readable_contents(path, {}):
            if not content.member:
                return Peek([], complete=True, has_column=has_split_column(path, options))
            members.append(content.member)
            size += content.packed_size
            if len(members) >= PEEK_MEMBERS or size >= PEEK_BYTES:
                return Peek(members, complete=False)
    return Peek(members, complete=True)


def has_split_column(path: Path, options: Options) -> bool:
    cells = []

    def record(_: Content, cell: object) -> bool:
        cells.append(cell)
        return True

    list(itertools.islice(text_files.documents(path, replace(options, keep=record, notes={})), 1))
    return bool(cells)


def split_filter(wanted: str, marks: Marks, root: Path, notes: Notes) -> Filter:
    @functools.lru_cache(maxsize=64)  # it is asked for every row
    def decide(file: Path, member: str, cell: str) -> bool:
        path = str(file.relative_to(root) / member)
        split = strictest([marks.split_of(path), read_name(cell, ALL_WORDS)[0]])
        if wanted == "train" and split != "train":
            what = f"rows whose split is {cell!r}" if cell else f"members such as {path}"
            notes.setdefault(f"inner {split}", f"{what} are not trained on. {IGNORE}")
        return split == wanted

    def keep(content: Content, cell: object) -> bool:
        return decide(content.path, content.member, cell if isinstance(cell, str) else "")

    return keep


def shared_names(files: list[Path], inside: Peek) -> int:
    """A lone archive's own name marks nothing, and nor does a folder that holds all its members."""
    if len(files) > 1 or not inside.members:
        return 0
    if not inside.complete:
        return 1
    top = os.path.commonpath([os.path.dirname(member) for member in inside.members])
    return 1 + len(PurePath(top).parts)


def names_under_root(files: list[Path]) -> tuple[Path, dict[Path, str]]:
    """The deepest folder that holds all the files, and the path of each from there."""
    root = os.path.commonpath({path.parent for path in files})
    return Path(root), {path: str(path)[len(root) :].lstrip("/") for path in files}


def marked_in_names(files: list[Path]) -> bool:
    _, names = names_under_root(files)
    marks = Marks(list(names.values()))
    return len({marks.split_of(name) for name in names.values()}) > 1


def undivided(files: list[Path], options: Options) -> Division:
    several = len(files) > 1 or len(peek(files[0], options).members) > 1
    return Division(Side(files), Side([]), several)


def divide(files: list[Path], options: Options) -> Division:
    """Sort the files by their marks, and say in `options.notes` what that does."""
    root, names = names_under_root(files)
    marks = Marks(list(names.values()))
    first = next((path for path in files if marks.split_of(names[path]) == "train"), files[0])
    inside = peek(first, options)
    paths = list(names.values())
    if inside.members:
        paths.remove(names[first])
        paths += [f"{names[first]}/{member}" for member in inside.members]
        marks = Marks(paths, shared_names(files, inside), inside.complete)

    found = by_split(paths, marks.split_of)
    if not found["train"] and inside.complete:
        if found["val"] and found["test"]:
            raise BadSource(f"{root} holds only validation and test data ({some_of(paths)}). {IGNORE}")
        options.notes["splits"] = f"all of the source is named as held-out data ({some_of(paths)}), yet is trained on"
        marks = Marks([], shared=sys.maxsize)
        found = by_split(paths, marks.split_of)
    if found["val"]:
        options.notes["val"] = f"validation is the source's own ({some_of(found['val'])}). {IGNORE}"
    if found["test"]:
        options.notes["test"] = f"the source's test data is left out ({some_of(found['test'])}). {IGNORE}"

    sorted_files = by_split(files, lambda path: marks.split_of(names[path]))
    train, val = sorted_files["train"], sorted_files["val"]
    several = len(found["train"]) > 1
    if not (inside.members or inside.has_column or any(map(names_archive, files))):
        return Division(Side(train), Side(val), several)
    val_members = [path for path in found["val"] if path.startswith(names[first] + "/")]
    if inside.has_column or val_members or not found["train"]:  # validation lies among the training files too
        val = [*val, *train]
    keep_train, keep_val = (split_filter(split, marks, root, options.notes) for split in ("train", "val"))
    return Division(Side(train, keep_train), Side(val, keep_val), several)
