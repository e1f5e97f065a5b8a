"""The programs beside the trainer. Each takes --help, and those that train or evaluate also run under torchrun.

Usage: python train COMMAND [FLAGS]
"""

from __future__ import annotations

import importlib
import os
import sys

# Each command's module and function. It is imported only when it is asked for, as some need extras.
COMMANDS = {
    "bundle": "bundler.making:main",
    "stamp": "bundler.stamps:stamp",
    "seal": "bundler.stamps:seal",
    "chain": "programs.as_bundles:chain",
    "ensemble": "programs.as_bundles:ensemble",
    "benchmark": "programs.as_bundles:benchmark",
    "finetune": "programs.as_bundles:finetune",
    "find-start": "programs.find_start:main",
    "check-data": "programs.check_data:main",
    "check-node": "programs.check_node:main",
    "eval": "evaluation.run:main",
    "describe-eval": "evaluation.describe:main",
    "sample": "inference.sample:main",
    "chat": "inference.chat:main",
    "chat-report": "programs.chat_report:main",
    "export-hf": "export.hf:main",
    "export-slowrun": "export.slowrun:main",
    "export-tokens": "export.tokens:main",
}


def main() -> None:
    command = "".join(sys.argv[1:2])
    if command in ("-h", "--help"):
        print(f"{__doc__}\nCommands: {', '.join(COMMANDS)}")
        return
    if command not in COMMANDS:
        sys.exit(f"error: {command!r} is no command: give one of {', '.join(COMMANDS)}. To train, run train_gpt.py")

    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # see the trainer; torch reads it as it loads
    sys.argv[:2] = [f"train {command}"]
    module, _, function = COMMANDS[command].partition(":")
    getattr(importlib.import_module(module), function)()


if __name__ == "__main__":
    main()
