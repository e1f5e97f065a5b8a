"""Sweep files: their points, what a second submission runs, and arms with their own trainer, recipe and data."""

import json
import re
import shutil

import pytest
from support import BRIEF, PROGRAMS, ROOT, TRAINER, Box, prepare

import train_gpt as gpt
from harness.flags import parse_config
from harness.saved_files import trainer_of
from launch.analysis.submissions import without_seed
from launch.errors import UserError
from launch.planning.sweeps import repeats, sweep_file


@pytest.fixture
def expand(tmp_path):
    def points(text):
        (tmp_path / "ideas.toml").write_text(text)
        return {point.folder: point for point in sweep_file.read(tmp_path / "ideas.toml", ["tiny", "proxy"])}

    return points


def test_lists_are_axes_and_an_arm_overrides_the_top(expand, tmp_path):
    (tmp_path / "mine.toml").touch()
    points = expand("""
        seeds = [1, 2]
        weight_decay = 0.5
        recipe = "proxy"
        [arms.base]
        [arms.size]
        seeds = [7]
        weight-decay = 1.0
        n-layer = [2, 4]
        n-embd = [32, 64]
        iha = [true, false]
        paired = ["n_layer", "n-embd"]
        [arms.knots]
        seed = 1
        betas = {value = [0.9, 0.95]}
        recipe = "mine.toml"
        data = "../tokens"
    """)
    assert {folder: " ".join(point.flags) for folder, point in points.items()} == {
        "base_seed=1": "--seed=1 --weight_decay=0.5",
        "base_seed=2": "--seed=2 --weight_decay=0.5",
        "size_n-layer=2_n-embd=32_iha=true_seed=7": "--seed=7 --weight-decay=1.0 --n-layer=2 --n-embd=32 --iha=true",
        "size_n-layer=2_n-embd=32_iha=false_seed=7": "--seed=7 --weight-decay=1.0 --n-layer=2 --n-embd=32 --iha=false",
        "size_n-layer=4_n-embd=64_iha=true_seed=7": "--seed=7 --weight-decay=1.0 --n-layer=4 --n-embd=64 --iha=true",
        "size_n-layer=4_n-embd=64_iha=false_seed=7": "--seed=7 --weight-decay=1.0 --n-layer=4 --n-embd=64 --iha=false",
        "knots": "--seed=1 --weight_decay=0.5 --betas=[0.9, 0.95]",
    }
    assert points["base_seed=1"].recipe == "proxy"
    assert (points["knots"].recipe, points["knots"].data) == (f"{tmp_path}/mine.toml", f"{tmp_path.parent}/tokens")


def test_draws_follow_their_distributions_and_outlast_additions(expand):
    arm = "[arms.a]\nlr = {log_uniform = [1e-4, 1]}\nwd = {uniform = [2, 4]}\nmlp = {choice = ['x', 'y']}\n"
    few = expand(f"{arm}draws = 3")
    many = expand(f"[arms.before]\n{arm}draws = 600\nmore = {{uniform = [0, 1]}}")
    assert [point.flags for point in few.values()] == [many[folder].flags[:3] for folder in few]
    drawn = [[flag.partition("=")[2] for flag in point.flags] for point in many.values() if point.arm == "a"]
    rates, decays, kinds, _ = zip(*drawn, strict=True)
    assert all(1e-4 <= float(rate) <= 1 for rate in rates) and all(2 <= float(decay) <= 4 for decay in decays)
    for below in (sum(float(x) < 1e-2 for x in rates), sum(float(x) < 3 for x in decays), kinds.count("x")):
        assert 250 < below < 350


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "varies nothing"),
        ("seeds = 3", "list of whole numbers"),
        ("seeds = [1, 1]", "seed repeats a value"),
        ("lr = []", "needs a list of values"),
        ("lr = 2026-01-01", "give a number"),
        ("a_b = 1\na-b = 2", "given twice"),
        ("windows = [[0, 0.5, 1]]", "{value = [...]}"),
        ("[arm.a]", "use [arms.NAME]"),
        ("[gelu]\nlr = 1", "An arm is written [arms.NAME]"),
        ("[[arms]]\nname = 'a'", "write each arm as"),
        ("[arms.'../a']", "cannot be called"),
        ("[arms.code]", "a folder of that name"),
        ("[arms.a]\nlr = {loguniform = [1, 2]}", "arm a: lr is a table, which must have one key: did you mean log_"),
        ("lr = {uniform = [1, 2]}", "say how often"),
        ("draws = 2\nlr = {log_uniform = [0, 1]}", "above 0"),
        ("draws = 2\nlr = [1, 2]", "nothing to draw"),
        ("a = [1, 2]\nb = [1]\npaired = ['a', 'b']", "equally many"),
        ("a = [1, 2]\npaired = ['a', 'b']", "b, which is not a list"),
        ("[arms.a]\ntrainer = 'gone.py'", "there is no trainer"),
        ("[arms.a]\nrecipe = 'proxi'", "did you mean proxy?"),
        ("[arms.a]\ninput_bin = 'x'", "use `data`"),
        ("[arms.a]\nhf_token = 'abcdef'", "pass secrets in the environment"),
        ("draws = 1000000000\nlr = {uniform = [0, 1]}", "1,000,000,000 points"),
    ],
)
def test_a_bad_file_is_refused(expand, text, message):
    with pytest.raises(UserError, match=f"ideas.toml.*{re.escape(message)}"):
        expand(text)


