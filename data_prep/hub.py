"""Documents streamed from a dataset on the Hugging Face hub, in its order, at one revision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypedDict

from .common import LONGEST_RECORD, BadSource, Source, Unit, UserError, first_line, no_column, text_column, too_long
from .hub_errors import is_network_failure, offline_fault, refuse_bad_settings, status_of
from .retry import Answer, with_retries
from .splits import ALL_WORDS

if TYPE_CHECKING:
    from datasets import IterableDataset


class Dataset(TypedDict):
    """A hub dataset, as the manifest's "source" has it."""

    kind: str
    name: str
    config: str | None
    split: str
    column: str
    revision: str | None


def parse(spec: str, column: str, revision: str | None = None) -> Dataset:
    """hf:NAME[:CONFIG[:SPLIT[:COLUMN]]]"""
    fields = [*spec.split(":")[1:], "", "", ""]
    name, config, split, own_column = fields[:4]
    return Dataset(
        kind="hub",
        name=name,
        config=config or None,
        split=split or "train",
        column=own_column or column,
        revision=revision,
    )


def refuse_if_lasting(name: str, error: Exception) -> None:
    """Raise a UserError for a failure that another try cannot cure."""
    refuse_bad_settings(error)
    cause = first_line(error)
    status = status_of(error)
    if status in (401, 403, 404):
        raise BadSource(
            f"{name} is neither a local path nor a hub dataset open to you (HTTP {status}): "
            "check DATA_SOURCE and HF_TOKEN"
        )
    if "scripts are no longer supported" in cause:
        raise BadSource(
            f"{name} is built by a loading script, and the datasets library no longer runs those: "
            "give a Parquet copy of it, or download its files and give their folder as DATA_SOURCE"
        )
    if is_network_failure(error) or "Arrow" in type(error).__name__:  # to pyarrow, a dropped connection is a cut file
        return
    if isinstance(error, ImportError):
        raise UserError(f"{name} needs a package that the environment lacks ({cause}): install that")
    if status or isinstance(error, ValueError | KeyError | TypeError | NotImplementedError | FileNotFoundError):
        raise BadSource(f"{name} cannot be loaded ({cause}): DATA_SOURCE is OWNER/NAME[:CONFIG[:SPLIT[:COLUMN]]]")


def retried(name: str, request: Callable[[], Answer]) -> Answer:
    return with_retries(request, functools.partial(refuse_if_lasting, name))


def revision_of(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    return str(HfApi().dataset_info(name, revision=revision, timeout=15).sha)


def load_splits(dataset: Dataset) -> dict[str, IterableDataset]:
    import datasets

    datasets.disable_progress_bars()
    name = dataset["name"]
    streams = datasets.load_dataset(name, dataset["config"], revision=dataset["revision"], streaming=True)
    if dataset["split"] not in streams:
        raise BadSource(
            f"{name} has no split {dataset['split']!r}, only {', '.join(streams)}: "
            "DATA_SOURCE is OWNER/NAME[:CONFIG[:SPLIT[:COLUMN]]]"
        )
    columns = streams[dataset["split"]].column_names
    if columns and not text_column(columns, dataset["column"]):
        raise no_column(name, columns, dataset["column"])
    return dict(streams)


def own_validation(dataset: Dataset, names: Iterable[str], ignore_splits: bool) -> str | None:
    """The split that goes with `train`. Any other split that the user names is read by itself."""
    if ignore_splits or dataset["split"] != "train":
        return None
    return next((name for name in names if ALL_WORDS.get(name) == "val"), None)


def split_note(dataset: Dataset, validation: str | None) -> str:
    if validation:
        return f"validation is the dataset's own ({validation}). To take it from `train`: -- --ignore-splits"
    if ALL_WORDS.get(dataset["split"]) in ("val", "test"):
        return f"the split {dataset['split']} is meant to be held out, yet is trained on as you ask"
    return ""


def check(dataset: Dataset, revision: str | None, known: bool, ignore_splits: bool = False) -> str:
    """Refuse whatever fails for another reason than the network. Returns a note, or nothing.

    Listing a large dataset's files is slow, so a `known` one is only looked up.
    """
    if fault := offline_fault():
        raise UserError(fault)
    name = dataset["name"]
    try:
        dataset = dataset | {"revision": revision_of(name, revision)}
        splits = {} if known else load_splits(dataset)
    except UserError:
        raise
    except Exception as error:
        refuse_if_lasting(name, error)
        if not is_network_failure(error):
            raise BadSource(f"{name} cannot be loaded ({first_line(error)}): check DATA_SOURCE") from None
        return "the hub does not answer from here, so the dataset's name is unchecked"  # it may still answer the job
    return split_note(dataset, own_validation(dataset, splits, ignore_splits))


def shard_batches(stream: IterableDataset, index: int, dataset: Dataset, skip: int) -> Iterator[list[str]]:
    """One shard's texts from the `skip`-th on, in lists that are never empty."""
    shard = stream.shard(stream.num_shards, index).with_format("arrow")
    for table in shard.iter(1000):
        column = text_column(table.column_names, dataset["column"])
        if column is None:
            raise no_column(dataset["name"], table.column_names, dataset["column"])
        texts = [text for text in table[column].to_pylist() if text]
        if not all(isinstance(text, str) for text in texts):
            raise BadSource(f"{dataset['name']}: the column {column!r} holds no text: use --text-column")
        if any(len(text) > LONGEST_RECORD for text in texts):
            raise too_long(f"{dataset['name']}, shard {index}")
        if len(texts) > skip:
            yield texts[skip:]
        skip = max(0, skip - len(texts))


def read_shard(stream: IterableDataset, index: int, dataset: Dataset, skip: int) -> Iterator[str]:
    """After a failure the shard is opened again, and what was already read is skipped."""
    batches = shard_batches(stream, index, dataset, skip)

    def next_batch() -> list[str]:
        nonlocal batches
        try:
            return next(batches, [])
        except Exception:
            batches = shard_batches(stream, index, dataset, skip)
            raise

    while texts := retried(dataset["name"], next_batch):
        skip += len(texts)
        yield from texts


def units_of(stream: IterableDataset, dataset: Dataset) -> list[Unit]:
    if dataset["column"] in (stream.column_names or ()):
        stream = stream.select_columns([dataset["column"]])
    return [
        Unit(f"{dataset['revision']}/{index}", functools.partial(read_shard, stream, index, dataset))
        for index in range(stream.num_shards)
    ]


def open_source(dataset: Dataset, ignore_splits: bool = False) -> Source:
    streams = retried(dataset["name"], lambda: load_splits(dataset))
    source = Source(dataset, units_of(streams[dataset["split"]], dataset))
    validation = own_validation(dataset, streams, ignore_splits)
    if validation:
        source.val_units = units_of(streams[validation], dataset)
    if note := split_note(dataset, validation):
        source.notes["splits"] = note
    return source
