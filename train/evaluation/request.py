"""What an evaluation is asked to do: its flags, checked against model, data and tasks. No model is built."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluation import chat_files, chat_tasks, core_tasks, hub_model
from evaluation.loss import Mixture, choose_mixture, codec_of, is_own_validation, read_text, validation_text
from evaluation.training_text import find_training_text, share_asked_in_training
from harness.batches import ValidationRows
from harness.codec import Codec
from harness.config import PACKINGS
from harness.data import Data
from harness.data_faults import training_file_in_validation
from harness.errors import MissingData, UserError
from harness.files import read_json
from harness.filler import filler_fault
from harness.flags import Parser
from harness.kernels import DTYPES
from harness.letters import MOST_SHARED
from harness.packed_faults import packing_fault
from harness.padding import padded_text_fault
from harness.samples import sample_of_text
from harness.saved_files import is_written_by_a_run
from harness.surveys import has_tokens
from harness.trained_on import places_in
from harness.vocabulary import UNKNOWN, UnknownTokenizer, recorded_surveys
from inference.conversation import ChatFormat
from inference.saved_model import SavedModel
from train_gpt import Config

USAGE = """Score a model: its loss on validation tokens or on a text, and its accuracy on CORE's or ChatCORE's tasks.

    MODEL=RUN bash submit.sh eval -- --tasks copa,winograd
    MODEL=RUN bash submit.sh eval -- --chat-tasks standard
    python train/eval_model.py --model runs/NAME --input-bin DATA --run-dir runs/NAME-eval
