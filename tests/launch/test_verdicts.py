"""No verdict is better than the runs that it rests on: dead seeds, one point of a sweep, and a sweep's best point."""

import json

import pytest
from support import metrics
from support.trained import SHORT, run_here
from support.trainers import config, world_for
from support.written_runs import OLD_TRAINER, edit, write_point, write_record, write_run, write_sweep

import train_gpt as gpt
from harness.errors import NotFinite
from launch.analysis import models
from launch.config import sites
from launch.errors import UserError
from launch.runtime import attempts

BASE = {1: 3.300, 2: 3.310, 3: 3.290, 4: 3.305}
BETTER = {1: 3.200, 2: 3.211, 3: 3.189, 4: 3.204}
OLDER_MESSAGE = "the weights are not finite at step 8, so they are not saved: lower --lr-multiplier"


def dies(outcome="failed", **said):
    def kill(real, folder, seed):
        write_point(real, folder, 3.0, seed=seed, dropout=0.2, outcome=outcome, metrics={"status": outcome} | said)

    return kill


def dies_before_its_first_step(real, folder, seed):
    dies()(real, folder, seed)
    for name in ("config.json", "metrics.json", "history.jsonl"):
        (folder / name).unlink()


DEATHS = {
    "diverged": (dies(cause="not_finite", error="in words that nobody foresaw"), "diverged"),
    "diverged under an older release": (dies(schema_version=2, error=OLDER_MESSAGE), "diverged"),
    "only its words say so": (dies(cause="refused", error="/data/this is not finite/val.bin is gone"), "incomplete"),
    "out of memory": (dies(cause="gpu_memory"), "incomplete"),
    "cancelled": (dies("cancelled"), "incomplete"),
    "before it recorded its precision": (dies(paths=[], mg_groups=[]), "incomplete"),
    "before it recorded anything": (dies_before_its_first_step, "incomplete"),
}


@pytest.fixture
def runs(box, real):
    write_sweep(real, box.runs / "base", BASE)
    write_sweep(real, box.runs / "idea", BETTER, dropout=0.2)
    return box.runs


@pytest.mark.parametrize("death", DEATHS)
def test_an_arm_with_dead_seeds_never_wins_and_the_draft_names_them(command, real, runs, unchecked, death):
    kill, outcome = DEATHS[death]
    for seed in (3, 4):
        kill(real, runs / f"idea/seed={seed}", seed)
    (arm,) = command("compare", "base", "idea", "--json")["arms"]
    assert (arm["outcome"], arm["missing"]) == (outcome, ["idea/seed=3", "idea/seed=4"])
    assert arm["p_value"] < 0.05 and "2 of 4 runs" in arm["verdict"] and "better" not in arm["verdict"]
    (arm,) = command("compare", "idea", "base", "--json")["arms"]
    assert arm["outcome"] == "unclear" and "the baseline has no result from 2 of 4 runs" in arm["verdict"]

    command("export", "idea", "--slowrun", runs / "entry", "--baseline", "base")
    draft = (runs / "entry/pull_request.md").read_text()
    assert "Over 2 of 4 seeds" in draft and "`idea/seed=3` is left out: " in draft and "better" not in draft


@pytest.mark.parametrize(
    ("death", "has_diverged"),
    [("diverged", True), ("diverged under an older release", True), ("only its words say so", False)],
)
def test_status_goes_by_the_cause_and_not_by_the_words(command, real, runs, death, has_diverged):
    kill, _ = DEATHS[death]
    kill(real, runs / "idea/seed=1", 1)
    (row,) = command("status", "idea/seed=1", "--json")
    assert ("--lr-multiplier" in row["next"]) == has_diverged


def test_one_survivor_is_not_passed_off_as_the_only_run(command, real, runs, unchecked):
    for seed in (2, 3, 4):
        dies_before_its_first_step(real, runs / f"idea/seed={seed}", seed)
    command("export", "idea", "--slowrun", runs / "entry")
    assert "Over 1 of 4 seeds: mean 3.2000\n" in (runs / "entry/pull_request.md").read_text()
    assert len(command("report", "idea", "--json")["arms"][0]["missing"]) == 3


