"""An edited trainer's result is what its saved weights score, or a true mixture of its validations."""

import math
import time

import numpy as np
import pytest
from support import ROOT, SMALL, metrics
from support.trained import train_here
from support.trainers import after, edited, write_copy

pytestmark = pytest.mark.slow

NANOCHAT = ROOT / "train/train_nanochat.py"
SIZES = ["--depth=2", "--head-dim=32", "--seq-len=32", "--packing=contiguous", "--total-batch-size=512"]
FLAGS = [*SIZES, "--num-iterations=60", "--lr-multiplier=8", "--eval-every=10", "--device=cpu"]

IN_THE_MODEL = "        self.phase = Phase()  # the one that loaded weights were saved in"
IN_A_STEP = "        progress.step += 1"
IN_A_VALIDATION = "        progress.bits_per_byte = bits"
LAST = 'FinalWeights("last", self.progress.bits_per_byte, self.host_weights())'


def finishing(*lines, scores='{"last": loss}'):
    indented = "".join(f"        {line}\n" for line in lines)
    return f'        self.complete({{"last": loss}}, {LAST})', f"{indented}        self.complete({scores}, {LAST})"


def keeping(*lines):
    body = "".join(f"        {line}\n" for line in ("super().set_up()", *lines))
    return "    def loop(self)", f"    def set_up(self):\n{body}\n    def loop(self)"


def shifting(first_step, make="self.shift = 0.0", ramp="self.model.shift = share"):
    """A causal edit, whose strength the trainer ramps up."""
    return [
        after(IN_THE_MODEL, make),
        after("            x = embedded", "x = x + self.shift * F.pad(embedded[:, :-1], (0, 0, 1, 0))"),
        after(IN_A_STEP, f"share = min(1.0, max(0.0, (progress.step - {first_step}) / 5))", ramp),
    ]


def mixing(is_member, count="self.progress.averaged", part=""):
    return [
        keeping('self.kept["sum"] = torch.zeros(len(self.val_rows), self.cfg.seq_len)'),
        after(
            IN_A_VALIDATION,
            f"if {is_member}:",
            '    self.kept["sum"] += (-losses).exp()',
            "    progress.averaged += 1",
        ),
        finishing(
            f'mixed = self.mixture_loss(self.kept["sum"]{part} / {count})', scores='{"last": loss, "mixture": mixed}'
        ),
    ]


def stepping_on_validation(*undoing, rows="self.val_rows.take(self.engine.my_rows(total, phase))"):
    """Too seldom for the self-check's small run."""
    lines = [
        "before = {name: x.clone() for name, x in self.model.state_dict().items()}",
        f"held = {rows}",
        "self.engine.step(held, total, phase, progress.step)",
        *undoing,
    ]
    return [after(IN_A_STEP, "if progress.step % 25 == 0:", *(f"    {line}" for line in lines))]


def mixing_by_id(share):
    """`share` is one member's, from how often training has each target's id."""
    train = "torch.tensor(self.data.train.read(0, self.data.train.length).astype(int))"
    return [
        keeping(f"self.counts = {train}.bincount(minlength=257)"),
        after(IN_A_VALIDATION, "self.kept['members'][len(progress.validations) % 2] = (-losses).exp()"),
        after("        super().set_up()", "self.kept['members'] = torch.ones(2, len(self.val_rows), self.cfg.seq_len)"),
        finishing(
            "counts = self.counts[self.val_rows.take(range(len(self.val_rows)))[:, 1:]]",
            f"mixed = self.mixture_loss(torch.lerp(*self.kept['members'], {share}))",
            scores='{"last": loss, "blend": mixed}',
        ),
    ]


def mixing_online(evidence):
    """Each member is weighted by how well it has done on the row."""
    return [
        keeping('self.kept["members"] = torch.ones(2, len(self.val_rows), self.cfg.seq_len)'),
        after(IN_A_VALIDATION, 'self.kept["members"][len(progress.validations) % 2] = (-losses).exp()'),
        finishing(
            'p = self.kept["members"]',
            f"mixed = self.mixture_loss((({evidence}).softmax(0) * p).sum(0))",
            scores='{"last": loss, "mixture": mixed}',
        ),
    ]


