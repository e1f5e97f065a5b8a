"""The command line, and the request that it stands for."""

from __future__ import annotations

import argparse
import codecs
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from . import content
from .common import ALL, UserError
from .request import ALIASES, CLIMBMIX, NO_OWN_VALIDATION, OFFICIAL, OFFICIAL_SEQ_SIZE, VALIDATION_SHARE, Request
from .sources import climbmix, listing, mix_file, plain_text, source_spec
from .sources.generated import GENERATED
from .tokenizers import tokenizer_spec

MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
ONE_ONLY = {  # whoever repeats these means both, so the last must not simply win
    "--source": "put the sources, or links to them, in one folder",
    "--text-column": "join the columns into one first",
    "--split-at": "choose one",
}
MAX_CONVERSATION_TOKENS = 2048  # as in nanochat
SHORTEST_CONVERSATION = 5  # tokens: BOS, and the start and end of two messages
LARGEST_SLOWRUN = 250_000_000  # tokens, as a default: Slowrun's format is written from memory


def as_typed(value: Any) -> Any:
    return "all" if value == ALL else value


class Single(argparse.Action):
    """A flag with one value. A second one is refused, or overrides the first and says so."""

    def __call__(
        self, parser: argparse.ArgumentParser, flags: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        given = vars(flags).setdefault("given", {})
        earlier = given.get(flag, value)
        if earlier != value and flag in ONE_ONLY:
            parser.error(f"{flag} is given twice ({earlier!r} and {value!r}), and takes one value: {ONE_ONLY[flag]}")
        if earlier != value:
            notes = vars(flags).setdefault("notes", [])
            notes.append(f"{flag} is given twice: {as_typed(value)} overrides {as_typed(earlier)}")
        given[flag] = value
        setattr(flags, self.dest, value)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"prepare_data: {message}")


def count(text: str) -> int:
    """100000, 100_000, 1e5, 100K, 0.1M, 11B, or all."""
    if text == "all":
        return ALL
    if found := re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\d{1,2})?)([kmb]?)", text.lower()):
        number = float(found[1].replace("_", ""))
        value = round(number * MULTIPLIERS[found[2]])
        if value > 0:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive count, such as 200000, 100M or 11B")


def encoding(name: str) -> str:
    """Python's own name for an encoding."""
    if not name:
        return ""
    try:
        "".encode(name)  # some codecs, such as hex, are not for text
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not the name of an encoding, such as cp1252 or utf-16") from None
    return codecs.lookup(name).name


def separator(text: str) -> str:
    r"""A way to split, or a marker, in which \n, \t and \f stand for those characters."""
    if text in plain_text.SEPARATORS:
        return text
    is_misspelt = re.fullmatch(r"([a-z][a-z_ -]*)?", text) or text.lower() in plain_text.SEPARATORS
    if is_misspelt or len(text) > plain_text.LONGEST_MARKER:
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is not blank-line, line or file, nor a marker such as '<|endoftext|>'"
        )
    return text.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\f", "\f")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # on Linux, this heeds Slurm's allocation
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def add_source_flags(parser: Parser) -> None:
    add = parser.add_argument_group("what to read").add_argument
    add(
        "--source",
        default="fineweb",
        metavar="SOURCE",
        help="The text or conversations to read: a file, a folder, a glob, a mix file, fineweb (the default), "
        "fineweb-edu, climbmix, nanochat-chat, or OWNER/NAME[:CONFIG[:SPLIT[:COLUMN]]] on the Hugging Face hub. "
        "Token files are converted to another format.",
    )
    add(
        "--content",
        choices=("text", "conversations"),
        help="Read the source as text or as conversations. By default, its columns decide.",
    )
    add(
        "--text-column",
        default="text",
        metavar="NAME",
        help="The column that holds the text, or the messages of a conversation. The default is text.",
    )
    add(
        "--split-at",
        type=separator,
        metavar="blank-line|line|file|MARKER",
        help="Where one document ends and the next begins in a text file. By default, each of several files is a "
        "document, and a single file is split at its blank lines, or at every line if it has no blank ones.",
    )
    add("--encoding", type=encoding, default="", metavar="NAME", help="The encoding of the files, if it is not UTF-8.")
    add(
        "--ignore-splits",
        action="store_true",
        help="Read the source's own training, validation and test splits as one text.",
    )
    add(
        "--keep-repeats",
        action="store_true",
        help="Keep the training documents that share text with held-out ones. Each run still checks for a leak.",
    )
    add("--revision", metavar="COMMIT", help="The revision of a hub dataset. The default is the newest.")
    add("--shards", type=count, metavar="N", help="Train on no more than the first N shards of climbmix.")
    add("--skip-malformed", action="store_true", help="Leave out malformed conversations instead of stopping at one.")
    add(
        "--vocab-size",
        type=count,
        metavar="N",
        help="The vocabulary size of token files that are converted, if their tokenizer is not a known one.",
    )


