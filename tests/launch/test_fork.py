"""The command `fork`. test_fork_training.py has the trainer's side."""

import hashlib
import re

import pytest
from support import BRIEF, Box, history, losses, metrics, prepare, until
from support.services.slurm import Slurm
from support.trainers import write_copy

from launch.analysis.charts import CURVES

pytestmark = pytest.mark.slow

# The decay begins after step 5. The two groups draw the same dropout on one rank and on two.
FLAGS = [*BRIEF, "--max-train-steps=8", "--eval-every=2", "--eval-tokens=256", "--wandb-project="]


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def steps_in(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("checkpoints/step_*"))]


def write_gate(folder):
    """A program that ends once the file `open` is there."""
    path = folder / "gate/gate.py"
    path.parent.mkdir()
    waiting = f"while not os.path.exists({str(folder / 'open')!r}):\n    time.sleep(0.2)\n"
    path.write_text(f"import os, time\nprint('waiting', flush=True)\n{waiting}")
    return path


@pytest.fixture(scope="module")
def box(tmp_path_factory, data):
    """It has the run `trunk`, and `again`, a fork that was submitted before that had started.

    DATA_DIR is not set any more, so a fork must take its parent's.
    """
    box = Box(tmp_path_factory.mktemp("forks"), TORCHRUN=0)
    jobs = [box.start("train", TRAINER=write_gate(box.folder), RUN_NAME="gate")]
    try:
        until(lambda: "waiting" in box.log())
        flags = [*FLAGS, "--keep-checkpoints-at=2"]
        jobs.append(box.start("train_tiny", "--", *flags, RUN_NAME="trunk", AFTER="gate", DATA_DIR=data))
        until(lambda: (box.runs / "trunk/run.json").exists() and box.status("trunk")[0]["job"])
        assert "will keep no checkpoint of step 4, only of 2, 5, 8" in box.refuses("fork", "trunk", "--step=4")
        jobs.append(box.start("fork", "trunk", "--step", "2", RUN_NAME="again"))
        until(lambda: (box.runs / "again/run.json").exists() or jobs[-1].poll() is not None)
        assert not (box.runs / "trunk/config.json").exists()
    finally:
        (box.folder / "open").touch()
    for job in jobs:
        box.printed, _ = job.communicate()
        assert job.returncode == 0, box.printed
    return box


def test_without_flags_a_fork_that_has_waited_ends_as_its_parent_did(box):
    assert "from step 2 of trunk, with its settings unchanged" in box.printed and "6 steps, 3,072" in box.printed
    trunk, again = box.runs / "trunk", box.runs / "again"
    assert losses(again) == losses(trunk) and metrics(again)["scores"] == metrics(trunk)["scores"]
    assert metrics(again)["trainers"] == metrics(trunk)["trainers"]
    assert "these runs are one arm" in box.refuses("compare", "trunk", "again")


def test_a_fork_goes_on_with_another_number_of_ranks_and_leaves_its_parent_untouched(box):
    before = digests(box.runs / "trunk")
    printed = box("fork", "trunk", RUN_NAME="two", NUM_GPUS=2, TORCHRUN=1).stdout
    assert digests(box.runs / "trunk") == before
    two = box.runs / "two"
    assert "from step 5 of trunk" in printed and metrics(two)["hardware"] == [["cpu", 1], ["cpu", 2]]
    assert losses(two) == pytest.approx(losses(box.runs / "trunk"), abs=1e-5)
    assert history(two)[-1]["system/slowest_rank"] in (0, 1) and history(two)[-1]["system/communication_seconds"] > 0
    assert re.search(r"two .* rank [01] on \S+", box("report", "two", "--html", box.folder / "two.html").stdout)
    page = (box.folder / "two.html").read_text()
    for key in history(two)[-1].keys() - {"_step", "_timestamp", *CURVES.values()}:
        assert f"<h2>{key}</h2><svg" in page
    assert "trunk at step 5" in page and "stroke-dasharray" in page


def test_decays_are_swept_from_one_trunk_and_compared_with_their_lineage(box):
    box("fork", "trunk", "--", "--max-train-steps=10", SWEEP="decay-part=0.2,0.5", RUN_NAME="decays")
    short, long = (box.runs / f"decays/decay-part={part}" for part in (0.2, 0.5))
    assert losses(short)[:5] == losses(long)[:5] == losses(box.runs / "trunk")[:5] and losses(short) != losses(long)
    assert (metrics(long)["tokens_seen"], metrics(long)["forked_from"][0]["run"]) == (10 * 512, "trunk")

    printed = box("compare", "trunk", "decays").stdout
    assert "decay_part=0.4 max_train_steps=8 until step 5" in printed and "trunk at step 5" in printed
    assert printed.count("cannot tell from a single seed") == 2 and "fork each" in printed
    assert "no one script repeats it" in box.refuses("export", "decays/decay-part=0.2", "--slowrun", "out")
    assert "fork one of its points" in box.refuses("fork", "decays")


def test_a_sweep_file_of_forks_runs_again_once_a_helper_is_fixed(box):
    mine = box.folder / "mine"
    mine.mkdir()
    trainer = write_copy(mine / "gpt.py", ("\nimport torch\n", "\nimport torch\nimport layers\n"))
    (mine / "layers.py").write_text("SCALE = 1")
    (mine / "decays.toml").write_text("[arms.a]\ndecay-power = 2")
    settings = {"TRAINER": trainer, "SWEEP": mine / "decays.toml", "SELF_CHECK": 0}
    box("fork", "trunk", **settings)
    assert "has nothing new" in box("fork", "trunk", **settings).stdout
    (mine / "layers.py").write_text("SCALE = 2")
    assert "1 new point" in box("fork", "trunk", DRY_RUN=1, **settings).stderr


