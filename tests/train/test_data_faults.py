"""Token files that would give a wrong loss are refused: leaks, filler, mixed and unknown tokenizers."""

import json
import shutil
import struct

import numpy as np
import pytest
import tiktoken
import torch
from support import BRIEF, SMALL, documents, metrics, prepare, refusal, train
from support.evaluated import evaluate_here
from support.preparing import made, prose
from support.services.s3 import S3
from support.trained import train_here

import train_gpt as gpt
from data_prep.tokenizers import builtin
from harness import repeated_flags
from harness.corpus import Corpus
from harness.data import Data
from harness.data_faults import faults_of
from harness.describe import describe
from harness.errors import UserError
from harness.files import read_json
from harness.filler import filler_fault
from harness.flags import parse_config
from harness.letters import Spelling
from harness.loading import import_trainer
from harness.overlap import MOST_PROBES, find_overlap
from harness.program import Program
from harness.s3 import s3_client
from harness.token_formats import Shard
from launch.planning import request as typed_flags
from programs import check_data

BOS = 50256
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 80000\n"
QUICK = ["--max-train-steps=2", "--mg-every=0"]


def web(count, seed=0, bos=BOS):
    """Documents of 300 tokens on average, which share no passage."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, bos, count).astype(np.uint16)
    tokens[rng.random(count) < 1 / 300] = bos
    tokens[0] = bos
    return tokens


def documents_of(tokens):
    return np.split(tokens, np.flatnonzero(tokens == BOS)[1:])


def put(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, tokens in files.items():
        tokens.astype("<u2").tofile(folder / f"{name}.bin")
    return folder


def described(place, *flags):
    """As the launcher asks at submission."""
    return describe(Program(gpt.Trainer), [*SMALL, f"--input-bin={place}", *flags], {}, {})


def refused(place, *flags):
    with pytest.raises(UserError) as caught:
        described(place, *flags)
    return str(caught.value)


@pytest.fixture(scope="module")
def letters(data):
    """Real text, as bytes."""
    return torch.load(data / "fineweb_train.pt", weights_only=True)["tokens"].numpy()


# Validation text among the training tokens


@pytest.mark.parametrize("offset", [0, 1, 77_777, 180_000])
def test_a_slice_of_the_training_tokens_is_refused_at_any_offset(offset, tmp_path):
    tokens = web(200_000)
    message = refused(put(tmp_path, train=tokens, val=tokens[offset : offset + 20_000]))
    assert (
        f"100% of the validation text ({tmp_path}/val.bin) is also in the training tokens ({tmp_path}/train" in message
    )


def test_so_are_shuffled_documents_a_short_run_of_them_and_a_repeated_end(tmp_path):
    tokens, val = web(200_000), web(100_000, seed=1)
    scattered = documents_of(tokens)[::-9]
    assert "validation text" in refused(put(tmp_path / "a", train=tokens, val=np.concatenate(scattered)))
    assert "3% of the" in refused(put(tmp_path / "b", train=np.concatenate([val[-3100:], tokens]), val=val))
    assert "held out from the end" in refused(put(tmp_path / "c", corpus=tokens, copy_of_corpus=tokens))


def test_stray_repeats_and_boilerplate_pass(tmp_path):
    prompt = web(200, seed=2)[1:]
    prompt = prompt[prompt != BOS]
    parts = {"train": documents_of(web(200_000)), "val": documents_of(web(100_000, seed=1))}
    parts["train"] += parts["val"][::40] * 30
    with_prompt = {name: np.concatenate([np.insert(doc, 1, prompt) for doc in docs]) for name, docs in parts.items()}
    assert described(put(tmp_path, **with_prompt))["warnings"] == []


@pytest.mark.parametrize("name", ["bytes", "gpt2", "gpt2-old-layout"])
def test_slowruns_own_preparation_of_a_real_text_passes(reference, name):
    assert described(reference / name)["warnings"] == []


@pytest.mark.slow
@pytest.mark.parametrize("offset", [None, 31_415_926_535])
def test_100b_tokens_take_few_reads(offset):
    val = web(10**7)
    others = web(2**23, seed=1)
    reads = []

    def read(start, stop):
        reads.append(stop - start)
        tokens = others[start % 2**22 :][: stop - start] if stop - start <= 2**22 else np.resize(others, stop - start)
        if offset and start < offset + len(val) and stop > offset:
            first, last = max(start, offset), min(stop, offset + len(val))
            tokens = tokens.copy()
            tokens[first - start : last - start] = val[first - offset : last - offset]
        return tokens

    huge = Corpus([Shard("train.bin", 10**11, read)])
    small = Corpus([Shard("val.bin", len(val), lambda start, stop: val[start:stop])])
    found = find_overlap(small, huge, Spelling.of_ids(BOS + 1, BOS))
    assert (found.is_leak, round(found.share, 2)) == ((True, 1.0) if offset else (False, 0.0))
    assert len(reads) < MOST_PROBES / 3 and sum(reads) < 4 * len(val)


@pytest.mark.slow
def test_on_s3_a_slice_is_found_in_a_small_part_of_the_objects(tmp_path, monkeypatch):
    tokens = np.random.default_rng(0).integers(BOS + 1, size=2**25 + 2**22, dtype=np.uint16)
    put(tmp_path, train=tokens, val=tokens[12_345_678:][:2_000_000])
    with S3() as server:
        for name, value in (server.env | {"SLOWRUN_S3_CACHE_DIR": str(tmp_path / "cache")}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("SLOWRUN_S3_CACHE_MB", "8")  # as for a corpus that is far larger than the cache
        s3_client.cache_clear()
        for name in ("train.bin", "val.bin"):
            server.client.upload_file(str(tmp_path / name), "tokens", f"leaky/{name}")
        assert "100% of the validation text (s3://" in refused("s3://tokens/leaky")
        assert server.relay.bytes_served < tokens.nbytes / 2


def test_all_bin_is_not_trained_on_beside_train_bin(tmp_path):
    parts = {"train": web(50_000), "val": web(5000, seed=1), "test": web(5000, seed=2)}
    put(tmp_path, all=np.concatenate(list(parts.values())), **parts)
    assert f"{tmp_path}/all.bin lies beside train.bin" in refused(tmp_path)
    assert described(tmp_path / "train.bin", f"--input-val-bin={tmp_path}/val.bin")["train_tokens"] == 50_000
    (tmp_path / "train.bin").unlink()
    assert f"is also in the training tokens ({tmp_path}/all.bin)" in refused(tmp_path)


# Filler and pointers


@pytest.mark.parametrize(
    ("split", "span", "filler", "message"),
    [
        ("train", slice(100_000, None), 0, "train.bin ends in a long run of id 0"),
        ("val", slice(-1500, None), 0, "val.bin ends in a long run of id 0"),
        ("val", slice(9000, 10_400), 0, "0.3% of the validation tokens"),
        ("val", slice(9000, 19_000), 7, "are long runs of id 7"),
        ("train", slice(9000, 50_000), 0, "of the training tokens"),
    ],
)
def test_filler_is_refused(split, span, filler, message, tmp_path):
    parts = {"train": web(200_000), "val": web(300_000, seed=1)}
    parts[split][span] = filler
    assert message in refused(put(tmp_path, **parts))


def padded(tokens, width, filler, side):
    rows = []
    for document in np.split(tokens, np.cumsum(np.random.default_rng(0).integers(8, width, 400)))[:400]:
        document = np.where(document == BOS, 5, document)
        padding = [filler] * (width - len(document) - 1)
        rows.append([BOS, *document, *padding] if side == "right" else [*padding, *document, BOS])
    return np.array(rows)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("width", "filler"), [(32, 0), (128, BOS), (256, 1)])
def test_padded_rows_are_refused(width, filler, side, tmp_path):
    put(tmp_path, train=web(50_000), val=padded(web(200_000, seed=1), width, filler, side))
    assert f"are padding with id {filler}" in refused(tmp_path)


@pytest.mark.parametrize("width", [32, 128])
def test_so_is_an_attention_mask_that_was_saved_with_the_ids(width, box, tmp_path):
    ids = web(100 * width, seed=1).reshape(100, width)
    np.save(put(tmp_path, train=web(50_000)) / "val.npy", np.stack([ids, np.ones_like(ids)], 1))
    assert "with id 1, or a mask" in box.refuses("train_tiny", "--", *SMALL, DATA_DIR=tmp_path)


def test_so_are_rows_without_a_bos_and_batches_of_several_widths(box, tmp_path):
    rows = padded(web(200_000, seed=1), 64, 0, "right")[:, 1:]
    put(tmp_path / "rows", train=web(50_000))
    np.save(tmp_path / "rows/val.npy", rows)
    result = box("train_tiny", "--", *SMALL, "--tokenizer=gpt2", DATA_DIR=tmp_path / "rows", ok=False)
    assert "are padding with id 0" in result.stderr
    batches = [padded(web(200_000, seed=width), width, 3, "right").ravel() for width in (40, 57, 64)]
    put(tmp_path / "batches", train=web(50_000), val=np.concatenate(batches))
    assert "are padding with id 3" in refused(tmp_path / "batches")


@pytest.mark.parametrize(("stride", "is_refused"), [(1, True), (8, True), (28, True), (33, False)])
@pytest.mark.parametrize("is_flat", [False, True])
def test_validation_in_overlapping_windows_is_refused(stride, is_refused, is_flat, tmp_path):
    put(tmp_path, train=web(50_000))
    windows = np.lib.stride_tricks.sliding_window_view(web(5000, seed=1), 33)[::stride]
    np.save(tmp_path / "val.npy", windows.flatten() if is_flat else np.ascontiguousarray(windows))
    if is_refused:
        assert f"begins with the last {33 - stride} tokens of the one before" in refused(tmp_path)
    else:
        assert described(tmp_path)["train_tokens"] == 50_000


@pytest.mark.parametrize(("width", "shared"), [(2, "token"), (3, "2 tokens"), (8, "7 tokens")])
def test_so_are_pairs_of_input_and_target_and_other_short_windows(width, shared, tmp_path):
    put(tmp_path, train=web(50_000))
    np.save(tmp_path / "val.npy", np.lib.stride_tricks.sliding_window_view(web(5000, seed=1), width).copy())
    assert f"begins with the last {shared} of the one before" in refused(tmp_path)


@pytest.mark.parametrize(("width", "shared"), [(8, 4), (8, 1), (16, 7), (50, 1), (128, 4)])
@pytest.mark.parametrize("has_bos", [False, True])
def test_so_are_flat_windows_that_share_a_few_tokens_at_any_stride(width, shared, has_bos, tmp_path):
    text = web(9000, seed=1, bos=BOS - 1 if has_bos else BOS)
    windows = np.lib.stride_tricks.sliding_window_view(text, width)[:: width - shared]
    put(tmp_path, train=web(50_000), val=np.insert(windows, 0, BOS, axis=1) if has_bos else windows)
    repeated = "token" if shared == 1 else f"{shared} tokens"
    assert f"begins with the last {repeated} of the one before" in refused(tmp_path)


def test_so_are_windows_between_special_tokens(tmp_path):
    windows = np.lib.stride_tricks.sliding_window_view(web(5000, seed=1) % 5000, 64)[::16]
    put(tmp_path / "flat", train=web(50_000), val=np.insert(windows, 0, BOS, axis=1))
    put(tmp_path / "rows", train=web(50_000))
    np.save(tmp_path / "rows/val.npy", np.insert(windows, [0, 64], [101, 102], axis=1))
    for name in ("flat", "rows"):
        assert "begins with the last 48 tokens" in refused(tmp_path / name, "--tokenizer=gpt2")


def test_the_bytes_of_utf_16_are_refused(tmp_path):
    ids = [token for text in documents()[:40] for token in (256, *text[:90].encode("utf-16-le"))]
    put(tmp_path, train=web(50_000) % 256, val=np.array(ids))
    assert "every second id" in refused(tmp_path, "--tokenizer=bytes")


def test_ids_and_their_mask_in_two_columns_are_refused(box, tmp_path):
    ids = web(50_000, bos=256)
    np.save(tmp_path / "train.npy", np.stack([ids, np.ones_like(ids)], axis=-1))
    assert "save the ids alone" in box.refuses("train_tiny", "--", *SMALL, DATA_DIR=tmp_path)


@pytest.mark.parametrize("wide", ["int32", "int64"])
def test_wide_ids_that_were_taken_for_16_bits_are_refused(wide, box, tmp_path):
    """Here only the writer's last batch is wide, and that becomes the validation text."""
    put(tmp_path, train=np.concatenate([web(50_000), web(2000, seed=1).astype(wide).view("uint16")]))
    assert "every second id at the end of" in box.refuses("train_tiny", "--", *SMALL, DATA_DIR=tmp_path)


