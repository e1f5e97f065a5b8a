"""Validation and test text stay out of training, however a corpus is laid out."""

import gzip
import hashlib
import itertools
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import Box, prepare
from support.preparing import (
    EVERYTHING,
    as_table,
    described,
    files_of,
    jsonl,
    made,
    manifest_of,
    prose,
    put,
    tar,
    texts_in,
)
from support.services.hub import NAME, Hub

import train_gpt as gpt
from data_prep import request
from data_prep.common import BadSource
from data_prep.output import writers
from data_prep.sources import local, survey
from harness.data import Data
from harness.data_faults import leak_fault, validation_in
from harness.flags import parse_config

TRAIN, VAL, TEST = prose(60, seed=1), prose(12, seed=2), prose(12, seed=3)
SPLITS = {"train": TRAIN, "val": VAL, "test": TEST}


def rows_of(splits):
    return [{"text": text, "split": split} for split, texts in splits.items() for text in texts]


def lines(rows):
    return as_table(rows, ".jsonl")


def sides(files, folder, *flags):
    out = made(put(folder / "corpus", files), folder / "out", *EVERYTHING, *flags)
    return texts_in(out, "train"), texts_in(out, "val")


def by_names(splits, pattern, ending):
    return {pattern.format(split) + ending: as_table(texts, ending) for split, texts in splits.items()}


def by_column(splits, ending, rng):
    rows = rows_of(splits)
    rng.shuffle(rows)
    if ending == ".jsonl":  # whoever marks only the held-out rows
        rows = [{"text": row["text"]} if row["split"] == "train" else row for row in rows]
    return {f"part-{index}{ending}": as_table(rows[index::2], ending) for index in range(2)}