def switched_on_at_the_end(ahead, switch, context=0):
    """A feature for the last score alone, which looks so many positions ahead once rows are longer than `context`."""
    make, turn_on, turn_off = switch
    feature = f"x = x + 0.1 * self.boost * F.pad(embedded, (0, 0, 1, 1)).narrow(1, 1 + {ahead}, x.size(1))"
    return [
        after(IN_THE_MODEL, make),
        after("            x = embedded", f"if x.size(1) > {context}:", f"    {feature}"),
        finishing(
            "plain, _ = self.score()",
            turn_on,
            "boosted, _ = self.score()",
            turn_off,
            "mixed = self.mixture_loss(((-plain).exp() + (-boosted).exp()) / 2)",
            scores='{"last": loss, "mixture": mixed}',
        ),
    ]


IN_PLACE = ("self.model.boost.fill_(1)", "self.model.boost.zero_()")
SWITCHES = {
    "an attribute": ("self.boost = 0.0", "self.model.boost = 1.0", "self.model.boost = 0.0"),
    "a buffer": ('self.register_buffer("boost", torch.zeros(()))', *IN_PLACE),
    "a buffer that is not saved": ('self.register_buffer("boost", torch.zeros(()), persistent=False)', *IN_PLACE),
    "a class's attribute": ("GPT.boost = getattr(GPT, 'boost', 0.0)", "GPT.boost = 1.0", "GPT.boost = 0.0"),
}


def with_a_prior(tokens):
    """A count of these tokens, in a plain attribute, is a member of a mixture."""
    return [
        after(IN_THE_MODEL, "self.prior = None"),
        after("            x = embedded", "x = x if self.prior is None else x + self.prior[tokens, None]"),
        finishing(
            f"self.model.prior = torch.tensor({tokens}.read(0, 256).astype(int)).bincount(minlength=257) / 100",
            "counted, _ = self.score()",
            "self.model.prior = None",
            "mixed = self.mixture_loss(((-self.score()[0]).exp() + (-counted).exp()) / 2)",
            scores='{"last": loss, "mixture": mixed}',
        ),
    ]


def masking(splits):
    return [
        after(IN_THE_MODEL, 'self.register_buffer("unused", torch.zeros(self.vocab))'),
        keeping(
            "self.model.unused[256:] = 1",
            f"for split in [{splits}]:",
            "    self.model.unused[split.read(0, split.length).astype(int)] = 0",
        ),
    ]


ON_TRAINING_TOKENS = "self.data.val = self.data.train"
WITH_A_TRAINING_LOSS = after(
    IN_A_VALIDATION,
    "val = self.data.val",
    ON_TRAINING_TOKENS,
    "losses, _ = self.score()",
    "self.data.val = val",
    "log('gap', loss - losses.mean())",
)
ONE_BATCH = "self.my_batch(0), len(self.schedule.rows(0)), self.schedule.at(0), 0"
IN_THE_LOOP = "                row = self.train_step(batches)"
TIMED = "        return row | self.time_step(time.perf_counter() - start, total * cfg.seq_len, row)"
LOOKING = "                self.model(self.my_batch(0)[:, :-1], self.schedule.at(0)), WAITS.append(1000)"
OWN_STEP = "torch.optim.SGD([self.model.head], lr=0).step()"
SLOW_SAVE = "setattr(self, 'about', lambda: WAITS.append(5000) or Trainer.about(self)), self.save()"
CLOCKED = {  # an edit, and the passes of its two steps
    "no edit": (after(IN_THE_LOOP, "pass"), 2),
    "a step after each": (after(IN_THE_LOOP, f"self.engine.step({ONE_BATCH})"), 4),
    "gradients after each": (after(IN_THE_LOOP, f"self.engine.sum_gradients({ONE_BATCH})"), 4),
    "a step within each": (after("        start = time.perf_counter()", f"self.engine.step({ONE_BATCH})"), 4),
    "a first stage": (("batches = self.begin()", f"self.engine.step({ONE_BATCH})\n        batches = self.begin()"), 3),
    "a teacher": (
        after("        super().set_up()", f"Engine(self.cfg, 257, self.model.kernels, self.world).step({ONE_BATCH})"),
        3,
    ),
    "a choice of rows before each": ((IN_THE_LOOP, f"{LOOKING}\n{IN_THE_LOOP}"), 4),
    "a second model's choice of them": ((IN_THE_LOOP, f"                WAITS.append(1000)\n{IN_THE_LOOP}"), 4),
    "a choice by a model that has just been trained": (
        (IN_THE_LOOP, f"{LOOKING}, {OWN_STEP}, WAITS.append(1000)\n{IN_THE_LOOP}"),
        6,
    ),
    "a step and a slow save before each": (
        (IN_THE_LOOP, f"                self.engine.step({ONE_BATCH}), {SLOW_SAVE}\n{IN_THE_LOOP}"),
        4,
    ),
    "an optimizer of its own in set_up": (after("        super().set_up()", f"{LOOKING.strip()}, {OWN_STEP}"), 3),
    "and in finish": (
        after('        scores = {"last": progress.validations[-1][1]}', f"{LOOKING.strip()}, {OWN_STEP}"),
        3,
    ),
    "a slow save": (
        after("    engine_class = Engine", "def about(self): return WAITS.append(1000) or super().about()"),
        2,
    ),
    "a look at the model after each": ((IN_THE_LOOP, f"{IN_THE_LOOP}\n{LOOKING}"), 2),
    "an optimizer of its own after each": ((IN_THE_LOOP, f"{IN_THE_LOOP}\n{LOOKING}, {OWN_STEP}"), 4),
    "a diagnostic off the clock": ((TIMED, f"        start += 5000\n        WAITS.append(5000)\n{TIMED}"), 2),
}