@pytest.mark.parametrize(("cause", "outcome"), [("gpu_memory", "better"), ("not_finite", "diverged")])
def test_a_second_run_of_a_seed_makes_up_for_a_crash_but_not_for_divergence(command, real, runs, cause, outcome):
    dies(cause=cause)(real, runs / "idea/seed=4", 4)
    write_run(real, runs / "again", BETTER[4], seed=4, dropout=0.2)
    assert command("compare", "base", "idea", "again", "--json")["arms"][0]["outcome"] == outcome


def test_seeds_that_failed_and_were_saved_by_another_precision_still_count_against_their_arm(command, real, runs):
    (plain,) = metrics(real)["paths"]
    for seed in (3, 4):
        edit(runs / f"idea/seed={seed}/metrics.json", paths=[plain | {"precision": "fp16"}, plain])
        attempts.add(runs / f"idea/seed={seed}", job="0", submission=0, event="end", outcome="failed")
    first, _ = command("compare", "base", "idea", "--json")["arms"]
    assert first["outcome"] == "incomplete" and "resumed with other settings" in first["verdict"]


def test_a_separate_run_that_died_at_its_start_counts_against_the_runs_that_were_submitted_like_it(command, real, box):
    write_sweep(real, box.runs / "base", BASE)
    for seed, loss in BETTER.items():
        folder = write_run(real, box.runs / f"idea{seed}", loss, seed=seed, dropout=0.2)
        edit(folder / "run.json", flags=["--dropout=0.2", f"--seed={seed}"])
    dies_before_its_first_step(real, folder, 4)
    (arm,) = command("compare", "base", *(f"idea{seed}" for seed in BETTER), "--json")["arms"]
    assert (arm["outcome"], arm["missing"]) == ("incomplete", ["idea4"])


def test_a_fork_that_never_started_counts_against_the_forks_of_the_other_seeds(command, real, box):
    write_sweep(real, box.runs / "base", BASE)
    for seed, loss in BETTER.items():
        folder = write_run(real, box.runs / f"idea{seed}", loss, seed=seed, dropout=0.2)
        (folder / "recipe.toml").write_text(f"dropout = 0.1\nseed = {seed}\n")
        settings = {"FORK_FROM": str(box.runs / f"base/seed={seed}")} | ({"FORK_STEP": "5"} if seed < 4 else {})
        edit(folder / "run.json", flags=["--dropout=0.2", f"--recipe={folder}/recipe.toml"], settings=settings)
    dies_before_its_first_step(real, folder, 4)
    (arm,) = command("compare", "base", *(f"idea{seed}" for seed in BETTER), "--json")["arms"]
    assert (arm["outcome"], arm["missing"]) == ("incomplete", ["idea4"])


def test_the_draft_counts_the_seeds_of_a_sweep_files_later_submissions(command, real, box, unchecked):
    file = box.folder / "ideas.toml"
    for name, seeds in (("first", (1, 2)), ("later", (3, 4))):
        folder = write_sweep(real, box.runs / name, {seed: BETTER[seed] for seed in seeds}, dropout=0.2)
        swept = [{"folder": f"seed={seed}", "arm": "idea", "flags": [f"--seed={seed}"]} for seed in seeds]
        edit(folder / "run.json", swept=swept, settings={"SWEEP": str(file)})
    dies(cause="not_finite")(real, folder / "seed=4", 4)
    command("export", f"{file}/idea", "--slowrun", box.folder / "entry")
    draft = (box.folder / "entry/pull_request.md").read_text()
    assert "Over 3 of 4 seeds" in draft and "`later/seed=4` is left out: diverged" in draft


@pytest.mark.parametrize(("spacing", "outcome"), [(1, "unclear"), (2, "better")])
def test_ensembles_that_share_chains_are_no_independent_seeds(command, real, box, spacing, outcome):
    chains = ["chain_0", "chain_1"]
    stages = [{"name": "chains", "points": chains}, {"name": "ensemble", "points": [""]}]
    for name, losses, dropout in (("base", BASE, 0.1), ("idea", BETTER, 0.2)):
        for seed, loss in losses.items():
            options = {"seed": spacing * seed, "dropout": dropout, "metrics": {"ensemble_members": 4}}
            folder = write_run(real, box.runs / f"{name}{seed}", loss, **options)
            edit(folder / "run.json", stages=[stage | {"trains": True} for stage in stages])
    (arm,) = command("compare", *sorted(path.name for path in box.runs.iterdir()), "--json")["arms"]
    assert arm["outcome"] == outcome and arm["p_value"] < 0.05


