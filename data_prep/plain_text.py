"""Cut a text file into documents."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import IO

from .common import BadSource, Notes, Place

SEPARATORS = {"blank-line": "\n\n", "line": "\n", "file": "\0"}  # a file with a NUL is refused, so that never splits
LONGEST_TEXT = 100_000  # characters in a document cut from a text file
LONGEST_MARKER = 4096
WIKI_START = "<doc id="
WIKI_TAGS = re.compile(r"<doc id=[^\n]*>[ \t]*\n|</doc>")  # what WikiExtractor puts around an article
USUAL_MARKERS = re.compile(r"<\|(?:end|start|begin)_?of_?text\|>|</s>|<eos>|<eod>|<EOS>|<EOD>")


def blocks(text: IO[str], place: Place) -> Iterator[str]:
    line = 1
    while block := text.read(2**20):
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise BadSource(
                f"{place.file}, line {line}: a NUL byte shows that this is not text: "
                "leave the file out, or if it is UTF-16 say so: -- --encoding utf-16-le"
            )
        line += block.count("\n")
        yield block


def cut_long(text: str, spare: int = 0) -> list[str]:
    """Pieces of at most LONGEST_TEXT characters, each ending with a paragraph, line or word if it can.

    The last `spare` characters are never cut, so the last piece may be that much longer.
    """
    pieces = []
    start = 0
    while len(text) - spare - start > LONGEST_TEXT:
        end = start + LONGEST_TEXT
        for gap in ("\n\n", "\n", " "):
            found = text.rfind(gap, start + LONGEST_TEXT // 2, end)
            if found > 0:
                end = found
                break
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]


def by_layout(text: IO[str], place: Place, split_at: str, notes: Notes) -> Iterator[str]:
    """`split_at` is one of SEPARATORS."""
    rest = ""  # the document that the last block ended in
    for index, block in enumerate(blocks(text, place)):
        if "marker" not in notes and (marker := USUAL_MARKERS.search(block)):
            notes["marker"] = (
                f"{place.file} holds {marker[0]}, which is read as plain text. "
                f"If it separates the documents, add: -- --split-at '{marker[0]}'"
            )
        joined = rest + block if index else block.lstrip("\n\ufeff")
        if split_at == "blank-line":
            joined = re.sub(r"\n[ \t]+(?=\n)", "\n", joined)  # a line of spaces is blank too
        pieces = [piece for document in joined.split(SEPARATORS[split_at]) for piece in cut_long(document)]
        rest = pieces.pop()
        yield from pieces
    yield rest.rstrip("\n\x1a")


def by_marker(text: IO[str], place: Place, marker: re.Pattern[str], notes: Notes) -> Iterator[str]:
    """What lies between the markers, less the whitespace at its ends."""
    rest = ""
    for index, block in enumerate(blocks(text, place)):
        if index == 0 and not marker.search(block):
            notes.setdefault("marker", f"the marker of --split-at is not in {place.file}, or not near its start")
        *whole, rest = marker.split(rest + block)
        pieces = [piece for document in whole for piece in cut_long(document)]
        pieces += cut_long(rest, spare=LONGEST_MARKER)  # the block may end in half a marker
        rest = pieces.pop()
        yield from (piece.strip() for piece in pieces)
    yield from cut_long(rest.rstrip("\x1a").strip())