@pytest.mark.parametrize("name", CLOCKED)
def test_each_pass_of_the_engine_is_on_the_clock_once(name, data, tmp_path, monkeypatch):
    edit, passes = CLOCKED[name]
    in_backward = "        if not self.count_groups(total, phase):"
    module = edited(tmp_path / "my.py", edit, (in_backward, f"        WAITS.append(1000)\n{in_backward}"))
    module.WAITS = []  # seconds by which the clock is put forward
    real_clock = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + sum(module.WAITS))
    flags = ["--max-train-steps=2", "--mg-every=0", "--checkpoint-every=1", "--no-self-check"]
    run = train_here(data, tmp_path / "run", *flags, module=module)
    assert round(metrics(run)["train_seconds"] / 1000) == passes


SECOND_HALF = "progress.step > self.schedule.steps // 2"
BOTH = '{"last": loss, "other": losses.double().mean().item()}'
BY_BUCKET = "0.5 + 0.1 * (counts > 300)"
NOT_FIXED = "with one fixed weight for each"
AT_SUBMISSION = {
    "a ramp in a plain attribute": (shifting(0), "No checkpoint holds shift"),
    "other weights than those that were scored": (
        [finishing("self.model.head.data *= 1.5")],
        "Save the very weights that were scored",
    ),
    "a step on the validation rows that is undone after the score": (
        [
            finishing(
                "before = self.model.head.data.clone()",
                "self.model.head.data[self.val_rows.take([0])[0]] += 1e-6",
                "losses, _ = self.score()",
                "self.model.head.data.copy_(before)",
                scores='{"last": loss}',
            )
        ],
        "depends on the validation tokens",
    ),
    "weights that have seen the target": (mixing_online("p.log().cumsum(-1)"), NOT_FIXED),
    "or a window around it": (
        mixing_online("5 * F.avg_pool1d(p.log(), 5, stride=1, padding=2)"),
        NOT_FIXED,
    ),
    "or its whole row": (mixing_online("p.log().sum(-1, keepdim=True)"), NOT_FIXED),
    "weights by the target's id": (mixing_by_id("1 / (2 + counts)"), NOT_FIXED),
    "a leak that is switched on for a last score": (
        switched_on_at_the_end(1, SWITCHES["an attribute"]),
        "in one of its final scores",
    ),
    "a module that is added for one": (
        [finishing("self.model.more = nn.Linear(1, 1)", "self.score()", "del self.model.more")],
        "more.bias was added",
    ),
    "a member that is counted on the validation tokens": (with_a_prior("self.data.val"), "its prediction depends on"),
    "a mask of the ids that neither split has, which spares the bytes": (
        masking("self.data.train, self.data.val"),
        "its unused depends on the validation tokens",
    ),
    "a count of the training files, whose end may be held out": (
        [
            after(IN_THE_MODEL, 'self.register_buffer("counts", torch.zeros(self.vocab))'),
            keeping(
                'tokens = __import__("numpy").load(self.data.files["train"][0].name).astype(int)',
                "self.model.counts += torch.tensor(tokens).bincount(minlength=self.data.vocab)",
            ),
        ],
        "its counts depends on the end of the training files",
    ),
    "validations on the training tokens": (
        [("        batches = self.begin()", f"        batches = self.begin()\n        {ON_TRAINING_TOKENS}")],
        "the run's own validation rows",
    ),
    "a last score on them": ([finishing(ON_TRAINING_TOKENS, "loss = self.score()[0].mean().item()")], "val back"),
    "a mixture of training losses": ([*mixing(SECOND_HALF), WITH_A_TRAINING_LOSS], NOT_FIXED),
    "an epsilon in a mixture": (mixing(SECOND_HALF, count="self.progress.averaged + 1e-6"), "add no epsilon"),
    "a mixture that the small run has no member of": (mixing("progress.step >= 40"), "Config.for_the_self_check"),
}
IN_THE_RUN = {  # the self-check's small run shows none of these
    "a ramp that begins late": (shifting(30), "must be a buffer"),
    "a class's attribute that is first set late": (
        shifting(30, make="GPT.shift = getattr(GPT, 'shift', 0.0)", ramp="GPT.shift = share"),
        "no plain attribute or global is saved",
    ),
    "a step on validation rows now and then": (stepping_on_validation(), "takes steps on validation rows"),
    "and on rows that it cuts from the validation tokens itself": (
        stepping_on_validation(rows="torch.tensor(self.data.val.read(5, 5 + 33 * total).astype(int)).view(total, 33)"),
        "takes steps on validation rows",
    ),
    "a switch for the last score alone": (
        [
            after(IN_THE_MODEL, "self.bonus = 0.0"),
            ("phase), rows)\n", "phase), rows) - self.bonus\n"),
            finishing(
                "self.model.bonus = 0.5 * (self.progress.step > 30)",
                "losses, _ = self.score()",
                "self.model.bonus = 0.0",
                scores=BOTH,
            ),
        ],
        "the validation loss is not the cross-entropy",
    ),
    "worse weights than those of the lowest score": (
        [
            finishing(
                "self.model.head.data *= 1 - 0.5 * (self.progress.step > 30)",
                "worse = self.score()[0].double().mean().item()",
                scores='{"last": worse, "other": loss}',
            )
        ],
        "its score other is the lowest, but it saves the weights of last",
    ),
    "a mixture with a member too many": (
        mixing(SECOND_HALF, count="(self.progress.averaged - (self.progress.step > 30))"),
        "weights sum to 1.5000, and not to 1",
    ),
    "weights for a class of targets that only real data has": (mixing_by_id(BY_BUCKET), NOT_FIXED),
    "a mixture of the first rows": (mixing(SECOND_HALF, part="[:8]"), "its mixture has 256 probabilities"),
    "bits per byte of its own": (
        [(IN_A_VALIDATION, f"{IN_A_VALIDATION} and bits * (1 - 0.1 * (progress.step > 30))")],
        "bits per byte, and it reports",
    ),
}


