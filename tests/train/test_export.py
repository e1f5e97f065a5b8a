"""Folders for transformers, loaded by transformers."""

import contextlib
import functools
import json
import os
import shutil
import sys

import psutil
import pytest
import torch
import torch.nn.functional as F
from support import needs_package, run, until
from support.evaluated import evaluate_here
from support.fine_tuned import fine_tune_here
from support.full_disks import limited_files
from support.saved_models import BOS, EDITED, EVERY_MODEL, NANOCHAT_EDITS, OPTIONS, plain_greedy, save_run
from support.trainers import CPU, after, example, some_rows, write_copy

from evaluation import hub_model, scoring
from evaluation.scoring import Prompt
from export import hf as export_hf
from export import hf_tokenizer, staging
from harness.errors import UserError
from inference.saved_model import SavedModel

pytestmark = pytest.mark.slow
CLASSES = {"nanochat": "NanoChatForCausalLM"} | dict.fromkeys(EDITED, "EditedForCausalLM")
WITHOUT_A_CACHE = ("positions", "edited_release", "edited_second_release")


@pytest.fixture(scope="module", autouse=True)
def transformers():
    needs_package("transformers")
    return hub_model.library()


@pytest.fixture(scope="module")
def exported(saved, tmp_path_factory):
    """A function from a name in EVERY_MODEL to its folder."""
    top = tmp_path_factory.mktemp("exported")

    @functools.cache
    def folder_of(name):
        export_hf.export(saved(name), top / name)
        return top / name

    return folder_of


@pytest.fixture(scope="module")
def load(transformers, exported):
    """A function from a name to a model, without dropout, and its tokenizer."""

    def model_and_tokenizer(name, **options):
        folder = exported(name)
        trust = {"trust_remote_code": name != "nanochat"}
        if name in EDITED and name not in NANOCHAT_EDITS:  # train_nanochat.py has no dropout
            options["settings"] = json.loads((folder / "config.json").read_text())["settings"] | {"dropout": 0.0}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **trust, **options)
        return model, transformers.AutoTokenizer.from_pretrained(folder, **trust)

    return model_and_tokenizer


@pytest.mark.parametrize("name", EVERY_MODEL)
@torch.no_grad()
def test_logits_padding_and_generate_agree(saved, load, name):
    ours = saved(name).load(CPU)
    theirs, tokenizer = load(name)
    assert type(theirs).__name__ == CLASSES.get(name, "SlowrunForCausalLM")
    assert theirs.generation_config.use_cache == (name not in WITHOUT_A_CACHE)
    rows = some_rows(3, 32, seed=5)
    result = theirs(rows, labels=rows)
    torch.testing.assert_close(result.logits, ours.logits(rows), atol=1e-3, rtol=0)
    torch.testing.assert_close(result.loss, F.cross_entropy(ours.logits(rows)[:, :-1].mT, rows[:, 1:]))
    (last,) = theirs(rows, use_cache=False, logits_to_keep=2, return_dict=False)
    torch.testing.assert_close(last, ours.logits(rows)[:, -2:], atol=1e-3, rtol=0)

    texts = ["Héllo, world", "", "Hi<|bos|>there"]
    alone = [tokenizer(text).input_ids for text in texts]
    assert alone[0] == [BOS, *texts[0].encode()] and tokenizer.decode(alone[0], skip_special_tokens=True) == texts[0]
    for side in ("right", "left"):
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        for use_cache in (None, False):
            found = theirs(**batch, use_cache=use_cache).logits
            for logits, mask, ids in zip(found, batch.attention_mask, alone, strict=True):
                torch.testing.assert_close(logits[mask == 1], ours.logits(torch.tensor(ids)), atol=1e-3, rtol=0)

    generated = theirs.generate(**batch, max_new_tokens=12, eos_token_id=None)
    assert generated[:, -12:].tolist() == [plain_greedy(ours, ids, 12)[-12:] for ids in alone]
    beams = [theirs.generate(**batch, max_new_tokens=4, num_beams=3, use_cache=use) for use in (True, False)]
    assert torch.equal(*beams)
    assert theirs.to(torch.bfloat16).generate(**batch, max_new_tokens=2, do_sample=True).size(0) == 3


