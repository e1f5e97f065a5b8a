"""eval, INIT_FROM, export and sample as a user types them."""

import argparse
import inspect
import json
import shutil
import sys

import pytest
import torch
from support import BRIEF, SMALL, Box, history, metrics, needs_package, prepare, run
from support.bundles import write_bundle
from support.evaluated import evaluate_here
from support.services.slurm import Slurm
from support.trained import train_here
from support.trainers import after, write_copy

pytestmark = pytest.mark.slow


def result_of(box, name):
    return json.loads((box.runs / name / "eval.json").read_text())


GENERATE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("my-model")
model = AutoModelForCausalLM.from_pretrained("my-model")
tokens = model.generate(**tokenizer("def main", return_tensors="pt"), max_new_tokens=12)
print(tokenizer.decode(tokens[0], skip_special_tokens=True), end="")
assert "train_gpt" not in sys.modules
"""


def test_from_a_tokenizer_to_transformers(tmp_path, text):
    """The results of docs/guides/fine-tune.md, in small. test_docs.py types every one of its commands."""
    needs_package("transformers")
    box = Box(tmp_path)
    (tmp_path / "other.txt").write_text(inspect.getsource(argparse))
    shape = ["--recipe=cpu", "--n-layer=2", "--n-embd=64", "--eval-every=0", "--eval-tokens=100000"]
    sizes = ["--train-tokens=all", "--val-tokens=2K"]

    prepare(text, tmp_path / "first", "--tokenizer=bpe:512", *sizes)
    train_here(tmp_path / "first", box.runs / "base", *shape, "--max-train-steps=150")
    bundle = shutil.make_archive(tmp_path / "tasks", "zip", write_bundle(tmp_path / "bundle"))
    box("eval", "--", "--tasks", "copa,sums", MODEL="base", DATA_DIR="first", EVAL_BUNDLE=bundle, RUN_NAME="score")
    scored, base = result_of(box, "score"), metrics(box.runs / "base")
    assert (scored["val_loss"], scored["bits_per_byte"]) == pytest.approx((base["val_loss"], base["bits_per_byte"]))
    assert scored["tasks"]["copa"].keys() >= {"correct", "count", "accuracy", "centered"} and "core" not in scored

    prepare(tmp_path / "other.txt", tmp_path / "other", f"--tokenizer={box.runs}/base/tokenizer.json", *sizes)
    box("train", "--", "--max-train-steps=40", INIT_FROM="base", DATA_DIR="other", RUN_NAME="tuned")
    tuned = metrics(box.runs / "tuned")
    fresh = metrics(train_here(tmp_path / "other", tmp_path / "fresh", *shape, "--max-train-steps=40"))
    source = evaluate_here(box.runs / "base", tmp_path / "source", f"--input-bin={tmp_path}/other")
    assert tuned["val_loss"] < min(source["val_loss"], fresh["val_loss"]) - 0.1
    assert tuned["tokens_seen"] == fresh["tokens_seen"] and tuned["init_from"]["run"] == "base"

    shutil.rmtree(box.runs / "base")
    box("export", "tuned", "--hf", "my-model")
    generated = run(sys.executable, "-I", "-c", GENERATE, cwd=tmp_path).stdout
    sampled = box("sample", "tuned", "--prompt=def main", "--tokens=12", "--temperature=0").stdout
    assert len(generated) > len("def main") and sampled.startswith(generated)
    assert "| Fine-tuned from | `base` |" in (tmp_path / "my-model/README.md").read_text()


def test_an_edited_copy_is_fine_tuned_by_itself_and_outlives_its_source(box, data):
    (box.folder / "project").mkdir()
    (box.folder / "project/my_bend.py").write_text("def bend(x):\n    return x.sin()\n")
    write_copy(box.folder / "project/my.py", after("import time", "import my_bend"), ("F.silu(", "my_bend.bend("))
    box("train", "--", *BRIEF, "--mg-every=0", TRAINER="project/my.py", RUN_NAME="base")
    before = metrics(box.runs / "base")["val_loss"]
    shutil.rmtree(box.folder / "project")

    assert "base has --n-embd 32, not 64" in box.refuses("train_tiny", "--", "--n-embd=64", INIT_FROM="base")
    flags = ["--init-from", "base", "--max-train-steps=12", "--eval-every=4", "--target-loss=9", "--iha"]
    summary = box("train", "--", *flags, RUN_NAME="tuned").stdout
    assert "a trainer of its own" in summary and "blocks.1.attn.mix_v" in summary.partition("submitted")[0]
    tuned = metrics(box.runs / "tuned")
    assert (tuned["initial_val_loss"], tuned["steps_completed"]) == (pytest.approx(before), 4)

    shutil.rmtree(box.runs / "base")
    assert "has already reached --target-loss 8" in box.refuses("resume", "tuned", "--", "--target-loss=8")
    assert "was finished by --target-loss" in box.refuses("resume", "tuned", "--", "--time-budget=8")
    box("resume", "tuned", "--", "--target-loss", "0.1")
    assert [row["_step"] for row in history(box.runs / "tuned")] == list(range(1, 13))
    verdict = box("verify", "tuned", "--track", ok=False).stdout
    assert [line for line in verdict.splitlines() if line.startswith("FAIL")] == ["FAIL  it ran for no track"]
    box("eval", MODEL="tuned", RUN_NAME="score")
    assert result_of(box, "score")["val_loss"] == pytest.approx(metrics(box.runs / "tuned")["val_loss"])


def test_what_cannot_be_scored_is_refused_before_queueing(box, saved):
    model = saved("tiny").path
    (write_bundle(box.folder / "bundle") / "eval_data/sums.jsonl").unlink()
    assert "needs MODEL" in box.refuses("eval")
    assert "no file absent.safetensors" in box.refuses("eval", MODEL="absent.safetensors")
    assert "sums.jsonl" in box.refuses("eval", "--", "--tasks=core", MODEL=model, EVAL_BUNDLE="bundle")
    assert "takes no INIT_FROM" in box.refuses("train_unlimited", INIT_FROM=model)


def test_under_slurm_two_ranks_wait_for_the_run_that_they_score(tmp_path, data):
    with Slurm() as cluster:
        box = Box(tmp_path, DATA_DIR=data, BACKEND=None, **cluster.env)
        box.slowly()
        box("train_tiny", "--", *SMALL, "--max-train-steps=200", "--mg-every=0", RUN_NAME="run")
        bundle = write_bundle(tmp_path / "bundle")
        words = ["eval", "--", "--tasks=copa,winograd", "--device=cpu"]
        assert "once job" in box(*words, MODEL="run", EVAL_BUNDLE=bundle, NUM_GPUS=2, RUN_NAME="score").stdout
        box.brake.unlink()
        box.completes("score")
    result = result_of(box, "score")
    assert result["val_loss"] == pytest.approx(metrics(box.runs / "run")["val_loss"]) and "on 2 x cpu" in box.log()
    alone = evaluate_here(box.runs / "run", tmp_path / "alone", "--tasks=copa,winograd", "--bundle", bundle)
    assert result["tasks"] == alone["tasks"]


def test_ids_over_65535_are_trained_sampled_scored_and_exported(tmp_path):
    needs_package("transformers")
    import tokenizers
    import transformers

    from export import hf as export_hf
    from inference import sample
    from inference.saved_model import SavedModel

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "words.json"))
    (tmp_path / "a.txt").write_text("".join("w69999 w1 w65536 " * count + "\n\n" for count in range(35, 65)))
    flags = [f"--tokenizer={tmp_path}/words.json", "--train-tokens=all", "--val-tokens=200"]
    data = prepare(tmp_path / "a.txt", tmp_path / "data", *flags)
    folder = train_here(data, tmp_path / "run", "--recipe=cpu", "--no-cpu-bf16", "--n-layer=1", "--total-batch-size=64")
    model = SavedModel.open(folder)
    assert evaluate_here(folder, tmp_path / "eval", f"--input-bin={data}")["val_loss"] == pytest.approx(
        metrics(folder)["val_loss"], 1e-4
    )
    sampler = sample.Sampler(model, torch.device("cpu"))
    assert next(sampler.generate(sampler.codec.encode("w69999 w1"), temperature=0, top_k=1)) == 65_536

    export_hf.export(model, tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer.pad_token is None  # every id is a word, and the end token would keep a tuned model from stopping
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    (tokens,) = loaded.generate(**tokenizer("w69999 w1", return_tensors="pt"), max_new_tokens=2)
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "w69999 w1 w65536 w69999"
    as_a_baseline = evaluate_here(f"hf:{tmp_path}/hf", tmp_path / "hub", f"--input-bin={data}")
    assert as_a_baseline["val_loss"] == pytest.approx(metrics(folder)["val_loss"], 1e-3)
