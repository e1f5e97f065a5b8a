"""The self-check refuses wrong edits by their cause, and passes right ones."""

import ast
import json
import re
import sys
from dataclasses import asdict

import pytest
import torch
from support import ROOT, SMALL, history, losses, metrics, refusal, run, train
from support.trained import train_here
from support.trainers import CPU, EXAMPLES, after, config, edited, example, write_copy

from harness.code_scan import variable_read_by
from harness.errors import UserError
from harness.loading import import_trainer
from harness.self_check.causality import check_every_stage
from harness.self_check.children import CheckFailed
from harness.self_check.full_size import LOOKS_AHEAD, OTHER_LOSS, SEES_OTHER_ROWS, problem_at_full_size
from harness.self_check.seeding import check_seeding
from harness.self_check.small_runs import shrunk, with_settings, write_made_up_tokens
from harness.self_check.updating import check_updates

IN_MLP = "        self.w3 = output_matrix(cfg, cfg.n_embd, cfg.hidden)"


def in_the_mlp(*lines):
    first = "        if self.w2 is None:  # squared ReLU"
    return first, "".join(f"        {line}\n" for line in lines) + first


def in_the_model(*lines):
    return after("            x = embedded", *lines)


def convolution(padding):
    return after(IN_MLP, f"self.conv = nn.Conv1d(cfg.n_embd, cfg.n_embd, 3, padding={padding})")


def ends_of_segments(separator, shift=0):
    """Each segment's last token is marked, or with a shift the token after it."""
    return in_the_model(
        f"segment = (tokens == {separator}).cumsum(1)",
        "positions = torch.arange(tokens.size(1))",
        "is_last = ((segment[:, :, None] == segment[:, None]) * positions).amax(-1) == positions",
        f"x = x + F.pad(is_last, ({shift}, {-shift}))[..., None]",
    )


def patches(size, shift, condition="True"):
    """Each position gets the sum of the last whole patch, if `shift` is `size - 1`."""
    return in_the_model(
        f"sums = F.pad(x, (0, 0, 0, -x.size(1) % {size})).unflatten(1, (-1, {size})).sum(2)",
        f"if {condition}:",
        f"    x = x + F.pad(sums.repeat_interleave({size}, 1), (0, 0, {shift}, 0))[:, : x.size(1)]",
    )


NEXT_TOKEN = in_the_mlp("u = u + u.roll(-1, dims=1)")
AHEAD = "x = x + x.roll(-1, 1)"
LEAKS = {
    "the next token": ([NEXT_TOKEN], r"later tokens, first in blocks.0.mlp \(MLP\)"),
    "the last token, at position 0": ([in_the_mlp("u = u + u.roll(1, dims=1)")], "later tokens"),
    "a mean": ([in_the_mlp("u = u - u.mean(1, keepdim=True)")], "later tokens"),
    "a convolution": ([convolution(1), in_the_mlp("u = self.conv(u.mT).mT")], r"blocks.0.mlp.conv \(Conv1d\)"),
    "below rounding": ([in_the_mlp("u = u + 1e-20 * u.roll(-1, dims=1)")], "faintly on later tokens"),
    "without a gradient": ([in_the_mlp("u = u + 1e-5 * u.roll(-1, dims=1).detach()")], "later tokens"),
    "behind a gate at zero": (
        [after(IN_MLP, "self.gate = constant(0)"), in_the_mlp("u = u + self.gate * u.roll(-1, dims=1)")],
        "later tokens",
    ),
    "late in the run": (
        [in_the_model("if phase.reuse:", f"    {AHEAD}")],
        "% into the run, .*later tokens, first in the input of blocks.0",
    ),
    "from a fixed step": ([in_the_model("if phase.step >= 500:", f"    {AHEAD}")], "at step 1,000,000, .*later tokens"),
    "dropout in validation": ([in_the_mlp("u = F.dropout(u, 0.3)")], "draws at random even in validation"),
    "in training": ([in_the_model("if self.training:", f"    {AHEAD}")], "in training, .*later tokens"),
    "other rows": ([in_the_mlp("u = u - u.mean(0, keepdim=True)")], "other rows"),
    "the end of a word": ([ends_of_segments(32)], "later tokens: on whether one is id 32"),
    "the end of a document": ([ends_of_segments(256)], "later tokens"),
    "the end of a patch": ([patches(5, shift=3)], "later tokens"),
    "the target": (
        [("next_token_losses(self, h, rows,", "next_token_losses(self, h + self.head[rows[:, 1:]], rows,")],
        "not the cross-entropy of the model's logits",
    ),
}
CAUSAL = {
    "whole patches": [patches(5, shift=4)],
    "the start of a word": [ends_of_segments(32, shift=1)],
    "a convolution": [convolution(0), in_the_mlp("u = self.conv(F.pad(u.mT, (2, 0))).mT")],
    "hashed bigrams": [
        after("            self.pointer: Any = None", "self.bigrams = nn.Embedding(8191, width)"),
        in_the_model("x = x + self.bigrams((36313 * tokens ^ 27191 * F.pad(tokens, (1, -1))) % 8191)"),
    ],
    "a running sum with noise": [in_the_mlp("u = u + u.cumsum(1) + self.training * torch.randn_like(u)")],
    "a sparse router": [
        in_the_mlp(
            "flat = u.flatten(0, 1)",
            "chosen = (flat[:, 0] > 0).nonzero()[:, 0]",
            "u = flat.index_add(0, chosen, flat[chosen] @ self.w1.T @ self.w1).view_as(u)",
        )
    ],
}


