"""Each arm against the baseline: what differs, by how much the loss does, and a verdict."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass

from ..files import Json
from ..formatting import plural, shortlist
from ..paths import COMMAND
from ..runs.code import self_checks
from . import significance
from .arms import Arm, Result, share_chains, shared_source
from .configs import has_conversations, row_layout, tokens_at_hand
from .significance import ALPHA, MOST_SEEDS, Difference

# Arms with different validation tokens cannot be compared, until `eval` has scored both on one text.


def validation_tokens(result: Result) -> int:
    config = result.saved["config"]
    return min(tokens_at_hand(result.saved["data"]["surveys"], config), config["eval_tokens"])


def bytes_per_token(result: Result) -> float | None:
    loss = result.point.metrics.get("val_loss")
    bits_per_byte = result.point.metrics.get("bits_per_byte")
    return loss / math.log(2) / bits_per_byte if loss and bits_per_byte else None


def with_less_text(results: list[Result]) -> Result:
    """Of two cuts of one source, the longer validation text reaches into the other's training text."""
    if all(map(bytes_per_token, results)):
        return min(results, key=lambda result: validation_tokens(result) * (bytes_per_token(result) or 0))
    return min(results, key=validation_tokens)


def flags_for_text(results: list[Result]) -> list[str]:
    """What makes `eval` treat one text alike for these runs."""
    if all(result.saved["data"].get("manifest") or bytes_per_token(result) for result in results):
        return ["--retokenize"]  # their tokenizers are known
    if any(result.saved["config"].get("packing", "contiguous") != "contiguous" for result in results):
        return ["--packing", "contiguous"]  # otherwise each would be packed as its run was
    return []


def same_text_advice(baseline: Arm, arm: Arm) -> str:
    """Empty for another program's runs, which `eval` cannot score, and for those that have no result yet."""
    results = [side.counted[0] for side in (baseline, arm) if side.counted]
    have_surveys = all(result.saved.get("data", {}).get("surveys") for result in results)
    if len(results) < 2 or not have_surveys:
        return ""
    on_text = [result for result in results if not has_conversations(result.saved)]
    if not on_text and len({result.saved["data"]["manifest"]["tokenizer"] for result in results}) > 1:
        return ""  # conversations cannot be retokenized
    saved = with_less_text(on_text or results).saved  # a chat model can score text, but not the other way round
    config = saved["config"] | saved.get("data_places", {})
    flags = ["--input-bin", config["input_bin"]]
    if "val" in saved["data"]["surveys"]:
        flags += ["--input-val-bin", config["input_val_bin"] or config["input_bin"]]
    flags += ["--eval-tokens", str(config["eval_tokens"])]
    if on_text:
        flags += flags_for_text(results)
    names = [result.name for side in (baseline, arm) for result in side.counted]
    commands = [f"    MODEL={shlex.quote(name)} {COMMAND} eval -- {shlex.join(flags)}" for name in names]
    opening = f"To compare {arm.name} with the baseline, score each of their runs on one text, and compare again:"
    return "\n".join([opening, *commands])


FEWEST_SEEDS = 3  # that are worth suggesting: with two, a t-interval is 25 standard errors wide


