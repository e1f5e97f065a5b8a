"""Compare texts by their letters, so that layout, case and the cuts between tokens and documents hide no copy.

A letter is a byte of UTF-8 that is neither whitespace nor punctuation. prepare_data and the trainers must agree on
what a copy is, so data_prep/letters.py is a link to this file. It may import nothing but numpy and Python's own.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A line break and a BOS are spelt as bytes that UTF-8 never has. Zero pads the spellings, so it is replaced too.
LINE_BREAK = 0xFE
DOCUMENT_BREAK = 0xFF
REPLACEMENTS = bytes.maketrans(b"\n\x00\xfe\xff", bytes([LINE_BREAK, 0xFB, 0xFC, 0xFD]))
SPACES = b" \t\r\f\v"
PUNCTUATION = b".,;:!?'\"-()[]_`#>|"  # cleaning takes these out of a copy, and quoting or markup puts them in
WIDE_SIGNS = "‘’“”–—…、。「」『』《》，．：；！？（）"  # their typographic, Chinese and Japanese forms
WIDE_PUNCTUATION = [int.from_bytes(sign.encode(), "big") for sign in WIDE_SIGNS]
# Ranges of UTF-8 that join the sign before them: accents, Korean vowels and finals, and the voicing of kana.
COMBINING_MARKS = ((0xCC8000, 0xCDB000), (0xE185A1, 0xE18783), (0xE38299, 0xE3829B))
FEWEST_SIGNS = 9  # different letters; a text with fewer, such as a maze, may be drawn with its spaces
MOST_DIGITS = 0.1  # of the letters of prose; in arithmetic, a minus or a point makes another problem
LONGEST_TOKEN = 16  # letters; the rest of a longer one, such as a rule of dashes, is not compared

WORD = 8  # letters, which are read as one 64-bit number
FIRST_LETTERS = np.array([256**count - 1 for count in range(WORD + 1)], np.uint64)  # masks of a word
MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"letters").digest(8 * 32), "<u8") | np.uint64(1)
HASHED_AT_ONCE = 2**12  # spans, so that their copies stay in the CPU's cache

SEED = 2 * WORD  # letters that must be equal before two stretches are compared
SHORTEST_ROW = SEED + WORD  # about five words. A shorter row stands in other text by chance
LONGEST_ROW = 1024  # a longer one has enough passages to be found by those
SHORTEST_LINE = 16
LONGEST_LABEL = 32  # letters of an id or a time before a record
SHORTEST_RECORD = 32  # letters after that
STOCK_COUNT = 4  # a text that occurs so often is a label or a stock phrase, which may well recur in training
LONGEST_PHRASE = 128
MOST_PER_KEY = 4  # matches, which bounds the work on a template

MOST_SHARED = 0.05  # of a held-out text may be in training, as a real corpus's stray repeats are
MOST_IN_LINES = 1 / 3  # may be there as single lines, many of which recur in any source code


# From tokens to letters


def wide_signs(spelt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where signs from U+0300 on begin, and the three bytes there as a number. These may lie in different tokens."""
    starts = np.flatnonzero(spelt >= 0xCC)
    three = spelt.take(starts[:, None] + np.arange(3), mode="clip")
    return starts, three.astype(np.int64) @ np.array([2**16, 2**8, 1])


