"""Long dialogues are often cut into overlapping windows of turns. No exchange of validation may stay in training."""

import json
import random

import pytest
from support.preparing import EVERYTHING, made, manifest_of, prose, put
from support.trained import train_here

SYSTEM = [{"role": "system", "content": "You are a patient tutor, who answers in a few words."}]
GREETING = ("Hi!", "Hello, how can I help you today?")
LENGTHS = {"short prompts": (2, 9), "short replies": (9, 2), "both short": (3, 3)}  # in words


def dialogues(count, turns, words=(2, 9), seed=0):
    """Each is a list of different exchanges."""
    prompts = prose(count * turns, seed=2 * seed, words=words[0])
    replies = prose(count * turns, seed=2 * seed + 1, words=words[1])
    exchanges = list(zip(prompts, replies, strict=True))
    return [exchanges[at : at + turns] for at in range(0, len(exchanges), turns)]


def windows_of(dialogue, size):
    return [dialogue[at : at + size] for at in range(len(dialogue) - size + 1)]


def corpus_of(folder, train, val, system=()):
    def row(exchanges):
        messages = list(system)
        for prompt, reply in exchanges:
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        return json.dumps({"messages": messages}) + "\n"

    return put(folder, {"train.jsonl": "".join(map(row, train)), "val.jsonl": "".join(map(row, val))})


def split_windows(words, size=2, turns=4):
    """Training and validation windows, and how many of the former have no exchange of the latter."""
    windows = [window for dialogue in dialogues(150, turns, words) for window in windows_of(dialogue, size)]
    random.Random(0).shuffle(windows)
    train, val = windows[40:], windows[:40]
    held = {exchange for window in val for exchange in window}
    return train, val, sum(held.isdisjoint(window) for window in train)


def trained_documents(folder):
    return manifest_of(folder)["splits"]["train"]["documents"]


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("size", "turns"), [(2, 4), (6, 12)])
def test_windows_with_a_held_out_exchange_are_left_out(size, turns, lengths, tmp_path):
    train, val, clean = split_windows(LENGTHS[lengths], size, turns)
    out = made(corpus_of(tmp_path / "corpus", train, val), tmp_path / "out", *EVERYTHING)
    assert trained_documents(out) == clean < len(train)


def test_also_where_only_one_of_the_two_follows_the_system_message(tmp_path):
    train, val, clean = split_windows(LENGTHS["short prompts"])
    out = made(corpus_of(tmp_path / "corpus", train, val, SYSTEM), tmp_path / "out", *EVERYTHING)
    assert trained_documents(out) == clean


@pytest.mark.parametrize("one_in", [1, 40])
def test_a_greeting_costs_no_training_text(one_in, tmp_path):
    everything = dialogues(400, turns=3)
    for dialogue in everything[::one_in]:
        dialogue.insert(0, GREETING)
    out = made(corpus_of(tmp_path / "corpus", everything[40:], everything[:40]), tmp_path / "out", *EVERYTHING)
    assert trained_documents(out) == 360


@pytest.mark.slow
def test_windows_that_were_kept_are_refused_at_training(box, data, tmp_path):
    """A tenth of the held-out exchanges is in training, each after another exchange than in validation."""
    val = dialogues(40, turns=2)
    train = dialogues(200, turns=2, seed=1)
    for ours, theirs in zip(val[:8], train, strict=False):
        theirs[0] = ours[1]
    settings = {"DATA_SOURCE": corpus_of(tmp_path / "corpus", train, val), "TOKENIZER": "bytes", "TRAIN_TOKENS": "all"}

    box("prepare_data", DATA_DIR=tmp_path / "clean", **settings)
    assert trained_documents(tmp_path / "clean") == 192
    box("prepare_data", "--", "--keep-repeats", DATA_DIR=tmp_path / "kept", **settings)
    train_here(
        data, box.runs / "base", "--max-train-steps=2", "--mg-every=0", "--seq-len=256", "--total-batch-size=1024"
    )
    assert "is also in the training tokens" in box.refuses("train", INIT_FROM="base", DATA_DIR=tmp_path / "kept")
    box("train", INIT_FROM="base", DATA_DIR=tmp_path / "clean", DRY_RUN=1)
