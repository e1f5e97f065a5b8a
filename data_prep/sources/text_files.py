"""Documents from local files of text, JSON, CSV, Parquet or Arrow, as people really save them."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import IO, Protocol

from ..common import LONGEST_RECORD, BadSource, Notes, Place, first_line, too_long
from . import plain_text, tables
from .containers import Content, contents
from .conversations import Reader
from .file_names import is_about_the_data, kind_of, may_hold_text, names_code, names_text

DAMAGE = (EOFError, OSError, ValueError, lzma.LZMAError, zlib.error, tarfile.TarError)
TABLES = ("json", "csv", "parquet", "arrow")


class Filter(Protocol):
    """Which parts of a file to read."""

    def opens(self, content: Content, has_rows: bool) -> bool:
        """Whether a file, or an archive's member, may hold anything that is wanted."""

    def keeps(self, content: Content, cell: object) -> bool:
        """Whether a row is wanted. `cell` is from its `split` column; None if it has none."""


@dataclass(frozen=True)
class Options:
    """How files are read. Saved tokens are tied to this class's repr, so later fields stay out of it."""

    column: str = "text"
    split_at: str = "blank-line"  # one of plain_text.SEPARATORS, or a marker
    encoding: str = ""
    keep_blank: bool = False
    find_markers: bool = field(default=True, repr=False)  # WikiExtractor's tags and <|endoftext|> come before split_at
    members: Callable[[str], bool] | None = field(default=None, repr=False)  # which of an archive's to read
    longest: int = field(default=plain_text.LONGEST_TEXT, repr=False)  # characters in a text file's document
    keep: Filter | None = field(default=None, repr=False)
    conversations: Reader | None = field(default=None, repr=False)  # None for text
    notes: Notes = field(default_factory=dict, repr=False)


def as_text(stream: IO[bytes], encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    """Files are UTF-8, with or without a byte-order mark, unless the user names another encoding."""
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding in ("", "utf-8") else encoding, errors)


def start_of(content: Content, encoding: str) -> str:
    """Its first characters. A fault in them is left for the reader, which can name the line."""
    with contextlib.suppress(UnicodeError):
        return as_text(io.BytesIO(content.head()), encoding, errors="ignore").read().lstrip()
    return ""


def kind_in(content: Content, options: Options) -> str:
    """One of file_names.KINDS, or "wiki". The name decides, unless it says nothing or the first bytes say more."""
    if content.head().startswith(b"PAR1\x15"):
        return "parquet"
    start = start_of(content, options.encoding)
    kind = kind_of(PurePath(content.member or content.path))
    if kind in (None, "text") and options.find_markers and start.startswith(plain_text.WIKI_START):
        return "wiki"
    return kind or ("json" if start.startswith('{"') else "text")


def readable_contents(path: Path, notes: Notes) -> Iterator[Content]:
    """The file, or an archive's members less those whose names say that they hold no text."""

    def wanted(member: str) -> bool:
        name = PurePath(member)
        if any(part.startswith(".") for part in name.parts):
            return False
        if (names_text(name) or may_hold_text(name)) and not is_about_the_data(name):
            return True
        notes.setdefault("members", f"in archives, files such as {member} are left out for their names")
        return False

    return contents(path, wanted)


def first_undecodable_line(content: Content, encoding: str) -> int:
    """The decoder reads ahead, so the file is read again to find the line."""
    line = 1
    with contextlib.suppress(UnicodeError):  # UTF-16 without its byte-order mark cannot be read at all
        for again in readable_contents(content.path, {}):
            if again.member != content.member:
                continue
            text = as_text(again.stream, encoding, errors="replace")
            while block := text.read(2**16):
                readable, fault, _ = block.partition("\ufffd")
                line += readable.count("\n")
                if fault:
                    return line
    return 1


def undecodable(content: Content, encoding: str) -> BadSource:
    return BadSource(
        f"{content.name}, line {first_undecodable_line(content, encoding)}: this is not {encoding.upper() or 'UTF-8'}. "
        "If the other lines are right, fix or remove this one, as another encoding would garble them. Otherwise save "
        "the file as UTF-8, or name its encoding, such as cp1252, utf-16 or utf-16-le: -- --encoding NAME"
    )


def refuse_json_as_text(content: Content, options: Options) -> None:
    """Its keys, quotes and escapes would be scored. A crawl's archive may have such a page among millions."""
    if content.member or not options.find_markers:
        return
    start = start_of(content, options.encoding)
    whole_lines = [line for line in start.split("\n")[:-1] if line.strip()]  # the head may end within a line
    if start.startswith('{"') and all(line.startswith('{"') for line in whole_lines):
        raise BadSource(
            f"{content.name} is named as plain text, but its lines are JSON: rename it to end in .jsonl. "
            "To train on the JSON itself, add: -- --split-at line"
        )


