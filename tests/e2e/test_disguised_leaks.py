"""Validation text that is in training in another form, or that a source run has seen, never gives a verified loss."""

import json
import random
import re
import shutil
import textwrap
import unicodedata

import numpy as np
import pytest
from support import BRIEF, metrics, prepare
from support.evaluated import evaluate_here
from support.preparing import EVERYTHING, jsonl, made, manifest_of, prepared_texts, prose, put, texts_in
from support.token_sets import opened
from support.trained import train_here

from data_prep.common import BadSource
from data_prep.tokenizers import builtin
from harness.corpora import corpus_of
from harness.corpus import SCAN_LIMIT, Corpus
from harness.data_faults import leak_between, leak_fault
from harness.filler import filler_fault
from harness.leaks import find_leak
from harness.letters import Spelling
from harness.window_leaks import find_chunks, find_rows

QUICK = ["--max-train-steps=2", "--mg-every=0"]
CLEAN = prose(60, seed=1)
SENTENCES = prose(48, seed=2, words=8)
PAGES = prose(5, seed=3, words=80)
ACCENTED = [page.translate(str.maketrans("aeo", "àệő")) for page in PAGES]
NUMBERED = [page.replace(" ", " 12 ") for page in ACCENTED]
KOREAN = [page.translate(str.maketrans("aeo", "한국어")) for page in PAGES]
SUMS = [f"{a}+{b}={a + b}" for a in range(10, 22) for b in range(10, 22)]


def grouped(rows, separator):
    rows = random.Random(0).sample(rows, len(rows))
    return [separator.join(rows[at : at + 6]) for at in range(0, len(rows), 6)]


def in_order(rows, separator):
    return [separator.join(rows[at : at + 6]) for at in range(0, len(rows), 6)]


DISGUISES = {  # the validation documents, and their copies in training
    "rows inside longer documents": (SENTENCES, grouped(SENTENCES, " ")),
    "tiny rows as lines": (SUMS, grouped(SUMS, "\n")),
    "documents cut into rows": (in_order(SENTENCES, " "), SENTENCES[::-1]),
    "rows in another order": (SENTENCES, SENTENCES[::-1]),
    "lines in other documents": (in_order(SENTENCES, "\n"), grouped(SENTENCES, "\n")),
    "wrapped": (PAGES, [textwrap.fill(page, 30) for page in PAGES]),
    "with other punctuation": (PAGES, [page.replace(" ", ", ") for page in PAGES]),
    "with wide punctuation": (PAGES, [page.replace(" ", "，") for page in PAGES]),
    "with decomposed accents": (ACCENTED, [unicodedata.normalize("NFD", page) for page in ACCENTED]),
    "likewise among digits": (NUMBERED, [unicodedata.normalize("NFD", page) for page in NUMBERED]),
    "in decomposed Korean": (KOREAN, [unicodedata.normalize("NFD", page) for page in KOREAN]),
    "quoted": (PAGES, [textwrap.indent(textwrap.fill(page, 30), "> ") for page in PAGES]),
    "with other spaces and case": (PAGES, [page.replace(" ", " \t").title() for page in PAGES]),
}


@pytest.mark.parametrize("kind", DISGUISES)
def test_prepare_data_leaves_the_copies_out(kind, tmp_path):
    val, copies = DISGUISES[kind]
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(copies + CLEAN), "val.jsonl": jsonl(val)})
    out = made(corpus, tmp_path / "out", *EVERYTHING)
    assert (texts_in(out, "train"), texts_in(out, "val")) == (CLEAN, val)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["gpt2", "bpe:600"])
def test_whatever_the_tokenizer(tokenizer, box, tmp_path):
    copies = [*grouped(SENTENCES, " "), *DISGUISES["wrapped"][1]]
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(copies + CLEAN), "val.jsonl": jsonl(SENTENCES + PAGES)})
    box("prepare_data", DATA_SOURCE=corpus, DATA_DIR=tmp_path / "out", TOKENIZER=tokenizer, TRAIN_TOKENS="all")
    manifest = manifest_of(tmp_path / "out")
    assert manifest["overlap_check"]["documents_left_out"] == len(copies)
    assert manifest["splits"]["train"]["documents"] == len(CLEAN)


def test_problems_that_differ_in_a_sign_are_no_copies(tmp_path):
    train, val = ([f"{sign * a}*{b}={sign * a * b}" for a in range(10, 20) for b in range(10, 20)] for sign in (1, -1))
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(train), "val.jsonl": jsonl(val)})
    assert texts_in(made(corpus, tmp_path / "out", *EVERYTHING), "train") == train
    tokens = [corpus_of([np.array(list(row.encode())) for row in rows], 256) for rows in (val, train)]
    assert not find_leak(*tokens, Spelling.of_bytes(256), None).is_leak