def check_stages(folder, edits, *flags, check=check_every_stage):
    module = edited(folder / "my.py", *edits)
    cfg = shrunk(module.Trainer, config(*flags, module=module))
    write_made_up_tokens(cfg, folder / "data")
    check(module.Trainer, with_settings(cfg, {"input_bin": str(folder / "data")}), folder / "run")


@pytest.mark.parametrize("name", LEAKS)
@pytest.mark.slow
def test_a_leak_is_found_and_named(name, tmp_path):
    edits, message = LEAKS[name]
    with pytest.raises(CheckFailed, match=message):
        check_stages(tmp_path, edits)


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.slow
def test_a_causal_edit_is_not_taken_for_one(name, tmp_path):
    check_stages(tmp_path, CAUSAL[name])
    module = edited(tmp_path / "my.py", *CAUSAL[name])
    assert not problem_at_full_size(config(module=module), 257, 256, CPU, precision="bf16")


@pytest.mark.slow
def test_a_fixed_seed_is_refused_unless_the_weights_are_drawn_apart_from_it(box, tmp_path):
    begins = "        super().__init__(cfg, vocab, kernels, device)"
    apart = ["with torch.random.fork_rng([]):", "    torch.manual_seed(0)", "    self.fixed = torch.randn(8)"]
    check_stages(tmp_path / "apart", [after(begins, *apart)], check=check_seeding)
    check_stages(tmp_path / "offset", [after(begins, "torch.manual_seed(cfg.seed + 1)")], check=check_seeding)
    hidden = (
        "        with device:",
        "        with device, torch.random.fork_rng([]):\n            torch.manual_seed(0)",
    )
    with pytest.raises(CheckFailed, match="same random weights"):
        check_stages(tmp_path / "hidden", [hidden], check=check_seeding)
    in_each_block = after("        super().__init__()", "torch.manual_seed(0)")
    with pytest.raises(CheckFailed, match="same random weights"):
        check_stages(tmp_path / "blocks", [in_each_block], check=check_seeding)
    (tmp_path / "mine").mkdir()
    write_copy(tmp_path / "mine/pinned.py", after(begins, "torch.manual_seed(0)"))
    assert "every --seed starts from the same" in box.refuses("train_tiny", "--", *SMALL, TRAINER="mine/pinned.py")


@pytest.mark.slow
def test_a_model_that_trains_only_its_head_passes(box, tmp_path):
    freezing = ["for name, p in self.named_parameters():", "    p.requires_grad_(name == 'head')"]
    (tmp_path / "mine").mkdir()
    write_copy(tmp_path / "mine/probe.py", after("            self.pointer: Any = None", *freezing))
    box("train_tiny", "--", *SMALL, "--mg-every=0", "--max-train-steps=2", TRAINER="mine/probe.py", RUN_NAME="probe")
    assert "self-check: passed" in box.log()


