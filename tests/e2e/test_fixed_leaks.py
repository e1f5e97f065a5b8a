"""The losses of code that saw later tokens never become the result of the code that replaces it."""

import json

import pytest
from support import ROOT, SMALL, history, metrics, train
from support.evaluated import evaluate_here
from support.trained import train_here
from support.trainers import after, edited, write_copy

from harness.errors import UserError

pytestmark = pytest.mark.slow

AHEAD = "x = x + 9 * x.roll(-1, 1)"
FLAGS = ["--mg-every=0", "--max-train-steps=60", "--eval-every=10", "--lr-multiplier=4", "--dropout=0"]


def leak(condition):
    """It begins too late for the self-check's small run."""
    return after("            x = embedded", f"if {condition}:", f"    {AHEAD}")


def test_a_run_that_leaked_to_its_end_keeps_no_loss_of_the_leak(box, tmp_path):
    copy = write_copy(tmp_path / "my.py", leak("20 <= phase.step < 200"))
    box("train_tiny", "--", *SMALL, *FLAGS, TRAINER=copy, RUN_NAME="run", ok=False)
    assert "fix your trainer, and start a new run" in box("verify", "run", ok=False).stdout
    assert "predictions depend on later tokens" in box("eval", MODEL="run", RUN_NAME="scored", ok=False).text
    assert not (box.runs / "scored/eval.json").exists()

    bundle = box.runs / "run/trainer.py"
    bundle.write_text(bundle.read_text().replace(AHEAD, "pass"))
    box("resume", "run")  # the leak was found before the last checkpoint, so some steps are left
    box("verify", "run")
    result = metrics(box.runs / "run")
    leaking = [loss for step, loss in result["validations"] if 20 < step <= result["replaced_at"]]
    assert leaking and not set(leaking) & set(result["scores"].values())


def test_one_that_was_stopped_after_its_last_step_cannot_be_mended(data, tmp_path):
    crash = after("        averages = []", "1 / 0")
    faulty = edited(tmp_path / "faulty.py", leak("20 <= phase.step < 200"), crash)
    with pytest.raises(ZeroDivisionError):
        train_here(data, tmp_path / "run", *FLAGS, "--no-self-check", module=faulty)
    with pytest.raises(UserError, match="The run's losses are the earlier code's"):
        train_here(data, tmp_path / "run", *FLAGS)


def test_an_average_that_was_refused_is_refused_again_once_its_edit_is_undone(data, tmp_path):
    too_likely = ("probabilities = (-losses).exp()", "probabilities = 1.5 * (-losses).exp()")
    flags = [*FLAGS, "--recipe=slow_2026_07", "--max-train-steps=20", "--schedule-epochs=1"]
    with pytest.raises(UserError, match="weights sum to 1.5000"):
        train_here(data, tmp_path / "run", *flags, module=edited(tmp_path / "faulty.py", too_likely))
    for check in ("--self-check", "--no-self-check"):  # the shipped trainer's runs are verified with either
        with pytest.raises(UserError, match="weights sum to 1.5000"):
            train_here(data, tmp_path / "run", *flags, check)


def test_an_unfinished_run_is_scored_only_until_it_begins_to_leak(box, tmp_path):
    copy = write_copy(tmp_path / "my.py", leak("20 <= phase.step < 200"))
    flags = [*SMALL, *FLAGS, "--max-train-steps=24", "--keep-checkpoints-at=10,22"]
    box("train_tiny", "--", *flags, TRAINER=copy, RUN_NAME="run", ok=False)
    before, since = (box.runs / f"run/checkpoints/step_{step:09d}/state.safetensors" for step in (10, 22))
    box("eval", MODEL=before)
    assert "predictions depend on later tokens" in box("eval", MODEL=since, ok=False).text


def test_validation_rows_of_an_edits_own_are_refused(data, tmp_path):
    fewer = after("        super().set_up()", "self.val_rows.spans = self.val_rows.spans[:16]")
    with pytest.raises(UserError, match="not the rows that the run's flags choose"):
        train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "my.py", fewer))


def test_so_are_validation_tokens_that_an_edit_rewrites(data, tmp_path):
    lines = ["take = self.val_rows.take", "self.val_rows.take = lambda rows: take(rows).clamp(max=110)"]
    module = edited(tmp_path / "my.py", after("        super().set_up()", *lines))
    with pytest.raises(UserError, match="other tokens than their file"):
        train_here(data, tmp_path / "run", *FLAGS, module=module)


