"""The texts in JSON, CSV and Parquet files: one for each row, or None where a row has none."""

from __future__ import annotations

import csv
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .common import BadSource, no_column, text_column

LARGEST_JSON = 2**28  # bytes in a JSON list, which is read whole
PADDING = " \t\n\ufeff\x1a\xa0"  # what editors, joined files and DOS leave around a line
DELIMITERS = ",;\t|"
TITLE_LINES = 30  # a CSV header is looked for this far down


def text_of(record: object, where: str, column: str) -> str | None:
    """The text in a record, which may be a row of columns or the text itself."""
    if isinstance(record, dict):
        key = text_column(list(record), column)
        if key is None:
            raise no_column(where, list(record), column)
        record = record[key]
    if record is None or isinstance(record, str):
        return record
    if isinstance(record, bytes):
        return record.decode()
    if isinstance(record, float) and math.isnan(record):  # how pandas writes a missing text
        return None
    raise BadSource(f"{where}: the text is a {type(record).__name__}, not a string: fix it, or use --text-column")


def parse_json(content: str, path: Path, number: int) -> object:
    """`content` starts at line `number`."""
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        if content.startswith("["):  # else it is most likely JSONL, whose first line is the broken one
            number += error.lineno - 1
        raise BadSource(f"{path}, line {number}: this is not JSON ({error.msg}): fix or remove the line") from None


def json_texts(text: IO[str], path: Path, column: str) -> Iterator[str | None]:
    """JSONL, or a file that is one list or object."""
    first = True
    for number, line in enumerate(text, 1):
        try:
            record = json.loads(line)
        except ValueError:
            line = line.strip(PADDING)
            if not line:
                continue
            if first and line[0] in "[{" and path.stat().st_size < LARGEST_JSON:  # one value, laid out over lines
                line += "\n" + text.read()
            record = parse_json(line, path, number)
        if type(record) is dict and type(value := record.get(column)) is str:  # the usual case, kept quick
            yield value
        elif first and isinstance(record, list):
            for index, item in enumerate(record, 1):
                yield text_of(item, f"{path}, item {index}", column)
        else:
            yield text_of(record, f"{path}, line {number}", column)
        first = False


@dataclass(frozen=True)
class Header:
    """A line of a CSV file, read as a header with one of the possible delimiters."""

    delimiter: str
    names: list[str]
    padded: bool  # whether a space follows each delimiter

    @classmethod
    def of(cls, line: str, delimiter: str) -> Header:
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        padded = len(names) > 1 and line.count(delimiter + " ") == len(names) - 1
        return cls(delimiter, names, padded)

    @property
    def shape(self) -> tuple[str, int]:
        return self.delimiter, len(self.names)


def find_header(text: IO[str], path: Path, column: str) -> tuple[int, Header]:
    """The header and its line. Titles above it are passed over."""
    first_names: list[str] = []
    earlier_shapes = set()  # of lines that could be a header: below one of them, "text" is only a cell
    for number, line in enumerate(itertools.islice(text, TITLE_LINES), 1):
        readings = [Header.of(line, delimiter) for delimiter in DELIMITERS]
        readings.sort(key=lambda header: -len(header.names))
        for header in readings:
            if text_column(header.names, column) and header.shape not in earlier_shapes:
                return number, header
        widest = readings[0]
        if len(widest.names) > 1 and all(widest.names[1:]) and not line.startswith("#"):
            earlier_shapes.add(widest.shape)
        first_names = first_names or widest.names
    raise no_column(f"{path}, line 1", first_names, column)


def with_tsv_quoting(line: str, following: str, width: int) -> str:
    """Many TSV files have no quoting. A row of one, if its quotes would be taken for quoting, is given some."""
    tabs = width - 1
    if '"' not in line or line.count("\t") != tabs:
        return line
    if following and following.count("\t") != tabs:  # so a quoted field goes on there
        return line
    try:
        next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        fields = line.rstrip("\n").replace('"', '""').split("\t")
        return "\t".join(f'"{field}"' for field in fields) + "\n"
    return line


def csv_texts(text: IO[str], path: Path, column: str) -> Iterator[str | None]:
    csv.field_size_limit(2**30)
    header_line, header = find_header(text, path, column)
    width = len(header.names)
    index = header.names.index(str(text_column(header.names, column)))
    delimiter = header.delimiter if width > 1 else "\0"  # with one column, a comma in a row is part of its text
    row_line = header_line + 1  # where the next row starts

    def tsv_lines() -> Iterator[str]:
        pairs = itertools.pairwise(itertools.chain(text, [""]))
        for number, (line, following) in enumerate(pairs, header_line + 1):
            yield with_tsv_quoting(line, following, width) if number == row_line else line

    lines = tsv_lines() if delimiter == "\t" else text
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=header.padded)
    try:
        for row in reader:
            is_blank = not "".join(row).strip(" \x1a")
            if not is_blank and row != header.names:  # files that were joined repeat their header
                if len(row) <= index or "".join(row[width:]).strip():
                    raise csv.Error(f"{len(row)} fields where the header has {width}")
                yield row[index]
            row_line = header_line + reader.line_num + 1
    except csv.Error as error:
        cause = "a field goes on after its closing quote" if "expected after" in str(error) else error
        raise BadSource(
            f"{path}, line {row_line}: {cause}: put the text in quotes, and double the quotes in it"
        ) from None


def parquet_texts(stream: IO[bytes], path: Path, column: str) -> Iterator[str | None]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    key = text_column(file.schema_arrow.names, column)
    if key is None:
        raise no_column(str(path), file.schema_arrow.names, column)
    batches = file.iter_batches(1024, columns=[key], use_threads=False)
    values = itertools.chain.from_iterable(batch[0].to_pylist() for batch in batches)
    for row, value in enumerate(values, 1):
        yield value if type(value) is str else text_of(value, f"{path}, row {row}", key)
