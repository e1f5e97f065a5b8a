"""The weights that a run hands on are those of the loss that it shows, and no reader takes damaged ones."""

import shutil

import pytest
from support import SMALL, history, metrics, prepare, train
from support.trained import SHORT, run_here, train_here
from support.trainers import CPU
from support.written_runs import edit, write_record

import train_gpt as gpt
from harness import errors
from harness.errors import DamagedFile
from harness.flags import parse_config
from harness.loading import import_trainer
from harness.ranks import World
from launch.errors import UserError
from launch.runtime import attempts
from programs.chain import Chain
from programs.chain_config import ChainConfig
from programs.ensemble import Ensemble

pytestmark = pytest.mark.slow

# It learns 600 tokens by heart. Its windows widen after the best epoch, so the last phase is not that epoch's.
OVERFIT = [
    *("--recipe=cpu", "--no-cpu-bf16", "--num-epochs=60", "--max-train-steps=32", "--eval-every=4"),
    *("--schedule-epochs=8", "--windows=[[0, 0.125, 0.25], [7, 0.5, 1.0]]", "--checkpoint-every=28"),
]


@pytest.fixture(scope="module")
def little(text, tmp_path_factory):
    return prepare(text, tmp_path_factory.mktemp("little") / "bytes", "--train-tokens=600", "--val-tokens=1100")


@pytest.fixture(scope="module")
def overfit(little, tmp_path_factory):
    return train_here(little, tmp_path_factory.mktemp("overfit") / "run", *OVERFIT)


@pytest.fixture(scope="module")
def older(little, second_release, tmp_path_factory):
    module = import_trainer(second_release / "train/train_gpt.py", "released_train_gpt_2")
    return train_here(little, tmp_path_factory.mktemp("older") / "run", *OVERFIT, module=module)


def zero_some(path):
    """As a disk does that loses a block: the length and the header stay."""
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size - 9000)
        file.write(bytes(4096))


def best_row(folder):
    return min((row for row in history(folder) if "val/loss" in row), key=lambda row: row["val/loss"])


def failures(command, *words):
    return [check["found"] for check in command("verify", *words, "--json", code=1)["checks"] if not check["ok"]]


def test_the_best_epoch_is_shown_and_handed_on(box, command, overfit, little):
    folder = shutil.copytree(overfit, box.runs / "run")
    best = best_row(folder)
    loss, bits = best["val/loss"], best["val/bits_per_byte"]
    assert loss < history(folder)[-1]["val/loss"] - 0.02 and best["_step"] < 28
    (row,) = command("report", "--json")["runs"]
    assert (row["best_val_loss"], row["val_loss"], row["bits_per_byte"]) == (loss, loss, bits)
    assert command("report").splitlines()[1].split()[2:4] == [f"{loss:.4f}", f"{bits:.4f}"]

    box("train", "--", "--max-train-steps=1", "--eval-tokens=1024", INIT_FROM="run", RUN_NAME="tuned", DATA_DIR=little)
    tuned = metrics(box.runs / "tuned")
    assert tuned["initial_val_loss"] == pytest.approx(loss, 1e-6) and tuned["init_from"]["steps"] == best["_step"]


def test_a_run_that_is_resumed_after_its_best_epoch_hands_on_the_same_bits(overfit, little, tmp_path):
    for stop_at in (best_row(overfit)["_step"] + 1, None):
        resumed = train_here(little, tmp_path / "run", *OVERFIT, stop_at=stop_at)
    assert (resumed / "model.safetensors").read_bytes() == (overfit / "model.safetensors").read_bytes()
    assert metrics(resumed)["bits_per_byte"] == metrics(overfit)["bits_per_byte"]


def test_two_ranks_hand_on_the_best_epoch_that_one_rank_saved(overfit, little, tmp_path):
    ending = shutil.ignore_patterns("step_000000032", "model.safetensors", "metrics.json")
    resumed = shutil.copytree(overfit, tmp_path / "run", ignore=ending)
    assert "resumed from step 28" in train(little, resumed, *SHORT, *OVERFIT, ranks=2, SLOWRUN_MG_GROUPS=None).stdout
    assert (resumed / "model.safetensors").read_bytes() == (overfit / "model.safetensors").read_bytes()


def test_an_older_run_shows_the_loss_of_its_weights_beside_its_score(box, command, older, little):
    shutil.copytree(older, box.runs / "old")
    # This one goes on with today's trainer, from a checkpoint that lacks the best epoch's weights.
    ending = shutil.ignore_patterns("step_000000032", "model.safetensors", "metrics.json")
    train_here(little, shutil.copytree(older, box.runs / "resumed", ignore=ending), *OVERFIT)
    last, score = history(older)[-1], best_row(older)["val/loss"]
    expected = f"{last['val/loss']:.4f} {last['val/bits_per_byte']:.4f} {score:.4f} (best_epoch)"
    for name in ("old", "resumed"):
        assert expected in " ".join(command("report", name).split())
        assert f"{last['val/loss']:.4f} (score {score:.4f})" in command("status", name)