def add_output_flags(parser: Parser) -> None:
    add = parser.add_argument_group("what to write").add_argument
    add("--out", required=True, metavar="FOLDER", help="The folder for the token files, or s3://bucket/prefix.")
    add(
        "--tokenizer",
        metavar="NAME",
        help="The tokenizer: gpt2 (the default), bytes, a tiktoken encoding, a tokenizer.json, or OWNER/NAME on the "
        "hub. bpe:N trains one with N ids, and bpe:N:nanochat trains nanochat's.",
    )
    add(
        "--train-tokens",
        type=count,
        metavar="N",
        help="The number of training tokens, or `all` for everything that validation leaves. "
        "The default is 100M for text, and all for conversations.",
    )
    add(
        "--val-tokens",
        type=count,
        metavar="N",
        help="The number of validation tokens; of a source's own validation split, at most so many are taken. "
        "The default is 10M. Of conversations without such a split, it is at most a twentieth.",
    )
    add(
        "--max-conversation-tokens",
        type=count,
        metavar="N",
        help=f"A longer conversation is cut to this many tokens. The default is {MAX_CONVERSATION_TOKENS}.",
    )
    add(
        "--format",
        choices=("slowrun", "llmc", "megatron"),
        help="The format of the token files. The default is slowrun, but it is llmc for conversations, on S3, "
        "above 250M tokens, and above 65,536 ids.",
    )
    add(
        "--shard-tokens",
        type=count,
        default=10**8,
        metavar="N",
        help="The number of tokens in each file of the llmc format. The default is 100M.",
    )
    add(
        "--seq-size",
        type=count,
        default=OFFICIAL_SEQ_SIZE,
        metavar="N",
        help=f"The row length that is recorded in files of the slowrun format. The default is {OFFICIAL_SEQ_SIZE}.",
    )


def add_job_flags(parser: Parser) -> None:
    add = parser.add_argument_group("how the work is done; submit.sh sets these").add_argument
    add(
        "--workers",
        type=count,
        default=usable_cores(),
        metavar="N",
        help="The number of threads that tokenize. The default is one for each core.",
    )
    add("--work-dir", metavar="FOLDER", help="A local folder for unfinished work, when the output goes to S3.")
    add("--parts", type=count, default=1, metavar="N", help="The number of array tasks that share the tokenizing.")
    add(
        "--part",
        type=int,
        metavar="N",
        help="Tokenize only this array task's share, counting from 0. A last run without --part writes the files.",
    )
    add("--download", action="store_true", help="Only download from the hub, for a later run that has no internet.")
    add(
        "--describe",
        choices=("check", "offline", "elsewhere"),
        help="Only describe the request, as JSON. `check` looks at the source, `offline` does so without the "
        "network, and `elsewhere` is for files that this machine cannot see.",
    )
    add(
        "--awaited-vocab",
        type=count,
        metavar="N",
        help="The size of a tokenizer that another job has yet to write. It goes with --describe or --download.",
    )
    add("--awaited-chat-tokens", action="store_true", help="The size in --awaited-vocab includes the chat tokens.")


