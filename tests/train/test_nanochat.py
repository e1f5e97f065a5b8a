"""train_nanochat.py against figures from running nanochat itself, at 92d63d4."""

import math
from dataclasses import replace

import pytest
import torch
from support.token_sets import BOS, CHAT_TOKENS

import train_nanochat as nanochat
from harness.conversations import trained_targets
from harness.errors import UserError
from harness.flags import parse_config
from harness.fp8 import fp8_scale
from harness.kernel_choice import choose_kernels
from harness.kernels import Kernels
from harness.model import shapes_only
from harness.parameters import count_parameters
from harness.ranks import World
from harness.trials import scramble, trial_config

REFERENCE = ["--depth=4", "--aspect-ratio=16", "--head-dim=32", "--max-seq-len=256", "--total-batch-size=512"]
REFERENCE += ["--num-iterations=3", "--warmup-steps=2", "--no-batch-scaling"]


def config(*flags, vocab=32768):
    cfg, _ = parse_config(flags, nanochat.Config)
    cfg.fit_to_vocabulary(vocab)
    return cfg


def schedule_for(*flags):
    return nanochat.Schedule(config(*flags), rows_per_epoch=10**7, parameters=0)


def fill(p, number, size):
    """The reference's weights follow from exact integers."""
    j = torch.arange(p.numel())
    residue = (31 * j**2 + 17 * j + 1009 * number * (j + 1)) % 10007
    p.data.copy_((size * (2 * residue.double() / 10007 - 1)).view(p.shape))


def reference_engine(*flags):
    engine = nanochat.Engine(config(*REFERENCE, *flags, vocab=265), 265, Kernels(), World(torch.device("cpu")))
    model = engine.model
    fill(model.embedding, 1, 1.0)
    fill(model.head, 2, 0.2)
    fill(model.smear_gate, 3, 0.2)
    model.smear.data.fill_(0.5)
    for layer, block in enumerate(model.blocks):
        attn = block.attn
        matrices = [attn.wq, attn.wk, attn.wv, attn.wo, block.mlp.w1, block.mlp.w2, attn.value_gate]
        for place, p in enumerate(matrices):
            if p is not None:
                fill(p, 10 * (layer + 1) + place, 0.2)
        if str(layer) in model.value_tables:
            fill(model.value_tables[str(layer)], 10 * (layer + 1) + 7, 1.0)
    return engine


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_three_steps_give_the_reference_losses(micro_batch):
    engine = reference_engine(f"--device-batch-size={micro_batch}")
    assert count_parameters(engine.model) == 278_610
    schedule = nanochat.Schedule(engine.cfg, 2, 0)
    t = torch.arange(257)
    rows = torch.stack([(t**2 + 7 * t + 101 * row) % 263 for row in range(2)])

    losses = [engine.step(rows, 2, schedule.at(step), step)[1].item() for step in range(3)]
    losses.append(engine.model.token_losses(rows, schedule.at(2)).mean().item())
    assert losses == pytest.approx([6.027760, 4.506217, 3.349179, 2.714713], abs=1e-5)


def test_the_loss_on_the_reference_conversation():
    """System "S", user "2+3?", a reply that calls the calculator, user "é", and the reply "ok"."""
    ids = "256 257 83 10 10 50 43 51 63 258 259 61 261 50 43 51 262 263 53 264 53 46 260"
    ids += " 257 195 169 258 259 111 107 260"
    engine = reference_engine()
    engine.trained_targets = lambda rows: trained_targets(rows, BOS, CHAT_TOKENS)
    rows = torch.full((2, 257), BOS)  # the rest of its row, and all of the second, is padding
    rows[0, :31] = torch.tensor([int(word) for word in ids.split()])
    assert engine.trained_targets(rows).sum() == 12
    _, loss, _ = engine.sum_gradients(rows, 2, nanochat.Phase(), 0).tolist()
    assert loss == pytest.approx(6.146511, abs=1e-5)


@pytest.mark.parametrize(
    ("depth", "shape", "parameters", "scaling", "batch", "steps", "decay", "flops"),
    [
        (12, (768, 6), 286_261_730, 110_100_912, 2**19, (2520, 1680), 0.28, 759_696_048),
        (24, (1536, 12), 1_384_122_122, 729_810_624, 2**20, (8352, 5568), 0.059738, 4_775_225_616),
        (26, (1664, 13), 1_681_786_938, 918_423_532, 2**20, (10510, 7007), 0.047470, 5_991_051_288),
    ],
)
def test_the_depth_sets_the_rest(depth, shape, parameters, scaling, batch, steps, decay, flops):
    schedule = schedule_for(f"--depth={depth}")
    cfg = schedule.cfg
    model = shapes_only(cfg, 32768, Kernels(), on_gpu=False)
    assert (cfg.n_embd, cfg.n_head) == shape
    assert count_parameters(model) == parameters
    assert cfg.scaling_parameters(depth) == scaling == sum(p.numel() for p in matrices_of(model))
    assert cfg.total_batch_size == batch
    assert (schedule.steps, schedule_for(f"--depth={depth}", "--target-param-data-ratio=8").steps) == steps
    assert schedule.at(0).weight_decay == pytest.approx(decay, abs=1e-6)
    assert schedule.flops(model, 0)[0] == flops


