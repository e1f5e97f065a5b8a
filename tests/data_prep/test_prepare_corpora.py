"""Corpora as they are downloaded: read as meant, or named."""

import bz2
import gzip
import io
import json
import lzma
import os
import struct
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import ROOT, Box, documents, need, refusal, run
from support.preparing import EVERYTHING, described, files_of, jsonl, made, manifest_of, put, tar, texts_in
from support.services.hub import NAME, Hub

from data_prep.common import LONGEST_RECORD, BadSource, UserError, documents_of
from data_prep.flags import separator
from data_prep.sources import containers, hub, listing, local, source_spec, split_names, survey, text_files
from data_prep.tokenizers import builtin

TRAIN = ["the first to train on", "the second to train on"]
VAL = ["to validate on"]
TEST = ["never to be seen"]
HELD = {"train": TRAIN, "validation": VAL, "test": TEST}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
ROWS = [{"text": text, "split": split} for split in ("test", "train", "validation") for text in HELD[split]]
STORIES = [f"Story {i}.\n\nIt has two paragraphs." for i in range(200)]


def read(path, **options):
    return list(text_files.documents(path, text_files.Options(**options)))


def in_folder(folder):
    source = local.open_source(str(folder), listing.text_paths(str(folder)), text_files.Options(split_at=""))
    return list(documents_of(source.units))


def laid_out(pattern, names=tuple(HELD), spell=jsonl):
    return {pattern.format(name): spell(texts) for name, texts in zip(names, HELD.values(), strict=True)}