def test_rows_of_one_template_or_of_a_copying_task_are_no_windows(tmp_path):
    rng = np.random.default_rng(0)
    words = [rng.bytes(8).hex() for _ in range(2000)]
    sums = [f"What is the sum? {a:03}+{b:03}={a + b:04}" for a in range(20) for b in range(100)]
    doubled = [f"ok, all {word}" for word in words]
    for number, rows in enumerate([sums, doubled, [f"{word}={word}" for word in words]]):
        put(tmp_path / str(number), train=web(50_000, bos=256), val=builtin.encode_bytes(rows))
        assert described(tmp_path / str(number))["train_tokens"] == 50_000


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_bare_ids_of_another_type_are_not_read_in_16_bits(dtype, letters, box, tmp_path):
    _, characters = np.unique(letters, return_inverse=True)
    characters.astype(dtype).tofile(tmp_path / "train.bin")
    assert f"holds {dtype} values" in box.refuses("train_tiny", "--", "--vocab-size=65536", DATA_DIR=tmp_path)


def test_another_tokenizer_of_gpt2s_size_is_not_taken_for_it(box, text, tmp_path):
    """Its bits per byte would come from the lengths of GPT-2's tokens."""
    tokens = np.array([BOS, *tiktoken.get_encoding("gpt2").encode_ordinary(text.read_text())])
    assert described(put(tmp_path / "real", train=tokens))["tokenizer"] == "gpt2"
    # As any trained tokenizer does, this one gives the commoner words the lower ids.
    _, index, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    own = np.argsort(np.argsort(-counts))[index] + 256
    folder = put(tmp_path / "own", train=np.append(own, BOS))
    assert "--tokenizer mine --vocab-size 50257" in box.refuses("train_tiny", "--", *SMALL, DATA_DIR=folder)
    assert described(folder, "--vocab-size=50257")["tokenizer"] == "unknown"
    assert described(folder, "--tokenizer=mine", "--vocab-size=50257")["tokenizer"] == "mine"
    mixture = ["--tokenizer=gpt2", f"--extra-data={folder}", "--data-weights=1:1"]
    assert f"would not write the ids in {folder}" in refused(tmp_path / "real", *mixture)


