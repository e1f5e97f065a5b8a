"""Folders for transformers, loaded by transformers."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
from saved_models import BOS, EDITED, EVERY_MODEL, OPTIONS, needs_package, plain_greedy, save_run
from support import run
from trainers import CPU, after, example, some_rows, write_copy

from evaluation import hub_model, scoring
from evaluation.scoring import Prompt
from export import hf as export_hf
from harness.errors import UserError

pytestmark = pytest.mark.slow
CLASSES = {"nanochat": "NanoChatForCausalLM"} | dict.fromkeys(EDITED, "EditedForCausalLM")
WITHOUT_A_CACHE = ("positions", "edited_release", "edited_second_release")


@pytest.fixture(scope="module", autouse=True)
def transformers():
    needs_package("transformers")
    return hub_model.library()


@pytest.mark.parametrize("name", EVERY_MODEL)
@torch.no_grad()
def test_logits_padding_and_generate_agree(transformers, saved, name, tmp_path):
    export_hf.export(saved(name), tmp_path / "hf")
    ours = saved(name).load(CPU)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=name != "nanochat")
    assert type(theirs).__name__ == CLASSES.get(name, "SlowrunForCausalLM")
    assert theirs.generation_config.use_cache == (name not in WITHOUT_A_CACHE)
    rows = some_rows(3, 32, seed=5)
    result = theirs(rows, labels=rows)
    torch.testing.assert_close(result.logits, ours.logits(rows), atol=1e-3, rtol=0)
    torch.testing.assert_close(result.loss, F.cross_entropy(ours.logits(rows)[:, :-1].mT, rows[:, 1:]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    texts = ["Héllo, world", "", "Hi<|bos|>there"]
    alone = [tokenizer(text).input_ids for text in texts]
    assert alone[0] == [BOS, *texts[0].encode()] and tokenizer.decode(alone[0], skip_special_tokens=True) == texts[0]
    for side in ("right", "left"):
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        for logits, mask, ids in zip(theirs(**batch).logits, batch.attention_mask, alone, strict=True):
            torch.testing.assert_close(logits[mask == 1], ours.logits(torch.tensor(ids)), atol=1e-3, rtol=0)

    generated = theirs.generate(**batch, max_new_tokens=12, eos_token_id=None)
    assert generated[:, -12:].tolist() == [plain_greedy(ours, ids, 12)[-12:] for ids in alone]
    beams = [theirs.generate(**batch, max_new_tokens=4, num_beams=3, use_cache=use) for use in (True, False)]
    assert torch.equal(*beams)
    assert theirs.to(torch.bfloat16).generate(**batch, max_new_tokens=2, do_sample=True).size(0) == 3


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
    assert list(form.code) == ["modeling_slowrun.py"]


@pytest.mark.parametrize(
    ("edits", "why"),
    [
        ([after("import time", "import my_layers"), ("F.silu(", "my_layers.bend(")], "imports my_layers"),
        ([("F.silu(gate)", 'gate * globals()["BEND"]'), after("import time", "BEND = 2")], "cannot run it"),
    ],
)
def test_an_edit_that_cannot_travel_is_refused_and_leaves_nothing(tmp_path, edits, why):
    source = tmp_path / "run"
    (tmp_path / "my_layers.py").write_text("def bend(x):\n    return x.sin()\n")
    model = save_run(source, trainer=write_copy(tmp_path / "my.py", *edits))
    with pytest.raises(UserError, match=f"cannot be exported faithfully.*{why}"):
        export_hf.export(model, tmp_path / "out/hf")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_folder_with_files_and_weights_without_their_trainer_are_refused(saved, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="is no empty folder"):
        export_hf.export(saved("tiny"), tmp_path)
    with pytest.raises(UserError, match="trainer.py"):
        export_hf.export(save_run(tmp_path / "run", trainer_sha256="0" * 64), tmp_path / "hf")


def test_gpt2s_tokenizer_is_exported(transformers, gpt2, tmp_path):
    model = save_run(tmp_path / "a|b`c", "--recipe=nanochat", "--n-layer=1", tokenizer="gpt2", vocab=50257, bos=50256)
    export_hf.export(model, tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer("Hello world").input_ids == [50256, 15496, 995] and len(tokenizer) == 50257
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


def test_lm_eval_scores_a_local_task_as_the_trainers_model_does(saved, tmp_path):
    needs_package("lm_eval", "accelerate")
    export_hf.export(saved("tiny"), tmp_path / "hf")
    items = [{"query": f"Item {n * 7} is", "choices": ["odd", "even", "no"], "gold": n % 3} for n in range(9)]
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
    words = ["--model=hf", f"--model_args=pretrained={tmp_path}/hf,trust_remote_code=True", "--device=cpu"]
    words += ["--tasks=local", f"--include_path={tmp_path}", "--batch_size=4", "--log_samples", "--output_path=out"]
    run(sys.executable, "-I", "-m", "lm_eval", *words, cwd=tmp_path, HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "home")

    model = saved("tiny").load(CPU)
    (samples,) = tmp_path.glob("out/*/samples_local_*.jsonl")
    lines = [json.loads(line) for line in samples.read_text().splitlines()]
    assert len(lines) == 9
    for line in lines:
        for choice, (found, _) in zip(line["doc"]["choices"], line["filtered_resps"], strict=True):
            tokens = torch.tensor([BOS, *f"{line['doc']['query']} {choice}".encode()])
            losses = F.cross_entropy(model.logits(tokens[:-1]), tokens[1:], reduction="none")
            assert float(found) == pytest.approx(-losses[-len(choice) - 1 :].sum().item(), abs=2e-3)