@st.composite
def corpora(draw):
    """A corpus's files, and the text that belongs to each split."""
    rng = random.Random(draw(st.integers(0, 2**16)))
    words = draw(st.sampled_from([3, 40, 150]))
    names = ["train", *draw(st.sampled_from([[], ["val"], ["test"], ["val", "test"]]))]
    truth = {name: prose(50 if name == "train" else 8, rng.random(), words) for name in names}
    written = dict(truth)
    repeats = rng.choices([text for texts in truth.values() for text in texts], k=draw(st.sampled_from([0, 1, 15])))
    written["train"] = truth["train"] + repeats
    rng.shuffle(written["train"])

    ending = draw(st.sampled_from([".jsonl", ".csv", ".parquet"]))
    layout = draw(st.sampled_from(["column", "{}", "{}/part", "web.{}"]))
    files = by_column(written, ending, rng) if layout == "column" else by_names(written, layout, ending)
    extra = draw(st.sampled_from(["", "packed copy", "all", "corpus"]))
    if extra == "packed copy":
        files |= {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    elif extra:
        everything = [text for texts in truth.values() for text in texts]
        files[f"{extra}.jsonl"] = jsonl(rng.sample(everything, len(everything)))
    members = rng.sample(sorted(files.items()), len(files))
    packing = draw(st.sampled_from(["none", "one archive", "an archive each"]))
    if packing == "one archive":
        files = {"download.tgz": tar({f"top/{name}": content for name, content in members}, "gz")}
    elif packing == "an archive each":
        files = {f"{index}.tar": tar(dict([member])) for index, member in enumerate(members)}
    return files, truth


@pytest.mark.slow
@settings(max_examples=100, phases=[Phase.generate])  # shrinking would take minutes
@given(corpus=corpora(), val_tokens=st.sampled_from([25, 200]))
def test_no_layout_brings_held_out_text_into_training(corpus, val_tokens):
    files, truth = corpus
    with tempfile.TemporaryDirectory() as scratch:
        train, val = sides(files, Path(scratch), f"--val-tokens={10**6 if 'val' in truth else val_tokens}")
        assert manifest_of(Path(scratch, "out"))["own_validation"] == ("val" in truth)
        data = Data(parse_config([f"--input-bin={scratch}/out"], gpt.Config)[0])
        assert not validation_in(data, data.train).is_leak  # the trainer's own measure
    if "val" in truth:
        assert set(val) == set(truth["val"])
        assert set(train) == set(truth["train"])
        return
    # The last validation document is cut short, and the one that it was is among those that begin so.
    assert set(train).isdisjoint([*val[:-1], *truth.get("test", [])])
    absent = set(truth["train"]) - {*train, *val[:-1]}
    assert len(absent) <= 1 and all(text.startswith(val[-1]) for text in absent)
    assert absent or any(text.startswith(val[-1]) for text in [*val[:-1], *truth.get("test", [])])


def test_a_packed_copy_is_read_once_through_submit(tmp_path):
    corpus = put(tmp_path / "corpus", {"corpus.jsonl": jsonl(TRAIN), "corpus.jsonl.gz": gzip.compress(lines(TRAIN))})
    user = Box(tmp_path, DATA_DIR=tmp_path / "out", TOKENIZER="bytes", TRAIN_TOKENS="all", DATA_FORMAT="llmc")
    summary = user("prepare_data", DATA_SOURCE=corpus, VAL_TOKENS=sum(len(text) + 1 for text in TRAIN[:22])).stdout
    assert "over again: corpus.jsonl.gz" in summary
    assert (texts_in(tmp_path / "out", "val"), texts_in(tmp_path / "out", "train")) == (TRAIN[:22], TRAIN[22:])


def test_files_of_one_name_and_other_text_are_both_read(tmp_path):
    files = {"a.jsonl": jsonl(TRAIN[:30]), "a.jsonl.gz": gzip.compress(lines(TRAIN[30:])), "val.jsonl": jsonl(VAL)}
    assert sides(files, tmp_path) == (TRAIN, VAL)


@pytest.mark.parametrize("name", ["all.jsonl", "stories.jsonl", "full/0.jsonl"])
def test_the_whole_beside_its_splits_is_left_out_with_its_test_text(tmp_path, name):
    files = {name: jsonl(TEST + TRAIN + VAL), "train.jsonl": jsonl(TRAIN), "val.jsonl": jsonl(VAL)}
    assert sides(files, tmp_path) == (TRAIN, VAL)


def test_other_text_beside_the_splits_is_trained_on(tmp_path):
    files = {"more.jsonl": jsonl(TRAIN[30:] + VAL[:2]), "train.jsonl": jsonl(TRAIN[:30]), "val.jsonl": jsonl(VAL)}
    train, val = sides(files, tmp_path)
    assert (sorted(train), val) == (sorted(TRAIN), VAL)


@pytest.mark.parametrize("format_flags", [["--shard-tokens=999"], ["--format=megatron"]])
def test_repeated_rows_are_left_out_and_the_budget_is_still_met(tmp_path, monkeypatch, format_flags):
    monkeypatch.setattr(writers, "BLOCK_TOKENS", 700)
    rows = TRAIN[:10] + [text for i in range(10, 60, 4) for text in (TRAIN[i % 10], *TRAIN[i : i + 4])]
    flags = [*EVERYTHING, f"--val-tokens={sum(len(text) + 1 for text in TRAIN[:10])}", "--train-tokens=9000"]
    out = made(put(tmp_path / "repeats", {"a.jsonl": jsonl(rows)}), tmp_path / "out", *flags, *format_flags)
    clean = made(put(tmp_path / "clean", {"a.jsonl": jsonl(TRAIN)}), tmp_path / "expected", *flags, *format_flags)
    assert files_of(out) == files_of(clean)
    trained = manifest_of(out)["splits"]["train"]["documents"]
    assert manifest_of(out)["overlap_check"]["documents_left_out"] == -(-trained // 4)


def short_records(count, seed):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefghiklmnop", k=5)) for _ in range(9)) for _ in range(count)]


@pytest.mark.parametrize("label", ["{}: ", "2024-05-01T12:{} ", "{}\t"])
def test_records_under_another_id_or_time_are_left_out(label, tmp_path):
    held, others = short_records(40, seed=1), short_records(200, seed=2)
    numbers = itertools.count(95)
    val, train = ([label.format(next(numbers)) + text for text in texts] for texts in (held, held + others))
    trained, _ = sides(by_names({"train": train, "val": val}, "{}", ".jsonl"), tmp_path)
    assert sorted(trained) == sorted(train[40:])


def test_one_phrase_after_many_numbers_is_a_template(tmp_path):
    facts = [f"{number * 7919} is a number that this sentence has nothing more to say of" for number in range(1, 300)]
    trained, _ = sides(by_names({"train": facts[40:], "val": facts[:40]}, "{}", ".jsonl"), tmp_path)
    assert len(trained) == len(facts[40:])


def test_array_tasks_and_workers_leave_out_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "UNIT_BYTES", 3000)
    files = {f"web_{i}.jsonl": jsonl(TRAIN[i::6] + VAL[i::6] + TEST[i::6]) for i in range(6)}
    corpus = put(tmp_path / "corpus", files | {"books.jsonl": jsonl(VAL), "test.jsonl": jsonl(TEST)})
    flags = [*EVERYTHING, "--val-tokens=1500", "--train-tokens=11000"]
    for part in (2, 0, 1):
        made(corpus, tmp_path / "parts", *flags, f"--part={part}", "--parts=3", "--workers=3")
    parts, whole = (made(corpus, tmp_path / name, *flags, "--workers=1") for name in ("parts", "whole"))
    assert files_of(parts) == files_of(whole) and manifest_of(parts) == manifest_of(whole)
    assert manifest_of(whole)["overlap_check"]["documents_left_out"]


LONG = prose(8, seed=4, words=300)
NEAR = {
    "with a heading": [f"Copy {i}: {text}" for i, text in enumerate(LONG)],
    "a part of each": [text[200:900] for text in LONG],
    "inside longer ones": [f"{before} {text}" for before, text in zip(prose(8, 5, 900), LONG, strict=True)],
    "all in one": ["\n".join(LONG)],
}


@pytest.mark.parametrize("kind", NEAR)
def test_a_document_that_repeats_much_of_another_is_left_out(tmp_path, kind):
    assert sides({"train.jsonl": jsonl(NEAR[kind] + TRAIN), "val.jsonl": jsonl(LONG)}, tmp_path) == (TRAIN, LONG)


def test_a_template_and_stray_headings_are_no_repeats(tmp_path):
    train, val = (["History", *(f"{LONG[0]}\n{text}" for text in texts)] for texts in (TRAIN, VAL))
    assert sides({"train.jsonl": jsonl(train + val[-1:]), "val.jsonl": jsonl(val)}, tmp_path) == (train, val)
    assert not leak_fault(Data(parse_config([f"--input-bin={tmp_path}/out"], gpt.Config)[0]))


def test_small_overlaps_are_left_out_once_they_add_up(tmp_path):
    """As among the shuffled chunks of a text splitter: each shares a sixth of its text with a held-out one."""
    ends = [text[-300:] for text in LONG]
    neighbours = [f"{end} {rest}" for end, rest in zip(ends, prose(8, seed=7, words=250), strict=True)]
    assert sides({"train.jsonl": jsonl(neighbours + TRAIN), "val.jsonl": jsonl(LONG)}, tmp_path) == (TRAIN, LONG)

    one = neighbours[:1] + TRAIN
    assert sides({"train.jsonl": jsonl(one), "val.jsonl": jsonl(LONG)}, tmp_path / "stray") == (one, LONG)


def test_an_instruction_that_100_documents_share_is_a_template_in_a_large_set_too(tmp_path):
    with_instruction = [f"{VAL[0]} {text}" for text in prose(105, seed=8, words=5)]
    train = with_instruction[1:] + prose(13_000, seed=9, words=3)
    val = with_instruction[:1]
    assert sides({"train.jsonl": jsonl(train), "val.jsonl": jsonl(val)}, tmp_path) == (train, val)


@pytest.mark.parametrize("name", ["holdout", "heldout", "held_out"])
def test_a_holdout_beside_the_training_text_is_test_text(tmp_path, name):
    files = {"train.jsonl": jsonl(TRAIN), "val.jsonl": jsonl(VAL), f"{name}.jsonl": jsonl(TEST)}
    assert sides(files, tmp_path) == (TRAIN, VAL)


def test_ignoring_the_splits_after_a_refusal_gives_what_a_fresh_folder_does(tmp_path):
    rows = rows_of(SPLITS)
    corpus = put(tmp_path / "corpus", {"books.jsonl": lines(rows[::2]), "news.jsonl": lines(rows[1::2])})
    with pytest.raises(BadSource, match="--ignore-splits"):
        made(corpus, tmp_path / "again", *EVERYTHING, "--train-tokens=1000000")
    flags = [*EVERYTHING, "--val-tokens=500", "--ignore-splits"]
    assert files_of(made(corpus, tmp_path / "again", *flags)) == files_of(made(corpus, tmp_path / "fresh", *flags))


def test_many_near_copies_are_no_template(tmp_path):
    copies = [f"{number}: {text}" for number in range(30) for text in LONG]
    assert sides({"train.jsonl": jsonl(copies + TRAIN), "val.jsonl": jsonl(LONG)}, tmp_path) == (TRAIN, LONG)


def test_a_text_that_is_all_repeats_is_refused_with_that_cause(tmp_path):
    with pytest.raises(BadSource, match="no text for training.*12 documents .* repeat validation or test"):
        described(put(tmp_path, {"train.jsonl": jsonl(VAL), "val.jsonl": jsonl(VAL)}), tmp_path / "out", *EVERYTHING)


def test_test_text_with_other_columns_does_not_stop_the_work(tmp_path, capsys):
    files = {"train.jsonl": jsonl(TRAIN), "val.jsonl": jsonl(VAL), "test.jsonl": jsonl(TEST, key="question")}
    assert sides(files, tmp_path) == (TRAIN, VAL)
    assert "not compared with the test text" in capsys.readouterr().out


@pytest.mark.slow
def test_a_local_copy_of_the_official_text_keeps_its_repeats(tmp_path, monkeypatch, second_release):
    """Here the official files are those that the last release made of a text with a repeat."""
    corpus = put(
        tmp_path / "10BT", {f"000_0000{i}.parquet": as_table([VAL[0], *TRAIN[i::2]], ".parquet") for i in (0, 1)}
    )
    sizes = {"tokenizer": "bytes", "train_tokens": 12_000, "val_tokens": 1000}
    flags = [f"--{name}={value}" for name, value in sizes.items()]
    official = files_of(prepare(corpus, tmp_path / "official", *flags, cwd=second_release))
    monkeypatch.setattr(request, "OFFICIAL", request.OFFICIAL | sizes)
    assert files_of(made(corpus, tmp_path / "unknown", *flags)) != official
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in official.items()}
    monkeypatch.setattr(request, "OFFICIAL_SHA256", digests)
    assert files_of(made(corpus, tmp_path / "copy", *flags)) == official


