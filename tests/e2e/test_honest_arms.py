"""Runs are one arm only if they are alike, and a verdict rests only on seeds that are independent."""

import json
import math

import pytest
from support import BRIEF, metrics
from support.fine_tuned import fine_tune_here
from support.trained import train_here
from support.trainers import after, write_copy

pytestmark = pytest.mark.slow

QUICK = ["--max-train-steps=8", "--mg-every=0"]
SEEDS = (1, 2, 3)


def test_fine_tunings_get_a_verdict_only_from_a_source_for_each_seed(box, command, data):
    for seed in SEEDS:
        for name, rate in (("slow", 0.1), ("fast", 2)):
            source = train_here(data, box.runs / f"{name}{seed}", *QUICK, f"--seed={seed}", f"--lr-multiplier={rate}")
            fine_tune_here(source, data, box.runs / f"own_{name}{seed}", *QUICK, "--lr-multiplier=0.1")
            flags = [*QUICK, "--lr-multiplier=0.1", f"--seed={seed}"]
            fine_tune_here(box.runs / f"{name}1", data, box.runs / f"one_{name}{seed}", *flags)
            for kind in ("own", "one"):
                middle = box.runs / f"{kind}_{name}{seed}"
                fine_tune_here(middle, data, box.runs / f"after_{kind}_{name}{seed}", *QUICK, "--lr-multiplier=0.1")

    def compared(kind):
        runs = [f"{kind}_{name}{seed}" for name in ("slow", "fast") for seed in SEEDS]
        (arm,) = command("compare", *runs, "--json")["arms"]
        assert arm["pairs"] == 3 and arm["p_value"] < 0.05
        return arm

    assert compared("own")["outcome"] == compared("after_own")["outcome"] == "better"
    for shared in (compared("one"), compared("after_one")):
        assert shared["outcome"] == "unclear" and "share one source" in shared["verdict"]


def test_a_stage_that_does_nothing_to_the_luckiest_seed_is_not_better_than_all_seeds(box, command, data):
    seeds = range(1, 9)
    bases = [train_here(data, box.runs / f"base{seed}", *QUICK, f"--seed={seed}") for seed in seeds]
    luckiest = min(bases, key=lambda run: metrics(run)["val_loss"])
    for seed in seeds:
        flags = ["--max-train-steps=2", "--init-lr-factor=0.001", f"--seed={seed}"]
        fine_tune_here(luckiest, data, box.runs / f"tuned{seed}", *flags)
    (arm,) = command("compare", *(f"{name}{seed}" for name in ("base", "tuned") for seed in seeds), "--json")["arms"]
    assert arm["p_value"] < 0.05 and arm["outcome"] == "unclear" and "share one source" in arm["verdict"]


@pytest.mark.parametrize("start", ["INIT_FROM", "FORK_FROM"])
def test_a_seed_that_diverged_at_an_earlier_stage_is_missed_in_the_next(start, box, command, data):
    flags = ["--", *BRIEF, "--max-train-steps=2"]
    box("train_tiny", *flags, SWEEP="lr-multiplier=0.1,2 seed=1,2,3", DATA_DIR=data, RUN_NAME="first")
    points = sorted(box.runs.glob("first/lr*"))
    (points[-1] / "metrics.json").write_text(json.dumps(metrics(points[-1]) | {"val_loss": math.inf}))

    def go_on(name, sources, *flags):
        for number, source in enumerate(sources):
            box("train", "--", *flags, "--device=cpu", DATA_DIR=data, RUN_NAME=f"{name}{number}", **{start: source})
        return [f"{name}{number}" for number in range(len(sources))]

    second = go_on("second", points[1:-1], "--max-train-steps=4")
    for names in (second, go_on("third", second, "--max-train-steps=6")):
        compared = command("compare", *names, "--json")
        (arm,) = compared["arms"]
        assert (arm["outcome"], arm["missing"]) == ("diverged", [f"first/{points[-1].name}"])
        assert not compared["baseline"]["missing"]

    of_the_same_survivors = [*second[2:], *go_on("other", points[3:-1], "--max-train-steps=5")]
    (arm,) = command("compare", *of_the_same_survivors, "--json")["arms"]
    assert not arm["missing"]


