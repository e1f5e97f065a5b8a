"""The trainer against those of the earlier releases: the same bits, and the run folders that they write."""

import inspect
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import history, losses, metrics, refusal, run, train
from support.trained import train_here
from support.trainers import CPU, engine_for, some_rows

import train_gpt as gpt
from harness.files import read_tensors, sha256_of
from harness.loading import import_trainer
from harness.older_formats import RELEASED_TRAINERS, VERSION_1_RECIPES, present_checkpoint

FLAGS = ["--n-layer=4", "--max-train-steps=12", "--eval-every=3", "--eval-tokens=512", "--device-batch-size=6"]
# After step 10, the exponential average has begun, and that of the last checkpoints has two members or more.
AVERAGES = "--average-epochs=45"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def files(release, second_release):
    """Each release's trainer, by the version of the formats that it writes."""
    return {1: release / "train/train_gpt.py", 2: second_release / "train/train_gpt.py"}


@pytest.fixture(scope="module")
def released(files):
    return {version: import_trainer(path, f"released_train_gpt_{version}") for version, path in files.items()}


def last_checkpoint(folder):
    return max(folder.glob("checkpoints/*/state.safetensors"))


def final_weights(folder):
    """By the names that versions 1 and 2 gave them."""
    tensors = load_file(folder / "model.safetensors")
    return {name.replace(".attn.", ".").replace(".mlp.", "."): x for name, x in tensors.items()}


def assert_the_same_run(now, then, flags):
    """`then` is a release's. The whole of its last checkpoint is compared too, in the present format."""
    torch.testing.assert_close(final_weights(now), final_weights(then), atol=0, rtol=0)
    assert losses(now) == losses(then)
    assert metrics(now)["scores"] == metrics(then)["scores"]

    ours, about = read_tensors(last_checkpoint(now))
    theirs = present_checkpoint(*read_tensors(last_checkpoint(then)), engine_for(*flags).optimizer.banks)
    assert about["schema_version"] == 3
    ours = {name: x for name, x in ours.items() if not name.startswith(("best/", "validations/"))}  # new in format 3
    assert all("/variance/" in name for name in theirs.keys() - ours.keys())  # classic Muon stored one, and used none
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=0, rtol=0)


def test_the_releases_are_known_by_their_digests(files):
    assert {version: sha256_of(path) for version, path in files.items()} == RELEASED_TRAINERS


@pytest.mark.parametrize(
    ("version", "recipe", "more"),
    [
        (1, "tiny", ""),
        (1, "slow", ""),
        pytest.param(1, "two_hour", "", marks=slow),
        (1, "nanochat", ""),
        (2, "tiny", "--mg-groups=2 --mlp-hidden=32"),  # the MLP's matrices share a bank with attention's
        pytest.param(2, "slow", "--mg-groups=2", marks=slow),
        pytest.param(2, "two_hour", "", marks=slow),
        pytest.param(2, "nanochat", "", marks=slow),
        pytest.param(2, "tiny_next", "--mg-groups=2 --mixture-rows=4", marks=slow),
    ],
)
@pytest.mark.slow
def test_a_recipe_gives_the_same_bits_and_its_old_command_resumes_it(released, data, tmp_path, version, recipe, more):
    old = released[version]
    flags = [f"--recipe={recipe}", *FLAGS, AVERAGES, *more.split()]
    present_flags = [*flags, f"--recipe={VERSION_1_RECIPES.get(recipe, recipe)}"] if version == 1 else flags
    then = train_here(data, tmp_path / "then", *flags, module=old)
    now = train_here(data, tmp_path / "now", *present_flags)
    resumed = train_here(data, tmp_path / "resumed", *flags, module=old, stop_at=10)
    assert read_tensors(last_checkpoint(resumed))[1]["schema_version"] == version
    for stop_at in (11, None):  # the second time, the folder is of the present version
        train_here(data, resumed, *flags, stop_at=stop_at)
    assert_the_same_run(now, then, present_flags)
    assert_the_same_run(resumed, then, present_flags)
    assert metrics(then).keys() <= metrics(now).keys()
    assert history(then)[-1].keys() <= history(now)[-1].keys()

    rows = some_rows()
    for weights in (then / "model.safetensors", last_checkpoint(then), *sorted(then.glob("snapshots/*"))[:1]):
        theirs, their_phase, _ = old.load_model(weights, CPU)
        ours, phase, _ = gpt.load_model(weights)
        assert type(ours) is gpt.GPT
        assert torch.equal(ours.token_losses(rows, phase), theirs.token_losses(rows, their_phase))
        if version > 1:  # a trainer of format 1 gives no logits
            assert torch.equal(ours.logits(rows[:, :20]), theirs.logits(rows[:, :20]))


