"""Tokenizers other than gpt2 and bytes: given, fetched or trained."""

import base64
import json
import random
import subprocess
import sys
import unicodedata

import pytest
import tiktoken
from support import BRIEF, ROOT, Box, documents, environ, metrics, missing, prepare, refusal, run, train
from support.preparing import described, files_of, ids_in, jsonl, made, manifest_of, put
from support.services.hub import NAME, Hub
from support.services.s3 import S3
from tiktoken_ext import openai_public

import train_gpt as gpt
from data_prep.common import BadSource, UserError
from data_prep.tokenizers import bpe, tiktoken_encodings, tokenizer_json, tokenizer_spec
from harness.data import Data
from harness.flags import parse_config
from harness.kernels import Kernels
from harness.parameters import count_parameters

SHARDS = ["--train-tokens=all", "--val-tokens=1000", "--format=llmc"]
TEXTS = [*documents()[:400], "1234567 naïve 日本語 🙂", "a literal <|bos|>, <|endoftext|> and </s> stay text"]
SECRET = "zqxjkvw " * 40  # so common that a tokenizer which saw it would have a token for it


@pytest.fixture(scope="module", autouse=True)
def tokenizers():
    try:
        return tokenizer_json.library()
    except UserError as error:
        missing(str(error))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return put(tmp_path_factory.mktemp("corpus"), {"a.jsonl": jsonl(TEXTS)}) / "a.jsonl"


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    return made(corpus, tmp_path_factory.mktemp("trained") / "data", "--tokenizer=bpe:1000", *SHARDS)


def stored(folder):
    engine = tokenizer_json.library().Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine.encode_special_tokens = True
    return engine


def keeps_the_contract(folder):
    """Its tokenizer.json gives the ids that were written, and its token_bytes.json their texts' sizes."""
    manifest = manifest_of(folder)
    written = ids_in(folder, "train")
    texts = TEXTS[-len(written) :]
    lengths = json.loads((folder / "token_bytes.json").read_text())
    assert {"tokenizer.json", "token_bytes.json"} < manifest["files"].keys()
    assert [encoding.ids for encoding in stored(folder).encode_batch(texts)] == written
    assert [sum(lengths[token] for token in ids) for ids in written] == [len(text.encode()) for text in texts]
    assert len(lengths) == stored(folder).get_vocab_size() == manifest["vocab_size"]
    assert lengths[manifest["bos_id"]] == 0


def test_a_trained_tokenizer_has_exactly_its_ids(trained):
    keeps_the_contract(trained)
    assert (manifest_of(trained)["vocab_size"], manifest_of(trained)["bos_id"]) == (1000, 999)
    assert [piece for piece, _ in stored(trained).pre_tokenizer.pre_tokenize_str("12345")] == ["12", "34", "5"]


def test_the_stored_file_is_the_same_tokenizer_and_another_has_another_name(corpus, trained, tmp_path):
    again = made(corpus, tmp_path / "again", f"--tokenizer={trained}", *SHARDS)
    assert files_of(again) == files_of(trained)
    assert manifest_of(again)["tokenizer"] == manifest_of(trained)["tokenizer"]
    other = made(corpus, tmp_path / "other", "--tokenizer=bpe:1000", *SHARDS, "--val-tokens=3000")
    assert manifest_of(other)["tokenizer"] != manifest_of(trained)["tokenizer"]


@pytest.mark.parametrize("bytes_per_token", [6, 1], ids=["enough is set aside", "too little at first"])
def test_validation_that_is_cut_from_the_text_is_not_learnt_from(tmp_path, monkeypatch, bytes_per_token):
    """Only the last validation documents hold the secret, so setting too little aside would show."""
    monkeypatch.setattr(bpe, "RESERVED_BYTES_PER_TOKEN", bytes_per_token)
    put(tmp_path, {"a.jsonl": jsonl([" the" * 50] * 10 + [SECRET] + TEXTS)})
    out = made(tmp_path / "a.jsonl", tmp_path / "out", "--tokenizer=bpe:1000", *SHARDS)
    assert SECRET in stored(out).decode_batch(ids_in(out, "val"))
    assert not [token for token in stored(out).get_vocab() if "zq" in token]


