"""Fine-tuning on conversations: only the assistant's tokens count."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import history, losses, metrics
from support.fine_tuned import fine_tune_here
from support.token_sets import ASSISTANT, BOS, CHAT_TOKENS, USER, USER_END, noisy_conversations, write_conversations
from support.trained import train_here
from support.trainers import after, engine_for, write_copy

import train_gpt as gpt
from harness.errors import UserError
from harness.files import read_tensors
from harness.loading import import_trainer
from harness.saved_files import has_saved
from programs import finetune

PLAIN = ["--dropout=0", "--mg-every=0"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_conversations(
        tmp_path_factory.mktemp("chats") / "chats", noisy_conversations(200, 1), noisy_conversations(20, 2)
    )


@pytest.fixture(scope="module")
def source(data, tmp_path_factory):
    """Its --vocab-size is inherited, and must not shut the chat tokens out."""
    flags = [*PLAIN, "--max-train-steps=2", "--vocab-size=257", "--average=probabilities", "--eval-every=1"]
    return train_here(data, tmp_path_factory.mktemp("source") / "base", *flags)


@pytest.mark.parametrize("rows_per_micro_batch", [1, 3, 8])
def test_the_gradient_is_that_of_the_mean_over_the_steps_trained_targets(rows_per_micro_batch):
    """Rows have from none to all of their targets trained, so a mean of the micro-batches' means would differ."""
    engine = engine_for(*PLAIN, "--total-batch-size=256")
    engine.micro = rows_per_micro_batch
    engine.trained_targets = lambda rows: rows[:, 1:] < 2 * rows[:, :1]
    rows = torch.randint(257, (8, 33), generator=torch.Generator().manual_seed(0))
    rows[:, 0] = torch.tensor([0, 3, 10, 30, 60, 90, 120, 200])
    is_trained = engine.trained_targets(rows)
    phase = gpt.Phase()
    model = engine.model

    wanted = F.cross_entropy(model.logits(rows[:, :-1], phase)[is_trained], rows[:, 1:][is_trained])
    engine.optimizer.zero_gradients()
    wanted.backward()
    gradients = [p.grad.clone() for p in model.parameters()]
    _, loss, _ = engine.sum_gradients(rows, 8, phase, 0).tolist()
    assert loss == pytest.approx(wanted.item(), abs=1e-5)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, atol=1e-5, rtol=1e-4)


def test_a_target_further_ahead_counts_only_if_it_is_trained_on():
    model = engine_for(*PLAIN).model
    rows = torch.randint(257, (1, 33), generator=torch.Generator().manual_seed(0))
    model.weigh_targets = lambda rows: (torch.arange(1, 33) == 20)[None]
    h = torch.randn(1, 32, 32, requires_grad=True)
    objective, _ = model.loss(h, rows, torch.ones(1), gpt.Phase(offsets=(0.5, 0.25)))
    objective.backward()
    assert h.grad[0].any(1).nonzero().flatten().tolist() == [17, 18, 19]


def test_conversations_without_a_source_are_refused(chats, tmp_path):
    with pytest.raises(UserError, match="holds conversations, which are for fine-tuning.*INIT_FROM=RUN"):
        train_here(chats, tmp_path / "run")
    assert not has_saved(tmp_path / "run")


@pytest.mark.slow
def test_it_learns_the_replies_alone_and_resumes_exactly(source, chats, data, tmp_path):
    flags = ["--max-train-steps=16", "--eval-every=2", "--lr-multiplier=10", "--average-epochs=30"]
    whole = fine_tune_here(source, chats, tmp_path / "whole", *flags)
    # Over half of the tokens are the user's noise, which nothing can predict with a loss under log(256).
    assert max(losses(whole)[-1], metrics(whole)["val_loss"]) < math.log(256) / 3
    assert metrics(whole)["scores"]["equal_mixture"] < math.log(256) / 2
    model, _, about = gpt.load_model(whole)
    assert (about["vocab"], about["content"], about["special_tokens"]) == (265, "conversations", CHAT_TOKENS)
    assert model.logits(torch.tensor([BOS, USER, 1, 2, USER_END, ASSISTANT]))[-1].argmax() == ord("a")

    fine_tune_here(source, chats, tmp_path / "cut", *flags, stop_at=13)
    cut = fine_tune_here(source, chats, tmp_path / "cut", *flags)
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()

    _, _, about = gpt.load_model(fine_tune_here(whole, data, tmp_path / "on_text", "--max-train-steps=1"))
    assert (about["vocab"], about["content"], about["special_tokens"]) == (265, "text", CHAT_TOKENS)


