"""Best-fit packing of documents and of conversations, against plain implementations of nanochat's rules."""

import itertools
import json

import numpy as np
import pytest
import torch
from support.token_sets import (
    ASSISTANT,
    ASSISTANT_END,
    BOS,
    CHAT_TOKENS,
    USER,
    USER_END,
    open_set,
    random_documents,
    write_conversations,
    write_set,
)

from harness import documents, packing
from harness.batches import Loader, ValidationRows, count_rows
from harness.conversations import trained_targets
from harness.errors import UserError
from launch.analysis.configs import data_of

WIDTH = 33
BEST_FIT = ["--packing=best_fit", "--no-doc-shuffle"]


def literal_rows(stream):
    """The rules word for word. With a stream that ends, the last row is dropped if it is not full."""
    buffer = []
    while True:
        row = []
        while len(row) < WIDTH:
            while len(buffer) < 1000 and (arrivals := list(itertools.islice(stream, 128))):
                buffer += arrivals
            if not buffer:
                return
            room = WIDTH - len(row)
            lengths = [len(document) for document in buffer]
            fitting = [length for length in lengths if length <= room]
            row += buffer.pop(lengths.index(max(fitting) if fitting else min(lengths)))[:room]
        yield row


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    training, validation = random_documents(1500, 0), random_documents(1200, 1)
    return write_set(tmp_path_factory.mktemp("packing") / "web", training, validation), training, validation


def test_rows_follow_the_rules_through_several_epochs(web, monkeypatch):
    folder, training, validation = web
    monkeypatch.setattr(documents, "SCAN_BLOCK", 500)  # documents then cross blocks, and outlast them
    cfg, data = open_set(folder, *BEST_FIT)
    loader = Loader(cfg, data)
    expected = list(itertools.islice(literal_rows(itertools.cycle(training)), 1800))
    assert len(expected) > 2 * loader.per_epoch
    assert loader.rows(range(len(expected))).tolist() == expected
    assert loader.rows([700, 3]).tolist() == [expected[700], expected[3]]

    rows = ValidationRows(cfg, data)
    assert rows.take(range(len(rows))).tolist() == list(literal_rows(iter(validation)))


@pytest.mark.parametrize("shuffle", ["--doc-shuffle", "--no-doc-shuffle"])
def test_neither_ranks_nor_a_resume_change_a_row(web, monkeypatch, shuffle):
    monkeypatch.setattr(packing, "ROWS_BETWEEN_BOOKMARKS", 64)
    cfg, data = open_set(web[0], "--packing=best_fit", shuffle)
    whole = Loader(cfg, data)
    expected = whole.rows(range(2400))
    assert torch.equal(Loader(cfg, data).rows(range(2, 2400, 3)), expected[2::3])
    for position in (10, 640, 1999):  # the loader has run ahead of each, as it does in training
        state = json.loads(json.dumps(whole.state(position)))
        resumed = Loader(cfg, data)
        resumed.restore(state, position)
        assert resumed.sets[0].source.packer.row == position // 64 * 64
        assert torch.equal(resumed.rows(range(position, 2400)), expected[position:])


def test_the_estimate_of_an_epoch_is_near_the_truth(tmp_path):
    cfg, data = open_set(write_set(tmp_path / "web", random_documents(40_000, 2), random_documents(9, 3)), *BEST_FIT)
    loader = Loader(cfg, data)
    loader.rows([loader.per_epoch])
    assert loader.sets[0].source.packer.tokens_read == pytest.approx(data.train.length, rel=0.05)
    assert count_rows(cfg, data, 0, 0).notes[0].startswith("best-fit packing discards about")


def test_a_corpus_smaller_than_the_buffer_is_not_packed_into_copies_of_one_row(tmp_path):
    loader = Loader(*open_set(write_set(tmp_path / "few", random_documents(100, 2), random_documents(9, 3)), *BEST_FIT))
    count = loader.per_epoch * 3 // 4
    assert len(loader.rows(range(count)).unique(dim=0)) == count > 20


def test_one_long_text_is_refused(tmp_path):
    book = [[BOS, *range(250)] + list(range(250)) * 40]
    with pytest.raises(UserError, match="give --packing contiguous"):
        Loader(*open_set(write_set(tmp_path / "book", book, book), *BEST_FIT))


def test_packed_and_contiguous_losses_are_not_comparable(web):
    _, data = open_set(web[0])
    configs = [{}, {"packing": "contiguous"}, *({"packing": "best_fit", "seq_len": length} for length in (32, 64))]
    older, contiguous, short, long = (data_of({"data": data.facts, "config": its})["validation"] for its in configs)
    assert older == contiguous and len({contiguous, short, long}) == 3