@pytest.fixture
def submit(box, data, tmp_path):
    def submit(edits, *flags, **settings):
        copy = write_copy(tmp_path / "my.py", *edits, original=NANOCHAT)
        return box("train_nanochat", "--", *FLAGS, *flags, TRAINER=copy, DATA_DIR=data, RUN_NAME="run", **settings)

    return submit


@pytest.mark.parametrize("fault", AT_SUBMISSION)
def test_a_fault_that_shows_at_a_small_size_is_not_queued(fault, box, submit):
    edits, message = AT_SUBMISSION[fault]
    assert message in submit(edits, ok=False).stderr
    assert not (box.runs / "run").exists()


@pytest.mark.parametrize("fault", IN_THE_RUN)
def test_any_other_is_not_verified(fault, box, submit):
    edits, message = IN_THE_RUN[fault]
    submit(edits, ok=False)
    assert message in box("verify", "run", ok=False).stdout


@pytest.mark.parametrize(
    ("mixed", "flags"), [("each.topk(2, dim=0).values.mean(0)", []), ("each.amax(0)", ["--average-epochs=2"])]
)
def test_a_choice_among_members_is_tried_however_few_the_recipe_has(mixed, flags, box, data, tmp_path):
    members = "torch.zeros(len(self.schedule.averaged), len(self.val_rows), self.cfg.seq_len)"
    copy = write_copy(
        tmp_path / "my.py",
        after("        super().set_up()", f'self.kept["each"] = {members}'),
        after(
            "            probabilities = (-losses).exp()", 'self.kept["each"][progress.averaged - 1] = probabilities'
        ),
        ("self.mixture_loss(self.kept[name])", f"self.mixture_loss({mixed})".replace("each", 'self.kept["each"]')),
    )
    assert NOT_FIXED in box.refuses("train_slow", "--", *SMALL, *flags, TRAINER=copy, DATA_DIR=data)


