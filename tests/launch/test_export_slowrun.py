"""`export --slowrun`, and the page that goes from an edited copy to the exported file."""

import ast
import json
import re
import shutil
import sys
import textwrap

import pytest
from support import ROOT, free_port, losses, metrics, refusal, run, train
from support.trainers import CPU, after, write_copy
from support.written_runs import OLD_TRAINER, TRAINER, write_point, write_record, write_run, write_sweep

from bundler.making import make_bundle
from bundler.parts import HEADING, trainer_within
from export import slowrun as export_slowrun
from export.slimming import FEATURES, slimmed
from inference.sample import Sampler
from inference.saved_model import SavedModel
from launch.errors import UserError

STOCK = ROOT / "train/train_gpt.py"
SHRINK = {
    "SLOWRUN_N_LAYER": 2,
    "SLOWRUN_N_EMBD": 32,
    "SLOWRUN_SEQ_LEN": 32,
    "SLOWRUN_TOTAL_BATCH_SIZE": 512,
    "SLOWRUN_MAX_TRAIN_STEPS": 12,
    "SLOWRUN_EVAL_TOKENS": 1000,
}


def script_for(trainer, settings, helpers=None):
    request = {"trainer": trainer, "helpers": helpers or {}, "ranks": 8, "path": "tiny/train.py"}
    return export_slowrun.write_script(request, settings)


def test_any_way_to_write_a_field_takes_the_runs_value(tmp_path):
    source = '''
        """Old words."""
        from __future__ import annotations
        import time
        from dataclasses import dataclass, field
        from pack import util
        def opt(default, help): return field(default_factory=lambda: default)
        @dataclass
        class Config:
            é: str = "é"; text: str = opt("é", "after a wide character")
            named: float = opt(help="by name", default=1 / 3)
            table: list = field(default_factory=list)
            run_dir: str = "runs/default"
        print("Min val Loss")
    '''
    awkward = "a = '''\\n''' + \"\\\\\"  # '"
    (tmp_path / "trainer.py").write_text(textwrap.dedent(source), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "util.py").write_text(awkward)
    settings = {"é": "é", "text": 'it\'s "\U0001f600"\n', "named": 0.5, "table": [[1, 2.5]]}
    script = script_for(tmp_path / "trainer.py", settings, {"pack/util.py": tmp_path / "util.py"})
    (tmp_path / "train.py").write_text(script + "import json; print(json.dumps([vars(Config()), util.a]))")
    found, text = json.loads(run(sys.executable, tmp_path / "train.py", TMPDIR=tmp_path).stdout.splitlines()[-1])
    assert re.fullmatch(r"runs/\d+-\d+", found.pop("run_dir")) and found == settings and text == "\n\\"


@pytest.fixture(scope="module")
def stock_bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "trainer.py"
    path.write_text(make_bundle(STOCK))
    return path


UNUSED = {name: False for feature in FEATURES for name in feature.settings}


def modules_in(script):
    return {name.removeprefix("train/") for kind, name, _ in HEADING.findall(script) if kind in ("harness", "addon")}


def test_only_the_defaults_of_the_stock_trainer_change(stock_bundle):
    def without_config(text):
        return [ast.dump(node) for node in ast.parse(text).body if getattr(node, "name", "") != "Config"]

    script = script_for(stock_bundle, {"n_layer": 3, "tune": "off"})
    assert "n_layer: int = opt(3, " in script and 'tune: str = opt("off", ' in script
    assert without_config(trainer_within(script)) == without_config(STOCK.read_text())
    first_line = int(re.search(r"from line (\d+) on", script)[1])
    assert script.split("\n")[first_line - 1] == "# ==== trainer: train/train_gpt.py, from line 1 ===="


@pytest.mark.slow
def test_a_helper_module_is_packed_and_gets_the_scripts_own_harness(data, tmp_path):
    (tmp_path / "my_bend.py").write_text("from harness import norm\n\ndef bend(x):\n    return norm(x).sin()\n")
    edits = [after("import numpy as np", "import my_bend"), ("F.silu(", "my_bend.bend(")]
    trainer = write_copy(tmp_path / "my.py", *edits)
    train(data, tmp_path / "run", "--max-train-steps=3", "--eval-tokens=256", "--no-self-check", program=trainer)
    settings = json.loads((tmp_path / "run/config.json").read_text())["config"] | export_slowrun.ELSEWHERE
    script = script_for(tmp_path / "run/trainer.py", settings, {"my_bend.py": tmp_path / "my_bend.py"})
    (tmp_path / "train.py").write_text(script)
    _, again = start_alone(tmp_path / "train.py", data, tmp_path / "alone")
    assert losses(again) == losses(tmp_path / "run")