def parquet_of(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


def wiki(texts):
    return "".join(f'<doc id="{i}" url="?curid={i}" title="A > B">\n{text}\n\n</doc>\n' for i, text in enumerate(texts))


def zstd(content, *flags):
    need("zstd")
    return subprocess.run(["zstd", *flags], input=content, capture_output=True, check=True).stdout


@pytest.fixture
def user(tmp_path):
    return Box(tmp_path, DATA_DIR=tmp_path / "out", TOKENIZER="bytes", TRAIN_TOKENS="all", DATA_FORMAT="llmc")


MARKED = {
    "folders": laid_out("{}/part.jsonl"),
    "deep folders": laid_out("en/split={}/0/part.jsonl"),
    "shards": laid_out("data/{}-00000-of-00001-3f2a9c.jsonl") | {"README.md": "about"},
    "wikitext": laid_out("wiki.{}.raw", ("train", "valid", "test"), "\n\n".join),
    "capitals": laid_out("Tiny{}.txt", ("Train", "Dev", "Test"), "\n".join),
    "unlike names": laid_out("{}.jsonl", ("books_train", "web_val", "hard_test")),
    "no word for training": laid_out("{}.jsonl", ("corpus", "corpus_val", "test")),
    "an archive": {"test.tar.gz": tar(laid_out("corpus/{}/part.jsonl"), "gz")},
    "archives": laid_out("{}.tgz", spell=lambda texts: tar({"a.jsonl": jsonl(texts)}, "gz")),
    "a JSONL column": {"all.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS)},
    "a CSV column": {"train.csv": "Split,text\n" + "".join("{split},{text}\n".format(**row) for row in ROWS)},
    "a Parquet column": {"all.parquet": parquet_of(ROWS)},
}


@pytest.mark.parametrize("layout", MARKED)
def test_a_sources_own_splits_are_honoured(tmp_path, layout):
    out = made(put(tmp_path / "corpus", MARKED[layout]), tmp_path / "out", *EVERYTHING)
    assert (texts_in(out, "train"), texts_in(out, "val")) == (TRAIN, VAL)


def test_splits_through_submit(user, tmp_path):
    summary = user("prepare_data", DATA_SOURCE=put(tmp_path / "corpus", MARKED["folders"])).stdout
    assert "own (validation/part.jsonl)" in summary and "left out (test/part.jsonl)" in summary
    assert (texts_in(tmp_path / "out", "train"), texts_in(tmp_path / "out", "val")) == (TRAIN, VAL)


def test_without_validation_it_is_cut_from_training_and_splits_can_be_ignored(tmp_path):
    corpus = put(tmp_path / "corpus", {"train/a.jsonl": jsonl(TRAIN), "test/a.jsonl": jsonl(TEST)})
    out = made(f"{corpus}/*/*.jsonl", tmp_path / "out", *EVERYTHING, "--val-tokens=4")
    assert (texts_in(out, "val"), texts_in(out, "train")) == (["the"], TRAIN[1:])
    out = made(corpus, tmp_path / "all", *EVERYTHING, "--val-tokens=4", "--ignore-splits")
    assert (texts_in(out, "val"), texts_in(out, "train")) == (["nev"], TRAIN)
    with pytest.raises(BadSource, match="validation split of its own"):
        described(corpus, tmp_path / "other", *EVERYTHING, "--val-tokens=all")
    (corpus / "train").rename(corpus / "val")
    with pytest.raises(BadSource, match="only validation and test"):
        described(corpus, tmp_path / "other", *EVERYTHING)


@pytest.mark.parametrize(
    "paths",
    [
        ["test_anxiety.txt", "the-midnight-train.txt", "latest.txt", "essay.txt"],
        ["library/test.rst", "dev/setup.md", "index.rst"],
        ["train/test_anxiety.txt", "train/b.txt"],
    ],
)
def test_a_title_is_no_mark(paths):
    assert set(map(split_names.SplitNames(paths).split_of, paths)) == {"train"}


def test_test_members_late_in_an_archive_are_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MEMBER_BYTES", survey.JOB_BYTES // 2)
    for first, last in (("test", "train"), ("train", "test")):
        members = {f"imdb/{split}/{i}.txt": split for split in (first, last) for i in range(3)}
        assert in_folder(put(tmp_path / first, {"imdb.tar": tar(members)})) == ["train"] * 3


def test_array_tasks_share_both_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "UNIT_BYTES", 1)
    corpus = put(tmp_path / "corpus", {f"{split}/{i}.txt": f"{split} {i}" for split in HELD for i in range(3)})
    for part in (1, 0):
        made(corpus, tmp_path / "out", *EVERYTHING, f"--part={part}", "--parts=2")
    monkeypatch.setattr(text_files, "texts_in", lambda *_: iter(["read again"]))
    out = made(corpus, tmp_path / "out", *EVERYTHING)
    assert texts_in(out, "val") + texts_in(out, "train") == [
        f"{s} {i}" for s in ("validation", "train") for i in range(3)
    ]


@pytest.mark.slow
def test_a_hub_datasets_own_validation_with_and_without_internet(user, tmp_path):
    (tmp_path / "site.toml").write_text('internet = false\n[env]\nHF_HUB_OFFLINE = "1"')
    with Hub(TRAIN, shards=2, validation=VAL, test=TEST) as server:
        user.env |= server.env | {"DATA_SOURCE": f"{NAME}:sample-10BT"}
        assert "the dataset's own" in user("prepare_data").stdout
        user("prepare_data", SITE="site.toml", DATA_DIR=tmp_path / "offline")
    assert (texts_in(tmp_path / "out", "train"), texts_in(tmp_path / "out", "val")) == (TRAIN, VAL)
    assert files_of(tmp_path / "offline") == files_of(tmp_path / "out")


def by_release(release, source, out, *flags):
    return run(
        sys.executable, "-m", "data_prep", f"--source={source}", f"--out={out}", *EVERYTHING, *flags, cwd=release
    )


def test_what_the_release_finished_is_kept(release, tmp_path, capsys):
    """It mixed the splits, and took no notice of wiki_00."""
    corpus = put(tmp_path / "corpus", MARKED["folders"] | {"train/wiki_00": wiki(["more"])})
    by_release(release, corpus, tmp_path / "out", "--val-tokens=4")
    before = files_of(tmp_path / "out")
    assert described(corpus, tmp_path / "out", *EVERYTHING, "--val-tokens=4")["done"]
    assert files_of(made(corpus, tmp_path / "out", *EVERYTHING, "--val-tokens=4")) == before
    assert "without regard to the source's own splits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "is_reused"),
    [({"a.jsonl": jsonl(STORIES)}, True), ({"a.txt": wiki(STORIES)}, False), (MARKED["a JSONL column"], False)],
)
def test_what_the_release_began_is_continued_if_it_is_right(release, tmp_path, capsys, files, is_reused):
    corpus = put(tmp_path / "corpus", files)
    by_release(release, corpus, tmp_path / "out", "--val-tokens=4", "--part=0")
    continued = made(corpus, tmp_path / "out", *EVERYTHING, "--val-tokens=4")
    assert ("from token" in capsys.readouterr().out) == is_reused
    assert files_of(continued) == files_of(made(corpus, tmp_path / "fresh", *EVERYTHING, "--val-tokens=4"))
    assert manifest_of(continued)["schema_version"] == 3