@pytest.mark.slow
def test_an_edited_copys_tables_grow_and_keep_what_they_knew(data, chats, tmp_path):
    """Its own table has no padding rows, and a matrix that only looks like a table must be left whole."""
    in_init = "        super().__init__(cfg, vocab, kernels, device)\n"
    added = "        self.by_token = normal(1, 3, vocab)\n        self.lookalike = normal(1, 320, 3)\n"
    trainer = write_copy(tmp_path / "my.py", (in_init, in_init + added))
    base = train_here(data, tmp_path / "base", *PLAIN, "--no-self-check", module=import_trainer(trainer), stop_at=1)
    run = fine_tune_here(base, chats, tmp_path / "run", "--no-self-check", "--init-lr-factor=0", "--seed=1", stop_at=1)

    before, after = (read_tensors(next(folder.glob("checkpoints/*/state.safetensors")))[0] for folder in (base, run))
    assert after["by_token"].shape == (3, 265)
    assert torch.equal(after["by_token"][:, :257], before["by_token"])
    assert torch.equal(after["lookalike"], before["lookalike"])
    for name in ("embedding", "head"):
        assert torch.equal(after[name][:257], before[name][:257])
        assert not torch.equal(after[name][257:265], before[name][257:265])


@pytest.mark.slow
def test_a_loss_that_would_train_on_the_users_tokens_is_refused(source, chats, tmp_path):
    trainer = write_copy(tmp_path / "my.py", ("self.target_weights(rows, real)", "real[:, None].expand(-1, length)"))
    with pytest.raises(UserError, match="would train on the user's tokens too"):
        fine_tune_here(source, chats, tmp_path / "run", f"--trainer={trainer}", "--no-self-check")
    assert not history(tmp_path / "run")


@pytest.mark.slow
def test_an_edited_copy_from_an_older_release_is_refused(saved, chats, tmp_path):
    base = shutil.copytree(saved("edited_second_release").folder, tmp_path / "base")
    with pytest.raises(UserError, match="from an older release, and would train on the user's tokens"):
        fine_tune_here(base, chats, tmp_path / "run")


ON_CHAT_TOKENS = {  # the self-check's small vocabulary has none
    "depend on later tokens": after(
        "            x = embedded",
        f"starts_a_reply = (tokens[:, :-1] == {USER_END}) & (tokens[:, 1:] == {ASSISTANT})",
        "x = x + starts_a_reply.any(1)[:, None, None] * embedded[:, -1:]",
    ),
    "not the cross-entropy": (
        "    def token_losses(",
        "    def token_losses(self, rows, phase):\n"
        f"        return self.plain_losses(rows, phase) * (rows[:, 1:] != {CHAT_TOKENS['<|assistant_end|>']})\n\n"
        "    def plain_losses(",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", ON_CHAT_TOKENS)
def test_a_fault_that_only_chat_tokens_bring_about_is_refused(message, box, source, chats, tmp_path):
    copy = write_copy(tmp_path / "my.py", ON_CHAT_TOKENS[message])
    box("train", "--", "--device=cpu", TRAINER=copy, INIT_FROM=source, DATA_DIR=chats, RUN_NAME="run", ok=False)
    assert message in box("verify", "run", ok=False).stdout


def test_training_on_the_prompts_too_does_not_change_what_is_scored(source, chats, tmp_path, monkeypatch):
    usual = metrics(fine_tune_here(source, chats, tmp_path / "usual", "--max-train-steps=2"))
    monkeypatch.setattr(finetune, "trained_targets", lambda rows, bos, _: rows[:, 1:] != bos)
    edited = metrics(fine_tune_here(source, chats, tmp_path / "edited", "--max-train-steps=2"))
    assert edited["initial_val_loss"] == usual["initial_val_loss"] and edited["val_loss"] != usual["val_loss"]