def test_a_sources_own_held_out_text_is_not_learnt_from(tmp_path):
    def vocabulary(name, files):
        source = put(tmp_path / name, {"train.jsonl": jsonl(TEXTS), "val.jsonl": jsonl(["a"])} | files)
        return stored(made(source, tmp_path / f"{name}-out", "--tokenizer=bpe:1000", *SHARDS)).get_vocab()

    assert vocabulary("held", {"val.jsonl": jsonl([SECRET]), "test.jsonl": jsonl([SECRET])}) == vocabulary("plain", {})
    assert "Ġzqxjkvw" in vocabulary("seen", {"train_2.jsonl": jsonl([SECRET])})


def test_array_tasks_train_once_and_threads_change_nothing(corpus, trained, tmp_path):
    command = [
        sys.executable,
        "-m",
        "data_prep",
        f"--source={corpus}",
        f"--out={tmp_path}",
        "--tokenizer=bpe:1000",
        *SHARDS,
    ]
    env = environ(RAYON_NUM_THREADS=None)
    tasks = [
        subprocess.Popen(
            [*command, f"--part={i}", "--parts=2", "--workers=5"], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
        )
        for i in range(2)
    ]
    logs = [task.communicate()[0] for task in tasks] + [run(*command).stdout]
    assert "".join(logs).count("training a tokenizer") == 1 and "from token" in logs[-1]
    assert files_of(tmp_path) == files_of(trained)


def test_a_job_that_is_stopped_while_it_trains_can_be_continued(corpus, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOWRUN_RUN_DIR", str(put(tmp_path, {"STOP": ""})))
    made(corpus, tmp_path / "out", "--tokenizer=bpe:1000", *SHARDS)
    assert metrics(tmp_path)["status"] == "stopped"
    (tmp_path / "STOP").unlink()
    assert files_of(made(corpus, tmp_path / "out", "--tokenizer=bpe:1000", *SHARDS)) == files_of(trained)


@pytest.mark.slow
def test_a_download_gives_the_tokenizer_that_the_hub_gives(tmp_path):
    flags = ["--tokenizer=bpe:400", "--train-tokens=20K", "--val-tokens=2K", "--format=llmc"]
    with Hub([f"{i} {text}" for i in range(12) for text in documents()], shards=8) as hub:
        prepare("fineweb", tmp_path / "online", *flags, **hub.env)
        prepare("fineweb", tmp_path / "offline", *flags, "--download", **hub.env)
    assert not json.loads((tmp_path / "offline/.prepare/download/done.json").read_text())["whole"]
    assert not list(tmp_path.glob("offline/.prepare/tokenizer_*"))  # nothing is trained on the login node
    assert files_of(prepare("fineweb", tmp_path / "offline", *flags, HF_HUB_OFFLINE=1)) == files_of(tmp_path / "online")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokenizer=bpe:65536"], r"too small for bpe:65536, and gives only \d+ ids"),
        (["--tokenizer=bpe:300", "--val-tokens=10M"], r"Try TRAIN_TOKENS=all VAL_TOKENS=\d+"),
        (["--tokenizer=bpe:100"], "from 257 to"),
        (["--tokenizer=bpe:32K"], "as in bpe:32768"),
        (["--tokenizer=absent.json"], "there is no file"),
        (["--tokenizer={corpus}"], "is not a tokenizer.json"),
        (["--tokenizer=bpe:70000", "--format=slowrun"], "only ids below 65,536"),
    ],
    ids=range(7),
)
def test_what_cannot_work_is_refused_before_queueing(corpus, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        described(corpus, tmp_path, *SHARDS, *(flag.format(corpus=corpus) for flag in flags))


def test_a_missing_library_is_named_before_queueing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UserError, match="EXTRAS=tokenizers"):
        described("demo", tmp_path, "--tokenizer=bpe:300")


@pytest.mark.parametrize("spec", ["bpe:300", "cl100k_base", "gtp2"])
def test_a_missing_library_shows_the_tokenizer_as_it_may_be_mistyped(tmp_path, monkeypatch, spec):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UserError, match=f"{spec} needs the tokenizers library"):
        described("demo", tmp_path, f"--tokenizer={spec}")