def test_flags_are_compared_by_their_final_values():
    typed = ["--n_layer", "2", "--lr=1", "--lr", "1e-3", "--recipe=/a.toml"]
    assert repeats.final_values(typed) == repeats.final_values(["--lr=0.001", "--n-layer=2.0"])
    assert repeats.final_values(typed) != repeats.final_values(["--lr=1", "--n-layer=2"])


def test_the_example_has_a_control_and_only_flags_that_the_trainer_takes():
    points = sweep_file.read(ROOT / "examples/ideas.toml", [])
    configs = {point.arm: parse_config(point.flags, gpt.Config)[0] for point in points}
    assert len(points) == 3 * len(set(map(repr, configs.values())))
    assert (configs["baseline"].mg_every, configs["no_meta_gradient"].mg_every) == (1, 0)


def test_the_small_screen_has_the_examples_arms_and_tiny_next_joins_its_winners():
    example = {point.arm for point in sweep_file.read(ROOT / "examples/ideas.toml", [])}
    arms = {point.arm: point for point in sweep_file.read(ROOT / "bench/ideas_small.toml", ["tiny_next"])}
    assert arms.keys() == example | {"tiny_next"}
    winners = [flag for arm in ("copy_pointer", "sawtooth", "doc_attention", "row_norm") for flag in arms[arm].flags]
    shipped = parse_config(["--recipe=tiny_next", *arms["tiny_next"].flags], gpt.Config)[0]
    assert shipped == parse_config(["--recipe=tiny", *winners], gpt.Config)[0]


def leaves(run):
    return json.loads((run / "run.json").read_text())["stages"][0]["points"]


def test_submitting_again_runs_only_what_is_new(tmp_path):
    shutil.copy(PROGRAMS / "plain.py", tmp_path)
    box = Box(tmp_path, TRAINER="plain.py", TORCHRUN=0, SWEEP="ideas.toml")
    (tmp_path / "ideas.toml").write_text("[arms.a]\nx = 1")
    box("train", RUN_NAME="one")
    (tmp_path / "ideas.toml").write_text("[arms.renamed]\nx = 1.0\n[arms.a]\nx = 2\n[arms.twin]\nx = 2")
    said = box("train", RUN_NAME="two").stdout
    assert "1 new point; 1 skipped, as already submitted in one" in said and "twin is a" in said
    assert leaves(box.runs / "two") == ["a"] and (box.runs / "two/a/ran.jsonl").read_text() == '["--x=2"]\n'

    (box.runs / "one/a/attempts.jsonl").unlink()
    said = box("train", RUN_NAME="three").stdout
    assert "has nothing new" in said and "one has not finished a (failed)" in said and "resume one" in said
    assert not (box.runs / "three").exists()
    assert "2 new points" in box("train", DRY_RUN=1, SLOWRUN_DROPOUT=0).stderr


@pytest.mark.slow
def test_another_programs_points_are_new_on_other_tokens_or_with_another_repeated_flag(tmp_path):
    shutil.copy(PROGRAMS / "plain.py", tmp_path)
    box = Box(tmp_path, TRAINER="plain.py", TORCHRUN=0, SWEEP="ideas.toml", DATA_DIR=tmp_path / "tokens")
    (tmp_path / "ideas.toml").write_text("[arms.a]\nx = 1")
    manifest = tmp_path / "tokens/manifest.json"
    manifest.parent.mkdir()
    manifest.write_text('{"splits": {"val": {"sha256": "first"}}}')
    flags = ["--", "--set", "lr=1", "--set", "wd=2"]
    box("train", *flags, RUN_NAME="first")
    assert json.loads((box.runs / "first/run.json").read_text())["prepared_sha256"]
    assert "has nothing new" in box("train", *flags).stdout
    assert "1 new point" in box("train", *flags, "--input-bin=elsewhere", DRY_RUN=1).stderr
    assert "1 new point" in box("train", "--", "--set", "lr=3", "--set", "wd=2", DRY_RUN=1).stderr
    manifest.write_text('{"splits": {"val": {"sha256": "second"}}}')
    assert "1 new point" in box("train", *flags, DRY_RUN=1).stderr


