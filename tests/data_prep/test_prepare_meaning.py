"""Prepared data is what its user takes it for: every source, whole stories, and the flags as they were meant."""

import gzip
import json
import random
import subprocess
import sys

import pytest
from support import ROOT, Box, environ, missing, prepare, run
from support.preparing import EVERYTHING, as_table, described, ids_in, jsonl, made, prose, put, tar, texts_in

from data_prep.common import BadSource, UserError
from data_prep.flags import parse_flags
from data_prep.sources import interleaving, local
from data_prep.tokenizers import bpe, tokenizer_json

CHAT = [f"chat {text}" for text in prose(300, seed=1, words=12)]
PLAYS = [f"play {text}" for text in prose(100, seed=2, words=12)]
STORIES = [f"{first}\n\n{second}" for first, second in zip(prose(9, seed=3), prose(9, seed=4), strict=True)]
TWO_FILES = {"a_chat.jsonl": jsonl(CHAT), "b_plays.jsonl": jsonl(PLAYS)}
MIXED = {
    "two files": TWO_FILES,
    "an archive": {"both.tgz": tar(TWO_FILES, "gz")},
    "folders of documents": {f"{text[:4]}/{i}.txt": text for i, text in enumerate(CHAT + PLAYS)},
    "packed shards and a table": {f"chat-{i}.jsonl.gz": gzip.compress(as_table(CHAT[i::3], ".jsonl")) for i in range(3)}
    | {"plays.csv": as_table(PLAYS, ".csv")},
}


@pytest.fixture
def user(tmp_path):
    return Box(tmp_path, DATA_DIR=tmp_path / "out", TOKENIZER="bytes", TRAIN_TOKENS="all", DATA_FORMAT="llmc")


@pytest.fixture
def tokenizers():
    try:
        return tokenizer_json.library()
    except UserError as error:
        missing(str(error))


@pytest.mark.parametrize("layout", MIXED)
def test_each_source_has_its_share_of_training_and_of_validation(tmp_path, layout):
    sizes = ["--train-tokens=8000", "--val-tokens=4000"]
    out = made(put(tmp_path / "corpus", MIXED[layout]), tmp_path / "out", *EVERYTHING, *sizes)
    for split in ("train", "val"):
        texts = texts_in(out, split)
        assert sum(text.startswith("play") for text in texts) / len(texts) == pytest.approx(1 / 4, abs=0.06)


@pytest.mark.parametrize(("unit_bytes", "most_sources"), [(1, 128), (9000, 128), (2**28, 2)])
def test_mixing_loses_and_repeats_nothing(tmp_path, monkeypatch, unit_bytes, most_sources):
    monkeypatch.setattr(local, "UNIT_BYTES", unit_bytes)
    monkeypatch.setattr(interleaving, "MOST_SOURCES", most_sources)
    files = {f"chat_{i}.jsonl": jsonl(CHAT[i::7]) for i in range(7)} | {"val.jsonl": jsonl(["held out"])}
    files |= {"comedies.jsonl": jsonl(PLAYS[:50]), "z1.jsonl": jsonl(PLAYS[50:60]), "z2.jsonl": jsonl(PLAYS[60:])}
    out = made(put(tmp_path / "corpus", files), tmp_path / "out", *EVERYTHING)
    assert sorted(texts_in(out, "train")) == sorted(CHAT + PLAYS)


@pytest.mark.parametrize(
    "names",
    [
        ["000_00000.parquet", "000_00001.parquet", "014_00000.parquet"],
        ["data/CC-MAIN-2013-20/000_00000.parquet", "data/CC-MAIN-2024-10/004_00049.parquet"],
        ["train-00000-of-00002-3f2a9cde01ab77fe.parquet", "train-00001-of-00002-b0c1d2e3f4a5ffee.parquet"],
        ["c4-train.00000-of-01024.json.gz", "c4-train.00001-of-01024.json"],
        ["AA/wiki_00", "AB/wiki_00.bz2"],
        ["part.jsonl", "part_2.jsonl", "part-10.jsonl"],
        ["xaa", "xab"],
    ],
    ids=lambda names: names[0][:12],
)
def test_numbered_shards_are_one_source(names):
    assert len(set(map(interleaving.source_name, names))) == 1


def test_shards_are_read_in_order(tmp_path):
    files = {f"part-{i}.jsonl": jsonl(CHAT[25 * i :][:25]) for i in range(12)}
    out = made(put(tmp_path / "corpus", files), tmp_path / "out", *EVERYTHING, "--val-tokens=1")
    assert texts_in(out, "train") == CHAT[1:]


