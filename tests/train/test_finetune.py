"""Starting from another run's weights."""

import dataclasses
import functools
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, history, losses, metrics, refusal, train
from support.evaluated import evaluate_here
from support.fine_tuned import config_for, fine_tune_here
from support.saved_models import save_run
from support.trained import train_here
from support.trainers import after, write_copy

import train_gpt as gpt
from bundler.making import make_bundle
from bundler.parts import trainer_within
from harness.config import is_free
from harness.errors import UserError
from harness.files import sha256_of
from harness.saved_files import has_saved
from inference.saved_model import SavedModel
from programs.finetune_config import ADDITIONS, FINE_TUNING_DEFAULTS, SHAPE, TRAINING

IN_BLOCK = "        self.mlp = MLP(cfg, kernels)"


@pytest.fixture(scope="module")
def source(data, tmp_path_factory):
    return train_here(data, tmp_path_factory.mktemp("source") / "base", "--recipe=two_hour", "--mlp-hidden=32")


def own_text(trainer):
    return trainer_within(trainer.read_text()) or trainer.read_text()


@pytest.mark.slow
def test_it_starts_where_the_source_ended_and_resumes_without_it(source, data, tmp_path):
    whole = fine_tune_here(source, data, tmp_path / "whole", "--warmup-ratio=0.4")
    found, copy = metrics(whole), shutil.copytree(source, tmp_path / "base")
    assert found["initial_val_loss"] == pytest.approx(metrics(source)["val_loss"], 1e-6)
    assert found["val_loss"] < found["initial_val_loss"] and found["track"] is None
    phase = SavedModel.open(whole).about["phase"]
    assert (phase["stage"], phase["reuse"]) == (2, True)
    peak = history(source)[0]["train/lr"]
    assert [row["train/lr"] / peak for row in history(whole)[:5]] == pytest.approx([0.125, 0.25, 0.375, 0.5, 0.5])
    assert (found["init_from"]["run"], found["init_from"]["steps"]) == ("base", 12)
    assert found["init_from"]["sha256"] == sha256_of(source / "model.safetensors")

    fine_tune_here(copy, data, tmp_path / "cut", "--warmup-ratio=0.4", stop_at=4)
    with pytest.raises(UserError, match="holds another run: --init-sha256"):
        fine_tune_here(whole, data, tmp_path / "cut", "--warmup-ratio=0.4")
    shutil.rmtree(copy)
    assert losses(fine_tune_here(copy, data, tmp_path / "cut", "--warmup-ratio=0.4")) == losses(whole)

    again = fine_tune_here(whole, data, tmp_path / "again", "--max-train-steps=1")
    assert [ancestor["run"] for ancestor in metrics(again)["lineage"]] == ["whole", "base"]


def test_the_seed_acts_without_dropout(source, data, tmp_path):
    flags = ["--max-train-steps=1", "--dropout=0", "--stoch-depth=0"]
    first, second = (fine_tune_here(source, data, tmp_path / seed, *flags, f"--seed={seed}") for seed in "12")
    assert losses(first) != losses(second)


def test_the_shape_is_the_sources_and_the_rest_is_the_recipes(source, tmp_path):
    plain = config_for(source)
    assert (plain.weight_decay, plain.num_epochs, plain.max_train_steps, plain.warmup_ratio) == (1.3, 2, 0, 0.1)
    shipped = config_for(source, "--recipe=nanochat", "--n-layer=2")
    assert (shipped.n_embd, shipped.mlp, shipped.iha, shipped.windows) == (32, "swiglu", True, plain.windows)
    assert (shipped.muon, shipped.tokens_per_parameter, shipped.init_lr_factor) == ("classic", 0, 0.5)
    (tmp_path / "my.toml").write_text('extends = "tiny"\nnum_epochs = 7\nlr_multiplier = 0.1\nn_layer = 9')
    own = config_for(source, f"--recipe={tmp_path}/my.toml")
    assert (own.num_epochs, own.init_lr_factor, own.n_layer, own.track, own.mtp_offsets) == (7, 1, 2, "", [])
    assert config_for(source, "--lr_multiplier", "0.1").init_lr_factor == 1