def matrices_of(model):
    return [model.head, *(p for p in model.blocks.parameters() if p.dim() == 2)]


def test_learning_rates_follow_the_batch_and_the_width():
    rules = nanochat.update_rules(config("--depth=24"), torch.float32)
    batch = math.sqrt(2)
    width = math.sqrt(1 / 2)
    expected = {
        "head": 0.008 * batch * width,
        "embedding": 0.3 * batch * width,
        "value_tables.*": 0.15 * batch * width,
        "keep": 0.005 * batch,
        "blend": 0.5 * batch,
        "smear": 0.2,
        "wq": 0.02 * batch,
    }
    assert {name: rules[name].lr for name in expected} == pytest.approx(expected)


def test_the_schedules_of_the_speedrun():
    schedule = schedule_for("--depth=24", "--target-param-data-ratio=8")  # 5,568 steps, of which 3,619 decay
    momentum = {0: 0.85, 200: 0.91, 399: 0.9697, 400: 0.97, 1949: 0.97, 3000: 0.949671, 5567: 0.900019}
    assert {step: schedule.at(step).momentum for step in momentum} == pytest.approx(momentum, abs=1e-6)
    rate = {0: 0.025, 39: 1.0, 1949: 1.0, 1950: 0.999737, 5567: 0.050263}
    assert {step: schedule.at(step).lr for step in rate} == pytest.approx(rate, abs=1e-6)
    assert schedule.at(2784).weight_decay == pytest.approx(0.059738 / 2, abs=1e-6)
    assert schedule.before_decay() == 1949
    assert schedule.validations == [*range(250, 5501, 250), 5568]


def test_muons_variance_keeps_nine_tenths():
    """An orthogonalised 8 by 32 matrix has the squared norm 8, so its squares have the mean 1 / 32."""
    rule = nanochat.Muon(lr=0.02)
    generator = torch.Generator().manual_seed(0)
    weights = torch.zeros(1, 8, 32)
    state = rule.init_state(weights)
    for gathered in (0.1, 0.19, 0.271):
        rule.update(weights, torch.randn(1, 8, 32, generator=generator), state, nanochat.Phase())
        assert state["variance"].mean().item() == pytest.approx(gathered / 32, rel=1e-5)


def test_the_first_weights():
    torch.manual_seed(0)
    model = config("--depth=3", "--head-dim=64", vocab=1000).build_model(1000, Kernels(), torch.device("cpu"))
    first, _, last = model.blocks
    unit = 192**-0.5
    spreads = {
        model.embedding: 0.8,
        model.head: 0.001,
        model.value_tables["0"]: unit,
        first.attn.wk: unit,
        first.mlp.w1: 0.4 * unit,
    }
    for p, spread in spreads.items():
        assert p.std().item() == pytest.approx(spread, rel=0.02)
    assert not any(p.any() for p in (first.attn.wo, last.mlp.w2, model.smear))
    for p in (model.smear_gate, last.attn.value_gate):
        assert 0 <= p.min() < 0.01 < p.max() <= 0.02
    assert list(model.value_tables) == ["0", "2"]


def test_fp8_follows_bf16_however_large_the_weights_of_the_head():
    """Slowrun's fixed scale would cut these weights off at 1.6."""
    cfg = config("--depth=2", "--aspect-ratio=32", "--head-dim=32", "--seq-len=16", "--total-batch-size=32", vocab=64)
    rows = torch.randint(64, (2, 17), generator=torch.Generator().manual_seed(0))
    in_fp8 = Kernels("bf16", fp8=True, fp8_layers=True, exact_maxima=True)
    gradients = []
    for kernels, is_fixed in ((Kernels("bf16"), False), (in_fp8, False), (in_fp8, True)):
        engine = nanochat.Engine(cfg, 64, kernels, World(torch.device("cpu")))
        engine.model.has_small_head_weights |= is_fixed
        scramble(engine.model)
        engine.model.head.data[:, 0] *= 40
        engine.gradients(rows, 2, nanochat.Phase(), 0)
        gradients.append(engine.model.embedding.grad)
    plain, *rounded = gradients
    exact, fixed = ((gradient - plain).norm() / plain.norm() for gradient in rounded)
    assert 0 < exact == fixed < 0.3
    assert choose_kernels(config("--depth=2", "--fp8"), 9.0) == replace(in_fp8, windows="flex", compile=True)
    assert not choose_kernels(config("--depth=2", "--fp8", "--fp8-maxima=sampled"), 9.0).exact_maxima


