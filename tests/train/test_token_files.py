"""The trainer's readers and its loader."""

import os
import pickle
import shutil
import struct
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, documents, metrics, missing, prepare, run, train

import train_gpt as gpt
from data_prep.output import writers
from harness.batches import Loader, validation_rows
from harness.corpus import Corpus
from harness.data import Data
from harness.describe import describe
from harness.errors import UserError
from harness.flags import parse_config
from harness.program import Program
from harness.token_files import find_files
from harness.token_formats import open_shard

FORMATS = ["slowrun", "llmc", "llmc32", "megatron", "bare", "npy", "tensor"]


def write(kind, tokens, folder, split="train", shard=1000):
    folder.mkdir(exist_ok=True)
    dtype, raw = np.dtype("<u4" if kind == "llmc32" else "<u2"), folder / ".raw"
    tokens.astype(dtype).tofile(raw)
    source = writers.Tokens([(raw, len(tokens))], dtype, 256, 0, len(tokens))
    {
        "slowrun": lambda: writers.write_slowrun(source, folder, split, 2049),
        "llmc": lambda: writers.write_llmc(source, folder, split, shard),
        "llmc32": lambda: writers.write_llmc(source, folder, split, shard),
        "megatron": lambda: writers.write_megatron(source, folder, split),
        "bare": lambda: source.write(folder / f"{split}.bin"),
        "npy": lambda: np.save(folder / f"{split}.npy", tokens.astype(np.int32)),
        "tensor": lambda: torch.save(torch.from_numpy(tokens.astype(np.int64)), folder / f"{split}.pt"),
    }[kind]()
    return folder


def opened(path, *flags):
    cfg = parse_config([*SMALL, f"--input-bin={path}", *flags], gpt.Config)[0]
    data = Data(cfg)
    return cfg, data, Loader(cfg, data)


def corpus(folder):
    files, near = find_files(str(folder))
    return Corpus([open_shard(file, near.get(file.name[:-4] + ".idx")) for file in files])


@pytest.fixture(scope="module")
def tokens(data):
    return torch.load(data / "fineweb_train.pt", weights_only=True)["tokens"].numpy()


@pytest.mark.parametrize("kind", FORMATS)
@given(
    ids=st.lists(st.sampled_from([0, 7, 256, 300, 50256]), min_size=8, max_size=60),
    shard=st.integers(3, 30),
    cut=st.tuples(st.integers(0, 60), st.integers(0, 60)),
)
def test_any_stretch_reads_back(kind, ids, shard, cut):
    ids = [0, *ids]  # without a NUL byte, a few tokens could be text
    with tempfile.TemporaryDirectory() as folder:
        found = corpus(write(kind, np.array(ids), Path(folder), shard=shard))
        assert found.length == len(ids) and found.read(min(cut), max(cut)).tolist() == ids[min(cut) : max(cut)]


@pytest.mark.parametrize("kind", ["llmc", "megatron", "npy", "slowrun"])
@given(place=st.integers(0, 120), junk=st.binary(min_size=1, max_size=8), keep=st.none() | st.integers(0, 400))
def test_a_damaged_header_is_refused_in_little_memory_or_is_harmless(kind, place, junk, keep):
    ids = np.arange(400) % 257
    with tempfile.TemporaryDirectory() as folder:
        path = max(write(kind, ids, Path(folder)).glob("[a-z]*"))
        content = path.read_bytes()
        path.write_bytes(
            content[:keep]
            if keep is not None and kind != "llmc"
            else content[:place] + junk + content[place + len(junk) :]
        )
        tracemalloc.start()
        try:
            assert corpus(folder).read(0, 400).tolist() == ids.tolist()
        except UserError as error:
            assert "prepare_data" in str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 2**25


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_every_format_gives_the_same_batches(kind, tokens, tmp_path):
    batches = []
    for name in ("slowrun", kind):
        _, data, loader = opened(write(name, tokens, tmp_path / name))
        assert "held out" in data.notes[0]
        batches.append(loader.rows(range(0, 3 * loader.per_epoch, 7)))
    assert torch.equal(*batches)


