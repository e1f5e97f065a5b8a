"""`compare` and `report`, on run folders that are written from one real run's files."""

import csv
import dataclasses
import io
import json
import shutil
from types import SimpleNamespace

import pytest
from support import history, metrics, run
from support.written_runs import (
    OLD_TRAINER,
    TRAINER,
    bundled,
    digest_of,
    edit,
    write_point,
    write_record,
    write_run,
    write_sweep,
)

import train_gpt as gpt
import train_nanochat
from harness.config import is_free
from launch.analysis.configs import NOT_COMPARED, compared_fields
from launch.errors import UserError
from launch.plan import Project
from launch.record import prepared_sha256
from launch.runs.code import provenance
from programs.chain_config import ChainConfig

BASE = {1: 3.300, 2: 3.310, 3: 3.290}
BETTER = {1: 3.290, 2: 3.301, 3: 3.279}
GELU = TRAINER.replace("silu", "gelu")


@pytest.fixture
def runs(box, real):
    write_sweep(real, box.runs / "base", BASE)
    return box.runs


def arms_of(command):
    return [arm["seeds"] for arm in command("report", "--all", "--json")["arms"]]


def test_compare_gives_the_paired_difference_the_verdict_and_a_page(box, real, runs):
    name = "<b>idea"
    secret = "hf_" + "a" * 34
    write_sweep(real, runs / name, BETTER, GELU + f'key = "{secret}"  # </pre>\n', dropout=0.2)
    said = box("compare", "base", name).stdout
    rows = [" ".join(line.split()) for line in said.splitlines()]
    assert rows[2].startswith(f"{name} 3 3.2900 3 -0.0100 -0.0125 to -0.0075 0.0033 ") and rows[2].endswith(" 3.00")
    assert f"{name} better than the baseline, by 0.0100" in rows and f"{name} dropout 0.1 0.2" in rows
    assert '+activation = "gelu"' in rows and "fp32, mask attention" in said
    page = (runs / "compare.html").read_text()
    assert "harness" not in said and "self-check" not in said and "#>" not in said
    assert page.count("<svg") == 6 and "<b>" not in page and page.count("</pre>") == 1 and secret not in page + said


def test_json_has_each_arm_but_the_baseline_with_adjusted_p_values(command, real, runs):
    write_sweep(real, runs / "better", BETTER, dropout=0.2)
    write_sweep(real, runs / "noise", {1: 3.302, 2: 3.309, 3: 3.292}, dropout=0.3)
    write_sweep(real, runs / "idle", BASE, dropout=0.4)
    better, noise, idle = command("compare", "base", "better", "noise", "idle", "better", "--json")["arms"]
    assert (better["name"], better["pairs"], better["outcome"]) == ("better", 3, "better")
    assert [better["difference"], *better["interval"]] == pytest.approx([-0.01, -0.012484, -0.007516], abs=1e-6)
    assert better["p_value"] == pytest.approx(3 * better["unadjusted_p_value"])
    assert noise["outcome"] == "unclear" and f"about {noise['seeds_needed']} seeds" in noise["verdict"]
    assert (idle["p_value"], idle["interval"]) == (1, [0, 0]) and "takes effect" in idle["verdict"]
    assert command("compare", "better", "base", "--json")["arms"][0]["outcome"] == "worse"
    assert not (runs / "compare.html").exists()


def test_an_arm_is_known_by_its_code_and_not_by_its_name(command, real, runs):
    write_run(real, runs / "commented", 3.3, TRAINER + "# a remark\n", {"plot.py": "x = 1"}, seed=4, run_name="x")
    write_run(real, runs / "edited", 3.3, GELU, seed=5)
    write_run(real, runs / "helped", 3.3, beside={"helper.py": "import deeper", "deeper.py": "x = 1"}, seed=6)
    write_run(real, runs / "otherwise", 3.3, beside={"helper.py": "import deeper", "deeper.py": "x = 2"}, seed=7)
    shutil.move(write_run(real, runs / "was", 3.3, beside={"helper.py": "x = 1"}, seed=8), runs / "renamed")
    write_run(
        real, runs / "resumed", 3.3, seed=9, metrics={"trainers": ["0" * 64, *metrics(runs / "edited")["trainers"]]}
    )
    assert arms_of(command) == [[1, 2, 3, 4], [5], [6], [7], [8], [9]]


