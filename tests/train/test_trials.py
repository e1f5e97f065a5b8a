"""How a run chooses among the fast kernels, and the paths themselves as far as a CPU can run them."""

import ast
import inspect
import os
import re
import sys
import textwrap
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import SMALL, TRAINER, losses, metrics, missing, processes_naming, refusal, run, train, warm_starts
from support.trainers import CPU, after, config, edited, engine_for, some_rows, write_copy

import train_gpt as gpt
from harness import fused_loss, trials, tuner
from harness.attention import attend, load_attention, window_mask
from harness.engine import model_notes
from harness.errors import UserError
from harness.files import read_tensors
from harness.flags import parse_config
from harness.fp8 import fp8_scale, quantised
from harness.fused_loss import head_for_training, head_for_validation
from harness.kernel_choice import choose_kernels, impossible
from harness.kernels import KERNEL_SWITCHES, Kernels
from harness.loading import import_trainer
from harness.model import shapes_only
from harness.ranks import World
from harness.saved_files import weights_of
from harness.trials import (
    Comparison,
    Trial,
    attention_error,
    check_whole_step,
    checked_gradients,
    run_trial,
    trial_config,
    try_kernels,
    whole_step_config,
    worst_error,
)
from harness.tuner import Tuner

slow = pytest.mark.slow
ONLY_ATTENTION = [
    "--tune=on",
    "--joined-products=off",
    "--max-train-steps=2",
    "--eval-tokens=64",
    "--no-self-check",
]
CANDIDATES = """
from harness.attention import ATTENTION, AttentionKernel


def candidate(pause=0.0, extra=0, fault=lambda: None, in_backward=1.0):
    def attention(q, k, v, window):
        fault()
        time.sleep(pause)
        out = attend(q, k, v, torch.ones(q.size(1), q.size(1), dtype=torch.bool).tril().triu(-window - extra))
        return in_backward * out + (1 - in_backward) * out.detach()

    return AttentionKernel(load=lambda: attention)


ATTENTION["mask"] = candidate(pause=0.03)
ATTENTION["slower"] = candidate(pause=0.06)
ATTENTION["one_too_many"] = candidate(extra=1)
ATTENTION["wrong_backward"] = candidate(in_backward=0.5)
ATTENTION["crashes"] = candidate(fault=os.abort)
ATTENTION["absent"] = AttentionKernel(package="no-such-package")
ATTENTION["good"] = candidate()
"""


def with_candidates(path, text, *edits):
    return write_copy(path, ("def load_model(", f"{text}\n\ndef load_model("), *edits)


def trials_in(log):
    return dict(line.split(": ", 2)[1:] for line in log.splitlines() if line.startswith("trial: "))


