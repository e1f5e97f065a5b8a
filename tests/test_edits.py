"""Ordinary edits to a copy of the trainer."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import train_gpt as gpt
from safetensors.torch import load_file
from support import losses, refusal, train
from trainers import CPU, after, config, edited, engine_for, enliven, some_rows, write_copy

IN_BLOCK = "        self.init_mlp(cfg)"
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
        "        x = x + F.dropout(self.feed_forward(u)",
        "        if self.training:\n"
        "            self.calls += 1\n"
        "            self.mean.lerp_(u.detach().float().mean((0, 1)), 0.1)\n"
        "        u = self.layer_norm(u) * self.gain - self.mean.clone() + self.frozen * self.experts.mean((0, 1))\n"
        "        x = x + F.dropout(self.feed_forward(u)",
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
    after('        "mtp_map": muon,', '"experts": muon,', '"misspelt": muon,'),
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
    rules, table = engine.optimizer.rules, with_modules.update_rules(engine.cfg)
    assert rules["blocks.1.gain"] == rules["late.bias"] == table["keep"] and "blocks.1.frozen" not in rules
    assert rules["late.weight"] == rules["blocks.0.experts"] == table["wq"]
    assert (rules["positions.weight"], rules["second_head.weight"]) == (table["embedding"], table["head"])
    notes = "\n".join(with_modules.model_notes(engine.model, 1))
    assert "blocks.*.gain is not in update_rules, so it takes a default: AdamW, learning rate 0.002" in notes
    assert "'misspelt' of update_rules fits no parameter" in notes and "experts" not in notes
    assert gpt.model_notes(engine_for().model, 1) == []


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_trains_what_it_uses_and_leaves_the_rest(with_modules, precision):
    engine = engine_for(module=with_modules, precision=precision)
    before = with_modules.copy_weights(engine.model)
    assert engine.step(some_rows(), 16, with_modules.Phase(weight_decay=0.8), 0).isfinite().all()
    now = with_modules.copy_weights(engine.model)
    unchanged = {name for name in before if torch.equal(before[name], now[name])}
    words = ("never_used", "frozen", "mask", "late", "second_head")
    assert unchanged == {name for name in before if any(word in name for word in words)}


@pytest.mark.slow
def test_they_are_saved_sharded_and_resumed(data, tmp_path):
    stop = ("        if stop or save or", "        stop = stop or progress.step == 7\n        if stop or save or")
    whole, cut = write_copy(tmp_path / "a/my.py", *MODULES), write_copy(tmp_path / "b/my.py", *MODULES, stop)
    log = train(data, tmp_path / "whole", "--max-train-steps=12", ranks=2, program=whole).stdout
    assert "late.weight is not in update_rules" in log
    for _ in range(2):
        log = train(data, tmp_path / "cut", "--max-train-steps=12", ranks=2, program=cut).stdout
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


def in_the_mlp(line):
    first = "        if self.w2 is None:  # squared ReLU"
    return first, f"        {line}\n{first}"


CONVOLUTION = after(IN_BLOCK, "self.conv = nn.Conv1d(cfg.n_embd, cfg.n_embd, 3)")


@pytest.mark.parametrize(
    ("edits", "leaks"),
    [
        ([in_the_mlp("u = u + u.roll(-1, dims=1)")], True),
        ([in_the_mlp("u = u + u.roll(1, dims=1)")], True),  # position 0 gets the last
        ([in_the_mlp("u = u - u.mean(1, keepdim=True)")], True),
        ([CONVOLUTION, in_the_mlp("u = self.conv(F.pad(u.mT, (1, 1))).mT")], True),
        ([CONVOLUTION, in_the_mlp("u = self.conv(F.pad(u.mT, (2, 0))).mT")], False),
        ([in_the_mlp("u = u + u.cumsum(1) + torch.randn_like(u)")], False),
        (MODULES, False),
    ],
)
def test_a_look_at_later_tokens_is_found(edits, leaks, tmp_path):
    module = edited(tmp_path / "my.py", *edits)
    torch.manual_seed(0)
    assert module.sees_later_tokens(config(module=module), 257, 256, CPU) == leaks


@pytest.mark.slow
def test_a_model_that_sees_the_next_token_is_not_trained(data, tmp_path):
    copy = write_copy(tmp_path / "my.py", in_the_mlp("u = u + u.roll(-1, dims=1)"))
    assert "depend on later tokens" in refusal(train(data, tmp_path / "run", program=copy, ok=False))
    assert not losses(tmp_path / "run")


def slow_average_in(function):
    """AdEMAMix's second average of the gradient, made at its first use."""
    first = {"muon": '    state["momentum"].lerp_(grad, 1 - momentum)', "adamw": "    beta1, beta2 = rule.betas"}
    lines = ['state["slow"] = state.get("slow", torch.zeros_like(grad)).lerp(grad, 0.1)', 'grad.add_(state["slow"])']
    return after(first[function], *lines)