@pytest.mark.parametrize("trainer", [TRAINER, OLD_TRAINER], ids=["bundle", "older"])
def test_a_helper_counts_wherever_it_lies_and_an_edit_before_a_resume_is_noted(command, real, box, trainer):
    for seed, helper in enumerate(["x = 1", "x = 1", "x = 2"]):
        folder = write_run(real, box.runs / f"run{seed}", 3.3, trainer, {"lib/helper.py": helper}, seed=seed)
    assert arms_of(command) == [[0, 1], [2]]
    edit(folder / "run.json", submission=2, originals={"/home/mine/lib/helper.py": "0" * 64})
    attempts = folder / "attempts.jsonl"
    attempts.write_text(attempts.read_text().replace('"submission": 1', '"submission": 2'))
    assert "run2 was resumed with an edited trainer" in command("compare", "run0", "run2")


def test_a_bundle_is_the_same_code_wherever_its_copy_lay_and_whatever_recipes_it_holds(command, real, runs):
    write_run(real, runs / "elsewhere", 3.3, bundled(TRAINER, "ideas/other.py", "project/ideas/other.py"), seed=4)
    write_run(real, runs / "recipes", 3.3, bundled(TRAINER).replace("['cpu']", "['mine']"), seed=5)
    write_run(
        real, runs / "remark", 3.3, bundled(TRAINER).replace("\nclass UserError", "\n# ok\nclass UserError"), seed=6
    )
    assert arms_of(command) == [[1, 2, 3, 4, 5, 6]]


def test_another_harness_or_version_is_other_code_and_is_named(command, real, runs):
    fixed = bundled(TRAINER).replace("class UserError(Exception)", "class UserError(ValueError)")
    write_run(real, runs / "fixed", 3.3, fixed, seed=4)
    write_run(real, runs / "stale", 3.3, GELU.replace("0123456789ab", "ba9876543210"), seed=5)
    write_run(real, runs / "older", 3.3, OLD_TRAINER, seed=6)
    write_run(real, runs / "namesake", 3.3, TRAINER + "def cache_folder(): ...\n", seed=7)  # the harness has one too
    assert arms_of(command) == [[1, 2, 3], [4], [5], [6], [7]]
    harness, version, release = command("report", "--all", "--json")["notes"]
    assert harness.startswith("The harness of fixed is not that of base: they differ in train/harness/errors.py.")
    assert "stale and base come from different versions" in version and "base and older" in release
    said = command("compare", "base", "fixed", "namesake")
    assert harness in said and "ValueError" not in said and "cache_folder_" not in said and "+def cache_folder" in said


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({"verdict": {"outcome": "skipped"}}, "skipped"),
        ({"verdict": {"outcome": "failed"}}, "failed"),
        ({"verdict": {}}, "absent"),
        ({"metrics": {"trainers": ["0" * 64, digest_of(GELU)]}}, "lost"),
    ],
)
def test_a_run_that_has_not_passed_the_self_check_never_wins(command, real, runs, options, outcome):
    write_sweep(real, runs / "leak", BETTER, GELU, **options)
    (arm,) = command("compare", "base", "leak", "--json")["arms"]
    assert (arm["outcome"], arm["self_check"]) == ("unverified", outcome)
    assert arm["verdict"].startswith("not verified") and "better" not in arm["verdict"]
    (arm,) = command("compare", "leak", "base", "--json")["arms"]
    assert (arm["outcome"], arm["self_check"]) == ("unverified", "passed") and "baseline is not verified" in arm[
        "verdict"
    ]
    checks = command("verify", "leak/seed=1", "--json", code=1)["checks"]
    assert [check["ok"] for check in checks if check["check"] == "self_check"] == [False]
    with pytest.raises(UserError, match="is not verified|was resumed with an edited trainer"):
        command("export", "leak", "--slowrun", runs / "entry")