def test_data_that_took_the_first_source_alone_is_kept_with_a_warning(second_release, tmp_path):
    flags = [*EVERYTHING, "--train-tokens=999", "--val-tokens=99"]
    prepare(put(tmp_path / "corpus", TWO_FILES), tmp_path / "out", *flags, cwd=second_release)
    facts = described(tmp_path / "corpus", tmp_path / "out", *flags)
    assert facts["done"] and "the first ones alone" in facts["notes"][-1]


MARKED = {
    "TinyStories": "\n<|endoftext|>\n".join(STORIES),
    "from Windows": "".join(f"{story}\n<|endoftext|>\n" for story in STORIES).replace("\n", "\r\n").encode("utf-8-sig"),
    "around each": "".join(f"<|startoftext|>{story}<|endoftext|>\n" for story in STORIES),
    "within lines": " <|endoftext|> ".join(STORIES),
    "a tag on its line": "".join(f"{story}\n</s>\n" for story in STORIES),
}


@pytest.mark.parametrize("layout", MARKED)
def test_a_usual_marker_separates_the_stories(tmp_path, layout):
    corpus = put(tmp_path / "corpus", {"Stories-train.txt": MARKED[layout], "Stories-valid.txt": "A.\n\nB."})
    out = made(corpus, tmp_path / "out", *EVERYTHING)
    assert (texts_in(out, "train"), texts_in(out, "val")) == (STORIES, ["A.\n\nB."])


def test_a_mention_of_a_marker_is_text(tmp_path):
    texts = ["first", "GPT-2 puts `<|endoftext|>` between texts.", "This is <s>struck out</s>", "last"]
    out = made(put(tmp_path, {"a.md": "\n\n".join(texts)}) / "a.md", tmp_path / "out", *EVERYTHING, "--val-tokens=1")
    assert texts_in(out, "train") == texts[1:]


@pytest.mark.slow
def test_stories_and_two_sources_through_submit(user, tmp_path):
    put(tmp_path / "corpus", {"a_chat.jsonl": jsonl(CHAT[:40]), "b_stories.txt": MARKED["TinyStories"]})
    summary = user("prepare_data", DATA_SOURCE="corpus", VAL_TOKENS=len(CHAT[0]) + len(STORIES[0]) + 2).stdout
    assert "interleaved" in summary and "<|endoftext|> separates" in summary
    assert texts_in(tmp_path / "out", "val") == [CHAT[0], STORIES[0]]
    assert sorted(texts_in(tmp_path / "out", "train")) == sorted(CHAT[1:40] + STORIES[1:])


@pytest.mark.parametrize("flag", ["--source", "--text-column", "--split-at"])
def test_a_flag_whose_values_would_add_up_takes_only_one(flag):
    with pytest.raises(UserError, match=rf"{flag} is given twice \('<a>' and '<b>'\)"):
        parse_flags(["--out=out", flag, "<a>", f"--{flag[2:].replace('-', '_')}=<b>"])


def test_any_other_repeated_flag_overrides_and_says_so(tmp_path):
    facts = described("demo", tmp_path, "--tokenizer=bytes", "--val-tokens=1K", "--val-tokens=2K")
    assert facts["val_tokens"] == 2000 and "--val-tokens is given twice: 2000 overrides 1000" in facts["notes"]


@pytest.mark.slow
def test_repeated_flags_through_submit_and_resume(user, tmp_path):
    """The file is too large to be read before queueing, so the job meets the row that lacks the first column."""
    rows = [{"title": text[:20], "body": text} for text in CHAT] + [{"body": "last", "other": "x" * 2**22}]
    put(tmp_path, {"a.jsonl": as_table(rows, ".jsonl")})
    user.env |= {"VAL_TOKENS": 1}
    flags = ["--", "--source", "a.jsonl", "--text-column", "title"]
    assert "--text-column is given twice" in user.refuses("prepare_data", *flags, "--text-column", "body")
    user("prepare_data", *flags, ok=False, RUN_NAME="data", DATA_SOURCE="demo")
    user("resume", "data", "--", "--text-column", "body")
    assert texts_in(tmp_path / "out", "train") == [*CHAT[1:], "last"]


HINDI = ["भारत", "एक", "विशाल", "देश", "है", "जिसमें", "अनेक", "भाषाएँ", "बोली", "जाती", "हैं", "और", "हिन्दी", "उनमें", "प्रमुख"]