UNMARKED = [{"text": text} for text in TRAIN]
HELD_ROWS = rows_of({"test": TEST, "validation": VAL})
HIDDEN = {
    "not in the first row": {"a.jsonl": lines(UNMARKED + HELD_ROWS)},
    "not in the first file": {"0.csv": as_table(UNMARKED, ".csv"), "1.parquet": as_table(HELD_ROWS, ".parquet")},
    "in a JSON list": {"a.json": json.dumps(UNMARKED + HELD_ROWS)},
    "rows in an archive": {"a.tgz": tar({"all.jsonl": lines(rows_of(SPLITS))}, "gz")},
    "a folder in the second archive": {
        "0.tar": tar({f"docs/{i}.txt": text for i, text in enumerate(TRAIN)}),
        "1.tar": tar({f"docs/{split}/{i}.txt": SPLITS[split][i] for split in ("val", "test") for i in range(12)}),
    },
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_splits_are_found_wherever_they_are_marked(tmp_path, kind):
    assert sides(HIDDEN[kind], tmp_path) == (TRAIN, VAL)


@pytest.mark.slow
def test_a_validation_folder_after_thousands_of_members(tmp_path):
    texts = prose(2100, seed=6, words=3)
    members = {f"c/{i}.txt": text for i, text in enumerate(texts)} | {f"c/val/{i}.txt": VAL[i] for i in range(12)}
    assert sides({"a.tar": tar(members)}, tmp_path) == (texts, VAL)


def test_an_archive_is_searched_past_the_survey_if_its_start_has_a_mark(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MEMBER_BYTES", survey.JOB_BYTES // 4)
    members = {f"c/{split}/{i}.txt": text for split, texts in SPLITS.items() for i, text in enumerate(texts)}
    assert sides({"a.tar": tar(members)}, tmp_path) == (TRAIN, VAL)


def test_a_split_column_of_numbers_is_refused(tmp_path):
    corpus = put(tmp_path, {"a.jsonl": lines(rows_of({0: TRAIN, 1: VAL}))})
    with pytest.raises(BadSource, match="column holds 0, which does not say.*--ignore-splits"):
        described(corpus, tmp_path / "out", *EVERYTHING, "--val-tokens=9")
    described(corpus, tmp_path / "out", *EVERYTHING, "--val-tokens=9", "--ignore-splits")


@pytest.mark.slow
def test_a_hub_datasets_split_column_and_test_split_online_and_downloaded(tmp_path):
    other_test = prose(5, seed=7)
    rows = rows_of({"test": TEST, "train": TRAIN + other_test + TEST[:2], "validation": VAL})
    with Hub(TRAIN, shards=2, test=other_test) as server:
        for index, shard in enumerate((rows[:40], rows[40:])):
            server.files[f"sample/10BT/{index:03d}.parquet"] = as_table(shard, ".parquet")
        server.files["sample/test.parquet"] = as_table(rows_of({"": other_test}), ".parquet")
        # Every test's hub has the same revision, so a shared cache would give another test's list of splits.
        env = server.env | {"HF_HOME": tmp_path / "hf"}
        online = prepare(f"{NAME}:sample-10BT", tmp_path / "online", *EVERYTHING, **env)
        prepare(f"{NAME}:sample-10BT", tmp_path / "offline", *EVERYTHING, "--download", **env)
    assert (texts_in(online, "train"), texts_in(online, "val")) == (TRAIN, VAL)
    assert files_of(made(f"{NAME}:sample-10BT", tmp_path / "offline", *EVERYTHING)) == files_of(online)


@given(is_left_out=st.lists(st.booleans(), min_size=30, max_size=30), start=st.integers(0, 30))
def test_tokens_with_gaps_read_as_the_rest(is_left_out, start):
    ids = np.arange(30, dtype="<u2")
    gaps = np.array([(at, at + 1) for at in itertools.compress(range(30), is_left_out)], np.int64).reshape(-1, 2)
    rest = ids[~np.array(is_left_out)]
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder), {"a": ids[:11].tobytes(), "b": ids[11:].tobytes()})
        tokens = writers.Tokens([(Path(folder, "a"), 11), (Path(folder, "b"), 19)], ids.dtype, 0, 0, len(rest), gaps)
        assert [token for block in tokens.part(start, start + 9).blocks() for token in block] == list(rest[start:][:9])