def test_the_description_pins_the_tokenizer(corpus, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained)
    for spec, pinned, vocab in (
        ("tokenizer.json", f"{trained}/tokenizer.json", 1000),
        ("BPE:65_536", "bpe:65536", 65536),
        ("Bytes", "bytes", 257),
    ):
        facts = described(
            corpus, tmp_path, f"--tokenizer={spec}", "--describe=offline", "--val-tokens=9", "--train-tokens=9"
        )
        assert (facts["tokenizer_spec"], facts["vocab"], facts["format"]) == (pinned, vocab, "slowrun")


def test_a_changed_file_is_refused_and_none_is_written_over(corpus, trained, tmp_path):
    definition = json.loads((trained / "tokenizer.json").read_text())
    flags = [f"--tokenizer={put(tmp_path, {'tokenizer.json': json.dumps(definition)})}", *SHARDS]
    with pytest.raises(UserError, match="already holds tokenizer.json"):
        made(corpus, tmp_path, *flags)
    made(corpus, tmp_path / "out", *flags)
    put(tmp_path, {"tokenizer.json": json.dumps(definition | {"normalizer": {"type": "Lowercase"}})})
    with pytest.raises(UserError, match="the tokenizer's file has changed"):
        made(corpus, tmp_path / "out", *flags)


def test_a_files_truncation_padding_and_markers_are_not_applied(corpus, trained, tmp_path, tokenizers):
    engine = stored(trained)
    engine.enable_truncation(8)
    engine.enable_padding(length=64)
    engine.model.dropout = 0.5
    engine.post_processor = tokenizers.processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 999)])
    put(tmp_path, {"own.json": engine.to_str(pretty=True).replace("\n", "\r\n").encode("utf-8-sig")})
    assert files_of(made(corpus, tmp_path / "out", f"--tokenizer={tmp_path}/own.json", *SHARDS)) == files_of(trained)


def test_a_sentencepiece_model_never_makes_its_special_tokens_from_text(tokenizers):
    pieces = ["<unk>", "</s>", "<s>", *"<>/sa "]
    engine = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    engine.add_special_tokens(pieces[:3])
    tokenizer = tokenizer_json.load(tokenizer_json.standard_form(engine.to_str().encode(), ""))
    assert [pieces[token] for token in tokenizer.encode(["a</s> <s>", "a?"])] == [
        "<s>",
        *"a</s> <s>",
        "<s>",
        "a",
        "<unk>",
    ]
    assert list(tokenizer.files) == ["tokenizer.json"]  # its tokens' bytes are not known exactly


@pytest.fixture(scope="module")
def wide(tmp_path_factory, tokenizers):
    """Data of 70,000 words and an appended BOS, with the format left to its default."""
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    lines = "".join(f"w69999 w{i} w65536\n" for i in range(900))
    folder = put(tmp_path_factory.mktemp("wide"), {"words.json": engine.to_str(), "a.txt": lines})
    return made(folder / "a.txt", folder / "data", f"--tokenizer={folder}/words.json", *SHARDS[:2])


def test_a_wide_vocabulary_gets_a_format_that_holds_it(wide):
    assert ids_in(wide, "train") == [[69_999, i, 65_536] for i in range(250, 900)]
    data = Data(parse_config([f"--input-bin={wide}"], gpt.Config)[0])
    assert (data.vocab, data.bos, data.val.read(0, 2).tolist()) == (70_001, 70_000, [70_000, 69_999])


def test_a_text_that_the_tokenizer_fails_on_is_named(wide, tmp_path):
    put(tmp_path, {"a.jsonl": jsonl(["w1", "w2", "no such word", "w3"])})
    with pytest.raises(BadSource, match="a.jsonl, line 3: the tokenizer fails on this text"):
        described(tmp_path / "a.jsonl", tmp_path / "out", f"--tokenizer={wide}", "--val-tokens=1")


@pytest.mark.slow
def test_conversion_carries_the_tokenizer_along(wide, trained, tmp_path):
    there = made(wide, tmp_path / "megatron", "--format=megatron", f"--tokenizer={wide}")
    back = made(there, tmp_path / "default")
    assert files_of(back) == files_of(wide) and manifest_of(back)["tokenizer"] == manifest_of(wide)["tokenizer"]
    assert files_of(made(trained, tmp_path / "same", "--format=llmc", "--tokenizer=bpe:1000")) == files_of(trained)
    with pytest.raises(BadSource, match="cannot become bpe:2000"):
        described(trained, tmp_path / "other", "--tokenizer=bpe:2000")