def test_gpt2s_own_ids_of_single_lines_are_believed(text, tmp_path):
    encode = tiktoken.get_encoding("gpt2").encode_ordinary
    tokens = [token for line in text.read_text().split("\n") for token in encode(line)]
    assert described(put(tmp_path, train=np.array(tokens)), "--tokenizer=gpt2")["tokenizer"] == "gpt2"


def test_positions_are_not_taken_for_tokens(box, tmp_path):
    positions = np.arange(20_000) % 128
    put(tmp_path, train_input_ids=web(50_000, bos=256), val_input_ids=web(5000, 1, bos=256), val_position_ids=positions)
    assert described(tmp_path)["val_tokens"] == 5000
    (tmp_path / "val_position_ids.bin").rename(tmp_path / "val_pos.bin")
    assert "val_pos.bin count upwards" in box.refuses("train_tiny", "--", *SMALL, DATA_DIR=tmp_path)


def test_another_tokenizers_vocab_json_gives_no_lengths(tmp_path, monkeypatch):
    put(tmp_path, train=web(50_000))
    data = Data(gpt.Config(input_bin=str(tmp_path)))
    lengths = data.token_bytes()
    (tmp_path / "vocab.json").write_text(json.dumps({"a" * number: number for number in range(300)}))
    data = Data(gpt.Config(input_bin=str(tmp_path)))
    assert torch.equal(data.token_bytes(), lengths)
    monkeypatch.delenv("TIKTOKEN_CACHE_DIR")
    assert data.token_bytes() is None