@pytest.mark.parametrize(("spec", "least", "most"), [("bpe:340", 1, 1.5), ("bpe:290:nanochat", 2.5, 9)])
def test_hindi_words_stay_whole_but_for_nanochats_pattern(tokenizers, tmp_path, spec, least, most):
    rng = random.Random(0)
    corpus = put(tmp_path / "corpus", {"a.jsonl": jsonl(" ".join(rng.choices(HINDI, k=50)) for _ in range(40))})
    out = made(corpus, tmp_path / "out", f"--tokenizer={spec}", *EVERYTHING[1:], "--val-tokens=9")
    written = ids_in(out, "train")
    assert least <= sum(map(len, written)) / (50 * len(written)) < most
    again = made(corpus, tmp_path / "again", f"--tokenizer={out}", *EVERYTHING[1:], "--val-tokens=9")
    assert ids_in(again, "train") == written  # a stored tokenizer keeps its pattern
    splitter = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")).pre_tokenizer
    assert (len(splitter.pre_tokenize_str(" ".join(HINDI))) == len(HINDI)) == (most < 2)


def test_nanochats_pattern_is_the_one_that_the_last_release_trained_with(second_release):
    code = "from data_prep import bpe; print(bpe.PATTERN)"
    assert run(sys.executable, "-c", code, cwd=second_release).stdout == f"{bpe.NANOCHAT_PATTERN}\n"


def test_a_tokenizer_does_not_learn_from_repeats_of_held_out_text(tokenizers, tmp_path):
    secret = "zqxjkvw " * 40
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl([*CHAT, secret]), "test.jsonl": jsonl([secret])})
    out = made(corpus, tmp_path / "out", "--tokenizer=bpe:400", *EVERYTHING[1:], "--val-tokens=9")
    assert not [token for token in json.loads((out / "tokenizer.json").read_text())["model"]["vocab"] if "zqx" in token]


PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@pytest.mark.slow
def test_a_tokenizers_memory_is_bounded_on_text_without_spaces(tokenizers, tmp_path):
    """Learning from all 12 MB would take a gigabyte."""
    rng = random.Random(0)
    signs = [chr(0x4E00 + i) for i in range(3000)] + ["，"] * 200
    put(tmp_path, {"a.jsonl": jsonl("".join(rng.choices(signs, k=1000)) for _ in range(4000))})
    flags = [f"--source={tmp_path}/a.jsonl", f"--out={tmp_path}/out", "--tokenizer=bpe:1000", "--format=llmc"]
    flags += ["--train-tokens=3M", "--val-tokens=1K", "--workers=1"]
    command = [sys.executable, "-c", PEAK, sys.executable, "-m", "data_prep", *flags]
    peak = int(subprocess.check_output(command, cwd=ROOT, env=environ(), text=True).split()[-1])
    assert peak < bpe.memory_needed(parse_flags(flags), 1000) + 2**27 < 2**29


@pytest.mark.slow
def test_the_job_asks_for_the_memory_that_its_tokenizer_needs(tokenizers, user):
    asked = {}
    for spec in ("bpe:32768", "bpe:65536:nanochat"):
        script = user("prepare_data", TOKENIZER=spec, DRY_RUN=1, BACKEND="slurm", SITE="engaging").stdout
        asked[spec] = script.split("--mem=")[1].split()[0]
    assert asked == {"bpe:32768": "8G", "bpe:65536:nanochat": "18G"}


@pytest.mark.parametrize("words", [9, 2000])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n\n"])
def test_json_lines_in_a_text_file_are_refused(words, ending, tmp_path):
    rows = jsonl(prose(30, seed=1, words=words))
    source = put(tmp_path / "corpus", {"rows.jsonl.txt": rows.replace("\n", ending)})
    with pytest.raises(BadSource, match=r"rows\.jsonl\.txt is named as plain text, but its lines are JSON"):
        made(source, tmp_path / "out", *EVERYTHING)
    as_asked = made(source, tmp_path / "out", *EVERYTHING, "--split-at=line", "--val-tokens=100")
    assert texts_in(as_asked, "train")[-1].strip() == rows.splitlines()[-1]


def test_a_text_may_open_with_a_line_of_json(tmp_path):
    pages = prose(30, seed=1)
    source = put(tmp_path / "corpus", {"notes.md": "\n\n".join(['{"title": "Notes"}', *pages])})
    assert texts_in(made(source, tmp_path / "out", *EVERYTHING, "--val-tokens=100"), "train")[-1] == pages[-1]


def test_a_column_of_a_text_file_is_refused(box, tmp_path):
    rows = "".join(f"{number}\t{page}\n" for number, page in enumerate(prose(30, seed=1)))
    source = put(tmp_path / "corpus", {"rows.txt": f"id\tbody\n{rows}"})
    settings = {"DATA_SOURCE": source, "DATA_DIR": tmp_path / "out", "TOKENIZER": "bytes", "TRAIN_TOKENS": "all"}
    assert "--text-column body does not apply" in box.refuses("prepare_data", "--", "--text-column=body", **settings)