@pytest.mark.slow
def test_the_tokenizer_goes_to_s3_and_comes_back(corpus, trained, tmp_path):
    with S3() as s3:
        prepare(corpus, "s3://tokens/own", "--tokenizer=bpe:1000", *SHARDS, f"--work-dir={tmp_path}/work", **s3.env)
        prepare("s3://tokens/own", tmp_path / "back", "--tokenizer=bpe:1000", "--format=llmc", **s3.env)
    assert files_of(tmp_path / "back") == files_of(trained)


@pytest.mark.parametrize("name", ["p50k_edit", "cl100k_base", "o200k_base"])
def test_tiktokens_patterns_have_an_equal_tokenizer_json(gpt2, monkeypatch, name):
    """Each encoding's own pattern, over GPT-2's first ranks, and special tokens that leave gaps in the ids."""
    ranks = {token: rank for token, rank in tiktoken.get_encoding("gpt2")._mergeable_ranks.items() if rank < 3000}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    pattern = getattr(openai_public, name)()["pat_str"]
    encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 3005})
    from_json = tokenizer_json.load(tokenizer_json.standard_form(tiktoken_encodings.as_tokenizer_json(encoding), name))
    rng = random.Random(0)
    bits = [*" \n\r\t\x1c\x85\xa0aAé0/.-\0🙂\ud800", "'s", "'LL", "the", "2000", "<|endoftext|>"]
    texts = TEXTS + ["".join(rng.choices(bits, k=12)) for _ in range(1000)]
    expected = [token for text in texts for token in (3005, *encoding.encode_ordinary(text))]
    assert from_json.vocab_size == 3006
    assert from_json.encode(texts).tolist() == expected
    assert tiktoken_encodings.with_tiktoken_speed(from_json, encoding).encode(texts).tolist() == expected


PLUGIN = """
from tiktoken.load import load_tiktoken_bpe
from tiktoken_ext.openai_public import r50k_pat_str

def own():
    ranks = load_tiktoken_bpe("{address}")
    return dict(name="own", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={{"<|endoftext|>": len(ranks)}})

ENCODING_CONSTRUCTORS = {{"own": own}}
"""


@pytest.mark.parametrize("kind", ["tiktoken", pytest.param("hub", marks=pytest.mark.slow)])
def test_a_tokenizer_is_fetched_before_queueing_and_the_job_needs_no_network(corpus, trained, tmp_path, kind):
    spec = {"tiktoken": "own", "hub": NAME}[kind]
    command = [
        sys.executable,
        "-m",
        "data_prep",
        f"--source={corpus}",
        f"--out={tmp_path}/out",
        f"--tokenizer={spec}",
        *SHARDS,
    ]
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    with Hub(TEXTS) as hub:
        hub.files["tokenizer.json"] = (trained / "tokenizer.json").read_bytes()
        hub.files["ranks"] = b"".join(b"%s %d\n" % (base64.b64encode(token), i) for i, token in enumerate(tokens))
        address = f"{hub.env['HF_ENDPOINT']}/{NAME}/resolve/main/ranks"
        put(tmp_path, {"tiktoken_ext/own.py": PLUGIN.format(address=address)})
        env = hub.env | dict.fromkeys(("PYTHONPATH", "TIKTOKEN_CACHE_DIR", "HF_HUB_CACHE"), tmp_path)
        assert "is not at hand" in run(*command, "--describe=offline", **env).stdout
        facts = json.loads(run(*command, "--describe=check", **env).stdout)
        if kind == "hub":
            assert "no such tokenizer.json" in refusal(run(*command, "--tokenizer=gtp2", ok=False, **env))
    run(*command, **env)
    assert facts["vocab"] == {"tiktoken": 260, "hub": 1000}[kind]
    keeps_the_contract(tmp_path / "out")


def test_a_data_folder_stands_for_its_built_in_tokenizer(data):
    assert tokenizer_spec.normalise(str(data)) == "bytes"


@pytest.mark.parametrize("manifest", ['{"tokenizer": "gpt2"}', '{"tokenizer": {}}', "[]", "no JSON"])
def test_a_folders_own_tokenizer_is_taken_whatever_lies_beside_it(tmp_path, manifest):
    folder = put(tmp_path, {"tokenizer.json": "{}", "manifest.json": manifest})
    assert tokenizer_spec.normalise(str(folder)) == str(folder / "tokenizer.json")


