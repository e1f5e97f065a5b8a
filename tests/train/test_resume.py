"""Stops, crashes and faults, with real processes and real signals."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from support import (
    PROGRAMS,
    TWO_GROUPS,
    environ,
    free_port,
    history,
    kill_tree,
    losses,
    metrics,
    prepare,
    processes_naming,
    refusal,
    run,
    train,
    train_command,
    until,
)
from support.warm_starts import COLD

FAULTY = PROGRAMS / "faulty.py"
BRIEF = ["--max-train-steps=12", "--checkpoint-every=3"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def little(text, tmp_path_factory):
    """Four steps to an epoch."""
    return prepare(text, tmp_path_factory.mktemp("little") / "data", f"--train-tokens={33 * 64}", "--val-tokens=700")


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(data, folder, *BRIEF)
    return folder


def weights(folder):
    """A digest, as pytest would take minutes to show how two such files differ."""
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


def faulty(data, folder, fault, steps, *flags, **options):
    return train(data, folder, *flags, program=FAULTY, FAULT=fault, FAULT_STEPS=",".join(map(str, steps)), **options)


def stopped_at(data, folder, stops, *flags):
    """Train on two ranks, with a TERM to the second before each of these steps ends. Returns how each start ended."""
    env = TWO_GROUPS | {
        "MASTER_ADDR": "127.0.0.1",
        "PORTS": ",".join(str(free_port()) for _ in range(len(stops) + 1)),
        "WORLD_SIZE": 2,
        "FAULT": "SIGTERM",
        "FAULT_STEPS": ",".join(str(stop - 1) for stop in stops),
        "FAULT_RANK": 1,
    }
    command = train_command(data, folder, *flags, program=PROGRAMS / "restarting.py")
    second = subprocess.Popen(command, env=environ(**env, RANK=1), stdout=subprocess.DEVNULL)
    try:
        return re.findall(r"^ended: (.*)", run(*command, **env, RANK=0).stdout, re.MULTILINE)
    finally:
        kill_tree(second.pid)
        second.wait()


def around(*steps):
    return sorted({step + offset for step in steps for offset in (-1, 0, 1)})


@slow
@pytest.mark.parametrize(
    ("recipe", "stops"),
    [
        # epoch, decay knots, EMA, MTP, reuse, SWA, average, and a stop among the last steps
        ("tiny", [*around(4, 8, 10, 20, 32, 40, 42, 44, 48), 53]),
        ("two_hour", around(24, 35, 48, 52, 56, 70)),  # windows, decay, averaging, replay, SWA, rate
        ("unlimited", around(10, 18, 34)),  # snapshot and distillation, the two changes of batch
    ],
)
def test_an_interrupted_run_ends_with_the_same_bits(little, tmp_path, recipe, stops):
    flags = [
        f"--recipe={recipe}",
        "--device-batch-size=3",
        "--stoch-depth=0.3",
        *["--num-epochs=8"] * (recipe == "unlimited"),
    ]
    stopped_at(little, tmp_path / "whole", [], *flags)
    steps = metrics(tmp_path / "whole")["steps_planned"]
    stops = [stop for stop in stops if stop < steps]
    endings = stopped_at(little, tmp_path / "cut", stops, *flags)
    assert endings == [*(f"stopped {stop}" for stop in stops), f"completed {steps}"]
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")
    assert metrics(tmp_path / "cut")["scores"] == metrics(tmp_path / "whole")["scores"]


@slow
def test_from_two_ranks_to_three_to_one(little, tmp_path):
    flags = ["--dropout=0", "--max-train-steps=12", "--mg-groups=4"]
    train(little, tmp_path / "whole", *flags)
    for ranks in (2, 3, 1):
        faulty(little, tmp_path / "moved", "SIGUSR1", [2, 6], *flags, ranks=ranks)
    moved, whole = losses(tmp_path / "moved"), losses(tmp_path / "whole")
    assert [moved[3], moved[7]] == pytest.approx([whole[3], whole[7]], abs=1e-4)
    assert moved == pytest.approx(whole, abs=1e-3)
    assert metrics(tmp_path / "moved")["hardware"] == [["cpu", 2], ["cpu", 3], ["cpu", 1]]


@slow
def test_a_damaged_checkpoint_falls_back_and_a_kill_leaves_no_lock(data, tmp_path, whole):
    faulty(data, tmp_path, "SIGTERM", [6], *BRIEF)
    older, newer = sorted(tmp_path.glob("checkpoints/*/state.safetensors"))
    with open(newer, "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"?")
    result = faulty(data, tmp_path, "SIGKILL", [10], *BRIEF, ok=False)
    assert f"is damaged; falling back to {older.parent.name}" in result.stdout
    with open(tmp_path / "history.jsonl", "a") as file:
        file.write('{"_step": 11, "train/lo')
    train(data, tmp_path, *BRIEF)
    assert weights(tmp_path) == weights(whole) and losses(tmp_path) == losses(whole)


@pytest.mark.slow
def test_with_no_sound_checkpoint_nothing_is_overwritten(data, tmp_path):
    faulty(data, tmp_path, "SIGTERM", [1], *BRIEF)
    next(tmp_path.glob("checkpoints/*/state.safetensors")).write_bytes(b"")
    assert "every checkpoint" in refusal(train(data, tmp_path, *BRIEF, ok=False))
    assert len(history(tmp_path)) == 2


@slow
@pytest.mark.parametrize(("fault", "message"), [("nan", "not finite at step 8"), ("full", "disk or quota is full")])
def test_a_fault_keeps_the_last_good_checkpoint(data, tmp_path, whole, fault, message):
    faulty(data, tmp_path, "SIGTERM", [5], *BRIEF)
    assert message in refusal(faulty(data, tmp_path, fault, [7], *BRIEF, "--no-keep-before-decay", ok=False))
    assert metrics(tmp_path)["status"] == "failed"
    assert "resumed from step 6" in train(data, tmp_path, *BRIEF).stdout
    assert weights(tmp_path) == weights(whole)


@slow
@pytest.mark.parametrize("fault", ["hang", "SIGSTOP"])
def test_a_hung_rank_is_named(data, tmp_path, fault):
    result = faulty(
        data,
        tmp_path,
        fault,
        [2],
        *BRIEF,
        "--hang-timeout=8",
        ranks=2,
        FAULT_RANK=1,
        SLOWRUN_NODE="node7",
        ok=False,
        timeout=150,
        **COLD,
    )
    assert "rank 1 on node7 stopped responding" in result.stderr
    assert not processes_naming(tmp_path)


@slow
def test_a_dead_rank_is_named_by_the_other_node(data, tmp_path):
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": 2,
        "FAULT": "SIGKILL",
        "FAULT_STEPS": 100,
        "FAULT_RANK": 1,
    }
    command = train_command(data, tmp_path, "--mg-every=0", program=FAULTY)
    ranks = [
        subprocess.Popen(
            command,
            env=environ(**env, RANK=r, SLOWRUN_NODE=f"node{r}"),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for r in range(2)
    ]
    said = [rank.communicate(timeout=200)[1] for rank in ranks]
    assert "lost contact with rank 1 on node1" in said[0] and "Traceback" not in said[0]


@pytest.mark.slow
def test_changes_are_refused_and_a_finished_run_is_left_alone(data, little, tmp_path, whole):
    folder = shutil.copytree(whole, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    message = refusal(train(little, folder, *BRIEF, "--n-embd=64", ok=False))
    assert "--n-embd was 32, now 64" in message and "the train data differs (40,000 tokens then, 2,112 now)" in message
    assert f"Give DATA_DIR={data} in place of" in message
    assert "already completed" in train(data, folder, *BRIEF, "--device-batch-size=2").stdout
    assert before == {path: path.stat().st_mtime_ns for path in before}
    (folder / "config.json").write_text(json.dumps({"schema_version": 99}))
    assert "newer version" in refusal(train(data, folder, *BRIEF, ok=False))


@slow
def test_damaged_results_are_rebuilt_from_the_checkpoint(data, tmp_path, whole):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "model.safetensors").write_bytes((whole / "model.safetensors").read_bytes()[:-100])
    (folder / "metrics.json").write_text("")
    lines = (folder / "history.jsonl").read_text().splitlines(keepends=True)
    lines[3] = lines[3][:20] + "\n"
    (folder / "history.jsonl").write_text("".join(lines))
    train(data, folder, *BRIEF)
    assert weights(folder) == weights(whole) and metrics(folder) == metrics(whole) | {"run": "run"}
    assert (folder / "history.jsonl").read_text() == "".join(lines)

    shutil.rmtree(folder / "checkpoints")
    (folder / "model.safetensors").unlink()
    assert "no checkpoint left" in refusal(train(data, folder, *BRIEF, ok=False))
    assert metrics(folder)["scores"] == metrics(whole)["scores"]


@pytest.mark.slow
def test_two_trainers_never_share_a_folder(data, tmp_path):
    first = subprocess.Popen(
        train_command(data, tmp_path, *BRIEF, program=FAULTY),
        env=environ(FAULT="hang", FAULT_STEPS=2),
        stdout=subprocess.DEVNULL,
    )
    try:
        until(lambda: len(history(tmp_path)) == 2)
        assert "another process is training" in refusal(train(data, tmp_path, *BRIEF, ok=False))
    finally:
        kill_tree(first.pid)
    assert first.wait() == -signal.SIGKILL and len(history(tmp_path)) == 2


@slow
def test_the_timer_saves(data, tmp_path):
    faulty(data, tmp_path, "SIGKILL", [60], "--checkpoint-minutes=0.001", ok=False)
    assert 1 <= len(list(tmp_path.glob("checkpoints/*/checkpoint.json"))) <= 3


@slow
def test_the_ensemble_stops_and_resumes(little, tmp_path):
    flags = ["--recipe=unlimited", "--num-epochs=6"]
    for index in range(2):
        train(little, tmp_path / f"whole/chain_{index}", *flags, f"--chain={index}", program=["train", "chain"])
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    mix = {"program": ["train", "ensemble"]}
    train(little, tmp_path / "whole", *flags, **mix)
    for step, ranks in enumerate((1, 2, 1, 1, 1, 1, 2, 1), 1):
        (tmp_path / "cut/STOP").touch()
        train(little, tmp_path / "cut", *flags, ranks=ranks, **mix)
        assert (metrics(tmp_path / "cut")["status"], len(history(tmp_path / "cut"))) == ("stopped", step)
    train(little, tmp_path / "cut", *flags, **mix)
    assert metrics(tmp_path / "cut")["val_loss"] == pytest.approx(metrics(tmp_path / "whole")["val_loss"], abs=1e-4)
