"""Ordinary edits to a copy of the trainer."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import losses, metrics, refusal, train
from support.trained import run_here
from support.trainers import CPU, after, config, edited, engine_for, enliven, some_rows, world_for, write_copy

import train_gpt as gpt
from harness.code_scan import is_never_read, names_in
from harness.config import model_settings
from harness.engine import model_notes
from harness.errors import UserError
from harness.flags import make_parser
from harness.fused_loss import has_fused_loss, loss_in_chunks
from harness.kernels import Kernels
from harness.loading import import_trainer
from harness.parameters import copy_weights, weight_flops
from harness.self_check.updating import check_registered

IN_BLOCK = "        self.mlp = MLP(cfg, kernels)"
IN_GPT = "            self.embedding = normal(1.0, stored_vocab, width)"
MODULES = [
    after(
        IN_BLOCK,
        "self.gain = nn.Parameter(torch.ones(cfg.n_embd))",
        "self.layer_norm = nn.LayerNorm(cfg.n_embd)",
        "self.experts = nn.Parameter(torch.randn(3, 5, cfg.n_embd))",
        "self.never_used = nn.Linear(cfg.n_embd, cfg.n_embd)",
        "self.frozen = nn.Parameter(torch.rand(cfg.n_embd), requires_grad=False)",
        'self.register_buffer("mean", torch.zeros(cfg.n_embd))',
        'self.register_buffer("calls", torch.tensor(0))',
        'self.register_buffer("mask", torch.tensor([-math.inf]))',
    ),
    (
        "        x = x + F.dropout(self.mlp(u)",
        "        if self.training:\n"
        "            self.calls += 1\n"
        "            self.mean.lerp_(u.detach().float().mean((0, 1)), 0.1)\n"
        "        u = self.layer_norm(u) * self.gain - self.mean.clone() + self.frozen * self.experts.mean((0, 1))\n"
        "        x = x + F.dropout(self.mlp(u)",
    ),
    after(
        IN_GPT,
        "self.positions = nn.Embedding(cfg.seq_len, width)",
        "self.late = nn.Linear(width, width)",
        "self.second_head = nn.Linear(width, vocab)",
    ),
    (
        "            x = embedded\n",
        "            x = embedded + self.positions.weight[: tokens.size(1)]\n"
        "            if phase.reuse:\n"
        "                x = x + self.late(x)\n",
    ),
    after('        "mtp_map": matrices,', '"experts": matrices,', '"misspelt": matrices,'),
]
Z_LOSS = after(
    "        objective = (losses * weights).sum()",
    "objective = objective + 1e-2 * (logits.logsumexp(-1).square() * weights[:, 0]).sum()",
)
COSINE = ("F.silu(", "torch.cos(")


@pytest.fixture(scope="module")
def with_modules(tmp_path_factory):
    return edited(tmp_path_factory.mktemp("copy") / "my_gpt.py", *MODULES)


def test_added_parameters_keep_their_values_and_take_sensible_rules(with_modules):
    engine = engine_for(module=with_modules, lively=False)
    block = engine.model.blocks[1]
    assert (block.gain == 1).all() and (block.layer_norm.weight == 1).all() and (block.layer_norm.bias == 0).all()
    assert 0 < engine.model.late.weight.abs().max() <= 32**-0.5  # nn.Linear's own law
    rules, table = engine.optimizer.rules, with_modules.update_rules(engine.cfg, torch.float32)
    assert rules["blocks.1.gain"] == rules["late.bias"] == table["keep"] and "blocks.1.frozen" not in rules
    assert rules["late.weight"] == rules["blocks.0.experts"] == table["wq"]
    assert (rules["positions.weight"], rules["second_head.weight"]) == (table["embedding"], table["head"])
    notes = "\n".join(model_notes(engine.model, 1))
    assert "blocks.*.gain is not in update_rules, so it takes a default: AdamW, learning rate 0.002" in notes
    assert "'misspelt' of update_rules fits no parameter" in notes and "experts" not in notes
    assert model_notes(engine_for().model, 1) == []


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_trains_what_it_uses_and_leaves_the_rest(with_modules, precision):
    engine = engine_for(module=with_modules, precision=precision)
    before = copy_weights(engine.model)
    assert engine.step(some_rows(), 16, with_modules.Phase(weight_decay=0.8), 0).isfinite().all()
    now = copy_weights(engine.model)
    unchanged = {name for name in before if torch.equal(before[name], now[name])}
    words = ("never_used", "frozen", "mask", "late", "second_head")
    assert unchanged == {name for name in before if any(word in name for word in words)}


@pytest.mark.slow
def test_they_are_saved_sharded_and_resumed(data, tmp_path):
    stop = after("            self.write_row(row)", "stop = stop or progress.step == 7")
    flags = ["--max-train-steps=12", "--no-self-check"]
    whole, cut = write_copy(tmp_path / "a/my.py", *MODULES), write_copy(tmp_path / "b/my.py", *MODULES, stop)
    log = train(data, tmp_path / "whole", *flags, ranks=2, program=whole).stdout
    assert "late.weight is not in update_rules" in log
    for _ in range(2):
        log = train(data, tmp_path / "cut", *flags, ranks=2, program=cut).stdout
    assert "resumed from step 7" in log and losses(tmp_path / "cut") == losses(tmp_path / "whole")
    weights = load_file(tmp_path / "cut/model.safetensors")
    torch.testing.assert_close(weights, load_file(tmp_path / "whole/model.safetensors"), atol=0, rtol=0)
    assert weights["blocks.0.calls"] > 12 and weights["blocks.0.gain"].std() > 0

    (tmp_path / "cut/model.safetensors").unlink()
    message = refusal(train(data, tmp_path / "cut", "--max-train-steps=12", ok=False))
    assert "is of another model" in message and "trainer.py" in message


def test_a_retry_leaves_no_trace_in_buffers(with_modules):
    engine = engine_for(module=with_modules)

    def fail_at_first(_):
        if engine.micro > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")

    engine.model.head.register_hook(fail_at_first)
    engine.step(some_rows(), 16, with_modules.Phase(), 0)
    assert engine.model.blocks[0].calls == 2


def slow_average_in(rule):
    """AdEMAMix's second average of the gradient, made at its first use."""
    first = {"Muon": "        outputs, inputs = weights.shape[1:]", "AdamW": "        beta1, beta2 = self.betas"}
    lines = ['state["slow"] = state.get("slow", torch.zeros_like(grad)).lerp(grad, 0.1)', 'grad.add_(state["slow"])']
    return after(first[rule], *lines)