@pytest.mark.parametrize("highest", [255, 399])
def test_tokens_that_were_added_to_a_tokenizer_leave_no_bits_per_byte(highest, box, tmp_path):
    rng = np.random.default_rng(0)
    put(tmp_path, train=rng.integers(1, highest + 1, 50_000), val=rng.integers(1, highest + 1, 3000))
    flags = [*SMALL, *QUICK, "--tokenizer=bytes", "--vocab-size=400"]
    box("train_tiny", "--", *flags, DATA_DIR=tmp_path, RUN_NAME="run")
    assert (metrics(box.runs / "run")["bits_per_byte"] is None) == (highest > 256)


def test_indentation_and_rules_are_no_padding(tmp_path):
    """Under GPT-2's tokenizer, nearly every lone space is indentation."""
    rng = np.random.default_rng(0)
    lines = [[*[220] * rng.choice([3, 7, 11]), *rng.integers(300, BOS, 8), 198] for _ in range(2000)]
    documents = [[BOS, *np.concatenate(lines[at : at + 20]), *[12] * 9] for at in range(0, 2000, 20)]
    assert described(put(tmp_path, train=web(50_000), val=np.concatenate(documents)))["train_tokens"] == 50_000


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
@pytest.mark.parametrize("vocabulary", [2, 4, 17])
def test_bare_ids_of_a_tiny_vocabulary_keep_their_width(vocabulary, dtype, tmp_path):
    ids = np.random.default_rng(0).integers(vocabulary, size=20_000)
    ids.astype(dtype).tofile(tmp_path / "train.bin")
    data = Data(gpt.Config(input_bin=str(tmp_path), vocab_size=vocabulary))
    assert data.train.read(0, 1000).tolist() == ids[:1000].tolist()


