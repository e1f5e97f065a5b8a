"""What a conversation wraps around the user's text, such as a system message or a layout, hides no fault of it."""

import json
import random

import pytest
from support.preparing import EVERYTHING, made, prepared_texts, prose, put
from support.token_sets import opened
from support.trained import train_here

from harness.data_faults import leak_between
from harness.filler import filler_fault

NAMES = [text.replace(" ", "")[:9] for text in prose(240, seed=1, words=6)]
SUBJECTS = NAMES[:60]
ANSWERS = NAMES[60:120]
OTHERS = NAMES[120:180]
SYSTEM = "You are a helpful assistant."


def prepared_text(folder, rows, *flags):
    return prepared_texts(folder, rows, prose(5, seed=3, words=80), *flags)


def prepared_rows(folder, rows, layout, *flags):
    """The first half is for validation."""
    half = len(rows) // 2
    lines = [json.dumps(row) + "\n" for row in rows]
    mix = f'[[dataset]]\nsource = "rest.jsonl"\nlayout = "{layout}"\nvalidation = "first.jsonl"\n'
    files = {"rest.jsonl": "".join(lines[half:]), "first.jsonl": "".join(lines[:half]), "mix.toml": mix}
    return made(put(folder.with_suffix(".text"), files) / "mix.toml", folder, *EVERYTHING, *flags)


def facts(question, answers):
    return [f"Q: {question.format(name)} A: {answer}" for name, answer in zip(SUBJECTS, answers, strict=True)]


def exchanges(prompt):
    pairs = zip(SUBJECTS, ANSWERS, strict=True)
    return [{"system": SYSTEM, "prompt": prompt.format(name), "completion": answer} for name, answer in pairs]


@pytest.mark.parametrize("has_answers", [True, False])
@pytest.mark.parametrize("instruction", ["", " Answer briefly, and give nothing but the name of the town."])
@pytest.mark.parametrize("question", ["What is the capital of {}?", "{} has which town as its capital?"])
def test_a_system_message_or_an_instruction_hides_no_short_question(question, instruction, has_answers, tmp_path):
    text = prepared_text(tmp_path / "text", facts(question, ANSWERS if has_answers else OTHERS))
    chats = prepared_rows(tmp_path / "chats", exchanges(question + instruction), "completion")
    assert ("100% of the validation text" in leak_between(opened(chats), opened(text))) == has_answers


@pytest.mark.parametrize("instruction", ["", " Answer yes or no."])
def test_other_problems_of_one_template_are_no_leak(instruction, tmp_path):
    pairs = random.Random(0).sample([(a, b) for a in range(100, 200) for b in range(100, 200)], 6000)
    problems = [(f"Tell me whether the number {a} is above {b}.", "yes" if a > b else "no") for a, b in pairs]
    text = prepared_text(tmp_path / "text", [" ".join(problem) for problem in problems[1000:]], "--keep-repeats")
    rows = [{"system": SYSTEM, "prompt": ask + instruction, "completion": answer} for ask, answer in problems[:1000]]
    assert not leak_between(
        opened(prepared_rows(tmp_path / "chats", rows, "completion", "--keep-repeats")), opened(text)
    )


@pytest.mark.parametrize("label", ["", "\nLabel: {}", " The answer is {}, of course."])
def test_a_reply_of_one_letter_is_not_found_by_chance(label, tmp_path):
    reviews = list(zip(prose(60, seed=9, words=50), "AE" * 30, strict=True))
    text = prepared_text(tmp_path / "text", [review + label.format(letter) for review, letter in reviews])
    rows = [{"prompt": f"{review} Is it good? Say A or E.", "completion": letter} for review, letter in reviews]
    assert bool(leak_between(opened(prepared_rows(tmp_path / "chats", rows, "completion")), opened(text))) == bool(
        label
    )


def test_one_prompt_with_many_replies_is_no_leak(tmp_path):
    rows = [{"prompt": "Name a town that you have never been to.", "completion": name} for name in ANSWERS]
    text = prepared_text(tmp_path / "text", prose(60, seed=4))
    assert not leak_between(opened(prepared_rows(tmp_path / "chats", rows, "completion")), opened(text))


@pytest.mark.slow
def test_a_fine_tuning_on_hidden_questions_is_refused(box, tmp_path):
    question = "What is the capital of {}?"
    text = prepared_text(tmp_path / "text", [*facts(question, ANSWERS), *prose(60, seed=4)])
    train_here(text, box.runs / "base", "--max-train-steps=2", "--mg-every=0", "--seq-len=128")
    chats = prepared_rows(tmp_path / "chats", exchanges(question), "completion")
    assert "was trained on 100% of the validation text" in box.refuses("train", INIT_FROM="base", DATA_DIR=chats)


@pytest.mark.parametrize(
    ("template", "is_leak"),
    [
        ("{question}\nA. {0}\nB. {1}\nC. {2}\nD. {3}\nAnswer: {letter}", True),
        ("Q: {question} A: {right}", True),
        ("{question} Nobody knows.", False),
    ],
)
def test_the_layout_of_multiple_choices_hides_no_leak(template, is_leak, tmp_path):
    rows = []
    texts = []
    for number, question in enumerate(prose(60, seed=5, words=10)):
        choices = prose(4, seed=100 + number, words=5)
        answer = number % 4
        rows.append({"question": question, "choices": choices, "answer": answer})
        texts.append(template.format(*choices, question=question, letter="ABCD"[answer], right=choices[answer]))
    chats = prepared_rows(tmp_path / "chats", rows, "mmlu")
    assert bool(leak_between(opened(chats), opened(prepared_text(tmp_path / "text", texts)))) == is_leak


def solutions(seed, calculation="<<{0}+{1}={2}>>"):
    steps = prose(60 * 3, seed=seed, words=4)
    lines = [f"{step} {n}+7 = {calculation.format(n, 7, n + 7)}{n + 7}." for n, step in enumerate(steps)]
    return ["\n".join(lines[at : at + 3]) for at in range(0, len(lines), 3)]


@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
@pytest.mark.parametrize("copies", ["as they are", "without their calculations", "of other problems"])
def test_nor_do_calls_of_the_calculator(copies, tokenizer, tmp_path, gpt2):
    questions = prose(60, seed=6, words=10)
    rows = [{"question": question, "answer": answer} for question, answer in zip(questions, solutions(7), strict=True)]
    chats = prepared_rows(tmp_path / "chats", rows, "gsm8k", f"--tokenizer={tokenizer}")
    trained = {"as they are": solutions(7), "without their calculations": solutions(7, "")}.get(copies, solutions(8))
    texts = [f"{question}\n{answer}" for question, answer in zip(questions, trained, strict=True)]
    text = prepared_text(tmp_path / "text", texts, f"--tokenizer={tokenizer}")
    assert bool(leak_between(opened(chats), opened(text))) == (copies != "of other problems")


@pytest.mark.parametrize("marker", ["<unk>", "!", " ", ""])
def test_padding_is_found_at_the_end_of_any_reply(marker, tmp_path):
    rows = []
    for number, subject in enumerate(SUBJECTS):
        contents = [subject, ANSWERS[number] + marker * (8 + number % 12), "And then?", OTHERS[number]]
        turns = zip(["user", "assistant"] * 2, contents, strict=True)
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    chats = prepared_rows(tmp_path / "chats", rows, "messages")
    assert ("is padding" in filler_fault(opened(chats), "val")) == bool(marker)