@pytest.mark.parametrize(("shift", "outcome"), [(0.004, "better"), (2, "unclear")])
def test_repeats_of_a_seed_that_are_far_apart_get_no_verdict(command, real, runs, shift, outcome):
    write_sweep(real, runs / "again", {seed: loss + shift for seed, loss in BETTER.items()}, dropout=0.2)
    (arm,) = command("compare", "base", "idea", "again", "--json")["arms"]
    assert arm["outcome"] == outcome and ("no run records" in arm["verdict"]) == (outcome == "unclear")


def test_report_marks_a_run_on_faulty_data(command, runs):
    path = runs / "idea/seed=3/config.json"
    edit(path, data=json.loads(path.read_text())["data"] | {"warnings": ["its validation text is trained on"]})
    assert "idea/seed=3: its data is faulty" in command("report", "idea", "--json")["notes"][0]


@pytest.mark.slow
def test_the_trainer_names_the_cause_when_only_its_weights_are_not_finite(command, box, data):
    class Poisoned(gpt.Trainer):
        def save(self):
            self.model.head.data[0, 0] = float("inf")
            super().save()

    cfg = config(*SHORT, "--max-train-steps=1", "--mg-groups=2", f"--input-bin={data}", f"--run-dir={box.runs}/run")
    with pytest.raises(NotFinite):
        run_here(Poisoned(cfg, world_for(gpt)))
    assert metrics(box.runs / "run")["cause"] == "not_finite"
    assert command("report", "--json")["runs"][0]["state"] == "diverged"


def test_verify_speaks_only_of_the_point_that_it_was_given(command, real, box):
    """Another program's weights are not loaded, so this takes no time."""
    for seed in (1, 2):
        write_point(real, box.runs / f"grid/seed={seed}", metrics(real)["val_loss"], OLD_TRAINER)
        (box.runs / f"grid/seed={seed}/config.json").unlink()
    dies()(real, box.runs / "grid/seed=2", 2)
    stage = {"name": "job", "points": ["seed=1", "seed=2"], "trains": True, "foreign": True}
    edit(write_record(box.runs / "grid", stage["points"], OLD_TRAINER) / "run.json", stages=[stage])
    assert command("verify", "grid/seed=1").splitlines()[-1] == "grid/seed=1 is verified"
    assert command("verify", "grid/seed=1", "--json")["run"] == "grid/seed=1"
    assert command("verify", "grid", code=1).splitlines()[-1] == "grid is NOT verified"


def test_a_sweep_stands_for_the_best_weights_of_a_sound_finished_point(command, real, runs):
    dies(cause="not_finite")(real, runs / "idea/seed=1", 1)
    write_point(real, runs / "idea/seed=2", 0.1, seed=2, verdict={"outcome": "skipped"})
    edit(runs / "idea/seed=3/metrics.json", val_loss=3.5)  # its score is a mixture's
    assert models.find(sites.resolve()[0], "idea").path == runs / "idea/seed=4"


@pytest.mark.parametrize(("words", "name"), [(["train"], "INIT_FROM"), (["eval"], "MODEL"), (["sample", "idea"], "")])
def test_a_sweep_over_validation_data_has_no_best_point(command, runs, monkeypatch, words, name):
    path = runs / "idea/seed=3/config.json"
    facts = json.loads(path.read_text())["data"]
    facts["surveys"]["val"]["sha256"] = "f" * 64
    edit(path, data=facts)
    if name:
        monkeypatch.setenv(name, "idea")
    with pytest.raises(UserError, match="different validation tokens.* such as idea/seed=1 or idea/seed=3"):
        command(*words)
    assert {path.name for path in runs.iterdir()} == {"base", "idea"}