@pytest.mark.parametrize(
    ("scoring", "is_met"),
    [
        ({}, True),
        ({"eval_tokens": 500_000}, False),
        ({"seq_len": 4096}, False),
        ({"row_multiple": 512, "total_batch_size": 2**20}, False),
    ],
)
def test_a_track_is_met_only_by_a_run_that_is_scored_as_the_records(command, real, runs, scoring, is_met):
    track = {"name": "tiny", "met": True, "rules": {"official_data": True}}
    config = {"eval_tokens": 10_000_000, "seq_len": 2048} | scoring
    write_run(real, runs / "entry", 3.0, metrics={"track": track}, **config)
    checks = command("verify", "entry", "--track", "--json", code=1)["checks"]  # its made-up history fails
    assert [check["ok"] for check in checks if check["check"] == "track"] == [is_met]


def test_the_mark_is_in_every_form_and_one_seed_marks_its_arm(command, real, runs):
    track = {"track": {"name": "tiny", "met": True, "rules": {"official_data": True}}}
    whole = {"eval_tokens": 10_000_000, "seq_len": 2048, "metrics": track}
    write_sweep(real, runs / "leak", BETTER, GELU, **whole)
    write_point(real, runs / "leak/seed=2", 0.08, GELU, seed=2, verdict={"outcome": "skipped"}, **whole)
    for name, marks in (("compare", 1), ("report", 2)):
        for text in (command(name, "base", "leak"), (runs / f"{name}.html").read_text()):
            assert text.count("not verified (skipped)") == marks and "leak/seed=2: not verified, as" in text
        assert "+activation = " in text
    answer = command("report", "leak", "--json")
    assert [each["self_check"] for each in answer["runs"] + answer["arms"]] == [
        "passed",
        "skipped",
        "passed",
        "skipped",
    ]
    assert [each["from_record"] is None for each in answer["runs"]] == [False, True, False]
    assert list(csv.DictReader(io.StringIO(command("report", "leak", "--csv"))))[1]["self_check"] == "skipped"


def test_only_a_whole_seal_or_an_older_release_needs_no_self_check(command, real, box):
    sealed = (real / "trainer.py").read_text()
    adapted = "# ==== adapter: older, from line 1 ====\n# ==== trainer: my_gpt.py, from line 1 ====\n" + OLD_TRAINER
    trainers = {"sealed": sealed, "opened": sealed.replace("F.silu", "F.gelu"), "old": OLD_TRAINER, "adapted": adapted}
    for seed, (name, trainer) in enumerate(trainers.items()):
        write_run(real, box.runs / name, 3.3, trainer, seed=seed, verdict={})
    edit(box.runs / "adapted/config.json", schema_version=2)
    outcomes = [each["self_check"] for each in command("report", "--all", "--json")["runs"]]
    assert outcomes == ["shipped", "absent", None, "absent"] and arms_of(command) == [[0], [1], [2, 3]]


def test_code_that_depends_on_the_micro_batch_is_separated_by_it_and_by_the_ranks(command, real, box):
    for seed, (rows, ranks) in enumerate([([4], 1), ([4], 1), ([2], 1), ([4], 2), ([4, 2], 1)]):
        division = {"micro_batches": rows, "hardware": [["cpu", ranks]]}
        dependent = {"depends_on_micro_batch": True}
        write_run(real, box.runs / f"moe{seed}", 3.3, GELU, seed=seed, metrics=division, verdict=dependent)
        write_run(real, box.runs / f"plain{seed}", 3.3, seed=seed, metrics=division)
    assert arms_of(command) == [[0, 1], [0, 1, 2, 3, 4], [2], [3], [4]]
    answer = command("compare", "moe0", "moe2", "moe3", "moe4", "--json")
    changes = [{"micro_batch": [4, 2]}, {"ranks": [1, 2]}, {"micro_batch": [4, "4 then 2"]}]
    assert [arm["changes"] for arm in answer["arms"]] == changes and "depends on the micro-batch" in answer["notes"][0]


