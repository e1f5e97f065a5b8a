"""Fetch a hub dataset's text where there is internet, for a job that has none.

The work folder's download/ holds a Parquet file and a note for each unit, and at last done.json.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from . import sources, text_files
from .common import Source, Unit, UserError, read_json, say, write_json
from .spool import batches
from .tokenizer import Tokenizer

MARGIN = 1.15  # tokens are only estimated, so this much more is fetched
SAMPLE_EVERY = 20  # batches; tokenizing so few is light enough for a login node
REPORT_EVERY = 400  # batches


@dataclass(frozen=True)
class Download:
    """The content of done.json."""

    about: Mapping[str, Any]
    wanted: int  # tokens; 0 once the text has proved too short
    files: list[str]
    margin: float
    whole: bool  # whether the source has no more text

    @classmethod
    def read(cls, work: Path) -> Download | None:
        saved = read_json(work / "download/done.json")
        saved.pop("schema_version", None)
        return cls(**saved) if saved else None

    def save(self, work: Path) -> None:
        write_json(work / "download/done.json", {"schema_version": 1, **asdict(self)})


def downloaded(work: Path, about: Mapping[str, Any], wanted: int) -> Source | None:
    """The text that was fetched earlier, if it is this source's and should be enough."""
    done = Download.read(work)
    if not done or done.about != about or done.wanted < wanted:
        return None
    options = text_files.Options(keep_blank=True)  # as when the hub is streamed
    return Source(about, [sources.unit_of([work / "download" / name], options) for name in done.files])


def refuse_if_short(work: Path) -> None:
    """Called when the text has run out. If the download was only a part of the source, the next takes more."""
    done = Download.read(work)
    if done and done.wanted and not done.whole:
        replace(done, wanted=0, margin=2 * done.margin).save(work)
        raise UserError("the downloaded text made fewer tokens than its samples promised: submit again to fetch more")


def fetch_unit(unit: Unit, path: Path, tokenizer: Tokenizer, before: float, enough: float) -> tuple[float, bool]:
    """Save text until the total passes `enough`. Returns the unit's estimated tokens, and whether that is all."""
    import pyarrow
    import pyarrow.parquet

    characters = sampled_characters = sampled_tokens = 0
    tokens = 0.0
    schema = pyarrow.schema({"text": pyarrow.string()})
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for index, batch in enumerate(batches(unit.read(0))):
            writer.write_table(pyarrow.table({"text": batch}))
            size = sum(map(len, batch))
            characters += size
            if index % SAMPLE_EVERY == 0:
                sampled_characters += size
                sampled_tokens += len(tokenizer.encode(batch))
            tokens = characters * sampled_tokens / sampled_characters
            if (index + 1) % REPORT_EVERY == 0:
                say(f"downloaded about {(before + tokens) / 1e6:,.0f}M tokens")
            if before + tokens > enough:
                return tokens, False
    return tokens, True


def download(source: Source, work: Path, tokenizer: Tokenizer, wanted: int) -> None:
    if downloaded(work, source.about, wanted):
        return
    folder = work / "download"
    folder.mkdir(exist_ok=True)
    earlier = Download.read(work)
    margin = earlier.margin if earlier else MARGIN
    enough = margin * wanted + 2**16
    names = []
    total = 0.0
    for index, unit in enumerate(source.units):
        path = folder / f"{index:06d}.parquet"
        origin = [source.about, unit.identity]
        note = read_json(path.with_suffix(".json"))
        if note.get("source") != origin:
            tokens, whole = fetch_unit(unit, path, tokenizer, total, enough)
            # Only a whole unit names its origin, so a partial one is fetched again when more is needed.
            note = {"schema_version": 1, "source": origin if whole else False, "tokens": tokens}
            write_json(path.with_suffix(".json"), note)
        names.append(path.name)
        total += note["tokens"]
        if total > enough:
            break
    Download(source.about, wanted, names, margin, whole=total <= enough).save(work)
    say(f"downloaded about {total / 1e6:,.1f}M tokens of text to {folder}")
