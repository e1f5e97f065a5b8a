"""The eval program: losses, mixtures, CORE's tasks and their bundle."""

import functools
import http.server
import json
import math
import os
import random
import shutil
import statistics
import threading

import pytest
import torch
import torch.nn.functional as F
from support import SMALL, metrics, needs_package
from support.bundles import ITEMS, write_bundle
from support.evaluated import evaluate_here
from support.full_disks import limited_files
from support.saved_models import BOS, EDITS, IN_GPT, save_run
from support.trained import run_here, train_here
from support.trainers import CPU, after, write_copy

from evaluation import core_tasks
from evaluation.run import Evaluation
from harness.errors import UserError
from harness.files import write_json
from harness.flags import parse_config
from harness.ranks import World
from launch import record
from launch.analysis import evaluations
from programs.chain import Chain
from programs.chain_config import ChainConfig
from programs.ensemble import Ensemble


@pytest.fixture(scope="module")
def mixed(data, tmp_path_factory):
    """A run with growing windows, replay, and all three mixtures."""
    flags = ["--recipe=two_hour", "--average-epochs=66", "--mixture-rows=8", "--mlp-hidden=32"]
    return train_here(data, tmp_path_factory.mktemp("mixed") / "run", *flags)


def test_a_runs_own_loss_and_its_mixtures_are_repeated(mixed, data, tmp_path):
    result, own = evaluate_here(mixed, tmp_path / "plain", f"--input-bin={data}"), metrics(mixed)
    assert (result["val_loss"], result["bits_per_byte"]) == pytest.approx((own["val_loss"], own["bits_per_byte"]), 1e-6)
    assert (result["model"], result["data"]["own"], result["tasks"]) == (str(mixed), True, {}) and "core" not in result
    for name in ("recent", "equal", "fitted"):
        result = evaluate_here(mixed, tmp_path / name, f"--input-bin={data}", f"--mixture={name}")
        assert result["val_loss"] == pytest.approx(own["scores"][f"{name}_mixture"], abs=1e-3)  # snapshots are bf16
    best = min((name for name in own["scores"] if "mixture" in name), key=own["scores"].get)
    assert evaluate_here(mixed, tmp_path / "best", f"--input-bin={data}", "--mixture")["mixture"] == best
    assert not evaluate_here(mixed, tmp_path / "fewer", f"--input-bin={data}", "--eval-tokens=64")["data"]["own"]


def test_the_launcher_finds_the_evaluations_of_a_model_as_it_is_now(mixed, data, tmp_path):
    model = shutil.copytree(mixed, tmp_path / "runs/base")
    (tmp_path / "my.txt").write_text("Other text")
    evaluate_here(model, tmp_path / "runs/own", f"--input-bin={data}")
    evaluate_here(model, tmp_path / "runs/text", "--text", tmp_path / "my.txt")
    moved = (tmp_path / "runs").rename(tmp_path / "moved")
    runs = [record.load(folder) for folder in sorted(moved.iterdir())]
    ((folder, (own, text)),) = evaluations.by_model(runs).items()
    assert (folder, own.is_own_data, own.is_final, text.is_own_data) == (moved / "base", True, True, False)
    assert own.val_loss == pytest.approx(metrics(mixed)["val_loss"]) and text.data == str(tmp_path / "my.txt")
    write_json(folder / "metrics.json", metrics(mixed) | {"steps_completed": 13})
    assert evaluations.by_model(runs) == {}


def test_a_mixture_that_has_lost_a_member_is_refused(mixed, data, tmp_path):
    copy = shutil.copytree(mixed, tmp_path / "run")
    min(copy.glob("snapshots/step_*")).unlink()
    for name in ("recent", "fitted"):
        with pytest.raises(UserError, match="are missing"):
            evaluate_here(copy, tmp_path / "eval", f"--input-bin={data}", f"--mixture={name}")