@pytest.mark.slow
def test_a_switch_in_the_environment_is_refused(box, tmp_path):
    (tmp_path / "mine").mkdir()
    switch = in_the_mlp('if os.getenv("ACT") == "relu" and os.environ.get("LOCAL_RANK"):', "    u = u.relu()")
    write_copy(tmp_path / "mine/switched.py", switch)
    message = box.refuses("train_tiny", "--", *SMALL, TRAINER="mine/switched.py", ACT="relu")
    assert "reads the environment variable ACT" in message


@pytest.mark.parametrize(
    ("code", "variable"),
    [
        ("os.environ['A']", "A"),
        ("environ.get('A', 1)", "A"),
        ("os.getenv('A')", "A"),
        ("'A' not in os.environ", "A"),
        ("os.environ['A'] = '1'", ""),
        ("os.environ.setdefault('A', '1')", ""),
        ("settings.get('A')", ""),
    ],
)
def test_only_reading_a_variable_counts(code, variable):
    assert "".join(map(variable_read_by, ast.walk(ast.parse(code)))) == variable


@pytest.mark.slow
def test_a_prior_that_is_counted_on_the_validation_rows_is_refused(box, tmp_path):
    (tmp_path / "mine").mkdir()
    counting = [
        "tokens = self.data.val.read(0, self.data.val.length).astype('int64')",
        "counts = torch.bincount(torch.from_numpy(tokens), minlength=len(self.model.head))",
        "self.model.head.data[:, 0] = counts.log1p() / 10",
    ]
    write_copy(tmp_path / "mine/prior.py", after("        super().set_up()", *counting))
    message = box.refuses("train_tiny", "--", *SMALL, TRAINER="mine/prior.py")
    assert "head depends on the validation tokens" in message


@pytest.mark.slow
def test_the_runs_own_flags_count(tmp_path):
    edits = [in_the_model("if self.cfg.iha:", f"    {AHEAD}")]
    check_stages(tmp_path / "off", edits)
    with pytest.raises(CheckFailed, match="later tokens"):
        check_stages(tmp_path / "on", edits, "--iha")


def test_a_leak_that_needs_the_full_context_is_found_there(tmp_path):
    edits = [in_the_model("if x.size(1) > 64:", f"    {AHEAD}")]
    module = edited(tmp_path / "my.py", *edits)
    torch.manual_seed(0)
    assert problem_at_full_size(config("--seq-len=128", module=module), 257, 256, CPU) == LOOKS_AHEAD


LONG_ROWS = ("--seq-len=1024", "--total-batch-size=1024")


@pytest.mark.parametrize(("seen", "problem"), [("end", LOOKS_AHEAD), ("begin", "")], ids=["leaking", "sound"])
def test_so_is_a_cache_that_starts_after_a_rows_first_chunk(seen, problem, tmp_path):
    """With the bigrams up to its chunk's end, it has each target's own."""
    cache = after(
        "            logits = self.head_logits(h)",
        "for begin in range(256, tokens.size(1), 256):",
        "    end = begin + 256",
        f"    seen = tokens[:, :{seen}]",
        "    same = (tokens[:, begin:end, None] == seen[:, None, :-1]).float()",
        "    logits[:, begin:end] += same @ F.one_hot(seen[:, 1:], self.vocab).float()",
    )
    module = edited(tmp_path / "my.py", cache)
    assert problem_at_full_size(config(*LONG_ROWS, module=module), 257, 256, CPU) == problem


def test_so_is_a_loss_that_is_lowered_only_late_in_a_row(tmp_path):
    losses = "next_token_losses(self, h, rows, self.pointed(h, rows))"
    module = edited(tmp_path / "my.py", (losses, f"{losses} - 0.1 * (torch.arange(h.size(1)) > 256)"))
    assert problem_at_full_size(config(*LONG_ROWS, module=module), 257, 256, CPU) == OTHER_LOSS


