"""ChatCORE's tasks, users' own questions, and the loss on conversations and on packed rows."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from support import BRIEF, ROOT, Box, metrics, refusal, run
from support.chat_models import BYTES, CODE, CONVERSATIONS, chat_model
from support.evaluated import evaluate_here
from support.preparing import as_table
from support.saved_models import NANOCHAT, SMALL_NANOCHAT, save_run
from support.services import hub
from support.token_sets import random_documents, write_conversations, write_set
from support.trained import run_here
from support.trainers import CPU, world_for

from evaluation import chat_tasks, execution
from evaluation.run import Evaluation
from harness.errors import UserError
from harness.flags import parse_config
from harness.loading import import_trainer
from inference.conversation import plain_message
from launch.analysis import evaluations

SUMS = [
    {"question": "37*21?", "answer": "It is <<37*21=777>>777.\n#### 777"},
    {"question": "1/0?", "answer": "#### 1,000"},
    {"question": "Hi", "answer": "#### 1"},
    {"question": "x" * 70, "answer": "#### 2"},
]
MMLU = [{"question": f"{n}?", "choices": ["a", "b", "c", "d"], "answer": n % 4} for n in range(6)]
ARC = [{"question": f"{n}?", "choices": {"text": ["a", "b"], "label": ["0", "7"]}, "answerKey": "7"} for n in range(3)]
HUMANEVAL = [
    {"prompt": "def f():", "test": f"def check(g): assert g() == {value}", "entry_point": "f"} for value in (1, 2)
]
ROWS = {"arc_easy": ARC, "arc_challenge": ARC[:2], "mmlu": MMLU, "gsm8k": SUMS, "humaneval": HUMANEVAL}


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.getbasetemp(), "nanochat")


def test_questions_are_asked_and_marked_as_nanochat_does():
    question = chat_tasks.choice_question(ARC[0])
    asked = "Multiple Choice question: 0?\n- a=0\n- b=7\n\nRespond only with the letter of the correct answer."
    assert (question.message, question.answer) == (asked, "7")
    assert chat_tasks.choice_question(MMLU[2]).answer == "C"
    replies = ["#### -1,200.5 #### 3", "#### 3.0", "####3", "#### 7."]
    assert list(map(chat_tasks.final_number, replies)) == ["-1200.5", "3.0", None, "7."]
    code = chat_tasks.CodeQuestion("from a import b\n\n# c\nimport d\ndef f():\nimport e", "TEST", "f")
    expected = "from a import b\nimport d\n\nONE\n\nTEST\n\ncheck(f)\n"
    assert code.program("So:\n```python\nONE\n```\n```\nTWO\n```") == code.program(" ONE\n") == expected


def test_humaneval_runs_only_if_it_is_named():
    assert "humaneval" not in chat_tasks.choose_labels("standard")
    assert set(chat_tasks.choose_labels("standard,HumanEval,ARC-Easy")) == set(chat_tasks.CHAT_CORE)
    with pytest.raises(UserError, match="ChatCORE is standard,humaneval"):
        chat_tasks.choose_labels("chatcore")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([SUMS[0], {"question": "a", "answer": 5}], 'line 2, needs an `answer` with its number after "#### "'),
        ([{"question": "a", "answer": "#### 1/2"}], "line 1, needs its `answer` to end with one plain number"),
        ([MMLU[0] | {"answer": 4}], "line 1, needs `answer` to be the right choice's index"),
        ([MMLU[0] | {"answer": True}], "line 1, needs `answer` to be the right choice's index"),
        ([MMLU[0], SUMS[0]], "line 2, is of another form"),
        ([HUMANEVAL[0]], "line 1, needs text in `question`"),
        ([[1]], "line 1, is not a JSON object"),
    ],
)
def test_a_bad_question_is_named_by_its_line(tmp_path, rows, message):
    with pytest.raises(UserError, match=re.escape(message)):
        chat_tasks.own_task(write_lines(tmp_path / "q.jsonl", rows), "q.jsonl", limit=0)


@pytest.mark.slow
def test_a_program_runs_under_limits(monkeypatch, tmp_path):
    monkeypatch.setenv("A_SECRET", "1")
    clean = "import os\nassert 'A_SECRET' not in os.environ and os.listdir() == ['program.py']\nopen('a', 'w').close()"
    assert execution.passes(clean, seconds=60)
    for program in ("assert False", "raise SystemExit(0)", "bytearray(300 * 2**20)", "input()", "def ("):
        assert not execution.passes(program, seconds=60)
    assert not execution.passes("import time; time.sleep(60)", seconds=0.3)


@pytest.mark.slow
def test_chat_core_is_the_mean_of_all_five_whole_tasks_and_nothing_less(model, tmp_path, monkeypatch):
    for label, rows in ROWS.items():
        write_lines(tmp_path / "tasks" / f"{label}.jsonl", rows)

    def scored(name, *flags):
        return evaluate_here(model.folder, tmp_path / name, f"--chat-data={tmp_path}/tasks", "--no-val", *flags)

    assert "chat_core" not in scored("subset", "--chat-tasks=standard,humaneval")  # these are not all the rows
    for label, rows in ROWS.items():
        monkeypatch.setitem(chat_tasks.CHAT_CORE, label, chat_tasks.CHAT_CORE[label]._replace(rows=len(rows)))
    assert "chat_core" not in scored("four", "--chat-tasks=standard")
    assert "chat_core" not in scored("limited", "--chat-tasks=standard,humaneval", "--limit=5")
    result = scored("whole", "--chat-tasks=standard,humaneval")
    scores = result["chat_tasks"]
    assert (scores["gsm8k"]["correct"], scores["gsm8k"]["cropped"], scores["humaneval"]["correct"]) == (1, 1, 1)
    assert read_lines(tmp_path / "whole/answers_humaneval.jsonl")[0]["reply"] == CODE
    centered = [(scores[label]["accuracy"] - 0.25) / 0.75 for label in ("arc_easy", "arc_challenge", "mmlu")]
    assert result["chat_core"] == pytest.approx((sum(centered) + 1 / 4 + 1 / 2) / 5)


@pytest.mark.slow
@torch.no_grad()
def test_the_chosen_letter_has_the_highest_logit(tmp_path, model):
    about = {key: model.about[key] for key in ("vocab", "special_tokens", "content")}
    lively = save_run(tmp_path / "run", "--seq-len=128", **about)
    rows = [{"question": chr(97 + n) * n, "choices": list("abc"), "answer": "B"} for n in range(1, 9)]
    result = evaluate_here(lively.folder, tmp_path / "eval", f"--questions={write_lines(tmp_path / 'q.jsonl', rows)}")
    answers = read_lines(tmp_path / "eval/answers_questions.jsonl")
    loaded = lively.load(CPU)
    for answer in answers:
        logits = loaded.logits(torch.tensor(BYTES.prompt([plain_message("user", answer["question"])])))[-1]
        assert answer["reply"] == "ABC"[logits[list(b"ABC")].argmax()]
    score = result["chat_tasks"]["q.jsonl"]
    assert score["correct"] == sum(answer["reply"] == "B" for answer in answers)
    assert score["centered"] == pytest.approx((score["accuracy"] - 1 / 3) / (2 / 3))


@pytest.mark.slow
def test_a_stop_and_other_ranks_change_no_answer(model, tmp_path, monkeypatch):
    questions = write_lines(tmp_path / "sums.jsonl", [*SUMS, *SUMS, SUMS[0]])
    flags = [f"--questions={questions}", "--device-batch-size=2", "--no-val"]
    whole = evaluate_here(model.folder, tmp_path / "whole", *flags)
    assert whole["chat_tasks"]["sums.jsonl"]["correct"] == 3

    keep = Evaluation.keep

    def keep_and_stop(evaluation, **progress):
        keep(evaluation, **progress)
        evaluation.request_stop()

    monkeypatch.setattr(Evaluation, "keep", keep_and_stop)
    assert evaluate_here(model.folder, tmp_path / "eval", *flags) == {}
    assert len(json.loads((tmp_path / "eval/unfinished.json").read_text())["answers"]) == 2
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    log = run(*torchrun, ROOT / "train/eval_model.py", f"--model={model.folder}", f"--run-dir={tmp_path}/eval", *flags)
    assert "resumed" in log.stdout and json.loads((tmp_path / "eval/eval.json").read_text()) == whole
    assert read_lines(tmp_path / "eval/answers_questions.jsonl") == read_lines(
        tmp_path / "whole/answers_questions.jsonl"
    )


@pytest.mark.slow
@torch.no_grad()
def test_the_loss_on_conversations_counts_only_the_assistants_tokens(model, tmp_path):
    ids = BYTES.render(CONVERSATIONS[3])
    data = write_conversations(tmp_path / "data", [BYTES.render(CONVERSATIONS[0])] * 9, [ids])
    result = evaluate_here(model.folder, tmp_path / "eval", f"--input-bin={data}")
    first = ids.index(BYTES.start["assistant"])
    loss = F.cross_entropy(model.load(CPU).logits(torch.tensor(ids[:-1]))[first:], torch.tensor(ids[first + 1 :]))
    assert result["tokens"] == len(ids) - first - 1 and result["val_loss"] == pytest.approx(loss.item(), abs=1e-5)
    with pytest.raises(UserError, match="does not have their special tokens"):
        evaluate_here(save_run(tmp_path / "base").folder, tmp_path / "refused", f"--input-bin={data}")


@pytest.mark.slow
def test_a_best_fit_runs_own_loss_is_repeated(tmp_path):
    data = write_set(tmp_path / "data", random_documents(1500, seed=0), random_documents(200, seed=1))
    module = import_trainer(NANOCHAT)
    flags = [*SMALL_NANOCHAT, "--total-batch-size=128", "--num-iterations=3", "--eval-tokens=1024", "--wandb-project="]
    cfg = parse_config([*flags, f"--input-bin={data}", f"--run-dir={tmp_path}/run"], module.Config)[0]
    folder = run_here(module.Trainer(cfg, world_for(module)))
    packed = evaluate_here(folder, tmp_path / "packed", f"--input-bin={data}")
    own = metrics(folder)
    assert (packed["val_loss"], packed["bits_per_byte"]) == pytest.approx((own["val_loss"], own["bits_per_byte"]))
    assert (packed["data"]["own"], packed["data"]["packing"]) == (True, "best_fit")
    labels = evaluations.parse("packed", packed).measures()
    assert all(label.endswith(f"packed by best fit in rows of {cfg.seq_len}") for label in labels)
    cut = evaluate_here(folder, tmp_path / "cut", f"--input-bin={data}", "--packing=contiguous")
    assert not cut["data"]["own"] and cut["val_loss"] != packed["val_loss"]


@pytest.mark.slow
def test_the_launcher_fetches_the_questions_scores_them_and_chats(tmp_path, model):
    box = Box(tmp_path)
    assert "is a chat model yet: fine-tune one" in refusal(box("chat", "--prompt=Hi", ok=False))
    with hub.Hub(["unused"], shards=1) as server:
        files = {
            "main/test-00000-of-00001.parquet": as_table(SUMS, ".parquet"),
            "main/train-0.parquet": as_table(SUMS[:1], ".parquet"),
        }
        server.add("openai/gsm8k", files, "main", test="main/test-*")
        server.add(
            "cais/mmlu", {"all/test-00000-of-00001.parquet": as_table(MMLU, ".parquet")}, "all", test="all/test-*"
        )
        questions = write_lines(tmp_path / "mine.jsonl", SUMS[:2])
        flags = ["--chat-tasks", "gsm8k,mmlu", "--questions", questions.name]
        box("eval", "--", *flags, MODEL=model.folder, RUN_NAME="score", CACHE_DIR=tmp_path / "cache", **server.env)
    scores = json.loads((box.runs / "score/eval.json").read_text())["chat_tasks"]
    assert {label: score["count"] for label, score in scores.items()} == {"gsm8k": 4, "mmlu": 6, "mine.jsonl": 2}
    labels = list(evaluations.parse("score", json.loads((box.runs / "score/eval.json").read_text())).measures())
    digest = scores["mine.jsonl"]["sha256"][:8]
    assert labels[0] == "chat gsm8k accuracy on 4 questions, with 1 cropped"
    assert labels[2] == f"chat mine.jsonl ({digest}) accuracy"
    assert "put --prompt before it" in refusal(box("chat", "What is 37 times 21?", ok=False))
    assert box("chat", model.folder, "--prompt", "37*21?").stdout == "<<37*21=777>>#### 777\n"


@pytest.mark.slow
def test_the_questions_that_a_model_was_fine_tuned_on_are_refused(box, data, tmp_path):
    def sums(numbers):
        return [{"question": f"What is {n} and {7 * n}?", "answer": f"#### {8 * n}"} for n in numbers]

    seen = write_lines(tmp_path / "seen.jsonl", sums(range(200)))
    unseen = write_lines(tmp_path / "unseen.jsonl", sums(range(200, 204)))
    (tmp_path / "mix.toml").write_text('[[dataset]]\nsource = "seen.jsonl"\nlayout = "gsm8k"')
    brief = ["--max-train-steps=1", "--mg-every=0"]
    box("train_tiny", "--", *BRIEF, *brief, "--seq-len=64", DATA_DIR=data, RUN_NAME="base")
    box.env["DATA_DIR"] = tmp_path / "talks"
    box("prepare_data", DATA_SOURCE=tmp_path / "mix.toml", TOKENIZER="base")
    box("train", "--", *brief, INIT_FROM="base", RUN_NAME="tuned")

    said = box.refuses("eval", "--", f"--questions={seen}", MODEL="tuned")
    assert re.search(r"was trained on 9\d% of the questions in seen.jsonl", said)
    box("eval", "--", f"--questions={unseen}", MODEL="tuned", DRY_RUN=1)