def test_the_order_is_the_recipes(data, tokens):
    _, _, loader = opened(data)
    pieces = np.split(tokens, np.flatnonzero(tokens == 256)[1:])
    for epoch in (1, 2, 3):
        if epoch > 1:
            pieces = [pieces[i] for i in torch.randperm(len(pieces), generator=torch.Generator().manual_seed(epoch))]
        rows = torch.tensor(np.concatenate(pieces)[: 1212 * 33].astype(np.int64)).view(1212, 33)
        expected = rows[torch.randperm(1212, generator=torch.Generator().manual_seed(1000 + epoch))][:1200]
        positions = range((epoch - 1) * 1200, epoch * 1200)
        assert torch.equal(loader.rows(positions), expected) and torch.equal(opened(data)[2].rows(positions), expected)


def test_the_held_out_part_is_whole_documents(tokens, tmp_path):
    _, data, _ = opened(write("bare", tokens, tmp_path))
    assert data.val.read(0, 1) == 256 and data.train.length + data.val.length == len(tokens)


def test_files_folders_globs_and_prefixes(tokens, tmp_path):
    for split, part in (("train", tokens), ("val", tokens[:3000])):
        write("llmc", part, tmp_path / "shards", split)
        write("megatron", part, tmp_path / "pairs", split)
    for spec, val in (
        ("shards", ""),
        ("shards/*_train_*.bin", "shards/*_val_*"),
        ("pairs/fineweb_train", "pairs/fineweb_val.idx"),
        ("pairs", ""),
    ):
        _, data, _ = opened(tmp_path / spec, f"--input-val-bin={val and tmp_path / val}")
        assert (data.train.length, data.val.length, data.tokenizer) == (40000, 3000, "bytes")


@pytest.mark.parametrize("dtype", ["<i4", "<i8"])
def test_a_bare_file_of_wider_ids_is_not_taken_for_16_bits(dtype, tokens, tmp_path):
    tokens.astype(dtype).tofile(tmp_path / "train.bin")
    assert corpus(tmp_path).read(0, 10**6).tolist() == tokens.tolist()


def test_a_small_alphabet_is_not_taken_for_wider_ids(tokens, tmp_path):
    assert corpus(write("bare", tokens % 4, tmp_path)).length == len(tokens)


