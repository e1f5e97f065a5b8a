"""The job train_nanochat, and the commands that must serve the second trainer as they do the first."""

import json
import shutil
import sys

import pytest
from support import ROOT, Box, history, losses, metrics, run
from support.token_sets import noisy_conversations, write_conversations
from support.trainers import write_copy
from support.written_runs import edit, write_record

from harness.files import read_tensors

pytestmark = pytest.mark.slow

NANOCHAT = ROOT / "train/train_nanochat.py"
SHAPE = ["--aspect-ratio=16", "--head-dim=16", "--seq-len=64", "--short-window=16", "--total-batch-size=512"]
BRIEF = [*SHAPE, "--num-iterations=12", "--warmup-steps=2", "--warmdown-ratio=0.5", "--eval-tokens=1024"]
FOUR_LAYERS = [*BRIEF, "--depth=4"]


@pytest.fixture(scope="module")
def user(tmp_path_factory, data):
    """Who has trained `base`, with a checkpoint kept at step 6."""
    box = Box(tmp_path_factory.mktemp("nanochat"), DATA_DIR=data)
    box("train_nanochat", "--", *FOUR_LAYERS, RUN_NAME="base")
    return box


def weights_of(folder):
    return read_tensors(folder / "model.safetensors")[0]


def test_a_dry_run_describes_depth_24_before_there_is_data(tmp_path):
    box = Box(tmp_path, DATA_DIR=tmp_path / "none", BACKEND="slurm", SITE="idun", SLURM_ACCOUNT="lab")
    flags = ["--depth", "24", "--vocab-size", "32768", "--target-param-data-ratio=8", "--fp8"]
    said = box("train_nanochat", "--", *flags, DRY_RUN=1, GPU_TYPE="h100", NUM_GPUS=8).stderr
    assert "1,384,122,122 parameters, 4,775,225,616 FLOPs per token" in said and "5,568 steps" in said
    assert "GB per GPU in bf16" in said and "h of training" in said


def test_the_shipped_trainer_needs_no_self_check_and_is_verified(user):
    assert "base is verified" in user("verify", "base").stdout
    assert not (user.runs / "base/self_check.json").exists()
    rows = history(user.runs / "base")
    first_steps = sum(512 / row["train/tokens_per_second"] for row in rows[:11])
    assert metrics(user.runs / "base")["first_steps_seconds"] == pytest.approx(first_steps)


def test_a_run_that_is_resumed_has_the_same_bits(user):
    user("train_nanochat", "--", *FOUR_LAYERS, "--time-budget=1e-9", RUN_NAME="resumed")
    assert len(history(user.runs / "resumed")) == 1
    user("resume", "resumed", "--", "--time-budget=0")
    assert losses(user.runs / "resumed") == losses(user.runs / "base")
    ours, unbroken = weights_of(user.runs / "resumed"), weights_of(user.runs / "base")
    assert all(ours[name].equal(unbroken[name]) for name in unbroken)


def test_a_fork_on_three_ranks_differs_only_by_rounding(user):
    user("fork", "base", "--", "--device=cpu", RUN_NAME="three", NUM_GPUS=3)
    result = metrics(user.runs / "three")
    assert result["forked_from"][0]["step"] == 6 and result["world_size"] == 3
    assert losses(user.runs / "three") == pytest.approx(losses(user.runs / "base"), abs=1e-5)
    assert result["val_loss"] == pytest.approx(metrics(user.runs / "base")["val_loss"], abs=1e-5)
    assert "the weights depend on it" in user.refuses("fork", "base", "--", "--depth=2")


def test_a_fork_of_a_chat_model_names_its_missing_data(user, tmp_path):
    chats = write_conversations(tmp_path / "chats", noisy_conversations(200, 1), noisy_conversations(20, 2))
    user(
        "train",
        "--",
        "--num-iterations=4",
        "--keep-checkpoints-at=2",
        INIT_FROM="base",
        DATA_DIR=chats,
        RUN_NAME="chat",
    )
    assert "no token files at" in user.refuses("fork", "chat", "--", "--lr-multiplier=0.1", DATA_DIR=tmp_path / "none")


def test_sweeps_over_the_depth_are_compared_as_arms(user):
    user("train_nanochat", "--", *BRIEF, SWEEP="depth=1,2", RUN_NAME="depths")
    arms = json.loads(user("report", "depths", "--json").stdout)["arms"]
    assert [arm["name"] for arm in arms] == ["depths/depth=1", "depths/depth=2"]
    assert "depth" in user("compare", "base", "depths").stdout


