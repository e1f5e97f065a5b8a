"""Scoring tasks in batches, against a plain loop that takes whole logits for one item's prompts at a time.

    python bench/task_scoring.py --model hf:openai-community/gpt2 --bundle BUNDLE --tasks copa,winograd --limit 50

It takes the flags of `eval`. Times are CPU seconds. The batches are timed again without oneDNN's products, which only
AMD's CPUs use.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence

from measuring import verdict

# isort: split
# measuring has put train/ on the path.
import torch
import torch.nn.functional as F

from evaluation import core_tasks, request, scoring
from evaluation.run import CPU_BATCH_TOKENS
from evaluation.scoring import Prompt, Score
from harness.origins import cache_folder
from harness.ranks import keep_freed_memory


def plain_scores(logits_of: Callable[[torch.Tensor], torch.Tensor], prompts: Sequence[Prompt]) -> list[Score]:
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt.tokens) for prompt in prompts], batch_first=True)
    scores = []
    for logits, row, (tokens, start) in zip(logits_of(rows), rows, prompts, strict=True):
        predictions = logits[start - 1 : len(tokens) - 1]
        targets = row[start : len(tokens)]
        scores.append(
            Score(F.cross_entropy(predictions, targets).item(), bool((predictions.argmax(-1) == targets).all()))
        )
    return scores


@torch.no_grad()
def main() -> None:
    keep_freed_memory()
    args = request.parse(sys.argv[1:])
    subject = request.Subject(args)
    cpu = torch.device("cpu")
    scorer: scoring.Scorer
    if subject.hub:
        scorer = hub_scorer = subject.hub.load(cpu, "fp32")

        def logits_of(rows: torch.Tensor) -> torch.Tensor:
            return hub_scorer.model(rows, use_cache=False).logits
    else:
        assert subject.saved
        scorer = run_scorer = scoring.RunScorer(subject.saved.load(cpu, "fp32"), subject.bos)

        def logits_of(rows: torch.Tensor) -> torch.Tensor:
            return run_scorer.runner.all_logits(rows)

    encode = subject.codec().encode
    bundle = core_tasks.find_bundle(args.bundle, cache_folder())
    assert bundle
    totals = dict.fromkeys(("plain", "ours", "ours without oneDNN"), 0.0)
    differing = 0
    for task, items in request.choose_tasks(args, bundle).items():
        questions = [
            task.question(items, index, lambda text: [subject.bos, *encode(text)], scorer.context)
            for index in range(len(items))
        ]
        prompts = [question.prompts for question in questions]
        seconds = {}
        answers = {}
        for way in totals:
            start = time.process_time()
            if way == "plain":
                scores = [plain_scores(logits_of, its_prompts) for its_prompts in prompts]
            else:
                with torch.backends.mkldnn.flags(enabled=way == "ours", allow_tf32=None):
                    scores = scoring.score_items(scorer, prompts, CPU_BATCH_TOKENS)
            seconds[way] = time.process_time() - start
            totals[way] += seconds[way]
            answers[way] = list(map(task.is_right, items, questions, scores))
        differing += sum(a != b for a, b in zip(answers["ours"], answers["plain"], strict=True))
        print(f"{task.label}: " + ", ".join(f"{way} {taken:.1f} s" for way, taken in seconds.items()), flush=True)

    verdict("answers", f"{differing} differ", "the same", not differing)
    ratio = totals["plain"] / totals["ours"]
    without = totals["plain"] / totals["ours without oneDNN"]
    verdict("speed", f"{ratio:.1f}x, or {without:.1f}x without oneDNN", "2x", ratio >= 2)


if __name__ == "__main__":
    main()
