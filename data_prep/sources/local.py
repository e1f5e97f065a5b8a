"""Local files as a source: their splits, their order, and the units that array tasks share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..common import BadSource, Place, Source, Unit, as_far_as_readable, some_of
from . import duplicates, interleaving, splits, survey, text_files
from .file_names import kind_of
from .interleaving import SubSource
from .listing import fingerprint, left_out, refuse_pointers

UNIT_BYTES = 2**28  # small files are read in groups of about this size


def grouped(files: list[Path]) -> Iterator[list[Path]]:
    group = []
    size = 0
    for path in files:
        group.append(path)
        size += path.stat().st_size
        if size >= UNIT_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def unit_of(sub_sources: list[SubSource], options: text_files.Options, identity: str) -> Unit:
    def documents_from(number: int) -> Iterator[tuple[str, Place]]:
        return itertools.islice(interleaving.interleaved(sub_sources, options), number, None)

    def read(skip: int) -> Iterator[str]:
        return (text for text, _ in documents_from(skip))

    def locate(number: int) -> str:
        _, place = next(documents_from(number))
        return str(place)

    return Unit(identity, read, locate)


def unit_in_order(files: list[Path], options: text_files.Options, has_no_inner_splits: bool = True) -> Unit:
    identity = f"{fingerprint(files)} {options}"
    # Formats 1 and 2 missed some splits and markers. Where there may be any, the unit gets another identity, so that
    # tokens which were saved in those formats are not continued.
    is_read_as_ever = has_no_inner_splits and all(kind_of(path) in text_files.TABLES for path in files)
    if not is_read_as_ever:
        identity += " version 3"
    return unit_of([SubSource(files)], options, identity)


def units_of(sub_sources: list[SubSource], options: text_files.Options, has_no_inner_splits: bool) -> list[Unit]:
    if not sub_sources:
        return []
    if len(sub_sources) == 1:
        groups = grouped(sub_sources[0].files)
        return [unit_in_order(group, options, has_no_inner_splits) for group in groups]

    # Several sources are interleaved, so each unit takes a share of every one.
    count = interleaving.unit_count(sub_sources, UNIT_BYTES)
    files: list[Path] = []
    for sub_source in sub_sources:
        files += sub_source.files
    fingerprint_of_all = fingerprint(files)
    units = []
    for index in range(count):
        shares = [sub_source.share(index, count) for sub_source in sub_sources]
        units.append(unit_of(shares, options, f"{fingerprint_of_all} {options} share {index} of {count}"))
    return units


def refuse_unused_column(spec: str, files: list[Path], column: str) -> None:
    if column != "text" and all(kind_of(path) == "text" for path in files):
        raise BadSource(
            f"--text-column {column} does not apply to {spec}, which is named as plain text: "
            "give tables their own ending, such as .tsv or .jsonl, or leave the flag out"
        )


def open_source(
    spec: str,
    files: list[Path],
    options: text_files.Options,
    ignore_splits: bool = False,
    survey_bytes: int = survey.JOB_BYTES,
) -> Source:
    """With an empty `options.split_at`, the training files decide what a document is."""
    refuse_pointers(files)
    refuse_unused_column(spec, files, options.column)
    duplicates.refuse_other_text(spec, files)
    is_split_as_asked = bool(options.split_at)
    notes = {}
    note = left_out(spec, files)
    if note:
        notes["left out"] = note
    options = replace(options, notes=notes)

    # Which files, archive members and rows belong to which split
    probing = replace(options, split_at=options.split_at or "blank-line")
    previews = survey.survey(interleaving.by_source(files), probing, survey_bytes)
    splitter = splits.Splitter(files, previews, probing)
    layout = splitter.unsplit() if ignore_splits else splitter.split()

    # What a document is in a text file
    if not options.split_at and layout.several_texts:
        options = replace(options, split_at="file")
    elif not options.split_at:
        usual = text_files.usual_split(layout.train.files, replace(probing, keep=layout.train.keep))
        options = replace(options, split_at=usual)

    def units(split_files: splits.SplitFiles, sub_sources: list[SubSource]) -> list[Unit]:
        return units_of(sub_sources, replace(options, keep=split_files.keep), layout.has_no_inner_splits)

    sub_sources = interleaving.sub_sources_of(layout.train.files, previews)
    if not layout.val.files and not is_split_as_asked:
        sub_sources = interleaving.in_short_pieces(sub_sources)
    about = {"kind": "files", "name": f"files:{spec}", "files": len(files), "revision": fingerprint(files)}
    source = Source(about, units(layout.train, sub_sources), notes=notes)
    source.val_units = units(layout.val, interleaving.sub_sources_of(layout.val.files, previews))
    test_units = units(layout.test, interleaving.sub_sources_of(layout.test.files, previews))
    source.test_units = as_far_as_readable(test_units, notes)
    if len(sub_sources) > 1:
        source.memory = sum(sub_source.memory() for sub_source in sub_sources)
        first_files = [splitter.names[sub_source.files[0]] for sub_source in sub_sources]
        examples = some_of(list(dict.fromkeys(first_files)))
        notes["mixed"] = f"the different sources are interleaved in proportion to their sizes ({examples})"
    return source
