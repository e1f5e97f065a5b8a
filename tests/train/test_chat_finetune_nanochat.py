"""Fine-tuning a model of train_nanochat.py: nanochat's recipe, without the four faults of its script."""

import shutil
import sys

import pytest
import torch
from support import ROOT, free_port, history, losses, metrics, run
from support.fine_tuned import fine_tune_here, fine_tuning_of
from support.token_sets import CHAT_TOKENS, noisy_conversations, open_set, write_conversations, write_set
from support.trained import run_here
from support.trainers import world_for, write_copy

import train_nanochat as nanochat
from harness.describe import preview
from harness.files import read_tensors
from harness.flags import parse_config

TINY = ["--depth=2", "--aspect-ratio=16", "--head-dim=16", "--seq-len=32", "--total-batch-size=256"]
WHOLE_EPOCH = "--max-train-steps=0"


@pytest.fixture(scope="module")
def source(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "base"
    flags = ["--num-iterations=5", "--warmup-steps=2", "--eval-tokens=256", "--wandb-project=", "--lr-multiplier=2"]
    cfg, _ = parse_config([*TINY, *flags, f"--input-bin={data}", f"--run-dir={folder}"], nanochat.Config)
    return run_here(nanochat.Trainer(cfg, world_for(nanochat)))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_conversations(
        tmp_path_factory.mktemp("chats") / "chats", noisy_conversations(70, 1), noisy_conversations(8, 2)
    )


@pytest.fixture(scope="module")
def tuned(source, chats):
    return fine_tune_here(source, chats, source.with_name("tuned"), WHOLE_EPOCH)


@pytest.mark.slow
def test_the_rates_and_schedules_are_nanochats(source):
    with fine_tuning_of(f"--init-from={source}") as (module, program, cfg):
        schedule = program.schedule_class(cfg, 8 * 1000, 0)
        rules = module.update_rules(cfg, torch.float32)
    assert schedule.steps == 1000  # one epoch
    assert schedule.validations == [200, 400, 600, 800, 1000]

    phases = [schedule.at(step) for step in range(1000)]
    assert [phase.lr for phase in phases] == pytest.approx([0.8 * min(1, 2 * (1 - t / 1000)) for t in range(1000)])
    assert [phase.momentum for phase in phases] == pytest.approx([0.85 + 0.1 * min(1, t / 300) for t in range(1000)])
    assert {phase.weight_decay for phase in phases} == {0}
    # The source's --lr-multiplier of 2 is inherited, and its factor for the batch is not.
    assert rules["wq"].lr == pytest.approx(2 * 0.02)
    assert (rules["head"].lr, rules["head"].weight_decay) == pytest.approx((2 * 0.008 * (768 / 32) ** 0.5, 0.01))


@pytest.mark.slow
def test_num_iterations_counts_steps_and_not_micro_batches(source, chats, tuned, tmp_path):
    folder = fine_tune_here(source, chats, tmp_path / "run", "--num-iterations=3", "--device-batch-size=2")
    assert (metrics(folder)["steps_completed"], metrics(folder)["tokens_seen"]) == (3, 3 * 256)
    assert losses(folder)[:2] == pytest.approx(losses(tuned)[:2], abs=1e-5)


@pytest.mark.slow
def test_conversations_longer_than_the_context_leave_no_row_without_targets(source, tmp_path):
    """There are more of them than the packer's buffer holds."""
    too_long = [each for each in noisy_conversations(600, 3, longest_reply=200) if len(each) > 33]
    chats = write_conversations(tmp_path / "chats", too_long[:104], too_long[104:108])
    folder = fine_tune_here(source, chats, tmp_path / "run", WHOLE_EPOCH, "--allow-bad-data")  # all replies are alike
    assert metrics(folder)["steps_completed"] == 104 // 8
    assert min(losses(folder)) > 0


def test_conversations_of_a_larger_tokenizer_are_refused_with_the_one_to_use(source, tmp_path):
    """That is what a user gets who leaves TOKENIZER out, as its default is gpt2."""
    special_tokens = {name: token + 50_000 for name, token in CHAT_TOKENS.items()}
    conversations = [[token + 50_000 for token in each] for each in noisy_conversations(70, 1)]
    gpt2 = {"tokenizer": "gpt2", "bos_id": 50_256, "vocab_size": 50_265, "base_vocab_size": 50_257}
    chats = write_set(
        tmp_path / "chats", conversations, conversations, content="conversations", special_tokens=special_tokens, **gpt2
    )
    flags = [f"--init-from={source}", f"--input-bin={chats}", f"--run-dir={tmp_path / 'run'}"]
    advice = r"holds gpt2 tokens \(50265\): prepare it .* TOKENIZER=bytes"
    with fine_tuning_of(*flags) as (module, program, cfg), pytest.raises(module.UserError, match=advice):
        program.check_data(cfg, program.open_data(cfg))


def test_the_preview_of_conversations_says_who_speaks(tmp_path):
    user = [CHAT_TOKENS["<|user_start|>"], *b"Hi", CHAT_TOKENS["<|user_end|>"]]
    assistant = [CHAT_TOKENS["<|assistant_start|>"], *b"Hello", CHAT_TOKENS["<|assistant_end|>"]]
    conversations = [[256, *user, *assistant]] * 10
    _, data = open_set(write_conversations(tmp_path / "chats", conversations, conversations))
    assert preview(data).startswith("user: Hi assistant: Hello user: Hi")


def before_its_first_step(source, chats, folder, *flags):
    words = [f"--init-from={source}", f"--input-bin={chats}", f"--run-dir={folder}", *flags]
    with fine_tuning_of(*words) as (module, program, cfg):
        trainer = module.FineTuner(cfg, world_for(module), program.source)
        trainer.set_up()
        trainer.resume()
    trainer.staging.gather(trainer.optimizer, {})
    return trainer


@pytest.mark.slow
def test_the_optimizer_goes_on_from_the_sources_state(source, chats, tmp_path):
    trainer = before_its_first_step(source, chats, tmp_path)
    saved, _ = read_tensors(source / "checkpoints/step_000000005/state.safetensors")
    state = {name: x for name, x in saved.items() if name.startswith("optimizer/")}
    assert state["optimizer/variance/embedding"].any()
    torch.testing.assert_close(trainer.staging.tensors, state, atol=0, rtol=0)
    assert trainer.schedule.at(0).step == 5  # Adam's bias correction counts on


@pytest.mark.slow
def test_a_second_fine_tuning_counts_the_steps_of_pretraining_too(tuned, tmp_path):
    """Its one validation conversation is shorter than a row, which is enough."""
    chats = write_conversations(tmp_path / "chats", noisy_conversations(70, 3), noisy_conversations(1, 4))
    trainer = before_its_first_step(tuned, chats, tmp_path)
    assert trainer.schedule.at(0).step == 5 + metrics(tuned)["steps_completed"]


@pytest.mark.slow
def test_a_parameter_that_an_edit_gives_another_rule_starts_with_that_rules_state(source, chats, tmp_path, capsys):
    """Muon's momentum over a variance of 0 would make Adam's first steps huge."""
    edits = [
        ('"w1": matrices', '"w1": AdamW(0.001)'),
        ('"variance": torch.zeros_like(weights)', '"variance": torch.ones_like(weights)'),
    ]
    edited = write_copy(tmp_path / "edited.py", *edits, original=ROOT / "train/train_nanochat.py")
    state = before_its_first_step(source, chats, tmp_path, f"--trainer={edited}").staging.tensors
    assert not state["optimizer/momentum/blocks.0.mlp.w1"].any()
    assert (state["optimizer/variance/blocks.0.mlp.w1"] == 1).all()
    assert state["optimizer/momentum/blocks.0.mlp.w2"].any()
    assert "starts fresh: blocks.0.mlp.w1, blocks.1.mlp.w1" in capsys.readouterr().out


@pytest.mark.slow
def test_and_adams_first_step_on_it_has_the_size_of_its_learning_rate(source, chats, tmp_path):
    edit = ('"w1": matrices', '"w1": AdamW(0.001, betas=(0.9, 0.999))')
    edited = write_copy(tmp_path / "edited.py", edit, original=ROOT / "train/train_nanochat.py")
    trainer = before_its_first_step(source, chats, tmp_path, f"--trainer={edited}")
    w1 = trainer.model.blocks[0].mlp.w1
    before = w1.detach().clone()
    w1.grad.fill_(1)
    phase = trainer.schedule.at(0)
    trainer.optimizer.step(phase)
    assert (before - w1).mean().item() == pytest.approx(0.001 * phase.lr, rel=0.01)


@pytest.mark.slow
def test_three_ranks_warm_start_from_one_and_take_the_same_steps(source, chats, tuned, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    flags = [f"--init-from={source}", f"--input-bin={chats}", f"--run-dir={tmp_path}", "--device=cpu"]
    log = run(sys.executable, *torchrun, ROOT / "train", "finetune", *flags, "--wandb-project=").stdout
    assert "the optimizer goes on from its state at step 5 of base" in log
    assert losses(tmp_path) == pytest.approx(losses(tuned), abs=1e-3)
    rates = [row["train/lr"] for row in history(tmp_path)]
    assert rates == [row["train/lr"] for row in history(tuned)]
    assert 0 < rates[-1] < rates[0]


@pytest.mark.slow
def test_a_resume_needs_no_checkpoint_of_the_source_and_a_new_run_says_that_it_has_none(
    source, chats, tuned, tmp_path, capsys
):
    base = shutil.copytree(source, tmp_path / "base")
    fine_tune_here(base, chats, tmp_path / "cut", WHOLE_EPOCH, stop_at=3)
    shutil.rmtree(base / "checkpoints")
    cut = fine_tune_here(base, chats, tmp_path / "cut", WHOLE_EPOCH)
    assert losses(cut) == losses(tuned)
    assert metrics(cut)["optimizer_warm_start"]
    assert "starts fresh" not in capsys.readouterr().out

    fresh = fine_tune_here(base, chats, tmp_path / "fresh", WHOLE_EPOCH)
    assert "base has no checkpoint of these weights left, so the optimizer starts fresh" in capsys.readouterr().out
    assert not metrics(fresh)["optimizer_warm_start"]
    assert losses(fresh)[0] == losses(tuned)[0]
    assert losses(fresh)[1] != losses(tuned)[1]


@pytest.mark.slow
def test_it_is_fine_tuned_on_plain_text_too(source, data, tmp_path):
    found = metrics(fine_tune_here(source, data, tmp_path / "run", "--eval-tokens=256", "--init-lr-factor=0.05"))
    assert found["initial_val_loss"] == pytest.approx(metrics(source)["val_loss"], 1e-6)
    assert found["val_loss"] < found["initial_val_loss"]
    assert found["track"] is None
