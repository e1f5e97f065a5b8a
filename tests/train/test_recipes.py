"""The recipes against the records: exact values, counts and schedules."""

import ast
import json
import math
import re
import sys
import zlib
from dataclasses import fields

import numpy as np
import pytest
import torch
from support import ROOT, run
from support.trainers import engine_for, some_rows

import train_gpt as gpt
from harness.batches import epoch_rows, validation_rows
from harness.config import RequiredFields, RunConfig
from harness.describe import describe
from harness.errors import UserError
from harness.flags import parse_config
from harness.kernels import Kernels
from harness.parameters import count_parameters
from harness.program import Program
from harness.ranks import World
from programs import chain

CPU = torch.device("cpu")
H100 = {"capability": 9.0, "memory_gb": 79}
ROLES = {"A": "value_gate", "C": "head_gate", "P": "value_map", "Mq": "mix_q", "Mk": "mix_k", "Mv": "mix_v"}
PER_LAYER = {"a": "keep", "b": "blend", "s": "skip", "gamma": "xsa"}


def config(*flags, kind=gpt.Config):
    return parse_config(flags, kind)[0]


def described(*flags, ranks=8, gpu=H100, program=Program, **request):
    return describe(program(gpt.Trainer), list(flags), {"ranks": ranks, "gpu": gpu, **request}, {})


def parameters_named(model, name):
    if name in PER_LAYER:
        return [p for full_name, p in model.named_parameters() if full_name.endswith(f".{PER_LAYER[name]}")]
    if name in ("embedding", "head", "mtp.map"):
        return [getattr(model, name.replace(".", "_"))]
    layer, role = name.split(".")
    block = model.blocks[4 if layer == "mtp" else int(layer)]
    attribute = ROLES.get(role, role.lower())
    return [getattr(block.mlp if hasattr(block.mlp, attribute) else block.attn, attribute)]


@pytest.mark.parametrize(("key", "recipe"), [("tiny", "tiny_2026_07"), ("1h", "slow_2026_07")])
def test_exact_values(reference, key, recipe):
    spec = json.loads((reference / "exact.json").read_text())[key]
    rows = torch.load(reference / "bytes/fineweb_train.pt", weights_only=True)["tokens"][: 6 * 129].long().view(6, 129)
    sizes = ["--n-layer=4", "--n-embd=64", "--n-head=2", "--seq-len=128", "--total-batch-size=128"]
    cfg = config(f"--recipe={recipe}", *sizes, "--dropout=0", "--stoch-depth=0")
    engine, expected, filled = gpt.Engine(cfg, 320, Kernels(), World(CPU)), spec["expected"], 0
    for name, law in spec["tensors"].items():
        drawn = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(law["shape"])
        values = torch.tensor(np.float32(law["mean"] + law["std"] * drawn))
        for p, value in zip(
            parameters_named(engine.model, name), values if name in PER_LAYER else [values], strict=True
        ):
            filled += p.data.copy_(value).numel()
    assert filled == count_parameters(engine.model)

    for name, reuse in (("eval_plain", False), ("eval_reuse", True)):
        losses = engine.model.token_losses(rows[:1], gpt.Phase(reuse=reuse))[0]
        assert losses.mean().item() == pytest.approx(expected[name]["mean"], abs=1e-4)
        assert {at: losses[int(at)].item() for at in expected[name]["at"]} == pytest.approx(
            expected[name]["at"], abs=1e-4
        )
    phase = gpt.Phase(1.0, cfg.weight_decay, 0.85, tuple(row[0] for row in cfg.mtp_offsets), reuse=True)
    engine.gradients(rows[:1], 1, phase, 0)
    norms = {
        name: torch.stack([p.grad for p in parameters_named(engine.model, name)]).norm().item()
        for name in expected["grad_norm_step0"]
    }
    assert norms == pytest.approx(expected["grad_norm_step0"], rel=1e-4)
    for step, objective in enumerate(expected["train_objective"]):
        assert engine.step(rows[step : step + 1], 1, phase._replace(step=step), step)[0].item() == pytest.approx(
            objective, abs=1e-3 if step < 3 else 1e-2
        )


# The objective at three steps and the loss after them, of the code that meets the reference's values.
OWN_VALUES = {
    "tiny_2026_07": [10.3586, 5.7804, 3.7965, 3.6982],
    "slow_2026_07": [7.7996, 6.9663, 6.3024, 4.6676],
    "tiny": [10.3573, 5.7834, 3.8, 3.698],
    "slow": [7.7992, 6.9672, 6.3035, 4.6664],
    "two_hour": [7.7964, 6.993, 6.3243, 4.6603],
    "nanochat": [6.0924, 5.1125, 4.3898, 4.1211],
}