"""
LONGEST_ROW = 2048  # for the loss of a model from the hub, whose context may be far longer than it needs


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def make_parser() -> Parser:
    parser = Parser(description=USAGE, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", metavar="RUN", required=True, help="a run folder, a file of weights, or hf:NAME; a job takes MODEL")

    # The loss
    add(
        "--input-bin",
        metavar="DATA",
        default="",
        help="the data whose validation tokens are scored; a job takes DATA_DIR",
    )
    add(
        "--input-val-bin",
        metavar="DATA",
        default="",
        help="the validation tokens, if they are not the val files of that data",
    )
    add(
        "--eval-tokens",
        metavar="N",
        type=count,
        help="the most validation tokens to score; by default as many as the run did",
    )
    add("--packing", choices=PACKINGS, help="how the validation tokens are cut into rows; by default as the run did")
    add("--retokenize", action="store_true", help="decode the validation tokens, for a model with another tokenizer")
    add(
        "--same-tokenizer",
        action="store_true",
        help="trust that tokens without a manifest are of the model's tokenizer",
    )
    add(
        "--training-data",
        metavar="PLACES",
        default="",
        help="where the model's training tokens lie now, if they have moved; commas separate several places",
    )
    add("--allow-training-text", action="store_true", help="score even text that the model was trained on")
    add("--text", metavar="FILE", type=Path, help="score this file of plain text in place of the validation tokens")
    add(
        "--mixture",
        nargs="?",
        const="best",
        choices=("best", "recent", "equal", "fitted"),
        help="score the run's mixture of checkpoints in place of its single model",
    )

    # The tasks
    add("--tasks", metavar="LABELS", help="score CORE's tasks: give core for all, or labels such as copa,winograd")
    add(
        "--bundle",
        metavar="PATH",
        default="",
        help="the folder, zip file or address of CORE's task files; a job takes EVAL_BUNDLE",
    )
    add(
        "--chat-tasks",
        metavar="LABELS",
        help="score a chat model: give standard for arc_easy, arc_challenge, mmlu and gsm8k, or some of those. "
        "ChatCORE is standard,humaneval. HumanEval runs the code that the model writes, with no sandbox",
    )
    add(
        "--chat-data",
        metavar="DIR",
        default="",
        help="a folder with each chat task's LABEL.parquet or LABEL.jsonl, in place of the hub",
    )
    add(
        "--questions",
        metavar="FILE",
        type=Path,
        help="score a chat model on your own file of questions, in GSM8K's or MMLU's form",
    )
    add(
        "--limit",
        metavar="N",
        type=count,
        default=0,
        help="the most items of each task; the result is then not CORE or ChatCORE",
    )
    add(
        "--val",
        action=argparse.BooleanOptionalAction,
        help="score the validation tokens beside the tasks; by default this is done only if they are the run's own",
    )

    # How it runs
    add("--trust-remote-code", action="store_true", help="let a model in transformers' format run its own code")
    add("--device", default="auto", choices=("auto", "cpu", "cuda"), help="auto takes a GPU if there is one")
    add("--precision", default="auto", choices=("auto", *DTYPES), help="auto takes the run's, if the device has it")
    add(
        "--device-batch-size",
        metavar="N",
        type=count,
        help="rows in a batch; by default 8 of a full context on a GPU, and 32 where replies are generated",
    )
    add(
        "--run-dir",
        metavar="DIR",
        default=os.environ.get("SLOWRUN_RUN_DIR", ""),
        help="the folder in which eval.json is written",
    )

    # Set by the launcher
    for name in ("--model-name", "--text-name", "--questions-name"):  # what to record, where the job is given a copy
        add(name, default="", help=argparse.SUPPRESS)
    add("--unseen", default="", help=argparse.SUPPRESS)  # what was checked at submission: DIGEST[:VERDICT]
    return parser


def chat_labels(args: argparse.Namespace) -> list[str]:
    return [] if args.chat_tasks is None else chat_tasks.choose_labels(args.chat_tasks)


def has_chat_tasks(args: argparse.Namespace) -> bool:
    return args.chat_tasks is not None or args.questions is not None


def has_tasks(args: argparse.Namespace) -> bool:
    return args.tasks is not None or has_chat_tasks(args)


def refuse_contradictions(args: argparse.Namespace) -> None:
    """A flag that would have no effect is refused, as the user expects one."""
    is_from_the_hub = args.model.startswith("hf:")
    if args.limit and not has_tasks(args):
        raise UserError("--limit needs --tasks, --chat-tasks or --questions")
    if args.questions == Path():
        raise UserError("--questions is empty: give it a file")
    if args.chat_data and args.chat_tasks is None:
        raise UserError("--chat-data needs --chat-tasks. For a file of your own questions, give --questions")
    if args.val is False and not has_tasks(args) and not args.text:
        raise UserError("--no-val leaves nothing to score: add --tasks")
    if args.text and args.val:
        raise UserError("--text takes the place of the validation tokens: leave --val out")
    if (args.text is not None or args.val is False) and (args.retokenize or args.eval_tokens):
        raise UserError("--retokenize and --eval-tokens are for validation tokens, and none are scored: leave them out")
    if args.packing and (args.text is not None or args.val is False or args.retokenize):
        raise UserError("--packing is for rows of validation tokens, and none are scored: leave it out")
    if args.same_tokenizer and args.retokenize:
        raise UserError("--same-tokenizer and --retokenize say opposite things: leave one out")
    if args.mixture and has_tasks(args):
        raise UserError("a mixture has only a loss, as its members never run together: leave out --tasks, or --mixture")
    if args.mixture and is_from_the_hub:
        raise UserError("--mixture is for a run, not for hf:NAME: leave it out")
    if has_chat_tasks(args) and is_from_the_hub:
        raise UserError(
            "chat tasks are asked in a run's own chat format, so they do not take hf:NAME: give MODEL a run"
        )


def parse(argv: Sequence[str]) -> argparse.Namespace:
    args = make_parser().parse_args(argv)
    refuse_contradictions(args)
    chat_labels(args)  # a wrong label is refused even where no file can be seen yet
    if args.retokenize or args.eval_tokens or args.packing or args.input_val_bin or args.same_tokenizer:
        args.val = args.text is None and args.val is not False  # these flags ask for the validation loss
    return args


class Subject:
    """The model to be scored. Exactly one of `saved` and `hub` is set."""

    def __init__(self, args: argparse.Namespace, fetch: bool = True) -> None:
        self.saved: SavedModel | None = None
        self.hub: hub_model.HubFolder | None = None
        self.mixture: Mixture | None = None
        self.notes: list[str] = []
        if args.model.startswith("hf:"):
            self.open_hub(args, fetch)
        else:
            self.open_run(args)
        self.own_cfg = dataclasses.replace(self.cfg)  # before the flags change it
        if args.packing:
            self.cfg.packing = args.packing
        if args.eval_tokens:
            self.cfg.eval_tokens = args.eval_tokens
        self.name: str = args.model_name or self.name

    def open_hub(self, args: argparse.Namespace, fetch: bool) -> None:
        hub_model.library()
        name = args.model.removeprefix("hf:")
        path = hub_model.find(name, fetch)
        if path is None:
            raise MissingData(f"{args.model} is not fetched yet")
        self.hub = hub_model.HubFolder(path, args.trust_remote_code)
        self.name = f"hf:{path}" if os.path.isdir(os.path.expanduser(name)) else args.model
        self.bos = self.hub.bos
        length = min(self.hub.longest_row(), LONGEST_ROW)
        self.cfg = Config(seq_len=length, total_batch_size=length)

    def open_run(self, args: argparse.Namespace) -> None:
        self.saved = saved = SavedModel.open(args.model)
        saved.require_trainer()
        if has_chat_tasks(args):
            ChatFormat.of(saved)  # a base model is refused
        self.name = str(saved.folder)
        self.bos = saved.about["bos"]
        config = saved.about["config"]
        # What decides which rows are scored.
        names = ("seq_len", "total_batch_size", "row_multiple", "eval_tokens", "vocab_size", "packing")
        self.cfg = Config(**{name: config[name] for name in names if name in config})

        is_whole_run = Path(args.model).expanduser().is_dir()
        is_ensemble = is_whole_run and (saved.folder / "ensemble.json").exists()
        if args.mixture or (is_ensemble and not has_tasks(args)):  # an ensemble's val_loss is its mixture's
            self.mixture = choose_mixture(saved, args.mixture or "best")
        elif is_ensemble:
            self.notes.append("tasks are scored on the ensemble's best single member, and so is the loss")
        elif is_whole_run and not saved.is_final:
            self.notes.append(f"the run has not finished, so this is its checkpoint of {saved.path.parent.name}")

    def codec(self) -> Codec:
        source = self.saved or self.hub
        assert source
        return source.codec()

    @property
    def vocab(self) -> int:
        if self.hub:
            return self.hub.vocab
        assert self.saved
        return self.saved.about["vocab"]

    def refuse_other_tokens(self, data: Data, is_vouched_for: bool) -> None:
        """The data's ids must mean to the model what they mean in the data."""
        special_tokens = self.saved.about.get("special_tokens") if self.saved else None
        if data.holds_conversations and special_tokens != data.special_tokens:
            raise UserError(
                f"{data.folder} holds conversations, and {self.name} does not have their special tokens: "
                "give MODEL a run that was fine-tuned on conversations of this tokenizer, or give DATA_DIR text"
            )
        own = self.saved.about["tokenizer"] if self.saved else ""
        if UNKNOWN in (own, data.tokenizer):
            if not is_vouched_for and not (self.saved and is_own_validation(self.saved, data)):
                whose = data.folder if data.tokenizer == UNKNOWN else self.name
                raise UserError(
                    f"the tokenizer of {whose} is unknown, so the ids in {data.folder} may mean something else to "
                    f"{self.name}: if both are of one tokenizer, add --same-tokenizer"
                )
            fits = data.vocab <= self.vocab
        elif self.saved:
            fits = (data.tokenizer, data.bos) == (own, self.bos) and data.vocab <= self.vocab
        else:
            ids = data.val.read(0, 2000).tolist()
            fits = data.bos == self.bos and data.vocab <= self.vocab
            fits = fits and codec_of(data).decode(ids) == self.codec().decode(ids)
        if not fits:
            raise UserError(
                f"{data.folder} holds {data.tokenizer} tokens, which are not those of {self.name}: "
                "give DATA_DIR data of the model's own tokenizer, or add --retokenize to score their text"
            )