def test_seeds_without_an_effect_give_no_claim(command, real, box):
    write_sweep(real, box.runs / "base", dict.fromkeys((1, 2, 3), 3.3))
    write_sweep(real, box.runs / "idea", dict.fromkeys((1, 2, 3), 3.2999), dropout=0.2)
    (arm,) = command("compare", "base", "idea", "--json")["arms"]
    assert (arm["outcome"], arm["p_value"]) == ("unclear", None) and "seed takes effect" in arm["verdict"]


def test_a_field_that_an_edit_adds_separates_arms_whatever_its_name(command, real, box):
    for seed, (trainer, value) in enumerate([(TRAINER, 1), (TRAINER, 2), (GELU, 2)]):
        write_run(real, box.runs / f"run{seed}", 3.3, trainer, seed=seed, data=value, code="x")
    assert arms_of(command) == [[0], [1], [2]]


def test_a_program_that_imports_the_trainer_is_code_too(command, real, box):
    for seed, wrapper in enumerate(["import train_gpt", "import train_gpt", "import train_gpt\ntrain_gpt.x = 1"]):
        write_point(real, box.runs / f"run{seed}", 3.3, seed=seed)
        write_record(box.runs / f"run{seed}", [""], wrapper, {"train_gpt.py": TRAINER})
    assert arms_of(command) == [[0, 1], [2]]


def test_runs_of_the_first_release_are_known_by_their_snapshots(command, real, box):
    for seed, trainer in enumerate([OLD_TRAINER, OLD_TRAINER, OLD_TRAINER.replace("silu", "gelu")]):
        folder = write_run(real, box.runs / f"old{seed}", 3.3, trainer, seed=seed)
        (folder / "trainer.py").unlink()
        for name in ("config.json", "metrics.json"):
            saved = json.loads((folder / name).read_text())
            later = ("trainer_sha256", "versions", "trainers", "paths", "mg_groups", "flops")
            (folder / name).write_text(json.dumps({key: saved[key] for key in saved.keys() - later}))
    assert arms_of(command) == [[0, 1], [2]]
    old = command("report", "old0", "--json")["runs"][0]
    assert old["flops_estimated"] and old["flops"] == 6 * old["parameters"] * old["tokens"]


def test_another_program_is_known_by_its_project_and_its_flags(command, real, box):
    started = [("a", ["--lr=1", "--seed", "1"]), ("a", ["--seed=2", "--lr=1"]), ("a", ["--lr=2"]), ("b", ["--lr=1"])]
    for index, (model, flags) in enumerate(started):
        folder = write_run(real, box.runs / f"run{index}", 3.3, "exec(open('model.py').read())", {"model.py": model})
        (folder / "config.json").unlink()
        (folder / "project/wandb").mkdir()
        (folder / "project/wandb/config.yaml").write_text(f"written: {index}")
        stage = {"name": "job", "points": [""], "trains": True, "foreign": True}
        edit(folder / "run.json", flags=flags, stages=[stage])
    assert arms_of(command) == [["1", "2"], [None], [None]]

    for index in range(2):  # the data is prepared again between the first two runs
        (box.folder / "manifest.json").write_text(json.dumps({"splits": {"val": {"sha256": index}}}))
        digest = prepared_sha256(box.folder)
        edit(box.runs / f"run{index}/run.json", settings={"DATA_DIR": str(box.folder)}, prepared_sha256=digest)
        edit(box.runs / f"run{index}/metrics.json", dataset_source=None)
    assert ["1", "2"] not in arms_of(command)