def composed(spelt: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """With the documents that hold these places in Unicode's form NFC."""
    separator = bytes([DOCUMENT_BREAK])
    documents = spelt.tobytes().split(separator)
    breaks = np.flatnonzero(spelt == DOCUMENT_BREAK)
    for index in np.unique(np.searchsorted(breaks, marks)):
        text = unicodedata.normalize("NFC", documents[index].decode(errors="surrogateescape"))
        documents[index] = text.encode(errors="surrogateescape")
    return np.frombuffer(separator.join(documents), np.uint8)


def in_one_form(spelt: np.ndarray, ignores_punctuation: bool) -> np.ndarray:
    """With its accents composed, and perhaps without wide punctuation."""
    starts, signs = wide_signs(spelt)
    is_mark = np.any([(first <= signs) & (signs < beyond) for first, beyond in COMBINING_MARKS], axis=0)
    if is_mark.any():
        spelt = composed(spelt, starts[is_mark])
        starts, signs = wide_signs(spelt)
    starts = starts[np.isin(signs, WIDE_PUNCTUATION if ignores_punctuation else [])]
    return np.delete(spelt, starts[:, None] + np.arange(3)) if len(starts) else spelt


class Spelling:
    """The letters of each token."""

    def __init__(self, pieces: list[bytes], bos: int, ignored: bytes = SPACES + PUNCTUATION) -> None:
        """`pieces` are the tokens' bytes, by id. An id beyond them, such as an appended chat token, has no letters."""
        letters = [piece.lower().translate(REPLACEMENTS, ignored)[:LONGEST_TOKEN] for piece in pieces]
        letters += [b""] * (max(len(letters), bos + 1) + 1 - len(letters))
        letters[bos] = bytes([DOCUMENT_BREAK])
        self.pieces = pieces
        self.bos = bos
        self.ignored = ignored
        self.table = np.array(letters, np.bytes_)  # (ids + 1,) padded with zeros to one width

    @classmethod
    def of_bytes(cls, bos: int) -> Spelling:
        return cls([bytes([value]) for value in range(256)], bos)

    @classmethod
    def of_ids(cls, vocab_size: int, bos: int) -> Spelling:
        """For an unknown tokenizer. An id gets about as many letters as a token of such a vocabulary has."""
        base = 120  # the bytes from 128 on, which are neither whitespace nor capitals
        width = 4
        if vocab_size <= base:
            width = 1
        elif vocab_size <= 4096:
            width = 2
        digits = np.arange(vocab_size)[:, None] // base ** np.arange(width) % base  # (vocab_size, width)
        return cls([row.tobytes() for row in (128 + digits).astype(np.uint8)], bos, ignored=b"")

    @classmethod
    def of_gpt2(cls, vocab_json: bytes, bos: int) -> Spelling:
        names = {number: name for name, number in json.loads(vocab_json).items()}
        return cls([byte_level_piece(names[number]) for number in range(len(names))], bos)

    @classmethod
    def of_tokenizer(cls, tokenizer_json: bytes, bos: int) -> Spelling:
        described = json.loads(tokenizer_json)
        vocabulary = described["model"]["vocab"]
        if isinstance(vocabulary, list):  # a unigram model has pairs of a name and a score
            vocabulary = {name: number for number, (name, _) in enumerate(vocabulary)}
        is_byte_level = "ByteLevel" in json.dumps([described.get("pre_tokenizer"), described.get("decoder")])
        pieces = {}
        for name, number in vocabulary.items():
            pieces[number] = byte_level_piece(name) if is_byte_level else plain_piece(name, described["model"])
        for added in described.get("added_tokens") or []:
            pieces[added["id"]] = b"" if added["special"] else added["content"].encode()
        return cls([pieces.get(number, b"") for number in range(max(pieces) + 1)], bos)

    def suited_to(self, tokens: np.ndarray) -> Spelling:
        """This spelling, or one that ignores less, if a sample of the tokens is no prose."""
        letters = self.text(tokens[: 2**16]).letters
        if np.count_nonzero(np.unique(letters)) < FEWEST_SIGNS:
            return Spelling(self.pieces, self.bos, ignored=b"\r")
        if np.isin(letters, list(b"0123456789")).mean() > MOST_DIGITS:
            return Spelling(self.pieces, self.bos, ignored=SPACES)
        return self

    def padded(self, tokens: np.ndarray) -> np.ndarray:
        """(tokens, width) bytes."""
        spellings = self.table.take(tokens.astype(np.intp), mode="clip")
        return spellings.view(np.uint8).reshape(len(tokens), self.table.itemsize)

    def text(self, tokens: np.ndarray) -> Text:
        pieces = [self.padded(tokens[at : at + 2**15]).ravel() for at in range(0, len(tokens), 2**15)]
        spelt = np.concatenate([np.zeros(0, np.uint8), *(piece.compress(piece != 0) for piece in pieces)])
        is_writing = SPACES in self.ignored  # and neither a drawing nor bare ids
        return Text(in_one_form(spelt, PUNCTUATION in self.ignored) if is_writing else spelt)

    def token_at(self, tokens: np.ndarray, place: int) -> int:
        """The index of the token that holds a letter of their text, or of one a little before it."""
        letters = self.padded(tokens)
        counts = np.count_nonzero((letters != 0) & (letters < LINE_BREAK), axis=1)
        return int(np.searchsorted(np.cumsum(counts), place, side="right"))


@functools.cache
def stand_ins() -> dict[int, int]:
    """A byte-level vocabulary writes each unprintable byte as a character from 256 on. This gives the bytes back."""
    unprintable = [*range(33), *range(127, 161), 173]
    return {256 + index: value for index, value in enumerate(unprintable)}


def byte_level_piece(name: str) -> bytes:
    return name.translate(stand_ins()).encode("latin-1", "ignore")


def plain_piece(name: str, model: dict[str, Any]) -> bytes:
    """Without the marks by which SentencePiece and WordPiece tell where a word begins."""
    fallback = re.fullmatch("<0x([0-9A-F]{2})>", name)
    if fallback:
        return bytes.fromhex(fallback[1])
    name = name.removeprefix(model.get("continuing_subword_prefix") or "")
    name = name.removesuffix(model.get("end_of_word_suffix") or "")
    return name.replace("▁", " ").encode(errors="ignore")


# Texts and their hashes


class Spans(NamedTuple):
    """Stretches of a text. Both arrays have one entry for each."""

    starts: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def none() -> Spans:
        return Spans(np.zeros(0, np.int64), np.zeros(0, np.int64))

    @staticmethod
    def joined(parts: list[Spans]) -> Spans:
        starts = np.concatenate([part.starts for part in parts])
        return Spans(starts, np.concatenate([part.lengths for part in parts]))

    @property
    def stops(self) -> np.ndarray:
        return self.starts + self.lengths

    def where(self, chosen: np.ndarray) -> Spans:
        return Spans(self.starts[chosen], self.lengths[chosen])

    def within(self, shortest: int, longest: int) -> Spans:
        return self.where((shortest <= self.lengths) & (self.lengths <= longest))

    def union(self, other: Spans) -> Spans:
        """Spans that cover the letters of both, each letter once."""
        both = Spans.joined([self, other])
        both = both.where(np.argsort(both.starts, kind="stable"))
        covered_until = np.maximum.accumulate(np.append(0, both.stops))[:-1]  # by the spans before each
        starts = np.maximum(both.starts, covered_until)
        new = Spans(starts, both.stops - starts)
        return new.where(new.lengths > 0)


def mixed(words: np.ndarray) -> np.ndarray:
    """A product carries bits only upwards. After this, the low ones depend on every letter too."""
    product = words * MULTIPLIERS[0]
    return product ^ (product >> np.uint64(32))


def count_up(counts: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Text:
    """Letters, and where their documents and lines begin."""

    def __init__(self, spelt: np.ndarray) -> None:
        """`spelt` still has its breaks. Letters before the first BOS are a document too."""
        is_break = spelt >= LINE_BREAK
        breaks = np.flatnonzero(is_break)
        self.length = len(spelt) - len(breaks)
        self.letters = np.append(spelt[~is_break], np.zeros(WORD, np.uint8))  # so that a word fits at every place
        self.words = np.ndarray((self.length + 1,), "<u8", self.letters, strides=(1,))  # the word at each place

        line_starts = breaks - np.arange(len(breaks))
        document_starts = line_starts[spelt[breaks] == DOCUMENT_BREAK]
        if len(spelt) and spelt[0] != DOCUMENT_BREAK:
            line_starts = np.append(0, line_starts)
            document_starts = np.append(0, document_starts)
        self.lines = Spans(line_starts, np.diff(line_starts, append=self.length))
        self.documents = Spans(document_starts, np.diff(document_starts, append=self.length))

    def owners(self, places: np.ndarray) -> np.ndarray:
        """The document in which each place lies."""
        return np.searchsorted(self.documents.starts, places, side="right") - 1

    def is_in_one_document(self, spans: Spans) -> np.ndarray:
        return (spans.starts >= 0) & (spans.stops <= self.documents.stops[self.owners(spans.starts)])

    def picked_places(self, one_in: int, length: int) -> np.ndarray:
        """Some of the places where `length` letters fit. The word there decides, so a copy has the same ones."""
        words = self.words[: max(0, self.length - length + 1)]
        highest = np.uint64(2**64 // one_in)
        places = [np.zeros(0, np.int64)]
        for at in range(0, len(words), 2**16):
            places.append(at + np.flatnonzero(words[at : at + 2**16] * MULTIPLIERS[1] < highest))
        return np.concatenate(places)

    def picked_in_documents(self, one_in: int, length: int) -> np.ndarray:
        """Those picked places whose `length` letters lie within one document."""
        places = self.picked_places(one_in, length)
        return places[self.is_in_one_document(Spans(places, np.full(len(places), length)))]

    def passage_hashes(self, places: np.ndarray, length: int) -> np.ndarray:
        """A hash of the `length` letters at each place, which are whole words."""
        hashes = np.empty(len(places), np.uint64)
        for at in range(0, len(places), HASHED_AT_ONCE):
            batch = slice(at, at + HASHED_AT_ONCE)
            words = sliding_window_view(self.letters, length)[places[batch]].view("<u8")  # (places, length / WORD)
            hashes[batch] = mixed(words) @ MULTIPLIERS[: words.shape[1]]
        return hashes

    def digests(self, spans: Spans) -> np.ndarray:
        """A hash of each span, whatever its length."""
        digests = np.empty(len(spans.starts), np.uint64)
        for at in range(0, len(digests), HASHED_AT_ONCE):
            batch = slice(at, at + HASHED_AT_ONCE)
            lengths = spans.lengths[batch]
            counts = np.maximum(1, -(-lengths // WORD))  # of words
            offsets = WORD * count_up(counts)
            words = self.words[np.repeat(spans.starts[batch], counts) + offsets]
            ends = np.cumsum(counts)
            words[ends - 1] &= FIRST_LETTERS[lengths - WORD * (counts - 1)]
            terms = mixed(mixed(words) + offsets.astype(np.uint64))
            digests[batch] = np.add.reduceat(terms, ends - counts)
        return digests

    def own_lengths(self, spans: Spans) -> np.ndarray:
        """Each span's length without an opening and an ending that several different ones have, as a fixed phrase."""
        _, first, index = np.unique(self.digests(spans), return_index=True, return_inverse=True)
        distinct = spans.where(first)
        own = distinct.lengths.copy()
        for from_the_end in (False, True):
            sharing = np.arange(len(own))  # the spans that are still like others
            for length in range(WORD, LONGEST_PHRASE + 1, WORD):
                sharing = sharing[distinct.lengths[sharing] >= length]
                starts = distinct.stops[sharing] - length if from_the_end else distinct.starts[sharing]
                _, group, counts = np.unique(
                    self.passage_hashes(starts, length), return_inverse=True, return_counts=True
                )
                sharing = sharing[counts[group] >= STOCK_COUNT]
                own[sharing] -= WORD
        return own[index]

    @functools.cached_property
    def document_digests(self) -> np.ndarray:
        return self.digests(self.documents)

    @functools.cached_property
    def rows(self) -> Spans:
        """The documents and the lines that are short enough to be compared whole."""
        return Spans.joined([self.documents, self.lines]).within(1, LONGEST_ROW)

    @functools.cached_property
    def records(self) -> Spans:
        """The short documents that open with a number, such as an id or a time, each without that."""
        rows = self.documents.within(SHORTEST_RECORD + 1, LONGEST_ROW)
        first = self.letters[rows.starts]
        rows = rows.where((ord("0") <= first) & (first <= ord("9")))
        openings = self.letters[rows.starts[:, None] + np.arange(LONGEST_LABEL)]  # (rows, LONGEST_LABEL)
        is_in_label = openings < ord("A")  # digits and signs
        is_in_label[:, :-1] |= (openings[:, :-1] == ord("t")) & is_in_label[:, 1:]  # as in 2024-05-01T12:00
        label_lengths = is_in_label.argmin(1)
        return Spans(rows.starts + label_lengths, rows.lengths - label_lengths).within(SHORTEST_RECORD, LONGEST_ROW)

    @functools.cached_property
    def row_digests(self) -> np.ndarray:
        return self.digests(self.rows)

    @functools.cached_property
    def spaced_seeds(self) -> np.ndarray:
        """The hash of the seed at every eighth place."""
        words = mixed(self.letters[: self.length - self.length % WORD].view("<u8"))
        return words[:-1] * MULTIPLIERS[0] + words[1:] * MULTIPLIERS[1]

    def seeds_of(self, rows: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The hashes of eight neighbouring seeds at the start, the middle and the end of each row, and their offsets.

        Wherever the row recurs, one of each eight is among that text's spaced seeds. Both arrays are (rows, 24).
        """
        last = rows.lengths - SHORTEST_ROW + 1
        firsts = np.stack([np.zeros_like(last), last // 2, last], axis=1)  # (rows, 3)
        offsets = (firsts[:, :, None] + np.arange(WORD)).reshape(len(last), 3 * WORD)
        places = rows.starts[:, None] + offsets
        return self.passage_hashes(places.ravel(), SEED).reshape(offsets.shape), offsets


class Table:
    """Hashes to look keys up in."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = hashes
        # An entry is a hash with its index in the low bits. Sorting those is far quicker than a stable argsort.
        self.index_mask = np.uint64(2 ** len(hashes).bit_length() - 1)
        self.entries = np.sort(hashes & ~self.index_mask | np.arange(len(hashes), dtype=np.uint64))
        # A filter on a hash's top bits spares most keys the search.
        bits = min(27, len(hashes).bit_length() + 4)
        self.shift = np.uint64(64 - bits)
        self.may_have = np.zeros(2**bits, bool)
        self.may_have[(hashes >> self.shift).view(np.int64)] = True

    def matches(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair that is equal: the index of the key, and that of the hash."""
        likely = np.flatnonzero(self.may_have[(keys >> self.shift).view(np.int64)])
        likely = likely[np.argsort(keys[likely])]  # a search for sorted keys stays in the cache
        first = np.searchsorted(self.entries, keys[likely] & ~self.index_mask, side="left")
        beyond = np.searchsorted(self.entries, keys[likely] | self.index_mask, side="right")
        counts = np.minimum(beyond - first, MOST_PER_KEY)
        theirs = np.repeat(likely, counts)
        ours = (self.entries[np.repeat(first, counts) + count_up(counts)] & self.index_mask).view(np.int64)
        is_equal = self.hashes[ours] == keys[theirs]
        return theirs[is_equal], ours[is_equal]


# Copies that are too short to have a passage


class Copies(NamedTuple):
    """Held-out text that was found in another text. There is one entry for each find."""

    places: np.ndarray  # in the other text
    held: Spans

    def where(self, chosen: np.ndarray) -> Copies:
        return Copies(self.places[chosen], self.held.where(chosen))


class HeldRows:
    """A held-out text, ready to be compared with others row by row. A document that it repeats counts once."""

    def __init__(self, text: Text) -> None:
        self.text = text
        digests, first = np.unique(text.document_digests, return_index=True)
        self.is_first = np.zeros(len(text.documents.starts), bool)
        self.is_first[first] = True
        self.documents = text.documents.where(first)
        self.by_digest = Table(digests)
        self.size = int(self.documents.lengths.sum())

        # Where a row may lie, seen from one of its seeds. Rows of one template share many of these guesses.
        rows = self.documents.within(SHORTEST_ROW, LONGEST_ROW)
        seeds, offsets = text.seeds_of(rows)
        lengths = np.broadcast_to(rows.lengths[:, None], seeds.shape)
        guesses = seeds + mixed((offsets * 2 * LONGEST_ROW + lengths).astype(np.uint64))
        _, distinct = np.unique(guesses, return_index=True)
        self.by_seed = Table(seeds.ravel()[distinct])
        self.around_seed = Spans(-offsets.ravel()[distinct], lengths.ravel()[distinct])

        seed_places = WORD * np.arange(len(text.spaced_seeds))
        is_wanted = self.is_first[text.owners(seed_places)]
        self.seed_places = seed_places[is_wanted]
        self.by_spaced_seed = Table(text.spaced_seeds[is_wanted])

        # What follows many different numbers is a template, and the number is then the content.
        records = text.records.where(self.is_first[text.owners(text.records.starts)])
        record_digests, first, counts = np.unique(text.digests(records), return_index=True, return_counts=True)
        self.records = records.where(first[counts < STOCK_COUNT])
        self.by_record = Table(record_digests[counts < STOCK_COUNT])

        # A line that recurs within the held-out text is a stock line, such as an import.
        lines = text.lines.within(SHORTEST_LINE, LONGEST_ROW)
        lines = lines.where(self.is_first[text.owners(lines.starts)])
        line_digests, first, counts = np.unique(text.digests(lines), return_index=True, return_counts=True)
        self.lines = lines.where(first[counts == 1])
        self.by_line = Table(line_digests[counts == 1])

    def equal_rows(self, other: Text) -> Copies:
        """Our documents that are a document or a line of the other text, however short."""
        theirs, ours = self.by_digest.matches(other.row_digests)
        return Copies(other.rows.starts[theirs], self.documents.where(ours))

    def rows_inside(self, other: Text) -> Copies:
        """Our short documents that stand anywhere in one of the other text's."""
        seeds, guesses = self.by_seed.matches(other.spaced_seeds)
        around = self.around_seed.where(guesses)
        spans = Spans(WORD * seeds + around.starts, around.lengths)
        spans = spans.where(other.is_in_one_document(spans))
        theirs, ours = self.by_digest.matches(other.digests(spans))
        return Copies(spans.starts[theirs], self.documents.where(ours))

    def pieces_of_ours(self, other: Text) -> Copies:
        """The other text's short documents that stand anywhere in one of ours."""
        rows = other.documents.within(SHORTEST_ROW, LONGEST_ROW)
        seeds, offsets = other.seeds_of(rows)
        theirs, ours = self.by_spaced_seed.matches(seeds.ravel())
        row_numbers = theirs // seeds.shape[1]
        spans = Spans(self.seed_places[ours] - offsets.ravel()[theirs], rows.lengths[row_numbers])
        fits = self.text.is_in_one_document(spans)
        spans = spans.where(fits)
        row_numbers = row_numbers[fits]
        is_equal = self.text.digests(spans) == other.digests(rows)[row_numbers]
        return Copies(rows.starts[row_numbers], spans).where(is_equal)

    def equal_records(self, other: Text) -> Copies:
        """Our short documents that the other text has under another id or time."""
        theirs, ours = self.by_record.matches(other.digests(other.records))
        return Copies(other.records.starts[theirs], self.records.where(ours))

    def copied_rows(self, other: Text) -> Copies:
        """The documents of either text that stand whole in the other."""
        found = [self.equal_rows(other), self.rows_inside(other), self.pieces_of_ours(other), self.equal_records(other)]
        return Copies(np.concatenate([each.places for each in found]), Spans.joined([each.held for each in found]))

    def copied_lines(self, other: Text) -> Copies:
        """As when files of one row a line were each read as a document."""
        theirs, ours = self.by_line.matches(other.row_digests)
        return Copies(other.rows.starts[theirs], self.lines.where(ours))

    def share(self, covered: Spans) -> float:
        """`covered` is a union, so no letter counts twice."""
        return int(covered.lengths.sum()) / max(1, self.size)