@pytest.mark.parametrize("function", ["muon", "adamw"])
def test_added_optimizer_state_is_refused_until_it_is_declared_and_then_kept(function, tmp_path):
    module = edited(tmp_path / "undeclared.py", slow_average_in(function))
    with pytest.raises(module.UserError, match=rf'{function}_update adds state\["slow"\].*Piece.state_shapes'):
        engine_for(module=module).step(some_rows(), 16, module.Phase(), 0)

    declared = after('        shapes = {"momentum": full, "variance": full}', 'shapes["slow"] = full')
    module = edited(tmp_path / "declared.py", slow_average_in(function), declared)
    engine = engine_for(module=module)
    name = "blocks.0.w1" if function == "muon" else "head"
    seen = []
    for _ in range(2):  # the same gradient twice
        engine.step(some_rows(), 16, module.Phase(lr=0), 0)
        seen += [x.clone() for key, _, x in engine.optimizer.state_parts() if key == f"slow/{name}"]
    assert seen[0].any()
    torch.testing.assert_close(seen[1], 1.9 * seen[0])


def test_muon_refuses_a_vector(tmp_path):
    module = edited(tmp_path / "my.py", ('"skip": Rule(scale * cfg.scalar_lr / 100)', '"skip": muon'))
    with pytest.raises(module.UserError, match=r"blocks\.1\.skip is no matrix"):
        engine_for(module=module)


def test_the_fused_loss_equals_the_plain_one_and_stands_in_only_for_that(tmp_path):
    model = enliven(gpt.GPT(config(), 257, gpt.Kernels(), CPU))
    h, targets, weights = torch.randn(40, 32, requires_grad=True), some_rows(40, 3), torch.rand(40, 3)
    assert gpt.has_fused_loss(model) and gpt.is_fusable(model, "head_logits", "logits_from")
    results = [gpt.loss_in_chunks(model, h, targets, weights), model.chunk_loss(h, targets, weights)]
    fused, plain = ((*result, *torch.autograd.grad(result[0], (h, model.head))) for result in results)
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)

    commented = edited(tmp_path / "commented.py", after("        objective = (losses * weights).sum()", "# a remark"))
    assert commented.has_fused_loss(engine_for(module=commented).model)
    model.chunk_loss = lambda *_: None
    assert not gpt.has_fused_loss(model)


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
    assert "the loss is edited" in module.model_notes(engine.model, 1)[0]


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
    assert "in % (default: 0)" in module.make_parser(module.Config).format_help()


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
    with pytest.raises(gpt.UserError, match="1 to 32 tokens"):
        model.logits(rows)


def test_load_model_builds_the_model_that_was_trained(data, tmp_path, capsys):
    copy = write_copy(tmp_path / "my_gpt.py", COSINE)
    train(data, tmp_path / "run", "--max-train-steps=10", program=copy)
    tokens, weights = some_rows(1, 20), tmp_path / "run/model.safetensors"
    own = gpt.import_trainer(copy).load_model(weights, CPU)[0].logits(tokens)
    copy.unlink()
    model, phase, about = gpt.load_model(str(tmp_path / "run"))
    assert torch.equal(model.logits(tokens), own) and phase.reuse and about["tokenizer"] == "bytes"
    assert not torch.allclose(gpt.load_model(weights, own_trainer=False)[0].logits(tokens), own, atol=1e-3)
    assert not capsys.readouterr().err
    gpt.load_model(shutil.copy(weights, tmp_path))
    assert "written by another trainer" in capsys.readouterr().err
