"""Documents from local files: text, JSONL, CSV and Parquet, compressed or not, as people really save them."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from . import tables
from .common import BadSource

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
COMPRESSED = r"\.(gz|bz2|xz|zst|zstd)$"
BYTE_ORDER_MARKS = {  # UTF-32's come first, as one of them starts with one of UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
SEPARATORS = {"blank-line": "\n\n", "line": "\n", "file": "\0"}  # a file with a NUL is refused, so that never splits
LONGEST_TEXT = 100_000  # characters in a document cut from a text file


@dataclass(frozen=True)
class Options:
    column: str = "text"
    split_at: str = "blank-line"
    encoding: str = ""
    keep_blank: bool = False


def kind_of(path: Path) -> str | None:
    """By the name's ending, less that of any compression."""
    name = re.sub(COMPRESSED, "", path.name.lower())
    return KINDS.get(Path(name).suffix)


def open_bytes(path: Path) -> Any:
    """The file's content, decompressed. The compression is told by the first bytes."""
    with open(path, "rb") as handle:
        head = handle.read(10)
    if head.startswith(b"PK\3\4"):
        raise BadSource(f"{path} is a zip archive or a spreadsheet: unpack it, or save it as CSV")
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # pzstd starts with a frame to skip
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))
    if head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        return bz2.open(path)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    return open(path, "rb")


def encoding_of(head: bytes, given: str) -> str:
    for mark, name in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return name
    if given:
        return given
    # In UTF-16 without its mark, every other byte is mostly 0.
    even_zeros = head[::2].count(0)
    odd_zeros = head[1::2].count(0)
    fewer, more = sorted((even_zeros, odd_zeros))
    if more <= len(head) // 16 or more <= 8 * fewer:
        return "utf-8-sig"
    return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"


def blocks(text: IO[str], path: Path) -> Iterator[str]:
    line = 1
    while block := text.read(2**20):
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise BadSource(
                f"{path}, line {line}: a NUL byte shows that this is not text: "
                "leave the file out, or if it is UTF-16 say so: -- --encoding utf-16-le"
            )
        line += block.count("\n")
        yield block


def cut_long(text: str) -> list[str]:
    """Pieces of at most LONGEST_TEXT characters, each ending with a paragraph, line or word if it can."""
    pieces = []
    start = 0
    while len(text) - start > LONGEST_TEXT:
        end = start + LONGEST_TEXT
        for gap in ("\n\n", "\n", " "):
            found = text.rfind(gap, start + LONGEST_TEXT // 2, end)
            if found > 0:
                end = found
                break
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]


def text_documents(text: IO[str], path: Path, options: Options) -> Iterator[str]:
    rest = ""  # the document that the last block ended in
    for index, block in enumerate(blocks(text, path)):
        joined = rest + block if index else block.lstrip("\n\ufeff")
        if options.split_at == "blank-line":
            joined = re.sub(r"\n[ \t]+(?=\n)", "\n", joined)  # a line of spaces is blank too
        pieces = [piece for document in joined.split(SEPARATORS[options.split_at]) for piece in cut_long(document)]
        rest = pieces.pop()
        yield from pieces
    yield rest.rstrip("\n\x1a")


def texts_in(path: Path, head: bytes, encoding: str, options: Options) -> Iterator[str | None]:
    start = head.decode(encoding, "ignore").lstrip()
    kind = kind_of(path) or ("json" if start.startswith('{"') else "text")
    with open_bytes(path) as stream:
        if kind == "parquet" or head.startswith(b"PAR1\x15"):
            is_plain = isinstance(stream, io.BufferedReader) and stream.seekable()  # Parquet is read from its end
            yield from tables.parquet_texts(stream if is_plain else io.BytesIO(stream.read()), path, options.column)
            return
        text = io.TextIOWrapper(stream, encoding)
        if kind == "json":
            if start.startswith("[") and path.stat().st_size >= tables.LARGEST_JSON:
                raise BadSource(f"{path} is too large for a JSON list: save it as JSONL, as with `jq -c '.[]'`")
            yield from tables.json_texts(text, path, options.column)
        elif kind == "csv":
            yield from tables.csv_texts(text, path, options.column)
        else:
            yield from text_documents(text, path, options)


def first_undecodable_line(path: Path, encoding: str) -> int:
    with io.TextIOWrapper(open_bytes(path), encoding, errors="replace") as text:
        return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)


def documents(path: Path, options: Options) -> Iterator[str]:
    """The file's documents, less the null and blank ones."""
    encoding = "utf-8"
    try:
        with open_bytes(path) as stream:
            head = stream.read(4096)
        encoding = encoding_of(head, options.encoding)
        for text in texts_in(path, head, encoding, options):
            if text and (options.keep_blank or not text.isspace()):
                yield text
    except UnicodeError:
        raise BadSource(
            f"{path}, line {first_undecodable_line(path, encoding)}: "
            f"this is not {encoding.removesuffix('-sig').upper()}. "
            "Save the file as UTF-8, or name its encoding: -- --encoding cp1252"
        ) from None
    except (EOFError, OSError, ValueError, RecursionError, lzma.LZMAError, zlib.error) as error:
        raise BadSource(f"{path} cannot be read to its end ({error}): copy it again") from None


def usual_split(files: list[Path], options: Options) -> str:
    """Each of several text files is a document. A single one is split at blank lines, or at lines if it has none."""
    if len(files) > 1 or kind_of(files[0]) not in ("text", None):
        return "file"
    first = list(itertools.islice(documents(files[0], options), 2))
    return "blank-line" if len(first) == 2 and len(first[0]) < LONGEST_TEXT // 2 else "line"