# One of each form: transformers' own, Slowrun's without and with a copy pointer, and edits with and without a cache.
OWN_CODE = ["tiny", "documents", "smear", "positions", "edited_release"]
FORMS = ["nanochat", *OWN_CODE]
TEXTS = ["a", "It is short.", "This one is a little longer", "yes", "no, no", "1 2 3 4 5 6 7", "ÿ", "The last one."]


def tune(transformers, model, tokenizer, texts, folder, collator=None, **arguments):
    """By the real Trainer, which is returned. By default it takes one step of plain gradient descent."""
    needs_package("accelerate")
    usual = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "per_device_train_batch_size": 8}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    examples = [{"input_ids": tokenizer(text + tokenizer.eos_token).input_ids} for text in texts]
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **usual | quiet | arguments),
        data_collator=collator or transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=examples,
        eval_dataset=examples,
        processing_class=tokenizer,
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("name", FORMS)
def test_trainer_takes_the_same_step_however_the_batch_is_made(transformers, saved, load, name, tmp_path):
    ours = saved(name).load(CPU)
    documents = [torch.tensor([BOS, *text.encode(), BOS]) for text in TEXTS]
    log_p = torch.cat([ours.logits(tokens[:-1]) for tokens in documents]).log_softmax(-1)
    loss = F.nll_loss(log_p, torch.cat([tokens[1:] for tokens in documents])).item()

    def step(**how):
        model, tokenizer = load(name)
        trainer = tune(transformers, model, tokenizer, TEXTS, tmp_path, **how)
        return trainer.state.log_history[-1]["train_loss"], model.state_dict()

    found, whole = step()
    assert found == pytest.approx(loss, abs=1e-4)
    assert max((x - whole[key]).abs().max() for key, x in load(name)[0].state_dict().items()) > 1e-2
    for how in (
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"collator": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)},
        {"activation_checkpointing": True},
    ):
        found, weights = step(**how)
        assert found == pytest.approx(loss, abs=1e-4), how
        torch.testing.assert_close(weights, whole, atol=1e-4, rtol=0)
    assert step(label_smoothing_factor=0.1)[0] == pytest.approx(0.9 * loss - 0.1 * log_p.mean().item(), abs=1e-4)
    assert step(bf16=True)[0] == pytest.approx(loss, abs=0.1)


@pytest.mark.parametrize("name", ["nanochat", "documents", "smear", "positions"])
def test_a_tuned_model_stops_and_is_saved_whole(transformers, load, name, tmp_path):
    model, tokenizer = load(name)
    texts = ["A: yes", "Bee: no, no"]
    trainer = tune(
        transformers, model, tokenizer, texts, tmp_path, max_steps=25, optim="adamw_torch", learning_rate=0.02
    )
    assert trainer.evaluate()["eval_loss"] < 0.5 and repr(model).startswith(type(model).__name__)
    trainer.save_model(tmp_path / "tuned")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned", trust_remote_code=True)
    batch = tokenizer(["A:", "Bee:"], padding=True, padding_side="left", return_tensors="pt")
    generated = model.generate(**batch, max_new_tokens=20)
    assert tokenizer.batch_decode(generated, skip_special_tokens=True) == texts
    assert generated[0, -4:].tolist() == [BOS, *[tokenizer.pad_token_id] * 3]
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    answers = pipeline(["A:", "Bee:"], batch_size=2, do_sample=False, max_new_tokens=20)
    assert [answer["generated_text"] for (answer,) in answers] == texts


@pytest.mark.parametrize("name", ["nanochat", "tiny", "documents"])
@torch.no_grad()
def test_positions_hidden_states_and_attentions_work(saved, load, name):
    model, _ = load(name, attn_implementation="eager")
    rows = some_rows(2, 12, seed=5)
    plain = model(rows).logits
    places = 3 + 2 * torch.arange(12)
    ours = saved(name).load(CPU)
    tables = ours.stage(ours.phase.stage)
    stage = ours.stage_for(rows, ours.phase)._replace(cos=tables.cos[places], sin=tables.sin[places])
    spread = model(rows, attention_mask=torch.ones_like(rows), position_ids=places[None]).logits
    torch.testing.assert_close(spread, ours.logits_from(ours(rows, ours.phase, stage=stage), rows), atol=1e-3, rtol=0)
    assert (spread - plain).abs().max() > 0.1

    result = model(rows, output_hidden_states=True, output_attentions=True)
    torch.testing.assert_close(result.logits, plain, atol=1e-4, rtol=0)
    assert len(result.hidden_states) == len(result.attentions) + 1 > 4
    assert {state.shape for state in result.hidden_states} == {(2, 12, 32)}
    for weights in result.attentions:
        torch.testing.assert_close(weights.tril().sum(-1), torch.ones(2, 2, 12))
    if name != "documents":  # its copy pointer comes after the head
        torch.testing.assert_close(15 * (model.lm_head(result.hidden_states[-1]) / 15).tanh(), result.logits)
    asked = {"output_hidden_states": True, "return_dict_in_generate": True, "eos_token_id": None}
    assert model.generate(rows, max_new_tokens=2, **asked).hidden_states[1][-1].shape == (2, 1, 32)


