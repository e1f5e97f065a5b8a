"""Weighted mixtures of several sets of data: the trainer's side."""

import json
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, history, metrics, train
from support.saved_models import SMALL_NANOCHAT
from support.token_sets import open_set, random_documents, write_conversations, write_set
from support.trained import SHORT, run_here, train_here
from support.trainers import world_for

import train_gpt as gpt
import train_nanochat
from evaluation.training_text import find_training_text
from harness import data_faults, packing
from harness.batches import Loader
from harness.data_faults import Start, admit_data, note_start
from harness.describe import describe
from harness.errors import UserError
from harness.flags import parse_config
from harness.mixtures import divide_rows
from harness.program import Program
from harness.records import refuse_changes
from inference.saved_model import SavedModel

STEP = 16  # rows
IDS = {"web": (0, 80), "code": (80, 160), "math": (160, 240)}  # so that a row shows where it is from
DECAY_AT_30 = SimpleNamespace(before_decay=lambda: 30, rows=lambda step: range(step * STEP, (step + 1) * STEP))


def documents_of(name, count, seed=0):
    return random_documents(count, seed, ids=IDS[name])


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    for name, count in {"web": 1500, "code": 300, "math": 15}.items():
        write_set(folder / name, documents_of(name, count), documents_of(name, 40, seed=1))
    return folder


def mixture(sets, *flags, extra=("code", "math")):
    return open_set(sets / "web", "--extra-data=" + ",".join(str(sets / name) for name in extra), *flags)


def loader_of(cfg, data):
    loader = Loader(cfg, data)
    loader.mix.follow(DECAY_AT_30)
    return loader


def by_set(rows):
    marks = rows.min(1).values
    return {name: rows[(low <= marks) & (marks < high)] for name, (low, high) in IDS.items()}


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=6).filter(any), st.integers(0, 10**10))
def test_rows_are_divided_by_weight_and_no_count_ever_falls(weights, rows):
    counts, next_counts = divide_rows(rows, weights), divide_rows(rows + 1, weights)
    assert sum(counts) == rows and sorted(b - a for a, b in zip(counts, next_counts, strict=True))[0] >= 0
    for count, weight in zip(counts, weights, strict=True):
        assert abs(count - rows * weight / sum(weights)) <= (len(weights) / 2 if weight else 0)
    assert divide_rows(rows, [weight / 1000 for weight in weights]) == counts


@pytest.mark.parametrize("how", ["contiguous", "best_fit"])
def test_each_set_gives_its_own_stream_in_its_share_on_any_rank_and_after_any_resume(sets, monkeypatch, how):
    monkeypatch.setattr(packing, "ROWS_BETWEEN_BOOKMARKS", 32)
    flags = [f"--packing={how}", "--row-multiple=1"]
    cfg, data = mixture(sets, *flags, "--data-weights=6:2:0", "--decay-weights=0.25,0.25,0.5")
    whole = loader_of(cfg, data)
    rows = whole.rows(range(50 * STEP))
    for step, batch in enumerate(rows.split(STEP)):
        assert [len(its) for its in by_set(batch).values()] == ([12, 4, 0] if step < 30 else [4, 4, 8])
    for name, its_rows in by_set(rows).items():
        alone = Loader(*open_set(sets / name, *flags, "--total-batch-size=32"))
        assert torch.equal(its_rows, alone.rows(range(len(its_rows))))

    assert torch.equal(loader_of(cfg, data).rows(range(1, 50 * STEP, 3)), rows[1::3])
    for position in (7 * STEP, 30 * STEP, 41 * STEP):
        resumed = loader_of(cfg, data)
        resumed.restore(json.loads(json.dumps(whole.state(position))), position)
        assert torch.equal(resumed.rows(range(position, 50 * STEP)), rows[position:])


def test_a_fork_with_other_weights_and_another_set_skips_and_repeats_nothing(sets):
    parent = loader_of(*mixture(sets, "--data-weights=7:3", extra=["code"]))
    before = parent.rows(range(11 * STEP))
    fork = loader_of(*mixture(sets, "--data-weights=1:2:1"))
    fork.restore(parent.state(11 * STEP), 11 * STEP)
    after = fork.rows(range(11 * STEP, 20 * STEP))
    assert [len(its) for its in by_set(after).values()] == [36, 72, 36]
    for stream, its_rows in zip(fork.sets, by_set(torch.cat([before, after])).values(), strict=True):
        assert torch.equal(its_rows, stream.rows(range(len(its_rows))))