def test_a_stray_row_and_a_row_that_is_a_template_cost_no_training_text(tmp_path):
    licence = prose(1, seed=4, words=30)[0]
    train = [f"{CLEAN[0]} {SENTENCES[0]}", *(f"{licence} {text}" for text in CLEAN[1:])]
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(train), "val.jsonl": jsonl([licence, *SENTENCES])})
    assert texts_in(made(corpus, tmp_path / "out", *EVERYTHING), "train") == train


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
@pytest.mark.parametrize("kind", DISGUISES)
def test_token_files_with_the_copies_are_refused(kind, tokenizer, box, tmp_path):
    val, copies = DISGUISES[kind]
    encode = builtin.load(tokenizer).encode
    folder = put(tmp_path / "own", {"train.bin": encode(copies + CLEAN).tobytes(), "val.bin": encode(val).tobytes()})
    assert "is also in the training tokens" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=folder)


def prepared(folder, train, val):
    corpus = put(folder.with_suffix(".text"), {"train.jsonl": jsonl(train), "val.jsonl": jsonl(val)})
    return prepare(corpus, folder, "--train-tokens=all")


@pytest.mark.slow
def test_so_is_a_mixture_whose_other_set_has_the_rows(box, tmp_path):
    first = prepared(tmp_path / "first", CLEAN, SENTENCES)
    second = prepared(tmp_path / "second", SENTENCES[::-1], PAGES)
    flags = [*BRIEF, f"--extra-data={second}", "--data-weights=1:1"]
    assert "100% of the validation text of" in box.refuses("train_tiny", "--", *flags, DATA_DIR=first)
    after_a_baseline = box.refuses("train_tiny", "--", *flags[:-1], DATA_DIR=first, SWEEP="data-weights=1:0,1:1")
    assert "100% of the validation text of" in after_a_baseline


@pytest.fixture
def base(box, tmp_path):
    """A run that was trained on CLEAN, data that is validated on some of that, and data that is not."""
    train_here(prepared(tmp_path / "first", CLEAN, PAGES), box.runs / "base", *QUICK)
    prepared(tmp_path / "seen", prose(60, seed=5), CLEAN[:9])
    prepared(tmp_path / "new", prose(60, seed=6), prose(9, seed=7))
    return box.runs / "base"


@pytest.mark.slow
def test_best_fit_rows_are_checked_by_what_they_score(box, tmp_path):
    abstracts = prose(12, seed=8, words=8)
    papers = [f"{abstract}\n{body}" for abstract, body in zip(abstracts, prose(12, seed=9, words=600), strict=True)]
    first = prepared(tmp_path / "first", [*CLEAN, *abstracts], PAGES)
    train_here(first, box.runs / "base", *QUICK, "--seq-len=128")
    data = prepared(tmp_path / "papers", prose(20, seed=10, words=600), papers)
    tuning = {"INIT_FROM": "base", "DATA_DIR": data}
    box("train", "--", "--packing=contiguous", DRY_RUN=1, **tuning)
    assert "which this run starts from, was trained on" in box.refuses("train", "--", "--packing=best_fit", **tuning)
    scoring = ["eval", "--", "--packing=best_fit"]
    assert "base was trained on" in box.refuses(*scoring, MODEL="base", DATA_DIR=data)


@pytest.mark.slow
def test_also_within_one_preparation(box, tmp_path):
    abstracts = prose(12, seed=8, words=25)
    papers = [f"{abstract}\n{body}" for abstract, body in zip(abstracts, prose(12, seed=9, words=1500), strict=True)]
    bodies = prose(12, seed=10, words=1500)
    flags = ["--", *BRIEF, "--seq-len=256", "--packing=best_fit"]

    def with_reviews_of(name, quoted):
        reviews = [f"{abstract}\n{body}" for abstract, body in zip(quoted, bodies, strict=True)]
        return prepared(tmp_path / name, reviews, papers)

    assert "--packing contiguous" in box.refuses("train_tiny", *flags, DATA_DIR=with_reviews_of("quoted", abstracts))
    box("train_tiny", *flags, DATA_DIR=with_reviews_of("others", prose(12, seed=11, words=25)), DRY_RUN=1)


@pytest.mark.slow
def test_a_fine_tuning_needs_its_sources_tokens_wherever_they_are(box, base, tmp_path):
    (tmp_path / "first").rename(tmp_path / "moved")
    seen = {"INIT_FROM": "base", "DATA_DIR": tmp_path / "seen"}
    message = box.refuses("train", **seen)
    assert f"are no longer at {tmp_path}/first" in message and "--init-data" in message
    assert "was trained on 100% of the validation text" in box.refuses("train", "--", "--init-data=moved", **seen)

    box("train", "--", *QUICK, "--init-data=moved", INIT_FROM="base", DATA_DIR=tmp_path / "new", RUN_NAME="tuned")
    assert "not checked" not in box("verify", "tuned").stdout
    assert "base was trained on 100%" in box.refuses("eval", MODEL="tuned", DATA_DIR=tmp_path / "seen")
    assert "nor at" in box.refuses("train", "--", "--init-data=mistyped", **seen)

    scoring = {"MODEL": "base", "DATA_DIR": tmp_path / "new", "RUN_NAME": "scored"}
    assert "name their place as --training-data" in box.refuses("eval", **scoring)
    box("eval", "--", "--training-data=moved", **scoring)
    scored = json.loads((box.runs / "scored/eval.json").read_text())["data"]
    assert (scored["path"], scored["training_text"]) == (f"{tmp_path}/new", "absent")