@pytest.mark.slow
def test_a_module_is_left_out_only_if_the_run_did_not_use_it(stock_bundle):
    bundle = stock_bundle.read_text()
    optional = {name for name in modules_in(bundle) if name.startswith(tuple(feature.path for feature in FEATURES))}
    assert len(optional) > len(FEATURES) and modules_in(slimmed(bundle, UNUSED)) == modules_in(bundle) - optional

    used = slimmed(bundle, UNUSED | {"copy_pointer": True, "fp8_head": True})
    assert modules_in(used) & optional == {"addons/copy_pointer.py", "harness/fp8.py"}
    edited = bundle.replace("            if cfg.copy_pointer:\n", "            if cfg.n_layer > 1:\n")
    edited = edited.replace("def refuse_replaced(", "CLIENT = s3_client\ndef refuse_replaced(")
    assert modules_in(slimmed(edited, UNUSED)) & optional == {"addons/copy_pointer.py", "harness/s3.py"}


def test_a_sweep_gives_its_first_seed_its_own_log_and_the_packages_that_it_needs(command, real, box, unchecked):
    helper = {"helper.py": "import einops, numpy, os\nfrom . import near"}
    paths = {"paths": [metrics(real)["paths"][0] | {"windows": "fa4"}]}
    folder = write_sweep(real, box.runs / "a`b", {1: 3.3, 2: 3.2}, beside=helper, metrics=paths, track="two_hour")
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"jobs": ["7"]}))
    logs = [f"2026-01-02 03:04:05 a`b/seed={seed}: start 1 on host\nloss {seed}\n" for seed in (1, 2)]
    (folder / "train_7.out").write_text("".join(logs))

    said = command("export", "a`b", "--slowrun", box.folder / "entry")
    assert (
        "exporting a`b/seed=1" in said
        and "pip install einops flash-attn-4 safetensors\n" in said
        and "missed the rules" in said
    )
    assert (box.folder / "entry/train.log").read_text() == logs[0]
    draft = (box.folder / "entry/pull_request.md").read_text()
    assert "Min val Loss: 3.300000" in draft and "mean 3.2500" in draft and "two_hour/train.py" in draft
    assert "`a b/seed=1`" in draft and "From the record" not in draft

    with pytest.raises(UserError, match="train.py exists"):
        command("export", "a`b/seed=2", "--slowrun", box.folder / "entry")
    command("export", "a`b/seed=2", "--slowrun", box.folder / "entry", "--force")
    assert (box.folder / "entry/train.log").read_text() == logs[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "stopped"}, "has no result, unfinished"),
        ({"metrics": {"init_from": {}}}, "started from another run's weights"),
        ({"metrics": {"trainers": ["0" * 64, "1" * 64]}}, "resumed with an edited trainer"),
        ({"metrics": {"trainers": ["0" * 64]}}, "no longer holds the trainer"),
        ({"beside": {"helper.py": f"key = 'hf_{'a' * 34}'"}}, "holds an access token"),
        ({"beside": {"helper.py": f"wandb.login(key='{'3f' * 20}')"}}, "holds an access token"),
        ({"trainer": TRAINER + "import is_not_installed\n"}, "does not load on its own"),
    ],
)
def test_what_one_script_cannot_repeat_is_refused(command, real, box, options, message):
    write_run(real, box.runs / "run", 3.3, **options)
    with pytest.raises(UserError, match=message):
        command("export", "run", "--slowrun", box.folder / "entry")
    assert not (box.folder / "entry").exists()


def test_a_program_around_the_trainer_is_refused(command, real, box):
    write_point(real, box.runs / "run", 3.3, OLD_TRAINER)
    write_record(box.runs / "run", [""], "import train_gpt", {"train_gpt.py": OLD_TRAINER})
    with pytest.raises(UserError, match="imports the trainer"):
        command("export", "run", "--slowrun", box.folder / "entry")


def start_alone(script, data, folder, by_torchrun=False):
    """As Slowrun's maintainers would, who use torchrun. Returns its last two lines, and its run folder."""
    folder.mkdir()
    shutil.copy(script, folder)
    shutil.copytree(data, folder / "fineweb_data")
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=1", f"--master-port={free_port()}"]
    launcher = torchrun if by_torchrun else []
    lines = run(sys.executable, *launcher, "train.py", cwd=folder, TMPDIR=folder).stdout.splitlines()
    (again,) = folder.glob("runs/*")
    return lines[-2:], again


