"""Data preparation."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BRIEF, ROOT, documents, environ, prepare, refusal, run
from support.preparing import described, files_of, jsonl, manifest_of
from support.services.hub import NAME, REVISION, Hub, parquet

import train_gpt as gpt
from data_prep import request
from data_prep.common import BadSource
from data_prep.flags import parse_flags
from data_prep.prepare import Preparation
from data_prep.sources import text_files
from data_prep.tokenizers import builtin
from harness.data import Data
from harness.errors import MissingData
from harness.flags import parse_config

TEXTS = ["Café, «naïve»; and", 'a "quote"\nover two lines', "a literal <|endoftext|> stays", "日本語 🙂"]
SIZES = ["--train-tokens=40000", "--val-tokens=4000"]


def read(path, **options):
    return list(text_files.documents(path, text_files.Options(**options)))


def table(texts, key="text", delimiter=","):
    sink = io.StringIO()
    csv.writer(sink, delimiter=delimiter, lineterminator="\n").writerows([["id", key], *enumerate(texts)])
    return sink.getvalue()


def refused(source, out, *flags, **env):
    return refusal(
        run(
            sys.executable,
            "-m",
            "data_prep",
            f"--source={source}",
            f"--out={out}",
            "--tokenizer=bytes",
            *flags,
            ok=False,
            **env,
        )
    )


CLEAN = {"a.jsonl": jsonl(TEXTS), "a.csv": table(TEXTS), "a.txt": "\n\n".join(TEXTS) + "\n"}
SAVED = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n\n{text}\n\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_however_a_file_is_saved(tmp_path, name, how):
    (tmp_path / name).write_bytes(SAVED[how](CLEAN[name]))
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", CLEAN)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(CLEAN[name].encode(encoding))
    with pytest.raises(BadSource, match=f"{name}, line [12]: .*--encoding"):
        read(tmp_path / name)
    assert read(tmp_path / name, encoding=encoding) == TEXTS


def test_the_first_advice_for_a_damaged_line_is_to_fix_it(tmp_path):
    (tmp_path / "a.txt").write_bytes("один\nдва\n".encode() + "три".encode()[:-1] + "\nчетыре\n".encode())
    with pytest.raises(BadSource, match=r"line 3: this is not UTF-8\. If the other lines are right, fix or remove"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl([None, *TEXTS, "", "  "], key="Text")),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.csv", "sep=;\nMy export\n\n" + table(["", *TEXTS], key=" Text ", delimiter=";") + ";\n"),
        ("a.csv", "id, text\n" + "".join('1, "' + text.replace('"', '""') + '"\n' for text in TEXTS)),
        ("a.tsv", table(TEXTS, delimiter="\t")),
        ("a.csv", "Exported on Monday, March 3, 2026\nMy export,\n" + table(TEXTS)),
        ("a.jsonl", jsonl([*TEXTS, float("nan")])),
        ("a.txt", "\n \n\n\n".join(TEXTS)),
        ("a.parquet", parquet([None, *TEXTS, ""])),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_other_spellings(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', "line 2: this is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', "line 3: there is no 'text' among 'body'"),
        ("a.jsonl", b'{"text": 5}\n', "line 1: the text is a int"),
        ("a.csv", b"id,text\n1,fine\n2,one, two\n", "line 3: 3 fields"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "line 2: unexpected end"),
        ("a.csv", b"id,type,content\n1,image,a cat\n2,text,hello\n", "line 1: there is no 'text' among 'id'"),
        ("a.csv", b'text\n"Hello," she said\n', "line 2: a field goes on after its closing quote"),
        ("a.txt", "fine\nCafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"words " * 9000)[:-20], "cannot be read to its end"),
        ("a.parquet", b"PAR1 and no more", "cannot be read to its end"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadSource, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_a_tsv_without_quoting_keeps_its_rows_and_quotes(tmp_path):
    texts = ['"An open quote', "plain", 'its end"', '"Hello," she said', '"the last']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    assert read(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize(
    ("name", "spell"), [("a.jsonl", jsonl), ("a.csv", table), ("a.tsv", lambda texts: table(texts, delimiter="\t"))]
)
@given(texts=st.lists(st.text(st.sampled_from('ab ,;"\n\\é\u2028'), min_size=1).filter(str.strip), min_size=1))
def test_any_text_reads_back(name, spell, texts):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(spell(texts))
        assert read(Path(folder, name)) == texts


def test_a_huge_text_file_is_cut_without_loss(tmp_path):
    (tmp_path / "a.txt").write_text(text := "some words without a break " * 100_000)
    pieces = read(tmp_path / "a.txt")
    assert "".join(pieces) == text and max(map(len, pieces)) <= 100_000


@given(
    texts=st.lists(
        st.lists(
            st.sampled_from(
                [
                    "a",
                    " ",
                    "\n",
                    "'s",
                    "<|endoftext|>",
                    "<|end",
                    "oftext|>",
                    "é",
                    "\ud800",
                    "12",
                    *"\t\r\0\1\x1c\x85\xa0\u2003\u3000\u200b🙂.  \n",
                ]
            )
        ).map("".join),
        min_size=1,
    )
)
@pytest.mark.slow
def test_a_batch_is_tokenized_as_its_documents_are(gpt2, texts):
    import tiktoken

    expected = [token for text in texts for token in (50256, *tiktoken.get_encoding("gpt2").encode_ordinary(text))]
    assert builtin.load("gpt2").encode(texts).tolist() == expected


def test_every_kind_of_whitespace_is_tokenized_as_tiktoken_does(gpt2):
    import tiktoken

    odd = [chr(code) for code in range(2, 0x3100)]
    texts = [f"a {c}b{c}{c}1 {c} {c}'s\n\n{c}\n{c}" for c in odd] + documents()
    expected = [token for text in texts for token in (50256, *tiktoken.get_encoding("gpt2").encode_ordinary(text))]
    assert builtin.load("gpt2").encode(texts).tolist() == expected


def test_the_reference_files_byte_for_byte(gpt2, reference, tmp_path):
    sizes = ["--tokenizer=gpt2", "--train-tokens=200K", "--val-tokens=40K"]
    with Hub((reference / "shakespeare.txt").read_text().split("\n\n")) as hub:
        for source in (reference / "shakespeare.txt", "fineweb"):
            made = files_of(prepare(source, tmp_path / Path(source).name, *sizes, **hub.env))
            assert made.pop("vocab.json") and made == files_of(reference / "gpt2")


@pytest.mark.slow
def test_the_hub_is_retried_and_cited(data, tmp_path):
    with Hub(documents(), shards=12) as hub:
        hub.faults += [429, "drop", None, 500, 503]
        prepare("fineweb", tmp_path / "data", *SIZES, **hub.env)
        assert not hub.faults
        assert "neither a local path nor a hub dataset" in refused("nobody/nothing", tmp_path / "other", **hub.env)
        for wrong, message in ((":sample-10BT:train:body", "there is no 'body'"), (":nope", "cannot be loaded")):
            assert message in refused(NAME + wrong, tmp_path / "other", "--describe=check", **hub.env)
    assert files_of(tmp_path / "data") == files_of(data)
    manifest = json.loads((tmp_path / "data/manifest.json").read_text())
    assert (manifest["source"]["name"], manifest["source"]["revision"], manifest["splits"]["train"]["tokens"]) == (
        NAME,
        REVISION,
        40000,
    )


@pytest.mark.slow
def test_without_internet_in_jobs_the_text_is_fetched_first(box, data):
    """Here the job could reach the hub, so the profile sends it to a closed port."""
    (box.folder / "site.toml").write_text('internet = false\n[env]\nHF_ENDPOINT = "http://127.0.0.1:1"')
    box.env |= {
        "DATA_DIR": box.folder / "data",
        "SITE": "site.toml",
        "TOKENIZER": "bytes",
        "TRAIN_TOKENS": "40K",
        "VAL_TOKENS": 4000,
    }
    with Hub(documents()) as hub:
        assert "downloaded about" in box("prepare_data", **hub.env).stdout
    assert files_of(box.folder / "data") == files_of(data)
    box("train_tiny", "--", *BRIEF)
    box("verify", "--require-fineweb")


def test_the_published_checksums_are_checked_at_the_default_sizes(text, data, tmp_path, monkeypatch):
    def attempt(folder):
        args = parse_flags([f"--source={text}", f"--out={folder}", "--tokenizer=bytes", *SIZES])
        monkeypatch.setattr(request, "OFFICIAL", {key: getattr(args, key) for key in request.OFFICIAL})
        Preparation(args).run()

    with pytest.raises(BadSource, match="published SHA-256"):
        attempt(tmp_path / "data")
    assert not list(tmp_path.glob("data/*.pt"))
    monkeypatch.setattr(
        request,
        "OFFICIAL_SHA256",
        {name: hashlib.sha256(content).hexdigest() for name, content in files_of(data).items()},
    )
    attempt(shutil.copytree(data, tmp_path / "upstream", ignore=lambda *_: ["manifest.json"]))  # is taken as it is
    assert not (tmp_path / "upstream/manifest.json").exists()


def test_finished_data_is_kept_and_never_mixed(text, data, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in data.iterdir()}
    prepare(text, data, *SIZES)
    assert "val_tokens was 4000, now 5000" in refused(text, data, SIZES[0], "--val-tokens=5000")
    assert before == {path: path.stat().st_mtime_ns for path in data.iterdir()}
    (tmp_path / "train.bin").write_bytes(b"theirs")
    assert "did not make" in refused(text, tmp_path, *SIZES)


def test_a_small_source_says_what_would_work_and_documents_are_not_shared(tmp_path):
    (tmp_path / "texts").mkdir()
    for i in range(12):
        (tmp_path / f"texts/{i}.txt").write_text(f"{chr(65 + i) * 50}\n\n{chr(65 + i) * 47}")
    train, val = re.search(
        r"TRAIN_TOKENS=(\d+) VAL_TOKENS=(\d+)", refused(tmp_path / "texts", tmp_path / "data")
    ).groups()
    prepare(tmp_path / "texts", tmp_path / "data", f"--train-tokens={train}", f"--val-tokens={val}")
    letters = [
        bytes(
            dict.fromkeys(t for t in torch.load(tmp_path / f"data/fineweb_{s}.pt")["tokens"].tolist() if 64 < t < 256)
        )
        for s in ("val", "train")
    ]
    assert letters == [b"AB", b"CDEFGHIJKL"]


def test_a_text_without_blank_lines_is_split_at_lines(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {i:04d} is one\n" for i in range(6000)))
    flags = ["--train-tokens=all", "--val-tokens=5K"]
    manifest = json.loads((prepare(tmp_path / "a.txt", tmp_path / "data", *flags) / "manifest.json").read_text())
    assert manifest["splits"]["train"]["tokens"] == 17 * (6000 - 295)
    notes = described(tmp_path / "a.txt", tmp_path / "other", *flags, "--tokenizer=bytes", "--split-at=file")["notes"]
    assert "tokens are dropped" in notes[0]


def test_a_folder_says_what_it_leaves_out_and_may_hold_its_own_result(tmp_path):
    for name in ("a.txt", "manifest.txt", "c.html", "LICENCE-MIT.txt"):
        (tmp_path / name).write_text(f"the words of {name}")
    flags = ["--train-tokens=all", "--val-tokens=5", "--tokenizer=bytes"]
    assert "2 of 4 files are left out for their names (LICENCE-MIT.txt, c.html)" in str(
        described(tmp_path, tmp_path, *flags)["notes"]
    )
    prepare(tmp_path, tmp_path, *flags)
    (tmp_path / "a.txt").touch()
    assert described(tmp_path, tmp_path, *flags)["done"]
    (tmp_path / "a.txt").write_text("the WORDS of a.txt")
    assert "source files have changed" in refused(tmp_path, tmp_path, *flags)
    (tmp_path / "d.txt").symlink_to("nowhere")
    assert "d.txt is a link to nothing" in refused(tmp_path, tmp_path, *flags)


def test_a_failed_preparation_has_no_claim_on_files_put_there_since(text, data, tmp_path):
    assert "too few" in refused(text, tmp_path)
    shutil.copy(data / "fineweb_train.pt", tmp_path)
    assert "did not make" in refused(text, tmp_path, *SIZES)
    assert Data(parse_config([f"--input-bin={tmp_path}"], gpt.Config)[0]).tokenizer == "bytes"


def test_files_that_a_kill_left_half_published_are_finished(text, data, tmp_path, monkeypatch):
    def replace(path, target, replace=Path.replace):
        return sys.exit() if Path(target) == tmp_path / "fineweb_val.pt" else replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace)
        patch.setattr(Preparation, "claim", lambda self: self.work.mkdir())  # a dead process holds no lock
        Preparation(parse_flags([f"--source={text}", f"--out={tmp_path}", "--tokenizer=bytes", *SIZES])).run()
    with pytest.raises(MissingData, match="unfinished"):
        Data(parse_config([f"--input-bin={tmp_path}"], gpt.Config)[0])
    assert files_of(prepare(text, tmp_path, *SIZES)) == files_of(data)


def test_a_resumed_preparation_keeps_its_own_folder(box, text, data):
    late = box.folder / "late.jsonl"
    late.write_text(text.read_text() + jsonl(["x" * 2**22]) + "no JSON\n")  # too far in to be seen before it starts
    settings = {"DATA_SOURCE": late, "TOKENIZER": "bytes", "TRAIN_TOKENS": "all", "VAL_TOKENS": "4K"}
    box("prepare_data", ok=False, DATA_DIR=box.folder / "own", RUN_NAME="data", **settings)
    late.write_text(text.read_text())
    box("resume", "data", DATA_DIR=box.folder / "exported")
    assert (box.folder / "own/manifest.json").exists() and not (box.folder / "exported").exists()


@pytest.mark.slow
def test_a_download_that_falls_short_is_taken_further(gpt2, tmp_path):
    """The sampled text makes many tokens to a character, and the rest few."""
    flags = ["--tokenizer=gpt2", "--train-tokens=1M", "--val-tokens=4K", "--format=llmc"]
    with Hub(["語" * 1000] * 263 + [" internationalization" * 50] * 9000, shards=1) as hub:
        command = [sys.executable, "-m", "data_prep", f"--out={tmp_path}", *flags]
        run(*command, "--download", **hub.env)
        assert "submit again" in refusal(run(*command, ok=False, **hub.env))
        first = json.loads((tmp_path / ".prepare/download/000000.json").read_text())["tokens"]
        run(*command, "--download", **hub.env)
        assert json.loads((tmp_path / ".prepare/download/000000.json").read_text())["tokens"] > 1.5 * first


@pytest.mark.slow
def test_what_cannot_be_converted_is_refused_before_queueing(data, tmp_path):
    assert described(data, tmp_path / "out")["notes"] == ["converting token files (bytes)"]
    with pytest.raises(BadSource, match="cannot become gpt2"):
        described(data, tmp_path / "out", "--tokenizer=gpt2")
    np.save(tmp_path / "wide.npy", np.append(np.random.default_rng(0).permutation(99_999), 99_999))
    with pytest.raises(BadSource, match="--vocab-size"):
        described(tmp_path / "wide.npy", tmp_path / "out")
    flags = [f"--source={tmp_path}/wide.npy", f"--out={tmp_path}/out", "--vocab-size=100K", "--format=megatron"]
    Preparation(parse_flags(flags)).run()
    assert Data(parse_config([f"--input-bin={tmp_path}/out"], gpt.Config)[0]).val.read(9999, 10_000) == 99_999


@pytest.mark.slow
def test_converting_there_and_back(box, data, tmp_path):
    """The first step takes the documented route, past a train_gpt.py of the user's own."""
    (tmp_path / "train_gpt.py").write_text("raise SystemExit('not this one')")
    source = tmp_path / "megatron"
    box("prepare_data", DATA_SOURCE=data, DATA_DIR=source, DATA_FORMAT="megatron", PYTHONPATH=tmp_path)
    for kind in ("llmc", "slowrun"):
        source = prepare(source, tmp_path / kind, f"--format={kind}", "--shard-tokens=7000")
    assert files_of(source) == files_of(data)
    first, last = (json.loads((folder / "manifest.json").read_text()) for folder in (data, source))
    assert last["source"] == first["source"]


