"""What `eval` scores on: the run's own validation tokens, and never the model's training text."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from support import BRIEF, documents, metrics, needs_package, prepare
from support.evaluated import evaluate_here
from support.fine_tuned import fine_tune_here
from support.trained import train_here

from harness.errors import UserError
from launch.analysis import evaluations

QUICK = ["--max-train-steps=2", "--mg-every=0", "--eval-every=0"]


def tokens_of(folder, split):
    return torch.load(folder / f"fineweb_{split}.pt", weights_only=True)["tokens"].numpy()


def put(path, tokens):
    path.parent.mkdir(exist_ok=True)
    tokens.astype("<u2").tofile(path)
    return path


@pytest.fixture(scope="module")
def longer(text, tmp_path_factory):
    """The source of `data`, with so much validation that it reaches into the training text of `data`."""
    return prepare(text, tmp_path_factory.mktemp("longer") / "data", "--train-tokens=40000", "--val-tokens=12000")


def test_training_tokens_are_refused_unless_they_are_asked_for(real, data, tmp_path):
    flags = [f"--input-bin={data}", f"--input-val-bin={put(tmp_path / 'v.bin', tokens_of(data, 'train')[777:5000])}"]
    with pytest.raises(UserError, match="would be too low, as run was trained on 100% of it"):
        evaluate_here(real, tmp_path / "eval", *flags)
    assert evaluate_here(real, tmp_path / "eval", *flags, "--allow-training-text")["data"]["training_text"] == "found"
    assert evaluate_here(real, tmp_path / "own", f"--input-bin={data}")["data"]["training_text"] == "absent"


@pytest.mark.parametrize("separator", ["\n\n", "\n"])
def test_so_is_a_file_of_the_training_text(real, data, separator, tmp_path):
    trained = bytes(np.where((tokens := tokens_of(data, "train")) == 256, 0, tokens).tolist()).decode(errors="ignore")
    (tmp_path / "seen.txt").write_text(trained[:9000].replace("\0", separator))
    with pytest.raises(UserError, match="was trained on"):
        evaluate_here(real, tmp_path / "eval", "--text", tmp_path / "seen.txt")
    (tmp_path / "new.txt").write_text(separator.join(documents()[-15:]))
    assert evaluate_here(real, tmp_path / "eval", "--text", tmp_path / "new.txt")["data"]["training_text"] == "absent"


@pytest.mark.slow
def test_a_longer_cut_of_the_source_is_refused_wherever_the_training_tokens_are(data, longer, tmp_path):
    run = train_here(shutil.copytree(data, tmp_path / "data"), tmp_path / "run", *QUICK)
    with pytest.raises(UserError, match=r"was trained on 6\d% of it"):
        evaluate_here(run, tmp_path / "eval", f"--input-bin={longer}")
    other = put(tmp_path / "other/train.bin", np.random.default_rng(0).integers(257, size=30_000)).parent
    tuned = fine_tune_here(run, other, tmp_path / "tuned", *QUICK)
    with pytest.raises(UserError, match="as run was trained on"):
        evaluate_here(tuned, tmp_path / "eval", f"--input-bin={longer}")

    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UserError, match="another cut of the same source"):
        evaluate_here(run, tmp_path / "eval", f"--input-bin={longer}")
    with pytest.raises(UserError, match="starts from, was trained on another cut"):
        fine_tune_here(run, longer, tmp_path / "leaky", *QUICK)
    with pytest.raises(UserError, match="may be text that the model was trained on.*not at hand"):
        evaluate_here(run, tmp_path / "eval", f"--input-bin={other}")
    unchecked = evaluate_here(run, tmp_path / "eval", f"--input-bin={other}", "--allow-training-text")
    assert unchecked["data"]["training_text"] == "unknown"


@pytest.mark.slow
def test_the_advice_of_compare_scores_two_tokenizers_on_text_that_neither_has_seen(box, command, text, data, tmp_path):
    needs_package("tokenizers")
    bpe = prepare(text, tmp_path / "bpe", "--tokenizer=bpe:2048", "--train-tokens=20000", "--val-tokens=4000")
    for name, folder in (("bytes", data), ("bpe", bpe)):
        train_here(folder, box.runs / name, *QUICK, "--eval-tokens=100000")
    assert "bytes was trained on" in box.refuses("eval", "--", "--retokenize", MODEL="bytes", DATA_DIR=bpe)

    (advice,) = [note for note in command("compare", "bpe", "bytes", "--json")["notes"] if " eval " in note]
    for line in advice.splitlines()[1:]:
        setting, _, _, *words = shlex.split(line)
        box(*words, MODEL=setting.removeprefix("MODEL="))
    answer = command("compare", "bpe", "bytes", "--json")
    of_bpe, of_bytes = answer["baseline"]["evaluations"], answer["arms"][0]["evaluations"]
    (label,) = of_bpe.keys() & of_bytes.keys()
    difference = f"bytes is {of_bytes[label] - of_bpe[label]:+.4f} from the baseline's in {label}"
    assert difference in str(answer["notes"]) and advice not in answer["notes"]
    assert label.startswith("bits_per_byte")
    assert of_bytes[label] == pytest.approx(metrics(box.runs / "bytes")["bits_per_byte"], abs=0.02)


def test_the_end_of_the_training_file_is_scored_only_as_far_as_it_was_held_out(data, tmp_path):
    folder = put(tmp_path / "data/train.bin", tokens_of(data, "train")).parent
    run = train_here(folder, tmp_path / "run", *QUICK)
    result = evaluate_here(run, tmp_path / "eval", f"--input-bin={folder}", "--eval-tokens=4000")
    assert result["val_loss"] == pytest.approx(metrics(run)["val_loss"])


@pytest.mark.slow
def test_plain_eval_takes_the_validation_tokens_that_the_run_was_given(box, data, tmp_path):
    train = put(tmp_path / "mine/train.bin", tokens_of(data, "train"))
    val = put(tmp_path / "held/tokens.bin", tokens_of(data, "val"))
    box("train_tiny", "--", *BRIEF, *QUICK, "--input-bin=mine", "--input-val-bin", "held/tokens.bin", RUN_NAME="run")
    own = pytest.approx(metrics(box.runs / "run")["val_loss"])
    assert f"{val}, which are the run's own" in box("eval", MODEL="run", RUN_NAME="score").stdout
    assert json.loads((box.runs / "score/eval.json").read_text())["val_loss"] == own
    assert evaluate_here(box.runs / "run", tmp_path / "by_hand", f"--input-bin={train}")["val_loss"] == own
    val.unlink()
    with pytest.raises(UserError, match="give their place as --input-val-bin"):
        evaluate_here(box.runs / "run", tmp_path / "gone", f"--input-bin={train}")


def test_ids_of_an_unknown_tokenizer_are_scored_only_by_their_own_model(real, data, tmp_path):
    alphabet, characters = np.unique(tokens_of(data, "train"), return_inverse=True)
    folder = put(tmp_path / "characters/train.bin", characters[:30_000]).parent
    more = put(tmp_path / "more/train.bin", characters[30_000:]).parent
    run = train_here(folder, tmp_path / "run", *QUICK, f"--vocab-size={len(alphabet)}")
    for model, tokens in ((real, folder), (run, more), (run, data)):
        with pytest.raises(UserError, match="is unknown, so the ids"):
            evaluate_here(model, tmp_path / "eval", f"--input-bin={tokens}")
    assert evaluate_here(run, tmp_path / "own", f"--input-bin={folder}")["data"]["own"]
    assert evaluate_here(run, tmp_path / "vouched", f"--input-bin={more}", "--same-tokenizer")["val_loss"]
    with pytest.raises(UserError, match="holds bytes tokens, which are not those"):
        evaluate_here(run, tmp_path / "eval", f"--input-bin={data}", "--same-tokenizer")


def test_filler_is_not_scored(real, data, tmp_path):
    val = put(tmp_path / "val.bin", np.concatenate([tokens_of(data, "val"), np.zeros(4000)]))
    with pytest.raises(UserError, match="ends in a long run of id 0"):
        evaluate_here(real, tmp_path / "eval", f"--input-bin={data}", f"--input-val-bin={val}")


@pytest.mark.parametrize("padding", [" ", "<pad>"])
def test_nor_is_a_padded_text(padding, real, tmp_path):
    text = tmp_path / "padded.txt"
    text.write_text("".join(f"Line {number}{padding * number}\n" for number in range(40)))
    with pytest.raises(UserError, match="padded.txt is padding"):
        evaluate_here(real, tmp_path / "eval", f"--text={text}")


def test_samples_in_rows_of_other_lengths_have_other_labels(data, tmp_path):
    def label(context, tokens):
        run = train_here(data, tmp_path / f"run{context}", *QUICK, f"--seq-len={context}", "--row-multiple=1")
        saved = evaluate_here(run, tmp_path / f"{context}-{tokens}", f"--input-bin={data}", f"--eval-tokens={tokens}")
        return next(iter(evaluations.parse("eval", saved).measures()))

    assert label(16, 1024).endswith("sampled in rows of 16")
    assert label(32, 1024).endswith("sampled in rows of 32")
    assert label(32, 10**6).endswith(")")


@pytest.fixture(scope="module")
def lossy(text, tmp_path_factory):
    """Data of a tokenizer that drops whitespace, as that of the library's quick tour does."""
    needs_package("tokenizers")
    import tokenizers

    folder = tmp_path_factory.mktemp("lossy")
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    engine.train_from_iterator(documents(), tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["[UNK]"]))
    engine.save(str(folder / "own.json"))
    return prepare(text, folder / "data", f"--tokenizer={folder}/own.json", "--train-tokens=9000", "--val-tokens=2000")


