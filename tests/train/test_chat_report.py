"""The one-page report. tests/e2e/test_text_to_chat.py makes it from real runs."""

import json

import pytest

from programs.chat_report import CLIMBMIX, Unfinished, page

FINAL = {"weights": "model.safetensors"}


def write_run(folder, status="completed", **files):
    folder.mkdir()
    trained = {"parameter_count": 9, "tokens_seen": 64, "steps_completed": 2, "train_seconds": 7200}
    scores = {"val_loss": 1.5, "bits_per_byte": None, "hardware": [["H100", 8], ["A100", 4]]}
    metrics = {"status": status, "first_steps_seconds": 360, "lineage": [{"folder": "runs/base"}]} | trained | scores
    for name, content in ({"metrics": metrics, "config": {"config": {}, "data": {}}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def runs(tmp_path):
    whole = {"accuracy": 0.5, "correct": 1, "count": 2, "cropped": 0, "whole": True}
    tasks = {"<b>|.jsonl": whole, "mmlu": whole | {"whole": False}, "gsm8k": whole | {"cropped": 1}}
    return [
        write_run(tmp_path / "base"),
        write_run(tmp_path / "a", eval={"model": "runs/base", **FINAL, "tasks": {"copa": {}}}),
        write_run(tmp_path / "chat"),
        write_run(tmp_path / "b", eval={"model": "runs/chat", **FINAL, "tasks": {}, "chat_tasks": tasks}),
    ]


def lines_of(*runs):
    return [" ".join(line.split()) for line in page(*runs, beside_nanochat=True).splitlines()]


def test_a_part_is_not_shown_as_core_or_chatcore_and_names_stay_text(runs):
    rows = lines_of(*runs)
    assert "| CORE | not measured: only a part of it was run | 0.2626 |" in rows
    assert "| ChatCORE | not measured: it needs all five tasks, whole | 0.0884 |" in rows
    assert "| Hardware | 8 x H100, then 4 x A100 | 8 x H100 |" in rows
    assert r"| \<b\>\|.jsonl | 0.5000 (1 of 2) | |" in rows


def test_nanochats_figures_stand_only_beside_what_was_measured_alike(runs):
    rows = lines_of(*runs)
    assert "| Training time | 2.00 h | |" in rows and "| Training time after step 10 | 1.90 h | 1.65 h |" in rows
    assert "| mmlu | 0.5000 (1 of 2), not the whole task | |" in rows
    assert "| gsm8k | 0.5000 (1 of 2), 1 cropped to fit the context | 0.0455 |" in rows

    for source, seq_len, tokens, is_alike in [
        (CLIMBMIX, 2048, 10**8, True),
        (CLIMBMIX, 2048, 10**5, False),
        (CLIMBMIX, 512, 10**8, False),
        ("sums-text", 2048, 10**8, False),
    ]:
        manifest = {"source": {"name": source}, "tokenizer": "bytes", "vocab_size": 257}
        manifest["splits"] = {"val": {"tokens": tokens}}
        config = {"packing": "best_fit", "seq_len": seq_len, "eval_tokens": 10**8}
        recorded = {"config": config, "data": {"manifest": manifest}}
        (runs[0] / "config.json").write_text(json.dumps(recorded))
        assert ("| Validation bits per byte | not measured | 0.7180 |" in lines_of(*runs)) == is_alike


def test_another_models_scores_and_an_unfinished_run_are_refused(runs, tmp_path):
    base, base_scores, chat, chat_scores = runs
    with pytest.raises(Unfinished, match="b has scored runs/chat, and not"):
        page(base, chat_scores, chat, base_scores, beside_nanochat=False)
    with pytest.raises(Unfinished, match="chat was not fine-tuned from chat"):
        page(chat, chat_scores, chat, chat_scores, beside_nanochat=False)
    with pytest.raises(Unfinished, match="stopped has not completed"):
        page(base, base_scores, write_run(tmp_path / "stopped", "stopped"), chat_scores, beside_nanochat=False)


def test_scores_of_a_model_that_has_been_trained_further_are_refused(runs):
    scores = {"model": "runs/base", **FINAL, "tasks": {}, "model_metrics": {"steps_completed": 1, "val_loss": 1.5}}
    (runs[1] / "eval.json").write_text(json.dumps(scores))
    with pytest.raises(Unfinished, match="base has been trained since a scored it"):
        lines_of(*runs)


def test_scores_of_a_checkpoint_and_a_fine_tuning_of_other_weights_are_refused(runs):
    tuned = json.loads((runs[2] / "metrics.json").read_text())
    tuned["lineage"][0]["checksum"] = "of an earlier run of that name"
    (runs[2] / "metrics.json").write_text(json.dumps(tuned))
    with pytest.raises(Unfinished, match="chat was not fine-tuned from base"):
        lines_of(*runs)

    (runs[1] / "eval.json").write_text(json.dumps({"model": "runs/base", "weights": "snapshots/a.safetensors"}))
    with pytest.raises(Unfinished, match="a has scored snapshots/a.safetensors, not the final weights"):
        lines_of(*runs)
