"""A copy from which a feature is deleted, with its Config field, is the shipped trainer with that feature off."""

import re

import pytest
from support import TRAINER
from support.trainers import config

import train_gpt as gpt
from harness.describe import describe
from harness.loading import import_trainer
from harness.program import Program
from harness.trials import trial_config, whole_step_config

# For each feature: the flag that switches it off, a word that no code may keep, and patterns with their replacements.
DELETIONS = {
    "XSA": (
        "--no-xsa",
        "xsa",
        [
            (r"(?s)        if self\.xsa is not None:.*?        elif ", "        if "),
            (r".*(xsa: bool|xsa_layers|has_xsa|\"xsa\").*\n", ""),
        ],
    ),
    "the MTP block": (
        "--mtp-block=0",
        "mtp_(block|map)",
        [
            (r"        if (self|model)\.mtp_map is not None:\n(            .*\n)+", ""),
            (r"cfg\.n_layer \+ 1 if cfg\.mtp_block else ", ""),
            (r"\"mtp_block\": 0\.0, |self\.mtp_map, ", ""),
            (r".*mtp_(block|map).*\n", ""),
        ],
    ),
    "the copy pointer": (
        "--no-copy-pointer",
        "pointer|pointed",
        [
            (r"    def (pointed|other_bytes_per_token)\(.*\n(        .*\n)+", ""),
            (r" +if (cfg\.copy_pointer|pointed is not None|self\.pointer is not None):\n.*\n", ""),
            (r", pointed: Tensor \| None = None|, self\.pointed\(h, rows\)|, pointed(?=\))", ""),
            (r".*(pointer|pointed).*\n", ""),
        ],
    ),
}


@pytest.mark.parametrize("feature", DELETIONS)
def test_it_is_described_as_with_the_feature_off(feature, tmp_path, monkeypatch):
    off, word, edits = DELETIONS[feature]
    text = TRAINER.read_text()
    for pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, text)
        assert count, pattern
    assert not re.search(word, text)
    (tmp_path / "my.py").write_text(text)
    module = import_trainer(tmp_path / "my.py")

    monkeypatch.setattr(Program, "is_checked", False)
    request = {"ranks": 8, "gpu": {"capability": 9, "memory_gb": 40}, "look": False}
    ours = describe(Program(module.Trainer), ["--n-layer=4"], request, {})
    shipped = describe(Program(gpt.Trainer), ["--n-layer=4", off], request, {})
    for mine, theirs in [(ours, shipped), (ours["weights"]["about"], shipped["weights"]["about"])]:
        assert mine.pop("config").items() <= theirs.pop("config").items()  # less the fields that were deleted
    assert ours.pop("defaults").items() <= shipped.pop("defaults").items()
    assert set(ours.pop("given")) < set(shipped.pop("given"))  # less the flag that turns it off
    assert ours == shipped
    assert ours["memory_bytes"] > 0

    cfg = config(module=module)
    assert whole_step_config(cfg, trial_config(cfg, 8, 2, False), 300).vocab_size == 300
