"""Small folders of made-up tokens, with the manifest that prepare_data would leave."""

import json

import numpy as np

import train_gpt as gpt
from harness.data import Data
from harness.flags import parse_config
from support import SMALL

BOS = 256
CHAT_NAMES = [f"<|{role}_{end}|>" for role in ("user", "assistant", "python", "output") for end in ("start", "end")]
CHAT_TOKENS = {name: 257 + index for index, name in enumerate(CHAT_NAMES)}
USER, USER_END, ASSISTANT, ASSISTANT_END = list(CHAT_TOKENS.values())[:4]


def random_documents(count, seed, typical=14, ids=(0, 256)):
    """Their lengths have a long tail, as web pages' do."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(typical), 1, count).astype(int)
    return [[BOS, *rng.integers(*ids, length).tolist()] for length in lengths]


def noisy_conversations(count, seed, longest_reply=6):
    """The user's tokens are noise, and every reply is a run of a's."""
    rng = np.random.default_rng(seed)
    made = []
    for _ in range(count):
        question = rng.integers(256, size=rng.integers(8, 14)).tolist()
        reply = [ord("a")] * rng.integers(1, longest_reply)
        made.append([BOS, USER, *question, USER_END, ASSISTANT, *reply, ASSISTANT_END])
    return made


def write_set(folder, train, val=None, **about):
    """`train` and `val` are lists of documents. `about` goes into the manifest."""
    folder.mkdir(parents=True)
    manifest = {"format": "slowrun-playbook-data", "files": {}, "splits": {}, "tokenizer": "bytes", "bos_id": BOS}
    manifest |= {"vocab_size": 257, "source": {"name": folder.name}}
    for split, documents in {"train": train, "val": val}.items():
        if documents:
            path = folder / f"{split}.npy"
            np.save(path, np.concatenate(documents).astype(np.uint16))
            manifest["files"][path.name] = {"bytes": path.stat().st_size}
            manifest["splits"][split] = {"tokens": 0}  # so that no digest is looked for
    (folder / "manifest.json").write_text(json.dumps(manifest | about))
    return folder


def write_conversations(folder, train, val):
    sizes = {"vocab_size": 265, "base_vocab_size": 257}
    return write_set(folder, train, val, content="conversations", special_tokens=CHAT_TOKENS, **sizes)


def opened(folder):
    return Data(gpt.Config(input_bin=str(folder)))


def open_set(folder, *flags):
    cfg = parse_config([*SMALL, f"--input-bin={folder}", f"--run-dir={folder}-run", *flags], gpt.Config)[0]
    return cfg, Data(cfg)