@pytest.mark.parametrize("recipe", OWN_VALUES)
def test_own_golden_values(recipe):
    """These need no reference folder."""
    engine = engine_for(f"--recipe={recipe}", "--n-layer=4", "--n-head=2", "--dropout=0", "--stoch-depth=0")
    schedule, values = gpt.Schedule(engine.cfg, 160, 10**4), []
    for updates, part in enumerate((0, 0.5, 0.9)):
        step = round(part * schedule.steps)
        phase = schedule.at(step)._replace(step=updates)  # Adam corrects for the updates that it has really made
        values.append(engine.step(some_rows(), 16, phase, step)[0].item())
    values.append(engine.model.token_losses(some_rows(), schedule.at(step)).mean().item())
    assert values == pytest.approx(OWN_VALUES[recipe], abs=1e-3), [round(value, 4) for value in values]


@pytest.mark.parametrize(
    ("recipe", "parameters", "steps", "flops", "executed", "scored", "rows"),
    [
        ("tiny_2026_07", 316_935_848, 2850, [1.756259, 3.203451], 1.90, 9_961_472, 32),
        ("tiny", 316_935_848, 2850, [1.756259, 3.203451], 1.90, 9_961_472, 16),
        ("slow", 1_443_722_775, 2097, [8.661401, 8.661401], 10.65, 9_961_472, 8),
        ("two_hour", 1_443_722_775, 4194, [8.342940, 8.714357], 10.43, 9_961_472, 4),
        ("unlimited", 1_870_172_811, None, [11.219967, 11.219967], 33.0, 9_994_240, 2),
    ],
)
def test_full_size_counts(recipe, parameters, steps, flops, executed, scored, rows):
    expected = {"train_tokens": 10**8 - 132_500 * (recipe == "unlimited"), "val_tokens": 10**7, "vocab": 50257}
    run = described(
        f"--recipe={recipe}", program=chain.ChainProgram if recipe == "unlimited" else Program, expected=expected
    )
    assert (run["parameters"], run["steps"], run["validation_tokens"], run["micro_batch"]) == (
        parameters,
        steps or 48 * (381 + 508),
        scored,
        rows,
    )
    assert [round(count / 1e9, 6) for count in run["flops_per_token"]] == flops
    assert run["executed_flops_per_token"] / 1e9 == pytest.approx(executed, rel=0.01)


def test_tiny_next_fits_15_minutes_at_the_records_rate():
    expected = {"train_tokens": 10**8, "val_tokens": 10**7, "vocab": 50257}
    record, ours = (described(f"--recipe={recipe}", expected=expected) for recipe in ("tiny", "tiny_next"))
    record_flops, our_flops = (run["tokens"] * run["executed_flops_per_token"] for run in (record, ours))
    assert 14.2 < 14.2 * our_flops / record_flops < 14.3  # the rest is for work that the count leaves out
    assert (ours["micro_batch"], ours["recompute"], ours["recipe"]["track"]) == (record["micro_batch"], False, "tiny")


def test_nanochat_at_depth_20():
    run = described("--recipe=nanochat", "--depth=20", "--vocab-size=65536", ranks=2)
    assert (run["parameters"], run["steps"], run["tokens"]) == (560_988_160, 21_400, 11_219_763_200)
    assert (f"{run['flops_per_token'][0]:.6e}", run["micro_batch"], run["accumulation"]) == ("3.491758e+09", 32, 4)
    assert gpt.update_rules(config("--recipe=nanochat"), torch.float32)["embedding"].lr == pytest.approx(0.2 * 0.774597)
    assert [config("--recipe=nanochat", f"--depth={depth}").n_head for depth in (4, 5, 20, 32)] == [2, 4, 10, 16]


def test_tiny_schedules():
    schedule = gpt.Schedule(config(), epoch_rows(config(), 10**8), 0)
    at = schedule.at
    assert schedule.validations == list(range(190, 2851, 190)) and schedule.averaged == [2280, 2470, 2660, 2850]
    assert [at(t).weight_decay for t in (0, 380, 950, 1520, 2850)] == pytest.approx([0.8, 0.8, 0.45, 0.1, 0.93])
    assert [at(t).lr for t in (0, 1710, 2089, 2090, 2185)] == pytest.approx(
        [1, 1, 761 / 1140, 760 / 1140, 0.05 + (665 / 1140 - 0.05) / 2]
    )
    assert [at(t).momentum for t in (0, 150, 300, 2000)] == pytest.approx([0.85, 0.9, 0.95, 0.95])
    assert (at(0).offsets, at(1881).offsets) == ((0.5, 0.25), (0, 0)) and at(941).offsets == pytest.approx(
        (0.5, 0), abs=1e-3
    )
    assert (at(1994).reuse, at(1995).reuse) == (False, True)
    assert schedule.ema_decay == pytest.approx(0.15 ** (10 / 190))