@pytest.mark.parametrize(
    "names",
    [
        ("train.bin", "eval.bin", "wiki_test.bin"),
        ("dev_corpus_train.bin", "dev_corpus_val.bin", "dev_corpus_test.bin"),
        ("train/000.bin", "val/000.bin", "test/000.bin"),
        ("training/000.bin", "validation/000.bin", "testing/000.bin"),
    ],
)
def test_validation_and_test_files_are_never_trained_on(names, tokens, tmp_path):
    for name, size in zip(names, (9000, 2000, 1000), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        tokens[:size].tofile(tmp_path / name)
    data = opened(tmp_path)[1]
    assert (data.train.length, data.val.length) == (9000, 2000) and names[2] in data.notes[0]


@pytest.mark.parametrize("layout", ["pile_{}/000.bin", "{}/part0/000.bin"])
def test_a_split_is_named_by_any_word_of_any_folder_that_a_glob_spans(layout, tokens, tmp_path):
    root = tmp_path / "eval_study"  # all the files share this name, so it marks none of them
    for split, size in {"train": 9000, "val": 2000, "test": 1000}.items():
        path = root / layout.format(split)
        path.parent.mkdir(parents=True)
        tokens[:size].tofile(path)
    data = opened(f"{root}/**/*.bin")[1]
    assert (data.train.length, data.val.length) == (9000, 2000)


def test_tokens_of_two_kinds_are_not_mixed(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    np.array([50256, 300] * 5000, "<u2").tofile(folder / "extra.bin")
    with pytest.raises(UserError, match=r"extra\.bin is not part of the data"):
        opened(folder)
    with pytest.raises(UserError, match=r"val\.pt holds bytes tokens, and .*extra\.bin gpt2"):
        opened(folder / "extra.bin", f"--input-val-bin={data}")


def test_the_training_file_is_refused_as_the_validation_file(data):
    with pytest.raises(UserError, match="--input-val-bin names all the training files"):
        opened(data, f"--input-val-bin={data}/fineweb_train.pt")
    with pytest.raises(UserError, match="--input-val-bin names all the training files"):
        opened(data / "fineweb_train.pt", f"--input-val-bin={data}/fineweb_train.pt")


def test_a_huge_corpus_is_not_read_through(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * 10**10)
    _, _, loader = opened(tmp_path, "--tokenizer=bytes")
    assert loader.rows([0, loader.per_epoch + 5]).shape == (2, 33)
    assert len({loader.sets[0].source.row_at(i) for i in range(10_000)}) == 10_000


def test_index_maps_and_masks_are_not_tokens(tokens, tmp_path):
    write("megatron", tokens, tmp_path)
    for suffix in (".bin", ".idx"):
        (tmp_path / f"fineweb_train{suffix}").rename(tmp_path / f"c_text_document{suffix}")
    clean = opened(tmp_path)[1]
    names = [f"c_text_document_{part}_indexmap_9000ns_64sl_1234s_shuffle_idx.npy" for part in ("train", "valid")]
    names += ["0a1b-GPTDataset-train-sample_index.npy", "anything.npy"]
    for name in names:
        np.save(tmp_path / name, np.random.RandomState(0).permutation(9000).astype(np.uint32))
    np.ones(9000, np.uint16).tofile(tmp_path / "train_mask.bin")
    data = opened(tmp_path)[1]
    assert data.facts == clean.facts and clean.left_out == []
    assert [Path(name).name for name in data.left_out] == sorted([*names, "train_mask.bin"])


def write_packed(tokens, folder):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(tokens))
    (folder / "train_0000000000.bin").write_bytes(header + tokens.astype("<u2").tobytes())


def write_dolma(tokens, folder):
    tokens.astype("<u2").tofile(folder / "part-0-00000.npy")
    (folder / "part-0-00000.csv.gz").write_bytes(b"\x1f\x8b\x08")


def write_datatrove(tokens, folder):
    for name in ("00000_shuffled.ds", "00000_unshuffled.ds"):
        tokens.astype("<u4").tofile(folder / name)
        np.array([len(tokens)], "<u8").tofile(folder / f"{name}.index")
        (folder / f"{name}.metadata").write_text(f"some/tokenizer|4\n{len(tokens)}\n40.0 kT")


@pytest.mark.parametrize("write_theirs", [write_packed, write_dolma, write_datatrove])
def test_other_projects_files_give_their_tokens(write_theirs, tokens, tmp_path):
    write_theirs(tokens, tmp_path)
    data = opened(tmp_path)[1]
    assert Corpus(data.train.shards).read(0, 10**6).tolist() == tokens.tolist()
    path = Path(data.files["train"][0].name)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UserError, match="cut short"):
        opened(tmp_path)


def write_neox(tokens, folder):
    write("megatron", tokens, folder)
    order = np.random.RandomState(0).permutation(9000).astype(np.uint32)
    np.save(folder / "fineweb_train_valid_indexmap_9000ns_64sl_1234s_shuffle_idx.npy", order)


@pytest.mark.slow
@pytest.mark.parametrize("write_theirs", [write_neox, write_packed, write_dolma, write_datatrove])
def test_submit_sh_takes_other_projects_files(write_theirs, tokens, box):
    (folder := box.folder / "theirs").mkdir()
    write_theirs(tokens, folder)
    box("train_tiny", "--", *SMALL, "--max-train-steps=2", "--vocab-size=257", DATA_DIR=folder, RUN_NAME="run")
    surveys = metrics(box.runs / "run")["data"]["surveys"]
    assert surveys["train"]["tokens"] == len(tokens)