def test_an_ensemble_stands_for_its_chains(command, real, box):
    for name, seed, noise in (("a", 1, 0.1), ("b", 2, 0.1), ("c", 1, 0.2)):
        chains = [f"chain_{chain}" for chain in range(2)]
        for chain, leaf in enumerate(chains):
            write_point(real, box.runs / name / leaf, 3.5, seed=seed + chain, chain=chain, noise=noise)
        folder = write_run(real, box.runs / name, 3 + noise, seed=seed, noise=noise, metrics={"ensemble_members": 4})
        stages = [{"name": "chains", "points": chains}, {"name": "ensemble", "points": [""]}]
        edit(folder / "run.json", stages=[stage | {"trains": True} for stage in stages])
    answer = command("compare", "a", "b", "c", "--json")
    assert [arm["difference"] for arm in answer["arms"]] == pytest.approx([0.1]) and "share chains" in answer["notes"][
        0
    ]
    with pytest.raises(UserError, match="judge the ensemble, not a chain"):
        command("verify", "a/chain_0", "--max-val-loss=0.1")
    with pytest.raises(UserError, match="is an ensemble"):
        command("export", "a", "--slowrun", box.folder / "entry")

    (box.runs / "c/self_check.json").unlink()  # its chains' verdicts count for it
    (box.runs / "b/chain_1/self_check.json").unlink()
    assert [command("report", name, "--json")["runs"][-1]["self_check"] for name in "bc"] == ["absent", "passed"]


def test_numerics_separate_arms_and_a_choice_of_kernel_is_only_noted(command, real, runs):
    (plain,) = metrics(real)["paths"]
    flex = {"paths": [plain | {"windows": "flex", "compile": True}]}
    write_run(real, runs / "flex", 3.3, seed=4, attention="flex", device_batch_size=2, metrics=flex)
    write_run(real, runs / "bf16", 3.3, seed=5, metrics={"paths": [plain | {"precision": "bf16"}]})
    write_run(real, runs / "fp8", 3.3, seed=6, metrics={"paths": [plain, plain | {"fp8_layers": True}]})
    write_run(real, runs / "ranks", 3.3, seed=7, metrics={"mg_groups": [16]})
    assert arms_of(command) == [[1, 2, 3, 4], [5], [6], [7]]
    answer = command("compare", "base", "flex", "bf16", "--json")
    assert answer["arms"][0]["changes"] == {"precision": ["fp32", "bf16"]}
    assert "fp32, flex attention, compiled, fused loss" in answer["baseline"]["paths"]
    assert "kernels: fp32, flex attention, compiled" in command("verify", "flex", code=1)  # it has no weights


def test_every_setting_that_a_resume_may_change_has_been_judged():
    free = {setting.name for setting in dataclasses.fields(gpt.Config) if is_free(setting)}
    bear_on_the_result = {"target_loss", "time_budget", "patience", "eval_logit_avg"}
    assert free - set(NOT_COMPARED) == bear_on_the_result | {"precision", "fp8_head", "fp8_layers"}


def test_a_field_is_left_out_only_in_the_program_that_has_it():
    added = {"fp8": True, "chain": 2}
    assert added.items() <= compared_fields(vars(gpt.Config()) | added).items()
    assert "fp8" not in compared_fields(vars(train_nanochat.Config()))
    assert "chain" not in compared_fields(vars(ChainConfig()))


def test_a_repeated_seed_counts_once(command, real, box):
    for name, seed, loss in (("a", 42, 3.0), ("b", 42, 3.2), ("c", 1, 4.0)):
        write_run(real, box.runs / name, loss, seed=seed)
    answer = command("report", "a", "b", "c", "c", "--json")
    assert (answer["arms"][0]["seeds"], answer["arms"][0]["mean"]) == ([42, 1], pytest.approx(3.55))
    assert answer["notes"] == ["a, b repeat seed 42, so their mean counts once."]