@pytest.mark.parametrize(
    ("recipe", "steps", "epochs", "cycles", "replay_from", "averaged"),
    [("slow", 2097, 11, 3, 1144, 3), ("two_hour", 4194, 22, 8, 2478, 11)],
)
def test_hour_schedules(recipe, steps, epochs, cycles, replay_from, averaged):
    cfg = config(f"--recipe={recipe}")
    schedule, length = gpt.Schedule(cfg, epoch_rows(cfg, 10**8), 0), steps / epochs
    swa = steps - cycles * length
    for t in range(steps):
        lr, turn = min(1, (steps - t) / round(0.2 * steps)) ** 0.5, (t - swa) % length / length
        decay = 1 - 0.35 * max(0, t - 0.4 * steps) / (swa - 0.4 * steps)
        if t >= swa:
            lr, decay = 0.05 + (max(lr, 0.05) - 0.05) * (1 + math.cos(math.pi * turn)) / 2, 0.65 + 0.85 * turn
        phase = schedule.at(t)
        assert (phase.lr, phase.weight_decay, phase.reuse) == (
            pytest.approx(lr),
            pytest.approx(1.3 * decay),
            t >= replay_from,
        )
    assert len(schedule.averaged) == averaged
    assert gpt.layer_order(cfg, True) == [*range(15), *list(range(15, 21)) * 3, *range(21, 30)]


def test_windows_grow_with_yarn():
    cfg = config("--recipe=two_hour")
    schedule = gpt.Schedule(cfg, 48800, 0)
    windows = [gpt.window_sizes(cfg, schedule.at(t).stage) for t in (1143, 1144, 2477, 2478)]
    assert windows == [[256, 768], [768, 1792], [768, 1792], [1280, 2048]]
    stage = gpt.make_stage(cfg, 2, Kernels(), CPU, torch.float32)
    assert stage.gain.item() == pytest.approx((1 + 0.2 * math.log(1792 / 768)) * (1 + 0.2 * math.log(2048 / 1792)))
    assert stage.sin[1, 0, 0].item() == pytest.approx(
        math.sin(1)
    )  # the fastest rotation stays, the slowest is stretched
    assert stage.sin[1, 0, 63].item() == pytest.approx(10000 ** (-63 / 64) * 768 / 2048, rel=1e-4)
    assert stage.short[2000].sum() == 1281


def test_unlimited_schedules():
    cfg = config("--recipe=unlimited", kind=chain.ChainConfig)
    schedule = chain.ChainSchedule(cfg, 48739, 0)
    starts = schedule.starts
    assert [(starts[k + 1] - starts[k], 2048 * len(schedule.rows(starts[k]))) for k in (23, 24, 71, 72)] == [
        (508, 393216),
        (381, 524288),
        (381, 524288),
        (508, 393216),
    ]
    assert schedule.rows(starts[24]).start == schedule.rows(starts[24] - 1).stop
    assert schedule.at(254)[:3] == pytest.approx((0.54, 1.3 * 0.85, 0.95))
    assert (schedule.at(starts[8] - 1).distill, schedule.at(starts[8]).distill, schedule.at(0).reuse) == (
        False,
        True,
        True,
    )
    assert [schedule.noise(k) for k in (0, 47, 94)] == pytest.approx([0.25, 0.15, 0.05])
    assert gpt.layer_order(cfg, True) == [*range(15), *list(range(15, 25)) * 5, *range(25, 30)]


def test_a_chains_meta_gradient_step_follows_the_chains_learning_rate():
    cfg = config("--recipe=unlimited", "--mg-every=1", "--mg-step-schedule=lr", kind=chain.ChainConfig)
    assert chain.ChainSchedule(cfg, 48739, 0).at(254).meta_step == pytest.approx(0.5 * 0.54)


def test_the_rows_are_the_records():
    assert list(validation_rows(config(), 10**7)[:3]) == [3720, 724, 297]
    assert [epoch_rows(config(f"--recipe={name}"), 10**8) for name in ("tiny", "slow")] == [48640, 48800]


