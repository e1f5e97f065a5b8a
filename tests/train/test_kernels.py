"""The fast kernels: which hardware takes them, that they compile, and that they agree with the plain ones."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import PROGRAMS, SMALL, losses, metrics, train
from support.trainers import CPU, edited, engine_for, example, some_rows, write_copy
from torch._dynamo.testing import CompileCounterWithBackend

import train_gpt as gpt
from harness import engine as harness_engine
from harness import fused_loss
from harness.attention import attend, flash_has_windows, window_mask
from harness.flags import parse_config
from harness.kernel_choice import choose_kernels, obstacle_to
from harness.kernels import Kernels
from harness.ledger import LEDGER
from harness.loading import import_trainer
from harness.parameters import copy_weights, count_parameters
from harness.ranks import World
from launch.config import gpus
from programs import benchmark, chain

RECIPES = ["tiny", "slow", "two_hour", "unlimited", "nanochat"]


def parts(recipe, *flags):
    kinds = (
        (chain.ChainConfig, chain.ChainEngine, chain.ChainSchedule)
        if recipe == "unlimited"
        else (gpt.Config, gpt.Engine, gpt.Schedule)
    )
    return parse_config([f"--recipe={recipe}", *flags], kinds[0])[0], *kinds[1:]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("p100", ("fp32", "mask", False, False)),
        ("v100", ("fp16", "mask", False, False)),
        *((name, ("bf16", "flex", True, False)) for name in ("a100", "l40s")),
        *((name, ("bf16", "flex", True, True)) for name in ("h100", "h200", "gb10", "gb200")),
    ],
)
def test_paths_follow_from_the_gpu(name, expected):
    kernels = choose_kernels(parts("tiny")[0], gpus.identify(name).capability)
    assert (kernels.precision, kernels.windows, kernels.compile, kernels.fp8) == expected
    assert kernels.compile or "not compiling" in kernels.notes[0]


def test_without_a_compiler_windows_are_still_fused():
    kernels = choose_kernels(parts("tiny")[0], 9.0, lambda _: "there is no C compiler")
    assert (kernels.windows, kernels.compile, kernels.notes[0]) == (
        "flash" if flash_has_windows() else "mask",
        False,
        "not compiling: there is no C compiler",
    )


def test_a_fast_path_whose_trial_fails_is_left_out_alone():
    cfg = parts("tiny", *SMALL)[0]
    # FlexAttention has no backward pass on a CPU, so that trial fails for real.
    kernels = choose_kernels(
        cfg, 9.0, lambda path: obstacle_to(path, cfg, CPU) if path.fp8 or path.windows == "flex" else ""
    )
    assert kernels.compile and kernels.fp8 and kernels.windows == ("flash" if flash_has_windows() else "mask")
    assert kernels.notes[0].startswith("not using FlexAttention: a trial failed")
    kernels = choose_kernels(cfg, 9.0, lambda path: "no" * path.fp8)
    assert kernels == Kernels("bf16", "flex", True, False, ("not using fp8: no",))


@pytest.mark.slow
def test_unlike_nodes_take_the_same_paths(data, tmp_path):
    log = train(data, tmp_path, "--max-train-steps=2", ranks=2, program=PROGRAMS / "unlike_nodes.py").stdout
    assert "not compiling: there is no C compiler, on node1" in log
    assert "rank 0: bf16, compile False" in log and "rank 1: bf16, compile False" in log
    assert metrics(tmp_path)["status"] == "completed"


def test_the_chunked_loss_equals_whole_logits():
    cfg = parts("tiny", *SMALL)[0]
    model = gpt.GPT(cfg, 300, Kernels(), CPU)
    model.chunk_rows, h = 24, torch.randn(2, 32, 32, requires_grad=True)
    model.head.data.normal_()
    rows = torch.randint(300, (2, 33))
    ours = model.loss(h, rows, torch.ones(2), gpt.Phase(offsets=(0.5,)))[0]
    logits = 15 * torch.tanh(h @ model.head[:300].T / 15).mT
    plain = F.cross_entropy(logits, rows[:, 1:], reduction="sum") + 0.5 * F.cross_entropy(
        logits[..., :-1], rows[:, 2:], reduction="sum"
    )
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, (h, model.head))),
        (plain, *torch.autograd.grad(plain, (h, model.head))),
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kernels", [Kernels("bf16"), Kernels("bf16", fp8=True)], ids=["bf16", "fp8"])
def test_low_precision_agrees_with_the_plain_path(kernels):
    results = list(benchmark.check_fast_kernels(parts("tiny")[0], kernels, CPU))
    assert len(results) == 1 + kernels.fp8 and all(passed and error > 0 for _, error, passed in results), results


@pytest.mark.slow
def test_the_benchmark_catches_a_wrong_fast_path(monkeypatch):
    monkeypatch.setattr(fused_loss, "fp8_product", lambda a, b, *_: 2 * a.to(b.dtype) @ b.T)
    assert [
        passed for *_, passed in benchmark.check_fast_kernels(parts("tiny")[0], Kernels("bf16", fp8=True), CPU)
    ] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    [  # as an H100's profile has them
        ("triton_tem_fused_flex_attention_transpose_4", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16_knob_26_64x64x128_1x4x1", "attention"),
        ("nvjet_sm90_qqtst_128x160_128x5_2x1_v_bz_coopA_algo2_TNT", "matrix products"),
        ("triton_per_fused__to_copy_add_clamp_min_div_expand_flex_attention_backward_mul_view_1", "the rest"),
        ("triton_per_fused__to_copy_add_div_mul_neg_sdpa_bwd_sigmoid_sum_tanh_view_14", "the rest"),
        ("mix_backward_kernel", "the rest"),
    ],
)
def test_the_benchmark_knows_a_kernel_from_the_operations_around_it(name, kind):
    assert benchmark.kind_of_kernel(name) == kind


def test_the_benchmark_catches_one_lost_gradient(monkeypatch):
    def compiled(model, function):
        if model.kernels.compile:
            model.embedding.register_hook(torch.zeros_like)
        return function

    monkeypatch.setattr(gpt.GPT, "compiled", compiled)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert list(benchmark.check_fast_kernels(parts("tiny")[0], Kernels(compile=True), CPU)) == [("compile", 1, False)]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_layers_give_the_plain_gradients(precision, monkeypatch):
    torch._dynamo.reset()
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **more: compile(function, backend="aot_eager", **more)
    )
    *_, last = benchmark.check_fast_kernels(parts("tiny")[0], Kernels(precision, compile=True), CPU)
    assert last[0] == "compile" and last[2], last


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_mask_is_the_dense_one():
    q, k, v = torch.randn(3, 1, 256, 2, 16)
    torch.testing.assert_close(*(attend(q, k, v, window_mask(70, 256, kind, CPU)) for kind in ("flex", "mask")))


def count_updates(engine):
    """A list that grows with each step of the optimizer."""
    phases = []
    step = engine.optimizer.step
    engine.optimizer.step = lambda phase: (phases.append(phase), step(phase))
    return phases


def test_fp16_redoes_a_step_that_overflows():
    cfg, rows, results = parts("slow", *SMALL, "--dropout=0")[0], torch.randint(257, (16, 33)), []
    for precision in ("fp32", "fp16"):
        engine = gpt.Engine(cfg, 257, Kernels(precision), World(CPU))
        engine.loss_scale *= 2**8 if precision == "fp16" else 1
        updates = count_updates(engine)
        results.append(torch.stack([engine.step(rows, 16, gpt.Phase(step=step), step) for step in range(3)]))
    assert engine.loss_scale < 2**32 and len(updates) == 3
    torch.testing.assert_close(*results, rtol=0.02, atol=0)


def test_recomputing_layers_changes_nothing():
    rows, results = torch.randint(257, (16, 33)), []
    for flags in ([], ["--activation-checkpointing"]):
        engine = gpt.Engine(parts("slow", *SMALL, *flags)[0], 257, Kernels(), World(CPU))
        results.append([engine.step(rows, 16, gpt.Phase(reuse=True, step=step), step).tolist() for step in range(2)])
    assert engine.model.recompute and results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_full_size_step_on_the_meta_device(recipe, ranks, monkeypatch):
    """A meta tensor has no value, so this also shows that a step never waits for the device."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    cfg, engine_class, schedule_class = parts(recipe)
    monkeypatch.setattr(harness_engine, "cpu_memory", lambda *_: 2**40)
    dist.init_process_group("fake", rank=3, world_size=ranks, store=FakeStore())
    try:
        kernels = Kernels("bf16", fp8=cfg.fp8_head, weight_copies=True)
        engine = engine_class(cfg, 50257, kernels, World(torch.device("meta"), 3, ranks))
        count = count_parameters(engine.model)
        schedule, engine.micro, engine.model.chunk_rows = schedule_class(cfg, 48640, count), 256 // ranks, 2**15
        last, total = schedule.steps - 1, len(schedule.rows(schedule.steps - 1))
        rows = torch.zeros(len(engine.my_rows(total, schedule.at(last))), 2049, dtype=torch.int64)
        updates = count_updates(engine)
        results = engine.step(rows, total, schedule.at(last), last)
    finally:
        dist.destroy_process_group()
    assert results.shape == (3,) and len(updates) == 1
    assert 0 < sum(shard.flat.numel() for shard in engine.optimizer.mine) < 2.2 * count / ranks


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tiny", "slow"])
def test_model_and_loss_compile_as_one_graph(recipe):
    torch._dynamo.reset()
    cfg = parts(recipe, *SMALL, "--dropout=0")[0]
    model, rows = gpt.GPT(cfg, 257, Kernels(), CPU), torch.randint(257, (2, 33))
    model.head.data.normal_()
    phase = gpt.Phase(offsets=tuple(row[0] for row in cfg.mtp_offsets), reuse=True)

    def objective():
        return model.loss(model(rows[:, :-1], phase), rows, torch.ones(2), phase)[0]

    results = [f() for f in (objective, torch.compile(objective, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss, (model.head, model.embedding))) for loss in results), atol=1e-4, rtol=1e-4
    )