def test_unpaired_single_unfinished_and_diverged_runs_are_named(command, real, runs):
    write_sweep(real, runs / "unpaired", {7: 3.1, 8: 3.11, 9: 3.12}, dropout=0.2)
    write_run(real, runs / "single", 3.0, seed=2, dropout=0.3)
    write_sweep(real, runs / "unfinished", BETTER, dropout=0.4, outcome="stopped", metrics={"status": "stopped"})
    write_sweep(real, runs / "wild", BETTER | {4: 1.0, 5: float("nan")}, dropout=0.5)
    failure = {"status": "failed", "cause": "not_finite"}
    write_point(real, runs / "wild/seed=4", 1.0, seed=4, dropout=0.5, outcome="failed", metrics=failure)
    write_record(runs / "queued", [""])

    names = ["unpaired", "single", "unfinished", "wild", "queued"]
    answer = command("compare", "base", *names, "--json", "--html", runs / "page.html")
    unpaired, single, unfinished, wild = answer["arms"]
    assert (unpaired["method"], unpaired["pairs"], unpaired["difference"]) == ("unpaired", 0, pytest.approx(-0.19))
    assert (single["difference"], single["interval"], single["p_value"]) == (pytest.approx(-0.31), None, None)
    assert (single["outcome"], unfinished["outcome"], unfinished["difference"]) == ("unclear", "unfinished", None)
    assert wild["pairs"] == 3 and wild["verdict"].startswith("diverged in 2 of 5 runs")
    left_out = {entry["run"]: entry["why"] for entry in answer["left_out"]}
    assert left_out["wild/seed=4"] == left_out["wild/seed=5"] == "diverged" and "queued" in left_out
    assert left_out["unfinished/seed=1"] == "unfinished (stopped)"
    assert command("report", "wild/seed=5", "--json")["runs"][0]["best_val_loss"] is None


def test_losses_on_other_validation_tokens_are_not_subtracted(command, real, runs):
    write_sweep(real, runs / "fewer", BETTER, eval_tokens=512)
    write_sweep(real, runs / "other", BETTER)
    for path in runs.glob("other/*/config.json"):
        facts = json.loads(path.read_text())["data"]
        facts["surveys"]["val"]["sha256"] = "f" * 64
        edit(path, data=facts)
    found = command("compare", "base", "fewer", "other", "--json")["arms"]
    assert [(arm["outcome"], arm["difference"]) for arm in found] == [("incomparable", None)] * 2


def test_one_sweep_is_compared_with_its_first_arm_or_with_one_that_is_named(command, real, box):
    points = []
    for dropout, losses in ((0.1, BASE), (0.2, BETTER)):
        for seed, loss in losses.items():
            points.append(f"dropout={dropout}_seed={seed}")
            write_point(real, box.runs / "grid" / points[-1], loss, seed=seed, dropout=dropout)
    write_record(box.runs / "grid", points)
    for baseline, other in (("grid", "0.2"), ("grid/dropout=0.2", "0.1"), ("grid/dropout=0.2_seed=3", "0.1")):
        (arm,) = command("compare", baseline, "--json")["arms"]
        assert (arm["name"], arm["pairs"]) == (f"grid/dropout={other}", 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["base", "twin"], "one arm.* report base`"),
        (["base", "twim"], "did you mean twin?"),
        (["base", "base/seed=9"], "there is no run"),
        (["queued", "base"], "the baseline has no finished run"),
        (["base", "queued"], "nothing to compare with base yet"),
        (["base", ""], "name is empty"),
        (["base", "twin", "--html", "."], "is a folder"),
    ],
)
def test_compare_refuses(command, real, runs, words, message):
    write_sweep(real, runs / "twin", BETTER)
    write_record(runs / "queued", [""])
    with pytest.raises(UserError, match=message):
        command("compare", *words)