@pytest.mark.slow
def test_each_source_of_a_sweep_is_checked(box, base, tmp_path):
    train_here(tmp_path / "new", box.runs / "clean", *QUICK)
    sweep = f"init-from={box.runs / 'clean'},{base}"
    message = box.refuses("train", INIT_FROM="clean", DATA_DIR=tmp_path / "seen", SWEEP=sweep)
    assert "base, which this run starts from, was trained on 100%" in message


@pytest.mark.slow
def test_an_ancestor_counts_although_another_run_has_taken_its_place(box, base, tmp_path):
    box("train", "--", *QUICK, INIT_FROM="base", DATA_DIR=tmp_path / "new", RUN_NAME="tuned")
    shutil.rmtree(base)
    for _ in ("deleted", "replaced"):
        message = box.refuses("train", INIT_FROM="tuned", DATA_DIR=tmp_path / "seen")
        assert "base, which this run starts from, was trained on 100%" in message
        assert "base was trained on 100%" in box.refuses("eval", MODEL="tuned", DATA_DIR=tmp_path / "seen")
        train_here(tmp_path / "new", base, *QUICK)


@pytest.mark.slow
def test_weights_without_a_record_need_the_users_word_which_verify_and_eval_repeat(box, base, tmp_path):
    weights = put(tmp_path / "sent", {"model.safetensors": (base / "model.safetensors").read_bytes()})
    shutil.copy(base / "trainer.py", weights)
    settings = {"INIT_FROM": weights / "model.safetensors", "DATA_DIR": tmp_path / "new"}
    assert "nothing says what sent" in box.refuses("train", **settings)

    box("train", "--", *QUICK, "--assume-unseen", RUN_NAME="tuned", **settings)
    assert metrics(box.runs / "tuned")["data"]["assumed_unseen"] == ["sent"]
    assert "was not checked against that of sent" in box("verify", "tuned").stdout
    box("eval", MODEL="tuned", DATA_DIR=tmp_path / "new", RUN_NAME="scored")
    assert json.loads((box.runs / "scored/eval.json").read_text())["data"]["training_text"] == "unknown"


@pytest.mark.slow
def test_lost_tokens_are_noticed_before_the_new_data_is_there(box, base, tmp_path):
    shutil.rmtree(tmp_path / "first")
    assert "are no longer at" in box.refuses("train", INIT_FROM="base", DATA_DIR=tmp_path / "to_come")


@pytest.mark.slow
def test_a_source_of_many_bare_tokens_lends_its_tokenizer_and_is_said_to_be_sampled(box, tmp_path):
    big = tmp_path / "big/train.bin"
    big.parent.mkdir()
    np.random.default_rng(0).integers(257, size=SCAN_LIMIT + 10**6, dtype=np.uint16).tofile(big)
    box("train_tiny", "--", *BRIEF, *QUICK, "--eval-tokens=2000", DATA_DIR=big.parent, RUN_NAME="base")
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(CLEAN), "val.jsonl": jsonl(PAGES)})
    box("prepare_data", DATA_SOURCE=corpus, DATA_DIR=tmp_path / "new", TOKENIZER="base", TRAIN_TOKENS="all")
    assert manifest_of(tmp_path / "new")["tokenizer"] == "bytes"
    box("train", "--", *QUICK, INIT_FROM="base", DATA_DIR=tmp_path / "new", RUN_NAME="tuned")
    assert "the training text of base was only sampled" in box("verify", "tuned").stdout
    new = f"--input-bin={tmp_path}/new"
    assert evaluate_here(box.runs / "tuned", tmp_path / "own", new)["data"]["training_text"] == "sampled"
    job = box("eval", MODEL="base", DATA_DIR=tmp_path / "new", DRY_RUN=1).stdout
    big.unlink()  # as on another host
    scored = evaluate_here(box.runs / "base", tmp_path / "eval", new, re.search(r"--unseen=[\w:]+", job)[0])
    assert scored["data"]["training_text"] == "sampled"


# Text that many documents share

STORY = " ".join(prose(1, seed=20, words=2000))
CONTEXTS = prose(20, seed=21, words=80)
RECURRING = {
    "windows": [STORY[at : at + 512] for at in range(0, len(STORY) - 512, 4)],
    "contexts": [f"{CONTEXTS[number % 20]}\n{question}" for number, question in enumerate(prose(600, 22, words=15))],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECURRING)
