"""One preparation, from a request to published files.

Unfinished work lives in DATA_DIR/.prepare, which is removed once the manifest is in place.
"""

from __future__ import annotations

import fcntl
import functools
import itertools
import os
import shutil
from pathlib import Path
from typing import Any

from . import conversion, hub, request, sources, text_files, tokenizer, version_1
from .common import ALL, BadSource, Source, UserError, documents_of, read_json, say, sha256_of, write_json
from .destination import VERSION, open_destination
from .download import download, downloaded
from .progress import Progress, Stopped
from .publish import Origin, Result, publish
from .request import Request, differences
from .tokenizing import Tokenizing, rehearse

SMALL_SOURCE = 2**22  # bytes; up to here the tokens are counted before the job is queued
CHOOSE_ANOTHER = "Choose another DATA_DIR, or remove that one"


def is_small(spec: str, source: Source) -> bool:
    """Both on disk and decompressed. A small source has then been read to its end, so any fault in it has shown."""
    if sum(path.stat().st_size for path in sources.text_paths(spec)) >= SMALL_SOURCE:
        return False
    lengths = map(len, documents_of([*source.val_units, *source.units]))
    return all(total < 8 * SMALL_SOURCE for total in itertools.accumulate(lengths))


class Preparation:
    def __init__(self, args: Request) -> None:
        self.args = args
        self.identity = request.identity(args)
        self.out = open_destination(args.out)
        self.work = Path(str(args.work_dir)) if args.to_s3 else Path(args.out, ".prepare")
        self.refused = self.work / "refused"  # there if the last request was refused, so that the next may differ
        self.progress = Progress(args.wanted, os.environ.get("SLOWRUN_RUN_DIR"))

    @functools.cached_property
    def encoder(self) -> tokenizer.Tokenizer:
        return tokenizer.load(str(self.args.tokenizer))

    def changes_since(self, record: dict[str, Any]) -> str:
        """How the request differs from the one in a manifest or a note."""
        return differences(version_1.request_of(record, self.identity), self.identity)

    def finished(self) -> bool:
        """Whether the destination holds just this. Anything else there is refused."""
        out = self.args.out
        sizes = self.out.sizes()
        if manifest := self.out.manifest():
            if changes := self.changes_since(manifest):
                raise UserError(f"{out} holds data made with other settings: {changes}. {CHOOSE_ANOTHER}")
            return all(sizes.get(name) == entry["bytes"] for name, entry in manifest["files"].items())

        started = read_json(self.work / "request.json")
        if started and not self.refused.exists() and (changes := self.changes_since(started)):
            raise UserError(f"{out} is half prepared with other settings: {changes}. Undo that, or remove {self.work}")

        token_files = sorted(name for name in sizes if name.endswith(sources.TOKEN_SUFFIXES))
        if not token_files or not self.changes_since(self.out.half_published()):
            return False
        if self.made_by_slowrun(token_files):
            return True
        raise UserError(f"{out} already holds {token_files[0]}, which prepare_data did not make. {CHOOSE_ANOTHER}")

    def made_by_slowrun(self, names: list[str]) -> bool:
        """Its own script writes the official files without a manifest."""
        if not request.is_official(self.args) or names != sorted(request.OFFICIAL_SHA256):
            return False
        return all(sha256_of(Path(self.args.out, name)) == request.OFFICIAL_SHA256[name] for name in names)

    def local_source(self) -> Source:
        args = self.args
        if args.source == "demo":
            return sources.demo()
        options = text_files.Options(
            args.text_column, args.split_at or "", args.encoding, find_articles=not args.split_at
        )
        return sources.local(args.source, sources.text_paths(args.source), options, args.ignore_splits)

    def hub_source(self, revision: str | None) -> Source:
        args = self.args
        dataset = hub.parse(args.source, args.text_column, revision)
        fetched = downloaded(self.work, dataset, args.wanted, args.val_tokens)
        return fetched or hub.open_source(dataset, args.ignore_splits)

    def can_look(self) -> bool:
        """Whether a description may read the source."""
        if self.args.describe == "offline":
            return not self.args.on_hub and not self.args.source.startswith("s3://")
        return self.args.describe == "check"

    def check_local(self, source: Source) -> list[str]:
        """Read enough to show a wrong column or encoding, and all of a small source. Returns notes."""
        args = self.args
        list(itertools.islice(source.units[0].read(0), 100))
        if args.val_tokens == ALL and not source.val_units:
            raise BadSource(request.NO_OWN_VALIDATION)
        has_tokenizer = args.tokenizer == "bytes" or args.describe == "check"
        if args.from_files and has_tokenizer and is_small(args.source, source):
            rehearse(args, source, self.encoder)
        return list(source.notes.values())

    def check_hub(self) -> list[str]:
        args = self.args
        revision = read_json(self.work / "request.json").get("revision")
        dataset = hub.parse(args.source, args.text_column, revision)
        if downloaded(self.work, dataset, args.wanted, args.val_tokens):
            return []  # the hub is no longer needed
        known = args.source in sources.ALIASES.values()
        return [hub.check(dataset, args.revision, known, args.ignore_splits)]

    def describe(self) -> dict[str, Any]:
        """What the launcher plans the job by. Whatever can be refused before queueing is refused here."""
        args = self.args
        done = args.describe != "elsewhere" and self.finished()
        vocab = args.vocab_size or tokenizer.SIZES[args.tokenizer or "gpt2"][0]
        units = None if args.on_hub else 1
        notes = [version_1.warning(self.out.manifest())] if done else []
        if not done and self.can_look():
            if args.convert:
                found = conversion.survey(args)
                vocab = found["vocab_size"]
                notes = [f"converting token files ({found['tokenizer']})", *found["notes"]]
            elif args.on_hub:
                notes = self.check_hub()
            else:
                source = self.local_source()
                units = len(source.units)
                notes = self.check_local(source)
            if args.tokenizer == "gpt2" and args.describe == "check" and not args.convert:
                tokenizer.fetch_gpt2()  # here, as the compute node may have no route
        return {
            "done": done,
            "source": args.source,
            "out": args.out,
            "format": args.format,
            "notes": [note for note in notes if note],
            "vocab": vocab,
            "train_tokens": None if args.train_tokens == ALL else args.train_tokens,
            "val_tokens": None if args.val_tokens == ALL else args.val_tokens,
            "hub": args.on_hub,
            "convert": args.convert,
            "units": units,
        }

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

    def start(self) -> str | None:
        """Note the request, and return the hub revision that every array task and every restart must read."""
        args = self.args
        path = self.work / "request.json"
        started = read_json(path)
        earlier = started.get("request", {})
        if self.changes_since(started):
            revision = None
            if all(
                earlier.get(key) == self.identity[key] for key in ("source", "tokenizer", "text_column", "revision")
            ):
                revision = started["revision"]  # only sizes or the format differ, so the tokens so far still hold
            elif started:
                for stale in self.work.glob("unit_*"):
                    stale.unlink(missing_ok=True)
            if args.on_hub and not revision:
                name = hub.parse(args.source, args.text_column)["name"]
                revision = hub.retried(name, lambda: hub.revision_of(name, args.revision))
            if read_json(path) == started:  # else another array task was quicker
                write_json(path, {"schema_version": VERSION, "request": self.identity, "revision": revision})
        self.refused.unlink(missing_ok=True)
        return read_json(path)["revision"]

    def make(self) -> Result | None:
        """The tokens; None for a download or an array task, which leave their work to a later run."""
        args = self.args
        revision = self.start()
        if args.convert:
            return conversion.convert(args, self.work)
        source = self.hub_source(revision) if args.on_hub else self.local_source()
        if args.on_hub and args.download:
            download(source, self.work, self.encoder, args.wanted, args.val_tokens)
            return None
        splits = Tokenizing(args, self.work, source, self.encoder, self.progress).run()
        for note in source.notes.values():
            say(f"note: {note}")
        if splits is None:
            return None
        name = str(args.tokenizer)
        vocab_size, bos = tokenizer.SIZES[name]
        return Result(splits, Origin(source=source.about, tokenizer=name, vocab_size=vocab_size, bos_id=bos))

    def run(self) -> None:
        if self.finished():
            say(f"{self.args.out} is already prepared; nothing to do")
            if warning := version_1.warning(self.out.manifest()):
                say(f"warning: {warning}")
            shutil.rmtree(self.work, ignore_errors=True)
            self.progress.report("completed")
            return
        self.claim()
        try:
            if result := self.make():
                publish(self.args, self.identity, result, self.work / "out", self.out)
                shutil.rmtree(self.work, ignore_errors=True)
        except Stopped:
            say("stopped; the work so far is saved")
            self.progress.report("stopped")
            return
        except BadSource:
            self.refused.touch()
            raise
        self.progress.report("completed")
