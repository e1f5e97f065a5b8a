"""What the tests of data preparation share. These run in the test's own process, which spares an import of torch."""

import csv
import io
import json
import random
import string
import tarfile

import numpy as np
import pyarrow.parquet

from data_prep.description import describe
from data_prep.flags import parse_flags
from data_prep.prepare import Preparation

EVERYTHING = ["--tokenizer=bytes", "--train-tokens=all", "--format=llmc"]


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


def prose(count, seed, words=40):
    """Documents that share nothing."""
    rng = random.Random(seed)

    def word():
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))

    return [" ".join(word() for _ in range(words)) for _ in range(count)]


def as_table(rows, ending):
    """A file's bytes. A row is a dictionary, or only its text."""
    rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
    if ending == ".jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if ending == ".parquet":
        sink = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
        return sink.getvalue()
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def tar(files, compression=""):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            content = content if isinstance(content, bytes) else content.encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sink.getvalue()


def described(source, out, *flags):
    return describe(Preparation(parse_flags([f"--source={source}", f"--out={out}", "--describe=check", *flags])))


def made(source, out, *flags):
    Preparation(parse_flags([f"--source={source}", f"--out={out}", *flags])).run()
    return out


def prepared_texts(folder, train, val, *flags):
    corpus = put(folder.with_suffix(".text"), {"train.jsonl": jsonl(train), "val.jsonl": jsonl(val)})
    return made(corpus, folder, *EVERYTHING, *flags)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}


def ids_in(folder, split):
    """The documents in llm.c shards, each as a list of ids without its BOS."""
    manifest = manifest_of(folder)
    dtype = "<u2" if manifest["vocab_size"] <= 2**16 else "<u4"
    tokens = np.concatenate([np.fromfile(path, dtype, offset=1024) for path in sorted(folder.glob(f"*_{split}_*.bin"))])
    return [document[1:].tolist() for document in np.split(tokens, np.flatnonzero(tokens == manifest["bos_id"]))[1:]]


def texts_in(folder, split):
    """The documents in llm.c shards of bytes."""
    return [bytes(ids).decode() for ids in ids_in(folder, split)]