def test_a_mixs_own_runs_of_spaces_are_no_filler(tmp_path):
    rows = [{"prompt": f"Indent {number}.", "completion": " " * 600 + str(number)} for number in range(4)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "mix.toml").write_text('[[dataset]]\nsource = "a.json"')
    out = made(tmp_path / "mix.toml", tmp_path / "out", "--tokenizer=bytes")
    assert not filler_fault(Data(gpt.Config(input_bin=str(out))), "val")


def test_one_cut_shard_among_many_and_a_file_of_zeros_are_named(tmp_path):
    shards = {f"train_{number}": web(5000, seed=number) for number in range(60)}
    shards["train_17"][3000:] = 0
    assert "train_17.bin ends in" in refused(put(tmp_path / "a", **shards))
    assert "nothing but zeros" in refused(put(tmp_path / "b", train=np.zeros(50_000)))


@pytest.mark.parametrize("name", ["val.bin", "val.npy", "val.pt", "train.idx", "manifest.json"])
def test_a_git_lfs_pointer_is_called_that(name, tmp_path):
    (put(tmp_path, train=web(50_000)) / name).write_text(POINTER)
    assert refused(tmp_path).startswith(f"{tmp_path}/{name} is a Git LFS pointer")


def test_so_is_one_that_a_manifest_lists(data, tmp_path):
    (shutil.copytree(data, tmp_path / "data") / "fineweb_val.pt").write_text(POINTER)
    assert "git lfs pull" in refused(tmp_path / "data")


# Tokenizers


def test_a_glob_over_different_tokenizers_is_refused(data, letters, tmp_path):
    shutil.copytree(data, tmp_path / "listed/a")
    put(tmp_path / "listed/b", train=web(50_000))
    assert "b/train.bin holds gpt2 tokens, and" in refused(f"{tmp_path}/listed/*/*")
    put(tmp_path / "bare/a", train=web(50_000))
    put(tmp_path / "bare/b", train=web(50_000, bos=31_999))
    assert "b/train.bin holds unknown tokens, and" in refused(f"{tmp_path}/bare/*/*.bin")
    assert "val.bin holds ids up to 256" in refused(put(tmp_path / "one", train=web(50_000), val=letters))


def test_a_glob_over_one_tokenizer_of_ones_own_keeps_it(tmp_path):
    for seed, name in enumerate("ab"):
        folder = put(tmp_path / name, train=web(50_000, seed, bos=999))
        manifest = {
            "format": "slowrun-playbook-data",
            "source": {"name": name},
            "splits": {},
            "tokenizer": "bpe-1000-a",
        }
        manifest |= {"vocab_size": 1000, "bos_id": 999, "files": {"train.bin": {"bytes": 100_000}}}
        (folder / "manifest.json").write_text(json.dumps(manifest))
    run = described(f"{tmp_path}/*/train.bin")
    assert (run["tokenizer"], run["vocab"], run["source"]) == ("bpe-1000-a", 1000, "")
    (folder / "manifest.json").write_text(json.dumps(manifest | {"tokenizer": "bpe-1000-b"}))
    assert "holds bpe-1000-b tokens, and" in refused(f"{tmp_path}/*/train.bin")


