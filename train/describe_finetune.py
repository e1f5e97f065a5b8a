"""describe.py for finetune.py. The request is the same, and each run of the answer also has "init":

weights   the source's file
origin    what origin.json beside a copy of it must hold
trainer   the copy of train_gpt.py that will be run; empty for the one beside this file
summary   a line for the user
"""

from __future__ import annotations

import json
import sys
from typing import Any

import finetune
import init_source
from train_gpt import UserError

Json = dict[str, Any]


def describe_all(request: Json) -> Json:
    starts = [init_source.find_start(flags) for flags in request["variants"]]
    start = starts[0]
    fine_tuning = finetune.enter(start)
    gpt = fine_tuning.gpt
    import describe  # only now, so that it is built on the chosen trainer

    describe.PROGRAMS["finetune"] = (fine_tuning.FineTuneConfig, fine_tuning.FineTuneSchedule)
    source = start.source
    vocab = source.about["vocab"]
    expected = request.get("expected") or describe.OFFICIAL_SIZE | {"vocab": vocab}
    opened: dict[Any, Any] = {}
    runs = []
    try:
        for its in starts:
            run = describe.describe(its.flags, request | {"expected": expected}, opened)
            fine_tuning.check_tokens(source, run.get("tokenizer", "unknown"), run["vocab"])
            cfg, _ = gpt.parse_config(its.flags)
            run["notes"] += [*start.notes, *fine_tuning.notes(cfg, gpt.shapes_only(cfg, vocab, gpt.Kernels(), False))]
            run["recipe"] = {name: value for name, value in run["recipe"].items() if value is not None}
            run["init"] = {
                "weights": source.weights,
                "origin": source.lineage[0],
                "trainer": "" if start.trainer == init_source.SHIPPED_TRAINER else str(start.trainer),
                "summary": fine_tuning.summary(cfg),
            }
            runs.append(run)
    except gpt.UserError as error:  # a copy's is a class of its own
        return {"error": str(error)}
    return {"runs": runs}


def main() -> None:
    try:
        answer = describe_all(json.load(sys.stdin))
    except (UserError, OSError) as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