def texts_in(content: Content, place: Place, options: Options) -> Iterator[str | None]:
    kind = kind_in(content, options)
    keep = options.keep
    if keep and not keep.opens(content, has_rows=kind in TABLES):
        return
    if kind == "text":
        refuse_json_as_text(content, options)
    if options.conversations and kind not in TABLES:
        raise BadSource(
            f"{content.name} is plain text, and conversations are read from JSON, CSV, Parquet or Arrow files: "
            "move it away, or name only those files with a glob"
        )
    keeps_row = functools.partial(keep.keeps, content) if keep else None
    table = tables.Table(place, options.column, keeps_row, options.conversations)
    if kind == "parquet":
        on_disk = isinstance(content.stream.raw, io.FileIO)  # Parquet is read from its end, so it must seek quickly
        yield from tables.parquet_texts(content.stream if on_disk else io.BytesIO(content.stream.read()), table)
        return
    if kind == "arrow":
        yield from tables.arrow_texts(content.stream, table, is_file_format=content.head().startswith(b"ARROW1"))
        return

    if kind in TABLES and "\0" in start_of(content, options.encoding)[:2]:  # or the fault would be blamed on its syntax
        raise undecodable(content, options.encoding)
    text = as_text(content.stream, options.encoding)
    try:
        if kind == "json":
            yield from tables.json_texts(text, table)
        elif kind == "csv":
            yield from tables.csv_texts(text, table)
        elif kind == "wiki":
            yield from plain_text.by_marker(plain_text.blocks(text, place), plain_text.WIKI_TAGS)
        elif options.split_at in plain_text.SEPARATORS:
            find_markers = options.find_markers and not names_code(PurePath(content.name))  # code only mentions them
            yield from plain_text.by_layout(text, place, options.split_at, options.notes, find_markers, options.longest)
        else:
            yield from plain_text.by_given_marker(text, place, options.split_at, options.notes)
    except UnicodeError:
        raise undecodable(content, options.encoding) from None


@contextlib.contextmanager
def explained(place: Place) -> Iterator[None]:
    """Turn what the decoders raise into a message. Only damage is blamed on the copy."""
    try:
        yield
    except Exception as error:
        cause = first_line(error)
        is_zstd = type(error).__name__ == "ZstdError"  # its module is imported only for such files
        if isinstance(error, MemoryError) or (is_zstd and "memory" in cause):
            raise BadSource(f"{place}: reading this takes more memory than there is ({cause}): ask for more") from None
        if isinstance(error, OSError) and error.errno:
            raise BadSource(f"{place.file} cannot be read: {error.strerror}") from None
        if isinstance(error, NotImplementedError):
            raise BadSource(f"{place.file} uses what pyarrow cannot read ({cause}): save it as JSONL") from None
        if isinstance(error, DAMAGE) or is_zstd:
            raise BadSource(
                f"{place.file} cannot be read to its end ({cause}). If it is cut short or damaged, copy it again"
            ) from None
        raise


def documents(path: Path, options: Options, place: Place | None = None) -> Iterator[str]:
    """The file's documents, less the null and blank ones. `place` follows the reader."""
    place = place or Place()
    place.enter(str(path))
    with explained(place):
        for content in readable_contents(path, options.notes):
            if options.members and not options.members(content.member):
                continue
            place.enter(content.name)
            for text in texts_in(content, place, options):
                if text and (options.keep_blank or not text.isspace()):
                    if len(text) > LONGEST_RECORD:
                        raise too_long(str(place))
                    yield text
            place.enter(str(path))


def is_json_list(path: Path) -> bool:
    with contextlib.suppress(BadSource), explained(Place(str(path))):
        for content in readable_contents(path, {}):
            return start_of(content, encoding="").startswith("[")
    return False


def usual_split(files: list[Path], options: Options) -> str:
    """Each of several text files is a document. A single one is split at blank lines, or at lines if it has none."""
    if len(files) > 1 or kind_of(files[0]) not in ("text", None):
        return "file"
    notes: Notes = {}
    first = list(itertools.islice(documents(files[0], replace(options, notes=notes)), 2))
    if "separator" in notes:  # so a held-out file that has none is one document
        return "file"
    return "blank-line" if len(first) == 2 and len(first[0]) < plain_text.LONGEST_TEXT // 2 else "line"
