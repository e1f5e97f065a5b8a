"""Find validation text that repeats what stands just before it. A model could copy it, which would lower the loss."""

from __future__ import annotations

import itertools

import numpy as np

from harness.corpora import row_length_of
from harness.data import Data
from harness.overlap import true_runs
from harness.samples import FEWEST_ROWS, Sample

SHORTEST_OVERLAP = 8  # tokens, or letters where documents are compared
LONGEST_OVERLAP = 8192  # letters
MOST_OVERLAP = 0.02  # of what is compared
SHORT_WINDOWS = 64  # rows in which a shorter overlap is looked for

LONG_PHRASE = 24  # tokens
NEAR = 4096  # tokens
MOST_COPIES = 16  # of a phrase; one with more is boilerplate
TEMPLATE_TOKENS = 2**20  # from the start of training
MOST_COPIED = 1 / 3  # of the compared tokens


def hash_of_each(rows: np.ndarray) -> np.ndarray:
    """(rows, tokens) of uint64 to (rows,)."""
    return rows @ np.cumprod(np.full(rows.shape[1], 0x9E3779B97F4A7C15, np.uint64))


def phrase_hashes(tokens: np.ndarray, length: int) -> np.ndarray:
    """A hash of the `length` tokens at each place."""
    return hash_of_each(np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64), length))


def successive_copies(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of each phrase that occurs again, and that of its next copy."""
    places = np.argsort(hashes, kind="stable")  # the copies of a phrase are now together, and in order
    is_same = np.diff(hashes[places]) == 0
    return places[:-1][is_same], places[1:][is_same]


def repeated_documents_fault(data: Data, sample: Sample) -> str:
    """As in a table with a row for each question on a context. Neighbours share a row, so the model can copy."""
    tokens = sample.tokens
    documents = sample.documents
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
        f"{share:.0%} of the validation text in {sample.name} repeats a document or a reply just before "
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


def has_short_windows(tokens: np.ndarray, shared: int, width: int) -> bool:
    """Whether, in rows of that width, just `shared` columns repeat the tokens which stand that far before them."""
    count = min((len(tokens) - shared) // width, max(SHORT_WINDOWS, 1024 // width))
    if count < SHORT_WINDOWS / 4:
        return False
    rows = tokens[shared : shared + count * width].reshape(count, width)
    rows_before = tokens[: count * width].reshape(count, width)
    repeated = (rows == rows_before).mean(0)  # (width,) the share of the rows
    if np.count_nonzero(repeated > 0.75) != shared or np.count_nonzero(repeated > 0.9) != shared:
        return False
    columns = rows[:, repeated > 0.9]
    return bool((columns[1:] != columns[:-1]).mean(0).min() > 0.25)  # a template's double letter is always the same


def overlap_of_short_windows(tokens: np.ndarray) -> int:
    """Of windows that share too little to repeat a phrase, such as pairs of input and target; or 0."""
    for shared in range(1, SHORTEST_OVERLAP):
        widths = range(shared + 1, round(shared / MOST_OVERLAP) + 1)
        if any(has_short_windows(tokens, shared, width) for width in widths):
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


def overlapping_rows_fault(data: Data, sample: Sample) -> str:
    """Rows are laid end to end, so where each repeats the end of the one before, the model can copy its targets."""
    bare = without_row_markers(sample.tokens, data)
    # A BOS may have been put before each window, or be a token of the text that was cut into windows.
    shared = overlap_of_windows(bare) or overlap_of_short_windows(bare) or overlap_of_short_windows(sample.tokens)
    if not shared:
        return ""
    repeated = "token" if shared == 1 else f"{shared} tokens"
    return (
        f"each row of {sample.name} begins with the last {repeated} of the one before, which "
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
    overlaps = set()
    for earlier, later in itertools.pairwise(documents):
        title = shared_opening([earlier, later])  # the chunks of one page may each begin with its title
        overlaps.add(overlap_of(earlier, later) or overlap_of(earlier[title:], later[title:]))
    return overlaps - {b""}


def overlapping_documents_fault(sample: Sample) -> str:
    """A text splitter cuts at words or characters, so its overlaps differ in length, and in their tokens."""
    text = sample.text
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
        f"the documents of {sample.name} begin with the end of the one before, so the model could copy "
        f"{share:.0%} of the validation text. That would lower the loss: cut the text into chunks without overlap"
    )