def test_a_recipe_extends_another_and_flags_beat_both(tmp_path, monkeypatch):
    (tmp_path / "base.toml").write_text('extends = "slow"\nn-layer = 6\nseed = 1')
    (tmp_path / "mine.toml").write_text('\ufeffextends = "base.toml"\r\ndropout = 0.2\r\nseed = 2')
    monkeypatch.setenv("SLOWRUN_DROPOUT", "0.3")
    cfg = config("--recipe", str(tmp_path / "mine.toml"), "--weight_decay", "2", "--no-iha")
    assert (cfg.n_embd, cfg.n_layer, cfg.seed, cfg.dropout, cfg.weight_decay, cfg.iha) == (1792, 6, 2, 0.3, 2.0, False)


def test_a_missing_base_names_the_recipe_that_extends_it(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "tiny_nxt"')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"')
    with pytest.raises(
        UserError, match=r"base\.toml: there is no recipe 'tiny_nxt' to extend \(did you mean tiny_next"
    ):
        config("--recipe", str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--n-layers 3", "did you mean --n-layer"),
        ("--sede 3", "did you mean --seed"),
        ("--n-layer 2.5", "whole number from 1"),
        ("--dropout nan", "number from 0 to 0.99"),
        ("--n-embd 65 --n-head 4", "a multiple of 16"),
        ("--n-embd 64 --n-head 3", "--n-head can be 1, 2, 4"),
        ("--total-batch-size 3000", "use 4096"),
        ("--recipe huge", "or one of"),
        ("--recipe unlimited", "train_unlimited"),
        ("--windows [[1,0.5,1]]", "must start at epoch 0"),
        ("stray", "belongs to no flag"),
    ],
)
def test_bad_flags(flags, advice):
    with pytest.raises(UserError, match=advice):
        config(*flags.split())


def test_memory_decides_the_micro_batch_and_refuses_what_cannot_fit():
    v100 = {"capability": 7.0, "memory_gb": 15.7}
    tiny = described(ranks=2, gpu=v100)
    assert 1 <= tiny["micro_batch"] < 8 and tiny["micro_batch"] * tiny["accumulation"] * 2 >= 256
    tight = described("--recipe=slow", gpu={"capability": 8.6, "memory_gb": 20})
    assert tight["recompute"] and "only in host memory" in tight["notes"][-1]
    with pytest.raises(UserError, match=r"do not fit .* --n-embd (\d+) --n-head") as refusal:
        described("--recipe=slow", ranks=2, gpu=v100)
    assert described("--recipe=slow", *str(refusal.value).split()[-4:], ranks=2, gpu=v100)["micro_batch"] >= 1


def test_the_trainer_does_nothing_at_import_and_needs_few_packages():
    code = "import concurrent.futures as cf, gc, os, torch; before = dict(os.environ); import train_gpt as gpt; "
    code += "print(before == os.environ, any(type(x) is cf.ThreadPoolExecutor for x in gc.get_objects()))"
    assert run(sys.executable, "-c", code, cwd=ROOT / "train").stdout.split() == ["True", "False"]
    tree = ast.parse((ROOT / "train/train_gpt.py").read_text())
    assert not [node for node in tree.body[1:] if isinstance(node, ast.Expr | ast.For | ast.While | ast.With)]
    library = [*ROOT.glob("train/harness/**/*.py"), *ROOT.glob("train/addons/*.py")]
    statements = [*tree.body, *(node for path in library for node in ast.parse(path.read_text()).body)]
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).split(".")[0]
        for node in statements
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert imported - set(sys.stdlib_module_names) == {"numpy", "torch", "safetensors", "harness", "addons", "bundler"}


def test_the_harness_reads_no_recipe_field_and_names_no_parameter():
    """A copy may rename or delete any of them."""
    own_fields = {setting.name for setting in fields(gpt.Config)} - {setting.name for setting in fields(RunConfig)}
    own_fields -= set(RequiredFields.__annotations__)
    keys = gpt.update_rules(config(), torch.float32)
    reads_a_field = rf"""cfg(\.|, ")({"|".join(own_fields)})\b"""
    names_a_parameter = rf"""(model\.|["'])({"|".join(map(re.escape, [*keys, "blocks"]))})["'.,)\[]"""
    # These hold the code that a fused kernel stands in for. It is matched whatever its names are.
    patterns = ("fused_block.py", "fused_loss.py", "same_code.py")
    for path in ROOT.glob("train/harness/**/*.py"):
        if path.name not in ("older_formats.py", *patterns):
            assert not re.findall(f"{reads_a_field}|{names_a_parameter}", path.read_text()), path
