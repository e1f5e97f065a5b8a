"""What the tests of data preparation share. These run in the test's own process, which spares an import of torch."""

import io
import json
import tarfile

import numpy as np

from data_prep import request
from data_prep.prepare import Preparation

EVERYTHING = ["--tokenizer=bytes", "--train-tokens=all", "--format=llmc"]


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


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
    return Preparation(request.parse([f"--source={source}", f"--out={out}", "--describe=check", *flags])).describe()


def made(source, out, *flags):
    Preparation(request.parse([f"--source={source}", f"--out={out}", *flags])).run()
    return out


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