def test_every_shipped_setting_has_its_origin_named():
    """Any other counts as an edit's, and keeps the source's value under --recipe."""
    fixed = {setting.name for setting in dataclasses.fields(gpt.Config) if not is_free(setting)}
    assert fixed | {"cpu_bf16", "fp8_head"} == {*SHAPE, *ADDITIONS, *FINE_TUNING_DEFAULTS, *TRAINING}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--n-embd=64", "base has --n-embd 32, not 64"),
        ("--depth=2", "base has --n-embd 32, not 128"),
        ("--seq-len=64", "base has --seq-len 32"),
        ("--reuse=none", "base has --reuse replay"),
        ("--windows=[[0,1,1]]", "base has --windows"),
        ("--track=tiny", "in no track"),
        ("--no-iha", "base has blocks.0.attn.mix_k, and this model has no place"),
        ("--trainer=absent.py", "is no file"),
    ],
)
def test_a_misfit_is_refused(source, data, tmp_path, flag, message):
    with pytest.raises(UserError, match=message):
        fine_tune_here(source, data, tmp_path / "run", flag)
    assert not has_saved(tmp_path / "run")


def test_other_tokens_a_lone_edited_model_and_itself_are_refused(source, data, tmp_path):
    other = save_run(tmp_path / "other", tokenizer="bpe-257-abc")
    with pytest.raises(UserError, match="the tokenizer.json of the source's run or data"):
        fine_tune_here(other.folder, data, tmp_path / "run")
    (other.folder / "tokenizer.json").touch()
    with pytest.raises(UserError, match=f"TOKENIZER={tmp_path}/other/tokenizer.json"):
        fine_tune_here(other.folder, data, tmp_path / "run")
    with pytest.raises(UserError, match="written by another trainer"):
        config_for(save_run(tmp_path / "lone", trainer_sha256="0" * 64).folder)
    with pytest.raises(UserError, match="cannot start from itself"):
        config_for(source, f"--run-dir={source}")


@pytest.mark.slow
def test_the_advice_on_a_short_text_can_be_followed(source, box):
    (box.folder / "poem.txt").write_text("".join(f"Line {number} of it.\n" for number in range(26)))
    prepare = functools.partial(box, "prepare_data", DATA_SOURCE="poem.txt", TOKENIZER="bytes")
    prepare(DATA_DIR="first", TRAIN_TOKENS="all", VAL_TOKENS=20)
    advice = box.refuses("train", INIT_FROM=source, DATA_DIR="first")
    assert "--seq-len" not in advice
    with pytest.raises(UserError, match="add --retokenize"):
        evaluate_here(source, box.folder / "eval", f"--input-bin={box.folder}/first")
    assert evaluate_here(source, box.folder / "eval", f"--input-bin={box.folder}/first", "--retokenize")["val_loss"]

    prepare(DATA_DIR="second", **dict(re.findall(r"(\w+_TOKENS)=(\w+)", advice)))
    with pytest.raises(UserError, match=r"at least one: add the flag --total-batch-size \d+$"):
        fine_tune_here(source, box.folder / "second", box.folder / "run")
    flags = re.search(r"--total-batch-size \d+", advice)[0].split()
    tuned = metrics(fine_tune_here(source, box.folder / "second", box.folder / "run", *flags, "--max-train-steps=0"))
    assert tuned["val_loss"] < tuned["initial_val_loss"]


def test_parameters_that_the_source_lacks_are_named(source, data, tmp_path, capsys):
    trainer = write_copy(tmp_path / "my.py", after(IN_BLOCK, "self.adapter = constant(0.25, 4)"))
    flags = [f"--trainer={trainer}", "--xsa", "--mtp-block=0", "--max-train-steps=1"]
    run = fine_tune_here(source, data, tmp_path / "run", *flags)
    names = "blocks.0.adapter, blocks.0.attn.xsa, blocks.1.adapter, blocks.1.attn.xsa"
    assert f"base lacks these, which start as in a new model: {names}\n" in capsys.readouterr().out
    assert metrics(run)["initial_val_loss"] == pytest.approx(metrics(source)["val_loss"], 1e-6)
    assert (gpt.load_model(run)[0].blocks[1].adapter == 0.25).all()