def test_the_distance_to_the_record_needs_the_records_validation(command, real, box):
    track = {"name": "tiny", "met": False, "rules": {"official_data": True, "hardware": False, "time": True}}
    whole = {"eval_tokens": 10_000_000, "seq_len": 2048}
    write_run(real, box.runs / "bytes", 1.5, **whole)
    write_run(real, box.runs / "official", 3.3, metrics={"track": track}, **whole)
    write_run(real, box.runs / "hour", 3.18, metrics={"track": track | {"name": "slow"}}, **whole)
    write_run(real, box.runs / "part", 3.2, metrics={"track": track})
    distances = [each["from_record"] for each in command("report", "--all", "--json")["runs"]]
    assert distances == pytest.approx([None, 0.005, -0.003, None])


def test_csv_keeps_text_as_text_and_has_the_sizes(command, real, box):
    write_run(real, box.runs / "=SUM(1,2)", 3.3, note="@cmd", patience=-1)
    write_run(real, box.runs / 'a "b"', 3.2, note="plain", patience=2)
    first, second = csv.DictReader(io.StringIO(command("report", "--all", "--csv")))
    assert (first["run"], first["note"], first["patience"], second["run"]) == ("'=SUM(1,2)", "'@cmd", "-1", 'a "b"')
    sizes = [float(first[key]) for key in ("parameters", "tokens", "flops")]
    assert sizes == [metrics(real)[key] for key in ("parameter_count", "tokens_seen", "flops")]


def test_the_trainer_counts_the_flops_of_every_step(real):
    model, _, _ = gpt.load_model(real)
    schedule = gpt.Schedule(model.cfg, rows_per_epoch=1200, parameters=0)
    per_token = [schedule.flops(model, step)[1] for step in range(len(history(real)))]
    assert len(set(per_token)) == 2 and metrics(real)["flops"] == pytest.approx(512 * sum(per_token))


def test_scaling_plots_loss_against_three_sizes(command, real, box):
    for width, loss in ((32, 3.5), (64, 3.2)):
        sizes = {"parameter_count": 1000 * width, "flops": 1e9 * width}
        write_run(real, box.runs / f"w{width}", loss, n_embd=width, metrics=sizes)
    rows = [line.split() for line in command("report", "--all", "--scaling").splitlines()]
    assert ["w64", "64,000", "6,144", "~6.400e+10", "3.2000"] in rows  # its trainer counts as edited
    assert not command("report", real, "--json")["runs"][0]["flops_estimated"]
    page = (box.runs / "report.html").read_text()
    assert all(f"Loss against {size}</h2><svg" in page for size in ("parameters", "tokens", "FLOPs"))


def test_what_eval_jobs_found_is_shown(command, real, runs):
    write_sweep(real, runs / "idea", BETTER, dropout=0.2)
    for seed, accuracy in ((1, 0.5), (2, 0.6)):
        found = {
            "schema_version": 1,
            "model": str(runs / f"idea/seed={seed}"),
            "model_metrics": {"val_loss": BETTER[seed]},
            "weights": "model.safetensors",
            "data": {"path": "/data/books", "sha256": "ab" * 32},
            "tasks": {"copa": {"correct": 100 * accuracy, "count": 100, "accuracy": accuracy}},
        } | {"mixture": None, "limit": None, "val_loss": 4.0, "bits_per_byte": 1.25, "tokens": 900, "core": 0.25}
        (write_record(runs / f"eval{seed}", [""], trains=False) / "eval.json").write_text(json.dumps(found))
    books = "on 900 tokens of books (abababab)"
    expected = {f"val_loss {books}": 4.0, f"bits_per_byte {books}": 1.25, "copa accuracy": 0.55, "core": 0.25}

    def means():
        return command("compare", "base", "idea", "--json")["arms"][0]["evaluations"]

    assert means() == pytest.approx({f"{label}, of only seed 1 and 2": value for label, value in expected.items()})
    third = {"model": str(runs / "idea/seed=3"), "model_metrics": {"val_loss": BETTER[3]}}
    third["tasks"] = {"copa": {"correct": 55, "count": 100, "accuracy": 0.55, "sha256": "a"}}
    (write_record(runs / "eval3", [""], trains=False) / "eval.json").write_text(json.dumps(found | third))
    assert means() == pytest.approx(expected)
    assert ["idea/seed=2", "copa", "accuracy", "0.6000", "eval2"] in map(
        str.split, command("report", "idea").split("\n")
    )

    edit(runs / "eval2/eval.json", tasks={"copa": found["tasks"]["copa"] | {"cropped": 7}})
    assert means()["copa accuracy, of only seed 1 and 3"] == pytest.approx(0.525)
    assert means()["copa accuracy, with 7 cropped, of only seed 2"] == 0.6
    assert "core, with 7 cropped, of only seed 2" in means()

    edit(runs / "eval2/eval.json", tasks={"copa": found["tasks"]["copa"] | {"sha256": "of another file"}})
    assert sorted(value for label, value in means().items() if label.startswith("copa (")) == [0.5, 0.55, 0.6]


