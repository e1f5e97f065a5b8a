"""One preparation, from a request to published files.

Unfinished work lives in DATA_DIR/.prepare, which is removed once the manifest is in place.
"""

from __future__ import annotations

import fcntl
import functools
import os
import shutil
from pathlib import Path
from typing import Any

from . import flags, older_data, request
from .common import VERSION, BadSource, Source, UserError, read_json, say, sha256_of, write_json
from .output import conversion
from .output.destination import open_destination
from .output.publish import Origin, OverlapCheck, Result, publish
from .output.tokenizing import Splits, Tokenization
from .progress import Progress, Stopped
from .request import CLIMBMIX, Request, differences
from .sources import climbmix, download, hub, listing, local, text_files
from .sources.conversations import Reader
from .sources.file_names import TOKEN_SUFFIXES
from .sources.generated import GENERATED
from .sources.mix import Mixer
from .sources.mix_file import Mix, read_mix
from .sources.survey import JOB_BYTES, LOGIN_BYTES
from .tokenizers import bpe, tokenizer_json
from .tokenizers.builtin import CHAT_TOKENS, NotCached, Tokenizer
from .tokenizers.choice import Size, TokenizerChoice

CHOOSE_ANOTHER = "Choose another DATA_DIR, or remove that one"
SAME_TEXT = ("source", "tokenizer", "text_column", "revision")  # while these stay, saved tokens may still hold
SAME_DOWNLOAD = ("ignore_splits", "content", "shards", "skip_malformed")  # these change which rows are fetched
SAME_TOKENS = (*SAME_DOWNLOAD, "max_conversation_tokens", "tokenizer_file")  # and these, what the same files give


def origin_of(args: Request, splits: Splits, source: Source, encoder: Tokenizer) -> Origin:
    origin = Origin(source=source.about, tokenizer=encoder.name, vocab_size=encoder.vocab_size, bos_id=encoder.bos)
    if len(encoder.chat_tokens) == len(CHAT_TOKENS):
        origin["special_tokens"] = encoder.chat_tokens
    counts = splits.conversations
    if counts:
        origin["content"] = args.content
        origin["base_vocab_size"] = encoder.vocab_size - encoder.appended_tokens
        origin["conversations"] = {
            "max_tokens": args.max_conversation_tokens,
            "cut": {split: count.cut for split, count in counts.items()},
            "without_reply": {split: count.without_reply for split, count in counts.items()},
        }
    return origin


def result_of(splits: Splits, origin: Origin) -> Result:
    check = None
    selection = splits.selection
    if selection and selection.was_compared:  # otherwise each run compares the splits itself
        check = OverlapCheck(documents_left_out=selection.documents_left_out, tokens_left_out=selection.tokens_left_out)
    return Result({"val": splits.val, "train": splits.train}, origin, splits.own_validation, check)