@pytest.mark.slow
def test_text_that_a_tokenizer_loses_is_not_free(box, lossy, real, tmp_path):
    run = train_here(lossy, tmp_path / "run", *QUICK)
    (tmp_path / "new.txt").write_text("\n\n".join(documents()[-15:]))
    log = box("eval", "--", "--text", tmp_path / "new.txt", MODEL=run, RUN_NAME="score")
    result = json.loads((box.runs / "score/eval.json").read_text())
    assert (result["bits_per_byte"], result["val_loss"] > 0) == (None, True)
    assert "there are no bits per byte" in log.stdout
    assert "loses a part of its text" in box.refuses("eval", "--", "--retokenize", MODEL=real, DATA_DIR=lossy)


@pytest.mark.slow
def test_a_text_of_unknown_tokens_is_not_prepared(box, lossy, tmp_path):
    (tmp_path / "zh.txt").write_text("".join(f"{number} 这是一段分词器没有见过的文字。\n\n" for number in range(500)))
    settings = {"DATA_SOURCE": tmp_path / "zh.txt", "DATA_DIR": tmp_path / "zh", "TRAIN_TOKENS": "all"}
    assert "% of the letters at the start" in box.refuses("prepare_data", TOKENIZER=lossy, VAL_TOKENS=500, **settings)
