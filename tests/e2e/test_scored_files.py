"""What is scored is the validation text that the user means, and an edit's own mixing does not train on it."""

import numpy as np
import pytest
from support import BRIEF, prepare
from support.preparing import jsonl, prose, put
from support.token_sets import open_set
from support.trained import train_here
from support.trainers import edited

from data_prep.tokenizers import builtin
from harness.data_faults import faults_of
from harness.errors import UserError

BEST_FIT = ["--packing=best_fit", "--tokenizer=bytes"]
QUICK = ["--max-train-steps=2", "--mg-every=0"]


def token_files(folder, *names):
    folder.mkdir()
    for seed, name in enumerate(names):
        np.save(folder / name, builtin.encode_bytes(prose(3000, seed=seed, words=3)))
    return folder


def test_best_fit_rows_that_miss_a_source_are_refused(box, tmp_path):
    folder = token_files(tmp_path / "own", "train.npy", "val_books.npy", "val_tables.npy")
    message = box.refuses("train_tiny", "--", *BRIEF, *BEST_FIT, "--eval-tokens=4000", DATA_DIR=folder)
    assert "val_tables.npy would be scored" in message
    advised = message.split("give --eval-tokens ")[1].split(",")[0]
    assert not faults_of(*open_set(folder, *BEST_FIT, f"--eval-tokens={advised}"))
    assert not faults_of(*open_set(folder, "--tokenizer=bytes", "--eval-tokens=4000"))


@pytest.mark.parametrize("ends", [("0", "1"), ("0f3a9bc2", "e41d77ab")])
def test_the_start_of_numbered_shards_is_a_fair_sample(ends, tmp_path):
    folder = token_files(tmp_path / "own", "train.npy", *(f"val_{end}.npy" for end in ends))
    assert not faults_of(*open_set(folder, *BEST_FIT, "--eval-tokens=4000"))


@pytest.mark.parametrize("word", ["labels", "tags"])
def test_labels_beside_the_ids_are_no_text(word, tmp_path):
    folder = token_files(tmp_path / "own", "train_ids.npy", "val_ids.npy")
    for split in ("train", "val"):
        np.save(folder / f"{split}_{word}.npy", np.load(folder / f"{split}_ids.npy") % 6)
    _, data = open_set(folder, "--tokenizer=bytes")
    assert [file.name for file in data.files["train"] + data.files["val"]] == [
        f"{folder}/train_ids.npy",
        f"{folder}/val_ids.npy",
    ]


@pytest.mark.slow
def test_a_set_of_weight_0_is_searched_if_an_edit_reads_it(tmp_path):
    def prepared(name, train, val):
        corpus = put(tmp_path / f"{name}.text", {"train.jsonl": jsonl(train), "val.jsonl": jsonl(val)})
        return prepare(corpus, tmp_path / name, "--train-tokens=all")

    val = prose(9, seed=1)
    first = prepared("first", prose(60, seed=2), val)
    leaky = prepared("leaky", prose(60, seed=3) + val, prose(9, seed=4))
    clean = prepared("clean", prose(60, seed=3), prose(9, seed=4))
    line = "    def validate(self) -> dict[str, Any]:"
    sampler = (
        "    def my_batch(self, step):\n"
        "        rows = super().my_batch(step).clone()\n"
        "        rows[0] = torch.tensor(self.data.extra[0].train.read(step, step + rows.size(1)).tolist())\n"
        "        return rows\n\n"
    )
    module = edited(tmp_path / "my.py", (line, sampler + line))
    flags = [*QUICK, "--data-weights=1:0"]
    with pytest.raises(UserError, match=r"may train on a set of weight 0\. 100% of the validation text"):
        train_here(first, tmp_path / "a", *flags, f"--extra-data={leaky}", module=module)
    train_here(first, tmp_path / "b", *flags, f"--extra-data={clean}", module=module)
    train_here(first, tmp_path / "c", *flags, f"--extra-data={leaky}")