@pytest.mark.slow
@pytest.mark.parametrize("made_by", ["release", "second_release", "its_copy"])
def test_a_run_of_an_older_trainer_is_exported_from_its_own_file(box, data, made_by, request):
    flags = ["--n-layer=2", "--n-embd=32", "--seq-len=32", "--total-batch-size=512", "--max-train-steps=4"]
    if made_by == "its_copy":
        copy = shutil.copy(request.getfixturevalue("second_release") / "train/train_gpt.py", box.folder / "my.py")
        how = {"TRAINER": copy}
    else:
        how = {"root": request.getfixturevalue(made_by)}
    box("train_slow", "--", *flags, "--eval-tokens=1000", RUN_NAME="old", **how)
    box("export", "old", "--slowrun", "entry")
    by_torchrun = made_by != "its_copy"  # once for each kind of script: the copy's is the second release's
    (time, loss), again = start_alone(box.folder / "entry/train.py", data, box.folder / "alone", by_torchrun)
    assert time.startswith("Total training time: ") and losses(again) == losses(box.runs / "old")
    assert loss == f"Min val Loss: {metrics(box.runs / 'old')['best_val_loss']:.6f}"


@pytest.mark.slow
def test_tiny_next_is_exported_as_a_script_that_repeats_its_run(box, data):
    box("train_tiny", RECIPE="tiny_next", RUN_NAME="next", **SHRINK)
    box("export", "next", "--slowrun", "entry")
    (_, loss), again = start_alone(box.folder / "entry/train.py", data, box.folder / "alone")
    assert "copy_pointer: bool = opt(True, " in (box.folder / "entry/train.py").read_text()
    assert losses(again) == losses(box.runs / "next")
    assert loss == f"Min val Loss: {metrics(box.runs / 'next')['best_val_loss']:.6f}"
    script = [sys.executable, "-I", box.folder / "entry/train.py"]
    said = run(*script, "--input-bin=s3://bucket/data", f"--run-dir={box.folder}/s3", ok=False)
    assert "exported without reading from S3" in refusal(said)
    said = run(*script, f"--input-bin={data}", f"--fork-from={again}", f"--run-dir={box.folder}/fork", ok=False)
    assert "exported without forks" in refusal(said)
    assert 0 <= next(Sampler(SavedModel.open(again), CPU).generate([65], temperature=0, top_k=1)) < 257


@pytest.mark.slow
def test_the_page_goes_from_an_edited_copy_to_a_script_that_repeats_its_run(box, data):
    page = (ROOT / "docs/tutorials/idea-to-leaderboard.md").read_text()
    copy, *commands = re.findall(r"(?m)^    (.*(?:cp|bash) .*)", page)
    old, new = re.search(r"```diff\n-(.*)\n\+(.*)\n```", page).groups()
    home = box.folder / "home"
    (home / "train").mkdir(parents=True)
    shutil.copy(STOCK, home / "train")
    (home / "submit.sh").write_text(f'exec bash "{ROOT}/submit.sh" "$@"\n')
    run("bash", "-c", copy, cwd=home)
    write_copy(home / "my_gpt.py", (old, new))
    said = run("bash", "-ec", "\n".join(commands), cwd=home, **box.env | SHRINK).stdout

    best = {name: [metrics(box.runs / f"{name}/seed={seed}") for seed in (1, 2, 3)] for name in ("base", "gelu")}
    differences = [b["best_val_loss"] - a["best_val_loss"] for a, b in zip(*best.values(), strict=True)]
    difference = f"{sum(differences) / 3:+.4f}"
    assert all(differences) and re.search(rf"\ngelu +3 +\S+ +3 +{re.escape(difference)} ", said)
    assert f"\n+{new}\n" in said and f"Difference: {difference} (paired" in (home / "entry/pull_request.md").read_text()
    packages = json.loads((box.runs / "gelu/provenance.json").read_text())["packages"]
    assert {"torch", "scipy"} <= packages.keys()

    (time, loss), again = start_alone(home / "entry/train.py", data, box.folder / "alone", by_torchrun=True)
    assert re.fullmatch(r"Total training time: [0-9.]+m", time) and losses(again) == losses(box.runs / "gelu/seed=1")
    assert loss == f"Min val Loss: {best['gelu'][0]['best_val_loss']:.6f}"
    assert (home / "entry/train.log").read_text().splitlines()[-1] == loss