@pytest.mark.parametrize("name", OWN_CODE)
@torch.no_grad()
def test_no_argument_is_passed_over(transformers, load, name):
    model, tokenizer = load(name)
    rows = some_rows(1, 12, seed=5)
    refused = [
        ({"lables": rows}, "takes no lables"),
        ({"inputs_embeds": torch.zeros(1, 12, 32)}, "takes no inputs_embeds"),
        ({"attention_mask": torch.ones(1, 1, 12, 12)}, "an attention_mask of"),
        ({"position_ids": torch.arange(12)[None] % 6, "past_key_values": transformers.DynamicCache()}, "no cache"),
    ]
    if name in EDITED:
        refused += [({"position_ids": torch.arange(12)[None] + 1}, "only position_ids that count")]
        refused += [({option: True}, option) for option in ("output_hidden_states", "output_attentions")]
        with pytest.raises(ValueError, match="output_hidden_states"):
            model.generate(rows, max_new_tokens=1, output_hidden_states=True, return_dict_in_generate=True)
    if name in WITHOUT_A_CACHE:
        refused += [({"use_cache": True}, "keeps no keys")]
    for arguments, message in refused:
        with pytest.raises((TypeError, ValueError), match=message):
            model(rows, **arguments)
    with pytest.raises(ValueError, match='padding_side="left"'):
        model.generate(**tokenizer(["a", "longer"], padding=True, return_tensors="pt"), max_new_tokens=1)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in WITHOUT_A_CACHE])