@pytest.mark.slow
def test_kills_and_worker_counts_change_no_byte(gpt2, tmp_path):
    with open(tmp_path / "big.jsonl", "w") as file:
        texts = documents()
        words = " ".join(texts).split()
        draw = random.Random(0).choices
        for _ in range(50):  # repeats of some validation text, and then other text each time
            file.write(jsonl([*texts[:20], *(" ".join(draw(words, k=400)) for _ in range(220))]))
    flags = ["--tokenizer=gpt2", "--train-tokens=6M", "--val-tokens=100K", "--format=llmc", "--shard-tokens=1M"]
    prepare(tmp_path / "big.jsonl", tmp_path / "whole", *flags, "--workers=3")
    hasty = (
        "import data_prep.output.spool as s, runpy; s.SAVE_SECONDS = 0.02; "
        "runpy.run_module('data_prep', run_name='__main__')"
    )
    command, rng, starts = (
        [sys.executable, "-c", hasty, f"--source={tmp_path}/big.jsonl", f"--out={tmp_path}/cut", *flags],
        random.Random(1),
        [],
    )
    while not (tmp_path / "cut/manifest.json").exists():
        with subprocess.Popen(
            [*command, f"--workers={rng.randint(1, 2)}"], cwd=ROOT, env=environ(), stdout=subprocess.PIPE, text=True
        ) as process:
            starts.append(process.stdout.readline())
            time.sleep(rng.uniform(0.2, 0.6) + 0.05 * len(starts))
            process.kill()
        assert len(starts) < 60
    run(*command)
    assert manifest_of(tmp_path / "cut")["overlap_check"]["documents_left_out"]
    assert any("from token" in line for line in starts)
    assert files_of(tmp_path / "cut") == files_of(tmp_path / "whole")


@pytest.mark.slow
def test_conversion_learns_from_the_readers_answer_that_a_file_is_text(tmp_path):
    (tmp_path / "words.bin").write_text("Only words. " * 100)
    with pytest.raises(BadSource, match="is taken for tokens, but holds text"):
        described(tmp_path / "words.bin", tmp_path / "out")
