"""Find padding, zeros and overlapping rows among tokens. They are easy to predict, so they would lower the loss."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

import numpy as np

from harness.corpus import SCAN_LIMIT, Corpus
from harness.data import Data
from harness.leaks import replies_in, row_length_of
from harness.letters import count_up
from harness.token_formats import PREPARE

FILLER_RUN = 256  # tokens
ZEROS_RUN = 4 * FILLER_RUN
MOST_FILLER = {"training": 0.05, "validation": 0.005}  # filler among the targets lowers the loss by its share

SHORTEST_PADDING = 4  # tokens
SHORTEST_PADDED_ROW = 16
FEWEST_ROWS = 8
PADDING_BLOCKS = 8  # of the validation tokens, in which padded rows are looked for

COMPARED_TOKENS = 2**17  # from the start of validation
SHORTEST_OVERLAP = 8  # tokens
MOST_OVERLAP = 0.02  # of the compared tokens

LONG_PHRASE = 24  # tokens
NEAR = 4096  # tokens
MOST_COPIES = 16  # of a phrase; one with more is boilerplate
TEMPLATE_TOKENS = 2**20  # from the start of training
MOST_COPIED = 1 / 3  # of the compared tokens


def repeated_ids(corpus: Corpus, is_read_through: bool) -> np.ndarray:
    """For each stretch of FILLER_RUN tokens, or for evenly spaced ones: the one id that fills it, or else -1."""
    blocks: Iterator[np.ndarray]
    if is_read_through:
        blocks = (block for _, block in corpus.blocks())
    else:
        last_place = max(0, corpus.length - FILLER_RUN)
        places = np.linspace(0, last_place, 400).astype(np.int64).tolist()
        blocks = iter(corpus.read_many((at, at + FILLER_RUN) for at in places))
    found = [np.empty(0, np.int64)]
    for block in blocks:
        whole_length = len(block) - len(block) % FILLER_RUN
        stretches = block[:whole_length].reshape(-1, FILLER_RUN)
        has_one_id = (stretches == stretches[:, :1]).all(1)
        first_ids = stretches[:, 0].astype(np.int64)
        found.append(np.where(has_one_id, first_ids, -1))
    return np.concatenate(found)


def are_evenly_spaced(places: np.ndarray) -> bool:
    """Whether they are multiples of one row's length apart."""
    return len(places) >= FEWEST_ROWS and np.gcd.reduce(np.diff(places)) >= SHORTEST_PADDED_ROW


def padding_in(tokens: np.ndarray, bos: int) -> tuple[int, int]:
    """The id with which rows are padded, and how many tokens that takes; 0 of them if there is no padding.

    Text has runs of one id too, such as indentation. But padding has varying lengths, stands at the edge of a row or of
    a document, and takes most of its id's tokens.
    """
    edges = np.flatnonzero(tokens[1:] != tokens[:-1]) + 1
    is_long = np.diff(edges) >= SHORTEST_PADDING
    starts = edges[:-1][is_long]
    stops = edges[1:][is_long]
    if not len(starts):
        return 0, 0
    ids, index = np.unique(tokens[starts], return_inverse=True)
    sizes = np.bincount(index, stops - starts)  # (ids,) the tokens in the runs of each
    for number in np.argsort(-sizes)[:4]:  # indentation may take more than the padding does
        token = int(ids[number])
        its_starts = starts[index == number]
        its_stops = stops[index == number]
        has_varying_lengths = len(np.unique(its_stops - its_starts)) >= 3
        is_mostly_in_runs = 2 * sizes[number] > np.count_nonzero(tokens == token)
        touches_bos = (tokens[its_starts - 1] == bos) | (tokens[its_stops] == bos)
        is_at_edges = (
            token == bos or touches_bos.mean() > 0.9 or are_evenly_spaced(its_starts) or are_evenly_spaced(its_stops)
        )
        if has_varying_lengths and is_mostly_in_runs and is_at_edges:
            return token, int(sizes[number])
    return 0, 0


def padded_rows_fault(data: Data) -> str:
    """Short rows, whose padding fills no whole stretch. In training they only waste steps."""
    for _, tokens in itertools.islice(data.val.blocks(), PADDING_BLOCKS):
        token, count = padding_in(tokens, data.bos)
        if count >= MOST_FILLER["validation"] * len(tokens):
            return (
                f"{count / len(tokens):.1%} of the validation tokens in {os.path.dirname(data.val.shards[0].name)} "
                f"are padding with id {token}. That would lower the loss: join the documents without padding, "
                f"or make the data from its text with: {PREPARE}"
            )
    return ""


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
    if not getattr(data, "holds_conversations", False):  # an older release's Data has only text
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