def make_parser() -> Parser:
    description = "Tokenize text or conversations, and write token files for training and validation."
    parser = Parser(prog="python -m data_prep", description=description, allow_abbrev=False)
    parser.register("action", None, Single)
    add_source_flags(parser)
    add_output_flags(parser)
    add_job_flags(parser)
    return parser


def with_hyphens(word: str) -> str:
    """--train_tokens=1_000 means --train-tokens=1_000."""
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def normalise_out(out: str) -> str:
    if out.startswith("s3://"):
        return out.rstrip("/")
    if "://" in out:
        raise UserError("DATA_DIR is a folder or s3://bucket/prefix; other stores are reached with AWS_ENDPOINT_URL")
    return os.path.abspath(os.path.expanduser(out))


def likely_tokens(args: Request) -> float:
    """A high guess at the number of training tokens."""
    if args.train_tokens < ALL or args.source.startswith(("hf:", "s3:")):
        return args.train_tokens
    if args.source in GENERATED:
        return 0
    return listing.disk_bytes(listing.matches(args.source)) / 2  # few tokenizers have under 2 bytes for a token


def refuse_flags_for_other_sources(args: Request) -> None:
    """A flag that would change nothing is refused, since its user expects a change."""
    if args.shards and args.source != CLIMBMIX:
        raise UserError("--shards goes with DATA_SOURCE=climbmix: limit any other source with TRAIN_TOKENS")
    if args.shards and args.shards > climbmix.VALIDATION_SHARD:
        raise UserError(f"ClimbMix has {climbmix.VALIDATION_SHARD} shards for training: give --shards at most that")
    if args.source == CLIMBMIX and (args.ignore_splits or args.holds_conversations or args.text_column != "text"):
        raise UserError("climbmix takes no --ignore-splits, --content or --text-column: leave the flag out")
    if args.is_mix and (args.ignore_splits or args.revision or args.encoding or args.text_column != "text"):
        raise UserError(
            "a mix file takes no --ignore-splits, --revision, --encoding or --text-column: "
            "set validation, revision or column in its [[dataset]] tables, and save its files as UTF-8"
        )
    is_unseen = args.describe == "elsewhere" or (args.describe and args.on_hub)  # the job may yet find conversations
    if not (args.holds_conversations or is_unseen) and (args.max_conversation_tokens or args.skip_malformed):
        raise UserError(
            f"--max-conversation-tokens and --skip-malformed are for conversations, and {args.source} is not read as "
            "such: leave the flag out, or add --content conversations"
        )


def fill_in_sizes(args: Request) -> None:
    if args.convert:
        args.train_tokens = args.train_tokens or ALL
        args.val_tokens = args.val_tokens or ALL
    elif args.holds_conversations:
        # Sets of conversations are small, and are trained on whole.
        args.train_tokens = args.train_tokens or ALL
        if not args.val_tokens:
            args.val_is_share = True
            most = 10**8 if args.is_mix else 10**7  # a mix file sizes its own validation
            args.val_tokens = min(most, max(1, int(VALIDATION_SHARE * args.train_tokens)))
    elif args.source == CLIMBMIX:
        args.train_tokens = args.train_tokens or (ALL if args.shards else 10**8)
        args.val_tokens = args.val_tokens or ALL
    else:
        args.train_tokens = args.train_tokens or 10**8
        args.val_tokens = args.val_tokens or 10**7


def default_format(args: Request) -> str:
    if args.to_s3 or args.holds_conversations or likely_tokens(args) > LARGEST_SLOWRUN:
        return "llmc"
    return "slowrun"