@dataclasses.dataclass
class LossData:
    """What the loss is taken on: validation tokens, or documents."""

    about: dict[str, Any]  # "data" in eval.json
    data: Data | None = None
    documents: list[str] = dataclasses.field(default_factory=list)
    input_val_bin: str = ""  # as given, or the run's own
    rows: ValidationRows | None = None  # if the tokens are scored as they are


def about_text(documents: Sequence[str]) -> dict[str, Any]:
    """The same for every model, whatever its tokenizer."""
    content = [text.encode() for text in documents]
    return {"sha256": hashlib.sha256(b"\0".join(content)).hexdigest(), "bytes": sum(map(len, content)), "own": False}


def loss_data_from_text(args: argparse.Namespace) -> LossData:
    path = args.text.expanduser().absolute()
    text = read_text(path)
    if fault := padded_text_fault(sample_of_text(args.text_name or str(path), text)):
        raise UserError(fault)
    about = {"kind": "text", "path": args.text_name or str(path)} | about_text([text])
    return LossData(about, documents=[text])


def open_tokens(cfg: Config, subject: Subject) -> Data:
    """Tokens of an unknown tokenizer are opened as the model's. Whether they are is asked later."""
    try:
        return Data(cfg)
    except UnknownTokenizer as error:
        return Data(dataclasses.replace(cfg, vocab_size=max(subject.vocab, error.highest + 1)))