THREE = STORIES[:3]
DOWNLOADS = {
    "wikiextractor": {"AA/wiki_00": wiki(THREE[:2]), "AB/wiki_00.bz2": bz2.compress(wiki(THREE[2:]).encode())},
    "wikiextractor --json": {"AA/wiki_00": jsonl(THREE), "log": "Finished"},
    "articles joined on Windows": {
        "wiki.txt": wiki(THREE).replace(">\n", "> \n").replace("\n", "\r\n").encode("utf-8-sig")
    },
    "no endings": {f"news/{i}": text for i, text in enumerate(THREE)} | {"LICENSE": "MIT", "SHA256SUMS": "0"},
    "tar in .xz": {"urlsf_subset00-1_data.xz": tar({f"{i}.txt": text for i, text in enumerate(THREE)}, "xz")},
    "tars in a tar": {"a.tar": tar({f"{i}_data.xz": tar({"a.txt": text}, "xz") for i, text in enumerate(THREE)})},
    "a tar from a Mac": {"a.tgz": tar({"./._a.jsonl": b"\0\5", "./a.jsonl": jsonl(THREE), "b.png": b"\0"}, "gz")},
    "tables in a tar": {"a.tar.bz2": tar({"a.parquet": parquet_of([{"text": text} for text in THREE])}, "bz2")},
    "a tar beside its content": {"a.tar": tar({"a.jsonl": jsonl(THREE)}), "a.jsonl": jsonl(THREE)},
}


@pytest.mark.parametrize("kind", DOWNLOADS)
def test_a_download_gives_its_documents(tmp_path, kind):
    assert in_folder(put(tmp_path, DOWNLOADS[kind])) == THREE


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in HELD.items()})
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    for name, source in (("folder", tmp_path / "saved"), ("glob", tmp_path / "saved/*")):
        out = made(source, tmp_path / name, *EVERYTHING)
        assert (texts_in(out, "train"), texts_in(out, "val")) == (TRAIN, VAL)
    (tmp_path / "saved/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(BadSource, match="data-00001-of-00002.arrow is missing"):
        described(tmp_path / "saved", tmp_path / "other")


def test_zstd_with_a_long_window(tmp_path):
    packed = zstd(jsonl(THREE).encode(), "--long=31")
    assert in_folder(put(tmp_path, {"RC_2020-01.zst": packed + packed})) == THREE + THREE
    with pytest.raises(BadSource, match="cut short"):
        in_folder(put(tmp_path, {"RC_2020-01.zst": packed[:-5]}))


TWO_MEMBERS = tar({"a.txt": "one", "b.txt": "two"})
NAMED = {
    "a pointer": ({"a.txt": "fine", "z.txt": POINTER}, r"z.txt is a Git LFS pointer.*git lfs pull"),
    "a pointer to tokens": ({"train.bin": POINTER}, r"train.bin is a Git LFS pointer"),
    "a pointer in a tar": ({"a.tar": tar({"b.parquet": POINTER})}, r"a.tar \(b.parquet\) is a Git LFS pointer"),
    "a tar cut in a header": ({"a.tar": TWO_MEMBERS[:1100]}, "a.tar cannot be read to its end"),
    "a tar with a broken header": ({"a.tar": TWO_MEMBERS.replace(b"b.txt", b"c.txt")}, "a.tar cannot be read"),
    "a cut tar.xz": ({"a.tar.xz": lzma.compress(TWO_MEMBERS)[:-9]}, "a.tar.xz cannot be read to its end"),
    "cp1252 in a tar": ({"a.tar": tar({"a.txt": "ok", "b.txt": b"ok\n\xe9"})}, r"\(b.txt\), line 2: this is not UTF-8"),
    "deep JSON": ({"a.jsonl": jsonl("a") + "[" * 200_000 + "]" * 200_000}, "line 2: this JSON is nested too deeply"),
    "deep JSON at the top": ({"a.json": '{"a":' * 200_000}, "line 1: this JSON is nested too deeply"),
    "a long number": ({"a.jsonl": f'{{"text": "a", "n": {"1" * 5000}}}'}, "line 1: a number here has too many digits"),
    "nothing known": ({"a.zip": "PK", "README.md": "about"}, r"no text.*\(README.md, a.zip\)"),
}


@pytest.mark.parametrize("kind", NAMED)
def test_a_fault_is_named_before_queueing(tmp_path, kind):
    files, message = NAMED[kind]
    with pytest.raises(BadSource, match=message):
        described(put(tmp_path / "corpus", files), tmp_path / "out", *EVERYTHING, "--val-tokens=1")


@pytest.mark.parametrize(("spec", "mode"), [("", 0), ("", 0o400), ("/*/*.txt", 0), ("/**/*.txt", 0), ("/b", 0)])
def test_an_unreadable_folder_is_an_error(tmp_path, spec, mode):
    corpus = put(tmp_path / "corpus", {"a/1.txt": "one", "a/2.txt": "two", "b/3.txt": "three"})
    command = [sys.executable, "-m", "data_prep", f"--source={corpus}{spec}", f"--out={tmp_path}/out", *EVERYTHING]
    if os.geteuid() == 0:  # root reads everything, unless it gives that up
        need("setpriv")
        command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *command]
    (corpus / "b").chmod(mode)
    result = run(*command, "--val-tokens=1", ok=False)
    (corpus / "b").chmod(0o700)
    assert f"{corpus}/b" in refusal(result) and "permission denied" in refusal(result)