def without_row_markers(data: Data) -> np.ndarray:
    """The first validation tokens, less any that a tokenizer has put around each window."""
    tokens = data.val.read(0, COMPARED_TOKENS)
    width = row_length_of(data.val)
    if width and len(tokens) >= FEWEST_ROWS * width:
        rows = tokens[: len(tokens) // width * width].reshape(-1, width)
        tokens = rows[:, (rows != rows[0]).any(0)].ravel()
    return tokens[tokens != data.bos]


def overlapping_rows_fault(data: Data) -> str:
    """Rows are laid end to end, so where each repeats the end of the one before, the model can copy its targets."""
    tokens = without_row_markers(data)
    shared = commonest_distance(tokens) if len(tokens) > SHORTEST_OVERLAP else 0
    if not shared:
        return ""
    is_repeated = np.concatenate([[False], tokens[:-shared] == tokens[shared:], [False]])
    # With False at both ends, the changes come in pairs: where a repeated stretch starts, and where it has ended.
    starts, stops = np.flatnonzero(is_repeated[1:] != is_repeated[:-1]).reshape(-1, 2).T
    # A template is repeated only in parts, and padding is the same each time.
    overlaps = {tokens[start : start + shared].tobytes() for start in starts[stops - starts >= shared]}
    if len(overlaps) < FEWEST_ROWS or len(overlaps) * shared < MOST_OVERLAP * len(tokens):
        return ""
    return (
        f"each row of {data.val.shards[0].name} begins with the last {shared} tokens of the one before, which "
        "the model could copy. That would lower the loss: save the tokens once, without overlapping windows"
    )


def ends_of_files(corpus: Corpus) -> Iterator[tuple[str, np.ndarray]]:
    """Each file's name and last tokens. A fault may be in one file among thousands."""
    names = []
    spans = []
    for shard, edge in zip(corpus.shards, corpus.edges[1:], strict=True):
        end = edge - corpus.start
        if ZEROS_RUN <= end <= corpus.length:
            names.append(shard.name)
            spans.append((end - ZEROS_RUN, end))
    return zip(names, corpus.read_many(spans), strict=True)


def counts_upwards(tokens: np.ndarray) -> bool:
    """As positions do, which start again in each row or document."""
    return bool((np.diff(tokens.astype(np.int64)) == 1).mean() > 0.9)


def has_empty_halves(tokens: np.ndarray) -> bool:
    """As ids of 32 or 64 bits have, if they are read in 16."""
    return any((tokens[first::2] == 0).mean() > 0.9 and (tokens[1 - first :: 2] != 0).mean() > 0.4 for first in (0, 1))


def is_from_text(data: Data) -> bool:
    """Whether prepare_data tokenized it, and so did not pad it. Its runs are the text's own, as of spaces in code."""
    if not data.manifest or data.manifest["source"].get("kind") not in ("files", "hub", "demo", "mix"):
        return False
    listed = {f"{data.folder}/{name}" for name in data.manifest["files"]}
    files = itertools.chain.from_iterable(data.files.values())
    return all(file.name in listed for file in files)


def long_runs_fault(data: Data, split: str) -> str:
    corpus = data.val if split == "val" else data.train
    part = "validation" if split == "val" else "training"
    advice = "as padding or a write that was cut short leaves. That would lower the loss: copy or make the data again"
    for name, tail in ends_of_files(corpus):
        if not tail.any():  # a writer may set the size first, and then be killed
            return f"{name} ends in a long run of id 0, {advice}"
        if has_empty_halves(tail):
            return (
                f"every second id at the end of {name} is 0, as when ids of 32 or 64 bits are taken for 16. "
                "That would lower the loss: write all the tokens in one type, and read them in that"
            )
        if counts_upwards(tail):
            return f"the ids in {name} count upwards, as positions do. That would lower the loss: move the file away"
    is_read_through = part == "validation" and corpus.length <= SCAN_LIMIT
    ids = repeated_ids(corpus, is_read_through)
    filled = ids[ids == 0] if is_from_text(data) else ids[ids >= 0]
    if not len(filled):
        return ""
    # A moving sum over as many neighbouring stretches as make up ZEROS_RUN tokens.
    window = np.ones(ZEROS_RUN // FILLER_RUN, int)
    zeros_in_a_row = np.convolve(ids == 0, window).max() * FILLER_RUN
    has_hole = is_read_through and zeros_in_a_row >= ZEROS_RUN
    if not has_hole and len(filled) < MOST_FILLER[part] * len(ids):
        return ""
    tokens, counts = np.unique(filled, return_counts=True)
    return (
        f"{len(filled) / len(ids):.1%} of the {part} tokens in {os.path.dirname(corpus.shards[0].name)} "
        f"are long runs of id {tokens[counts.argmax()]}, {advice}"
    )


def filler_fault(data: Data, split: str) -> str:
    fault = long_runs_fault(data, split)
    if fault or split != "val":
        return fault
    if not is_from_text(data):
        fault = padded_rows_fault(data) or overlapping_rows_fault(data)
    return fault or repeated_documents_fault(data)
