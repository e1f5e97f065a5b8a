"""Whether validation tokens were trained on. Conversations and sliding windows each need a search of their own."""

from __future__ import annotations

from typing import Any

from harness.corpus import Corpus
from harness.letters import Spelling
from harness.overlap import Overlap, find_overlap, is_read_through
from harness.reply_leaks import find_replies
from harness.window_leaks import find_chunks, find_lines, find_rows, find_windows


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
