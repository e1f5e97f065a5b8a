"""Pipelines in a real queue."""

import json
import signal

import pytest
from support import SMALL, Box, metrics, until
from support.faults import strike
from support.pipelines import starts, states, step, write_pipeline

pytestmark = pytest.mark.slow
FLAGS = [*SMALL, "--mg-every=0", "--device-batch-size=16", "--device=cpu", "--checkpoint-every=20", "--hang-timeout=10"]
NIGHT = f"""
[settings]
DATA_DIR = "{{folder}}/data"

[steps.data]
job = "prepare_data"
DATA_SOURCE = "{{DATA_SOURCE}}"
TOKENIZER = "bytes"
TRAIN_TOKENS = 40000
VAL_TOKENS = 4000

[steps.trunk]
job = "train_tiny"
flags = {json.dumps([*FLAGS, "--num-epochs=2", "--keep-checkpoints-at=130"])}

[steps.branch]
job = "train"
FORK_FROM = "{{trunk}}"
FORK_STEP = 130
flags = ["--matrix-lr=0.01"]

[steps.score]
job = "eval"
MODEL = "{{branch}}"
flags = ["--device=cpu"]
"""


@pytest.fixture
def box(cluster, tmp_path):
    yield Box(tmp_path, BACKEND=None, **cluster.env)
    cluster.clear()


def test_it_is_queued_whole_or_not_at_all_and_cancelled_and_continued_as_one(box, cluster):
    first = step("a", "--while", str(box.brake))
    box.brake.touch()
    write_pipeline(box, first, step("b", after=["a"], SBATCH_ARGS="--reservation=none"))
    box.refuses("p.toml")
    until(lambda: not cluster.queue())

    write_pipeline(box, first, step("b", "old", after=["a"]), step("c", "{b}"))
    box("p.toml")
    until(lambda: starts(box, "p.a"))
    jobs = [row["job_id"] for row in box.status("p")]
    assert cluster.job(jobs[2])["Dependency"].startswith(f"afterok:{jobs[1]}")
    box("p.toml")
    assert sorted(cluster.queue()) == sorted(jobs) and states(box) == ["running", "pending", "pending"]
    box("cancel", "p")
    assert [row["state"] for row in box.wait("p")] == ["cancelled"] * 3

    box.brake.unlink()
    write_pipeline(box, first, step("b", "new", after=["a"]), step("c", "{b}"))  # b never started, so it is replaced
    box("p.toml", WAIT=1)
    assert states(box) == ["completed"] * 3 and starts(box, "p.b") == [["new"]] and len(starts(box, "p.a")) == 2


def test_submitted_straight_after_a_cancel_it_waits_for_the_jobs_to_end(box, cluster):
    write_pipeline(box, step("a", SBATCH_ARGS="--begin=now+1hour"))
    box("p.toml")
    cancelled = cluster.queue()
    box("cancel", "p", PATH=cluster.wrapped(box.folder, "scancel", '(sleep 5; $REAL "$@") &>/dev/null &'))
    assert "waiting for the cancelled job" in box("p.toml").stdout
    assert cluster.queue() and set(cluster.queue()).isdisjoint(cancelled)


def test_a_fine_tuning_waits_for_its_source_also_after_a_resume(box, cluster, data):
    box.env["DATA_DIR"] = data
    box("train_tiny", "--", *FLAGS, "--max-train-steps=4", RUN_NAME="base", SBATCH_ARGS="--begin=now+1hour")
    assert "when base" in box("train", "--", "--max-train-steps=2", INIT_FROM="base", RUN_NAME="tuned").stdout
    box("cancel", "base")
    box.wait("tuned")
    assert "base did not complete" in box.refuses("resume", "tuned")
    box("resume", "base")
    box("resume", "tuned")
    cluster("scontrol", "update", f"job={box.status('base')[0]['job_id']}", "StartTime=now")
    box.completes("tuned")
    assert metrics(box.runs / "tuned")["init_from"]["steps"] == 4


def test_a_night_of_faults_gives_an_undisturbed_pipelines_numbers(box, cluster, text):
    (box.folder / "night.toml").write_text(NIGHT)
    box("night.toml", DATA_SOURCE=text, RUN_NAME="calm", BACKEND="local", NUM_GPUS=2)

    box.slowly()
    box("night.toml", DATA_SOURCE=text, NUM_GPUS=1, NUM_NODES=2, TIME=30, BRAKE_SECONDS=0.6)
    trunk = box.runs / "night.trunk"
    job = box.status("night.trunk")[0]["job_id"]
    box.reaches("night.trunk", 22)  # both strikes fall between two saves, during which a wait may be long
    assert cluster.job(job)["NumNodes"] == "2"
    strike(trunk, 1, signal.SIGKILL)
    strike(trunk, 0, signal.SIGSTOP)
    cluster.end_in(job, 55)
    until(lambda: "the time limit is near: requeueing" in box.log(), what="the time limit")
    box.brake.unlink()
    until(lambda: cluster.job(job)["Restarts"] == "1")
    box.completes("night")

    assert len(box.status("night.trunk")[0]["restarts"]) == 2
    for name in ("trunk", "branch"):
        assert metrics(box.runs / f"night.{name}")["val_loss"] == metrics(box.runs / f"calm.{name}")["val_loss"]
        box("verify", f"night.{name}")
    assert (trunk / "model.safetensors").read_bytes() == (box.runs / "calm.trunk/model.safetensors").read_bytes()
    night, calm = (json.loads((box.runs / f"{name}.score/eval.json").read_text()) for name in ("night", "calm"))
    assert night["val_loss"] == calm["val_loss"] != metrics(trunk)["val_loss"]