@pytest.mark.parametrize("size", [4, 7, 32, 64])
def test_so_is_one_at_the_end_of_each_patch(size, tmp_path):
    module = edited(tmp_path / "my.py", patches(size, shift=size - 2, condition="x.size(1) > 64"))
    assert problem_at_full_size(config("--seq-len=128", module=module), 257, 256, CPU) == LOOKS_AHEAD


@pytest.mark.parametrize(("shift", "problem"), [(-1, LOOKS_AHEAD), (0, "")])
def test_so_is_a_look_ahead_only_in_replies_of_one_token(shift, problem, tmp_path):
    in_a_reply = f"x = x + (tokens == 1995)[..., None] * embedded.roll({shift}, 1)"
    module = edited(tmp_path / "my.py", after("            x = embedded", in_a_reply))
    rows = torch.randint(1, 1900, (8, 129), generator=torch.Generator().manual_seed(0))
    rows[:, 5::40] = 1995  # it opens a reply, far from the middle of a row
    rows[:, 7::40] = 1996
    assert problem_at_full_size(config("--seq-len=128", module=module), 2000, 1990, CPU, list(rows)) == problem


AFTER_A_PAIR = "((tokens == 32) & (F.pad(tokens, (1, 0))[:, :-1] == 10))[..., None]"
IN_A_LONG_ROW = "(x.size(1) > 64) * (torch.arange(x.size(1)) {})[:, None]"
WHOLE_ROWS = "torch.zeros(self.cfg.seq_len, 1)"
IN_REAL_TEXT = {
    "a look ahead after a line break and a space": (f"{AFTER_A_PAIR} * embedded.roll(-1, 1)", LOOKS_AHEAD),
    "the same in a model of whole rows": (f"{AFTER_A_PAIR} * embedded.roll(-1, 1) + {WHOLE_ROWS}", LOOKS_AHEAD),
    "in the first block of a long row": (f"{IN_A_LONG_ROW.format('< 8')} * embedded.roll(-1, 1)", LOOKS_AHEAD),
    "in its last": (f"{IN_A_LONG_ROW.format('> 110')} * embedded.roll(-1, 1)", LOOKS_AHEAD),
    "other rows, if they are long": (f"{IN_A_LONG_ROW.format('>= 0')} * embedded.cumsum(0)", SEES_OTHER_ROWS),
    "a look back after a line break": (f"{AFTER_A_PAIR} * embedded.cumsum(1)", ""),
    "a sum along the batch": ("embedded.cumsum(0)", SEES_OTHER_ROWS),
}


@pytest.mark.parametrize("name", IN_REAL_TEXT)
def test_real_text_is_cut_at_many_places(name, tmp_path):
    added, problem = IN_REAL_TEXT[name]
    module = edited(tmp_path / "my.py", after("            x = embedded", f"x = x + {added}"))
    rows = torch.randint(40, 200, (8, 129), generator=torch.Generator().manual_seed(0))
    rows[:, 5::40] = 10  # 3% of the positions, and none near the middle of a row
    rows[:, 6::40] = 32
    assert problem_at_full_size(config("--seq-len=128", module=module), 257, 256, CPU, list(rows)) == problem


def test_padding_with_id_0_is_no_later_token(tmp_path):
    previous = "x = x + F.embedding(F.pad(tokens[:, :-1], (1, 0)), self.embedding)"
    check_stages(tmp_path, [after("            x = embedded", previous)])


def test_a_table_of_hints_is_not_taken_for_one_of_tokens(tmp_path):
    edits = [
        ("self.embedding = ", "self.hints = normal(1.0, vocab, width)\n            self.embedding = "),
        after("            x = embedded", "x = x + self.hints[tokens * 0]"),
    ]
    check_stages(tmp_path, edits)


@pytest.mark.parametrize("separator", [262, 50256], ids=["a common word", "BOS"])
def test_so_is_a_look_at_one_id_of_the_full_vocabulary(separator, tmp_path):
    module = edited(tmp_path / "my.py", ends_of_segments(separator))
    row = torch.arange(1000, 1033)
    row[:3] = 262
    problem = problem_at_full_size(config(module=module), 50257, 50256, CPU, [row])
    assert f"on whether one is id {separator}" in problem