def test_text_that_recurs_in_many_rows_is_no_template(kind, box, tmp_path):
    rows = random.Random(0).sample(RECURRING[kind], len(RECURRING[kind]))
    settings = {"DATA_SOURCE": put(tmp_path / "corpus", {"rows.jsonl": jsonl(rows)}), "DATA_DIR": tmp_path / "out"}
    settings |= {"TOKENIZER": "bytes", "TRAIN_TOKENS": "all", "VAL_TOKENS": 20_000}
    assert "is also in many training documents" in box.refuses("prepare_data", **settings)
    box("prepare_data", "--", "--keep-repeats", **settings)
    assert "is also in the training tokens" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=tmp_path / "out")


@pytest.mark.parametrize("budget", ["all", 1000])
def test_documents_that_share_only_boilerplate_can_be_kept(budget, tmp_path):
    """Each page has a line of markup in common with one that is held out."""
    markup = prose(5, seed=23, words=20)
    val = [f"{line}\n{page}" for line, page in zip(markup, PAGES, strict=True)]
    train = [f"{line}\n{page}" for line, page in zip(markup, prose(5, seed=24, words=80), strict=True)] + CLEAN
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(train), "val.jsonl": jsonl(val)})
    flags = [*EVERYTHING, f"--train-tokens={budget}"]
    assert texts_in(made(corpus, tmp_path / "usual", *flags), "train")[0] == CLEAN[0]
    kept = made(corpus, tmp_path / "kept", *flags, "--keep-repeats")
    assert texts_in(kept, "train")[0] == train[0] and not manifest_of(kept)["overlap_check"]
    assert opened(kept).train.length == (len(builtin.encode_bytes(train)) if budget == "all" else budget)


@pytest.mark.parametrize("copies", [1, 4])
def test_a_context_that_fills_several_rows_of_validation_could_be_copied(copies, box, tmp_path):
    val = [context for context in CONTEXTS for _ in range(copies)]
    data = prepared(tmp_path / "text", CLEAN, val)
    pairs = list(zip(prose(len(val) + 60, seed=25, words=4), val + CLEAN, strict=True))
    replies = prepared_chats(tmp_path / "chats", chats(pairs[-60:], "Hi."), chats(pairs[:-60], "Hi."))
    assert bool(filler_fault(opened(data), "val")) == bool(filler_fault(opened(replies), "val")) == (copies > 1)
    if copies > 1:
        assert "repeats a document or a reply" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=data)


BEST_FIT = ["train_tiny", "--", *BRIEF, "--packing=best_fit", "--seq-len=1024", "--total-batch-size=2048"]
STORIES = [prose(1, seed=100 + number, words=30 + number)[0] for number in range(40)]


@pytest.mark.slow
def test_so_could_copies_that_are_far_apart_once_they_are_packed(box, tmp_path):
    flags = [*BEST_FIT, "--eval-tokens=100000"]
    box(*flags, DATA_DIR=prepared(tmp_path / "once", CLEAN, STORIES), DRY_RUN=1)
    twice = prepared(tmp_path / "twice", CLEAN, STORIES * 2)
    box(*flags, "--packing=contiguous", DATA_DIR=twice, RUN_NAME="run")
    assert "repeats a document or a reply" in box.refuses(*flags, DATA_DIR=twice)
    assert "repeats a document" in box.refuses("eval", "--", "--packing=best_fit", MODEL="run", DATA_DIR=twice)


@pytest.mark.slow
def test_one_long_validation_text_is_not_scored_by_its_first_row(box, tmp_path):
    data = prepared(tmp_path / "long", CLEAN, [" ".join(STORIES)])
    assert "of the validation tokens in" in box.refuses(*BEST_FIT, DATA_DIR=data)
    box(*BEST_FIT, "--packing=contiguous", DATA_DIR=data, DRY_RUN=1)


@pytest.mark.parametrize("is_shared", [False, True])
def test_lines_are_found_without_knowing_the_tokenizer(is_shared, box, tmp_path):
    lines = prose(1200, seed=27, words=9)
    val = random.Random(0).sample(lines[:1000], 200) if is_shared else lines[1000:]
    signs = sorted({*"".join(lines), "\n"}, key=lambda sign: ord(sign) % 7)
    for name, its_lines in (("train", lines[:1000]), ("val", val)):
        np.array([signs.index(sign) for sign in "\n".join(its_lines)], np.uint16).tofile(tmp_path / f"{name}.bin")
    flags = ["train_tiny", "--", *BRIEF, f"--vocab-size={len(signs)}"]
    printed = box(*flags, DATA_DIR=tmp_path / "*.bin", DRY_RUN=1, ok=not is_shared).text
    assert ("is also in the training tokens" in printed) == is_shared


