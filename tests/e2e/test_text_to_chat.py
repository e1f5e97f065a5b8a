"""The pipelines speedrun and demo_chat, from raw text to a reply."""

import json
import re
import shlex

import pytest
from support import ROOT, Box, history, metrics, needs_package, until
from support.bundles import write_bundle
from support.manual import commands, text_of

from evaluation.core_tasks import CORE

pytestmark = pytest.mark.slow
QUESTION = "What is 37 times 21?"
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1}
TINY = ["--depth=2", "--aspect-ratio=16", "--head-dim=16", "--seq-len=64", "--total-batch-size=512"]
ON_CPUS = ["--device=cpu", "--eval-tokens=512", "--wandb-project="]


def typed(box, command, **more):
    settings, _, words = command.partition("bash submit.sh ")
    return box(*shlex.split(words), **dict(word.split("=") for word in settings.split()) | OFFLINE | more)


def test_the_tutorials_demo_learns_to_call_the_calculator_and_its_dry_run_shows_the_cost(box):
    """The page's last two commands queue the full size. The test on Slurm, below, has them at a small one."""
    page = "docs/tutorials/text-to-chat.md"
    demo, ask, dry_run, speedrun, status = commands(page)
    assert speedrun.endswith("bash submit.sh speedrun") and status == "bash submit.sh status speedrun"

    printed = typed(box, demo, BACKEND=None, NUM_GPUS=None).stdout
    reply = typed(box, ask).stdout.strip()
    assert QUESTION in ask and reply == "<<37*21=777>>\n#### 777" and reply in text_of(page)

    scores = json.loads((box.runs / "demo_chat.chat_scores/eval.json").read_text())["chat_tasks"]["unseen_sums.jsonl"]
    assert scores["count"] == 500 and scores["accuracy"] > 0.95
    report = (box.runs / "demo_chat.report/report.md").read_text()
    assert f"({scores['correct']} of 500)" in report and printed.count(report) == 1
    assert "nanochat" not in report  # its figures have nothing to do with sums

    shown = typed(box, dry_run).stderr
    hours, gigabytes = re.search(r"^in all +([\d.]+) +([\d.]+) GB$", shown.partition("\n\n")[0], re.MULTILINE).groups()
    assert 12 < float(hours) < 40 and 100 < float(gigabytes) < 200
    assert shown.count("1,384,122,122 parameters") == 2
    assert "5,568 steps" in shown  # of pretraining
    assert "477 steps" in shown  # one epoch of the 500M tokens that the mix is expected to have
    assert not list(box.runs.glob("speedrun*"))


def test_a_step_that_would_pretrain_on_conversations_is_refused_before_they_are_prepared(box):
    text = (ROOT / "slurm/pipelines/demo_chat.toml").read_text()
    (box.folder / "slip.toml").write_text(text.replace('DATA_DIR = "{data}"', 'DATA_DIR = "{conversations}"'))
    assert re.search("step base: .* holds conversations.*INIT_FROM=RUN", box.refuses("slip.toml"))


def write_small_speedrun(folder):
    """The shipped file, with generated conversations, a short fine-tuning, and three questions for each task."""
    tasks = folder / "tasks"
    tasks.mkdir()
    choice = {"question": "Odd?", "choices": ["2", "3"], "answer": 1}
    rows = dict.fromkeys(("arc_easy", "arc_challenge", "mmlu"), choice)
    for label, row in (rows | {"gsm8k": {"question": QUESTION, "answer": "#### 777"}}).items():
        (tasks / f"{label}.jsonl").write_text(3 * (json.dumps(row) + "\n"))

    tuning = json.dumps([*ON_CPUS, "--num-iterations=60", "--checkpoint-every=5"])
    text = (ROOT / "slurm/pipelines/speedrun.toml").read_text()
    for old, new in {
        '"nanochat-chat"': '"sums-chat"',
        '["--tasks=core"]': '["--tasks=core", "--device=cpu"]',
        'INIT_FROM = "{base}"': f'INIT_FROM = "{{base}}"\nflags = {tuning}',
        '["--chat-tasks=standard"]': f'["--chat-tasks=standard", "--chat-data={tasks}", "--device=cpu"]',
    }.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (folder / "speedrun.toml").write_text(text)


@pytest.fixture
def cluster_box(cluster, tmp_path):
    yield Box(tmp_path, BACKEND=None, NUM_GPUS=1, NUM_NODES=2, **cluster.env, **OFFLINE)
    cluster.clear()


def test_speedrun_outlives_a_preemption_on_two_nodes_and_ends_in_a_chat(cluster_box, cluster):
    needs_package("tokenizers")
    box = cluster_box
    write_small_speedrun(box.folder)
    core = write_bundle(box.folder / "core", dict.fromkeys(sorted(CORE), "sums"), count=3)
    data = {"DATA_SOURCE": "sums-text", "TOKENIZER": "bpe:280:nanochat", "TRAIN_TOKENS": "100K", "VAL_TOKENS": "all"}
    box.slowly()
    flags = [*TINY, *ON_CPUS, "--num-iterations=6", "--warmup-steps=2", "--lr-multiplier=0.3", "--no-fp8"]
    box("speedrun.toml", "--", *flags, EVAL_BUNDLE=core, TIME=30, BRAKE_SECONDS=0.5, **data)
    assert len(cluster.queue()) == 7

    chat = box.runs / "speedrun.chat"
    job = box.status("speedrun.chat")[0]["job_id"]
    until(lambda: len(history(chat)) >= 3, 900, "the fine-tuning")
    assert cluster.job(job)["NumNodes"] == "2"
    cluster("sbatch", "--wait", "-p", "urgent", "-N", "2", "--exclusive", "--wrap=true")
    box.brake.unlink()
    box.completes("speedrun")

    log = "".join(path.read_text() for path in box.logs.glob(f"*{job}*.out"))
    assert "PREEMPTION" in log and "resumed from step" in log
    assert [row["_step"] for row in history(chat)] == list(range(1, 61))
    assert metrics(chat)["optimizer_warm_start"] and metrics(chat)["hardware"] == [["cpu", 2]]
    box("verify", "speedrun.chat")

    report = (box.runs / "speedrun.report/report.md").read_text()
    our_core = json.loads((box.runs / "speedrun.base_scores/eval.json").read_text())["core"]
    assert re.search(rf"\| CORE +\| {our_core:.4f}[^|]*\| 0.2626 ", report)
    assert re.search(r"\| mmlu +\| [\d.]+ \(\d of 3\).*not the whole task", report) and "October 2025" in report
    assert box("chat", "--prompt", QUESTION, "--temperature=0").stdout.startswith("<<")  # it calls the calculator