@pytest.mark.parametrize("size", [65, 32_000, 60_000])
def test_a_tokenizer_is_not_guessed(size, tmp_path):
    put(tmp_path, train=web(50_000, bos=size - 1))
    assert refused(tmp_path).endswith(f"as in --vocab-size {size}")
    run = described(tmp_path, f"--vocab-size={size}")
    assert (run["tokenizer"], run["vocab"]) == ("unknown", size) and "no BOS is known" in run["notes"][0]
    assert "no BOS" not in str(described(tmp_path, f"--vocab-size={size}", f"--bos-id={size - 1}")["notes"])
    assert "outside the vocabulary" in refused(tmp_path, f"--vocab-size={size}", f"--bos-id={size}")


def test_ids_that_wrapped_around_in_16_bits_are_refused(tmp_path):
    ids = np.random.default_rng(0).integers(1, 100_277, 50_000)
    wrapped = put(tmp_path / "wrapped", train=ids.astype(np.uint16))
    assert "wrapped around" in refused(wrapped, "--vocab-size=100277")
    assert described(wrapped, "--vocab-size=65664")["vocab"] == 65664  # as a vocabulary of 65,536 may be padded
    np.save(tmp_path / "train.npy", ids.astype(np.uint32))
    assert described(tmp_path / "train.npy", "--vocab-size=100277")["vocab"] == 100277


def test_a_tokenizer_is_known_by_its_bos_or_by_its_name(data, tmp_path):
    tokens = web(50_000)
    assert described(put(tmp_path / "a", train=tokens))["tokenizer"] == "gpt2"
    assert "give --tokenizer gpt2" in refused(put(tmp_path / "b", train=tokens[tokens != BOS]))
    run = described(tmp_path / "b", "--tokenizer=gpt2")
    assert (run["tokenizer"], run["vocab"]) == ("gpt2", 50257)
    assert "holds bytes tokens, by its manifest" in refused(data, "--tokenizer=gpt2")

    def wide(name, bos):
        header = struct.pack("<3i", 20240801, 7, len(tokens)).ljust(1024, b"\0")
        ids = np.where(tokens == BOS, bos, 2 * tokens.astype(int)).astype("<u4")
        (tmp_path / name).write_bytes(header + ids.tobytes())
        return tmp_path / name

    assert described(wide("llama.bin", 128_000))["vocab"] == 128_256
    assert "--vocab-size" in refused(wide("other.bin", 110_000))


# The user's routes


def test_both_lists_of_flags_agree():
    assert typed_flags.NAMING_DATA.items() <= repeated_flags.NAMING_DATA.items()


@pytest.mark.slow
def test_they_are_refused_at_submission_and_by_hand(box, data, letters, tmp_path):
    leaky = put(tmp_path / "leaky", train=letters, val=letters[1001:5000])
    assert "100% of the validation text" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=leaky)
    assert "100% of the validation text" in box.refuses("prepare_data", DATA_SOURCE=leaky, DATA_DIR=tmp_path / "out")
    assert "100% of the validation text" in refusal(train(leaky, tmp_path / "run", ok=False))
    twice = ["--input-bin", data, f"--input_bin={leaky}"]
    assert "--input-bin is given 2 times" in box.refuses("train_tiny", "--", *BRIEF, *twice)
    assert "--text is given 2 times" in box.refuses("eval", "--", "--text=a", "--text=b", MODEL="run")
    assert "--input-bin is given 2 times" in refusal(train(data, tmp_path / "run", "--input-bin", leaky, ok=False))


@pytest.mark.slow
def test_a_run_that_is_allowed_bad_data_is_not_verified(box, letters, tmp_path):
    characters = np.unique(letters, return_inverse=True)[1]
    half_zeros = np.concatenate([characters[:2000], np.zeros(2000)])
    folder = put(tmp_path / "cut", train=characters[2000:], val=half_zeros, test=characters[:9])
    flags = [*BRIEF, *QUICK, f"--vocab-size={characters.max() + 1}", "--allow-bad-data"]
    said = box("train_tiny", "--", *flags, DATA_DIR=folder).stdout.partition("submitted")[0]
    assert "training: train.bin; validation: val.bin; left out: test.bin" in said
    assert "\npreview   " in said and "long run of id 0" in said.partition("\nwarning")[2]
    (failure,) = [line for line in box("verify", ok=False).stdout.splitlines() if line.startswith("FAIL")]
    assert "val.bin ends in a long run of id 0" in failure