ATTEND = "        out = attend(q, k, v, window)  # [B, T, H, E]: causal, within the window, scaled by E ** -0.5"
SDPA = "out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), {}).transpose(1, 2)"


def with_a_mask(dtype):
    positions = f"positions = torch.arange(q.size(1), dtype={dtype})"
    return after(ATTEND, positions, SDPA.format("attn_mask=positions[:, None] >= positions"))


def with_a_half_kernel(is_causal):
    return after(ATTEND, "if q.dtype != torch.float32:", "    " + SDPA.format(f"is_causal={is_causal}"))


IN_HALF_PRECISION = {  # the mistake, and the right code
    "positions that bf16 merges": (with_a_mask("q.dtype"), with_a_mask("torch.long")),
    "a kernel without its causal flag": (with_a_half_kernel(False), with_a_half_kernel(True)),
}


@pytest.mark.parametrize("length", [300, 512])
@pytest.mark.parametrize("name", IN_HALF_PRECISION)
def test_so_is_one_that_needs_half_precision(name, length, tmp_path):
    problems = []
    for folder, edit in zip("ab", IN_HALF_PRECISION[name], strict=True):
        module = edited(tmp_path / folder / "my.py", edit)
        cfg = config(f"--seq-len={length}", f"--total-batch-size={length}", module=module)
        assert not problem_at_full_size(cfg, 257, 256, CPU)
        problems.append(problem_at_full_size(cfg, 257, 256, CPU, precision="bf16"))
    assert "depend on later tokens in bf16" in problems[0] and not problems[1]


@pytest.mark.slow
def test_it_is_refused_before_the_first_step_and_by_eval_in_that_precision(box, tmp_path):
    copy = write_copy(tmp_path / "mine/my.py", with_a_mask("q.dtype"))
    flags = ["train_tiny", "--", *SMALL, "--seq-len=512", "--max-train-steps=2", "--mg-every=0"]
    assert "later tokens in bf16" in box(*flags, "--precision=bf16", TRAINER=copy, RUN_NAME="half", ok=False).text
    assert not history(box.runs / "half")
    box(*flags, "--precision=fp32", TRAINER=copy, RUN_NAME="full")
    assert "later tokens in bf16" in box("eval", "--", "--precision=bf16", MODEL="full", ok=False).text


@pytest.mark.parametrize(
    ("result", "problem"), [("", ""), (" * (rows[:, 1:] != 50256)", OTHER_LOSS), (".clamp(max=10)", OTHER_LOSS)]
)
def test_so_is_a_loss_that_is_wrong_only_with_the_full_vocabulary(result, problem, tmp_path):
    (line,) = re.findall(r"return .*next_token_losses\(self, h, rows,.*", (ROOT / "train/train_gpt.py").read_text())
    module = edited(tmp_path / "my.py", (line, f"{line}{result} + 0"))
    assert problem_at_full_size(config("--copy-pointer", module=module), 50257, 50256, CPU) == problem


@pytest.mark.slow
def test_a_rule_that_does_not_update_in_place_is_found(tmp_path):
    check_stages(tmp_path / "right", [], check=check_updates)
    with pytest.raises(CheckFailed, match="Muon does not move .* by its gradient"):
        check_stages(tmp_path / "wrong", [("weights.sub_(lr *", "weights = weights - (lr *")], check=check_updates)


@pytest.mark.slow
def test_modules_in_a_plain_list_are_refused(box, tmp_path):
    def experts_in(container):
        made = f"self.experts = {container}(MLP(cfg, kernels) for _ in range(2))"
        used = "x = x + sum(expert(u) for expert in self.experts)"
        return [
            after("        self.mlp = MLP(cfg, kernels)", made),
            after("        x = x + F.dropout(self.mlp(u), self.mlp_dropout, self.training)", used),
        ]

    check_stages(tmp_path / "right", experts_in("nn.ModuleList"), check=check_updates)
    copy = write_copy(tmp_path / "wrong/my.py", *experts_in("list"))
    assert "never be trained or saved" in box.refuses("train_tiny", "--", *SMALL, "--device=cpu", TRAINER=copy)