def open_validation(args: argparse.Namespace, subject: Subject) -> tuple[Data, str]:
    """The data, and its --input-val-bin. With the run's own training tokens go its own validation tokens."""
    cfg = dataclasses.replace(subject.cfg, input_bin=args.input_bin, input_val_bin=args.input_val_bin, vocab_size=0)
    if not subject.saved:
        return open_tokens(cfg, subject), args.input_val_bin
    cfg.run_dir = str(subject.saved.folder)
    recorded = recorded_surveys(subject.saved.folder)
    if not recorded or args.input_val_bin:
        return open_tokens(cfg, subject), args.input_val_bin

    saved = read_json(subject.saved.folder / "config.json")
    own = saved["config"] | saved.get("data_places", {})
    if own["input_val_bin"]:
        with contextlib.suppress(UserError):  # the data is another, or the run's validation tokens have gone
            data = open_tokens(dataclasses.replace(cfg, input_val_bin=own["input_val_bin"]), subject)
            if has_tokens(data, "train", recorded["train"]):
                return data, own["input_val_bin"]
    data = open_tokens(cfg, subject)
    if data.files["val"] or not has_tokens(data, "train", recorded["train"]):
        return data, ""
    if "val" in recorded:
        raise UserError(
            f"{subject.name} was trained on all of {args.input_bin}, and its validation tokens are not there or at "
            f"{own['input_val_bin'] or own['input_bin']}: give their place as --input-val-bin"
        )
    if cfg.eval_tokens > own["eval_tokens"]:  # a larger part than the run held out would reach into its training
        data = open_tokens(dataclasses.replace(cfg, eval_tokens=own["eval_tokens"]), subject)
    return data, ""


def loss_data_from_tokens(args: argparse.Namespace, subject: Subject) -> LossData:
    cfg = subject.cfg
    data, input_val_bin = open_validation(args, subject)
    is_own = bool(subject.saved and is_own_validation(subject.saved, data))
    if not data.facts["official"] and (fault := filler_fault(data, "val")):
        raise UserError(fault)
    if not is_own and (fault := training_file_in_validation(data)):
        raise UserError(fault)
    survey = data.facts["surveys"].get("val") or data.facts["surveys"]["train"]
    about = {
        "kind": "validation",
        "path": input_val_bin or data.folder,
        "sha256": survey.get("sha256") or survey["sample_sha256"],
        "own": False,
    }
    if args.retokenize and data.holds_conversations:
        raise UserError(f"{data.folder} holds conversations, whose turns --retokenize would lose: leave it out")
    if args.retokenize:
        documents = validation_text(data, cfg.eval_tokens)
        return LossData(about | {"kind": "retokenized"} | about_text(documents), data, documents, input_val_bin)
    subject.refuse_other_tokens(data, args.same_tokenizer)
    if data.val.length <= cfg.seq_len and not data.holds_conversations:
        raise UserError(
            f"{data.val.length:,} validation tokens make no row of the model's context, {cfg.seq_len}: "
            "add --retokenize to score them as text, or prepare more"
        )
    if args.packing and data.holds_conversations:
        raise UserError(f"{data.folder} holds conversations, which are always packed whole: leave --packing out")

    if fault := packing_fault(cfg, data):
        raise UserError(fault)
    rows = ValidationRows(cfg, data)
    about["packing"] = "conversations" if data.holds_conversations else cfg.packing
    about["row_length"] = cfg.seq_len
    about["share"] = round(len(rows) * rows.width / data.val.length, 4) if about["packing"] == "contiguous" else None
    about["own"] = is_own and (cfg == subject.own_cfg or rows.spans == ValidationRows(subject.own_cfg, data).spans)
    return LossData(about, data, input_val_bin=input_val_bin, rows=rows)