def test_a_given_marker_splits(user, tmp_path):
    put(tmp_path, {"stories.txt": "".join(f"{story} <eos>\n" for story in STORIES)})
    notes = described(tmp_path / "stories.txt", tmp_path / "out", *EVERYTHING, "--val-tokens=9")["notes"]
    assert "-- --split-at '<eos>'" in notes[0]
    user("prepare_data", "--", "--split-at", "<eos>", DATA_SOURCE="stories.txt", VAL_TOKENS=9)
    assert texts_in(tmp_path / "out", "train") == STORIES[1:]
    with pytest.raises(BadSource, match="the marker of --split-at is not in"):
        described(tmp_path / "stories.txt", tmp_path / "other", *EVERYTHING, "--val-tokens=9", "--split-at=</s>")
    with pytest.raises(UserError, match="'lines' is not blank-line, line or file"):
        described(tmp_path / "stories.txt", tmp_path / "other", "--split-at=lines")


@pytest.mark.parametrize("shift", range(0, 7, 2))
def test_a_marker_is_found_across_blocks_and_cuts(tmp_path, shift):
    """The second document's last cut, and the end of the first block, both fall in or near the marker."""
    first = "a" * (2**20 % 100_000 - 6)
    put(tmp_path, {"a.txt": f"{first}\n---\n{'b' * (10**6 - shift)}\n---\nc"})
    texts = read(tmp_path / "a.txt", split_at=separator(r"\n---\n"))
    assert (texts[0], "".join(texts[1:-1]), texts[-1]) == (first, "b" * (10**6 - shift), "c")


def test_a_million_spaces_and_a_nul_are_tokenized(gpt2):
    tokens = builtin.load("gpt2").encode(["a" + " " * 1_500_000 + "b\0"])
    assert tokens.tolist() == [50256, 64, *[220] * 1_499_999, 275, 188]


HUGE = {  # what comes before the 300 MB, and what it is made of
    "a.jsonl": ('{"text": "fine"}\n{"text": "', "x"),
    "a.csv": ("id,text\n1,", "x"),
    "lines.csv": ('id,text\n1,"', "x" * 99 + "\n"),
}


@pytest.mark.parametrize("name", ["a.jsonl", *(pytest.param(name, marks=pytest.mark.slow) for name in list(HUGE)[1:])])
def test_a_record_of_300_mb_is_refused_in_little_memory(user, tmp_path, name):
    start, filling = HUGE[name]
    megabyte = gzip.compress(filling.encode() * (10**6 // len(filling)))
    put(tmp_path, {f"{name}.gz": gzip.compress(start.encode()) + megabyte * 300})
    limited = ["bash", "-c", 'ulimit -v 700000 && exec bash "$@"', "bash", ROOT / "submit.sh", "prepare_data"]
    message = refusal(run(*limited, ok=False, cwd=tmp_path, **user.env, DATA_SOURCE=f"{name}.gz"))
    assert f"{name}.gz, line 2: a record may have at most {LONGEST_RECORD:,} characters" in message
    assert not list(user.runs.glob("*"))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("HF_HUB_OFFLINE", "1", "HF_HUB_OFFLINE forbids"),
        pytest.param("HF_DATASETS_OFFLINE", "1", "HF_DATASETS_OFFLINE forbids", marks=pytest.mark.slow),
        ("ALL_PROXY", "socks5://me:secret@{own}", "ALL_PROXY names a socks5:// proxy"),
        pytest.param("https_proxy", "socks://me:secret@{own}", "https_proxy names a socks://", marks=pytest.mark.slow),
        ("SSL_CERT_FILE", "absent.pem", "SSL_CERT_FILE names absent.pem, which does not exist"),
        pytest.param("SSL_CERT_FILE", __file__, "holds no certificates", marks=pytest.mark.slow),
        pytest.param("HF_ENDPOINT", "{own}", "HF_ENDPOINT must start with", marks=pytest.mark.slow),
    ],
    ids=lambda value: value[:12],
)
def test_a_setting_that_bars_the_hub_is_named_before_queueing(user, variable, value, message):
    with Hub(TRAIN, shards=1) as server:
        env = server.env | {variable: value.format(own=f"127.0.0.1:{server.server_port}")}
        refused = user.refuses("prepare_data", TRAIN_TOKENS="1M", **env)
    assert message in refused and "secret" not in refused