def test_provenance_names_uncommitted_files_and_holds_none_of_their_text(tmp_path):
    def git(*words):
        return run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words, cwd=tmp_path).stdout.strip()

    for name in ("my gpt.py", "same.py", "gone.py", "secrets.yaml"):
        (tmp_path / name).write_text("password = 'hunter2'\n")
    git("init")
    git("add", ".")
    git("commit", "-m", "start")
    (tmp_path / "gone.py").unlink()
    (tmp_path / "new").mkdir()
    for name in ("my gpt.py", "secrets.yaml", "new/layer.py"):
        (tmp_path / name).write_text("x = 1\n")

    project = Project(tmp_path, copied=["same.py", "new/layer.py"], bundled=["my gpt.py"])
    plan = SimpleNamespace(
        submission=1, snapshot={}, originals={}, bundles={}, project=project, container="docker", python="python3"
    )
    (text,) = provenance.files(plan).values()
    changed = ["gone.py", "my gpt.py", "new/layer.py"]
    assert json.loads(text)["project"] == {"commit": git("rev-parse", "HEAD"), "uncommitted": changed}
    assert "hunter2" not in text


def test_a_fine_tuning_whose_optimizer_started_fresh_is_not_a_seed_of_those_that_did_not(command, real, box):
    for seed, is_warm in enumerate([True, True, False]):
        started = {"optimizer_warm_start": is_warm}
        write_run(real, box.runs / f"chat{seed}", 2 + seed / 10, seed=seed, init_optimizer=True, metrics=started)
    assert sorted(arms_of(command)) == [[0, 1], [2]]


def test_the_advice_for_runs_on_conversations_has_no_flag_that_eval_refuses_for_them(command, real, box):
    for name, eval_tokens in {"few": 64, "more": 128}.items():
        folder = write_run(real, box.runs / name, 2.0, eval_tokens=eval_tokens, packing="best_fit")
        data = json.loads((folder / "config.json").read_text())["data"]
        edit(folder / "config.json", data=data | {"manifest": {"content": "conversations", "tokenizer": "bytes"}})
    commands = [line for line in command("compare", "few", "more").splitlines() if " eval -- " in line]
    assert len(commands) == 2
    assert all(line.endswith("--eval-tokens 64") for line in commands)


@pytest.mark.slow
def test_batches_that_round_the_validation_rows_differently_get_no_verdict(box, command):
    flags = ["--", "--n-layer=2", "--n-embd=32", "--seq-len=32", "--max-train-steps=2", "--mg-every=0"]
    box("train_tiny", *flags, SWEEP="total-batch-size=1920,2048", RUN_NAME="rounded")
    said = command("compare", "rounded")
    assert "not comparable" in said and "With --row-multiple 1" in said
    box("train_tiny", *flags, "--row-multiple=1", SWEEP="total-batch-size=1920,2048", RUN_NAME="whole")
    assert "cannot tell from a single seed" in command("compare", "whole")
