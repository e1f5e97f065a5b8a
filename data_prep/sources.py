"""What DATA_SOURCE means: local text, token files to convert, a hub dataset, or the demo's text."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from . import text_files
from .common import BadSource, Source, Unit, sha256_of

ALIASES = {
    "fineweb": "hf:HuggingFaceFW/fineweb:sample-10BT:train",
    "fineweb-edu": "hf:HuggingFaceFW/fineweb-edu:sample-100BT:train",
}
HUB_NAME = r"\w[\w.-]*/[\w.-]+(:[^:]*){0,3}"
TOKEN_SUFFIXES = (".pt", ".bin", ".idx", ".npy")
NOT_TEXT = r"readme|licen[cs]e|(dataset_infos?|manifest|vocab)\.json$"  # in a folder of text
UNIT_BYTES = 2**28  # small files are read in groups of about this size


def normalise(spec: str) -> str:
    """`demo`, `hf:...`, `s3://...` or an absolute path: a form that means the same in any directory."""
    spec = ALIASES.get(spec, spec)
    if spec == "demo" or spec.startswith(("hf:", "s3://")):
        return spec
    if "://" in spec:
        raise BadSource("DATA_SOURCE cannot be a web address: download the file, or give a hub dataset as OWNER/NAME")
    looks_local = text_files.kind_of(Path(spec)) or os.path.exists(spec.split("/")[0])
    if re.fullmatch(HUB_NAME, spec) and not looks_local:
        return f"hf:{spec}"
    return os.path.abspath(os.path.expanduser(spec))


def made_from(spec: str, folder: Path) -> list[Path]:
    """The files in a folder that an earlier preparation of this source wrote."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # no manifest, or another program's
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["request"]["source"] == spec:
            return [folder / name for name in (*manifest["files"], "manifest.json", "vocab.json")]
    return []


def natural_order(name: str) -> str:
    """A key that puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def under(folder: str) -> list[str]:
    """The folder and all that it holds, less hidden files."""
    return glob.glob(glob.escape(folder) + "/**", recursive=True)


def expand(spec: str) -> list[str]:
    """What a folder, glob or Megatron prefix stands for."""
    if os.path.isdir(spec):
        return under(spec)
    names = []
    for name in glob.glob(spec, recursive=True) or glob.glob(glob.escape(spec) + ".idx"):
        names += under(name) if os.path.isdir(name) else [name]
    return names


def matches(spec: str) -> list[Path]:
    """The files that a file, folder or glob stands for, each once, in natural order."""
    if os.path.isfile(spec):
        return [Path(spec)]
    by_target = {}
    for name in sorted(expand(spec), key=natural_order):
        if os.path.isfile(name):
            by_target[os.path.realpath(name)] = Path(name)
        elif not os.path.exists(name):
            raise BadSource(f"{name} is a link to nothing: fix or remove it")
    files = list(by_target.values())
    folders = {path.parent for path in files}
    own_output = {path for folder in folders for path in made_from(spec, folder)}
    return [path for path in files if path not in own_output]


def holds_tokens(spec: str) -> bool:
    if spec.startswith("s3://"):
        return True
    if not spec.startswith("/"):
        return False
    files = [path for path in matches(spec) if path.name not in ("manifest.json", "vocab.json")]
    token_files = [path for path in files if path.suffix in TOKEN_SUFFIXES]
    if any(map(text_files.kind_of, files)):  # then a token file in a subfolder is only a by-product
        return any(path.parent == Path(spec) for path in token_files)
    return bool(token_files)


def fingerprint(files: list[Path]) -> str:
    """Files that are quick to read are known by their content, and others by their sizes and times."""
    if len(files) <= 1000 and sum(path.stat().st_size for path in files) <= 2**26:
        facts = [f"{path} {sha256_of(path)}" for path in files]
    else:
        facts = [f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def text_paths(spec: str) -> list[Path]:
    """The files that are read as text. A folder's are chosen by name, and a glob's are all taken."""
    files = matches(spec)
    if os.path.isdir(spec):
        files = [path for path in files if text_files.kind_of(path)]
        files = [path for path in files if not re.match(NOT_TEXT, path.name.lower())] or files
    if not files:
        raise BadSource(
            f"there is no text at {spec}: DATA_SOURCE takes text, JSONL, CSV or Parquet files, or OWNER/NAME"
        )
    return files


def left_out(spec: str, files: list[Path]) -> str:
    """A note on the files in a folder that are not read, if there are any."""
    names = sorted(os.path.relpath(path, spec) for path in set(matches(spec)) - set(files))
    if not names:
        return ""
    shown = ", ".join(names[:5])
    if len(names) > 5:
        shown += ", ..."
    return (
        f"{len(names):,} of {len(names) + len(files):,} files are left out for their names ({shown}); "
        "a glob reads all that it matches"
    )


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


def unit_of(files: list[Path], options: text_files.Options) -> Unit:
    def read(skip: int) -> Iterator[str]:
        documents = itertools.chain.from_iterable(text_files.documents(path, options) for path in files)
        return itertools.islice(documents, skip, None)

    return Unit(f"{fingerprint(files)} {options}", read)


def local(spec: str, files: list[Path], options: text_files.Options) -> Source:
    about = {"kind": "files", "name": f"files:{spec}", "files": len(files), "revision": fingerprint(files)}
    units = [unit_of(group, options) for group in grouped(files)]
    return Source(about, units, left_out(spec, files))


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