@pytest.mark.parametrize(
    ("leaf", "arm"),
    [
        ("seed=1_data_seed=2", "data_seed=2"),
        ("data_seed=2_seed=1", "data_seed=2"),
        ("init=zero_out_seed=1", "init=zero_out"),
    ],
)
def test_only_the_seed_is_left_out_of_an_arms_name(leaf, arm):
    assert without_seed(leaf) == arm


def test_the_summary_says_which_point_it_describes(box):
    said = box("train_tiny", "--", *BRIEF, SWEEP="n-layer=2,4", DRY_RUN=1).stderr
    model = re.search(r"^model +([\d,]+) parameters.*, for the longest of 2$", said, re.M)
    assert model and re.search(rf"^points +n.layer=4 +{model[1]} parameters", said, re.M), said
    assert re.search(r"^memory .*, for the longest of 2$", said, re.M)


@pytest.mark.slow
def test_arms_with_their_own_trainer_recipe_and_data(box, text):
    mine = box.folder / "mine"
    mine.mkdir()
    source = TRAINER.read_text().replace("\nimport torch\n", "\nimport torch\nimport helper\n", 1)
    (mine / "gpt.py").write_text(source)
    (mine / "recipe.toml").write_text("dropout = 0.3")
    prepare(text, mine / "less", "--train-tokens=30000", "--val-tokens=4000")
    arms = "seeds = [1]\n[arms.edited]\ntrainer = 'gpt.py'\nrecipe = 'recipe.toml'\n[arms.less]\ndata = 'less'\n"
    (mine / "ideas.toml").write_text(arms)
    flags = ["--", *BRIEF, "--max-train-steps=4"]
    box.env |= {"BROKEN": box.folder / "broken", "TORCHRUN": 0, "SWEEP": "mine/ideas.toml", "SELF_CHECK": 0}
    (mine / "helper.py").write_text(
        "import os\nassert not (os.path.exists(os.environ['BROKEN']) and 'SLOWRUN_RUN_DIR' in os.environ)"
    )
    (box.folder / "broken").touch()
    box("train_tiny", *flags, RUN_NAME="first", ok=False)
    assert [row["state"] for row in box.status("first")] == ["failed", "completed"]

    # The run needs nothing but its folder and the data, wherever that folder is.
    (box.folder / "broken").unlink()
    hidden = {path: path.read_text() for path in mine.glob("*.*")}
    for path in hidden:
        path.unlink()
    run = (box.runs / "first").rename(box.runs / "moved")
    assert "sweeps over seed" in box.refuses("resume", "moved", "--", "--seed=2")
    with open(run / "less_seed=1/trainer.py", "a") as record:
        record.write("# mine\n")
    warning = (
        f"less_seed=1/trainer.py was edited, but the job does not run it. The copy that counts is {run}/trainer.py"
    )
    assert warning in box("resume", "moved").stdout
    edited, less = (json.loads((run / leaf / "config.json").read_text())["config"] for leaf in leaves(run))
    assert (edited["dropout"], edited["input_bin"]) == (0.3, str(box.env["DATA_DIR"]))
    assert (less["dropout"], less["input_bin"]) == (0.1, str(mine / "less"))
    for leaf, file in (("edited_seed=1", "trainer.gpt.py"), ("less_seed=1", "trainer.py")):
        digest = json.loads((run / leaf / "config.json").read_text())["trainer_sha256"]
        assert trainer_of(run / leaf / "model.safetensors", digest).read_bytes() == (run / file).read_bytes()
    assert "\nimport helper\n" in (run / "trainer.gpt.py").read_text() and not (run / "project/gpt.py").exists()

    for path, content in hidden.items():
        path.write_text(content)
    (mine / "helper.py").write_text("GAIN = 2")
    assert "1 new point; 1 skipped" in box("train_tiny", *flags, RUN_NAME="second").stdout
    assert leaves(box.runs / "second") == ["edited_seed=1"] and not (box.runs / "second/trainer.py").exists()
    compared = json.loads(box("compare", "less", "mine/ideas.toml", "--json").stdout)
    assert compared["baseline"]["name"] == "moved/less"
    assert [arm["name"] for arm in compared["arms"]] == ["moved/edited", "second/edited"]
    assert box("report", "mine/ideas.toml", "--csv").stdout.count("_seed=1") == 3