def test_a_few_versions_of_one_text_are_no_template(tmp_path):
    book = " ".join(STORIES)
    texts = {"train_1.txt": book, "train_2.txt": f"A second draft. {book} The end.", "val.txt": book[:5000]}
    with pytest.raises(BadSource, match="of the held-out text"):
        made(put(tmp_path / "corpus", texts), tmp_path / "out", *EVERYTHING)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--keep-repeats"]])
@pytest.mark.parametrize(("size", "overlap"), [(150, 75), (500, 50), (1000, 100), (500, 0)])
def test_chunks_that_overlap_are_refused_however_they_were_prepared(size, overlap, flags, box, tmp_path):
    text = prose(1, seed=26, words=15_000)[0]
    chunks = [text[at : at + size] for at in range(0, len(text) - size, size - overlap)]
    corpus = put(tmp_path / "corpus", {"rows.jsonl": jsonl(random.Random(0).sample(chunks, len(chunks)))})
    out = made(corpus, tmp_path / "out", *EVERYTHING, "--tokenizer=gpt2", "--val-tokens=4000", *flags)
    if not overlap:
        assert not leak_fault(opened(out))
    else:
        assert "so the loss would be too low" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=out)


def test_stories_from_a_small_grammar_are_no_chunks():
    rng = random.Random(0)
    people = ["Mary", "John", "Sandra", "Daniel"]
    verbs = ["moved", "went", "went back", "journeyed", "travelled"]
    rooms = ["bathroom", "hallway", "garden", "office", "kitchen", "bedroom"]
    sentences = [f"{person} {verb} to the {room}." for person in people for verb in verbs for room in rooms]
    stories = [" ".join(rng.choices(sentences, k=10)) for _ in range(10_200)]
    documents = [np.frombuffer(story.encode(), np.uint8) for story in stories]
    overlap = find_chunks(corpus_of(documents[:200], 256), corpus_of(documents[200:], 256), Spelling.of_bytes(256))
    assert overlap.share > 0.05 and not overlap.is_leak


@pytest.mark.parametrize("letters", [70, 400])
def test_fixed_replies_and_a_revised_one_are_no_repeated_documents(letters, tmp_path):
    pairs = [(ticket, CONTEXTS[number % 4][:letters]) for number, ticket in enumerate(prose(220, seed=27, words=200))]
    fixed = prepared_chats(tmp_path / "fixed", chats(pairs[20:], "Hi."), chats(pairs[:20], "Hi."))
    assert not filler_fault(opened(fixed), "val")

    rows = []
    for number, draft in enumerate(prose(40, seed=28, words=80)):
        turns = [f"Write speech {number}.", draft, "Add a word.", f"{draft} yes"]
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
        rows.append(json.dumps({"messages": messages}) + "\n")
    revised = prepared_chats(tmp_path / "revised", "".join(rows[10:]), "".join(rows[:10]))
    assert not filler_fault(opened(revised), "val")


# Sliding windows


@pytest.mark.slow
@pytest.mark.parametrize(("width", "stride"), [(64, 1), (128, 16), (128, 64)])
def test_windows_over_one_text_that_were_split_at_random_are_refused(width, stride, box, tmp_path):
    ids = np.random.default_rng(0).integers(65, size=1000 * stride + width)
    windows = np.lib.stride_tricks.sliding_window_view(ids, width)[::stride]
    flags = ["train_tiny", "--", *BRIEF, "--vocab-size=65"]

    def save(train, val):
        np.save(tmp_path / "train.npy", np.ascontiguousarray(train))
        np.save(tmp_path / "val.npy", np.ascontiguousarray(val))

    shuffled = np.random.default_rng(1).permutation(windows)
    save(shuffled[100:], shuffled[:100])
    assert "is also in the training tokens" in box.refuses(*flags, DATA_DIR=tmp_path)
    save(windows[:800], windows[900:])
    assert f"begins with the last {width - stride} tokens" in box.refuses(*flags, DATA_DIR=tmp_path)
    save(windows[:800], np.random.default_rng(2).integers(65, size=(100, width)))
    box(*flags, DATA_DIR=tmp_path, DRY_RUN=1)


def test_short_examples_that_both_arrays_have_are_refused(box, tmp_path):
    rows = np.random.default_rng(0).permutation([[a, 31, b, 32, (a + b) % 31] for a in range(31) for b in range(31)])
    flags = ["train_tiny", "--", *BRIEF, "--vocab-size=33", "--seq-len=4"]
    np.save(tmp_path / "val.npy", rows[:200])
    np.save(tmp_path / "train.npy", np.random.default_rng(1).permutation(rows))
    assert "100% of the validation text" in box.refuses(*flags, DATA_DIR=tmp_path)
    np.save(tmp_path / "train.npy", rows[200:])
    box(*flags, DATA_DIR=tmp_path, DRY_RUN=1)


def test_short_rows_of_running_text_may_recur_by_chance():
    def in_rows(texts):
        corpus = corpus_of([np.frombuffer(" ".join(texts).encode(), np.uint8)], 256)
        return Corpus([corpus.shards[0]._replace(row_length=4)])

    overlap = find_rows(in_rows(prose(40, seed=1)), in_rows(prose(2000, seed=2)), Spelling.of_bytes(256))
    assert overlap.share > 0.05 and not overlap.is_leak