def fill_in_defaults(args: Request) -> None:
    by_alias = args.source in ALIASES
    args.source = source_spec.normalise(args.source)
    args.out = normalise_out(args.out)
    args.tokenizer = tokenizer_spec.normalise(args.tokenizer) if args.tokenizer else None
    args.is_mix = source_spec.is_mix(args.source)
    args.convert = source_spec.holds_tokens(args.source)
    if not args.convert:
        args.tokenizer = args.tokenizer or "gpt2"
    content.settle(args)
    refuse_flags_for_other_sources(args)
    args.max_conversation_tokens = args.max_conversation_tokens or MAX_CONVERSATION_TOKENS
    fill_in_sizes(args)
    # The usual sample of FineWeb has 10B tokens, so a larger request needs the next one.
    wanted = args.train_tokens + args.val_tokens
    if by_alias and args.source == ALIASES["fineweb"] and 10**10 < wanted < ALL:
        args.source = args.source.replace("sample-10BT", "sample-100BT")
    if not args.format:
        args.format_is_default = True
        args.format = default_format(args)


def check(args: Request) -> None:
    if args.awaited_vocab and not (args.describe or args.download):
        raise UserError("--awaited-vocab goes with --describe or --download: leave it out")
    if args.val_tokens == ALL and (
        args.ignore_splits or args.source in ("demo", ALIASES["fineweb"], ALIASES["fineweb-edu"])
    ):
        raise UserError(NO_OWN_VALIDATION)
    if args.to_s3 and not args.work_dir:
        raise UserError("writing to s3:// needs a local folder for unfinished work: give --work-dir")
    if args.to_s3 and args.format == "slowrun":
        raise UserError("Slowrun's format cannot be streamed from s3://: set DATA_FORMAT=llmc or megatron")
    if args.max_conversation_tokens < SHORTEST_CONVERSATION:
        raise UserError(f"--max-conversation-tokens must be at least {SHORTEST_CONVERSATION}")
    if args.shard_tokens >= 2**31:
        raise UserError("--shard-tokens must be below 2**31, as an llm.c header holds the count in 32 bits")
    if args.part is not None and not 0 <= args.part < args.parts:
        raise UserError("--part counts from 0, and must be below --parts")


def parse_flags(argv: Sequence[str]) -> Request:
    flags = make_parser().parse_args([with_hyphens(word) for word in argv])
    del flags.given
    args = Request(**vars(flags))
    fill_in_defaults(args)
    check(args)
    return args


def identity(args: Request) -> dict[str, Any]:
    """Everything that decides the bytes written: the manifest's "request"."""
    facts = {}
    for key in (*OFFICIAL, "shard_tokens", "text_column", "split_at", "encoding", "vocab_size"):
        facts[key] = as_typed(getattr(args, key))
    # The keys below are left out where they do not apply, so that the manifests of earlier releases still match.
    if args.tokenizer and args.tokenizer.startswith("/") and args.describe != "elsewhere" and not args.awaited_vocab:
        facts["tokenizer_file"] = hashlib.sha256(tokenizer_spec.read_file(args.tokenizer)).hexdigest()[:16]
    if args.ignore_splits:
        facts["ignore_splits"] = True
    if args.keep_repeats:
        facts["keep_repeats"] = True
    if args.shards:
        facts["shards"] = args.shards
    if args.holds_conversations:
        facts["content"] = args.content
        facts["max_conversation_tokens"] = args.max_conversation_tokens
    if args.skip_malformed:
        facts["skip_malformed"] = True
    if args.val_is_share:
        facts["val_tokens"] = "default"
    if args.is_mix and args.describe != "elsewhere":
        facts["source_files"] = mix_file.read_mix(args.source).fingerprint()
    if args.from_files and args.describe != "elsewhere":
        files = listing.matches(args.source) if args.convert else listing.text_paths(args.source)
        facts["source_files"] = listing.fingerprint(files)
    return facts
