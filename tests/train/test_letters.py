"""Texts are compared by their letters, and every short row is found that a plain search finds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, needs_package
from support.preparing import prose

from data_prep.tokenizers import builtin
from harness.letters import HeldRows, Spans, Spelling

BYTES = Spelling.of_bytes(256)
SAMPLE = "The Quick brown fox,\r\n  jumps über 12345 lazy 犬たち.\n"


def text_of(*documents):
    return BYTES.text(builtin.encode_bytes(list(documents)))


def spelt(text, spans):
    return [text.letters[start:stop].tobytes() for start, stop in zip(spans.starts, spans.stops, strict=True)]


def letters_in(string):
    return b"".join(string.encode().lower().split()).translate(None, b",.?")


def test_prepare_data_has_the_same_file():
    assert (ROOT / "data_prep/letters.py").samefile(ROOT / "train/harness/letters.py")


def test_a_text_knows_its_documents_and_lines():
    text = text_of("A b\nc", "", "d")
    assert spelt(text, text.documents) == [b"abc", b"", b"d"]
    assert spelt(text, text.lines) == [b"ab", b"c", b"", b"d"]


def test_gpt2s_tokens_have_the_letters_of_their_text():
    gpt2 = builtin.load("gpt2")
    text = gpt2.spelling().text(gpt2.encode([SAMPLE]))
    assert spelt(text, text.documents) == [letters_in(SAMPLE)]


@pytest.mark.parametrize(
    "kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer", "SentencePieceUnigramTokenizer", "CharBPETokenizer"]
)
def test_so_have_those_of_other_tokenizers(kind):
    needs_package("tokenizers")
    import tokenizers

    tokenizer = getattr(tokenizers, kind)()
    tokenizer.train_from_iterator([SAMPLE] * 9, vocab_size=300, show_progress=False)
    bos = tokenizer.get_vocab_size()
    text = Spelling.of_tokenizer(tokenizer.to_str().encode(), bos).text(np.array([bos, *tokenizer.encode(SAMPLE).ids]))
    assert spelt(text, text.documents) == [letters_in(SAMPLE)]


@pytest.mark.parametrize("vocab_size", [2, 120, 121, 4096, 70_000])
def test_ids_of_an_unknown_tokenizer_are_all_spelt_differently(vocab_size):
    assert len(set(Spelling.of_ids(vocab_size, vocab_size).table[:vocab_size])) == vocab_size


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=12))
def test_a_union_counts_each_letter_once(pairs):
    starts, lengths = np.array(pairs, np.int64).reshape(-1, 2).T
    union = Spans.none().union(Spans(starts, lengths))
    covered = [place for start, stop in zip(union.starts, union.stops, strict=True) for place in range(start, stop)]
    assert covered == sorted({start + step for start, length in pairs for step in range(length)})


@given(seed=st.integers(0, 2**16), words=st.integers(8, 100), before=st.text("xyz ", max_size=9))
def test_a_row_is_found_in_either_direction_and_at_any_offset(seed, words, before):
    row, other, filler = prose(3, seed, words)
    around = f"{before}{row.upper()} {filler}"

    def found(held, training):
        text = text_of(*held)
        return set(spelt(text, HeldRows(text).copied_rows(text_of(*training)).held))

    assert found([other, row], [around]) == {letters_in(row)}
    assert found([around], [other, row]) == {letters_in(row)}
    assert not found([row + "9"], [around])
    assert not found([row], [row[:9], row[9:-1] + "9"])


def test_rows_of_one_template_are_all_found_and_only_those():
    rows = [f"What is the sum of {a} and {b}? It is {a + b}, I think." for a in range(60) for b in range(60)]
    held = HeldRows(text_of(*rows[::2]))
    found = held.copied_rows(text_of(" ".join(rows[:1800])))
    assert set(spelt(held.text, found.held)) == set(map(letters_in, rows[:1800:2]))