def test_an_edited_copy_is_checked_and_trained(user):
    copy = write_copy(user.folder / "mine/my_chat.py", ("positive * positive", "positive"), original=NANOCHAT)
    said = user("train_nanochat", "--", *FOUR_LAYERS, TRAINER=copy, RUN_NAME="relu").text
    assert "a copy of train_nanochat.py" in said and "has passed its self-check" in said and "is behind" not in said
    assert metrics(user.runs / "relu")["val_loss"] != metrics(user.runs / "base")["val_loss"]
    assert "+        return self.linear(positive, self.w2)" in user("compare", "base", "relu").stdout


def test_a_copy_that_smears_the_next_token_is_refused(user):
    leak = ("F.pad(own[:, :-1], (0, 0, 1, 0))", "F.pad(own[:, 1:], (0, 0, 0, 1))")
    copy = write_copy(user.folder / "leaky/my_chat.py", leak, original=NANOCHAT)
    assert "fails its self-check" in user.refuses("train_nanochat", "--", *FOUR_LAYERS, TRAINER=copy)


def test_the_standalone_file_trains_as_the_job_does(user, data, tmp_path):
    user("export", "--standalone", tmp_path / "train.py", SHIPPED_TRAINER="nanochat")
    places = [f"--input-bin={data}", f"--run-dir={tmp_path / 'run'}"]
    run(sys.executable, "-I", "train.py", *FOUR_LAYERS, "--device=cpu", *places, cwd=tmp_path)
    assert losses(tmp_path / "run") == pytest.approx(losses(user.runs / "base"), abs=1e-5)


def test_the_benchmark_times_it(user):
    user("benchmark", "--", *FOUR_LAYERS, "--seconds=0.1", "--vocab-size=257", SHIPPED_TRAINER="nanochat", RUN_NAME="b")
    result = json.loads((user.runs / "b/benchmark.json").read_text())
    assert result["parameters"] == metrics(user.runs / "base")["parameter_count"] and result["tokens_per_second"] > 0


def test_what_is_only_for_the_other_trainer_is_refused(user, tmp_path):
    assert "not for a Slowrun track" in user.refuses("export", "base", "--slowrun", tmp_path / "entry")
    assert "chains are built on" in user.refuses("train_unlimited", SHIPPED_TRAINER="nanochat")
    assert "the recipe nanochat is for train_gpt.py" in user.refuses("train_nanochat", RECIPE="nanochat")
    other = write_copy(tmp_path / "my_gpt.py")
    assert "is a copy of train/train_gpt.py: unset TRAINER" in user.refuses("train_nanochat", TRAINER=other)


def write_evaluation(folder, model, core, **changes):
    found = {"schema_version": 1, "model": str(model), "model_metrics": {"val_loss": metrics(model)["val_loss"]}}
    found |= {"weights": "model.safetensors", "tasks": {}, "core": core}
    found |= dict.fromkeys(("mixture", "limit", "data", "val_loss", "bits_per_byte"))
    (write_record(folder, [""], trains=False) / "eval.json").write_text(json.dumps(found | changes))


def test_the_leaderboard_needs_h100s_and_a_core_score_above_gpt2s(user, box, command):
    model = shutil.copytree(user.runs / "base", box.runs / "base")

    def entry():
        return command("report", "base", "--json")["runs"][0]["nanochat"]

    assert entry()["missed"].keys() == {"hardware", "core"} and entry()["hours_from_record"] is None
    assert "eval -- --tasks core" in command("verify", "base", "--track", code=1)

    edit(model / "metrics.json", hardware=[["NVIDIA H100 80GB HBM3", 8]], train_seconds=5460, first_steps_seconds=60)
    write_evaluation(box.runs / "equal", model, 0.256525)
    write_evaluation(box.runs / "of_a_checkpoint", model, 0.3, weights="checkpoints/step_000000006/state.safetensors")
    assert entry()["missed"] == {"core": "its CORE score of 0.256525 does not exceed GPT-2's 0.256525"}

    write_evaluation(box.runs / "above", model, 0.26)
    assert "in 1.50 hours on its clock, and has a CORE score of 0.2600" in command("verify", "base", "--track=nanochat")
    assert "base 0.2600 1.50 h -0.15 h met" in " ".join(command("report", "base").split())

    edit(model / "metrics.json", hardware=[["NVIDIA H100 80GB HBM3", 8], ["NVIDIA H100 80GB HBM3", 16]])
    assert entry()["missed"].keys() == {"hardware"}