def test_no_rank_gets_all_its_rows_from_one_set(sets):
    rows = loader_of(*mixture(sets, "--data-weights=1:1", extra=["code"])).rows(range(0, 40 * STEP, 2))
    assert min(Counter((rows.min(1).values < 80).tolist()).values()) > 120


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a weight for each set, DATA_DIR's first, as in --data-weights 1:1:1"),
        (["--data-weights=1:1"], "has 2 weights for 3 sets"),
        (["--data-weights=0:0:0"], "are all 0"),
        (["--data-weights=1:-1:1"], "must be weights from 0, joined by colons"),
        (["--data-weights=1:nan:1"], "must be weights from 0"),
        (["--data-weights=a:b:c"], "must be weights from 0"),
        (["--decay-weights=1:1", "--extra-data="], "--decay-weights needs several sets"),
        (["--data-weights=1:1:1", "--extra-data=a/data,b/data"], "b/data needs a name of its own"),
    ],
)
def test_bad_flags_are_refused(sets, flags, message):
    with pytest.raises(UserError, match=message):
        mixture(sets, *flags)


def test_sets_that_do_not_go_together_are_refused(sets, tmp_path):
    def admit(other):
        admit_data(*mixture(sets, "--data-weights=1:1", extra=[other]))

    code = documents_of("code", 300)
    with pytest.raises(UserError, match="The sets of a mixture need one tokenizer"):
        admit(write_set(tmp_path / "bpe", code, code[:9], tokenizer="bpe-257-abc"))
    with pytest.raises(UserError, match="mix sets of one kind"):
        admit(write_conversations(tmp_path / "chats", code, code[:9]))

    # Leaks are found in windows of 256 bytes, so a slice of the other's documents stands for a shared source.
    with pytest.raises(UserError, match=r"validation text of \S+/web is also in the training tokens of another set"):
        admit(write_set(tmp_path / "has_ours", code + documents_of("web", 40, 1), documents_of("code", 40, 1)))
    with pytest.raises(UserError, match=r"validation text of \S+/from_ours is also in the training tokens of another"):
        admit(write_set(tmp_path / "from_ours", code, documents_of("web", 1500)[100:200]))
    with pytest.raises(UserError, match=r"validation text \(\S+/own/val.npy\) is also in the training tokens"):
        admit(write_set(tmp_path / "own", code, code[:100]))


RUN = ["--packing=best_fit", "--max-train-steps=10", "--mg-every=0", "--dropout=0", "--swa-epochs=0", "--eval-every=5"]


@pytest.fixture(scope="module")
def mixed_run(sets, tmp_path_factory):
    flags = [f"--extra-data={sets}/code", "--data-weights=3:1", "--decay-weights=1:3"]
    return train_here(sets / "web", tmp_path_factory.mktemp("mixed") / "run", *RUN, *flags)


@pytest.mark.slow
def test_a_decay_forked_onto_two_ranks_is_the_run_that_had_those_weights_all_along(sets, mixed_run, tmp_path):
    trunk = train_here(sets / "web", tmp_path / "trunk", *RUN, f"--extra-data={sets}/code", "--data-weights=3:1")
    train(sets / "web", tmp_path / "fork", f"--fork-from={trunk}", "--decay-weights=1:3", ranks=2)
    for key in ("train/loss", "val/loss", "val/code/loss", "val/code/bits_per_byte"):
        whole, fork, parent = (
            [row[key] for row in history(run) if key in row] for run in (mixed_run, tmp_path / "fork", trunk)
        )
        assert len(whole) == (10 if key == "train/loss" else 2)
        assert fork == pytest.approx(whole, abs=1e-4) and parent[-1] != pytest.approx(whole[-1], abs=1e-3)
    assert metrics(mixed_run)["extra_val_losses"] == {"code": history(mixed_run)[-1]["val/code/loss"]}


@pytest.mark.slow
def test_nanochat_resumes_a_mixture_to_the_same_bits_from_the_bookmarks_in_its_checkpoint(sets, tmp_path, monkeypatch):
    def run(name, stop_at=None):
        flags = [*SMALL_NANOCHAT, "--total-batch-size=512", "--num-iterations=8", "--warmup-steps=1", "--device=cpu"]
        flags += [f"--input-bin={sets}/web", f"--extra-data={sets}/code", "--data-weights=3:1", "--decay-weights=1:1"]
        flags += [f"--run-dir={tmp_path / name}", "--eval-tokens=512", "--wandb-project="]
        trainer = train_nanochat.Trainer(parse_config(flags, train_nanochat.Config)[0], world_for(train_nanochat))
        run_here(trainer, stop_at)
        return trainer

    monkeypatch.setattr(packing, "ROWS_BETWEEN_BOOKMARKS", 8)
    run("whole")
    run("resumed", stop_at=5)
    assert all(stream.source.bookmarks[0].row > 0 for stream in run("resumed", stop_at=6).loader.sets)
    run("resumed")
    whole, resumed = ([row["train/loss"] for row in history(tmp_path / name)] for name in ("whole", "resumed"))
    assert len(whole) == 8 and resumed == whole
    assert metrics(tmp_path / "resumed")["extra_val_losses"] == metrics(tmp_path / "whole")["extra_val_losses"] != {}