def test_rows_that_all_begin_with_one_instruction_are_no_windows(tmp_path):
    rng = random.Random(0)
    texts = [f"Sort the following numbers in ascending order.\n{rng.randbytes(20).hex()}" for _ in range(440)]
    rows = builtin.encode_bytes(texts).reshape(len(texts), -1)
    np.save(tmp_path / "train.npy", rows[:400])
    np.save(tmp_path / "val.npy", rows[400:])
    assert not leak_fault(opened(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
def test_validation_chunks_that_overlap_are_refused(tokenizer, box, tmp_path, gpt2):
    (page,) = prose(1, seed=4, words=1500)

    def in_chunks(stride):
        chunks = [f"Title: Plays\n{page[at : at + 200]}<|endoftext|>" for at in range(0, len(page), stride)]
        return prepared_texts(tmp_path / str(stride), CLEAN, chunks, f"--tokenizer={tokenizer}")

    assert "could copy 17% of the validation" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=in_chunks(160))
    assert not filler_fault(opened(in_chunks(200)), "val")


@pytest.mark.parametrize(("stride", "is_refused"), [(160, True), (200, False)])
def test_so_are_chunks_under_the_titles_of_their_pages(stride, is_refused, tmp_path):
    titled = zip(SENTENCES, prose(6, seed=4, words=250), strict=False)
    chunks = [f"{title}\n{page[at : at + 200]}" for title, page in titled for at in range(0, len(page), stride)]
    assert ("could copy" in filler_fault(opened(prepared_texts(tmp_path / "data", CLEAN, chunks)), "val")) == is_refused


def test_a_frame_around_each_document_is_no_overlap(tmp_path):
    framed = [f"=== entry ===\n{sentence}\n=== entry ===" for sentence in SENTENCES]
    assert not filler_fault(opened(prepared_texts(tmp_path / "framed", CLEAN, framed)), "val")


@pytest.mark.parametrize("seed", range(3))
def test_pictures_on_a_plain_background_are_no_overlap(seed, tmp_path):
    rng = random.Random(seed)
    pictures = ["0" * rng.randrange(60) + rng.randbytes(40).hex() + "0" * rng.randrange(60) for _ in range(150)]
    assert not filler_fault(opened(prepared_texts(tmp_path / "pictures", CLEAN, pictures)), "val")


# Padding as text


def with_tails(texts, marker, lengths=12):
    return [text + marker * (number % lengths) for number, text in enumerate(texts)]


@pytest.mark.slow
def test_padding_that_was_decoded_is_refused(box, tmp_path, gpt2):
    data = prepared_texts(tmp_path / "data", CLEAN, with_tails(SENTENCES, "<|endoftext|>"), "--tokenizer=gpt2")
    assert "padding, written out as <|endoftext|>" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=data)


@pytest.mark.parametrize("marker", [" [PAD]", "</s>", "<｜end▁of▁sentence｜>", "</div>", " <unk>", "-="])
def test_markup_and_unknown_words_are_no_padding(marker, tmp_path):
    data = prepared_texts(tmp_path / "data", CLEAN, with_tails(SENTENCES, marker, lengths=9))
    is_padding = marker not in ("</div>", " <unk>", "-=")
    assert ("is padding" in filler_fault(opened(data), "val")) == is_padding


@pytest.mark.parametrize("marker", ["<unk>", "!"])
def test_a_sign_that_text_has_too_is_padding_only_at_an_edge(marker, tmp_path):
    padded = [*with_tails(SENTENCES, marker * 4), *prose(200, seed=5, words=8)]  # most documents have none
    assert "is padding" in filler_fault(opened(prepared_texts(tmp_path / "end", CLEAN, padded)), "val")
    on_the_left = [marker * 4 * (number % 12) + text for number, text in enumerate(SENTENCES)]
    assert "is padding" in filler_fault(opened(prepared_texts(tmp_path / "start", CLEAN, on_the_left)), "val")
    alike = [text + marker * (32 - len(text)) for text in SUMS]
    assert "is padding" in filler_fault(opened(prepared_texts(tmp_path / "alike", CLEAN, alike)), "val")
    within = [f"{text} end" for text in padded]
    assert not filler_fault(opened(prepared_texts(tmp_path / "within", CLEAN, within)), "val")


WITH_SPACES = {
    "on the right": [text.ljust(100) for text in SENTENCES],
    "on the left": [text.rjust(100) for text in SENTENCES],
    "in each line": in_order([text.ljust(100) for text in SENTENCES], "\r\n"),
}


@pytest.mark.parametrize("side", WITH_SPACES)
def test_text_that_is_padded_with_spaces_is_refused(side, box, tmp_path):
    data = prepared_texts(tmp_path / "data", CLEAN, WITH_SPACES[side])
    assert "is padding with spaces" in box.refuses("train_tiny", "--", *BRIEF, DATA_DIR=data)