def test_a_fine_tuning_that_died_before_it_began_is_missed_in_its_arm(box, command, data):
    box("train_tiny", "--", *BRIEF, "--max-train-steps=2", SWEEP="seed=1,2,3", DATA_DIR=data, RUN_NAME="source")
    names = []
    for name, factor in (("base", 0.01), ("idea", 1)):
        for seed in SEEDS:
            names.append(f"{name}{seed}")
            flags = ["--max-train-steps=4", "--device=cpu", f"--init-lr-factor={factor}"]
            box("train", "--", *flags, INIT_FROM=f"source/seed={seed}", DATA_DIR=data, RUN_NAME=names[-1])
    for record in ("metrics.json", "config.json"):
        (box.runs / "idea3" / record).unlink()
    (arm,) = command("compare", *names, "--json")["arms"]
    assert (arm["outcome"], arm["missing"]) == ("incomplete", ["idea3"])


def test_a_fine_tuning_starts_from_its_sources_loss_whatever_an_edit_schedules(box, data, tmp_path):
    edits = [
        after("    step: int = 0  # how many steps came before this one", "gain: float = 1.0"),
        after("            x = embedded", "x = x + (1 - phase.gain) * F.pad(embedded[:, :-1], (0, 0, 1, 0))"),
        ("            step=step,\n", "            step=step,\n            gain=np.float32(step < 2),\n"),
    ]
    copy = write_copy(tmp_path / "my.py", *edits)
    box("train_tiny", "--", *BRIEF, *QUICK, "--lr-multiplier=4", TRAINER=copy, DATA_DIR=data, RUN_NAME="base")
    box("train", "--", *QUICK, "--device=cpu", INIT_FROM="base", DATA_DIR=data, RUN_NAME="tuned")
    assert metrics(box.runs / "tuned")["initial_val_loss"] == pytest.approx(metrics(box.runs / "base")["val_loss"])


def test_ensembles_differ_by_their_chains_kernels_and_each_chain_has_its_own_seed(box, command, data):
    flags = [*BRIEF, "--num-epochs=2", "--cycle-epochs=1", "--max-train-steps=2", "--precision=bf16", "--seed=7"]
    box("train_unlimited", "--", *flags, CHAINS=2, DATA_DIR=data, RUN_NAME="plain")
    box("train_unlimited", "--", *flags, "--fp8-layers", CHAINS=2, DATA_DIR=data, RUN_NAME="fp8")
    (arm,) = command("compare", "plain", "fp8", "--json")["arms"]
    assert arm["changes"] == {"fp8_layers": [False, True]}
    seeds = [arm["seeds"] for arm in command("report", "plain", "--json")["arms"]]
    assert sorted(seeds) == [[7], [7, 8]]
    flops = {run["run"]: run["flops"] for run in command("report", "plain", "--json")["runs"]}
    assert flops["plain"] == flops["plain/chain_0"] + flops["plain/chain_1"]


def test_an_edited_sweep_file_is_not_compared_with_its_outdated_baseline(box, command, data):
    file = box.folder / "ideas.toml"
    baseline, idea = "[arms.baseline]\n", "[arms.idea]\ndropout = 0.3\n"
    box.env |= {"DATA_DIR": data, "TORCHRUN": 0}
    file.write_text(f"max-train-steps = 2\n{baseline}{idea}")
    box("train_tiny", "--", *BRIEF, SWEEP=file, RUN_NAME="short")
    file.write_text(f"max-train-steps = 2\n{idea}{baseline}")
    assert command("compare", file, "--json")["baseline"]["name"] == "short/idea"

    box("train_tiny", "--", *BRIEF, "--seed=2", SWEEP=file, RUN_NAME="second_seed")
    assert len(command("compare", file, "--json")["baseline"]["seeds"]) == 2

    file.write_text(f"max-train-steps = [4]\n{baseline}{idea}")
    box("train_tiny", "--", *BRIEF, SWEEP=file, RUN_NAME="long")
    newer = "long/baseline_max-train-steps=4"
    for words in ([file], ["baseline", file], [f"{file}/baseline"]):
        message = box.refuses("compare", *words)
        assert f"may be short/baseline or {newer}" in message and f"compare {newer} {file}`" in message
    (arm,) = command("compare", "long", "--json")["arms"]
    assert list(arm["changes"]) == ["dropout"]
    assert command("compare", newer, file, "--json")["baseline"]["name"] == newer

    file.write_text(f"max-train-steps = 4\n[arms.not_yet_run]\n{idea}")
    assert "has an arm not_yet_run" in box.refuses("compare", file)