def count_graphs(monkeypatch, backend):
    """From now on, all that is compiled goes through this backend, and is counted."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options, **more: compile(function, backend=counter, **more))
    return counter


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["two_hour", "tiny", "unlimited", "nanochat"])
def test_after_the_warm_up_no_schedule_compiles_anything(recipe, monkeypatch):
    counter = count_graphs(monkeypatch, "eager")
    cfg, engine_class, schedule_class = parts(
        recipe, *SMALL, "--n-layer=4", "--max-train-steps=24", "--device-batch-size=5"
    )
    engine = engine_class(cfg, 257, Kernels(compile=True), World(CPU))
    schedule, before = schedule_class(cfg, 32, 10**6), copy_weights(engine.model)
    engine.warm_up(schedule, range(schedule.steps))
    torch.testing.assert_close(copy_weights(engine.model), before, atol=0, rtol=0)
    graphs = counter.frame_count
    for step in range(schedule.steps):
        total = len(schedule.rows(step))
        assert engine.step(torch.randint(257, (total, 33)), total, schedule.at(step), step).isfinite().all()
    assert counter.frame_count == graphs > 0


COMPILED_LION = """
@dataclass(frozen=True)
class Lion(CompiledRule):
    def init_state(self, weights):
        return {"momentum": torch.zeros_like(weights)}

    def scheduled(self, phase):
        return [self.lr * phase.lr]

    def apply(self, weights, grad, state, scheduled):
        weights.sub_(scheduled[0] * (1e4 * grad.lerp(state["momentum"], 0.9)).tanh())
        state["momentum"] = state["momentum"].lerp(grad, 0.01)


