"""The cost of the check that validation text is not among the training tokens.

python bench/overlap.py          # on this disk
python bench/overlap.py s3       # also from S3, 20 ms away; needs the test extra, and SeaweedFS's `weed` on the PATH

The 100B tokens are one shard a thousand times over, so they come from the page cache. A cold disk adds its time for
the reads that are counted.
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import ROOT, verdict

from harness.corpus import Corpus
from harness.overlap import find_overlap, spelling_for
from harness.token_files import find_files
from harness.token_formats import Shard, open_shard

BOS = 50256
SHARDS = 1000


def check(what: str, val: Corpus, shards: list[Shard], most_seconds: int, is_leak: bool = False) -> None:
    sizes = []

    def counted(shard: Shard) -> Shard:
        def read(start: int, stop: int) -> np.ndarray:
            sizes.append(stop - start)
            return shard.read(start, stop)

        return shard._replace(read=read)

    start = time.perf_counter()
    found = find_overlap(val, Corpus(list(map(counted, shards))), spelling_for("gpt2", BOS + 1, BOS, None))
    seconds = time.perf_counter() - start
    figure = f"{seconds:.1f} s, {len(sizes):,} reads of {2 * sum(sizes) / 1e6:.0f} MB, {found.share:.0%} found"
    verdict(what, figure, f"{most_seconds} s", seconds < most_seconds and found.is_leak == is_leak)


def shard_at(place: Path | str) -> Shard:
    (file,), _ = find_files(str(place))
    return open_shard(file)


def from_s3(val: Corpus, train: Path) -> None:
    """The cache is too small to spare any request."""
    sys.path.append(str(ROOT / "tests"))
    with importlib.import_module("support.services.s3").S3() as s3:
        os.environ.update(s3.env, SLOWRUN_S3_CACHE_DIR=str(train.with_name("cache")), SLOWRUN_S3_CACHE_MB="1")
        s3.client.upload_file(str(train), "tokens", "corpus/train.bin")
        s3.relay.delay = 0.02
        check("100B tokens on S3", val, [shard_at("s3://tokens/corpus")] * SHARDS, 60)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rng = np.random.default_rng(0)
        tokens = rng.integers(BOS + 1, size=10**8, dtype=np.uint16)
        tokens.tofile(folder / "train.bin")
        tokens[31_415_926:][: 10**7] = rng.integers(BOS + 1, size=10**7, dtype=np.uint16)
        tokens.tofile(folder / "leaky.bin")
        tokens[31_415_926:][: 10**7].tofile(folder / "val.bin")
        train, leaky, val = (shard_at(folder / f"{name}.bin") for name in ("train", "leaky", "val"))

        check("100M tokens, read through", Corpus([val]), [train], 3)
        check("100B tokens", Corpus([val]), [train] * SHARDS, 5)
        half = [train] * (SHARDS // 2)
        check("100B tokens with the validation tokens in their middle", Corpus([val]), [*half, leaky, *half], 5, True)
        if sys.argv[1:] == ["s3"]:
            from_s3(Corpus([val]), folder / "train.bin")


if __name__ == "__main__":
    main()
