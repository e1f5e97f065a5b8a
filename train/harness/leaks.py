"""Whether validation tokens were trained on. Conversations and sliding windows each need a search of their own."""

from __future__ import annotations

from typing import Any

from harness.corpora import starts_of_documents
from harness.corpus import Corpus
from harness.letters import Spelling
from harness.overlap import MOST_IN_ROW_INDEX, NO_OVERLAP, Overlap, find_overlap, is_read_through
from harness.reply_leaks import find_replies
from harness.window_leaks import find_chunks, find_lines, find_rows, find_windows

NEARLY_WHOLE = 0.8  # if so much is scored, a second search would find about the same share
SHORTEST_START = 128  # tokens. A document's first few words recur by chance, as a heading or a stock phrase does


def find_starts(val: Corpus, trained: Corpus, spelling: Spelling, best_fit_width: int) -> Overlap:
    """Best-fit rows score at most their width of a document. An abstract is little of its paper, but much of that."""
    if not best_fit_width or not is_read_through(trained):
        return NO_OVERLAP
    first = val.read(0, MOST_IN_ROW_INDEX)
    scored = starts_of_documents(first, max(best_fit_width, SHORTEST_START), spelling.bos)
    return find_overlap(scored, trained, spelling) if scored.length < NEARLY_WHOLE * len(first) else NO_OVERLAP


def find_leak(val: Corpus, trained: Corpus, spelling: Spelling, manifest: dict[str, Any] | None) -> Overlap:
    """`manifest` is that of the validation tokens."""
    if not is_read_through(trained):  # probes find only a copy of the validation tokens as they stand
        return find_overlap(val, trained, spelling)
    if manifest and manifest.get("content") == "conversations":
        return find_replies(val, trained, spelling, manifest["special_tokens"])
    overlap = find_overlap(val, trained, spelling)
    for search in (find_rows, find_lines, find_windows, find_chunks):
        if not overlap.is_leak:
            overlap = search(val, trained, spelling)
    return overlap
