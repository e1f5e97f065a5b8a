"""a folder that transformers loads, with the tokenizer and a model card"""

from __future__ import annotations

from ..config.settings import Settings
from ..environment import programs
from ..errors import UserError
from ..runs import models


def export(settings: Settings, word: str | None, folder: str) -> int:
    if not folder:
        raise UserError("--hf is empty: give a folder to write")
    model = models.find(settings, word)
    if model.point and model.point.leaf:
        print(f"exporting {model.point.name}", flush=True)
    return programs.call(settings, ["train", "export-hf", "--", str(model.path), folder]).returncode