def test_indentation_is_no_padding(tmp_path):
    pieces = [f"{' ' * 4 * (number % 5)}{text}\n{' ' * 12}\n{text[::-1]}  " for number, text in enumerate(SENTENCES)]
    assert not filler_fault(opened(prepared_texts(tmp_path / "data", CLEAN, pieces)), "val")


def test_nor_are_the_many_depths_of_single_lines_of_code(tmp_path):
    depths = [8, 12, 16, 8, 12, 20] * 7 + [9, 10, 13, 18, 21, 26]  # the last are continuation lines
    lines = [" " * depth + text for depth, text in zip(depths, SENTENCES, strict=True)]
    assert not filler_fault(opened(prepared_texts(tmp_path / "data", CLEAN, lines)), "val")


def test_padding_counts_in_replies_and_not_in_prompts(tmp_path):
    prompts, replies = zip(*PAIRS[:40], strict=True)
    faults = []
    for name, sides in {
        "a": (with_tails(prompts, "<pad>"), replies),
        "b": (prompts, with_tails(replies, "<pad>")),
    }.items():
        data = prepared_chats(tmp_path / name, chats(PAIRS[40:], "Hi."), chats(zip(*sides, strict=True), "Hi."))
        faults.append(filler_fault(opened(data), "val"))
    assert not faults[0] and "written out as <pad>" in faults[1]


# Conversations

QUESTIONS = prose(340, seed=8, words=7)
PAIRS = list(zip(QUESTIONS, prose(340, seed=9, words=7), strict=True))


def chats(pairs, system):
    roles = ("system", "user", "assistant")
    rows = []
    for pair in pairs:
        messages = [{"role": role, "content": content} for role, content in zip(roles, (system, *pair), strict=True)]
        rows.append(json.dumps({"messages": messages}) + "\n")
    return "".join(rows)


def prepared_chats(folder, train, val, *flags):
    corpus = put(folder.with_suffix(".text"), {"train.jsonl": train, "val.jsonl": val})
    return made(corpus, folder, *EVERYTHING, *flags)


@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
def test_a_conversation_under_another_system_prompt_is_a_repeat(tokenizer, tmp_path):
    train = chats(PAIRS, "You are a concise assistant.")
    val = chats(PAIRS[:40], "You are a helpful assistant.")
    manifest = manifest_of(prepared_chats(tmp_path / "out", train, val, f"--tokenizer={tokenizer}"))
    assert (manifest["overlap_check"]["documents_left_out"], manifest["splits"]["train"]["documents"]) == (40, 300)


@pytest.mark.slow
def test_replies_that_the_source_has_read_as_text_are_refused(box, tmp_path):
    texts = [f"Question: {question}\nAnswer: {answer}" for question, answer in PAIRS[:100]]
    train_here(
        prepared(tmp_path / "first", texts, PAGES),
        box.runs / "base",
        *QUICK,
        "--seq-len=256",
        "--total-batch-size=1024",
    )
    seen = prepared_chats(tmp_path / "seen", chats(PAIRS[100:], "Hi."), chats(PAIRS[:40], "Hi."))
    assert "was trained on 100% of the validation text" in box.refuses("train", INIT_FROM="base", DATA_DIR=seen)


LABELLED = [
    (f"{question} {PAGES[1]}", "positive" if number % 2 else "negative") for number, question in enumerate(QUESTIONS)
]


@pytest.mark.parametrize("pairs", [PAIRS, LABELLED], ids=["answers", "labels after a long instruction"])
def test_two_sets_may_share_their_prompts(pairs, tmp_path):
    first = prepared_chats(tmp_path / "first", chats(pairs[:100], PAGES[0]), chats(pairs[100:140], PAGES[0]))
    second = prepared_chats(tmp_path / "second", chats(pairs[140:300], PAGES[0]), chats(pairs[300:], PAGES[0]))
    assert not leak_between(opened(first), opened(second))


def test_but_not_their_conversations_although_the_replies_are_labels(tmp_path):
    pairs = [(question, "yes") for question in QUESTIONS]
    first = prepared_chats(tmp_path / "first", chats(pairs[:100], PAGES[0]), chats(pairs[100:140], PAGES[0]))
    second = prepared_chats(tmp_path / "second", chats(pairs[130:300], PAGES[0]), chats(pairs[300:], PAGES[0]))
    assert "25% of the validation text" in leak_between(opened(first), opened(second))