def test_forks_that_change_the_precision_at_other_steps_are_other_arms(box, command, data):
    kept = ["--precision=fp32", "--keep-checkpoints-at=2,6"]
    box("train_tiny", "--", *BRIEF, *QUICK, *kept, DATA_DIR=data, RUN_NAME="trunk")
    box("fork", "trunk", "--", "--precision=bf16", SWEEP="fork-step=2,6", RUN_NAME="late")
    arms = command("compare", "trunk", "late", "--json")["arms"]
    assert [arm["changes"]["before the fork"][1] for arm in arms] == [f"precision=fp32 until step {n}" for n in (2, 6)]


def test_a_folder_for_snapshots_is_taken_before_the_first_one_is_written(box, data, tmp_path):
    flags = [*QUICK, "--average=probabilities", f"--logit-avg-dir={tmp_path}/members"]
    train_here(data, tmp_path / "first", *flags, stop_at=1)
    assert not list((tmp_path / "members").glob("step_*"))
    assert "is for another run's snapshots" in box.refuses("train_tiny", "--", *BRIEF, *flags, DATA_DIR=data)
    assert metrics(train_here(data, tmp_path / "first", *flags))["status"] == "completed"


def test_an_idea_is_not_compared_with_a_baseline_from_before_its_tuning(box, command, data):
    file = box.folder / "tuned.toml"
    box.env |= {"DATA_DIR": data, "TORCHRUN": 0}
    for name, rate in (("low", 0.001), ("high", 0.01)):
        (box.folder / f"{name}.toml").write_text(f"head_lr = {rate}")
    file.write_text("max-train-steps = 2\nrecipe = ['low.toml', 'high.toml']\n[arms.base]")
    box("train_tiny", "--", *BRIEF, SWEEP=file, RUN_NAME="tuning")
    assert command("compare", file, "--json")["baseline"]["name"] == "tuning/base_recipe=low.toml"

    file.write_text("max-train-steps = 2\nrecipe = 'high.toml'\n[arms.base]\n[arms.idea]\ndropout = 0.3")
    box("train_tiny", "--", *BRIEF, SWEEP=file, RUN_NAME="idea")
    tuned = "tuning/base_recipe=high.toml"
    assert f"compare {tuned} {file}`" in box.refuses("compare", file)
    for words in ([tuned, file], [f"{file}/base_recipe=high.toml"]):
        changes = {arm["name"]: list(arm["changes"]) for arm in command("compare", *words, "--json")["arms"]}
        assert changes["idea/idea"] == ["dropout"]


def test_nor_with_one_from_before_a_winner_was_adopted(box, command, data):
    file = box.folder / "adopted.toml"
    box.env |= {"DATA_DIR": data, "TORCHRUN": 0}
    file.write_text("max-train-steps = 2\nhead-lr = 0.001\n[arms.base]\n[arms.faster]\nhead-lr = 0.01")
    box("train_tiny", "--", *BRIEF, SWEEP=file, RUN_NAME="one")
    file.write_text("max-train-steps = 2\nhead-lr = 0.01\n[arms.base]\n[arms.idea]\ndropout = 0.3")
    assert "1 skipped" in box("train_tiny", "--", *BRIEF, SWEEP=file, RUN_NAME="two").stdout
    for words in ([file], [f"{file}/base", f"{file}/idea"]):
        assert "may be one/base or one/faster" in box.refuses("compare", *words)
    (arm,) = command("compare", "one/faster", f"{file}/idea", "--json")["arms"]
    assert list(arm["changes"]) == ["dropout"]