SET_UP = "        self.mixture = FittedMixture(self) if self.cfg.mixture_rows else None"


def test_an_edit_copies_the_sources_weights_as_it_is_set_up_and_has_its_own_loader(source, data, tmp_path):
    edits = [
        after(
            "    model: GPT",
            "def __init__(self, *args):",
            "    super().__init__(*args)",
            "    self.anchor = self.model.head.detach().clone()",
        ),
        after(SET_UP, "self.reference = self.model.head.detach().clone()"),
        after(
            "    engine_class = Engine",
            "def make_loader(self):",
            "    loader = super().make_loader()",
            "    loader.rows = lambda positions, rows=loader.rows: rows(positions).flip(1)",
            "    return loader",
        ),
        after("        progress.step += 1", 'log("copies", (self.reference.sum() + self.engine.anchor.sum()) / 2)'),
        after("import numpy as np", "from harness import log"),
    ]
    flags = [f"--trainer={write_copy(tmp_path / 'my.py', *edits)}", "--max-train-steps=4", "--no-self-check"]
    base = shutil.copytree(source, tmp_path / "base")
    fine_tune_here(base, data, tmp_path / "run", *flags, stop_at=1)
    run = fine_tune_here(base, data, tmp_path / "run", *flags, stop_at=2)
    head = gpt.load_model(source)[0].head.sum().item()
    assert [row["copies"] for row in history(run)] == pytest.approx([head, head])
    assert losses(run)[0] > losses(fine_tune_here(base, data, tmp_path / "plain", "--max-train-steps=1"))[0]

    shutil.rmtree(base)
    fine_tune_here(base, data, run, *flags, stop_at=3)
    assert history(run)[2].get("copies") is None


def shrinking_in_helpers(path, factor):
    field = ("    # The model\n", '    shrink: float = opt(0.5, "")\n')
    function = f"def shrink_head(model):\n    model.head.data.mul_({factor})\n\n\n"
    method = "    @staticmethod\n    def prepare(model):\n        shrink_head(model)\n\n"
    helpers = [(place, code + place) for code, place in ((function, "class Engine("), (method, "    def loop("))]
    return write_copy(path, field, *helpers, after(SET_UP, "self.prepare(self.model)"))


@pytest.mark.slow
def test_set_up_may_change_the_weights_only_as_it_did_for_the_source(source, data, tmp_path):
    trainer = shrinking_in_helpers(tmp_path / "my.py", "model.cfg.shrink")
    with pytest.raises(UserError, match="changes head as it is set up"):
        fine_tune_here(source, data, tmp_path / "refused", f"--trainer={trainer}", "--no-self-check")
    train(data, tmp_path / "own", "--max-train-steps=4", "--no-self-check", program=trainer)
    tuned = fine_tune_here(tmp_path / "own", data, tmp_path / "tuned", "--max-train-steps=1", "--no-self-check")
    assert metrics(tuned)["initial_val_loss"] == pytest.approx(metrics(tmp_path / "own")["val_loss"], 1e-6)
    with pytest.raises(UserError, match="changes head as it is set up"):
        fine_tune_here(tmp_path / "own", data, tmp_path / "shrunk", "--shrink=0.2", "--no-self-check")
    changed = shrinking_in_helpers(tmp_path / "changed.py", 0.2)
    with pytest.raises(UserError, match="changes head as it is set up"):
        fine_tune_here(tmp_path / "own", data, tmp_path / "changed", f"--trainer={changed}", "--no-self-check")


