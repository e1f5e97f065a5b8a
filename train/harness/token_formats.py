"""Read a file of tokens in any of the formats that trainers write. The format is told from the content."""

from __future__ import annotations

import functools
import io
import math
import mmap
import os
import re
import struct
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from harness.errors import ChangedFile, UserError
from harness.sizes import ceil_div, round_up
from harness.splits import split_of

PREPARE = "bash submit.sh prepare_data"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
LARGEST_POINTER = 1024  # bytes, by the specification of Git LFS


class HoldsText(UserError):
    """A file that is given as tokens holds text."""


class File(Protocol):
    """A file on this disk, or an object on S3."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    def read(self, offset: int, count: int) -> bytes: ...


class MappedFile:
    """It stays the same file when its name is deleted, or is given to another."""

    def __init__(self, file: LocalFile) -> None:
        self.descriptor = os.open(file.name, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        file.refuse_changed(self.descriptor)  # an emptied file cannot be mapped
        self.view = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        self.view.madvise(mmap.MADV_RANDOM)


@functools.lru_cache(maxsize=128)  # each holds two file descriptors
def mapped(file: LocalFile) -> MappedFile:
    return MappedFile(file)


class LocalFile:
    PAGE = 2**21  # a huge page
    SCAN = 2**20  # bytes

    def __init__(self, name: str) -> None:
        self.name = name
        status = os.stat(name)
        self.size = status.st_size
        self.written_at = status.st_mtime_ns

    def refuse_changed(self, descriptor: int) -> None:
        """Tokens are checked once, at the start. `cp` and `tofile` would put others under a running job."""
        status = os.fstat(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.written_at):
            raise ChangedFile(
                f"{self.name} was written to while it was in use, so it may no longer hold the tokens that were "
                "checked: leave it as it is while a job reads it, and prepare other data in another folder"
            )

    def unchanged_view(self) -> mmap.mmap:
        opened = mapped(self)
        self.refuse_changed(opened.descriptor)
        return opened.view

    def read(self, offset: int, count: int) -> bytes:
        if offset >= self.size:
            return b""
        if count >= self.SCAN:  # the map is read page by page, with no read-ahead, which a network disk makes slow
            with open(self.name, "rb") as handle:
                handle.seek(offset)
                data = handle.read(count)
                self.refuse_changed(handle.fileno())
                return data
        view = self.unchanged_view()
        data = view[offset : offset + count]
        # Give the pages back, or all that was ever read would count as this process's memory.
        start = offset - offset % self.PAGE
        view.madvise(mmap.MADV_DONTNEED, start, round_up(offset + count, self.PAGE) - start)
        return data


class Shard(NamedTuple):
    """One file's tokens."""

    name: str
    length: int
    read: Callable[[int, int], np.ndarray]  # from, to
    row_length: int = 0  # of a 2-D array, whose rows are laid end to end


def damaged(name: str, why: str) -> UserError:
    return UserError(f"{name} is damaged or cut short: {why}. Copy it again, or remove its folder and run: {PREPARE}")


