"""A file that an edited trainer reads is part of its code: it separates arms, and `eval` takes the run's own."""

import json

import pytest
from support import BRIEF, metrics
from support.trainers import after, write_copy

pytestmark = pytest.mark.slow

FLAGS = [*BRIEF, "--max-train-steps=4", "--mg-every=0"]
SCALED = after("            x = embedded", "x = x + gain() * F.pad(embedded[:, :-1], (0, 0, 1, 0))")


def defining_gain(*lines):
    return "class MLP(", "\n".join(lines) + "\n\n\nclass MLP("


def reading(name):
    return defining_gain(f"GAIN = float(open({name!r}).read())", "def gain():", "    return GAIN")


FILES = {  # where it lies, how it is written, and the edit that reads it
    "a relative path": ("work/gain.yaml", "{}", reading("./gain.yaml")),
    "config.json": ("work/config.json", "{}", reading("config.json")),
    "a late import": (
        "work/my_gain.py",
        "GAIN = {}",
        defining_gain("def gain():", "    import my_gain", "    return my_gain.GAIN"),
    ),
    "PYTHONPATH": (
        "lib/my_gain.py",
        "GAIN = {}",
        defining_gain("import my_gain", "def gain():", "    return my_gain.GAIN"),
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_change_to_it_is_another_arm_and_leaves_a_trained_model_as_it_was(kind, box, command, data, tmp_path):
    name, content, edit = FILES[kind]
    path = tmp_path / name
    path.parent.mkdir()
    copy = write_copy(tmp_path / "work/my.py", SCALED, edit)
    options = {"DATA_DIR": data, "PYTHONPATH": tmp_path / "lib", "PYTHONDONTWRITEBYTECODE": 1, "cwd": copy.parent}
    for seed, gain in ((1, 0.25), (2, 4.0)):
        path.write_text(content.format(gain))
        box("train_tiny", "--", *FLAGS, f"--seed={seed}", TRAINER=copy, RUN_NAME=f"run{seed}", **options)
    assert len(command("report", "run1", "run2", "--json")["arms"]) == 2

    if kind == "PYTHONPATH":
        assert "has changed since this run" in box("eval", MODEL="run1", ok=False, **options).text
        path.write_text(content.format(0.25))
    box("eval", MODEL="run1", RUN_NAME="score", **options)
    scored = json.loads((box.runs / "score/eval.json").read_text())
    assert scored["val_loss"] == pytest.approx(metrics(box.runs / "run1")["val_loss"], abs=1e-5)


def test_a_pass_of_the_self_check_does_not_outlast_a_change_to_it(box, data, tmp_path):
    (tmp_path / "work").mkdir()
    peeking = after("            x = embedded", "x = x + gain() * F.pad(embedded[:, 1:], (0, 0, 0, 1))")
    copy = write_copy(tmp_path / "work/my.py", peeking, reading("gain.yaml"))
    options = {"DATA_DIR": data, "TRAINER": copy, "cwd": copy.parent}
    (copy.parent / "gain.yaml").write_text("0")
    box("train_tiny", "--", *FLAGS, **options)
    (copy.parent / "gain.yaml").write_text("1")
    assert "fails its self-check" in box.refuses("train_tiny", "--", *FLAGS, **options)