def test_an_error_that_fades_with_more_members_is_found_in_a_run_with_few(box, data, tmp_path):
    copy = write_copy(
        tmp_path / "my.py",
        ('self.kept["recent"].lerp_(probabilities, share)', 'self.kept["recent"].lerp_(probabilities, 0.8)'),
        ("(self.kept[name])", '(self.kept[name] / (1 - (name == "recent") * 0.2 ** (progress.averaged - 1)))'),
    )
    box("train_slow", "--", *SMALL, "--average-epochs=2", TRAINER=copy, DATA_DIR=data, RUN_NAME="run", ok=False)
    assert "weights sum to 1.2000" in box("verify", "run", ok=False).stdout


def test_a_mixture_that_is_refused_at_the_end_costs_no_training(box, submit):
    submit(mixing_by_id(BY_BUCKET), ok=False)
    trainer = box.runs / "run/trainer.py"
    trainer.write_text(trainer.read_text().replace(BY_BUCKET, "0.5"))
    assert "resumed from step 60" in box("resume", "run").text
    box("verify", "run")
    result = metrics(box.runs / "run")
    members = [loss for _, loss in result["validations"][-2:]]
    assert min(members) - 0.03 < result["scores"]["blend"] < sum(members) / 2


def test_eval_gives_no_other_mixture_under_the_name_of_an_edits(box, data, tmp_path):
    first_only = ("share = 2 / (progress.averaged + 1)", "share = float(progress.averaged == 1)")
    copy = write_copy(tmp_path / "my.py", first_only)
    box(
        "train_slow", "--", *SMALL, "--num-epochs=3", "--average-epochs=11", TRAINER=copy, DATA_DIR=data, RUN_NAME="run"
    )
    box("eval", "--", "--mixture=equal", MODEL="run")
    assert "other members or weights" in box("eval", "--", "--mixture=recent", MODEL="run", ok=False).text


def test_a_mean_of_log_probabilities_is_no_mixture(box, data, tmp_path):
    in_logs = ("probabilities = (-losses).exp()", "probabilities = -losses")
    copy = write_copy(tmp_path / "my.py", in_logs, ("(self.kept[name])", "(self.kept[name].exp())"))
    assert NOT_FIXED in box.refuses("train_slow", "--", *SMALL, TRAINER=copy, DATA_DIR=data)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_leak_in_a_last_score_is_found_at_the_full_size_and_can_be_fixed(switch, box, submit):
    submit(switched_on_at_the_end(1, SWITCHES[switch], context=64), "--seq-len=128", ok=False)
    assert "predictions depend on later tokens" in box("verify", "run", ok=False).stdout
    trainer = box.runs / "run/trainer.py"
    trainer.write_text(trainer.read_text().replace("narrow(1, 1 + 1,", "narrow(1, 1 + -1,"))
    assert "resumed from step 60" in box("resume", "run").text
    box("verify", "run")


def test_a_ramp_in_a_buffer_is_verified_on_two_ranks(box, submit):
    submit(shifting(30, 'self.register_buffer("shift", torch.zeros(()))', "self.model.shift.fill_(share)"), NUM_GPUS=2)
    assert metrics(box.runs / "run")["hardware"] == [["cpu", 2]]
    box("verify", "run")


def test_a_sum_of_probabilities_restarts_with_its_count(box, submit):
    submit(mixing(SECOND_HALF), "--keep-checkpoints-at=40")
    box("fork", "run", "--step=40", "--", "--final-lr-frac=0.1", RUN_NAME="fork")
    fork = metrics(box.runs / "fork")
    members = [loss for step, loss in fork["validations"] if step > 40]
    assert min(members) - 0.03 < fork["scores"]["mixture"] <= math.fsum(members) / len(members)