@pytest.mark.parametrize("flags", [[], ["--average=probabilities", "--num-epochs=3", "--average-epochs=3"]])
def test_after_a_fix_only_the_later_validations_count(flags, data, tmp_path):
    faulty = edited(tmp_path / "faulty.py", leak("20 <= phase.step < 200"))
    fixed = edited(tmp_path / "fixed.py", leak("phase.step < 0"))
    run = train_here(data, tmp_path / "run", *FLAGS, *flags, module=faulty, stop_at=52)
    train_here(data, run, *FLAGS, *flags, module=fixed, stop_at=55)
    train_here(data, run, *FLAGS, *flags, module=fixed)

    *earlier, last = [row["val/loss"] for row in history(run) if "val/loss" in row]
    assert min(earlier) < last - 0.1
    assert (metrics(run)["scores"]["best_epoch"], metrics(run)["replaced_at"]) == (last, 52)
    assert metrics(run)["best_val_loss"] > min(earlier) + 0.05
    scored = evaluate_here(run, tmp_path / "eval", f"--input-bin={data}")
    assert scored["val_loss"] == pytest.approx(metrics(run)["val_loss"], 1e-5)


def test_nor_are_the_earlier_snapshots_mixed_afterwards(data, tmp_path):
    flags = [*FLAGS, "--average=probabilities", "--average-epochs=75", "--logit-avg-mode=equal"]
    faulty = edited(tmp_path / "faulty.py", leak("20 <= phase.step < 200"))
    fixed = edited(tmp_path / "fixed.py", leak("phase.step < 0"))
    run = train_here(data, tmp_path / "run", *flags, module=faulty, stop_at=35)
    assert list(run.glob("snapshots/step_*"))
    train_here(data, run, *flags, module=fixed)
    own = pytest.approx(metrics(run)["scores"]["equal_mixture"], abs=1e-3)
    assert evaluate_here(run, tmp_path / "eval", f"--input-bin={data}", "--mixture=equal")["val_loss"] == own
    again = [*flags, "--eval-logit-avg", f"--logit-avg-dir={run}/snapshots", f"--output-json={tmp_path}/again.json"]
    train(data, tmp_path / "again", *again, "--eval-tokens=1024", program=[tmp_path / "fixed.py"])
    assert json.loads((tmp_path / "again.json").read_text())["scores"]["equal_mixture"] == own


def test_a_new_comment_replaces_no_code(data, tmp_path):
    harmless = after("            x = embedded", "x = x * 1")
    commented = after("        averages = []", "# a thought", "")
    whole = train_here(data, tmp_path / "whole", *FLAGS, module=edited(tmp_path / "a/my.py", harmless))
    run = train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "b/my.py", harmless), stop_at=52)
    train_here(data, run, *FLAGS, module=edited(tmp_path / "c/my.py", harmless, commented))
    assert (metrics(run)["replaced_at"], len(metrics(run)["trainers"])) == (0, 2)
    assert metrics(run)["scores"] == metrics(whole)["scores"]


def test_a_new_comment_does_not_hide_a_leak_in_the_best_epoch(data, tmp_path):
    faulty = leak("20 <= phase.step < 52")
    run = train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "my.py", faulty), stop_at=55)
    commented = edited(tmp_path / "later/my.py", faulty, after("        averages = []", "# a thought"))
    with pytest.raises(UserError, match="once it is trained the model's predictions depend on later tokens"):
        train_here(data, run, *FLAGS, module=commented)


def muffling(condition):
    """Once that holds, the model is worse, so that an earlier epoch is the best."""
    output = "return self.stack(x, embedded, phase, dropped, stage).to(self.dtype)"
    return output, f"{output} * (0.1 if {condition} else 1)"


IN_AN_ATTRIBUTE = [
    muffling("getattr(self, 'is_late', True)"),
    after("        phase = self.schedule.at(progress.step)", "self.model.is_late = progress.step >= 52"),
]