def test_what_cannot_be_forked_is_refused_with_nothing_queued(box, text):
    other = prepare(text, box.folder / "other", "--train-tokens=20000", "--val-tokens=4000")
    assert "no independent seeds" in box.refuses("fork", "trunk", SWEEP="seed=1,2")
    assert "takes over every weight" in box.refuses("fork", "trunk", "--", "--gate-lr=0")
    assert "the train data differs" in box.refuses("fork", "trunk", DATA_DIR=other)
    assert "takes no RECIPE=slow" in box.refuses("fork", "trunk", RECIPE="slow")
    assert "takes no RECIPE=slow" in box.refuses("fork", "again", RECIPE="slow")
    box("fork", "again", RECIPE="tiny", DRY_RUN=1)  # as if it were still exported
    assert "takes no --recipe" in box.refuses("fork", "trunk", "--", "--recipe=slow")
    assert "must be a step from 1" in box.refuses("fork", "trunk", "--step", "1e3")
    assert "there is no run" in box.refuses("fork", "trunks")
    assert "fork trunk -- --num-epochs=30" in box.refuses("resume", "trunk", "--", "--num-epochs=30")


def test_a_diverged_run_is_rolled_back_by_the_command_that_status_offers(box):
    printed = box("fork", "trunk", "--step=2", "--", "--lr-multiplier=1e30", RUN_NAME="wild", ok=False).text
    assert "--lr-multiplier=5e+29" in printed and "fp32" not in printed.partition("is not finite")[2]
    (row,) = box.status("wild")
    assert metrics(box.runs / "wild")["not_finite"]["first"] in row["reason"]
    words = row["next"].removeprefix("bash submit.sh ").split()
    assert words[:2] == ["fork", "wild"]

    box(*words, "--lr-multiplier=0.8", RUN_NAME="tamed")
    assert losses(box.runs / "tamed") == losses(box.runs / "trunk")
    assert [branch["run"] for branch in metrics(box.runs / "tamed")["forked_from"]] == ["wild", "trunk"]


def test_a_queued_fork_has_its_parents_template_and_sbatch_args_and_keeps_to_its_step(tmp_path, data):
    template = tmp_path / "mine.j2"
    template.write_text('{% extends default_template %}{% block before %}{% include "part.j2" %}{% endblock %}')
    (tmp_path / "part.j2").write_text("echo my own line")
    with Slurm() as cluster:
        box = Box(tmp_path, BACKEND=None, NUM_GPUS=1, **cluster.env)
        shape = {"JOB_TEMPLATE": template, "SBATCH_ARGS": "-H --nice 7"}
        box("train_tiny", "--", *FLAGS, RUN_NAME="trunk", DATA_DIR=data, **shape)
        template.unlink()
        box("fork", "trunk", RUN_NAME="same")
        box("fork", "trunk", RUN_NAME="plain", JOB_TEMPLATE="", SBATCH_ARGS="")
        same, plain = ((box.runs / name / "job.sbatch").read_text() for name in ("same", "plain"))
        assert "echo my own line" in same and "#SBATCH --nice=7" in same and "--hold" not in same
        assert "echo my own line" not in plain and "--nice" not in plain

        assert "--fork-step=5" in same

        cluster("scancel", box.status("trunk")[0]["job_id"])
        (row,) = box.wait("same")
        assert row["reason"] == f"it was to fork {box.runs}/trunk, which did not complete"
        assert row["next"] == "resume that run, then bash submit.sh resume same"

        box("train_tiny", "--", *FLAGS, "--no-keep-before-decay", RUN_NAME="flat", DATA_DIR=data, SBATCH_ARGS="--hold")
        box("fork", "flat", "--", "--max-train-steps=10", RUN_NAME="longer")
        box("cancel", "flat")
        assert "was to fork flat at its end, and that run has not completed" in box.refuses("resume", "longer")


def test_clean_leaves_the_checkpoints_that_were_asked_for(box):
    """This comes after the tests that fork the trunk."""
    assert "--also kept" in box("clean", "trunk", "--yes").stdout and steps_in(box.runs / "trunk") == [2]
    box("clean", "trunk", "two", "--yes", "--also=kept")
    assert steps_in(box.runs / "trunk") == [] and not list(box.runs.glob("two/parent/checkpoints/*"))


def test_a_change_in_a_module_that_the_trainer_imports_is_other_code(tmp_path, data):
    box = Box(tmp_path, DATA_DIR=data, SELF_CHECK=0, TORCHRUN=0)
    mine = write_copy(tmp_path / "project/my_gpt.py", ("import numpy as np\n", "import numpy as np\nimport knobs\n"))
    (tmp_path / "project/knobs.py").write_text("SCALE = 1.0\n")
    box("train_tiny", "--", *FLAGS, RUN_NAME="trunk", TRAINER=mine)
    assert "another trainer" not in box("fork", "trunk", "--step=5", TRAINER=mine, DRY_RUN=1).text

    (tmp_path / "project/knobs.py").write_text("SCALE = 0.5\n")
    box("fork", "trunk", "--step=5", RUN_NAME="as_it_was")
    box("fork", "trunk", "--step=5", RUN_NAME="changed", TRAINER=mine)
    assert not metrics(box.runs / "as_it_was")["forked_from"][0]["other_code"]
    assert metrics(box.runs / "changed")["forked_from"][0]["other_code"]