def test_nor_do_equal_numbers_after_one_long_instruction_make_a_leak(tmp_path):
    pairs = [(f"{question} {PAGES[1]}", str(number % 50)) for number, question in enumerate(QUESTIONS)]
    first = prepared_chats(tmp_path / "first", chats(pairs[:100], "Hi."), chats(pairs[100:140], "Hi."))
    second = prepared_chats(tmp_path / "second", chats(pairs[140:300], "Hi."), chats(pairs[300:], "Hi."))
    assert not leak_between(opened(first), opened(second))
    third = prepared_chats(tmp_path / "third", chats(pairs[100:300], "Hi."), chats(pairs[300:], "Hi."))
    assert "100% of the validation text" in leak_between(opened(first), opened(third))


def test_nor_do_equal_numbers_in_a_fixed_phrase(tmp_path):
    pairs = [
        (question, f"The final answer is boxed{{{100 + number % 50}}}.") for number, question in enumerate(QUESTIONS)
    ]
    first = prepared_chats(tmp_path / "first", chats(pairs[:100], "Hi."), chats(pairs[100:140], "Hi."))
    second = prepared_chats(tmp_path / "second", chats(pairs[140:300], "Hi."), chats(pairs[300:], "Hi."))
    assert not leak_between(opened(first), opened(second))


TEMPLATES = ["Translate: {}", "Please put the following sentence into French. {}", "{} How is that said in French?"]


@pytest.mark.parametrize("words", [10, 30])
def test_an_example_under_another_template_is_a_repeat(words, tmp_path):
    examples = list(zip(prose(100, 10, words), prose(100, 11, words), strict=True))
    rows = [[(template.format(source), reply) for source, reply in examples] for template in TEMPLATES]
    out = prepared_chats(
        tmp_path / "out", chats(rows[1] + rows[2], "Hi."), chats(rows[0][:20], "Hi."), "--tokenizer=gpt2"
    )
    assert manifest_of(out)["overlap_check"]["documents_left_out"] == 40


def test_another_question_with_the_same_answer_is_none(tmp_path):
    pairs = [
        (TEMPLATES[1].format(question), f"The answer to your question is {number % 50}.")
        for number, question in enumerate(QUESTIONS)
    ]
    out = prepared_chats(tmp_path / "out", chats(pairs[:300], "Hi."), chats(pairs[300:], "Hi."), "--tokenizer=gpt2")
    assert manifest_of(out)["overlap_check"]["documents_left_out"] == 0


@pytest.mark.slow
def test_a_glob_over_folders_of_conversations_can_be_fine_tuned_on(box, base, tmp_path):
    for number in (0, 1):
        pairs = list(zip(prose(60, 30 + number, words=2), prose(60, 32 + number, words=2), strict=True))
        prepared_chats(tmp_path / f"chat{number}", chats(pairs[:50], "Hi."), chats(pairs[50:], "Hi."))
    box("train", INIT_FROM="base", DATA_DIR=tmp_path / "chat?/*.bin", DRY_RUN=1)


def test_nor_is_one_with_the_same_canned_reply(tmp_path):
    canned = prose(10, seed=12, words=22)
    pairs = [(ticket, canned[number % 10]) for number, ticket in enumerate(prose(340, seed=13, words=80))]
    out = prepared_chats(tmp_path / "out", chats(pairs[:320], "Hi."), chats(pairs[320:], "Hi."), "--tokenizer=gpt2")
    assert manifest_of(out)["overlap_check"]["documents_left_out"] == 0


def test_but_a_long_reply_that_was_given_five_prompts_is_one(tmp_path):
    replies = prose(60, seed=14, words=30)
    pairs = [(prompt, replies[number % 60]) for number, prompt in enumerate(prose(300, seed=15, words=80))]
    out = prepared_chats(tmp_path / "out", chats(pairs[15:], "Hi."), chats(pairs[:15], "Hi."))
    assert manifest_of(out)["overlap_check"]["documents_left_out"] == 15 * 4


@pytest.mark.parametrize("has_answers", [True, False])
def test_short_answers_that_follow_their_questions_in_a_text_are_found(has_answers, tmp_path):
    pairs = list(zip(prose(90, seed=16, words=10), prose(90, seed=17, words=2), strict=True))
    answers = [answer for _, answer in pairs] if has_answers else prose(90, seed=18, words=2)
    rows = [f"Q: {question}\nA: {answer}" for (question, _), answer in zip(pairs, answers, strict=True)]
    text = prepared(tmp_path / "text", rows, PAGES)
    tuning = prepared_chats(tmp_path / "chats", chats(pairs[30:], "Hi."), chats(pairs[:30], "Hi."))
    assert bool(leak_between(opened(tuning), opened(text))) == has_answers


def test_drawings_that_differ_only_in_their_spaces_are_different(tmp_path):
    rng = random.Random(0)
    mazes = ["\n".join(f"#{''.join(rng.choices('# ', k=14))}#" for _ in range(16)) for _ in range(100)]
    corpus = put(tmp_path / "corpus", {"train.jsonl": jsonl(mazes[9:]), "val.jsonl": jsonl(mazes[:10])})
    assert texts_in(made(corpus, tmp_path / "out", *EVERYTHING), "train") == mazes[10:]