@pytest.mark.slow
def test_a_loading_script_is_named_before_queueing(user):
    with Hub(documents()[:9]) as server:
        server.files["fineweb.py"] = b"import datasets"
        assert "loading script" in user.refuses("prepare_data", DATA_SOURCE=NAME, **server.env)


def test_only_the_network_is_retried(monkeypatch):
    monkeypatch.setenv("SLOWRUN_BACKOFF", "0")
    failures = [ImportError("no lz4"), TimeoutError(), ConnectionResetError()]

    def fail():
        raise failures.pop()

    with pytest.raises(UserError, match="needs a package.*no lz4"):
        hub.retried(NAME, fail)


def test_archives_in_archives_have_a_limit(tmp_path):
    content = "text"
    for _ in range(containers.DEEPEST_ARCHIVE + 1):
        content = tar({"a": content})
    with pytest.raises(BadSource, match="archives deep"):
        in_folder(put(tmp_path, {"a.tar": content}))


NUMBERED = [f"text {number:05d}" for number in range(200)]
IDS = np.array([token for text in NUMBERED for token in (256, *text.encode())], "<u2")
TOKEN_FOLDERS = {
    "datatrove": {
        "00000_tokens.ds": IDS.tobytes(),
        "00000_tokens.ds.index": bytes(8),
        "00000_tokens.ds.metadata": "gpt2|2",
    },
    "subfolders": {"train/tokens.ds": IDS.tobytes(), "README.md": "about"},
    "dolma": {"part-0-00000.npy": IDS.tobytes(), "part-0-00000.csv.gz": gzip.compress(b"0,11,id")},
    "packed": {"train_0000000000.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(IDS)) + IDS.tobytes()},
    "neox": {"c_text_document.bin": IDS.tobytes(), "c_text_document_train_indexmap_9ns_64sl_1s_doc_idx.npy": bytes(64)},
}


@pytest.mark.parametrize("kind", TOKEN_FOLDERS)
def test_other_programs_token_folders_are_not_taken_for_text(tmp_path, kind):
    assert source_spec.holds_tokens(str(put(tmp_path / "deeper", TOKEN_FOLDERS[kind])))
    assert source_spec.holds_tokens(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("kind", TOKEN_FOLDERS)
def test_other_programs_token_folders_are_converted(tmp_path, kind):
    out = made(put(tmp_path / "tokens", TOKEN_FOLDERS[kind]), tmp_path / "out", "--format=llmc")
    assert texts_in(out, "train") + texts_in(out, "val") == NUMBERED


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wikiextractor", "tar in .xz", "zstd", "save_to_disk", "spaces"])
def test_downloads_through_submit(user, tmp_path, gpt2, kind):
    import datasets

    corpus = tmp_path / "corpus"
    if kind == "spaces":
        put(corpus, {"a.jsonl": jsonl(["first", " " * 1_500_000 + "\0"])})
        user("prepare_data", DATA_SOURCE=corpus, VAL_TOKENS=2, TOKENIZER="gpt2")
        assert manifest_of(tmp_path / "out")["splits"]["train"]["tokens"] == 1_500_002
        return
    if kind == "save_to_disk":
        datasets.Dataset.from_dict({"text": THREE}).save_to_disk(corpus)
    else:
        put(corpus, DOWNLOADS.get(kind) or {"a.jsonl.zst": zstd(jsonl(THREE).encode(), "--long=31")})
    user("prepare_data", DATA_SOURCE=corpus, VAL_TOKENS=2)
    assert texts_in(tmp_path / "out", "train") == THREE[1:]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "message"), [("a pointer", "git lfs pull"), ("deep JSON", "nested too deeply")])
def test_faults_through_submit(user, tmp_path, kind, message):
    assert message in user.refuses("prepare_data", DATA_SOURCE=put(tmp_path / "corpus", NAMED[kind][0]))