def test_a_new_comment_does_not_hide_that_the_best_epoch_loads_as_another_model(data, tmp_path):
    run = train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "my.py", *IN_AN_ATTRIBUTE), stop_at=55)
    commented = edited(tmp_path / "later/my.py", *IN_AN_ATTRIBUTE, after("        averages = []", "# a thought"))
    with pytest.raises(UserError, match="when they are loaded"):
        train_here(data, run, *FLAGS, module=commented)


def test_a_fix_after_the_last_step_is_the_code_that_loads_the_best_epoch(data, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(UserError, match="when they are loaded"):
        train_here(data, run, *FLAGS, module=edited(tmp_path / "a.py", *IN_AN_ATTRIBUTE))
    with pytest.raises(UserError, match="undo that edit"):  # and this mistake does not end the run for good
        train_here(data, run, *FLAGS, module=edited(tmp_path / "b.py", muffling("phase.step >= 520")))
    train_here(data, run, *FLAGS, module=edited(tmp_path / "c.py", muffling("phase.step >= 52")))
    assert metrics(run)["saved_weights"] == "best_epoch"
    scored = evaluate_here(run, tmp_path / "eval", f"--input-bin={data}")
    assert scored["val_loss"] == pytest.approx(metrics(run)["val_loss"], 1e-5)


def test_a_leak_that_has_ended_is_found_in_the_best_epoch(data, tmp_path):
    module = edited(tmp_path / "my.py", leak("20 <= phase.step < 52"))
    with pytest.raises(UserError, match="once it is trained the model's predictions depend on later tokens"):
        train_here(data, tmp_path / "run", *FLAGS, module=module)
    for _ in range(2):
        with pytest.raises(UserError, match="with code whose losses were wrong"):
            train_here(data, tmp_path / "run", *FLAGS)


def test_an_edit_after_the_last_step_may_mend_the_finish(data, tmp_path):
    line = "        averages = []"
    with pytest.raises(ZeroDivisionError):
        train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "a.py", after(line, "1 / 0")))
    run = train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "b.py", after(line, "1 / 1")))
    assert (metrics(run)["status"], len(metrics(run)["trainers"])) == ("completed", 2)


AT_THE_FULL_SIZE = {  # the self-check's four rows are too few to show these
    "its score first is not the mean": after(
        "        averages = []", 'scores["first"] = self.score()[0][:8].mean().item()'
    ),
    "its val/loss, .* is not the mean": (
        "        losses, bits = self.score()  # [validation rows, T]",
        "        self.val_rows.spans = self.val_rows.spans[:8]\n        losses, bits = self.score()",
    ),
}


@pytest.mark.parametrize("message", AT_THE_FULL_SIZE)
def test_a_loss_on_a_part_of_the_rows_is_refused_in_the_run_itself(message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "my.py", AT_THE_FULL_SIZE[message]))


def test_nats_as_the_historys_bits_per_byte_are_refused(data, tmp_path):
    line = '            row["val/bits_per_byte"] = bits'
    with pytest.raises(UserError, match=r"its val/bits_per_byte, .* is not what self\.score"):
        train_here(data, tmp_path / "run", *FLAGS, module=edited(tmp_path / "my.py", (line, f"{line} * math.log(2)")))


@pytest.mark.parametrize("fix", ["other code", "a flag"])
def test_a_fork_with_the_fix_takes_no_member_of_its_parents_average(fix, box, tmp_path):
    copy = write_copy(tmp_path / "my.py", leak("20 <= phase.step < 200 and self.cfg.grad_clip < 50"))
    averaging = ["--average=probabilities", "--average-epochs=3", "--num-epochs=3", "--keep-checkpoints-at=52"]
    box("train_tiny", "--", *SMALL, *FLAGS, *averaging, "--grad-clip=1", TRAINER=copy, RUN_NAME="faulty", ok=False)
    if fix == "a flag":
        box("fork", "faulty", "--step=52", "--", "--grad-clip=100", RUN_NAME="fixed")
    else:
        box("fork", "faulty", "--step=52", TRAINER=ROOT / "train/train_gpt.py", RUN_NAME="fixed")
    fixed = metrics(box.runs / "fixed")
    assert min(loss for step, loss in fixed["validations"] if step <= 52) < fixed["val_loss"] - 0.1
    assert fixed["best_val_loss"] == pytest.approx(fixed["val_loss"], abs=0.01)
