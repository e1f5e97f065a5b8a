"""Documents streamed from a dataset on the Hugging Face hub, in its order, at one revision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypedDict

from .common import BadSource, Source, Unit, UserError, first_line, no_column, text_column
from .retry import Answer, with_retries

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


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if the hub answered at all."""
    while error:
        response = getattr(error, "response", None)
        if status := getattr(response, "status_code", None):
            return int(status)
        error = error.__cause__
    return None


def refuse_if_lasting(name: str, error: Exception) -> None:
    status = status_of(error)
    if status in (401, 403, 404):
        raise BadSource(
            f"{name} is neither a local path nor a hub dataset open to you (HTTP {status}): "
            "check DATA_SOURCE and HF_TOKEN"
        )
    if status or "Arrow" in type(error).__name__:  # a dropped connection reaches pyarrow as a file cut short
        return
    if isinstance(error, ValueError | KeyError | TypeError | NotImplementedError):
        raise BadSource(
            f"{name} cannot be loaded ({first_line(error)}): DATA_SOURCE is OWNER/NAME[:CONFIG[:SPLIT[:COLUMN]]]"
        )


def retried(name: str, request: Callable[[], Answer]) -> Answer:
    return with_retries(request, functools.partial(refuse_if_lasting, name))


def revision_of(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    return str(HfApi().dataset_info(name, revision=revision, timeout=15).sha)


def load(dataset: Dataset) -> IterableDataset:
    import datasets

    datasets.disable_progress_bars()
    stream = datasets.load_dataset(
        dataset["name"], dataset["config"], split=dataset["split"], revision=dataset["revision"], streaming=True
    )
    if stream.column_names and not text_column(stream.column_names, dataset["column"]):
        raise no_column(dataset["name"], stream.column_names, dataset["column"])
    return stream


def check(dataset: Dataset, revision: str | None, known: bool) -> str:
    """Refuse a dataset, config, split or column that the hub denies. Returns a note if the hub does not answer.

    Listing a large dataset's files is slow, so a `known` one is only looked up.
    """
    try:
        revision = revision_of(dataset["name"], revision)
        if not known:
            load(dataset | {"revision": revision})
    except UserError:
        raise
    except Exception as error:
        refuse_if_lasting(dataset["name"], error)
        return "the hub does not answer from here, so the dataset's name is unchecked"  # it may still answer the job
    return ""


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


def open_source(dataset: Dataset) -> Source:
    stream = retried(dataset["name"], lambda: load(dataset))
    if dataset["column"] in (stream.column_names or ()):
        stream = stream.select_columns([dataset["column"]])
    units = [
        Unit(f"{dataset['revision']}/{index}", functools.partial(read_shard, stream, index, dataset))
        for index in range(stream.num_shards)
    ]
    return Source(dataset, units)