def test_weights_of_an_unchecked_edit_stay_unverified_through_fine_tunings(box, submit, data):
    submit(stepping_on_validation(), SELF_CHECK=0)
    short = ["--", "--num-iterations=20"]
    box("train_nanochat", *short, INIT_FROM="run", TRAINER=NANOCHAT, DATA_DIR=data, RUN_NAME="first")
    box("train_nanochat", *short, INIT_FROM="first", DATA_DIR=data, RUN_NAME="second")
    for name in ("first", "second"):
        assert "train its source again" in box("verify", name, ok=False).stdout


def test_no_later_pass_vouches_for_unchecked_steps(box, submit):
    harmless = [after(IN_A_STEP, "progress.step *= 1")]
    submit(harmless, "--keep-checkpoints-at=10", "--target-loss=9", SELF_CHECK=0)
    box("resume", "run", "--", "--target-loss=0", SELF_CHECK=1)
    box("fork", "run", "--step=10", "--", "--final-lr-frac=0.1", RUN_NAME="fork", SELF_CHECK=1)
    for name in ("run", "fork"):
        assert "the self-check was skipped" in box("verify", name, ok=False).stdout


def test_a_pass_with_an_idea_switched_off_does_not_cover_it(box, submit):
    flag = (
        "    logit_cap: float = ",
        '    model_share: float = opt(1.0, "of the logits")\n    logit_cap: float = ',
    )
    edits = [flag, *with_a_prior("(self.data.val if self.cfg.model_share < 1 else self.data.train)")]
    assert "its prediction depends on" in submit(edits, SWEEP="model-share=1.0,0.5", ok=False).stderr


def test_a_fork_goes_by_its_own_limit(box, data):
    box("train_nanochat", "--", *FLAGS, "--target-loss=9", "--keep-checkpoints-at=10", DATA_DIR=data, RUN_NAME="run")
    box("resume", "run", "--", "--target-loss=0")
    fork = ["fork", "run", "--step=10", "--", "--final-lr-frac=0.1"]
    assert "would finish the fork at once" in box.refuses(*fork, "--target-loss=8")
    box(*fork, RUN_NAME="fork")
    assert metrics(box.runs / "fork")["steps_completed"] == 60


GRADIENT_DIAGNOSTIC = [
    keeping("self.engine.probe = self.val_rows.take(range(4))"),
    after(
        "        # From here on each parameter has the whole step's gradient, so this is the place to log or clip it.",
        'if step % 7 == 0 and hasattr(self, "probe"):',
        "    kept = {p: p.grad.clone() for p in self.model.parameters() if p.grad is not None}",
        "    self.sum_gradients(self.probe[self.world.rank :: self.world.size], 4, phase, step)",
        "    for p, gradient in kept.items():",
        "        p.grad.copy_(gradient)",
    ),
    ("class MLP(", 'torch.library.define("mine::cap", "(Tensor x) -> Tensor")\n\n\nclass MLP('),
]
CORRECT = {
    "a mask from the training tokens, and a look at a validation row": [
        *masking("self.data.train"),
        after(IN_A_VALIDATION, "self.val_rows.take([0])"),
    ],
    "a member that is counted on the training tokens": with_a_prior("self.data.train"),
    "a training loss beside a mixture": [WITH_A_TRAINING_LOSS, *mixing(SECOND_HALF)],
    "a causal feature for a last score": switched_on_at_the_end(-1, SWITCHES["an attribute"]),
    "uneven weights, and a step that is undone": [
        *mixing_by_id("0.3"),
        *stepping_on_validation("self.model.load_state_dict(before)"),
    ],
    "a look at the validation gradient, and an operator of its own": GRADIENT_DIAGNOSTIC,
}


@pytest.mark.parametrize("edit", CORRECT)
def test_the_correct_forms_of_those_ideas_are_verified(edit, submit, box):
    submit(CORRECT[edit])
    assert "is verified" in box("verify", "run").stdout


def test_ids_that_are_remapped_in_place_would_be_the_targets_too(box, tmp_path):
    """The small check has no id that this changes."""
    np.random.default_rng(0).integers(1000, size=20_000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    embedding = "    def embed(self, tokens: Tensor) -> Tensor:\n"
    copy = write_copy(tmp_path / "my.py", (embedding, f"{embedding}        tokens %= 500\n"), original=NANOCHAT)
    result = box("train_nanochat", "--", *FLAGS, "--vocab-size=1000", TRAINER=copy, DATA_DIR=tmp_path, ok=False)
    assert result.returncode and "changes its input tokens in place" in result.text
