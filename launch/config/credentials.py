"""Recognise a file that holds credentials, by its name or by what is in it."""

from __future__ import annotations

import re
from pathlib import Path

from .secrets import KNOWN_FORMS, is_secret

NAMES = (
    r".*\.(pem|key|env|p12|pfx|jks|keytab|kdbx|ppk)|id_(rsa|dsa|ecdsa|ed25519)|_?netrc|kubeconfig|rclone\.conf|"
    r"kaggle\.json|env\.(sh|bash|zsh|txt)|(client[-_]secret|service[-_]?account).*\.json|"
    r"(secrets|passwords|creds|api[-_]?keys)(\.(ya?ml|json|toml|ini|cfg|conf|txt|sh))?"
)
SETTINGS_SUFFIXES = ("", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".txt", ".sh")
LARGEST_READ = 2**18  # bytes; a larger file is data
CODE_SUFFIXES = (".py", ".ipynb", ".sh")
LARGEST_CODE_READ = 2**26  # bytes; its plots make a notebook large
PRIVATE_KEY = r"-----BEGIN [A-Z ]*PRIVATE KEY-----"
# A name that is given a long value with a digit, as in `export WANDB_API_KEY=3f9a...` or `environ["HF_TOKEN"] = "..."`.
ASSIGNMENT = r"""(?<![\w-])([\w-]{3,60})["']?\]?[ \t]*[=:][ \t]*(["']?)((?=[\w+-]*\d)[\w+-][\w/+-]{19,})"""
LOGIN = r"""\blogin\(\s*(\w+\s*=\s*)?["'](?=[\w-]*\d)[\w-]{20,}["']"""  # as in wandb.login(key="3f9a...")


def has_secret_name(path: Path) -> bool:
    if re.fullmatch(NAMES, path.name, re.IGNORECASE):
        return True
    return path.suffix.lower() in SETTINGS_SUFFIXES and is_secret(path.stem, "unknown")


def holds_a_secret(path: Path) -> bool:
    largest = LARGEST_CODE_READ if path.suffix in CODE_SUFFIXES else LARGEST_READ
    if path.stat().st_size > largest:
        return False
    text = path.read_text("latin-1")  # every byte is a character, and the patterns are ASCII
    text = text.replace('\\"', '"')  # a notebook's code lies within JSON strings
    if any(re.search(pattern, text) for pattern in (KNOWN_FORMS, PRIVATE_KEY, LOGIN)):
        return True
    for name, quote, value in re.findall(ASSIGNMENT, text):
        is_a_variable = path.suffix in (".py", ".ipynb") and not quote
        if is_secret(name, value) and not is_a_variable:
            return True
    return False