@pytest.mark.slow
@pytest.mark.parametrize("name", ["release", "second_release"])
def test_an_older_run_goes_on_with_the_data_and_the_guess_that_it_had(name, request, letters, tmp_path):
    older = import_trainer(request.getfixturevalue(name) / "train/train_gpt.py")
    characters = np.unique(letters, return_inverse=True)[1]
    folder = put(tmp_path / "data", all=characters, train=characters[4000:], val=characters[:4000])
    flags = ["--max-train-steps=4", *(["--mg-every=0"] if name == "second_release" else [])]
    run = train_here(folder, tmp_path / "run", *flags, module=older, stop_at=2)
    train_here(folder, run, *flags)
    assert metrics(run)["status"] == "completed"
    assert "all.bin lies beside" in read_json(run / "config.json")["data"]["warnings"][0]


@pytest.mark.slow
def test_fine_tuning_is_not_validated_on_what_its_source_was_trained_on(box, real, text, tmp_path):
    longer = prepare(text, tmp_path / "longer", "--train-tokens=40000", "--val-tokens=12000")
    assert "which this run starts from, was trained on" in box.refuses("train", INIT_FROM=real, DATA_DIR=longer)


@pytest.mark.slow
def test_a_finished_run_of_an_older_release_is_judged_by_its_data_too(box, second_release, letters, tmp_path):
    older = import_trainer(second_release / "train/train_gpt.py")
    for name, start in (("sound", 4000), ("leaky", 1001)):
        folder = put(tmp_path / name, train=letters[start:], val=letters[:4000])
        train_here(folder, box.runs / name, *QUICK, module=older)
    (failure,) = [line for line in box("verify", "leaky", ok=False).stdout.splitlines() if line.startswith("FAIL")]
    assert "of the validation text" in failure
    assert "leaky: its data is faulty" in box.refuses("compare", "leaky", "sound")
    report = json.loads(box("report", "leaky", "sound", "--json").stdout)
    assert [run["faulty_data"] for run in report["runs"]] == [True, False]
    assert [arm["name"] for arm in report["arms"] if arm["mean"]] == ["sound"]
    assert "its data is faulty" in box.refuses("export", "leaky", "--slowrun", tmp_path / "entry")
    assert "its data is faulty" in box.refuses("export", "sound", "--slowrun", tmp_path / "entry", "--baseline=leaky")
    assert not (tmp_path / "entry").exists()
    shutil.rmtree(tmp_path / "leaky")
    assert check_data.faults_in(box.runs / "leaky") is None
    assert check_data.faults_in(box.runs / "sound") == []


def test_test_files_do_not_stand_in_for_training_files_that_were_not_found(tmp_path):
    for seed, folder in enumerate(["pile", "val", "test"]):
        (tmp_path / folder).mkdir()
        web(20_000, seed).tofile(tmp_path / folder / "000.bin")
    cfg = parse_config([*SMALL, f"--input-bin={tmp_path}"], gpt.Config)[0]
    (fault,) = faults_of(cfg, Data(cfg))
    assert "test/000.bin is named as test text, and would be trained on" in fault


def test_a_benchmarks_training_file_is_not_validated_on(tmp_path):
    (tmp_path / "bench").mkdir()
    for seed, name in enumerate(["own.bin", "bench/train.bin", "bench/test.bin"]):
        web(20_000, seed).tofile(tmp_path / name)

    def faults(val):
        flags = [f"--input-bin={tmp_path}/own.bin", f"--input-val-bin={tmp_path / val}"]
        cfg = parse_config([*SMALL, *flags], gpt.Config)[0]
        return faults_of(cfg, Data(cfg))

    (fault,) = faults("bench")
    assert "bench/train.bin would be validated on together with" in fault
    assert faults("bench/test.bin") == faults("bench/train.bin") == []


def test_nor_does_eval_score_it(real, data, tmp_path):
    for seed, name in enumerate(["train.bin", "test.bin"]):
        builtin.encode_bytes(prose(40, seed=seed)).tofile(tmp_path / name)
    with pytest.raises(UserError, match="would be validated on together with"):
        evaluate_here(real, tmp_path / "eval", f"--input-bin={data}", f"--input-val-bin={tmp_path}")