DECLARED = {
    "Muon": ('state = {"momentum": ', 'state = {"slow": torch.zeros_like(weights), "momentum": '),
    "AdamW": ('return {"momentum": ', 'return {"slow": torch.zeros_like(weights), "momentum": '),
}


@pytest.mark.parametrize("rule", ["Muon", "AdamW"])
def test_added_optimizer_state_is_refused_until_it_is_declared_and_then_kept(rule, tmp_path):
    module = edited(tmp_path / "undeclared.py", slow_average_in(rule))
    with pytest.raises(UserError, match=rf'{rule}.s update adds state\["slow"\].*{rule}.init_state'):
        engine_for(module=module).step(some_rows(), 16, module.Phase(), 0)

    module = edited(tmp_path / "declared.py", slow_average_in(rule), DECLARED[rule])
    engine = engine_for(module=module)
    name = "blocks.0.mlp.w1" if rule == "Muon" else "head"
    seen = []
    for _ in range(2):  # the same gradient twice
        engine.step(some_rows(), 16, module.Phase(lr=0), 0)
        for key, shard, x in engine.optimizer.state_parts():
            if key == "optimizer/slow" and name in shard.names:
                seen.append(x.clone())
    assert seen[0].any()
    torch.testing.assert_close(seen[1], 1.9 * seen[0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (after("        beta1, beta2 = self.betas", "self.seen = grad.clone()"), "sets an attribute of the rule"),
        (('return {"momentum": ', 'return {"count": 0, "momentum": '), '"count" as 0, and only tensors are saved'),
        (('return {"momentum": ', 'return {"count": torch.zeros(()), "momentum": '), 'set takes = "parameter"'),
        (('"wq": matrices', '"wq": Rule(0.1)'), "the rule for blocks.0.attn.wq in update_rules has no update"),
    ],
)
def test_a_rule_that_would_lose_state_is_refused_with_the_fix(edit, message, tmp_path):
    module = edited(tmp_path / "my.py", edit)
    with pytest.raises(UserError, match=message):
        engine_for(module=module).step(some_rows(), 16, module.Phase(), 0)


