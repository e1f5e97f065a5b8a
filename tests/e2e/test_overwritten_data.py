"""Token files that are written to while a run reads them never reach its model. A harmless change loses no run."""

import os
import shutil

import numpy as np
import pytest
import torch
from support import SMALL, losses, metrics
from support.preparing import prose
from support.token_sets import open_set
from support.trained import train_here

from data_prep.tokenizers import builtin
from harness.errors import ChangedFile

DOCUMENTS = prose(200, seed=1)
FLAGS = [
    "--mg-every=0",
    "--max-train-steps=30",
    "--checkpoint-every=5",
    "--eval-every=5",
    "--tokenizer=bytes",
    "--device=cpu",
]
WRITERS = {
    ".bin": lambda tokens, path: tokens.tofile(path),
    ".npy": lambda tokens, path: np.save(path, tokens),
    ".pt": lambda tokens, path: torch.save(torch.from_numpy(tokens.astype(np.int32)), path),
}


def write_tokens(folder, ending=".bin", shift=0):
    """As a script of one's own does. With a shift, the files keep their sizes, and validation has training's text."""
    folder.mkdir(exist_ok=True)
    tokens = np.roll(builtin.encode_bytes(DOCUMENTS), shift)
    cut = len(tokens) * 9 // 10
    WRITERS[ending](tokens[:cut], folder / f"train{ending}")
    WRITERS[ending](tokens[cut:], folder / f"val{ending}")
    return folder


def as_written_long_ago(folder):
    for path in folder.iterdir():
        os.utime(path, (10**9, 10**9))
    return folder


@pytest.mark.parametrize("ending", WRITERS)
def test_no_token_is_read_from_a_file_that_was_overwritten(ending, tmp_path):
    _, data = open_set(as_written_long_ago(write_tokens(tmp_path / "own", ending)), "--tokenizer=bytes")
    write_tokens(tmp_path / "own", ending, shift=9000)
    with pytest.raises(ChangedFile, match=rf"val\{ending} was written to"):
        data.val.read(0, 33)


def test_nor_in_a_scan(tmp_path):
    tokens = np.tile(builtin.encode_bytes(DOCUMENTS), 20)
    tokens.tofile(tmp_path / "train.bin")
    _, data = open_set(as_written_long_ago(tmp_path), "--tokenizer=bytes")
    tokens[::-1].tofile(tmp_path / "train.bin")
    with pytest.raises(ChangedFile):
        data.train.read(0, data.train.length)


def test_a_file_that_is_deleted_and_made_anew_is_still_read_as_it_was(tmp_path):
    _, data = open_set(write_tokens(tmp_path / "own"), "--tokenizer=bytes")
    before = data.val.read(0, 33).copy()
    shutil.rmtree(tmp_path / "own")
    write_tokens(tmp_path / "own", shift=9000)
    assert np.array_equal(data.val.read(0, 33), before)


def run_with_a_change(box, change, ranks):
    """The job's exit code and its output."""
    folder = write_tokens(box.folder / "own")
    box.slowly()
    process = box.start("train_tiny", "--", *SMALL, *FLAGS, RUN_NAME="run", DATA_DIR=folder, NUM_GPUS=ranks)
    box.reaches("run", 7)
    change(folder)
    box.brake.unlink()
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_run_stops_and_goes_on_once_its_data_is_back(ranks, box, tmp_path):
    code, output = run_with_a_change(box, lambda folder: write_tokens(folder, shift=9000), ranks)
    assert code and "has changed since this run was submitted" in output and "Traceback" not in output, output
    box("verify", ok=False)

    write_tokens(box.folder / "own")
    box("resume", "run", DATA_DIR=box.folder / "own", NUM_GPUS=ranks)
    box("verify")
    undisturbed = train_here(box.folder / "own", tmp_path / "plain", *FLAGS)
    assert metrics(box.runs / "run")["val_loss"] == pytest.approx(metrics(undisturbed)["val_loss"], abs=1e-3)


@pytest.mark.slow
def test_files_that_are_only_touched_cost_one_restart(box, tmp_path):
    code, output = run_with_a_change(box, as_written_long_ago, ranks=1)
    assert code == 0, output
    assert [restart["cause"] for restart in box.status("run")[0]["restarts"]] == ["changed_file"]
    assert losses(box.runs / "run") == losses(train_here(box.folder / "own", tmp_path / "plain", *FLAGS))
    box("verify")