def test_a_mixture_with_a_negative_weight_is_refused(mixed, data, tmp_path):
    copy = shutil.copytree(mixed, tmp_path / "run")
    first, *others = metrics(copy)["mixture"]
    write_json(copy / "metrics.json", metrics(copy) | {"mixture": {first: -0.5} | dict.fromkeys(others, 1.0)})
    with pytest.raises(UserError, match="a weight that is negative"):
        evaluate_here(copy, tmp_path / "eval", f"--input-bin={data}", "--mixture=fitted")


def run_unlimited(kind, data, folder):
    flags = [*SMALL, "--recipe=unlimited", "--num-epochs=6", "--max-train-steps=6", "--wandb-project="]
    cfg, _ = parse_config([*flags, f"--input-bin={data}", f"--run-dir={folder}"], ChainConfig)
    return run_here(kind(cfg, World(CPU)))


@pytest.mark.slow
def test_an_ensembles_loss_is_its_mixtures(data, tmp_path):
    run_unlimited(Chain, data, tmp_path / "run/chain_0")
    run_unlimited(Ensemble, data, tmp_path / "run")
    own = metrics(tmp_path / "run")
    assert evaluate_here(tmp_path / "run", tmp_path / "a", f"--input-bin={data}")["val_loss"] == pytest.approx(
        own["val_loss"], 1e-5
    )
    single = evaluate_here(tmp_path / "run/model.safetensors", tmp_path / "b", f"--input-bin={data}")
    assert single["val_loss"] == pytest.approx(own["best_member_val_loss"], abs=2e-3) and not single["mixture"]


@pytest.mark.slow
def test_an_ensemble_takes_no_member_from_before_the_fix_of_its_chain(data, tmp_path):
    chain = run_unlimited(Chain, data, tmp_path / "run/chain_0")
    (step, _), *later = metrics(chain)["validations"]
    write_json(chain / "metrics.json", metrics(chain) | {"replaced_at": step, "validations": [[step, 0.1], *later]})
    assert metrics(run_unlimited(Ensemble, data, tmp_path / "run"))["best_member_val_loss"] == min(
        loss for _, loss in later
    )


@pytest.mark.slow
def test_an_unedited_ensemble_refuses_members_that_another_model_scored(data, tmp_path):
    chain = run_unlimited(Chain, data, tmp_path / "run/chain_0")
    of_an_edit = [[step, loss - 0.1] for step, loss in metrics(chain)["validations"]]
    write_json(chain / "metrics.json", metrics(chain) | {"validations": of_an_edit})
    with pytest.raises(UserError, match="could not repeat the ensemble's loss"):
        run_unlimited(Ensemble, data, tmp_path / "run")


TEXT = "Naïve text,\nof more than one row: 日本語, and its end.\n"


@pytest.mark.parametrize("saved_as", [TEXT.encode(), b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode()])
def test_each_token_of_a_text_is_scored_once(saved, tmp_path, saved_as):
    (tmp_path / "my.txt").write_bytes(saved_as)
    result = evaluate_here(saved("tiny").folder, tmp_path / "eval", "--text", tmp_path / "my.txt")
    tokens, model = torch.tensor([BOS, *TEXT.encode()]), saved("tiny").load(CPU)
    logits = torch.cat([model.logits(part) for part in tokens[:-1].split(32)])
    loss = F.cross_entropy(logits, tokens[1:]).item()
    assert (result["val_loss"], result["bits_per_byte"]) == pytest.approx((loss, loss / math.log(2)), 1e-5)
    assert result["tokens"] == len(TEXT.encode()) and (result["data"]["kind"], result["data"]["own"]) == ("text", False)


