"""What is scored is the validation text that the user means, and an edit's own mixing does not train on it."""

import numpy as np
import pytest
from support import BRIEF
from support.preparing import prepared_texts, prose
from support.token_sets import open_set
from support.trained import train_here
from support.trainers import edited, write_copy

from data_prep.tokenizers import builtin
from harness.data_faults import faults_of
from harness.errors import UserError

BEST_FIT = ["--packing=best_fit", "--tokenizer=bytes"]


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


def with_sampler(*lines):
    line = "    def validate(self) -> dict[str, Any]:"
    body = "".join(f"        {each}\n" for each in lines)
    return line, f"    def my_batch(self, step):\n{body}\n{line}"


def alternating(split):
    return with_sampler(
        "rows = super().my_batch(step)",
        "if self.data.extra and step % 2:",
        f"    tokens = self.data.extra[0].{split}.read(step, step + rows.numel())",
        "    return torch.tensor(tokens.tolist()).view_as(rows).to(rows)",
        "return rows",
    )


OWN_MIXING = {
    "the data": alternating("train"),
    "the loader": with_sampler(
        "if self.cfg.extra_data and step == 1:",
        "    self.loader.mix.change_weights(2, [1, 1])",
        "return super().my_batch(step)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", OWN_MIXING)
def test_an_edit_that_mixes_the_sets_itself_needs_a_weight_for_each(route, box, tmp_path):
    val = prose(9, seed=1)
    first = prepared_texts(tmp_path / "first", prose(60, seed=2), val)
    leaky = prepared_texts(tmp_path / "leaky", prose(60, seed=3) + val, prose(9, seed=4))
    clean = prepared_texts(tmp_path / "clean", prose(60, seed=3), prose(9, seed=4))
    settings = {"DATA_DIR": first, "TRAINER": write_copy(tmp_path / "mine/my.py", OWN_MIXING[route])}

    def words(extra, weights):
        return ["train_tiny", "--", *BRIEF, f"--extra-data={extra}", f"--data-weights={weights}"]

    assert "may train on a set of weight 0" in box.refuses(*words(leaky, "1:0"), **settings)
    assert "100% of the validation text" in box.refuses(*words(leaky, "1:0.000001"), **settings)
    box(*words(clean, "1:0.000001"), **settings)


@pytest.mark.slow
def test_its_sampler_may_not_take_another_sets_validation_rows(data, tmp_path):
    other = prepared_texts(tmp_path / "other", prose(60, seed=3), prose(9, seed=4))
    flags = ["--max-train-steps=4", "--mg-every=0", f"--extra-data={other}", "--data-weights=1:1"]
    with pytest.raises(UserError, match="it takes steps on validation rows"):
        train_here(data, tmp_path / "run", *flags, module=edited(tmp_path / "my.py", alternating("val")))
