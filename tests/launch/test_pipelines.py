"""Pipelines on the local backend. test_slurm_pipelines.py has them in a queue."""

import json
import os
import re
import shutil

import pytest
from support import ROOT, SMALL, documents, metrics, until
from support.pipelines import PROGRAM, starts, states, step, write_pipeline

from launch.errors import UserError
from launch.record import Run, RunRecord
from launch.runs import step_changes


def tree(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


@pytest.mark.slow
def test_submitted_again_it_does_only_what_is_missing(box):
    fault = box.folder / "fault"
    fault.touch()
    steps = [step("a", "{flags}", "{{a}}"), step("b", "{a}", "--unless", str(fault)), step("c", after=["b"])]
    write_pipeline(box, *steps)
    typed = ["p.toml", "--", "$(touch ran)", "{a}"]
    assert "does what is missing" in box(*typed, ok=False).stderr
    assert states(box) == ["completed", "failed", "stopped"] and starts(box, "p.a") == [["$(touch ran)", "{a}", "{a}"]]
    assert "is a pipeline: name one of its steps" in box.refuses("verify", "p")

    before = tree(box.runs)
    shown = box(*typed, DRY_RUN=1)
    assert re.search(r"a +train +completed\nb +train +to be resumed +a\nc +train +to do +b", shown.stderr)
    assert f"--needs={box.runs}/p.b" in shown.stdout and ".dry-run" not in shown.text and tree(box.runs) == before

    fault.unlink()
    box(*typed)
    assert [len(starts(box, f"p.{name}")) for name in "abc"] == [1, 2, 1]
    assert starts(box, "p.b")[0][0] == str(box.runs / "p.a") and "nothing to do" in box(*typed).stdout
    assert re.findall(r"== (\S+)", box("logs", "p.toml").stdout) == ["p.a", "p.b", "p.c"]

    assert "flags was" in box.refuses("p.toml", "--", "other")
    (box.folder / "project/step.py").write_text(PROGRAM + "# an idea")
    assert "step.py has been edited" in box.refuses(*typed)
    write_pipeline(box, *steps, step("d", after=["c"]))
    box(*typed)
    assert states(box) == ["completed"] * 4
    shutil.rmtree(box.runs / "p.b")
    assert "made from an earlier run of the step b" in box.refuses(*typed)


@pytest.mark.slow
def test_a_bare_cancel_stops_the_whole_and_logs_follows_it(box):
    box.brake.touch()
    write_pipeline(box, step("a", "--while", str(box.brake)), step("b"))
    running = box.start("p.toml")
    until(lambda: starts(box, "p.a"))
    following = box.start("logs", "p")
    assert states(box) == ["running", "pending"] and "another command" in box.refuses("p.toml")
    assert "submit it again" in box("cancel").stdout
    running.communicate()
    assert running.returncode and "p.a: start 1" in following.communicate()[0] and not (box.runs / "p.b").exists()
    box.brake.unlink()
    box("p.toml")
    assert states(box) == ["completed", "completed"]


BAD = {
    "is not TOML": "[steps.b",
    "did you mean TIME": step("b", TIEM=5),
    "TIME must be": step("b", TIME="soon"),
    "did you mean train_tiny": step("b", job="train_tin"),
    "does not come before it": step("b", "{c}") + step("c"),
    "is not a step or a setting": step("b", "{aa}"),
    "after names no step": step("b", after=["z"]),
    "must be a list": step("b", after="a"),
    "holds for the whole pipeline": step("b", BACKEND="slurm"),
    "lower-case letters": step('"../b"'),
    "no step of .* takes RECIPE": '[settings]\nRECIPE = "cpu"',
    "step b: TRAINER=.* did you mean": step("b", TRAINER="{here}/project/stpe.py"),
    "step b: --api-key would be written": step("b", "--api-key=hunter2"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_whole(box, command, message):
    write_pipeline(box, step("a"), BAD[message])
    with pytest.raises(UserError, match=message):
        command(box.folder / "p.toml")
    assert not box.runs.exists() and not box.logs.exists()


@pytest.mark.slow
def test_the_docs_example_takes_a_tokenizer_and_weights_from_steps_that_have_not_run(box):
    (example,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/guides/pipelines.md").read_text())
    longer = '[steps.longer]\njob = "train"\nFORK_FROM = "{tuned}"\nflags = ["--max-train-steps=6"]\n'
    example = example.replace('"bpe:4096"', '"bpe:300"\nTRAIN_TOKENS = 20000\nVAL_TOKENS = 2000')
    example = example.replace('INIT_FROM = "{base}"', 'INIT_FROM = "{base}"\nflags = ["--max-train-steps=4"]')
    (box.folder / "books").mkdir()
    (box.folder / "books/all.txt").write_text("\n\n".join(documents()[:500]))
    (box.folder / "plays.txt").write_text("\n\n".join(documents()[500:]))
    typed = ["p.toml", "--", *SMALL, "--n-head=1", "--max-train-steps=8"]
    (box.folder / "p.toml").write_text(example.replace("--max-train-steps=4", "--n-embd=64"))
    assert "step tuned: p.base has --n-embd 32, not 64" in box.refuses(*typed)

    (box.folder / "p.toml").write_text(example + longer)
    box(*typed)
    books, plays = (box.runs / "p" / name / "tokenizer.json" for name in ("books", "plays"))
    assert books.read_bytes() == plays.read_bytes()
    assert os.path.samefile(box.runs / "p.base/model.safetensors", box.runs / "p.tuned/init/model.safetensors")
    score = json.loads((box.runs / "p.score/eval.json").read_text())
    assert score["val_loss"] == pytest.approx(metrics(box.runs / "p.tuned")["val_loss"])
    assert metrics(box.runs / "p.longer")["steps_completed"] == 6 and "nothing to do" in box(*typed).stdout

    box("train", "--", "--max-train-steps=4", INIT_FROM="p.base", DATA_DIR=plays.parent, RUN_NAME="by_hand")
    for key in ("val_loss", "init_from"):
        assert metrics(box.runs / "by_hand")[key] == metrics(box.runs / "p.tuned")[key]


INPUTS = """
[steps.data]
job = "prepare_data"
DATA_SOURCE = "{here}/plays.txt"
TOKENIZER = "bytes"
TRAIN_TOKENS = "{TRAIN_TOKENS}"
VAL_TOKENS = 2000

[steps.model]
job = "train"
RECIPE = "{here}/mine.toml"
flags = ["{flags}"]

[steps.score]
job = "eval"
MODEL = "{model}"
flags = ["--text={here}/poem.txt"]
"""


def test_a_step_whose_sweep_file_was_edited_is_named_with_that_file(box):
    write_pipeline(box, step("a", SWEEP="{here}/seeds.toml"))
    (box.folder / "seeds.toml").write_text("seeds = [1]\n")
    box("p.toml")
    (box.folder / "seeds.toml").write_text("seeds = [2]\n")
    assert "seeds.toml has been edited" in box.refuses("p.toml")


@pytest.mark.slow
def test_a_result_is_not_kept_once_a_file_of_settings_has_changed(box):
    write_pipeline(box, step("a", "--config=project/given.toml"))
    with open(box.folder / "project/step.py", "a") as program:
        program.write("KERNEL = 'named.cu'\n")
    files = [box.folder / "project" / name for name in ("given.toml", "named.cu", "any.yaml")]
    for path in files:
        path.touch()
    box("p.toml")
    for path in files:
        path.write_text("edited")
        assert f"{path.name} has been edited" in box.refuses("p.toml")
        path.write_text("")


@pytest.mark.slow
def test_a_step_whose_points_have_failed_in_another_run_is_not_taken_for_completed(box):
    write_pipeline(box, step("a", SWEEP="{here}/seeds.toml"))
    (box.folder / "seeds.toml").write_text("seeds = [1]\n")
    box("p.toml", RUN_NAME="first")
    (box.runs / "first.a/seed=1/attempts.jsonl").unlink()
    assert "first.a has not finished seed=1" in box.refuses("p.toml", RUN_NAME="second")


@pytest.mark.slow
def test_a_result_is_not_kept_once_anything_that_it_was_made_from_has_changed(box):
    files = {
        "p.toml": INPUTS,
        "mine.toml": 'extends = "base"\n',
        "base.toml": 'extends = "cpu"\n',
        "plays.txt": "\n\n".join(documents()[:500]),
        "poem.txt": "\n\n".join(documents()[500:520]),
    }
    for name, text in files.items():
        (box.folder / name).write_text(text)
    tokens = box.folder / "tokens"
    sizes = {"DATA_DIR": tokens, "TRAIN_TOKENS": 20_000}
    others = {"DATA_DIR": tokens, "TRAIN_TOKENS": 30_000}
    source = {"DATA_SOURCE": box.folder / "plays.txt", "TOKENIZER": "bytes", "VAL_TOKENS": 2000}
    typed = ["p.toml", "--", *SMALL, "--n-head=1", "--max-train-steps=8", "--time-budget=0.0001"]
    box("prepare_data", **source | sizes)  # by hand, so that the step has no run
    box(*typed, **sizes)

    for name in ("base.toml", "poem.txt"):
        (box.folder / name).write_text(files[name] + "# more\n")
        assert f"{name} has been edited" in box.refuses(*typed, **sizes)
        (box.folder / name).write_text(files[name])

    first_tokens = tokens.rename(box.folder / "first_tokens")
    assert "made from an earlier run of the step data" in box.refuses(*typed, **others)
    box("prepare_data", **source | others)
    assert "its data has been replaced" in box.refuses(*typed, **others)
    shutil.rmtree(tokens)
    first_tokens.rename(tokens)
    assert "nothing to do" in box(*typed, EVAL_BUNDLE=box.folder, **sizes).stdout  # it has no tasks

    box("resume", "p.model", "--", "--time-budget=0", DATA_DIR=tokens)
    assert "p.model/model.safetensors has changed since" in box.refuses(*typed, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["INIT_FROM", "FORK_FROM"])
def test_a_result_is_not_kept_once_a_run_outside_the_pipeline_has_been_trained_again(box, setting):
    (box.folder / "p.toml").write_text(f'[steps.more]\njob = "train"\n{setting} = "base"\nflags = ["{{flags}}"]\n')
    typed = ["p.toml", "--", "--max-train-steps=4"]
    box("train", "--", *SMALL, "--n-head=1", "--max-train-steps=2", RECIPE="cpu", RUN_NAME="base")
    box(*typed)
    shutil.rmtree(box.runs / "base")
    assert "nothing to do" in box(*typed).stdout
    box("train", "--", *SMALL, "--n-head=1", "--max-train-steps=3", RECIPE="cpu", RUN_NAME="base")
    assert "has changed since" in box.refuses(*typed)


@pytest.mark.slow
def test_a_score_is_not_kept_once_its_tokens_or_its_unfinished_model_have_changed(box):
    for name, texts in {"held": documents()[-60:], "other": documents()[-120:-60]}.items():
        (box.folder / f"{name}.txt").write_text("\n\n".join(text[::-1] for text in texts))
        sizes = {"TOKENIZER": "bytes", "TRAIN_TOKENS": 1000, "VAL_TOKENS": 1000}
        box("prepare_data", DATA_SOURCE=f"{name}.txt", DATA_DIR=box.folder / name, **sizes)
    box("train", "--", *SMALL, "--n-head=1", "--max-train-steps=2", RECIPE="cpu", RUN_NAME="base")
    final = box.runs / "base/model.safetensors"
    aside = final.rename(box.folder / "final")  # as if it had stopped at its last checkpoint
    (box.runs / "base/metrics.json").write_text(json.dumps(metrics(box.runs / "base") | {"status": "stopped"}))
    (box.folder / "p.toml").write_text('[steps.score]\njob = "eval"\nMODEL = "base"\nDATA_DIR = "{here}/held"\n')
    box("p.toml")
    assert "nothing to do" in box("p.toml").stdout

    shutil.rmtree(box.folder / "held")
    (box.folder / "other").rename(box.folder / "held")
    assert "its data has been replaced" in box.refuses("p.toml")
    aside.rename(final)
    assert "base has changed since" in box.refuses("p.toml")


@pytest.mark.parametrize(("edited", "counts"), [("cpu", True), ("nanochat", True), ("two_hour", False)])
def test_of_the_shipped_recipes_only_its_own_and_their_bases_outdate_a_step(tmp_path, edited, counts):
    originals = {str(ROOT / f"train/recipes/{edited}.toml"): "an earlier digest"}
    record = RunRecord("train", "local", 1, [], originals=originals)
    (tmp_path / "step.json").write_text(step_changes.step_record({"RECIPE": "cpu"}, {}))
    assert any(step_changes.edited_originals(Run(tmp_path, record))) == counts


@pytest.mark.slow
def test_the_shipped_decays_fork_a_trunk_that_has_not_started(box):
    shown = box("decays", "--", *SMALL, "--n-head=1", "--max-train-steps=20", RECIPE="cpu", DRY_RUN=1)
    assert "from step 12 of decays.trunk" in shown.stderr and not box.runs.exists()
