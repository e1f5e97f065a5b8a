"""Find validation text that repeats what stands just before it. A model could copy it, which would lower the loss."""

from __future__ import annotations

import itertools

import numpy as np

from harness.corpora import row_length_of
from harness.data import Data
from harness.letters import count_up
from harness.manifests import holds_conversations, spelling_of
from harness.overlap import true_runs
from harness.reply_leaks import replies_in

FEWEST_ROWS = 8  # that show a pattern

COMPARED_TOKENS = 2**17  # from the start of validation
SHORTEST_OVERLAP = 8  # tokens, or letters where documents are compared
LONGEST_OVERLAP = 8192  # letters
MOST_OVERLAP = 0.02  # of what is compared

LONG_PHRASE = 24  # tokens
NEAR = 4096  # tokens
MOST_COPIES = 16  # of a phrase; one with more is boilerplate
TEMPLATE_TOKENS = 2**20  # from the start of training
MOST_COPIED = 1 / 3  # of the compared tokens


def phrase_hashes(tokens: np.ndarray, length: int) -> np.ndarray:
    """A hash of the `length` tokens at each place."""
    phrases = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64), length)
    return phrases @ np.cumprod(np.full(length, 0x9E3779B97F4A7C15, np.uint64))


def successive_copies(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of each phrase that occurs again, and that of its next copy."""
    places = np.argsort(hashes, kind="stable")  # the copies of a phrase are now together, and in order
    is_same = np.diff(hashes[places]) == 0
    return places[:-1][is_same], places[1:][is_same]


def scored_tokens(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The first of validation, which of conversations are the replies, and the number of each one's document."""
    tokens = data.val.read(0, COMPARED_TOKENS)
    documents = np.cumsum(tokens == data.bos)
    if not getattr(data, "holds_conversations", False):  # an older release's Data has no special_tokens
        return tokens, documents
    _, starts, stops = replies_in(tokens, data.bos, data.special_tokens)
    places = np.repeat(starts, stops - starts) + count_up(stops - starts)
    return tokens[places], documents[places]


def repeated_documents_fault(data: Data) -> str:
    """As in a table with a row for each question on a context. Neighbours share a row, so the model can copy."""
    tokens, documents = scored_tokens(data)
    length = LONG_PHRASE if data.vocab > 512 else 4 * LONG_PHRASE  # single bytes say less
    if len(tokens) <= length:
        return ""
    hashes = phrase_hashes(tokens, length)
    earlier, later = successive_copies(hashes)
    _, index, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    is_copy = documents[earlier] != documents[later]
    is_copy &= (later - earlier <= NEAR) & (counts[index[later]] <= MOST_COPIES)
    is_copy &= documents[later] == documents[later + length - 1]  # short ones may follow each other alike by chance
    copies = later[is_copy]

    def share_of(starts: np.ndarray) -> float:
        return np.count_nonzero(np.convolve(np.bincount(starts, minlength=1), np.ones(length))) / len(tokens)

    if share_of(copies) < MOST_COPIED:
        return ""
    # What training has too is a template, such as a licence or a fixed reply, or else a leak, which has its own check.
    trained = data.train.read(0, TEMPLATE_TOKENS)
    if len(trained) >= length:
        copies = copies[~np.isin(hashes[copies], phrase_hashes(trained, length))]
    share = share_of(copies)
    if share < MOST_COPIED:
        return ""
    return (
        f"{share:.0%} of the validation text in {data.val.shards[0].name} repeats a document or a reply just before "
        "it, which the model could copy. That would lower the loss: give each text once"
    )


def commonest_distance(tokens: np.ndarray) -> int:
    """The commonest distance from a phrase to its next copy, if that is at least a phrase long; else 0."""
    earlier, later = successive_copies(phrase_hashes(tokens, SHORTEST_OVERLAP))
    distances = later - earlier
    return int(np.bincount(distances[distances >= SHORTEST_OVERLAP], minlength=1).argmax())


def without_row_markers(tokens: np.ndarray, data: Data) -> np.ndarray:
    """The first validation tokens, less any that a tokenizer has put around each window."""
    width = row_length_of(data.val)
    if width and len(tokens) >= FEWEST_ROWS * width:
        rows = tokens[: len(tokens) // width * width].reshape(-1, width)
        tokens = rows[:, (rows != rows[0]).any(0)].ravel()
    return tokens[tokens != data.bos]


def overlap_of_short_windows(tokens: np.ndarray) -> int:
    """Of windows with a stride of 1, such as pairs of input and target, that are too short to repeat a phrase; or 0."""
    if len(tokens) < 1024:
        return 0
    for shared in range(1, SHORTEST_OVERLAP):
        width = shared + 1
        is_repeated = tokens[:-shared] == tokens[shared:]
        by_column = is_repeated[: len(is_repeated) // width * width].reshape(-1, width).mean(0)  # (width,)
        new, *repeated = np.sort(by_column)
        if new < 0.75 and min(repeated) > 0.95:
            return shared
    return 0


def overlap_of_windows(tokens: np.ndarray) -> int:
    """How many tokens each shares with the one before; 0 if they are no windows."""
    shared = commonest_distance(tokens) if len(tokens) > SHORTEST_OVERLAP else 0
    if not shared:
        return 0
    starts, stops = true_runs(tokens[:-shared] == tokens[shared:])
    # A template is repeated only in parts, and padding is the same each time.
    overlaps = {tokens[start : start + shared].tobytes() for start in starts[stops - starts >= shared]}
    if len(overlaps) < FEWEST_ROWS or len(overlaps) * shared < MOST_OVERLAP * len(tokens):
        return 0
    return shared


def overlapping_rows_fault(data: Data) -> str:
    """Rows are laid end to end, so where each repeats the end of the one before, the model can copy its targets."""
    tokens = data.val.read(0, COMPARED_TOKENS)
    shared = overlap_of_short_windows(tokens) or overlap_of_windows(without_row_markers(tokens, data))
    if not shared:
        return ""
    repeated = "token" if shared == 1 else f"{shared} tokens"
    return (
        f"each row of {data.val.shards[0].name} begins with the last {repeated} of the one before, which "
        "the model could copy. That would lower the loss: save the tokens once, without overlapping windows"
    )


def overlap_of(earlier: bytes, later: bytes) -> bytes:
    """The longest end of one document with which the next begins. All of it would be a repeat, and no overlap."""
    head = later[:SHORTEST_OVERLAP]
    place = earlier.find(head, max(1, len(earlier) - LONGEST_OVERLAP))
    while place >= 0 and len(head) == SHORTEST_OVERLAP:
        if later.startswith(earlier[place:]):
            return earlier[place:]
        place = earlier.find(head, place + 1)
    return b""


def shared_opening(documents: list[bytes]) -> int:
    """How many letters all begin with."""
    columns = zip(*documents, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))


def without_frame(documents: list[bytes]) -> list[bytes]:
    """Less what all begin and end with, such as a title or a tokenizer's end marker."""
    opening = shared_opening(documents)
    closing = shared_opening([document[::-1] for document in documents])
    return [document[opening : len(document) - closing] for document in documents]


def overlaps_among(documents: list[bytes]) -> set[bytes]:
    """Each different overlap once."""
    return set(itertools.starmap(overlap_of, itertools.pairwise(documents))) - {b""}


def overlapping_documents_fault(data: Data) -> str:
    """A text splitter cuts at words or characters, so its overlaps differ in length, and in their tokens."""
    if holds_conversations(data):  # those begin with a prompt, which is not scored
        return ""
    text = spelling_of(data).text(data.val.read(0, COMPARED_TOKENS))
    letters = text.letters.tobytes()
    spans = zip(text.documents.starts, text.documents.stops, strict=True)
    whole = [letters[start:stop] for start, stop in spans if stop > start][1:-1]  # the outer ones may be cut off
    if len(whole) < FEWEST_ROWS:
        return ""
    documents = without_frame(whole)
    overlaps = overlaps_among(documents)
    share = sum(map(len, overlaps)) / sum(map(len, whole))
    # Pictures on a plain background begin as others end, and do so in any order.
    is_by_chance = len(overlaps_among(documents[::-1])) > len(overlaps) / 4
    if len(overlaps) < FEWEST_ROWS or share < MOST_OVERLAP or is_by_chance:
        return ""
    return (
        f"the documents of {data.val.shards[0].name} begin with the end of the one before, so the model could copy "
        f"{share:.0%} of the validation text. That would lower the loss: cut the text into chunks without overlap"
    )