@dataclass
class Comparison:
    baseline: Arm
    arm: Arm
    found: Difference | None  # None if either has no loss, or if their losses are of different things
    p_value: float | None = None  # adjusted for the number of arms
    seeds_needed: int | None = None

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < ALPHA

    @property
    def has_shared_chains(self) -> bool:
        """Such seeds are not independent, so the test would find differences that are not there."""
        return share_chains(self.baseline) or share_chains(self.arm)

    @property
    def has_shared_source(self) -> bool:
        """The seeds of one side all share the luck of a source that the other side does not have."""
        return shared_source(self.baseline.settings) != shared_source(self.arm.settings)

    @property
    def has_unequal_repeats(self) -> bool:
        return self.baseline.has_unequal_repeats or self.arm.has_unequal_repeats

    @property
    def changes(self) -> Json:
        """Each setting that differs, with the baseline's value and the arm's. None stands for one that it lacks."""
        before = self.baseline.settings
        after = self.arm.settings
        differing = [key for key in before | after if before.get(key) != after.get(key)]
        return {key: [before.get(key), after.get(key)] for key in differing}

    @property
    def outcome(self) -> str:
        """One word for programs. A side that has not passed its self-check cannot win: it may have seen the answers."""
        winner = {"better": self.arm, "worse": self.baseline}.get(self.measured)
        return "unverified" if winner and winner.self_check.problem else self.measured

    @property
    def verdict(self) -> str:
        words = self.measured_in_words
        if self.outcome == "unverified" and self.found:
            direction = "lower" if self.found.mean < 0 else "higher"
            words = f"its loss is {direction}, by {abs(self.found.mean):.4f}"
        if self.baseline.missing and self.found:
            words += f"; the baseline has {self.baseline.missing_in_words}"
        if self.arm.self_check.problem:
            return f"{self_checks.MARK}, as it has not passed the self-check; {words}"
        if self.baseline.self_check.problem:
            return f"the baseline is {self_checks.MARK}, as it has not passed the self-check; {words}"
        return words

    @property
    def measured(self) -> str:
        """By the losses alone. Leaving out the seeds that died flatters a side, so it then cannot win."""
        if not is_comparable(self.baseline, self.arm):
            return "incomparable"
        if self.arm.diverged:
            return "diverged"
        if not self.found:
            return "unfinished"
        if self.arm.missing:
            return "incomplete"
        if not self.is_significant or self.has_shared_chains or self.has_shared_source or self.has_unequal_repeats:
            return "unclear"
        if self.found.mean < 0:
            return "better"
        return "unclear" if self.baseline.missing else "worse"

    @property
    def measured_in_words(self) -> str:
        if self.measured == "incomparable":
            return "not comparable: it was scored on other validation tokens. Only `eval` on one text compares them"
        if self.measured == "diverged":
            runs = len(self.arm.results + self.arm.strays + self.arm.lost_earlier)
            words = f"diverged in {len(self.arm.diverged)} of {plural(runs, 'run')}"
            if others := len(self.arm.missing) - len(self.arm.diverged):
                words += f", and has no result from {others} more"
            return f"{words}; the figures leave that out, and so flatter it" if self.found else words
        if not self.found:
            return "no result yet: none of its runs has finished"
        if self.measured == "incomplete":
            return f"cannot tell, with {self.arm.missing_in_words}. The figures leave that out, and may flatter it"
        fewest_seeds = min(len(self.arm.losses), len(self.baseline.losses))
        if self.found.method == "single" and fewest_seeds > 1:
            return "cannot tell: every seed of a side gave the same loss. Check that the seed takes effect"
        if self.has_unequal_repeats:
            return (
                "cannot tell: runs of one seed on a side are far apart, so something differs that no run records, "
                "such as a file that the trainer reads. Compare each submission by itself"
            )
        if self.has_shared_source:
            return (
                "cannot tell: the seeds of a side share one source, whose luck may be the difference. "
                "Train a source for each seed, and fine-tune each with its own seed"
            )
        if self.found.method == "single":
            return f"cannot tell from a single seed: run both with the same {FEWEST_SEEDS} seeds"
        if self.has_shared_chains:
            return "cannot tell: the ensembles of a side share chains. Run seeds that are at least CHAINS apart"
        if self.measured in ("better", "worse"):
            return f"{self.measured} than the baseline, by {abs(self.found.mean):.4f}"
        if self.is_significant:
            return "cannot tell: the baseline's figures leave out some of its seeds, and may flatter it"
        if self.found.interval == (0, 0):
            return "no difference: every seed gave the baseline's very loss. Check that the change takes effect"
        if self.seeds_needed:
            return f"no clear difference: about {self.seeds_needed} seeds each would settle one of this size"
        return f"no clear difference: even {MOST_SEEDS:,} seeds would not settle one of this size"

    @property
    def advice_on_rows(self) -> list[str]:
        length, multiple = row_layout(self.arm.settings)
        baselines_length, baselines_multiple = row_layout(self.baseline.settings)
        if length != baselines_length or multiple == baselines_multiple:
            return []
        return [f"The batch of {self.arm.name} rounds its validation rows otherwise. With --row-multiple 1, none does."]

    @property
    def notes(self) -> list[str]:
        if self.measured == "incomparable" and (advice := same_text_advice(self.baseline, self.arm)):
            return [advice, *self.advice_on_rows]
        if not self.found:
            return []
        name = self.arm.name
        notes = []
        unmatched = sorted(map(str, self.baseline.losses.keys() ^ self.arm.losses.keys()))
        if self.found.method == "unpaired":
            notes.append(
                f"{name} is unpaired: it shares {plural(self.found.pairs, 'seed')} with the baseline, "
                "so Welch's test was used. The same seeds on both sides give a narrower interval."
            )
        elif self.found.pairs and unmatched:
            notes.append(f"{name}: unpaired seeds are left out of the difference: {shortlist(unmatched, 8)}.")
        if row_layout(self.arm.settings) != row_layout(self.baseline.settings):
            notes.append(
                f"{name} may be scored on up to 2% other validation tokens, as its --seq-len differs, "
                "or the part of --row-multiple that divides its batch."
            )
        return notes


def is_comparable(baseline: Arm, arm: Arm) -> bool:
    return baseline.settings["validation"] == arm.settings["validation"]


def compare(baseline: Arm, others: list[Arm]) -> list[Comparison]:
    comparisons = []
    for arm in others:
        has_figures = baseline.losses and arm.losses and is_comparable(baseline, arm)
        found = significance.difference(baseline.losses, arm.losses) if has_figures else None
        comparisons.append(Comparison(baseline, arm, found))

    # With many arms, one would look significant by chance, so the p-values are adjusted together.
    p_values = [each.found.p_value if each.found else None for each in comparisons]
    tests = len(p_values) - p_values.count(None)
    for each, adjusted in zip(comparisons, significance.holm(p_values), strict=True):
        each.p_value = adjusted
        if not each.found:
            continue
        if each.is_significant:
            each.seeds_needed = each.found.seeds
        elif each.found.method == "single":
            each.seeds_needed = FEWEST_SEEDS
        else:
            each.seeds_needed = significance.seeds_needed(each.found, tests)
    return comparisons