"""
OWN_RULES = [
    ("def update_rules(cfg", COMPILED_LION + "def update_rules(cfg"),
    ('"wo": matrices', '"wo": Lion(0.01)'),
]


def steps_of(module, flags, **kernels):
    """After a warm-up, which must leave no trace: an engine, and a generator of each step's results and metrics."""
    engine = engine_for(*flags, module=module, **kernels)
    schedule = module.Schedule(engine.cfg, 32, 10**6)
    engine.warm_up(schedule, range(schedule.steps))
    assert not LEDGER.take_means(engine.world)

    def steps():
        for step in range(schedule.steps):
            with LEDGER.opened():
                results = engine.step(some_rows(seed=step), 16, schedule.at(step), step)
            yield dict(enumerate(results.tolist())) | LEDGER.take_means(engine.world)

    return engine, steps()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag", "logged"),
    [
        ("mixture_of_experts", "--activation-checkpointing", "train/balance"),
        ("metrics", "--reuse=recurrence", "mlp/mean_square"),
        ("grouped_query_attention", "--iha", None),
        ("ademamix", "--mg-every=0", None),
    ],
)
def test_an_ordinary_edit_compiles_once_and_trains_as_it_does_uncompiled(name, flag, logged, tmp_path, monkeypatch):
    path = example(tmp_path / "my.py", name)
    module = import_trainer(write_copy(path, *OWN_RULES, original=path) if name == "ademamix" else path)
    shape = ["--n-layer=1", "--n-head=2", "--mg-groups=2", "--device-batch-size=2", "--reuse=none", "--dropout=0"]
    flags = [*shape, "--max-train-steps=4", flag]
    plain = list(steps_of(module, flags)[1])

    counter = count_graphs(monkeypatch, "aot_eager")
    engine, steps = steps_of(module, flags, compile=True, fused_sums=True)
    graphs = counter.frame_count
    for ours, theirs in zip(steps, plain, strict=True):
        assert ours == pytest.approx(theirs, rel=2e-3)
        assert not logged or ours[logged] > 0
    assert counter.frame_count == graphs > 0
    assert engine.optimizer.is_compiled