def refuse_pointer(file: File) -> None:
    if file.size < LARGEST_POINTER and file.read(0, file.size).startswith(b"version https://git-lfs.github.com/spec/"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")


def array_shard(file: File, dtype: Any, offset: int, length: int) -> Shard:
    """`length` tokens that fill a file from `offset` on."""
    kind = np.dtype(dtype)
    if kind.kind not in "iu":
        raise UserError(f"{file.name} holds {kind} values, not token ids. Make tokens from text with: {PREPARE}")
    size = offset + length * kind.itemsize
    if length < 0 or size != file.size:
        raise damaged(file.name, f"{length:,} tokens take {size:,} bytes, not {file.size:,}")

    def read(start: int, stop: int) -> np.ndarray:
        raw = file.read(offset + start * kind.itemsize, (stop - start) * kind.itemsize)
        return np.frombuffer(raw, kind)

    return Shard(file.name, length, read)


def row_length_in(shape: tuple[int, ...]) -> int:
    return shape[-1] if len(shape) > 1 else 0


def unshuffle_old_layout(saved: dict[str, Any], split: str) -> np.ndarray:
    """Slowrun's old files hold rows that were shuffled with a seed that is not stored."""
    chunks = []
    for chunk, count in zip(saved["chunks"], saved["valid_counts"], strict=True):
        chunks.append(chunk.numpy().reshape(-1, saved["sequence_size"])[:count])
    rows = np.concatenate(chunks)
    seeds = (42, 43) if split == "val" else (43, 42)
    orders = [np.argsort(np.random.RandomState(seed).permutation(len(rows))) for seed in seeds]
    starting_with_bos = [order for order in orders if int(rows[order[0], 0]) in (256, 50256)]
    order = (starting_with_bos or orders)[0]
    return rows[order].ravel()


def torch_shard(file: File) -> Shard:
    """Either of Slowrun's layouts, or a bare tensor."""
    if not isinstance(file, LocalFile):
        raise UserError(f"{file.name}: .pt files do not stream. Write shards with: DATA_FORMAT=llmc {PREPARE}")
    try:
        saved = torch.load(file.name, map_location="cpu", weights_only=True, mmap=file.read(0, 2) == b"PK")
        if not isinstance(saved, dict):
            array = saved.numpy()
        elif "chunks" in saved:
            array = unshuffle_old_layout(saved, split_of(file.name))
        else:
            array = saved["tokens"].numpy()
    except Exception:  # a bad archive can raise nearly anything
        raise damaged(file.name, "it holds neither Slowrun's data nor a tensor (objects are never unpickled)") from None
    tokens = array.ravel()
    if tokens.dtype.kind not in "iu":
        raise UserError(f"{file.name} holds {tokens.dtype} values, not token ids. Make tokens with: {PREPARE}")

    def read(start: int, stop: int) -> np.ndarray:
        file.unchanged_view()  # torch's own map shows what is written to the file too
        return tokens[start:stop]

    return Shard(file.name, len(tokens), read, row_length_in(array.shape))


def megatron_shard(file: File, index: File) -> Shard:
    """The index holds a header, then each sequence's length, each one's byte offset, and the documents' bounds."""
    header = struct.Struct("<9sQBQQ")
    magic, version, code, sequences, documents = header.unpack(index.read(0, header.size).ljust(header.size, b"\0"))
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in MEGATRON_DTYPES or not sequences:
        raise damaged(index.name, "its header is not that of a Megatron index of token ids")
    lengths_end = header.size + 4 * sequences
    offsets_end = lengths_end + 8 * sequences
    size = offsets_end + 8 * documents
    if index.size not in (size, size + sequences):  # a multimodal index has one more byte per sequence
        raise damaged(index.name, f"its header calls for {size:,} bytes, not {index.size:,}")
    (last_length,) = struct.unpack("<i", index.read(lengths_end - 4, 4))
    (last_offset,) = struct.unpack("<q", index.read(offsets_end - 8, 8))
    dtype = np.dtype(MEGATRON_DTYPES[code])
    return array_shard(file, dtype, 0, last_offset // dtype.itemsize + last_length)


def numpy_shard(file: File, head: bytes) -> Shard:
    stream = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, by_column, dtype = np.lib.format.read_array_header_2_0(stream)
    except Exception:
        raise damaged(file.name, "its .npy header cannot be read") from None
    if by_column:
        raise UserError(f"{file.name} is in Fortran order: save numpy.ascontiguousarray of it instead")
    return array_shard(file, dtype, stream.tell(), math.prod(shape))._replace(row_length=row_length_in(shape))


def packed_shard(file: File, head: bytes) -> Shard:
    """Lit-GPT's and TinyLlama's packed files: seven letters, then a version, a type code and the count."""
    header = struct.Struct("<7sQBQ")
    _, version, code, count = header.unpack(head[: header.size].ljust(header.size, b"\0"))
    if version != 1 or code not in MEGATRON_DTYPES:
        raise damaged(file.name, "its LITPKDS header has an unknown version or type")
    return array_shard(file, MEGATRON_DTYPES[code], header.size, count)


def datatrove_shard(file: File, metadata: File) -> Shard:
    """The file is bare tokens. Its metadata starts with the lines TOKENIZER|BYTES_PER_TOKEN and COUNT."""
    refuse_pointer(file)
    found = re.match(rb".*\|([24])\r?\n(\d+)", metadata.read(0, 4096))
    if not found:  # older versions give no size
        return open_shard(file)
    return array_shard(file, f"<u{int(found[1])}", 0, int(found[2]))


def unusual_type(head: bytes) -> str:
    """The type of bare ids that would be other ids if they were read in 16 bits; empty if they show none."""
    for kind in map(np.dtype, ("<f8", "<f4", "<f2")):
        values = np.frombuffer(head, kind, len(head) // kind.itemsize)
        is_in_range = len(values) >= 64 and np.isfinite(values).all() and values.min() >= 0 and values.max() >= 2
        if is_in_range and (values == values.round()).all():
            return kind.name
    # The two bytes of a 16-bit id are distributed differently, unless both take all their values.
    pairs = np.frombuffer(head, "u1", len(head) // 2 * 2).reshape(-1, 2)
    low, high = (np.bincount(column, minlength=256)[1:] for column in pairs.T)  # wider ids have zeros in both
    are_alike = np.abs(low - high).sum() < 0.25 * (low + high).sum()
    return "uint8" if low.sum() >= 512 and are_alike and 1 < np.count_nonzero(low) < 200 else ""


def bare_shard(file: File, head: bytes) -> Shard:
    """Without a header, only their empty high bytes show that ids are wider than 16 bits."""
    if kind := unusual_type(head):
        raise UserError(
            f"{file.name} holds {kind} values, but a file without a header needs integers of 16 bits or more: "
            'save the ids again, as with ids.astype("uint16").tofile(...)'
        )
    for width in (8, 4):
        ids = np.frombuffer(head, f"<u{width}", len(head) // width)
        if len(ids) < 64 or ids.max() >= 2**18:
            continue
        # Two 16-bit ids of a tiny vocabulary, as of DNA, also make a number below 2**18.
        is_tiny_vocabulary = (ids % 2**16).max() <= 16
        if not is_tiny_vocabulary or (ids.max() < 2**16 and np.count_nonzero(ids) >= 16):
            return array_shard(file, ids.dtype, 0, ceil_div(file.size, width))
    return array_shard(file, "<u2", 0, ceil_div(file.size, 2))


def holds_text(name: str, head: bytes) -> bool:
    if re.search(r"\.(txt|md|jsonl?|[ct]sv|parquet|gz|bz2|xz|zst)$", name):
        return True
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b\x08", b"PAR1", b"\x28\xb5\x2f\xfd")):
        return True  # UTF-16, gzip, Parquet or zstd
    return bool(head) and not re.search(rb"[\0-\x08\x0e-\x1a]", head)  # token ids have control bytes


def open_shard(file: File, index: File | None = None) -> Shard:
    """The tokens of one file, whose format is told from its content."""
    refuse_pointer(file)
    if index:
        refuse_pointer(index)
        return megatron_shard(file, index)
    head = file.read(0, 4096)
    if head.startswith((b"PK\3\4", b"\x80\2\x8a\n")):  # torch.save's zip file, or its older format
        return torch_shard(file)
    if head.startswith(b"\x93NUMPY"):
        return numpy_shard(file, head)
    if head.startswith(b"LITPKDS"):
        return packed_shard(file, head)

    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        return array_shard(file, LLMC_DTYPES[magic, version], 1024, count)
    padded_like_llmc = any(head[1024:]) and not any(head[16:1024])
    if magic in (20240520, 20240801) or padded_like_llmc:
        raise damaged(file.name, "its llm.c header has an unknown magic number or version")

    if holds_text(file.name, head):
        raise HoldsText(f"{file.name} holds text, not tokens. Tokenize it with: DATA_SOURCE={file.name} {PREPARE}")
    # Dolma's .npy files are bare arrays. One with the remains of a header, or too short for one, is something else.
    broken_numpy = file.name.endswith(".npy") and (len(head) < 128 or re.search(rb"descr|shape", head[:128]))
    if not head or broken_numpy or file.name.endswith((".pt", ".idx")):
        raise damaged(file.name, "it does not start as such a file does")
    return bare_shard(file, head)