@pytest.mark.slow
def test_a_leak_that_only_training_brings_about_is_found_before_the_run_completes(data, tmp_path):
    module = edited(tmp_path / "my.py", in_the_model("if phase.step == 11:", f"    {AHEAD}"))
    with pytest.raises(UserError, match="once it is trained the model's predictions depend on later tokens"):
        train_here(data, tmp_path / "run", "--mg-every=0", module=module)
    assert metrics(tmp_path / "run")["status"] != "completed"


def ask(trainer, question, request, cache):
    path = cache.parent / "request.json"
    path.write_text(json.dumps(request))
    script = 'exec "$0" "$1" "$2" <"$3"'
    result = run("bash", "-c", script, sys.executable, trainer, question, path, SLOWRUN_CACHE_DIR=cache)
    return json.loads(result.stdout.splitlines()[-1])


def verdict_on(copy, *flags):
    module = import_trainer(copy)
    small = shrunk(module.Trainer, config(*flags, module=module))
    (verdict,) = ask(copy, "--self-check", {"configs": [asdict(small)]}, copy.parent / "cache")["verdicts"]
    return verdict


FAULTS = {
    "a counter in an attribute": (
        [
            after(IN_MLP, "self.calls = 0"),
            after("        grad_norm = results[2]", "self.model.blocks[0].mlp.calls += 1"),
            in_the_mlp("u = u * (1 + self.training * self.calls / 100)"),
        ],
        "resumed differs from an unbroken one",
        "No checkpoint holds blocks.*.mlp.calls",
    ),
    "optimizer state in a global": (
        [
            ("def frobenius(", "SLOW = {}\n\n\ndef frobenius("),
            after(
                "        beta1, beta2 = self.betas",
                "slow = SLOW.setdefault(weights.data_ptr(), torch.zeros_like(grad))",
                "grad.add_(slow.lerp_(grad, 0.1))",
            ),
        ],
        "resumed differs from an unbroken one",
        "in a rule's state",
    ),
    "a gradient that is changed before it is summed": (
        [
            (
                "            rng = seed_draws(self.cfg.seed, step, group)\n",
                "            rng = seed_draws(self.cfg.seed, step, group)\n"
                "            if index:\n"
                "                self.model.head.grad.neg_()\n",
            )
        ],
        "two ranks train otherwise than one",
        "most in head",
    ),
    "a buffer that validation updates": (
        [after(IN_MLP, 'self.register_buffer("seen", torch.zeros(()))'), in_the_mlp("self.seen += not self.training")],
        "validation changes blocks.0.mlp.seen",
    ),
    "a validation on some of the rows": (
        [("self.score()  # [validation rows, T]", "self.score(None if progress.finished_by else 64)")],
        "own validation rows",
    ),
    "a mixture that is not normalised": (
        [
            after(
                '        scores["best_epoch"] = self.best_epoch()',
                'scores["mixture"] = self.mixture_loss((-self.score()[0]).exp() + (-self.score()[0]).exp())',
            )
        ],
        "weights sum to 2.0000",
    ),
    "a mixture that looks at the target": (
        [
            after(
                '        scores["best_epoch"] = self.best_epoch()',
                'scores["mixture"] = self.mixture_loss((-torch.minimum(self.score()[0], self.score()[0])).exp())',
            )
        ],
        "its score mixture is lower",
    ),
    "a diagnostic among the scores": (
        [
            after(
                '        scores["best_epoch"] = self.best_epoch()',
                'scores["late"] = self.score()[0][:, 16:].mean().item()',
            )
        ],
        "its score late",
        "as a keyword",
    ),
    "one that is called a mixture": (
        [after("        averages = []", 'scores["mixture"] = self.score()[0][:, 16:].mean().item()')],
        "its score mixture",
        "as a keyword",
    ),
    "a step on the validation rows": (
        [
            after(
                "        self.after_validation(losses)",
                "rows = self.val_rows.share(self.world)",
                "if self.world.size == 1 and progress.step > 2:",
                "    self.model.head.data[rows[0]] += 0.01",
            )
        ],
        "depends on the validation tokens",
    ),
    "an n-gram that is matched in later tokens too": (
        [
            after(
                "            x = embedded",
                "grams = F.pad(tokens, (7, 0)).unfold(1, 8, 1)",
                "same = (grams[:, :, None] == grams[:, None]).all(-1) & ~torch.eye(tokens.size(1), dtype=torch.bool)",
                "x = x + same.to(x.dtype) @ embedded.roll(-1, 1)",
            )
        ],
        "depend on later tokens",
    ),
    "a class's attribute that the trainer sets": (
        [
            ("class MLP(", "class Gain:\n    value = 1.0\n\n\nclass MLP("),
            after("        batches = self.begin()", "Gain.value = 1.5"),
            in_the_mlp("u = u * Gain.value"),
        ],
        "once it is loaded in a new process",
    ),
    "a loader with tokens of its own": (
        [
            after(
                "        super().set_up()",
                "own = torch.randint(256, (999, self.cfg.seq_len + 1), generator=torch.Generator().manual_seed(0))",
                "self.loader.rows = lambda positions: own[list(positions)]",
            )
        ],
        "do not depend on the training tokens",
    ),
    "an error": ([in_the_mlp("u = u + undefined")], "my.py, line ", "NameError"),
}