BLOCKS = "for layer in range(blocks))"
HOOKS = {
    "on each block": "[b.register_forward_hook(lambda m, _, x: x.sin()) for b in self.blocks]",
    "before one block": "self.blocks[2].register_forward_pre_hook(lambda m, xs: (xs[0].sin(), *xs[1:]))",
    "within one block": "self.blocks[3].mlp.register_forward_hook(lambda m, _, x: 3 * x)",
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fused_norms"), [*((name, False) for name in HOOKS), ("on each block", True)])
def test_a_forward_hook_runs_when_the_blocks_are_compiled(name, fused_norms, tmp_path, monkeypatch):
    module = edited(tmp_path / "my.py", (BLOCKS, f"{BLOCKS}; {HOOKS[name]}"))
    flags = ["--n-layer=4", "--reuse=none", "--dropout=0", "--no-extras"]  # so some layers share a graph

    def losses_of(module, **kernels):
        with torch.no_grad():
            return engine_for(*flags, module=module, **kernels).model.eval().token_losses(some_rows(), module.Phase())

    count_graphs(monkeypatch, "aot_eager")
    expected = losses_of(module)
    assert not torch.allclose(expected, losses_of(gpt), atol=1e-2)
    assert torch.allclose(
        expected, losses_of(module, compile=True, fused_sums=True, fused_norms=fused_norms), atol=1e-3
    )


def test_flex_windows_change_without_compiling():
    torch._dynamo.reset()
    cfg, counter = parts("two_hour", *SMALL, "--seq-len=256")[0], CompileCounterWithBackend("eager")
    model = gpt.GPT(cfg, 257, Kernels(windows="flex"), CPU).eval()
    model.run_block = torch.compile(gpt.Block.forward, backend=counter, fullgraph=True, dynamic=False)
    tokens = torch.randint(257, (1, 256))
    with torch.no_grad():
        counts = [(model(tokens, gpt.Phase(stage=stage)), counter.frame_count)[1] for stage in range(3)]
    assert counts[0] == counts[2] > 0


@pytest.mark.slow
def test_inductor_trains_as_eager_does(data, tmp_path):
    for mode in ("on", "off"):
        train(
            data,
            tmp_path / mode,
            "--n-layer=1",
            "--max-train-steps=4",
            "--dropout=0",
            f"--compile={mode}",
            TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache",
        )
    assert losses(tmp_path / "on") == pytest.approx(losses(tmp_path / "off"), abs=1e-3)