def check_unseen(args: argparse.Namespace, subject: Subject, loss_data: LossData) -> str:
    """Refuse what the model was trained on. Returns "training_text" for eval.json."""
    verdict = training_text_verdict(args, subject, loss_data)
    if verdict == "sampled":
        subject.notes.append("the model's training tokens are so many that only samples were searched for this text")
    return verdict


def training_text_verdict(args: argparse.Namespace, subject: Subject, loss_data: LossData) -> str:
    """absent, sampled, found or unknown."""
    if not subject.saved:
        return "unknown"
    recorded = read_json(subject.saved.folder / "config.json").get("data", {})
    is_own = loss_data.data is not None and is_own_validation(subject.saved, loss_data.data)
    is_the_runs = is_own and is_written_by_a_run(subject.saved.path)
    was_admitted = is_the_runs and recorded.get("checked") and not recorded["warnings"]
    if was_admitted and "assumed_unseen" in recorded:
        subject.notes.append(f"this text was not checked against that of {', '.join(recorded['assumed_unseen'])}")
        return "unknown"
    if was_admitted:
        return "sampled" if "sampled_sources" in recorded else "absent"
    digest, _, verdict = args.unseen.partition(":")
    if digest == loss_data.about["sha256"]:
        return verdict or "absent"
    places = [*places_in(args.training_data), args.input_bin]
    width = loss_data.rows.width if loss_data.rows and loss_data.about["packing"] == "best_fit" else 0
    verdict, why = find_training_text(subject.saved, loss_data.data, loss_data.documents, places, width)
    if verdict == "found" and not args.allow_training_text:
        raise UserError(
            f"the loss on {loss_data.about['path']} would be too low, as {why}. Score it on its own validation "
            "tokens, or on other text. For two cuts of one source, `compare` names the one that neither has seen"
        )
    if verdict == "gone" and not args.allow_training_text:
        raise UserError(
            f"{loss_data.about['path']} may be text that the model was trained on, and {why}: "
            "put them back or name their place as --training-data, or add --allow-training-text to score it unchecked"
        )
    if verdict == "found":
        subject.notes.append(f"this is training text: {why}")
    elif verdict in ("gone", "unknown"):
        subject.notes.append(f"whether the model was trained on this text is unknown, as {why}")
    return "unknown" if verdict == "gone" else verdict


def choose_loss_data(args: argparse.Namespace, subject: Subject) -> LossData | None:
    if args.text is not None:
        return loss_data_from_text(args)
    if not has_tasks(args) or args.val:
        return loss_data_from_tokens(args, subject)
    if args.val is False or subject.hub:
        return None
    try:
        loss_data = loss_data_from_tokens(args, subject)
    except UserError:
        loss_data = None
    if loss_data and loss_data.about["own"]:
        return loss_data
    subject.notes.append("no loss is taken, as the data is not the run's own: --val takes it all the same")
    return None


def choose_tasks(args: argparse.Namespace, bundle: Path) -> dict[core_tasks.Task, list[core_tasks.Item]]:
    return {task: task.items(args.limit) for task in core_tasks.choose_tasks(bundle, args.tasks)}


def choose_benchmarks(args: argparse.Namespace, cache: Path, fetch: bool = True) -> list[chat_tasks.ChatTask]:
    """Those of --chat-tasks. Without `fetch`, any whose file would have to be fetched is left out."""
    labels = chat_labels(args)
    paths = {label: chat_files.find_file(label, args.chat_data, cache, fetch) for label in labels}
    return [chat_tasks.benchmark_task(label, path, args.limit) for label, path in paths.items() if path]


def refuse_trained_questions(args: argparse.Namespace, subject: Subject, tasks: list[chat_tasks.ChatTask]) -> None:
    """prepare_data takes a file of questions as conversations, so the same file is easily given to both."""
    if not subject.saved or args.allow_training_text:
        return
    for task in tasks:
        messages = [question.message for question in task.questions]
        share = share_asked_in_training(subject.saved, messages, [*places_in(args.training_data), args.input_bin])
        if share >= MOST_SHARED:
            raise UserError(
                f"{subject.name} was trained on {share:.0%} of the questions in {task.label}, so its score would be "
                "too high: ask other questions, or add --allow-training-text"
            )


def choose_own_questions(args: argparse.Namespace) -> list[chat_tasks.ChatTask]:
    if args.questions is None:
        return []
    path = args.questions.expanduser().absolute()
    return [chat_tasks.own_task(path, args.questions_name or str(path), args.limit)]
