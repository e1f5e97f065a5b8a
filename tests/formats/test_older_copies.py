"""Self-contained copies of both releases' trainers, which run through a bundle with adapters."""

import ast
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import SMALL, TWO_GROUPS, environ, losses, metrics, refusal, train
from support.fine_tuned import fine_tune_here
from support.services.s3 import S3
from support.trained import train_here
from support.trainers import write_copy

from bundler.files import BundleError
from bundler.joining import PORTABLE
from bundler.making import make_bundle
from bundler.parts import HEADING, trainer_within
from harness.files import read_json, sha256_of

COSINE = ("F.silu(", "torch.cos(")
LEAK = ("F.silu(", "(lambda u: u + u.roll(-1, dims=1))(")
# A second average in AdamW's update, which no checkpoint holds.
UNSAVED = [
    ("def adamw_update(", "SLOW = {}\n\n\ndef adamw_update("),
    (
        '    state["momentum"].lerp_(grad, 1 - beta1)\n',
        "    slow = SLOW.setdefault(weights.data_ptr(), torch.zeros_like(grad)).lerp_(grad, 0.1)\n"
        '    state["momentum"].lerp_(grad + slow, 1 - beta1)\n',
    ),
]
SHORT = ["--max-train-steps=4", "--eval-tokens=512", "--wandb-project="]


@pytest.fixture(params=["release", "second_release"])
def old(request):
    """A release's folder train/."""
    return request.getfixturevalue(request.param) / "train"


def bundled(old, folder, *edits, program=""):
    copy = write_copy(folder / "my_gpt.py", *edits, original=old / "train_gpt.py")
    (folder / "bundle.py").write_text(make_bundle(copy, program))
    return folder / "bundle.py"


def alone(old, folder, *edits):
    """The release's own train/, with its trainer edited."""
    shutil.copytree(old, folder)
    return write_copy(folder / "train_gpt.py", *edits, original=old / "train_gpt.py").parent


def ask(bundle, question, **request):
    command = [sys.executable, "-I", bundle, question]
    output = subprocess.check_output(command, input=json.dumps(request), env=environ(**TWO_GROUPS), text=True)
    return json.loads(output.splitlines()[-1])