@pytest.mark.parametrize("how", ["requires_grad", "grad"])
def test_a_frozen_parameter_is_neither_decayed_nor_moved_by_its_momentum(how):
    engine = engine_for("--mg-every=0", "--stoch-depth=0")
    model = engine.model
    phase = gpt.Phase(weight_decay=1.0)
    engine.step(some_rows(), 16, phase, 0)
    frozen = [model.embedding, *model.blocks[0].parameters()]
    before = {p: p.detach().clone() for p in model.parameters()}
    for p in frozen:
        p.requires_grad_(how != "requires_grad")
    engine.sum_gradients(some_rows(), 16, phase, 1)
    for p in frozen if how == "grad" else []:
        p.grad = None
    engine.optimizer.step(phase)
    assert {p for p in model.parameters() if torch.equal(p, before[p])} == set(frozen)

    model.requires_grad_(True)
    engine.step(some_rows(), 16, phase, 2)
    assert not any(torch.equal(p, before[p]) for p in frozen)


def test_a_released_parameter_is_updated_as_by_torchs_adam_also_after_a_resume(data, tmp_path):
    """The first block's matrix shares a stack with the second's, which is never frozen."""
    edits = [
        ('"w1": matrices', '"w1": AdamW(0.001, betas=(0.9, 0.999))'),
        after("        grad_norm = results[2]", "self.model.blocks[0].mlp.w1.requires_grad_(step in (1, 4))"),
    ]
    module = edited(tmp_path / "my.py", *edits)
    flags = [f"--input-bin={data}", f"--run-dir={tmp_path}/run", "--max-train-steps=8", "--no-self-check"]
    run_here(module.Trainer(config(*flags, module=module), world_for(module)), stop_at=5)
    trainer = module.Trainer(config(*flags, module=module), world_for(module))
    trainer.set_up()
    trainer.resume()

    saved = load_file(tmp_path / "run/checkpoints/step_000000005/state.safetensors")
    expected = {}
    for name, steps in {"blocks.0.mlp.w1": 2.0, "blocks.1.mlp.w1": 5.0}.items():
        twin = expected[name] = saved[name].requires_grad_()
        adam = torch.optim.Adam([twin], lr=0.001, eps=1e-10)
        momentum, variance = saved[f"optimizer/momentum/{name}"], saved[f"optimizer/variance/{name}"]
        adam.state[twin] = {"step": torch.tensor(steps), "exp_avg": momentum, "exp_avg_sq": variance}
        twin.grad = torch.ones_like(twin)
        adam.step()
        trainer.model.get_parameter(name).grad.fill_(1)
    trainer.optimizer.step(module.Phase(step=5))
    for name, twin in expected.items():
        torch.testing.assert_close(trainer.model.get_parameter(name), twin, atol=1e-7, rtol=0)


def test_muon_updates_a_whole_stack_again_once_none_of_it_rests(monkeypatch):
    """Only then is its update compiled."""
    engine = engine_for()
    update_members = engine.optimizer.update_members
    whole = []

    def noting(shard, members, phase):
        whole.append(shard.names[members] == shard.names)
        update_members(shard, members, phase)

    monkeypatch.setattr(engine.optimizer, "update_members", noting)
    for step in range(2):
        whole.clear()
        engine.model.blocks[0].mlp.w1.requires_grad_(step == 1)
        engine.optimizer.step(gpt.Phase(step=step))
        assert all(whole) == (step == 1)


IN_THE_STACK = "            x = embedded"


def test_one_that_was_frozen_before_the_optimizer_was_built_cannot_be_released(tmp_path):
    engine = engine_for(module=edited(tmp_path / "my.py", after(IN_GPT, "self.embedding.requires_grad_(False)")))
    engine.step(some_rows(), 16, gpt.Phase(), 0)
    engine.model.embedding.requires_grad_(True)
    with pytest.raises(UserError, match="embedding was frozen or absent"):
        engine.step(some_rows(), 16, gpt.Phase(), 1)