def test_the_head_in_fp8_bears_the_large_weights_of_few_trained_targets():
    """Two targets in 512 positions, as in multiple-choice questions, have a weight of 256 each."""
    cfg = config("--depth=1", "--head-dim=32", "--seq-len=256", "--total-batch-size=512", vocab=64)
    rows = torch.randint(64, (2, 257), generator=torch.Generator().manual_seed(0))
    found = []
    for kernels in (Kernels("bf16"), Kernels("bf16", fp8=True)):
        engine = nanochat.Engine(cfg, 64, kernels, World(torch.device("cpu")))
        engine.trained_targets = lambda part: (torch.arange(256) == 100).expand(len(part), -1)
        found.append(engine.sum_gradients(rows, 2, nanochat.Phase(), 0).tolist())
    plain, in_fp8 = found
    assert in_fp8 == pytest.approx(plain, rel=0.2)


def test_gradients_that_are_summed_in_place_equal_the_plain_ones():
    """Fused sums need the compiler only for speed, so here they run without it. Tokens repeat within the rows."""
    cfg = config(*REFERENCE, "--device-batch-size=1", vocab=265)
    rows = torch.randint(20, (2, 257), generator=torch.Generator().manual_seed(0))
    gradients = []
    for kernels in (Kernels(), Kernels(fused_sums=True)):
        engine = nanochat.Engine(cfg, 265, kernels, World(torch.device("cpu")))
        scramble(engine.model)
        engine.gradients(rows, 2, nanochat.Phase(), 0)
        gradients.append({name: p.grad for name, p in engine.model.named_parameters()})
    assert hasattr(engine.model.embedding, "gradient_sum")
    plain, summed = gradients
    assert [name for name in plain if not torch.allclose(summed[name], plain[name], atol=1e-6, rtol=1e-4)] == []


def test_an_exact_maximum_sees_an_outlier_in_any_row():
    x = torch.ones(61 * 64, 16)
    x[1] = -1000
    assert fp8_scale(x, torch.float8_e4m3fn, headroom=4, exact=True).item() == pytest.approx(1000 / 448)


def test_backout_stays_put_where_the_middle_layer_is_the_last():
    """Its gradient would be rounding error, of which Adam makes full steps. Past 1, it would flip every logit."""
    cfg = config("--depth=2", "--aspect-ratio=16", "--head-dim=16", "--seq-len=16", "--total-batch-size=32", vocab=64)
    engine = nanochat.Engine(cfg, 64, Kernels(), World(torch.device("cpu")))
    for step in range(4):
        engine.step(torch.arange(34).view(2, 17), 2, nanochat.Phase(step=step), step)
    assert engine.model.backout.item() == pytest.approx(0.2, abs=1e-7) and engine.model.smear.item() != 0


@pytest.mark.parametrize("depth", [1, 12, 20, 24, 26])
def test_kernel_trials_keep_the_width(depth):
    cfg = config(f"--depth={depth}")
    assert trial_config(cfg, ranks=8, micro=16, recompute=False).n_embd == cfg.n_embd


def test_the_length_that_is_given_last_decides(tmp_path):
    recipe = tmp_path / "short.toml"
    recipe.write_text("depth = 12\nnum_iterations = 7\n")
    assert schedule_for(f"--recipe={recipe}").steps == 7
    assert schedule_for(f"--recipe={recipe}", "--target-param-data-ratio=8").steps == 1680
    assert schedule_for(f"--recipe={recipe}", f"--target-flops={759_696_048 * 2**19 * 100}").steps == 100
    assert schedule_for("--num-iterations=9", "--target-flops=1e18", "--target-param-data-ratio=8").steps == 9


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--window-pattern=SML", "must be S and L"),
        ("--head-dim=33", "is odd"),
        ("--target-param-data-ratio=0", "has no length"),
        ("--total-batch-size=1000", "no multiple of --seq-len"),
        ("--recipe=nanochat", "is for train_gpt.py"),
        ("--patience=2", "would do nothing"),
    ],
)
def test_bad_flags_are_refused(flag, message):
    with pytest.raises(UserError, match=message):
        config(flag)


def test_a_slip_of_the_exponent_is_refused():
    with pytest.raises(UserError, match="would take over 100,000,000 steps"):
        schedule_for("--target-flops=1e39")