@pytest.mark.parametrize(
    "name",
    [
        "cosine",
        "release",
        "edited_release",
        "second_release",
        pytest.param("edited_second_release", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_source_goes_on_with_its_own_model(saved, data, tmp_path, name):
    base = shutil.copytree(saved(name).folder, tmp_path / "base")
    flags = ["--max-train-steps=4", "--warmup-ratio=0.5", "--mg-every=0"][: 2 if name == "edited_release" else 3]
    flags.append("--assume-unseen")  # the source was never trained, so it has no record of its data
    before = evaluate_here(base, tmp_path / "before", f"--input-bin={data}")["val_loss"]
    fine_tune_here(base, data, tmp_path / "run", *flags, stop_at=2)
    own = own_text(base / "trainer.py")
    shutil.rmtree(base)
    run = fine_tune_here(base, data, tmp_path / "run", *flags)
    assert (own_text(run / "trainer.py") == own) == (name not in ("release", "second_release"))
    assert metrics(run)["initial_val_loss"] == pytest.approx(before, 1e-6)
    assert history(run)[1]["train/lr"] == pytest.approx(2 * history(run)[0]["train/lr"])
    after_it = evaluate_here(run, tmp_path / "after", f"--input-bin={data}")["val_loss"]
    assert after_it == pytest.approx(metrics(run)["val_loss"], 1e-6) and after_it < before


@pytest.mark.slow
def test_a_source_that_imports_a_module_is_found_described_and_resumed_as_its_folder_has_it(data, tmp_path):
    def ask(*words, **request):
        output = subprocess.check_output([sys.executable, *words], input=json.dumps(request), cwd=ROOT, text=True)
        return json.loads(output.splitlines()[-1])

    base = tmp_path / "base"
    edits = [after("import numpy as np", "from mine import activation"), ("F.silu(", "activation(")]
    copy = write_copy(base / "project/my.py", *edits)
    copy.with_name("mine.py").write_text("from torch import cos as activation")
    (base / "trainer.py").write_text(make_bundle(copy, place="project/my.py"))
    train(data, base, "--max-train-steps=2", "--no-self-check", program=base / "trainer.py")

    flags = [f"--init-from={base}", "--max-train-steps=2", "--no-self-check"]
    start = ask("train", "find-start", flags=flags)
    assert sha256_of(start["trainer"]) == sha256_of(base / "trainer.py")
    assert (start["place"], start["flags"]) == (str(copy), flags)
    run = tmp_path / "run"
    run.mkdir()
    (run / "STOP").touch()
    assert "base has a trainer of its own" in train(data, run, *flags, program=["train", "finetune"]).stdout
    assert metrics(run)["initial_val_loss"] == pytest.approx(metrics(base)["val_loss"], 1e-6)
    (described,) = ask(run / "trainer.py", "--describe", variants=[flags])["runs"]
    assert (described["init"]["origin"], described["vocab"]) == (start["origin"], 257)

    write_copy(run / "trainer.py", ('"resumed from step', '"went on from step'), original=run / "trainer.py")
    assert "went on from step 1" in train(data, run, *flags, program=["train", "finetune"]).stdout


@pytest.mark.slow
def test_a_class_that_the_program_would_pass_over_is_refused(source, data, tmp_path):
    added = ("class Trainer(BaseTrainer):", "class Mine(Schedule):\n    pass\n\n\nclass Trainer(BaseTrainer):")
    edits = {
        "would not see Mine": [added, ("schedule_class = Schedule", "schedule_class = Mine")],
        "does not end with start(Trainer)": [("    start(Trainer)", "    start(type('Mine', (Trainer,), {}))")],
    }
    for message, edit in edits.items():
        flags = [f"--init-from={source}", f"--trainer={write_copy(tmp_path / 'my.py', *edit)}"]
        assert message in refusal(train(data, tmp_path / "run", *flags, program=["train", "finetune"], ok=False))


@pytest.mark.slow
def test_the_trainer_takes_the_flag_on_two_ranks(source, data, tmp_path):
    flags = ["--max-train-steps=4", "--dropout=0", "--stoch-depth=0"]
    train(data, tmp_path / "two", "--init-from", source, *flags, ranks=2)
    one = fine_tune_here(source, data, tmp_path / "one", *flags)
    torch.testing.assert_close(losses(tmp_path / "two"), losses(one), atol=1e-3, rtol=0)
