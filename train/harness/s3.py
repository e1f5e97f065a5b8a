"""Token files under s3://, read lazily in blocks through a bounded cache that a node's ranks share.

Endpoint and credentials come from the usual AWS settings. Three variables are ours:

    SLOWRUN_S3_CACHE_DIR    where the blocks go (default: a folder in the temporary folder)
    SLOWRUN_S3_CACHE_MB     how much they may take (default 4096)
    SLOWRUN_S3_PATIENCE     for how many seconds a failing request is retried (default 120)
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import hashlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import UserError


@functools.cache
def s3_client() -> Any:
    try:
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
    except ImportError as error:
        raise UserError(f"s3:// data needs boto3 ({error}): EXTRAS=s3 bash setup_env.sh") from None

    config = Config(connect_timeout=5, read_timeout=20, max_pool_connections=32, retries={"total_max_attempts": 1})
    try:
        session = botocore.session.get_session()
        # A request's Python takes the interpreter from the training loop, and a tenth of it would parse unused dates.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        return session.create_client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise OSError(f"S3 cannot be used ({error}): check AWS_ENDPOINT_URL and AWS_PROFILE") from None


def number_in_variable(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise OSError(f"{name} must be a plain number, such as {default}, not {text!r}")
    return float(text)


def http_status(error: Exception) -> int:
    """A request that got no answer counts as one that found the server unavailable."""
    from botocore.exceptions import ClientError

    if isinstance(error, ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"]
    return 503


def may_pass(error: Exception) -> bool:
    from botocore.exceptions import NoCredentialsError, ParamValidationError

    if isinstance(error, NoCredentialsError | ParamValidationError):
        return False
    return http_status(error) >= 500 or http_status(error) in (408, 429)


def patiently(what: str, request: Callable[[], Any], seconds: float = 120) -> Any:
    """Retry a request for as long as its failure may pass."""
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    deadline = time.monotonic() + number_in_variable("SLOWRUN_S3_PATIENCE", seconds)
    pause = 0.1
    while True:
        try:
            return request()
        except (BotoCoreError, ClientError, HTTPError) as error:
            if http_status(error) == 412:  # the object's ETag no longer matches
                raise OSError(f"{what} has changed since the run opened it: restore it, or start a new run") from None
            if not may_pass(error) or time.monotonic() > deadline:
                raise OSError(
                    f"cannot read {what} ({error}): check the address, AWS_ENDPOINT_URL and your credentials"
                ) from None
        time.sleep(pause)
        pause = min(2 * pause, 2)


class BlockCache:
    """Blocks as files. After each tenth of the bound has been written, the least recently used make room."""

    def __init__(self) -> None:
        default = Path(tempfile.gettempdir(), f"slowrun-s3-{os.getuid()}")
        self.folder = Path(os.environ.get("SLOWRUN_S3_CACHE_DIR", default))
        self.limit = int(number_in_variable("SLOWRUN_S3_CACHE_MB", 4096) * 2**20)
        self.slack = self.limit // (10 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.written = self.slack  # so that the first block makes room
        self.trimming = threading.Lock()
        self.locks = [threading.Lock() for _ in range(256)]

    def read(self, key: str, start: int, count: int, fetch: Callable[[], bytes]) -> bytes:
        path = self.folder / key
        with self.locks[hash(key) % len(self.locks)]:  # two rows of one block make one request
            with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as handle:
                os.utime(path)
                data = os.pread(handle.fileno(), count, start)
                if len(data) == count:
                    return data
            block = fetch()
            with contextlib.suppress(OSError):  # a full cache disk only makes reading slower
                self.make_room(len(block))
                partial = path.with_suffix(f".{os.getpid()}")
                partial.write_bytes(block)
                partial.replace(path)
            return block[start : start + count]

    def make_room(self, size: int) -> None:
        with self.trimming:
            self.written += size
            if self.written < self.slack:
                return
            self.written = 0
            total = size
            for _, taken, path in sorted(self.blocks(), reverse=True):
                total += taken
                if total > 0.8 * self.limit:
                    Path(path).unlink(missing_ok=True)

    def blocks(self) -> list[tuple[float, int, str]]:
        """Each block's time of last use, size and path."""
        found = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # another rank is making room too
                if re.fullmatch(r"[0-9a-f]{24}-\d+(\.\d+)?", entry.name):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        return found


class RemoteFile:
    def __init__(self, bucket: str, entry: dict[str, Any], cache: BlockCache, block: int) -> None:
        self.name = f"s3://{bucket}/{entry['Key']}"
        self.size = entry["Size"]
        self.request = {"Bucket": bucket, "Key": entry["Key"], "IfMatch": entry["ETag"]}
        self.cache = cache
        self.block = block
        self.id = hashlib.sha256(f"{self.name} {self.size} {entry['ETag']} {block}".encode()).hexdigest()[:24]

    def fetch(self, start: int, stop: int) -> bytes:
        span = f"bytes={start}-{min(stop, self.size) - 1}"
        return patiently(self.name, lambda: s3_client().get_object(**self.request, Range=span)["Body"].read())

    def read(self, offset: int, count: int) -> bytes:
        stop = min(offset + count, self.size)
        if stop - offset > max(4 * self.block, 2**20):  # a scan: one request, and nothing worth keeping
            return self.fetch(offset, stop)
        pieces = []
        while offset < stop:
            index, start = divmod(offset, self.block)
            fetch = functools.partial(self.fetch, index * self.block, (index + 1) * self.block)
            pieces.append(self.cache.read(f"{self.id}-{index}", start, min(stop - offset, self.block - start), fetch))
            offset += len(pieces[-1])
        return b"".join(pieces)


def as_prefix(folder: str) -> str:
    return folder + "/" if folder else ""


def key_matches(key: str, pattern: str) -> bool:
    if "**" not in pattern and key.count("/") != pattern.count("/"):  # fnmatch's * crosses a slash; a glob's does not
        return False
    return fnmatch.fnmatchcase(key, pattern) or fnmatch.fnmatchcase(key, pattern + ".bin")


def find_remote_files(spec: str) -> tuple[list[str], dict[str, Any]]:
    """The names that an object, folder, glob or Megatron prefix stands for, and every object beside them."""
    bucket, _, key = spec.removeprefix("s3://").rstrip("/").partition("/")
    pages = s3_client().get_paginator("list_objects_v2")

    def listing(prefix: str, **more: str) -> list[dict[str, Any]]:
        found = patiently(spec, lambda: list(pages.paginate(Bucket=bucket, Prefix=prefix, **more)), seconds=30)
        return [entry for page in found for entry in page.get("Contents", [])]

    entries = listing(as_prefix(key), Delimiter="/")
    chosen = entries
    if not entries:  # it is no folder
        before_wildcards = re.split(r"[*?\[]", key)[0]
        parent = as_prefix(before_wildcards.rpartition("/")[0])
        reaches_deeper = "/" in key.removeprefix(parent)
        entries = listing(parent) if reaches_deeper else listing(parent, Delimiter="/")
        chosen = [entry for entry in entries if key_matches(entry["Key"], key)]

    # Rows are read in shuffled order. Large blocks pay only if they are still there when their other rows come up.
    cache = BlockCache()
    block = 2**16 if sum(entry["Size"] for entry in chosen) < 0.7 * cache.limit else 2**14
    files = [RemoteFile(bucket, entry, cache, block) for entry in entries]
    return [f"s3://{bucket}/{entry['Key']}" for entry in chosen], {file.name: file for file in files}