def test_every_reader_refuses_damaged_weights_and_a_resume_rebuilds_them(box, command, data):
    flags = ["--n-layer=2", "--n-embd=32", "--seq-len=32", "--total-batch-size=512", "--max-train-steps=4"]
    box("train_tiny", "--", *flags, "--eval-tokens=1024", RUN_NAME="run", TORCHRUN=0, TRAINER=gpt.__file__)
    weights = box.runs / "run/model.safetensors"
    sound = weights.read_bytes()
    zero_some(weights)

    (found,) = failures(command)
    assert "does not match its checksum" in found and "resume run rebuilds it" in found
    for words, settings in [
        (["sample"], {}),
        (["sample", weights], {}),
        (["export", "--hf", box.folder / "hf"], {}),
        (["eval"], {"MODEL": "run"}),
        (["train"], {"INIT_FROM": "run"}),
    ]:
        assert "does not match its checksum" in box.refuses(*words, **settings)
    with pytest.raises(DamagedFile, match="checksum"):
        gpt.load_model(weights)
    assert "`resume` rebuilds them" in command("clean", "--yes") and list(weights.parent.glob("checkpoints/*/state*"))

    box("resume")
    assert weights.read_bytes() == sound
    assert "cleaned 1 run" in command("clean", "--yes")


def test_the_weights_of_another_run_and_a_damaged_checkpoint_are_refused(box, command, overfit, real):
    folder = shutil.copytree(overfit, box.runs / "run")
    shutil.copy(real / "model.safetensors", folder)
    assert "is not the file that this run wrote" in failures(command)[0]
    checkpoint = max(folder.glob("checkpoints/*/state.safetensors"))
    zero_some(checkpoint)
    with pytest.raises(DamagedFile, match="checksum"):
        gpt.load_model(checkpoint)
    with pytest.raises(UserError, match="checksum"):
        command("sample", checkpoint)


def test_a_finished_run_without_its_weights_does_not_hand_on_its_last_checkpoint(box, overfit):
    folder = shutil.copytree(overfit, box.runs / "run", ignore=shutil.ignore_patterns("model.safetensors"))
    with pytest.raises(errors.UserError, match="resume it, which rebuilds them"):
        gpt.load_model(folder)


def test_an_ensemble_is_rebuilt_from_sound_snapshots_and_from_no_others(box, command, data):
    run = box.runs / "run"

    def work(program, folder):
        flags = [*SMALL, "--recipe=unlimited", "--num-epochs=4", "--max-train-steps=4", "--wandb-project="]
        cfg, _ = parse_config([*flags, f"--input-bin={data}", f"--run-dir={folder}"], ChainConfig)
        run_here(program(cfg, World(CPU)))
        attempts.add(folder, job="1", submission=1, event="end", outcome="completed")

    work(Chain, run / "chain_0")
    work(Ensemble, run)
    bundle = (run / "trainer.py").read_text()
    stages = [{"name": "chains", "points": ["chain_0"]}, {"name": "ensemble", "points": [""]}]
    edit(write_record(run, [""], bundle) / "run.json", stages=[stage | {"trains": True} for stage in stages])
    weights = run / "model.safetensors"
    sound = weights.read_bytes()
    zero_some(weights)
    assert "snapshots go only with --also snapshots,weights" in command("clean", "--also=snapshots", "--yes")
    work(Ensemble, run)
    assert weights.read_bytes() == sound

    snapshot = min(run.glob("chain_0/snapshots/*"))
    zero_some(snapshot)
    zero_some(run / "chain_0/model.safetensors")
    found = " ".join(failures(command, "run/chain_0"))
    assert f"damaged: snapshots/{snapshot.name}" in found and "model.safetensors is damaged" in found
    weights.unlink()
    with pytest.raises(DamagedFile, match=f"{snapshot.name} is damaged"):
        work(Ensemble, run)


@pytest.mark.parametrize("version", [1, 2])
def test_older_weights_are_held_against_their_checkpoint(box, command, release, second_release, version):
    """They have no checksum. A high learning rate makes an average the best, which a checkpoint stores in stacks."""
    flags = ["--n-layer=2", "--n-embd=32", "--seq-len=32", "--total-batch-size=512", "--max-train-steps=12"]
    flags += ["--eval-every=3", "--eval-tokens=1024", "--average-epochs=45", "--lr-multiplier=60", "--decay-part=0.01"]
    box("train_tiny", "--", *flags, RUN_NAME="run", root={1: release, 2: second_release}[version])
    weights = box.runs / "run/model.safetensors"
    sound = weights.read_bytes()
    assert metrics(weights.parent)["saved_weights"] in ("ema", "average")
    assert "WOULD REMOVE" in command("clean")

    zero_some(weights)
    assert "differs from the run's last checkpoint" in failures(command)[0]
    with pytest.raises(UserError, match="is damaged"):
        command("sample")
    assert "nothing to remove" in command("clean", "--yes")
    box("resume")
    assert weights.read_bytes() == sound