@torch.no_grad()
def test_the_cache_is_handed_out_and_can_be_cut_back(load, name):
    model, tokenizer = load(name)
    tokens = tokenizer("abcabcabcab", return_tensors="pt").input_ids
    _, cache = model(tokens[:, :-1]).to_tuple()
    last = model(tokens[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(last, model(tokens).logits[:, -1:], atol=1e-3, rtol=0)
    generate = functools.partial(model.generate, tokens, max_new_tokens=10, eos_token_id=None)
    assert torch.equal(generate(prompt_lookup_num_tokens=3), generate())


@pytest.mark.parametrize("name", ["nanochat", "two_hour", "documents"])
@torch.no_grad()
def test_eval_takes_long_prompts_as_the_exported_model_does(saved, load, name):
    scorer = scoring.RunScorer(saved(name).load(CPU), BOS)
    theirs, _ = load(name)
    (text,) = some_rows(1, 100, seed=5).tolist()
    items = [[Prompt((*text[:length], *end), length) for end in ([1, 2, 3], [4, 5])] for length in (9, 31, 50, 100)]
    for prompts, scores in zip(items, scoring.score_items(scorer, items, 256), strict=True):
        for (tokens, start), score in zip(prompts, scores, strict=True):
            logits = theirs(torch.tensor([tokens[:-1]])).logits[0, start - 1 :]
            loss = F.cross_entropy(logits, torch.tensor(tokens[start:])).item()
            assert score.mean_loss == pytest.approx(loss, abs=1e-3)


def test_the_pad_token_is_one_that_no_text_has():
    import tokenizers

    def bpe(*names, merges=()):
        model = tokenizers.models.BPE({name: n for n, name in enumerate(names)}, list(merges), byte_fallback=True)
        return tokenizers.Tokenizer(model)

    with_its_own = bpe("<s>", "<0xFF>", "<pad>")
    with_its_own.add_special_tokens(["<s>", "<pad>"])
    with_bytes = bpe("<s>", "<0xFF>", "<0xFE>", "<0xFF><0xFF>", merges=[("<0xFF>", "<0xFF>")])
    for tokenizer in (with_its_own, with_bytes):
        size = tokenizer.get_vocab_size()
        changed, name = hf_tokenizer.with_a_pad_token(tokenizer, bos=0)
        assert (changed.token_to_id(name), changed.get_vocab_size()) == (2, size)
    assert hf_tokenizer.with_a_pad_token(bpe("<s>", "a"), bos=0)[1] is None


@torch.no_grad()
def test_an_edit_keeps_only_its_own_heads_of_keys_and_generates_beyond_its_context(transformers, tmp_path):
    trainer = example(tmp_path / "my.py", "grouped_query_attention")
    model = save_run(tmp_path / "run", "--n-head=4", "--iha", *OPTIONS["documents"], trainer=trainer)
    export_hf.export(model, tmp_path / "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    rows = some_rows(2, 24, seed=5)
    rows[:, [0, 22]] = BOS

    cache = transformers.DynamicCache()
    mask = torch.ones_like(rows)
    mask[0, 20] = 0  # padding in the middle of a row
    spans = [(0, 18), (18, 22), (22, 23), (23, 24)]
    logits = torch.cat([theirs(rows[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in spans], 1)
    ours = model.load(CPU)
    for found, row, real in zip(logits, rows, mask.bool(), strict=True):
        torch.testing.assert_close(found[real], ours.logits(row[real]), atol=1e-3, rtol=0)
    assert cache.layers[-1].keys.shape == (2, 2, 24, 8)

    generated = theirs.generate(rows, attention_mask=torch.ones_like(rows), max_new_tokens=12, eos_token_id=None)
    assert generated.tolist() == [plain_greedy(ours, row, 12) for row in rows.tolist()]


def test_an_edit_that_changes_only_training_keeps_the_plain_form(tmp_path):
    z_loss = after("        objective = (losses * weights).sum()", "objective = objective + logits.square().mean()")
    form = export_hf.export(save_run(tmp_path / "run", trainer=write_copy(tmp_path / "my.py", z_loss)), tmp_path / "hf")
    assert list(form.code) == ["causal_lm.py", "modeling_slowrun.py"]


@pytest.mark.parametrize(
    ("edits", "why"),
    [
        ([after("import time", "import my_layers"), ("F.silu(", "my_layers.bend(")], "imports my_layers"),
        ([("F.silu(gate)", 'gate * globals()["BEND"]'), after("import time", "BEND = 2")], "cannot run it"),
    ],
)
def test_an_edit_that_cannot_travel_is_refused_and_leaves_nothing(tmp_path, data, edits, why):
    source = tmp_path / "run"
    (tmp_path / "my_layers.py").write_text("def bend(x):\n    return x.sin()\n")
    model = save_run(source, trainer=write_copy(tmp_path / "my.py", *edits))
    with pytest.raises(UserError, match=f"cannot be exported faithfully.*{why}") as refused:
        export_hf.export(model, tmp_path / "out/hf")
    assert list((tmp_path / "out").iterdir()) == []

    if "my_layers" in why:  # as the refusal advises
        whole = write_copy(tmp_path / "whole.py", ("F.silu(", "torch.sin("))
        flags = str(refused.value).rpartition(" -- ")[2].split()
        flags.append("--assume-unseen")  # the source was never trained, so it has no record of its data
        same = fine_tune_here(model.path, data, tmp_path / "same", f"--trainer={whole}", *flags)
        rows = some_rows(2, 32)
        torch.testing.assert_close(SavedModel.open(same).load(CPU).logits(rows), model.load(CPU).logits(rows))


def test_a_folder_with_files_and_weights_without_their_trainer_are_refused(saved, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="is no empty folder"):
        export_hf.export(saved("tiny"), tmp_path)
    with pytest.raises(UserError, match="trainer.py"):
        export_hf.export(save_run(tmp_path / "run", trainer_sha256="0" * 64), tmp_path / "hf")


def test_a_full_disk_is_named_and_nothing_is_left(saved, tmp_path):
    with limited_files(20_000), pytest.raises(UserError, match=f"{tmp_path}/hf cannot be written.*0.00.* GB"):
        export_hf.export(saved("tiny"), tmp_path / "hf")
    assert list(tmp_path.iterdir()) == []


def test_a_killed_export_leaves_no_weights(box, saved):
    out = box.folder / "out"
    with box.start("export", saved("tiny").path, "--hf", out / "hf") as launcher:
        until(lambda: list(out.rglob("*.safetensors")))
        (exporter,) = psutil.Process(launcher.pid).children()
        exporter.kill()
        assert "was killed" in launcher.stdout.read() and launcher.wait() == 1
    until(lambda: not list(out.iterdir()), seconds=20)


def test_what_a_crash_has_left_is_cleared_and_a_running_export_is_not(saved, tmp_path):
    (tmp_path / "hf.unfinished-export/files/slowrun").mkdir(parents=True)
    export_hf.export(saved("nanochat"), tmp_path / "hf")
    assert os.listdir(tmp_path) == ["hf"]

    empty = tmp_path / "empty"  # as a mount point, or a shell's current folder, it must stay the same folder
    empty.mkdir()
    identity = empty.stat().st_ino
    with staging.scratch_for(empty) as scratch:
        with pytest.raises(UserError, match="another export is writing"):
            export_hf.export(saved("nanochat"), empty)
        assert scratch.exists()
    export_hf.export(saved("nanochat"), empty)
    assert empty.stat().st_ino == identity and sorted(os.listdir(empty)) == sorted(os.listdir(tmp_path / "hf"))


def test_an_export_is_not_taken_for_a_damaged_run(box, exported, saved, data, tmp_path):
    folder = exported("tiny")
    message = box.refuses("train", INIT_FROM=folder)
    assert "give tiny, the run that it was exported from" in message and "damaged" not in message
    with pytest.raises(UserError, match=f"MODEL=hf:{folder}$"):
        evaluate_here(folder, tmp_path / "eval", f"--input-bin={data}")
    with pytest.raises(UserError, match="add --trust-remote-code"):
        evaluate_here(f"hf:{folder}", tmp_path / "eval", f"--input-bin={data}")
    theirs = evaluate_here(f"hf:{folder}", tmp_path / "eval", f"--input-bin={data}", "--trust-remote-code")
    (tmp_path / "my.txt").write_text("Some text")
    losses = [
        evaluate_here(model, tmp_path / "text", "--text", tmp_path / "my.txt", "--trust-remote-code")["val_loss"]
        for model in (f"hf:{folder}", saved("tiny").folder)
    ]
    assert theirs["val_loss"] > 0 and losses[0] == pytest.approx(losses[1], 1e-5)

    cut = shutil.copytree(folder, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 30_000)
    with pytest.raises(UserError, match="is cut short"):
        evaluate_here(f"hf:{cut}", tmp_path / "eval", f"--input-bin={data}", "--trust-remote-code")


@pytest.mark.parametrize("fault", ["", "has no tokenizer", "holds a Gated", "has no use for transformer.h.0.gate"])
def test_a_folder_is_scored_only_as_the_model_that_was_saved(fault, transformers, exported, tmp_path):
    class Gated(transformers.GPT2LMHeadModel):
        pass

    kind = Gated if "Gated" in fault else transformers.GPT2LMHeadModel
    model = kind(transformers.GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=2, n_positions=32))
    if "gate" in fault:
        model.transformer.h[0].gate = torch.nn.Parameter(torch.ones(16))
    model.save_pretrained(tmp_path / "model")
    if "tokenizer" not in fault:
        for path in exported("tiny").glob("tokenizer*.json"):
            shutil.copy(path, tmp_path / "model")
    (tmp_path / "my.txt").write_text("Some text")
    with pytest.raises(UserError, match=fault) if fault else contextlib.nullcontext():
        assert evaluate_here(f"hf:{tmp_path}/model", tmp_path / "eval", "--text", tmp_path / "my.txt")["val_loss"] > 0


def test_a_model_whose_tokenizer_adds_a_bos_gets_one_before_each_row(transformers, exported, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=384, n_embd=16, n_layer=1, n_head=2, n_positions=8, initializer_range=1.0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "model")
    for path in exported("tiny").glob("tokenizer*.json"):
        shutil.copy(path, tmp_path / "model")
    (tmp_path / "my.txt").write_text("Fourteen bytes")
    found = evaluate_here(f"hf:{tmp_path}/model", tmp_path / "eval", "--text", tmp_path / "my.txt")

    bos, *text = transformers.AutoTokenizer.from_pretrained(tmp_path / "model").encode("Fourteen bytes")
    first = model(torch.tensor([[bos, *text[:6]]])).logits[0]
    second = model(torch.tensor([[bos, *text[6:13]]])).logits[0, 1:]
    expected = F.cross_entropy(torch.cat([first, second]), torch.tensor(text))
    assert found["val_loss"] == pytest.approx(expected.item(), 1e-4)


def test_gpt2s_tokenizer_is_exported(transformers, gpt2, tmp_path):
    model = save_run(tmp_path / "a|b`c", "--recipe=nanochat", "--n-layer=1", tokenizer="gpt2", vocab=50257, bos=50256)
    export_hf.export(model, tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer("Hello world").input_ids == [50256, 15496, 995] and len(tokenizer) == 50257
    assert tokenizer.pad_token_id == 187 and tokenizer.decode(tokenizer("ÿ").input_ids[1:]) == "ÿ"  # the byte 0xFF
    card = (tmp_path / "hf/README.md").read_text()
    assert "# `a b c`" in card and "trust_remote_code" not in card and str(tmp_path) not in card
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").num_parameters()
    assert f"{exported:,} as exported, in fp32" in card


@pytest.mark.parametrize("kind", hub_model.PLAIN_ATTENTION)
def test_these_kinds_of_model_can_share_rows(transformers, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=64, intermediate_size=48, initializer_range=0.2, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    scorer = hub_model.HubScorer(model, 32)
    items = [[Prompt((*range(2, length), *end), length - 2) for end in ([9, 8, 7], [6, 5])] for length in (7, 12)]
    assert scorer.overlap == 0
    for prompts, scores in zip(items, scoring.score_items(scorer, items, 64), strict=True):
        for (tokens, start), score in zip(prompts, scores, strict=True):
            logits = model(torch.tensor([tokens[:-1]])).logits[0, start - 1 :]
            assert score.mean_loss == pytest.approx(F.cross_entropy(logits, torch.tensor(tokens[start:])).item(), 1e-4)


def test_lm_eval_scores_a_local_task_as_the_trainers_model_does(saved, exported, tmp_path):
    needs_package("lm_eval", "accelerate")
    items = [{"query": f"Item {n * 7} is", "choices": ["odd", "even", "no"], "gold": n % 3} for n in range(9)]
    items[4]["choices"][1] = "an answer that is longer than the model's context"
    (tmp_path / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    words = ["--tasks=local.yaml", "--device=cpu", "--batch_size=4", "--log_samples", "--output_path=out"]
    script = exported("tiny") / "run_lm_eval.py"
    run(sys.executable, "-I", script, *words, cwd=tmp_path, HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "home")

    model = saved("tiny").load(CPU)
    (samples,) = tmp_path.glob("out/*/samples_local_*.jsonl")
    lines = [json.loads(line) for line in samples.read_text().splitlines()]
    assert len(lines) == 9
    for line in lines:
        for choice, (found, _) in zip(line["doc"]["choices"], line["filtered_resps"], strict=True):
            tokens = torch.tensor([BOS, *f"{line['doc']['query']} {choice}".encode()])
            first = len(tokens) - len(choice) - 1
            size = 32 if len(choice) < 32 else 16
            expected = 0
            for start in range(first, len(tokens), size):
                row = tokens[: start + size][-33:]
                losses = F.cross_entropy(model.logits(row[:-1]), row[1:], reduction="none")
                expected -= losses[-len(tokens[start : start + size]) :].sum().item()
            assert float(found) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("about_data", "caveat"),
    [({}, ""), ({"checked": False}, "did not check"), ({"warnings": ["/home/me/val.bin leaks"]}, "Do not quote it")],
)
def test_the_card_says_when_a_loss_cannot_be_trusted(real, tmp_path, about_data, caveat):
    folder = shutil.copytree(real, tmp_path / "run")
    config = json.loads((folder / "config.json").read_text())
    config["data"] |= about_data
    (folder / "config.json").write_text(json.dumps(config))
    export_hf.export(SavedModel.open(folder), tmp_path / "hf")
    (row,) = [line for line in (tmp_path / "hf/README.md").read_text().splitlines() if "| Validation loss" in line]
    assert caveat in row and "/home/me" not in row
    assert row.endswith("bits per byte |") == (not caveat)
