"""A reply that can be copied from its own conversation gives no verified loss. Tasks that rightly copy still run."""

import json

import pytest
from support.preparing import EVERYTHING, made, prose, put
from support.token_sets import opened
from support.trained import train_here

from harness.filler import filler_fault

TRIPLES = list(zip(*(prose(300, seed=seed, words=8) for seed in (1, 2, 3)), strict=True))


def label(text):
    return "negative" if len(text) % 20 else "positive"


def row(prompt, reply):
    return {"prompt": prompt, "completion": reply}


def decoded_with_its_template(system, prompt, reply):
    texts = {"system": system, "user": prompt}
    texts["assistant"] = f"system\n{system}\nuser\n{prompt}\nassistant\n{reply}"
    return {"messages": [{"role": role, "content": text} for role, text in texts.items()]}


ECHO = "repeats the whole prompt"
GIVEN_AWAY = "end with their replies"
SLIPS = {  # from three different sentences to a row, and the message
    "generate's output": (lambda a, b, c: row(a, f"{a} {b}"), ECHO),
    "in half of the rows": (lambda a, b, c: row(a, f"{a} {b}" if len(c) % 2 else b), ECHO),
    "decoded with its template": (decoded_with_its_template, ECHO),
    "a formatted example": (lambda a, b, c: row(f"Q: {a}\nA: {b}", b), GIVEN_AWAY),
    "with its label and end marker": (lambda a, b, c: row(f"{a}\nLabel: {label(b)}</s>", label(b)), GIVEN_AWAY),
    "its own history": (
        lambda a, b, c: {"instruction": a, "output": b, "history": [[c, c[::-1]], [a, b]]},
        "repeats the exchange just before it",
    ),
}
SOUND = {
    "questions": lambda a, b, c: row(a, b),
    "a few restated questions": lambda a, b, c: row(a, b if len(c) % 10 else f"{a} {b}"),
    "editing": lambda a, b, c: row(f"Add a sentence.\n\n{a}", f"{a} {b}"),
    "extraction": lambda a, b, c: row(f"{a} {b} {c}", [a, b, c][len(a) % 3]),
    "two choices": lambda a, b, c: row(f"{a}\n1. {b}\n2. {c}", [b, c][len(a) % 2]),
    "one label far the commoner": lambda a, b, c: row(f"{a}\nSay positive or negative", label(b)),
    "copying": lambda a, b, c: row(f"Repeat this: {a}", a),
}


def prepared(make_row, folder, *flags):
    lines = [json.dumps(make_row(*triple)) + "\n" for triple in TRIPLES]
    corpus = put(folder / "corpus", {"train.jsonl": "".join(lines[100:]), "val.jsonl": "".join(lines[:100])})
    return made(corpus, folder / "out", *EVERYTHING, *flags)


@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named(slip, tokenizer, tmp_path):
    make_row, message = SLIPS[slip]
    assert message in filler_fault(opened(prepared(make_row, tmp_path, f"--tokenizer={tokenizer}")), "val")


@pytest.mark.parametrize("task", SOUND)
def test_a_sound_task_has_no_fault(task, tmp_path):
    assert not filler_fault(opened(prepared(SOUND[task], tmp_path)), "val")


@pytest.mark.slow
def test_the_fine_tuning_is_refused_at_submission(box, data, tmp_path):
    train_here(
        data, box.runs / "base", "--max-train-steps=2", "--mg-every=0", "--seq-len=256", "--total-batch-size=1024"
    )
    echoes = prepared(SLIPS["generate's output"][0], tmp_path)
    assert ECHO in box.refuses("train", INIT_FROM="base", DATA_DIR=echoes)