def test_a_freeze_within_the_pass_reaches_the_weights_and_not_their_copies(tmp_path):
    module = edited(tmp_path / "my.py", after(IN_THE_STACK, "self.blocks[0].requires_grad_(phase.step != 1)"))
    engine = engine_for("--mg-every=0", "--stoch-depth=0", module=module, precision="bf16", weight_copies=True)
    w1 = engine.model.blocks[0].mlp.w1
    for step in range(3):
        before = w1.detach().clone()
        engine.step(some_rows(), 16, module.Phase(step=step), step)
        assert torch.equal(w1, before) == (step == 1)


def test_warming_up_does_not_throw_a_late_switch_early(tmp_path):
    switch = ["if phase.step >= 2:", "    self.blocks[0].dropout = 0.0", "    self.embedding.requires_grad_(False)"]
    module = edited(tmp_path / "my.py", after(IN_THE_STACK, *switch))
    engine = engine_for("--max-train-steps=4", "--dropout=0.1", module=module)
    engine.warm_up(module.Schedule(engine.cfg, 32, 10**6), range(4))
    assert engine.model.blocks[0].dropout == 0.1 and engine.model.embedding.requires_grad


def test_warming_up_leaves_a_cache_with_its_key_and_the_config_as_they_were(tmp_path):
    lines = [
        "if self.cached_for != phase.step:",
        "    self.cached_for, self.cached, self.made_late = phase.step, torch.tensor(phase.step), True",
        "    self.cfg.stoch_depth = 0.0",
    ]
    module = edited(tmp_path / "my.py", after(IN_THE_STACK, *lines))
    engine = engine_for("--max-train-steps=4", "--stoch-depth=0.1", module=module)
    model = engine.model
    model.cached_for, model.cached = 0, torch.tensor(0)
    once = model.blocks[0].register_forward_hook(lambda *_: once.remove(), with_kwargs=True)
    engine.warm_up(module.Schedule(engine.cfg, 32, 10**6), range(4))
    assert (model.cached_for, model.cached, engine.cfg.stoch_depth) == (0, 0, 0.1) and not hasattr(model, "made_late")
    assert once.id in model.blocks[0]._forward_hooks, "it is for the first real pass"
    assert once.id in model.blocks[0]._forward_hooks_with_kwargs


def test_a_hook_that_a_pass_leaves_behind_is_refused_in_the_self_check_and_in_warming_up(tmp_path):
    module = edited(tmp_path / "my.py", after(IN_THE_STACK, "self.blocks[0].register_forward_hook(lambda *_: None)"))
    engine = engine_for("--max-train-steps=4", module=module)
    schedule = module.Schedule(engine.cfg, 32, 10**6)
    with pytest.raises(UserError, match="register it in an __init__"):
        check_registered(SimpleNamespace(cfg=engine.cfg, schedule=schedule, engine=engine, model=engine.model))
    with pytest.raises(UserError, match="register it in an __init__"):
        engine.warm_up(schedule, range(4))


@pytest.mark.slow
def test_the_tokens_of_a_batch_that_grows_are_counted_as_they_were_trained_on(data, tmp_path):
    ramp = "return range(step * 4, step * 4 + 4) if step < 2 else range(step * 8, step * 8 + 8)"
    old = "return range(step * self.cfg.batch_rows, (step + 1) * self.cfg.batch_rows)"
    program = write_copy(tmp_path / "my.py", (old, ramp))
    train(data, tmp_path / "run", "--max-train-steps=3", "--no-self-check", program=program)
    assert metrics(tmp_path / "run")["tokens_seen"] == (4 + 4 + 8) * 32


def test_data_in_a_constructor_leaves_the_weight_copies_on():
    assert "Tensor.data" not in names_in(b"def __init__(self): self.w.data.zero_()")
    assert "Tensor.data" in names_in(b"def __init__(self): self.hook(lambda m: m.w.data.zero_())")


def test_learned_weights_of_the_targets_get_their_gradient():
    model = engine_for().model
    rows = some_rows()
    h = model(rows[:, :-1], gpt.Phase()).detach()
    weights = torch.ones(*h.shape[:2], 1, requires_grad=True)
    loss_in_chunks(model, h, rows[:, 1:, None], weights, None)[0].backward()
    expected = F.cross_entropy(model.head_logits(h).mT, rows[:, 1:], reduction="none")
    assert torch.allclose(weights.grad[..., 0], expected, atol=1e-4)
    assert not has_fused_loss(model), "so the run records neither that nor the fp8 head"