class Preparation:
    def __init__(self, args: Request) -> None:
        self.args = args
        self.identity = flags.identity(args)
        self.out = open_destination(args.out)
        self.work = args.work
        self.refused = self.work / "refused"  # there if the last request was refused, so that the next may differ
        self.progress = Progress(args.wanted, os.environ.get("SLOWRUN_RUN_DIR"))
        self.choice = TokenizerChoice(args, self.identity)
        self.reader = None
        if args.holds_conversations:
            column = args.text_column
            if args.on_hub:
                column = hub.parse(args.source, args.text_column)["column"]
            self.reader = Reader(column, skip_malformed=args.skip_malformed)
        self.fit_format()

    def can_look(self) -> bool:
        """Whether the source may be read: a description may have to do without the network or the files."""
        if self.args.describe == "offline":
            return not self.args.on_hub and not self.args.source.startswith("s3://")
        return self.args.describe != "elsewhere"

    @functools.cached_property
    def survey(self) -> conversion.Survey:
        return conversion.survey(self.args)

    @functools.cached_property
    def mix(self) -> Mix:
        return read_mix(self.args.source)

    def mixer(self, work: Path) -> Mixer:
        return Mixer(self.mix, work, self.args.skip_malformed, self.progress)

    def finished_vocabulary(self) -> Size | None:
        """The size that the destination's manifest gives, if its data was made with the same tokenizer."""
        manifest = self.out.manifest()
        if not manifest:
            return None
        finished = manifest["request"]
        if "vocab_size" not in manifest:
            return None
        for key in ("source", "tokenizer", "vocab_size", "content"):
            if finished.get(key) != self.identity.get(key):
                return None
        total = manifest["vocab_size"]
        return Size(manifest.get("base_vocab_size", total), total)

    @functools.cached_property
    def vocabulary(self) -> Size | None:
        """The size of the vocabulary, or None if a description cannot find it out."""
        args = self.args
        if args.describe != "elsewhere":
            size = self.finished_vocabulary()  # so finished data needs neither the network nor the tokenizer
            if size is not None:
                return size
        if args.convert:
            ids = self.survey["vocab_size"] if self.can_look() else args.vocab_size
            return Size(ids, ids) if ids else None
        try:
            return self.choice.size(self.work)
        except UserError as error:
            if isinstance(error, NotCached) or args.describe == "elsewhere":
                return None
            raise

    def fit_format(self) -> None:
        """Slowrun's files hold 16-bit ids, so a larger vocabulary changes the default."""
        args = self.args
        if args.format != "slowrun":
            return
        if args.convert and not args.format_is_default:  # conversion checks for itself
            return
        if self.vocabulary and self.vocabulary.total > 2**16:
            if not args.format_is_default:
                raise UserError(request.TOO_WIDE)
            args.format = "llmc"
            self.identity["format"] = "llmc"

    def changes_since(self, record: dict[str, Any]) -> str:
        """How the request differs from the one in a manifest or a note."""
        return differences(older_data.request_of(record, self.identity), self.identity)

    def refuse_other_unfinished_work(self) -> None:
        started = read_json(self.work / "request.json")
        if not started:
            return
        if "tokenizer_file" in self.identity:  # a download may have come before that file was written
            started["request"].setdefault("tokenizer_file", self.identity["tokenizer_file"])
        if self.refused.exists():
            return
        changes = self.changes_since(started)
        if changes:
            out = self.args.out
            raise UserError(f"{out} is half prepared with other settings: {changes}. Undo that, or remove {self.work}")

    def finished(self) -> bool:
        """Whether the destination already holds the requested data. Any other data there is refused."""
        out = self.args.out
        sizes = self.out.sizes()
        manifest = self.out.manifest()
        if manifest:
            changes = self.changes_since(manifest)
            if changes:
                raise UserError(f"{out} holds data made with other settings: {changes}. {CHOOSE_ANOTHER}")
            return all(sizes.get(name) == entry["bytes"] for name, entry in manifest["files"].items())

        self.refuse_other_unfinished_work()

        token_files = sorted(name for name in sizes if name.endswith(TOKEN_SUFFIXES))
        if self.args.tokenizer not in ("gpt2", "bytes"):  # these would be written over
            token_files += [name for name in tokenizer_json.FILE_NAMES if name in sizes]
        if not token_files:
            return False
        if not self.changes_since(self.out.publishing_marker()):  # this request was stopped while it published them
            return False
        if self.made_by_slowrun(token_files):
            return True
        raise UserError(f"{out} already holds {token_files[0]}, which prepare_data did not make. {CHOOSE_ANOTHER}")

    def made_by_slowrun(self, names: list[str]) -> bool:
        """Whether these are the official files, which Slowrun's own script writes without a manifest."""
        if not request.is_official(self.args) or names != sorted(request.OFFICIAL_SHA256):
            return False
        return all(sha256_of(Path(self.args.out, name)) == request.OFFICIAL_SHA256[name] for name in names)

    def local_source(self) -> Source:
        args = self.args
        if args.source in GENERATED:
            return GENERATED[args.source].make()
        options = text_files.Options(
            args.text_column,
            args.split_at or "",
            args.encoding,
            find_markers=not args.split_at,
            conversations=self.reader,
        )
        survey_bytes = LOGIN_BYTES if args.describe else JOB_BYTES
        paths = listing.text_paths(args.source)
        return local.open_source(args.source, paths, options, args.ignore_splits, survey_bytes)

    def tokens_to_download(self) -> int:
        size = self.choice.bpe_size
        return bpe.tokens_to_download(self.args, size) if size else self.args.wanted

    def downloaded(self, revision: str | None) -> Source | None:
        dataset = hub.parse(self.args.source, self.args.text_column, revision)
        return download.downloaded(self.work, dataset, self.tokens_to_download(), self.args.held_tokens)

    def hub_source(self, revision: str | None) -> Source:
        dataset = hub.parse(self.args.source, self.args.text_column, revision)
        downloaded = self.downloaded(revision)
        if downloaded:
            return downloaded
        if self.args.source == CLIMBMIX:
            return climbmix.open_source(dataset, self.args.shards)
        return hub.open_source(dataset, self.args.ignore_splits, self.reader)

    def open_source(self, revision: str | None) -> Source:
        if self.args.is_mix:
            return self.mixer(self.work).open_source()
        if self.args.on_hub:
            return self.hub_source(revision)
        return self.local_source()

    def notes_on(self, source: Source) -> list[str]:
        """What reading the source has shown so far."""
        skipped = self.reader.notes() if self.reader else []
        return [*source.notes.values(), *skipped]

    def claim(self) -> None:
        """Array tasks share the work folder with one another, and any other job needs it alone."""
        self.work.mkdir(parents=True, exist_ok=True)
        self.lock = open(self.work / "lock", "a+")  # noqa: SIM115  (held until the process ends)
        mode = fcntl.LOCK_EX if self.args.part is None else fcntl.LOCK_SH
        try:
            fcntl.flock(self.lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is preparing {self.args.out}: wait for it") from None
        except OSError:
            say(f"warning: {self.work} cannot be locked; start no second job on it")

    def discard_stale_work(self, started: dict[str, Any]) -> str | None:
        """Remove what an earlier request left that this one cannot use. Return its hub revision, if that holds."""
        earlier = started.get("request", {})

        def has_changed(keys: tuple[str, ...]) -> bool:
            return any(earlier.get(key) != self.identity.get(key) for key in keys)

        if not started:
            return None
        if has_changed(SAME_TEXT) or has_changed(SAME_TOKENS):
            for stale in self.work.glob("unit_*"):
                stale.unlink(missing_ok=True)
        if has_changed(SAME_DOWNLOAD):
            download.discard(self.work)
        return None if has_changed(SAME_TEXT) else started["revision"]

    def start(self) -> str | None:
        """Note the request, and return the hub revision that every array task and every restart must read."""
        args = self.args
        path = self.work / "request.json"
        started = read_json(path)
        if self.changes_since(started):
            revision = self.discard_stale_work(started)
            if args.on_hub and not revision:
                name = hub.parse(args.source, args.text_column)["name"]
                revision = hub.retried(name, lambda: hub.revision_of(name, args.revision))
            if read_json(path) == started:  # else another array task was quicker
                write_json(path, {"schema_version": VERSION, "request": self.identity, "revision": revision})
        self.refused.unlink(missing_ok=True)
        return read_json(path)["revision"]

    def finish(self, result: Result, other_files: dict[str, bytes]) -> None:
        publish(self.args, self.identity, result, other_files, self.work / "out", self.out)
        shutil.rmtree(self.work, ignore_errors=True)

    def download_only(self, source: Source) -> None:
        # Training a tokenizer is too heavy for a login node, so the job does that, and the tokens are guessed.
        tokenizer_is_to_come = self.choice.bpe_size or self.args.awaited_vocab
        estimator = None
        if not tokenizer_is_to_come:
            estimator = self.choice.load(source, self.work, self.progress).encode
        download.download(source, self.work, estimator, self.tokens_to_download(), self.args.held_tokens)
        for note in self.notes_on(source):
            say(f"note: {note}")

    def make(self) -> None:
        """Do the work. A download or an array task does only its share, and leaves the rest to a later run."""
        args = self.args
        revision = self.start()
        if args.convert:
            result = conversion.convert(args, self.work)
            self.finish(result, conversion.tokenizer_files(args, result.origin["tokenizer"]))
            return
        if args.is_mix and args.download:
            self.mixer(self.work).download()
            return
        source = self.open_source(revision)
        if args.on_hub and args.download:
            self.download_only(source)
            return
        encoder = self.choice.load(source, self.work, self.progress)
        splits = Tokenization(args, self.work, source, encoder, self.progress).run()
        for note in [*args.notes, *self.notes_on(source)]:
            say(f"note: {note}")
        if splits:
            origin = origin_of(args, splits, source, encoder)
            self.finish(result_of(splits, origin), encoder.files | source.files)

    def run(self) -> None:
        if self.finished():
            say(f"{self.args.out} is already prepared; nothing to do")
            warning = older_data.warning(self.out.manifest())
            if warning:
                say(f"warning: {warning}")
            shutil.rmtree(self.work, ignore_errors=True)
            self.progress.report("completed")
            return
        self.claim()
        try:
            self.make()
        except Stopped:
            say("stopped; the work so far is saved")
            self.progress.report("stopped")
            return
        except BadSource:
            self.refused.touch()
            raise
        self.progress.report("completed")