def assert_same_weights(one, other):
    weights = [load_file(folder / "model.safetensors") for folder in (one, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_bundle_holds_the_copy_and_the_recipes_beside_it(second_release, tmp_path):
    copy = alone(second_release / "train", tmp_path / "train", COSINE) / "train_gpt.py"
    (tmp_path / "train/recipes/slow.toml").write_text("n_layer = 77")
    bundle = make_bundle(copy)
    assert trainer_within(bundle) == copy.read_text() and "n_layer = 77" in bundle


def test_the_adapters_have_every_name_that_the_rest_asks_for(old, tmp_path):
    """For one that they lack, the bundler would bring in the present harness's, which knows no such copy."""
    text = bundled(old, tmp_path, program="chain").read_text()
    headings = list(HEADING.finditer(text))
    ends = [*(found.start() for found in headings[1:]), len(text)]
    code = {
        found[2].removeprefix("train/").removesuffix(".py").replace("/", "."): ast.parse(text[found.end() : end])
        for found, end in zip(headings, ends, strict=True)
    }
    others = {name for name in code if name.startswith("harness.") and not PORTABLE.fullmatch(name)}
    lenders = {"harness.config", "harness.token_files", "harness.vocabulary"}
    assert others == {"harness.ledger", "harness.older_formats", "harness.source", "harness.code_scan", *lenders}

    # Those three may lend only what depends on no trainer.
    defined = {getattr(node, "name", None) for name in lenders for node in code[name].body}
    used = {node.id for name in code.keys() - lenders for node in ast.walk(code[name]) if isinstance(node, ast.Name)}
    assert defined & used == {"absolute", "cached_gpt2_vocabulary"}


def test_what_a_bundle_would_not_run_is_refused(release, second_release, tmp_path):
    with pytest.raises(BundleError, match="edited where it starts"):
        bundled(second_release / "train", tmp_path, ("    Trainer(cfg, world).run()", "    Mine(cfg, world).run()"))
    with pytest.raises(BundleError, match="no fast kernels"):
        bundled(release / "train", tmp_path, program="benchmark")


@pytest.mark.slow
def test_it_is_described_checked_and_trains_the_same_bits_as_alone(old, data, tmp_path):
    bundle = bundled(old, tmp_path, COSINE)
    flags = ["--recipe=slow", *SHORT]
    (described,) = ask(bundle, "--describe", variants=[[*SMALL, *flags]], data=str(data))["runs"]
    assert (described["steps"], described["self_check"]["outcome"]) == (4, "needed")

    ours = tmp_path / "ours"
    ours.mkdir()
    (ours / "STOP").touch()
    assert "self-check: passed" in train(data, ours, *flags, program=bundle).stdout
    assert "resumed from step 1" in train(data, ours, *flags, program=ours / "trainer.py").stdout
    train(data, tmp_path / "theirs", *flags, program=alone(old, tmp_path / "train", COSINE) / "train_gpt.py")
    assert losses(ours) == losses(tmp_path / "theirs")
    assert_same_weights(ours, tmp_path / "theirs")

    assert metrics(ours)["parameter_count"] == described["parameters"]
    assert metrics(ours)["micro_batches"] == [described["micro_batch"]]
    assert metrics(ours)["trainers"] == list(read_json(ours / "self_check.json")["trainers"]) == [sha256_of(bundle)]


@pytest.mark.slow
def test_it_trains_as_a_job(old, box, data):
    """A job has variables of ours that such a copy knows no field for."""
    copy = write_copy(box.folder / "my_gpt.py", COSINE, original=old / "train_gpt.py")
    box("train_tiny", "--", *SMALL, *SHORT, DATA_DIR=data, TRAINER=copy, RUN_NAME="old", SLOWRUN_MY_NOTES="cosine")
    box("verify", "old")
    assert metrics(box.runs / "old")["steps_completed"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "problem"), [([LEAK], "depend on later tokens"), (UNSAVED, "stopped and resumed")], ids=["leak", "state"]
)
def test_a_wrong_edit_is_refused(old, data, tmp_path, edits, problem):
    bundle = bundled(old, tmp_path, *edits)
    assert problem in refusal(train(data, tmp_path / "run", *SHORT, program=bundle, ok=False))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_its_chains_and_ensemble_are_those_of_its_release(old, data, tmp_path):
    flags = ["--recipe=unlimited", "--num-epochs=4", *SHORT]
    theirs = alone(old, tmp_path / "train", COSINE)
    copy = write_copy(tmp_path / "my_gpt.py", COSINE, original=old / "train_gpt.py")
    for command, leaf in (("chain", "chain_0"), ("ensemble", "")):
        train(data, theirs / leaf, *flags, program=theirs / f"{command}.py")
        train(data, tmp_path / "ours" / leaf, *flags, program=["train", command, "--trainer", copy])
        assert metrics(tmp_path / "ours" / leaf)["scores"] == pytest.approx(metrics(theirs / leaf)["scores"], 1e-6)


@pytest.mark.slow
def test_a_copy_of_the_second_release_is_benchmarked(second_release, data, tmp_path):
    copy = write_copy(tmp_path / "my_gpt.py", COSINE, original=second_release / "train/train_gpt.py")
    flags = ["--seconds=0", "--vocab-size=257", "--tune=on"]
    train(data, tmp_path / "run", *flags, program=["train", "benchmark", "--trainer", copy])
    result = read_json(tmp_path / "run/benchmark.json")
    assert result["tokens_per_second"] > 0 and result["trials"][0]["problem"] == ""


@pytest.mark.slow
def test_it_is_refused_validation_tokens_that_it_would_train_on(old, tmp_path):
    tokens = np.random.default_rng(0).integers(257, size=40000, dtype=np.uint16)
    np.save(tmp_path / "train.npy", tokens)
    np.save(tmp_path / "val.npy", tokens[999:5000])
    answer = ask(bundled(old, tmp_path), "--describe", variants=[SMALL], data=str(tmp_path))
    assert "100% of the validation text" in answer["error"]


@pytest.mark.slow
def test_it_reads_s3_with_nothing_beside_it(old, tmp_path, monkeypatch):
    np.save(tmp_path / "train.npy", np.random.default_rng(0).integers(257, size=40000, dtype=np.uint16))
    with S3() as server:
        for name, value in (server.env | {"SLOWRUN_S3_CACHE_DIR": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        server.client.upload_file(str(tmp_path / "train.npy"), "tokens", "bytes/train.npy")
        (described,) = ask(bundled(old, tmp_path), "--describe", variants=[SMALL], data="s3://tokens/bytes")["runs"]
    assert (described["missing"], described["train_tokens"] + described["val_tokens"]) == ("", 40000)


@pytest.mark.slow
def test_it_fine_tunes_a_run_of_the_present_format(old, data, tmp_path):
    base = train_here(data, tmp_path / "base", "--mg-every=0", "--max-train-steps=4")
    copy = write_copy(tmp_path / "my_gpt.py", original=old / "train_gpt.py")
    tuned = fine_tune_here(base, data, tmp_path / "tuned", f"--trainer={copy}", "--max-train-steps=1")
    assert metrics(tuned)["initial_val_loss"] == pytest.approx(metrics(base)["val_loss"], 1e-6)


@pytest.mark.slow
def test_a_copy_of_the_first_release_goes_on_to_a_new_limit(release, data, tmp_path):
    bundle = bundled(release / "train", tmp_path)
    flags = [*SHORT, "--eval-every=2", "--no-self-check"]
    train(data, tmp_path / "run", *flags, "--target-loss=9", program=bundle)
    assert metrics(tmp_path / "run")["steps_completed"] == 2
    train(data, tmp_path / "run", *flags, "--target-loss=1", program=["train/go_on.py", bundle])
    assert metrics(tmp_path / "run")["steps_completed"] == 4
