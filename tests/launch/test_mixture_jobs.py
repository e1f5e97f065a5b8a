"""Weighted mixtures by the user's route. tests/train/test_mixtures.py has the trainer's side."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT, SMALL, Box, history, metrics
from support.token_sets import random_documents, write_set

from harness.trained_on import training_record
from launch.backends.ssh import host_data
from launch.plan import ExtraSet, Stage, TrainingData
from launch.record import load
from launch.runs.inputs import inputs_of

QUICK = [*SMALL, "--max-train-steps=10", "--mg-every=0", "--swa-epochs=0", "--device=cpu"]
LEAK = "also in the training tokens of another set"


def documented(command):
    """The flags of the command in the guide that has these words."""
    page = (ROOT / "docs/guides/mixtures.md").read_text().replace("\\\n", "")
    (line,) = [line for line in page.splitlines() if line.startswith("    ") and command in line]
    return shlex.split(line.partition(" -- ")[2])


@pytest.fixture
def box(tmp_path):
    for seed, name in enumerate(("web", "code", "math")):
        write_set(tmp_path / "data" / name, random_documents(600 // 3**seed, seed), random_documents(30, 9 + seed))
    return Box(tmp_path, DATA_DIR=tmp_path / "data/web", TORCHRUN=0, RECIPE="cpu", WAIT=1)


@pytest.mark.slow
def test_the_guides_run_and_its_fork_are_summarised_verified_and_compared(box, command):
    summary = box("train", "--", *documented("submit.sh train -- --extra-data"), *QUICK, RUN_NAME="mixed").text
    assert re.search(r"mixture +web: 70% of the rows; 3,584 tokens, which are 0\.\d+ epochs of its [\d,]+\n", summary)
    assert re.search(r"mixture +code: 20% of the rows; 1,024 tokens", summary)
    assert {"val/loss", "val/code/loss", "val/math/loss"} <= history(box.runs / "mixed")[-1].keys()
    assert str(box.folder / "data/math") in set(inputs_of(load(box.runs / "mixed")))

    elsewhere = box.folder / "data"  # the fork must find the sets from any folder
    summary = box(
        "fork", "mixed", "--", *documented("submit.sh fork"), RUN_NAME="decay", RECIPE=None, cwd=elsewhere
    ).text
    assert re.search(r"mixture +code: 20% of the rows, and 30% in the decay", summary)
    assert metrics(box.runs / "decay")["extra_val_losses"] != metrics(box.runs / "mixed")["extra_val_losses"]

    command("verify", "decay")
    compared = command("compare", "mixed", "decay")
    assert "not comparable" not in compared and "0.4:0.3:0.3" in compared
    assert len(re.findall(r"last val_loss on code", compared)) == 2


@pytest.fixture
def with_a_leaking_set(box):
    """The flags of a run with a second set, whose training text is the first one's validation text."""
    write_set(box.folder / "data/leaking", random_documents(30, 9) * 3, random_documents(30, 20))
    return ["--extra-data=data/leaking", *QUICK]


@pytest.mark.slow
def test_a_fork_may_keep_a_leaking_set_at_weight_0(box, command, with_a_leaking_set):
    box("train", "--", *with_a_leaking_set, "--data-weights=1:0", RUN_NAME="trunk")
    assert LEAK in box.refuses("fork", "trunk", "--", "--decay-weights=1:1", RECIPE=None)
    box("fork", "trunk", "--", "--max-train-steps=12", RUN_NAME="longer", RECIPE=None)
    command("verify", "longer")
    assert len(training_record(box.runs / "longer")) == 1  # by which `eval` and a fine-tuning go


@pytest.mark.slow
def test_a_fork_cannot_drop_a_leaking_set_that_an_ancestor_trained_on(box, with_a_leaking_set):
    box("train", "--", *with_a_leaking_set, "--data-weights=1:1", "--allow-bad-data", RUN_NAME="trunk")
    dropped = ["--data-weights=1:0", "--max-train-steps=14"]
    assert LEAK in box.refuses("fork", "trunk", "--", *dropped, "--no-allow-bad-data", RECIPE=None)
    box("fork", "trunk", "--", *dropped, RUN_NAME="child", RECIPE=None)
    assert len(training_record(box.runs / "child")) == 2
    assert LEAK in box.refuses("fork", "child", "--", "--max-train-steps=18", "--no-allow-bad-data", RECIPE=None)


@pytest.mark.slow
def test_a_sweep_over_weights_waits_for_a_set_that_is_being_prepared(box, text):
    flags = ["--extra-data=data/code,late=data/later", *QUICK]
    assert "no token files at" in box.refuses("train", "--", *flags, "--data-weights=1:1:1")
    (box.folder / "mix.toml").write_text(f"""
        [settings]
        DATA_DIR = {json.dumps(str(box.folder / "data/web"))}
        [steps.late]
        job = "prepare_data"
        DATA_DIR = "{{folder}}/late"
        DATA_SOURCE = "{text}"
        TOKENIZER = "bytes"
        TRAIN_TOKENS = 9000
        VAL_TOKENS = 900
        [steps.train]
        job = "train"
        RECIPE = "cpu"
        SWEEP = "data-weights=3:1,1:1"
        flags = {json.dumps(["--extra-data={late}", *QUICK])}
    """)
    summary = box("mix.toml", RUN_NAME="both", RECIPE=None).text
    assert re.search(r"late: 25 to 50% of the rows; 1,280 to 2,560 tokens", summary)
    points = sorted(box.runs.glob("both.train/data-weights*"))
    assert [metrics(point)["extra_val_losses"].keys() for point in points] == [{"late"}] * 2


def test_an_ssh_host_gets_a_copy_of_each_set(box):
    def files(name):
        return sorted(map(str, (box.folder / "data" / name).glob("*.npy")))

    extra = [ExtraSet(name, str(box.folder / "data" / name), files(name)) for name in ("code", "math")]
    extra.append(ExtraSet("far", "s3://bucket/far", ["s3://bucket/far/train.bin"]))
    data = TrainingData(str(box.folder / "data/web"), "", files("web"), [], "fingerprint", extra)
    plan = SimpleNamespace(data=data, folder=Path("/runs/run"))
    copies = [f"/runs/run/../../data/{copy.name}" for copy in host_data.data_folders(plan).values()]
    assert len(set(copies)) == 3
    stage = host_data.reading_the_copies(plan, Stage("job", None, ["trainer.py", "--extra-data=here"], plan.folder))
    assert stage.program[1:] == [
        f"--input-bin={copies[0]}",
        f"--extra-data=code={copies[1]},math={copies[2]},far=s3://bucket/far",
    ]