@slow
def test_the_fastest_right_candidate_is_chosen_recorded_and_remembered(data, tmp_path):
    copy, env = with_candidates(tmp_path / "my.py", CANDIDATES), {"SLOWRUN_CACHE_DIR": tmp_path / "cache"}
    found = trials_in(train(data, tmp_path / "first", *ONLY_ATTENTION, ranks=2, program=copy, **env).stdout)
    verdicts = {"mask": "error", "slower": "error", "good": "error", "crashes": "it crashed", "absent": "not installed"}
    verdicts |= dict.fromkeys(("one_too_many", "wrong_backward"), "its attention is wrong")
    assert len(found) == 7 and all(found[f"fp32, {k} attention"].startswith(v) for k, v in verdicts.items()), found
    assert [path["windows"] for path in metrics(tmp_path / "first")["paths"]] == ["good"]

    noted = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/trials/*")}
    assert trials_in(train(data, tmp_path / "again", *ONLY_ATTENTION, "--seed=1", program=copy, **env).stdout) == found
    assert noted == {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/trials/*")}

    forced = [*ONLY_ATTENTION, "--attention=one_too_many"]
    assert "fail their trial" in refusal(train(data, tmp_path / "forced", *forced, program=copy, ok=False, **env))
    train(data, tmp_path / "forced", *ONLY_ATTENTION, "--attention=slower", program=copy, **env)
    assert metrics(tmp_path / "forced")["paths"][0]["windows"] == "slower"


@slow
def test_a_remembered_winner_is_checked_again_after_an_edit(data, tmp_path):
    two = CANDIDATES.split('ATTENTION["slower"]')[0] + 'ATTENTION["good"] = candidate()'
    env = {"SLOWRUN_CACHE_DIR": tmp_path / "cache"}
    for name, text in (("good", two), ("mask", two.replace("= candidate()", "= candidate(extra=1)"))):
        train(data, tmp_path / name, *ONLY_ATTENTION, program=with_candidates(tmp_path / "my.py", text), **env)
        assert metrics(tmp_path / name)["paths"][0]["windows"] == name


@slow
def test_a_candidate_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.delenv(warm_starts.VARIABLE, raising=False)
    hanging = CANDIDATES + 'ATTENTION["hangs"] = candidate(pause=600)'
    text = 'if __name__ == "__main__":' + textwrap.indent(hanging, "    ")
    module = import_trainer(with_candidates(tmp_path / "my.py", text))  # only the trial's process gets them
    cfg = trial_config(config(module=module), 1, 4, False)
    assert "did not finish in 5 s" in run_trial(module.Engine, cfg, Kernels(windows="hangs"), CPU, 5).problem
    assert not processes_naming(tmp_path)


@pytest.fixture
def tuner_with(monkeypatch, tmp_path):
    """A tuner that seems to have an H100, and whose trials give what a function of the path says."""
    monkeypatch.setenv("SLOWRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "capability_of", lambda _: 9.0)
    monkeypatch.setattr(tuner, "installed_version", lambda _: "1")

    def make(verdict, *flags, whole=lambda path: Trial(0.01), module=gpt):
        def made_up_trial(engine_class, cfg, path, *_, whole_step=False):
            return whole(path) if whole_step else verdict(path)

        monkeypatch.setattr(tuner, "run_trial", made_up_trial)
        cfg = parse_config(flags, module.Config)[0]
        return Tuner(module.Engine, cfg, 50257, choose_kernels(cfg, 9.0), World(CPU))

    return make


def test_switches_must_pay_and_fp8_layers_are_never_tried(tuner_with):
    def verdict(path):
        assert not path.fp8_layers and not path.fp8
        seconds = {"fa3": 0.8, "fa4": 0.799}.get(path.windows, 1.0)
        return Trial(0.01, seconds - 0.1 * path.joined_products - 0.001 * path.compiler_tuning)

    likely = {name: True for name, usually in KERNEL_SWITCHES.items() if usually}
    assert tuner_with(verdict).choose() == Kernels("bf16", "fa3", True, True, joined_products=True, **likely)


def test_a_switch_that_usually_pays_is_dropped_where_it_does_not(tuner_with):
    assert not tuner_with(lambda path: Trial(0.01, 1 + 0.02 * path.weight_copies)).choose().weight_copies


def test_only_passes_and_wrong_results_are_remembered(tuner_with):
    outcomes = {"fa3": Trial(problem="it did not finish"), "cudnn": Trial(0.5, problem="it is wrong")}
    chosen = tuner_with(lambda path: outcomes.get(path.windows, Trial(0.01, 1.0))).choose()
    assert chosen.windows == "fa4"
    assert chosen.notes == ("not using FlashAttention 3, as the records do, but fa4: it did not finish",)

    tried = set()
    chosen = tuner_with(lambda path: tried.add(path.windows) or Trial(0.01, 0.5)).choose()
    assert tried == {"fa3"}
    assert (chosen.windows, chosen.notes) == ("fa3", ())


@pytest.mark.slow
def test_a_whole_step_that_fails_gives_up_what_may_have_failed_it(tuner_with, capsys):
    def choose_if_wrong(name):
        def whole(path):
            is_wrong = path.windows == name or getattr(path, name, False)
            return Trial(0.9, problem="it is wrong") if is_wrong else Trial(0.01)

        return tuner_with(lambda path: Trial(0.01, 1.0), "--tune=again", whole=whole).choose()

    chosen = choose_if_wrong("fp8")
    assert chosen.weight_copies and not chosen.fp8
    assert chosen.notes == ("not using fp8 head, as a whole step failed: it is wrong",)
    named = [line for line in capsys.readouterr().out.splitlines() if "fp8 head" in line]
    assert len(named) == 1 and named[0].startswith("check: a whole step")

    chosen = choose_if_wrong("weight_copies")
    assert chosen.fp8 and not chosen.weight_copies
    chosen = choose_if_wrong("fused_norms")
    assert chosen.notes == ("not using fused norms, as a whole step failed: it is wrong",)
    chosen = choose_if_wrong("fa3")
    assert chosen.windows == "cudnn"
    assert chosen.notes == ("not using fa3 attention, as a whole step failed: it is wrong",)
    assert choose_if_wrong("compile").notes == ("not compiling, which is much slower: it is wrong",)


def test_a_whole_step_that_times_out_once_costs_nothing(tuner_with):
    outcomes = iter([Trial(problem="it did not finish"), Trial(0.01)])
    chosen = tuner_with(lambda path: Trial(0.01, 1.0), whole=lambda path: next(outcomes)).choose()
    assert chosen.fp8 and not chosen.notes


def test_a_forced_kernel_that_is_missing_is_refused_with_the_way_to_install_it(tuner_with, monkeypatch):
    monkeypatch.setattr(tuner, "installed_version", lambda _: "")
    with pytest.raises(UserError, match="EXTRAS=fa3"):
        tuner_with(None, "--attention=fa3").choose()


def chosen_and_said(tuner_with, path, *flags):
    """The path of a copy on an H100 where every trial passes, and the notes in its log."""
    module = import_trainer(path)
    its_tuner = tuner_with(lambda path: Trial(0.01, 1.0), "--n-layer=2", "--tune=again", *flags, module=module)
    chosen = its_tuner.choose()
    model = shapes_only(its_tuner.cfg, 50257, chosen, on_gpu=True)
    return chosen, model, [*chosen.notes, *model_notes(model, 1)]


@slow
@pytest.mark.parametrize("flags", [[], ["--copy-pointer"]])
def test_renaming_parameters_switches_no_fast_kernel_off(flags, tuner_with, tmp_path):
    text = TRAINER.read_text()
    for name in ("head", "keep", "blend", "skip", "w1", "wo", "attn", "embedded", "logit_cap"):
        text = re.sub(rf"(?<!optimizer\.)\b{name}\b", f"my_{name}", text)
    (tmp_path / "my.py").write_text(text)
    chosen, model, notes = chosen_and_said(tuner_with, tmp_path / "my.py", *flags)
    assert chosen.fp8 and chosen.fused_sums and chosen.fused_norms and chosen.weight_copies
    assert head_for_training(model, corrected=bool(flags)).weight is model.my_head
    assert head_for_validation(model, corrected=bool(flags)).weight is model.my_head
    assert notes == chosen_and_said(tuner_with, write_copy(tmp_path / "same.py"), *flags)[2]

    def matrices_on_fast_paths(module):
        engine = engine_for(module=module, precision="bf16", fused_sums=True, weight_copies=True)
        summed = [hasattr(p, "gradient_sum") for p in engine.model.parameters()]
        rounded = [shard.travels_rounded for shard in engine.optimizer.shards]
        return summed, rounded, len(engine.weight_copies.copies), len(engine.plastic)

    assert matrices_on_fast_paths(import_trainer(tmp_path / "my.py")) == matrices_on_fast_paths(gpt)


@slow
@pytest.mark.parametrize(
    "edit",
    [
        ("x = self.keep * x + self.blend * embedded", "x = self.keep * x + 1.01 * self.blend * embedded"),
        ("x = self.keep * x + self.blend * embedded", "x = self.keep * x + self.blend * x"),
        ("        x = self.mix(x, embedded, early)\n", ""),
        ("def normed(", "def norm(x):\n    return 1.01 * F.rms_norm(x, x.shape[-1:])\n\n\ndef normed("),
    ],
)
def test_an_edit_that_the_fused_norms_would_miss_switches_them_off_and_the_log_says_so(edit, tuner_with, tmp_path):
    chosen, model, notes = chosen_and_said(tuner_with, write_copy(tmp_path / "my.py", edit))
    assert chosen.fp8 and chosen.fused_sums and not chosen.fused_norms
    assert notes == ["the layers run as they are written: fused norms need train_gpt.py's own Block and norm"]
    forced = replace(chosen, fused_norms=True)
    assert not impossible(forced, config(), 9.0)
    assert "cannot follow your edit" in impossible(forced, model.cfg, 9.0)


@slow
@pytest.mark.parametrize(
    ("edit", "in_validation"),
    [
        (("cap * torch.tanh(z / cap)", "cap * torch.tanh(z / cap / 2)"), False),
        (("objective = (losses * weights).sum()", "objective = (losses * weights).sum() + logits.mean()"), True),
    ],
)
def test_an_edit_of_the_loss_switches_its_kernel_off_and_the_log_says_so(edit, in_validation, tuner_with, tmp_path):
    chosen, model, notes = chosen_and_said(tuner_with, write_copy(tmp_path / "my.py", edit))
    assert chosen.fused_norms and not chosen.fp8
    assert not head_for_training(model)
    assert bool(head_for_validation(model, corrected=False)) == in_validation
    assert notes == ["the loss is edited, so it runs as it is written: not as the fused kernel, and not in fp8"]


def test_an_edit_with_dropout_of_its_own_can_still_be_checked(tmp_path):
    module = edited(tmp_path / "my.py", ("self.linear(hidden,", "self.linear(F.dropout(hidden, 0.1, self.training),"))
    cfg = trial_config(config(module=module), 1, 4, False)
    comparison = Comparison(module.Engine, cfg, 300, Kernels("bf16"), CPU)
    assert comparison.draws_at_random(module.Phase())
    assert not comparison.gradients(module.Phase()).problem


def test_when_nothing_compiled_passes_the_run_goes_on_and_says_so(tuner_with):
    chosen = tuner_with(lambda path: Trial(problem="a graph break") if path.compile else Trial(0, 1)).choose()
    assert not chosen.compile and chosen.notes == ("not compiling, which is much slower: a graph break",)
    chosen = tuner_with(lambda path: Trial(0.5, problem="it is wrong"), "--tune=again").choose()
    assert chosen.choices() == Kernels("bf16").choices() and "no fast kernel agrees" in chosen.notes[0]


@slow
def test_trials_that_time_out_leave_a_checked_run_and_are_tried_again(data, tmp_path):
    env = {"SLOWRUN_CACHE_DIR": tmp_path / "cache"}
    pause = '    time.sleep(1 if "--trial" in sys.argv else 0)\n'
    slowed = write_copy(tmp_path / "my.py", ("    start(Trainer)", pause + "    start(Trainer)"))
    log = train(data, tmp_path / "hurried", *ONLY_ATTENTION, "--trial-timeout=1", program=slowed, **env).stdout
    assert "did not finish in 1 s" in log
    assert "check: a whole step in fp32, mask attention: error 0.00%" in log
    train(data, tmp_path / "patient", *ONLY_ATTENTION, program=slowed, **env)
    layers, whole_step = metrics(tmp_path / "patient")["trials"]
    assert layers["seconds"] > 0 and not whole_step["problem"]


def double_the_heads_gradient(monkeypatch):
    product = fused_loss.fp8_product

    def faulty(a, b, *scales):
        return product(a, b, *scales) * (2 if scales == (fused_loss.FP8_GRADIENT, fused_loss.FP8_HIDDEN) else 1)

    monkeypatch.setattr(fused_loss, "fp8_product", faulty)


def enlarge_the_head_in_validation(monkeypatch):
    def faulty(model, corrected):
        head = head_for_validation(model, corrected)
        return head._replace(weight=head.weight * (1 + model.kernels.fp8 / 4))

    monkeypatch.setattr(fused_loss, "head_for_validation", faulty)


@slow
@pytest.mark.parametrize(
    ("plant", "problem"),
    [(None, ""), (double_the_heads_gradient, "a gradient is"), (enlarge_the_head_in_validation, "validation")],
)
def test_a_whole_step_checks_the_head_and_validation(plant, problem, monkeypatch):
    if plant:
        plant(monkeypatch)
    cfg = config("--mtp-block=0.3", "--iha")
    step_cfg = whole_step_config(cfg, trial_config(cfg, 1, 4, False), 300)
    found = check_whole_step(gpt.Engine, step_cfg, Kernels("bf16", fp8=True), CPU).problem
    assert problem in found and bool(found) == bool(problem)


@pytest.mark.parametrize("fault", ["none", "decay", "momentum"])
def test_a_wrong_compiled_muon_gives_way_to_the_plain_one(fault, capsys):
    def compiled(rule, weights, grad, state, scheduled):
        wrong = {"decay": torch.tensor([1, 0, 1]), "momentum": torch.tensor([1, 1, 0.5])}
        replace(rule, dtype=torch.float32).apply(weights, grad, state, scheduled * wrong.get(fault, 1))

    engine = engine_for(precision="bf16", compile=True)
    engine.model.functions[gpt.Muon.apply] = compiled
    optimizer = engine.optimizer
    before = [shard.flat.clone() for shard in optimizer.shards]
    optimizer.check_compiled_rules(engine.model.trial_phase(whole_step=True))
    assert optimizer.is_compiled == (fault == "none")
    assert ("runs Muon uncompiled" in capsys.readouterr().out) == (fault != "none")
    assert all(torch.equal(shard.flat, flat) for shard, flat in zip(optimizer.shards, before, strict=True))
    assert not any(shard.state["momentum"].any() for shard in optimizer.shards)


@pytest.mark.parametrize(
    ("flags", "capability", "advice"),
    [
        ("--attention=fa2", 9.0, "one of fa3, cudnn"),
        ("--attention=fa4", 8.0, "compute capability 9.0"),
        ("--attention=fa3", 10.0, "no kernels for compute capability 10.0"),
        ("--attention=cudnn --doc-attention", 9.0, "cannot keep to documents"),
        ("--fp8-layers", 8.0, "8.9 or more"),
        ("--weight-copies=on", 0, "needs bf16 or fp16"),
    ],
)
def test_a_forced_path_that_cannot_exist_is_refused(flags, capability, advice):
    with pytest.raises(UserError, match=advice):
        choose_kernels(config(*flags.split()), capability)


@pytest.mark.parametrize(("path", "precision"), [("joined_products", "fp32"), ("weight_copies", "bf16")])
def test_a_fast_path_trains_an_edited_model_as_the_plain_one_does(path, precision, tmp_path):
    module, results = edited(tmp_path / "my.py", ("F.silu(", "torch.cos(")), []
    flags = ["--iha", "--n-head=2", "--dropout=0", "--mg-groups=2", "--device-batch-size=2"]
    for fast in (False, True):
        engine = engine_for(*flags, module=module, precision=precision, **{path: fast})
        engine.model.recompute = fast
        for factor in (1, 0.5):  # copies must follow
            engine.model.blocks[0].mlp.w1.data *= factor
            engine.gradients(some_rows(), 16, module.Phase(meta_step=0.5, reuse=True), 0)
        results.append(checked_gradients(engine.model))
        assert {p.dtype for p in engine.model.parameters()} == {torch.float32}
    assert worst_error(*results) < 1e-3


def test_fp8_layers_pass_their_trial_and_leave_evaluation_in_bf16(monkeypatch):
    monkeypatch.setattr(trials, "seconds_per_call", lambda *_: 1.0)
    cfg = trial_config(config("--n-embd=64", "--total-batch-size=4096"), 1, 8, False)
    trial = try_kernels(gpt.Engine, cfg, Kernels("bf16", joined_products=True, fp8_layers=True), CPU)
    assert not trial.problem and trial.error > 0.05
    with_it, without = (engine_for(precision="bf16", fp8_layers=on).model.eval() for on in (True, False))
    assert torch.equal(with_it.token_losses(some_rows(), gpt.Phase()), without.token_losses(some_rows(), gpt.Phase()))


def test_fp8_saturates_beyond_its_sample():
    x = torch.ones(61 * 64, 16)
    x[1] = 1000
    scale = fp8_scale(x, torch.float8_e4m3fn, headroom=4)
    assert (quantised(x, scale, torch.float8_e4m3fn).float() * scale)[:2, 0].tolist() == pytest.approx([1, 4])


@slow
def test_a_small_run_in_fp8_follows_the_curve_of_bf16(data, tmp_path):
    flags = ["--n-embd=64", "--precision=bf16", "--max-train-steps=100", "--mg-groups=1"]
    for name in ("--fp8-layers", "--no-fp8-layers"):
        train(data, tmp_path / name, *flags, name)
    fp8, bf16 = (metrics(tmp_path / name) for name in ("--fp8-layers", "--no-fp8-layers"))
    assert fp8["paths"][0]["fp8_layers"] and 0 < abs(fp8["val_loss"] - bf16["val_loss"]) < 0.02


@pytest.mark.slow
def test_weights_that_travel_in_bf16_change_nothing(data, tmp_path):
    never_rounded = "self.optimizer.round_transfers(exact=set(map(id, self.model.parameters())))"
    exact = write_copy(tmp_path / "exact.py", after("        super().set_up()", never_rounded))
    flags = ["--precision=bf16", "--weight-copies=on", "--iha", "--max-train-steps=11", "--stoch-depth=0.5"]
    train(data, tmp_path / "rounded", *flags, ranks=2)
    train(data, tmp_path / "exact", *flags, "--no-self-check", ranks=2, program=exact)
    assert losses(tmp_path / "rounded") == losses(tmp_path / "exact")
    saved = [read_tensors(weights_of(tmp_path / name))[0] for name in ("rounded", "exact")]
    torch.testing.assert_close(*saved, atol=0, rtol=0)


@pytest.mark.slow
def test_nor_do_they_for_an_edit_that_moves_the_weights_along_their_gradient(data, tmp_path):
    """As SAM does, by less than bf16's steps."""
    lines = [
        "self.engine.sum_gradients(self.my_batch(0), total, phase, 0)",
        "for p in self.model.parameters(): p.data.add_(p.grad, alpha=0.01)",
    ]
    sam = after("        total = len(self.schedule.rows(progress.step))", *lines)
    never_rounded = "self.optimizer.round_transfers(exact=set(map(id, self.model.parameters())))"
    flags = ["--precision=bf16", "--max-train-steps=4", "--mg-every=0", "--no-self-check"]
    for name, edits in (("usual", [sam]), ("exact", [sam, after("        super().set_up()", never_rounded)])):
        train(data, tmp_path / name, *flags, ranks=2, program=write_copy(tmp_path / f"{name}.py", *edits))
    assert losses(tmp_path / "usual") == losses(tmp_path / "exact")


@pytest.mark.parametrize("flags", ["--stoch-depth=0.99 --mg-every=0", "--mg-groups=2"])
def test_gradients_leave_during_the_last_backward_pass_even_past_a_dropped_layer(flags):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        engine = gpt.Engine(config(*flags.split()), 257, Kernels("bf16"), World(CPU, 0, 2))
        sent, optimizer = [], engine.optimizer
        engine.model.embedding.register_hook(lambda _: sent.append(len(optimizer.transfers)))
        engine.gradients(some_rows(8), 16, gpt.Phase(meta_step=0.5 * engine.cfg.mg_every), 0)
    finally:
        dist.destroy_process_group()
    before_the_embedding = [shard for shard in optimizer.shards if shard.names != ["embedding"]]
    assert sent == [0] * engine.cfg.mg_every + [len(before_the_embedding)]
    rounded = {name for shard in optimizer.shards if shard.travels_rounded for name in shard.names}
    assert "blocks.0.attn.wq" in rounded and ("blocks.0.mlp.w1" in rounded) == (not engine.cfg.mg_every)


@pytest.mark.slow
def test_a_profile_is_written(data, tmp_path):
    train(data, tmp_path, "--max-train-steps=5", "--profile")
    assert "aten::mm" in (tmp_path / "trace.json").read_text()


# The other packages' kernels need a GPU. Their interfaces do not.


@pytest.fixture(scope="module")
def packages():
    if "SLOWRUN_TEST_ATTENTION" not in os.environ:
        missing("set SLOWRUN_TEST_ATTENTION to a folder with the attention packages, as .ci/run does")
    return Path(os.environ["SLOWRUN_TEST_ATTENTION"])


def like_the_real(source, name, body):
    """A function that refuses what the package's own would, and hands the rest to `body` by name."""
    (definition,) = [node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == name]
    definition.body, definition.decorator_list, scope = [ast.Pass()], [], {}
    exec("from __future__ import annotations\n" + ast.unparse(definition), scope)
    return lambda *values, **named: body(**inspect.signature(scope[name]).bind(*values, **named).arguments)


def banded(q, k, v, left):
    return attend(q, k, v, window_mask(left, q.size(1), "mask", CPU))


def on_the_meta_device(kernel):
    """A full-size layer, compiled."""
    torch._dynamo.reset()
    cfg = parse_config(["--n-layer=2"], gpt.Config)[0]
    model = gpt.GPT(cfg, 1024, Kernels("bf16", kernel), torch.device("meta"))
    model.run_block = torch.compile(gpt.Block.forward, backend="aot_eager", fullgraph=True)
    model(torch.zeros(16, 2048, dtype=torch.int64, device="meta"), gpt.Phase()).sum().backward()
    return model.blocks[0].attn.wq.grad.shape == (1024, 1024)


CUDNN = """
import torch, test_trials
from harness.attention import load_attention
assert test_trials.on_the_meta_device("cudnn")
calls, x = [], torch.empty(1, 8, 2, 16, device="meta")
class Watch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, values=(), named={}):
        calls.append(named.get("window_left"))
        return function(*values, **named)
with Watch():
    for window in (3, 7):
        assert load_attention("cudnn")(x, x, x, window).shape == x.shape
assert [left for left in calls if left] == [4, -1]
"""


@slow
def test_cudnn_takes_our_call(packages):
    tests = Path(__file__).parents[1]
    run(sys.executable, "-c", CUDNN, PYTHONPATH=f"{packages}:{tests}:{tests / 'train'}:{tests.parent}/train")


@pytest.fixture
def fresh_kernels(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    yield
    load_attention.cache_clear()


@slow
def test_flash_attention_4_takes_our_call(packages, fresh_kernels, monkeypatch):
    def forward(q, k, v, causal, window_size_left, window_size_right, return_lse):
        assert causal and return_lse and window_size_right == 0
        return banded(q, k, v, window_size_left), q.new_zeros(len(q), q.size(2), q.size(1)), None, None, None

    def backward(q, k, v, out, dout, lse, causal, window_size_left, window_size_right):
        assert torch.equal(out, banded(q, k, v, window_size_left)) and lse.dim() == 3
        scores = torch.einsum("bqhe,bkhe->bhqk", q, k) * q.size(3) ** -0.5
        p = scores.masked_fill(~window_mask(window_size_left, q.size(1), "mask", CPU), -torch.inf).softmax(-1)
        through = torch.einsum("bqhe,bkhe->bhqk", dout, v)
        ds = p * (through - (p * through).sum(-1, keepdim=True)) * q.size(3) ** -0.5
        to_keys = "bhqk,bqhe->bkhe"
        return torch.einsum("bhqk,bkhe->bqhe", ds, k), torch.einsum(to_keys, ds, q), torch.einsum(to_keys, p, dout)

    source = packages / "flash_attn/cute/interface.py"
    interface = types.SimpleNamespace(
        _flash_attn_fwd=like_the_real(source, "_flash_attn_fwd", forward),
        _flash_attn_bwd=like_the_real(source, "_flash_attn_bwd", backward),
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", interface)
    assert attention_error(config(), Kernels(windows="fa4"), CPU) < 1e-5
    assert on_the_meta_device("fa4")


def test_flash_attention_3_is_asked_of_the_cache_alone(packages, fresh_kernels, monkeypatch):
    def flash_attn_func(q, k, v, causal, window_size):
        assert causal and window_size[1] == 0
        return banded(q, k, v, window_size[0])

    def get_kernel(repo_id, version):
        assert os.environ["HF_HUB_OFFLINE"] == "1" and (repo_id, version) == ("kernels-community/flash-attn3", 1)
        return types.SimpleNamespace(flash_attn_func=flash_attn_func)

    real = like_the_real(packages / "kernels/_internals/load.py", "get_kernel", get_kernel)
    monkeypatch.setitem(sys.modules, "kernels", types.SimpleNamespace(get_kernel=real))
    assert attention_error(config(), Kernels(windows="fa3"), CPU) < 1e-5


@slow
def test_the_benchmark_reports_its_trials(tmp_path):
    flags = [*SMALL, "--device=cpu", "--vocab-size=300", "--tune=on", "--seconds=0.1", f"--run-dir={tmp_path}"]
    log = run(sys.executable, "train", "benchmark", *flags, SLOWRUN_CACHE_DIR=tmp_path).stdout
    report = (tmp_path / "benchmark.md").read_text()
    assert report in log and "| fp32, mask attention, joined products | error 0.00%" in report
    assert "matrix products" in report and "no record has this model" in report
