"""What DATA_SOURCE means: local text, token files to convert, a hub dataset, or the demo's text."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from . import splits, text_files
from .common import BadSource, Place, Source, Unit
from .file_names import TOKEN_SUFFIXES, kind_of, names_archive
from .listing import fingerprint, holds_tokens, left_out, matches, refuse_pointers, text_paths

__all__ = [
    "ALIASES",
    "TOKEN_SUFFIXES",
    "demo",
    "fingerprint",
    "holds_tokens",
    "local",
    "matches",
    "normalise",
    "text_paths",
]

ALIASES = {
    "fineweb": "hf:HuggingFaceFW/fineweb:sample-10BT:train",
    "fineweb-edu": "hf:HuggingFaceFW/fineweb-edu:sample-100BT:train",
}
HUB_NAME = r"\w[\w.-]*/[\w.-]+(:[^:]*){0,3}"
UNIT_BYTES = 2**28  # small files are read in groups of about this size


def normalise(spec: str) -> str:
    """`demo`, `hf:...`, `s3://...` or an absolute path: a form that means the same in any directory."""
    spec = ALIASES.get(spec, spec)
    if spec == "demo" or spec.startswith(("hf:", "s3://")):
        return spec
    if "://" in spec:
        raise BadSource("DATA_SOURCE cannot be a web address: download the file, or give a hub dataset as OWNER/NAME")
    looks_local = kind_of(Path(spec)) or names_archive(Path(spec)) or os.path.exists(spec.split("/")[0])
    if re.fullmatch(HUB_NAME, spec) and not looks_local:
        return f"hf:{spec}"
    return os.path.abspath(os.path.expanduser(spec))


def grouped(files: list[Path]) -> Iterator[list[Path]]:
    group = []
    size = 0
    for path in files:
        group.append(path)
        size += path.stat().st_size
        if size >= UNIT_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def is_wiki(path: Path, options: text_files.Options) -> bool:
    with contextlib.suppress(BadSource):  # a fault is raised when the file's turn comes, if it ever does
        return text_files.first_kind(path, options) == "wiki"
    return False


def unit_of(files: list[Path], options: text_files.Options) -> Unit:
    def read(skip: int, place: Place | None = None) -> Iterator[str]:
        documents = itertools.chain.from_iterable(text_files.documents(path, options, place) for path in files)
        return itertools.islice(documents, skip, None)

    def locate(number: int) -> str:
        place = Place()
        next(read(number, place))
        return str(place)

    # Version 1 read every row, and WikiExtractor's tags as text. Its saved tokens must not be continued otherwise.
    identity = f"{fingerprint(files)} {options}"
    if options.keep:
        identity += " one split"
    if is_wiki(files[0], options):
        identity += " articles"
    return Unit(identity, read, locate)


def units_of(side: splits.Side, options: text_files.Options) -> list[Unit]:
    return [unit_of(group, replace(options, keep=side.keep)) for group in grouped(side.files)]


def local(spec: str, files: list[Path], options: text_files.Options, ignore_splits: bool = False) -> Source:
    """With an empty `options.split_at`, the training files decide what a document is."""
    refuse_pointers(files)
    options = replace(options, notes={})
    if note := left_out(spec, files):
        options.notes["left out"] = note
    probing = replace(options, split_at=options.split_at or "blank-line")
    division = splits.undivided(files, probing) if ignore_splits else splits.divide(files, probing)
    if not options.split_at and division.several_texts:
        options = replace(options, split_at="file")
    elif not options.split_at:
        usual = text_files.usual_split(division.train.files, replace(probing, keep=division.train.keep))
        options = replace(options, split_at=usual)
    about = {"kind": "files", "name": f"files:{spec}", "files": len(files), "revision": fingerprint(files)}
    return Source(about, units_of(division.train, options), units_of(division.val, options), options.notes)


def demo() -> Source:
    """The language reference that `help()` shows. Its topics overlap, so each paragraph is kept only once."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    texts = []
    for name in sorted(topics):
        text = re.sub(r"\n[-*=+|~ ]{8,}(?=\n)", "", topics[name])  # a small model would write little but these rules
        fresh = [paragraph for paragraph in dict.fromkeys(text.split("\n\n")) if paragraph not in seen]
        seen.update(fresh)
        if fresh:
            texts.append("\n\n".join(fresh))
    version = sys.version.split()[0]
    about = {"kind": "demo", "name": "demo:python-documentation", "revision": version}
    return Source(about, [Unit(version, lambda skip: iter(texts[skip:]))])