def test_a_pattern_may_take_the_place_of_plain_names(tmp_path):
    module = edited(tmp_path / "my.py", after('        "wo": matrices,', '"mlp.*": AdamW(0.125),'))
    assert engine_for(module=module).optimizer.rules["blocks.0.mlp.w1"].lr == 0.125


def test_an_edit_of_the_window_sizes_counts_where_the_recipe_has_whole_ones(tmp_path):
    module = edited(tmp_path / "my.py", ("round(part * cfg.seq_len)", "round(part * cfg.seq_len / 4)"))

    def losses_of(module, part):
        engine = engine_for(f"--windows=[[0, {part}, {part}]]", module=module)
        return engine.model.eval().token_losses(some_rows(), module.Phase())

    assert torch.allclose(losses_of(module, 1), losses_of(gpt, 0.25), atol=1e-5)
    assert not torch.allclose(losses_of(module, 1), losses_of(gpt, 1), atol=1e-2)


@pytest.mark.parametrize(
    "change", ["self.w1.data.clamp_(-0.01, 0.01)", "with torch.no_grad(): self.w1.clamp_(-0.01, 0.01)"]
)
def test_a_constraint_within_a_layer_reaches_the_weights_and_not_their_copies(change, tmp_path):
    first_line = "    def forward(self, u: Tensor) -> Tensor:"
    module = edited(tmp_path / "my.py", (first_line, f"{first_line}\n        {change}"))
    flags = ["--mg-every=0", "--stoch-depth=0"]
    engine = engine_for(*flags, module=module, precision="bf16", weight_copies=True)
    unedited = engine_for(*flags, precision="bf16", weight_copies=True)
    for each in (engine, engine, unedited):
        each.gradients(some_rows(), 16, module.Phase(), 0)
    assert engine.model.blocks[0].mlp.w1.abs().max() <= 0.01 and unedited.weight_copies.places


def test_a_flag_that_tied_weights_leave_idle_is_refused(tmp_path):
    module = edited(tmp_path / "my.py", after("            self.pointer: Any = None", "self.head = self.embedding"))
    (note,) = model_notes(engine_for(module=module).model, 1)
    assert note == "head is tied to embedding, and takes its rule, so --head-lr has no effect"
    with pytest.raises(UserError, match="--head-lr would do nothing"):
        engine_for("--head-lr=0.1", module=module)


def test_flops_count_stacks_by_their_active_share_and_tables_not_at_all():
    layer = torch.nn.Module()
    layer.experts = torch.nn.Parameter(torch.zeros(4, 3, 5))
    layer.router = torch.nn.Linear(5, 4)
    layer.table = torch.nn.Embedding(7, 5)
    assert weight_flops(layer) == 6 * (60 + 20)
    layer.active_share = 1 / 4
    assert weight_flops(layer) == 6 * (15 + 20)


def test_muon_refuses_a_vector(tmp_path):
    module = edited(tmp_path / "my.py", ('"skip": AdamW(scale * cfg.scalar_lr / 100)', '"skip": matrices'))
    with pytest.raises(UserError, match=r"blocks\.1\.skip is no matrix"):
        engine_for(module=module)


def test_the_fused_loss_equals_the_plain_one_and_stands_in_only_for_that(tmp_path):
    model = enliven(gpt.GPT(config(), 257, Kernels(), CPU))
    h, targets, weights = torch.randn(40, 32, requires_grad=True), some_rows(40, 3), torch.rand(40, 3)
    assert has_fused_loss(model)
    results = [loss_in_chunks(model, h[None], targets[None], weights[None]), model.chunk_loss(h, targets, weights)]
    fused, plain = ((*result, *torch.autograd.grad(result[0], (h, model.head))) for result in results)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)

    commented = edited(tmp_path / "commented.py", after("        objective = (losses * weights).sum()", "# a remark"))
    assert has_fused_loss(engine_for(module=commented).model)
    model.chunk_loss = lambda *_: None
    assert not has_fused_loss(model)