def test_another_tokenizers_data_is_refused_or_scored_as_text(data, gpt2, tmp_path):
    model = save_run(tmp_path / "run", "--n-layer=1", tokenizer="gpt2", vocab=50257, bos=50256)
    with pytest.raises(UserError, match="holds bytes tokens.*--retokenize"):
        evaluate_here(model.folder, tmp_path / "eval", f"--input-bin={data}")
    result = evaluate_here(model.folder, tmp_path / "eval", f"--input-bin={data}", "--retokenize", "--eval-tokens=400")
    assert result["data"]["kind"] == "retokenized" and 50 < result["tokens"] < 200
    assert result["bits_per_byte"] == pytest.approx(result["val_loss"] * result["tokens"] / 400 / math.log(2), 0.05)


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--text=absent.txt"], b"", "is no file"),
        (["--text=my.txt"], b" \n", "is empty"),
        (["--text=my.txt"], "text".encode("utf-16"), "not text in UTF-8"),
        (["--text=my.txt"], "text".encode("utf-16-le"), "not text in UTF-8"),
        (["--text=my.txt", "--mixture"], b"text", "has no mixture"),
        (["--mixture", "--tasks=copa"], b"", "only a loss"),
        (["--limit=3"], b"", "--limit needs --tasks"),
        (["--tasks=copa", "--limit=0"], b"", "from 1"),
        (["--tasks=coppa"], b"", "did you mean copa"),
        (["--tasks=,"], b"", "names no task"),
        (["--tasks=sums", "--limit=1"], b"", "raise --limit"),
        (["--model=my.txt"], b"no weights", "is no file of weights"),
        (["--n-layer=3"], b"", "unrecognized"),
    ],
)
def test_refusals(saved, tmp_path, monkeypatch, flags, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        evaluate_here(saved("tiny").folder, tmp_path / "eval", "--bundle", write_bundle(tmp_path / "bundle"), *flags)
    assert not (tmp_path / "eval").exists()


def test_a_training_runs_folder_is_never_written(mixed, data):
    before = metrics(mixed)
    with pytest.raises(UserError, match="holds a model"):
        evaluate_here(mixed, mixed, f"--input-bin={data}")
    assert metrics(mixed) == before


# Tasks


def plainly_right(model, label, items, index):
    """One item by the rules as they are written, a prompt at a time. It is cropped to the model's context."""
    item = items[index]
    (shot,) = random.Random(1234 + index).sample([other for other in items if other is not item], 1)
    if label == "copa":
        example = f"{shot['query']} {shot['choices'][shot['gold']]}"
        texts = [f"{item['query']} {choice}" for choice in item["choices"]]
    elif label == "winograd":
        example = f"{shot['context_options'][shot['gold']]} {shot['continuation']}"
        texts = [f"{option} {item['continuation']}" for option in item["context_options"]]
    prompts = [[BOS, *f"{example}\n\n{text}".encode()] for text in texts]
    losses = []
    for tokens in prompts:
        scored = len(tokens) - len(os.path.commonprefix(prompts))  # noqa: RUF071
        if label == "winograd":
            scored = len(os.path.commonprefix([prompt[::-1] for prompt in prompts]))  # noqa: RUF071
        kept = torch.tensor(tokens[-model.cfg.seq_len :])
        losses.append(F.cross_entropy(model.logits(kept[:-1])[-scored:], kept[-scored:]).item())
    return losses.index(min(losses)) == item["gold"]


@pytest.mark.parametrize("has_positions", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tasks_are_scored_as_a_plain_loop_scores_them(saved, tmp_path, capsys, has_positions):
    """Some prompts exceed the context of 32. Only a model with learned positions cannot take them whole."""
    if has_positions:
        learned = after(IN_GPT, "self.places = normal(1.0, cfg.seq_len, width)")
        subject = save_run(tmp_path / "run", trainer=write_copy(tmp_path / "my.py", learned, EDITS["positions"][1]))
        model = subject.load(CPU)
    else:  # the same weights and windows, in twice the context
        subject = saved("tiny")
        model = save_run(tmp_path / "run", "--recipe=tiny", "--seq-len=64", "--windows=[[0,0.25,0.5]]").load(CPU)
    flags = ["--bundle", write_bundle(tmp_path / "bundle"), "--tasks=copa, winograd"]
    result = evaluate_here(subject.folder, tmp_path / "eval", *flags)
    for label in ("copa", "winograd"):
        items = list(ITEMS[label])
        random.Random(1337).shuffle(items)
        correct = sum(plainly_right(model, label, items, index) for index in range(len(items)))
        found = result["tasks"][label]
        assert (found["correct"], found["count"]) == (correct, 20) and 0 < correct < 20
        assert (found["accuracy"], found["centered"]) == pytest.approx((correct / 20, (correct / 20 - 0.25) / 0.75))
    cropped = result["tasks"]["copa"]["cropped"]
    assert bool(cropped) == has_positions == (f"{cropped} of the items were cropped" in capsys.readouterr().out)
    assert (result["val_loss"], result["data"]) == (None, None)


def test_only_prompts_beyond_ten_contexts_are_cropped(saved, tmp_path):
    bundle = write_bundle(tmp_path / "bundle")
    (bundle / "core.yaml").write_text((bundle / "core.yaml").read_text().replace("- 1", "- 0"))
    items = [{"query": "a" * length, "choices": ["b", "c"], "gold": 0} for length in (5, 317, 318)]
    (bundle / "eval_data/copa.jsonl").write_text("\n".join(map(json.dumps, items)))
    result = evaluate_here(saved("nanochat").folder, tmp_path / "eval", "--bundle", bundle, "--tasks=copa")
    assert result["tasks"]["copa"]["cropped"] == 1


def test_a_full_disk_is_named(saved, tmp_path, capsys):
    bundle = write_bundle(tmp_path / "bundle")
    archive = shutil.make_archive(tmp_path / "tasks", "zip", bundle)
    folder = saved("nanochat").folder
    with limited_files(200):
        with pytest.raises(UserError, match=f"{tmp_path}/eval cannot be written, as its disk or quota is full"):
            evaluate_here(folder, tmp_path / "eval", "--bundle", bundle, "--tasks=copa")
        with pytest.raises(UserError, match=f"{tmp_path}/cache/eval_bundles cannot be written"):
            core_tasks.find_bundle(archive, tmp_path / "cache")


def test_language_modelling_strips_contexts_and_needs_every_token(tmp_path):
    (task,) = core_tasks.choose_tasks(write_bundle(tmp_path), "sums")
    items = [core_tasks.Item([(" 1+1 \n", "2")], 0), core_tasks.Item([("2+2 ", "4")], 0)]
    assert task.texts(items, 1) == [("1+1 = 2\n\n2+2 = ", "4")]
    question = task.question(items, 1, lambda text: [BOS, *text.encode()], 32)
    ((tokens, start),) = question.prompts
    assert bytes(tokens[start:]) == b" 4" and not question.is_cropped
    assert task.is_right(items[1], question, [core_tasks.Score(9.0, True)])
    assert not task.is_right(items[1], question, [core_tasks.Score(0.1, False)])
    too_short = task.question(items, 1, lambda text: [BOS, *text.encode()], 2)
    assert not task.is_right(items[1], too_short, [core_tasks.Score(0.1, True)])


def test_core_takes_every_item_of_all_22_tasks_and_a_stop_keeps_what_is_done(saved, tmp_path, monkeypatch):
    bundle = write_bundle(tmp_path / "bundle", dict.fromkeys(core_tasks.CORE, "winograd"), count=3)
    evaluate = functools.partial(evaluate_here, saved("nanochat").folder)
    assert "core" not in evaluate(tmp_path / "a", "--bundle", bundle, "--tasks=core", "--limit=2")
    assert "core" not in evaluate(tmp_path / "b", "--bundle", write_bundle(tmp_path / "few"), "--tasks=core")
    trimmed = shutil.copytree(bundle, tmp_path / "trimmed")
    rows = "".join(f"{label},25,{100 if label == 'copa' else 3}\n" for label in core_tasks.CORE)
    (trimmed / "eval_meta_data.csv").write_text(f"Eval Task,Random baseline,#datapoints\n{rows}")
    assert "core" not in evaluate(tmp_path / "cut", "--bundle", trimmed, "--tasks=core")

    scored = []
    score_task = Evaluation.score_task

    def stop_after_five(self, task, *more):
        scored.append(task.label)
        if len(scored) == 5:
            (self.folder / "STOP").touch()
        return score_task(self, task, *more)

    monkeypatch.setattr(Evaluation, "score_task", stop_after_five)
    assert evaluate(tmp_path / "c", "--bundle", bundle, "--tasks=core") == {}
    assert (metrics(tmp_path / "c")["status"], metrics(tmp_path / "c")["steps_completed"]) == ("stopped", 500)
    result = evaluate(tmp_path / "c", "--bundle", bundle, "--tasks=core")
    assert sorted(scored) == sorted(core_tasks.CORE) and metrics(tmp_path / "c")["status"] == "completed"
    assert result["core"] == pytest.approx(statistics.fmean(task["centered"] for task in result["tasks"].values()))


def test_the_22_tasks_are_those_of_the_bundle(reference):
    assert core_tasks.read_index(reference / "core").keys() == core_tasks.CORE


def test_a_missing_or_damaged_file_is_named(tmp_path):
    bundle = write_bundle(tmp_path)
    path = bundle / "eval_data/copa.jsonl"
    (task,) = core_tasks.choose_tasks(bundle, "copa")
    clean = task.items()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert task.items() == clean
    (bundle / "eval_meta_data.csv").write_text("eval task , Random Baseline\r\n\r\n copa , 12.5\r\nsums,0\nwinograd,0")
    assert core_tasks.choose_tasks(bundle, "copa")[0].baseline == 0.125
    for line in ('{"query": "a", "choices": ["b"], "gold": 1}', '{"query": "a", "choices": "bc", "gold": 0}', "[", "3"):
        path.write_text(f"\n{line}\n")
        with pytest.raises(UserError, match="copa.jsonl, line 2"):
            task.items()
    path.unlink()
    with pytest.raises(UserError, match=r"lacks the files of copa \(eval_data/copa.jsonl\):"):
        core_tasks.choose_tasks(bundle, "core")


def test_a_bundle_is_downloaded_once(tmp_path):
    write_bundle(tmp_path / "served/eval_bundle")
    archive = shutil.make_archive(tmp_path / "served/bundle", "zip", tmp_path / "served", "eval_bundle")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        assert core_tasks.find_bundle(f"{address}/bundle.zip", tmp_path / "cache", fetch=False) is None
        found = core_tasks.find_bundle(f"{address}/bundle.zip", tmp_path / "cache")
        for name, message in (("absent.zip", "cannot be downloaded"), ("eval_bundle/core.yaml", "no whole zip")):
            with pytest.raises(UserError, match=message):
                core_tasks.find_bundle(f"{address}/{name}", tmp_path / "cache")
        server.shutdown()
    assert core_tasks.find_bundle(f"{address}/bundle.zip", tmp_path / "cache") == found
    assert len(list((tmp_path / "cache/eval_bundles").iterdir())) == 1
    assert core_tasks.read_index(core_tasks.find_bundle(archive, tmp_path / "cache")).keys() == ITEMS.keys()


# One task of each type. bigbench_operators is left out, as its prompts alone would triple the time.
GPT2S_COUNTS = {
    "copa": (63, 100),  # this and the next are the counts of nanochat's own code, run in fp32
    "winograd": (162, 273),
    "bigbench_repeat_copy_logic": (1, 32),  # the bundle's own result
}
if os.environ.get("SLOWRUN_TEST_EVERY_TASK"):  # it is of copa's type, and doubles the time
    GPT2S_COUNTS["openbook_qa"] = (139, 500)


@pytest.fixture(scope="module")
def gpt2s_counts(reference, tmp_path_factory):
    needs_package("transformers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", f"{os.environ['SLOWRUN_TEST_CACHE']}/hub")
        flags = ["--bundle", reference / "core", "--tasks", ",".join(GPT2S_COUNTS)]
        result = evaluate_here("hf:openai-community/gpt2", tmp_path_factory.mktemp("gpt2"), *flags)
    return {label: (task["correct"], task["count"]) for label, task in result["tasks"].items()}


@pytest.mark.slow
@pytest.mark.parametrize("label", GPT2S_COUNTS)
def test_gpt2_gets_the_reference_count(gpt2s_counts, label):
    assert gpt2s_counts[label] == GPT2S_COUNTS[label]