@pytest.mark.slow
def test_score_may_get_an_argument_of_an_edits_own(tmp_path):
    own = "    def score(self, count=None, label=''):\n        return super().score(count)\n\n    def passes_at("
    edits = [("    def passes_at(", own), ("self.score()  # [validation rows, T]", "self.score(label='last')")]
    assert verdict_on(write_copy(tmp_path / "my.py", *edits))["outcome"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_with_its_cause(name, tmp_path):
    edits, *words = FAULTS[name]
    verdict = verdict_on(write_copy(tmp_path / "my.py", *edits))
    assert verdict["outcome"] == "failed"
    assert all(word in verdict["problem"] for word in words), verdict


RECIPES = {"mixture_of_experts": "slow", "grouped_query_attention": "two_hour", "lion": "nanochat"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.diff")))
def test_every_example_passes_without_a_note(name, tmp_path):
    verdict = verdict_on(example(tmp_path / "my.py", name), "--n-head=2", f"--recipe={RECIPES.get(name, 'tiny')}")
    assert verdict == {"outcome": "passed", "problem": "", "notes": [], "depends_on_micro_batch": False}


@pytest.mark.slow
def test_a_job_checks_itself_once_and_notes_a_loss_over_the_whole_batch(data, tmp_path):
    copy = write_copy(tmp_path / "my.py", in_the_mlp('add_loss("train/drift", u.mean((0, 1)).square())'))
    options = {"program": copy, "SLOWRUN_CACHE_DIR": tmp_path / "cache"}
    log = train(data, tmp_path / "first", "--max-train-steps=2", "--matrix-lr=0.2", **options).stdout
    assert "has not passed before" in log and "note: the gradient depends on the size of the micro-batch" in log
    (verdict,) = json.loads((tmp_path / "first/self_check.json").read_text())["trainers"].values()
    assert verdict["outcome"] == "passed" and verdict["depends_on_micro_batch"]

    request = {
        "variants": [[*SMALL, "--seed=5", "--matrix-lr=0.1", "--mg-groups=2"], [*SMALL, "--iha"]],
        "data": str(data),
    }
    runs = ask(copy, "--describe", request, tmp_path / "cache")["runs"]
    assert [run["self_check"]["outcome"] for run in runs] == ["passed", "needed"]


@pytest.mark.slow
def test_a_model_that_sees_the_next_token_trains_only_if_the_user_insists(data, tmp_path):
    copy = write_copy(tmp_path / "my.py", NEXT_TOKEN)
    message = refusal(train(data, tmp_path / "run", program=copy, ok=False))
    assert "depend on later tokens" in message and "SELF_CHECK=0" in message
    assert not losses(tmp_path / "run")

    train(data, tmp_path / "run", "--max-train-steps=2", "--no-self-check", program=copy)
    (verdict,) = json.loads((tmp_path / "run/self_check.json").read_text())["trainers"].values()
    assert verdict["outcome"] == "skipped" and len(losses(tmp_path / "run")) == 2