def test_a_z_loss_is_trained_and_is_not_in_the_validation_loss(tmp_path):
    module, rows = edited(tmp_path / "my.py", Z_LOSS), some_rows()
    engine, stock = engine_for("--dropout=0", module=module), engine_for("--dropout=0")
    engine.model.chunk_rows = 4 * 100
    objective, next_token, _ = engine.gradients(rows, 16, module.Phase(), 0)
    logits = stock.model.logits(rows[:, :-1]).flatten(0, 1)
    plain = F.cross_entropy(logits, rows[:, 1:].flatten())
    expected = plain + 1e-2 * logits.logsumexp(-1).square().mean()
    expected.backward()
    torch.testing.assert_close((objective, next_token), (expected, plain))
    torch.testing.assert_close(engine.model.head.grad, stock.model.head.grad)
    torch.testing.assert_close(engine.model.token_losses(rows, module.Phase()).mean(), plain)
    assert "the loss is edited" in model_notes(engine.model, 1)[0]


def test_a_loss_that_would_be_added_once_for_each_chunk_is_refused(tmp_path):
    module = edited(tmp_path / "my.py", after("        objective = (losses * weights).sum()", 'add_loss("z", logits)'))
    with pytest.raises(UserError, match="would count once for each chunk"):
        engine_for(module=module).step(some_rows(), 16, module.Phase(), 0)
    assert engine_for().step(some_rows(), 16, gpt.Phase(), 0).isfinite().all()  # it has left nothing behind


def test_a_flag_that_an_edit_no_longer_reads_is_refused(tmp_path):
    module = edited(tmp_path / "my.py", ("scale * cfg.matrix_lr", "0.03"))
    assert model_notes(engine_for(module=module).model, 1) == []
    with pytest.raises(UserError, match="--matrix-lr would do nothing"):
        model_notes(engine_for("--matrix-lr=0.1", module=module).model, 1)
    assert [name for name in model_settings(config()) if is_never_read(name, gpt.GPT, gpt.Config)] == []


def test_an_edited_head_is_what_validation_scores(tmp_path):
    module, rows = edited(tmp_path / "my.py", ("return cap * torch.tanh(z / cap)", "return 3 * z")), some_rows()
    model = engine_for(module=module).model.eval()
    h = model(rows[:, :-1], module.Phase())
    expected = F.cross_entropy((3 * h @ model.head[:257].T).mT, rows[:, 1:], reduction="none")
    torch.testing.assert_close(model.token_losses(rows, module.Phase()), expected)


def test_a_flag_needs_only_its_field(tmp_path):
    fields = ['z_loss: float = opt(0, "in %")', "shift: int = -1", "sizes: tuple = (1, 2)", "label: str | None = None"]
    module = edited(tmp_path / "my.py", after("    # The model", *fields))
    cfg = config("--z-loss=1e-4", "--shift=-3", "--sizes=[4]", "--label=Ab", module=module)
    assert (cfg.z_loss, cfg.shift, cfg.sizes, cfg.label) == (1e-4, -3, (4,), "Ab")
    assert "in % (default: 0)" in make_parser(module.Config).format_help()


@pytest.mark.parametrize("recipe", ["tiny", "two_hour", "nanochat"])
def test_logits_take_any_length(recipe):
    model, rows = engine_for(f"--recipe={recipe}", "--n-layer=4").model.eval(), some_rows(2)
    phase = gpt.Phase(reuse=True, stage=len(model.cfg.windows) - 1)
    whole = model.logits(rows[:, :-1], phase)
    torch.testing.assert_close(
        F.cross_entropy(whole.mT, rows[:, 1:], reduction="none"), model.token_losses(rows, phase)
    )
    for length in (1, 2, 19):
        torch.testing.assert_close(model.logits(rows[0, :length], phase), whole[0, :length], atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="1 to 32 tokens"):
        model.logits(rows)


@pytest.mark.slow
def test_load_model_builds_the_model_that_was_trained(data, tmp_path, capsys):
    copy = write_copy(tmp_path / "my_gpt.py", COSINE)
    train(data, tmp_path / "run", "--max-train-steps=10", "--no-self-check", program=copy)
    tokens, weights = some_rows(1, 20), tmp_path / "run/model.safetensors"
    own = import_trainer(copy).load_model(weights, CPU)[0].logits(tokens)
    copy.unlink()
    model, phase, about = gpt.load_model(str(tmp_path / "run"))
    assert torch.equal(model.logits(tokens), own) and phase.reuse and about["tokenizer"] == "bytes"
    assert not torch.allclose(gpt.load_model(weights, own_trainer=False)[0].logits(tokens), own, atol=1e-3)
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match="written by another trainer"):
        gpt.load_model(shutil.copy(weights, tmp_path))