def test_a_fine_tunings_seed_picks_the_first_document_where_none_are_shuffled(web):
    """Its weights are given, so otherwise all seeds would be one run, and `compare` would see no spread."""
    cfg, data = open_set(web[0], *BEST_FIT)
    one, other, resumed = (Loader(cfg, data, first_shuffle=1, seed=seed) for seed in (1, 2, 1))
    rows = one.rows(range(64))
    assert (rows[:, 0] == BOS).all()
    assert not torch.equal(rows, other.rows(range(64)))
    resumed.restore(one.state(32), 32)
    assert torch.equal(resumed.rows(range(32, 64)), rows[32:])


# Conversations


def conversation(prompt, reply, mark=0):
    return [BOS, USER, *[mark] * prompt, USER_END, ASSISTANT, *[mark] * reply, ASSISTANT_END]


def literal_conversation_rows(conversations):
    waiting = [each[:WIDTH] for each in conversations if ASSISTANT in each[: WIDTH - 1]]
    buffer = []
    while waiting or buffer:
        row = []
        while True:
            while waiting and len(buffer) < 100:
                buffer.append(waiting.pop(0))
            fitting = [each for each in buffer if len(row) + len(each) <= WIDTH]
            if not fitting:
                break
            longest = max(fitting, key=len)
            buffer.remove(longest)
            row += longest
        yield row + [BOS] * (WIDTH - len(row))


def test_an_epoch_has_each_conversation_once_and_long_ones_are_cut(tmp_path):
    rng = np.random.default_rng(0)
    chats = [conversation(*rng.integers(1, 9, 2), mark=index % 256) for index in range(400)]
    chats[50:50] = [conversation(3, 90)] * 150 + [conversation(29, 5)] * 7  # more than would fill the buffer
    cfg, data = open_set(write_conversations(tmp_path / "chats", chats, chats[:40]))
    assert (data.vocab, data.content, data.special_tokens) == (265, "conversations", CHAT_TOKENS)

    loader = Loader(cfg, data)
    expected = sorted(literal_conversation_rows(chats))
    count = loader.per_epoch
    first, second = (loader.rows(range(start, start + count)).tolist() for start in (0, count))
    assert sorted(first) == sorted(second) == expected and first != second
    assert count_rows(cfg, data, 0, 0).per_epoch == [len(expected)]
    assert loader.notes == [
        "150 of the 557 training conversations are longer than a row, and are cut to 33 tokens",
        "7 of the 557 training conversations are left out, as they have no reply within 33 tokens",
    ]
    rows = ValidationRows(cfg, data)
    assert sorted(rows.take(range(len(rows))).tolist()) == sorted(literal_conversation_rows(chats[:40]))


def test_only_the_assistants_own_tokens_are_targets():
    ids = (
        "256 257 83 10 10 50 43 51 63 258 259 61 261 50 43 51 262 263 53 264 53 46 260 257 195 169 258 259 111 107 260"
    )
    whole = list(map(int, ids.split()))
    mask = [digit == "1" for digit in "0000000000011111100011100000111"]
    for cut in range(1, len(whole) + 1):  # a conversation that is cut anywhere leaves the next one alone
        row = torch.tensor([whole[:cut] + whole + [BOS] * 3])
        assert trained_targets(row, BOS, CHAT_TOKENS)[0].tolist() == (mask[:cut] + mask + [False] * 3)[1:]
    assert not trained_targets(torch.zeros(2, 9, dtype=torch.int64), BOS, CHAT_TOKENS).any()


def test_conversations_and_text_are_not_taken_together(web, tmp_path):
    chats = write_conversations(tmp_path / "chats", [conversation(2, 2)] * 99, [conversation(3, 3)])
    with pytest.raises(UserError, match="holds text: give data of one kind"):
        open_set(chats, f"--input-val-bin={web[0]}")


@pytest.mark.parametrize("part", ["training", "validation"])
def test_conversations_whose_replies_all_lie_beyond_the_context_are_refused(tmp_path, part):
    parts = {"training": [conversation(2, 2)] * 99, "validation": [conversation(3, 3)]}
    parts[part] = [conversation(40, 2)] * 20
    cfg, data = open_set(write_conversations(tmp_path / "chats", *parts.values()))
    with pytest.raises(UserError, match=f"none of the 20 {part} conversations .* has a reply within a row of 33"):
        count_rows(cfg, data, 0, 0)


def test_losses_on_conversations_are_comparable_only_if_their_rows_are_the_same(tmp_path):
    """Each fills just over half a row, so the rows have nearly twice as many positions as there are tokens."""
    chats = [conversation(6, 6, mark) for mark in range(40)]
    folder = write_conversations(tmp_path / "chats", chats, chats)
    variants = [[], ["--packing=best_fit"], ["--eval-tokens=9000"], ["--seq-len=64"], ["--eval-tokens=700"]]
    labels = []
    rows = []
    for flags in variants:
        cfg, data = open_set(folder, "--eval-tokens=5000", *flags)
        labels.append(data_of({"data": data.facts, "config": vars(cfg)})["validation"])
        rows.append(ValidationRows(cfg, data).spans)
    assert list(map(labels.index, labels)) == list(map(rows.index, rows)) == [0, 0, 0, 3, 4]