@pytest.mark.slow
def test_a_run_knows_its_extra_sets_afterwards(sets, mixed_run, tmp_path):
    flags = [*SHORT, *RUN, "--data-weights=3:1", "--decay-weights=1:3", f"--run-dir={mixed_run}"]
    refuse_changes(*mixture(sets, *flags, extra=["code"]))
    with pytest.raises(UserError, match="the train data of the set code differs"):
        refuse_changes(*mixture(sets, *flags, extra=["math"]))

    cfg, seen = open_set(write_set(tmp_path / "seen", documents_of("math", 99), documents_of("code", 300)[:100]))
    saved = SavedModel.open(mixed_run)
    assert find_training_text(saved, seen, [], []).verdict == "found"
    assert find_training_text(saved, open_set(sets / "code")[1], [], []).verdict == "absent"
    note_start(seen, Start(saved.about, [{"run": "run", "folder": str(mixed_run)}], needs_their_tokens=True))
    with pytest.raises(UserError, match="run, which this run starts from, was trained on 100% of the validation text"):
        admit_data(cfg, seen)


def test_a_set_with_weight_0_is_not_taken_for_training_text(sets, tmp_path):
    has_ours = write_set(tmp_path / "has_ours", documents_of("web", 40, 1) * 9, documents_of("code", 40, 1))
    admit_data(*mixture(sets, "--data-weights=1:0", extra=[has_ours]))
    with pytest.raises(UserError, match="also in the training tokens of another set"):
        admit_data(*mixture(sets, "--decay-weights=1:1", extra=[has_ours]))

    run = train_here(sets / "web", tmp_path / "run", *RUN, f"--extra-data={sets / 'code'}", "--data-weights=1:0")
    for name, count, verdict in (("web", 1500, "found"), ("code", 300, "absent")):
        _, data = open_set(write_set(tmp_path / name, documents_of("math", 99), documents_of(name, count)[:100]))
        assert find_training_text(SavedModel.open(run), data, [], []).verdict == verdict


def test_a_fork_of_a_queued_run_goes_by_its_plans_and_the_job_looks_again(sets, tmp_path, monkeypatch):
    has_ours = write_set(tmp_path / "has_ours", documents_of("web", 40, 1) * 9, documents_of("code", 40, 1))

    def admit_fork_of(**settings):
        planned = {"extra_data": str(has_ours), "data_weights": [1, 0]} | settings
        (tmp_path / "planned.json").write_text(json.dumps({"configs": {"": planned}}))
        admit_data(*mixture(sets, "--data-weights=1:0", f"--fork-from={tmp_path}", extra=[has_ours]))

    admit_fork_of()
    monkeypatch.setenv("SLOWRUN_DATA_SHA256", "as in a job")
    for settings in ({"decay_weights": [1, 1]}, {"fork_from": "a run of which nothing is known"}):
        with pytest.raises(UserError, match="also in the training tokens of another set"):
            admit_fork_of(**settings)


def test_the_points_of_a_sweep_share_their_searches_and_not_their_faults(sets, tmp_path, monkeypatch):
    has_ours = write_set(tmp_path / "has_ours", documents_of("web", 40, 1) * 9, documents_of("code", 40, 1))
    find_leak = Mock(wraps=data_faults.find_leak)
    monkeypatch.setattr(data_faults, "find_leak", find_leak)
    opened = {}

    def warnings_with(*flags):
        places = [f"--input-bin={sets / 'web'}", f"--extra-data={has_ours}"]
        given = [*SMALL, *places, "--allow-bad-data", *flags]
        return describe(Program(gpt.Trainer), given, {}, opened)["warnings"]

    assert not warnings_with("--data-weights=1:0")
    assert warnings_with("--data-weights=1:1")
    assert not warnings_with("--data-weights=1:0", "--seed=7")
    assert len(opened) == 1
    assert find_leak.call_count == 4  # each set's validation tokens in each set's training tokens


def test_small_leaks_of_several_sets_add_up(tmp_path):
    val = np.random.default_rng(5).integers(128, 160, size=(100, 600)).tolist()
    write_set(tmp_path / "web", documents_of("web", 300), val)
    for number in range(3):
        write_set(tmp_path / f"s{number}", documents_of("code", 99) + val[number::25], documents_of("math", 40))
    admit_data(*mixture(tmp_path, "--data-weights=1:1", extra=["s0"]))
    with pytest.raises(UserError, match=r"% of the validation text of \S+/web is in the other sets"):
        admit_data(*mixture(tmp_path, "--data-weights=1:1:1:1", extra=["s0", "s1", "s2"]))