def test_the_description_shows_the_tokens(data):
    sound = describe(Program(gpt.Trainer), [*SMALL, f"--input-bin={data}"], {}, {})
    assert sound["warnings"] == [] and sound["preview"][:12] in " ".join(" ".join(documents()).split())


class Trap:
    def __reduce__(self):
        return os.mkdir, (os.environ["TRAP"],)


def test_what_is_not_tokens_is_refused(tokens, data, text, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path / "sprung"))
    torch.save({"tokens": Trap()}, tmp_path / "trap.pt")
    (tmp_path / "pickle.pt").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "floats.npy", np.ones(5000))
    np.array([60000, 0] * 5000, "<u2").tofile(tmp_path / "large.bin")
    (tmp_path / "cut.bin").write_bytes(struct.pack("<3i", 20240520, 1, 9000).ljust(5000, b"\0"))
    cases = {
        "trap.pt": "never unpickled",
        "pickle.pt": "damaged",
        "floats.npy": "not token ids",
        "large.bin": "--vocab-size",
        "cut.bin": "cut short",
        text: "DATA_SOURCE=",
        "none": "prepare_data",
    }
    for name, advice in cases.items():
        with pytest.raises(UserError, match=advice):
            opened(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["train_000002", "val_000000"])
def test_data_that_belies_its_manifest_is_refused(name, text, tmp_path):
    folder = prepare(
        text, tmp_path / "data", "--train-tokens=9000", "--val-tokens=999", "--format=llmc", "--shard-tokens=4000"
    )
    shard = folder / f"fineweb_{name}.bin"
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\0")
    with pytest.raises(UserError, match="not those that its manifest records"):
        opened(folder)
    shard.unlink()
    with pytest.raises(UserError, match="its manifest calls for"):
        opened(folder)


@pytest.mark.slow
def test_the_old_layout_scores_the_same_rows(reference, tmp_path):
    rows = []
    for name in ("gpt2", "gpt2-old-layout"):
        cfg, data, loader = opened(reference / name, "--seq-len=2048", "--total-batch-size=2048")
        rows.append(
            torch.cat([loader.plain_rows(data.val, validation_rows(cfg, data.val.length)), loader.rows(range(97))])
        )
    assert torch.equal(*rows) and len(rows[0]) == 19 + 97
    train(reference / "gpt2-old-layout", tmp_path, "--max-train-steps=2", "--eval-tokens=512")
    assert metrics(tmp_path)["status"] == "completed"


MEGATRON = """
import importlib, sys, types, numpy, torch
root, folder = sys.argv[1:]
for name in ("megatron", "megatron.core", "megatron.core.datasets"):  # their __init__ would import all the rest
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [root + "/" + name.replace(".", "/")]
sys.modules["megatron.core.utils"] = types.SimpleNamespace(log_single_rank=lambda *a, **k: None)
module = importlib.import_module("megatron.core.datasets.indexed_dataset")
ours = module.IndexedDataset(folder + "/ours/fineweb_train")
builder = module.IndexedDatasetBuilder(folder + "/theirs.bin", numpy.int32)
for i in range(len(ours)):
    assert ours[i][0] == 256 and 256 not in ours[i][1:]
    builder.add_item(torch.tensor(ours[i].astype("int32")))
    builder.end_document()
builder.finalize(folder + "/theirs.idx")
"""


def test_megatron_reads_ours_and_we_read_its(tokens, tmp_path):
    if "SLOWRUN_TEST_MEGATRON" not in os.environ:
        missing("set SLOWRUN_TEST_MEGATRON to a folder with megatron-core, as .ci/run does")
    write("megatron", tokens, tmp_path / "ours")
    run(sys.executable, "-c", MEGATRON, os.environ["SLOWRUN_TEST_MEGATRON"], tmp_path)
    assert corpus(tmp_path / "theirs").read(0, 10**6).tolist() == tokens.tolist()