@slow
@pytest.mark.parametrize("version", [1, 2])
def test_what_two_ranks_of_a_release_saved_resumes_to_the_same_bits(files, data, tmp_path, version):
    flags = [*FLAGS, AVERAGES, "--checkpoint-every=10"]
    then = tmp_path / "then"
    train(data, then, *flags, ranks=2, program=files[version])
    assert {"ema", "average"} <= metrics(then)["scores"].keys()

    # This is what a kill after the checkpoint of step 10 leaves.
    ending = shutil.ignore_patterns("step_000000012", "model.safetensors", "metrics.json")
    resumed = shutil.copytree(then, tmp_path / "resumed", ignore=ending)
    assert "resumed from step 10" in train(data, resumed, *flags, ranks=2).stdout
    assert_the_same_run(resumed, then, flags)


@pytest.mark.slow
def test_an_old_run_with_its_own_recipe_resumes_on_two_ranks(released, data, tmp_path):
    (tmp_path / "my.toml").write_text('extends = "slow"\nweight_decay = 1')
    flags = [f"--recipe={tmp_path}/my.toml", *FLAGS]
    train_here(data, tmp_path / "run", *flags, module=released[1], stop_at=5)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert "resumed from step 5" in train(data, tmp_path / "run", *flags, ranks=2, SLOWRUN_MG_GROUPS=None).stdout
    config = json.loads((tmp_path / "run/config.json").read_text())["config"]
    assert (config["mg_every"], config["dropout"], metrics(tmp_path / "run")["status"]) == (0, 0.1, "completed")
    assert "--mg-every was 0, now 1" in refusal(train(data, tmp_path / "copy", *flags, "--mg-every=1", ok=False))


@slow
@pytest.mark.parametrize("version", [1, 2])
def test_old_chains_are_resumed_and_mixed(files, data, tmp_path, version):
    """Chain 0 goes on from within its second cycle, so its teacher comes from the old checkpoint."""
    flags = ["--recipe=unlimited", "--num-epochs=4", "--max-train-steps=4", "--checkpoint-every=3"]
    old_chain = files[version].with_name("chain.py")
    then, mixed = tmp_path / "then", tmp_path / "run"
    train(data, then, *flags, program=old_chain)
    train(data, mixed / "chain_1", *flags, "--chain=1", program=old_chain)
    ending = shutil.ignore_patterns("step_000000004*", "model.safetensors", "metrics.json")
    resumed = shutil.copytree(then, mixed / "chain_0", ignore=ending)
    assert "resumed from step 3" in train(data, resumed, *flags, program=["train", "chain"]).stdout
    assert metrics(resumed)["val_loss"] == pytest.approx(metrics(then)["val_loss"], abs=1e-8)
    if version == 2:  # version 1 rounds the gradient of a distilling step differently
        torch.testing.assert_close(final_weights(resumed), final_weights(then), atol=0, rtol=0)

    train(data, mixed, *flags, program=["train", "ensemble"])
    assert metrics(mixed)["ensemble_members"] == 4
    assert run(sys.executable, "train", "sample", mixed, "--tokens=5", "--prompt=A").stdout.startswith("A")


def test_load_model_takes_the_calls_that_it_took(released):
    """It is the one function of the trainer that the releases' docs show."""
    ours = list(inspect.signature(gpt.load_model).parameters.values())
    for old in released.values():
        theirs = list(inspect.signature(old.load_model).parameters)
        assert [p.name for p in ours[: len(theirs)]] == theirs
        assert all(p.default is not p.empty for p in ours[len(theirs) :])