def test_names_and_paths_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path, {"my/own/tokenizer.json": "{}"}))
    specs = ["CL100K_base", "my/own", "Qwen/Qwen3-8B@main", "bert-base-cased", "absent/tok.json"]
    pinned = ["cl100k_base", f"{tmp_path}/my/own/tokenizer.json", "hf:Qwen/Qwen3-8B@main", "hf:bert-base-cased"]
    assert list(map(tokenizer_spec.normalise, specs)) == [*pinned, f"{tmp_path}/absent/tok.json"]
    assert list(map(tokenizer_spec.normalise, pinned)) == pinned


@pytest.mark.slow
def test_a_tokenizer_of_65536_ids_gives_nanochats_size(tmp_path):
    import torch

    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(40_000)]
    put(tmp_path, {"a.jsonl": jsonl(" ".join(words[at : at + 100]) for at in range(0, len(words), 100))})
    out = made(tmp_path / "a.jsonl", tmp_path / "out", "--tokenizer=bpe:65536", *SHARDS[:2])
    cfg, _ = parse_config(["--recipe=nanochat", f"--input-bin={out}"], gpt.Config)
    data = Data(cfg)
    with torch.device("meta") as device:
        assert count_parameters(gpt.GPT(cfg, data.vocab, Kernels(), device)) == 560_988_160


@pytest.mark.slow
def test_the_releases_trainer_reads_new_data(release, corpus, gpt2, tmp_path):
    data = made(corpus, tmp_path / "data", *SHARDS[:2])
    train(data, tmp_path / "run", "--max-train-steps=2", program=release / "train/train_gpt.py")
    assert metrics(tmp_path / "run")["status"] == "completed"


@pytest.mark.slow
def test_a_tokenizer_is_trained_and_used_through_submit(corpus, trained, tmp_path):
    user = Box(tmp_path, DATA_SOURCE=corpus, TRAIN_TOKENS="all", VAL_TOKENS=1000, DATA_FORMAT="llmc")
    user("prepare_data", TOKENIZER="bpe:1000", DATA_DIR="first")
    user("prepare_data", TOKENIZER="first/tokenizer.json", DATA_DIR="second")  # the job runs in another directory
    assert files_of(tmp_path / "first") == files_of(tmp_path / "second") == files_of(trained)
    user("train_tiny", "--", *BRIEF, DATA_DIR="first")
    user("verify", DATA_DIR="first")


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_normalizer_that_changes_the_text_leaves_no_lengths_in_bytes(form, trained, tmp_path):
    definition = json.loads((trained / "tokenizer.json").read_text()) | {"normalizer": {"type": "NFC"}}
    texts = [unicodedata.normalize(form, f"{text} 한국어 문서") for text in TEXTS]
    folder = put(tmp_path / "given", {"tokenizer.json": json.dumps(definition)})
    source = put(tmp_path / "corpus", {"a.jsonl": jsonl(texts)})
    out = made(source, tmp_path / "out", f"--tokenizer={folder}", *SHARDS)
    has_lengths = Data(gpt.Config(input_bin=str(out))).token_bytes() is not None
    assert has_lengths == (form == "NFC")


@pytest.mark.parametrize("lstrip", [False, True])
def test_nor_does_an_added_token_that_swallows_a_space(lstrip, trained, tmp_path):
    definition = json.loads((trained / "tokenizer.json").read_text())
    last = max(definition["added_tokens"], key=lambda token: token["id"])
    word = {"id": max(last["id"], len(definition["model"]["vocab"]) - 1) + 1, "content": "zebra", "special": False}
    definition["added_tokens"].append(last | word | {"lstrip": lstrip})
    folder = put(tmp_path / "given", {"tokenizer.json": json.dumps(definition)})
    source = put(tmp_path / "corpus", {"a.jsonl": jsonl([f"{text} zebra zebra zebra" for text in TEXTS])})
    out = made(source, tmp_path / "out", f"--tokenizer={folder}", *SHARDS)
    assert (Data(gpt.Config(input_bin=str(out))).token_bytes() is None) == lstrip
