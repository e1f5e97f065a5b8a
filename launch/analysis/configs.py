"""What a run has recorded of its code, data and settings, reduced to that which affects its result."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..files import Json, read_json
from ..record import prepared_sha256
from ..runs import kernels, lineage
from ..runs.code import self_checks, sources
from ..runs.state import PointState
from .evaluations import NEARLY_ALL
from .submissions import given_to

# Every other field of the trainer's Config separates arms, so one that an edit adds does too.
NOT_COMPARED = (
    # Places, names and records. The data is compared by its digests, and so are the weights that a run starts from.
    *("run_dir", "input_bin", "input_val_bin", "init_from", "mirror", "logit_avg_dir", "save_result", "output_json"),
    *("tokenizer", "bos_id", "allow_bad_data", "packing", "extra_data", "init_data", "assume_unseen"),
    *("run_name", "wandb_project", "wandb_group", "track", "flop_count", "peak_tflops", "profile"),
    *("checkpoint_every", "checkpoint_minutes", "hang_timeout", "self_check"),
    *("keep_checkpoints_at", "keep_before_decay", "fork_from", "fork_step"),  # a fork counts by what it changed
    # Ways to compute the same thing.
    *("device", "device_batch_size", "activation_checkpointing", "compile", "tune", "trial_timeout", "attention"),
    *("fused_sums", "fused_norms", "joined_products", "weight_copies", "compiler_tuning"),
    "cpu_bf16",  # it counts by the precision that it led to
)
# These count by the seed and the kernels that they led to. Only one program has each, and is known by the other field.
# In any other, an edit has added it.
NOT_COMPARED_BESIDE = {"chain": "cycle_epochs", "fp8": "fp8_maxima"}
# A field that an edit adds may have one of these names.
OUR_KEYS = ("code", "data", "validation", "hardware", "micro_batch", "ranks")


def compared_fields(config: Json) -> Json:
    left_out = [*NOT_COMPARED, *(name for name, other in NOT_COMPARED_BESIDE.items() if other in config)]
    return {name: value for name, value in config.items() if name not in left_out}


def digest_of(survey: Json) -> str:
    return (survey.get("sha256") or survey.get("sample_sha256", ""))[:8]


def has_conversations(saved: Json) -> bool:
    """By a run's config.json. All the sets of a mixture hold the same."""
    manifest = saved.get("data", {}).get("manifest") or {}
    return manifest.get("content") == "conversations"


def tokens_at_hand(surveys: Json, config: Json) -> int:
    """For validation. Without files for it, the trainer holds out at most a tenth of the training tokens."""
    if "val" in surveys:
        return surveys["val"]["tokens"]
    return min(config.get("eval_tokens", 0), surveys.get("train", {}).get("tokens", 0) // 10)


def row_layout(config: Json) -> tuple[int, int]:
    """The length of a validation row, and the number that the trainer keeps a multiple of."""
    length = config.get("seq_len", 1)
    rows_per_step = config.get("total_batch_size", 0) // length
    return length, math.gcd(config.get("row_multiple", 1), rows_per_step)


def sampled_rows(tokens: int, config: Json) -> str:
    """Which contiguous rows of so many tokens are scored; empty if they are nearly all.

    The trainer takes a sample for --eval-tokens, and rounds it down to the part of --row-multiple that divides a batch.
    """
    length, multiple = row_layout(config)
    count = min(tokens // (length + 1), max(1, config.get("eval_tokens", 0) // length))
    if count >= multiple:
        count -= count % multiple
    if count * (length + 1) >= NEARLY_ALL * tokens:
        return ""
    return f", as {count:,} rows of {length}"


def scored_tokens(surveys: Json, about: Json, saved: Json) -> str:
    """Of one of a run's sets of data, which `about` describes. Losses can be compared only if this is the same."""
    config = saved["config"]
    most = config.get("eval_tokens", 0)
    at_hand = tokens_at_hand(surveys, config)
    # The cut moves to a document's start. It is the same in all runs on these tokens, unless --bos-id is given.
    if config.get("bos_id", -1) >= 0 and about.get("held_out_tokens", at_hand) < NEARLY_ALL * at_hand:
        at_hand = about["held_out_tokens"]
    count = min(most, at_hand)
    if "val" in surveys:
        validation = f"{count:,} of {digest_of(surveys['val'])}"
    else:
        validation = f"the last {count:,} of {digest_of(surveys.get('train', {}))}"
    if has_conversations(saved):
        # They are packed in one way, whatever --packing says. The rows' length decides which replies are cut.
        length = config["seq_len"]
        validation += f", the assistant's only, in rows of {length}"
        if most // length <= 2 * count // length:  # --eval-tokens counts the padding too, which is less than half
            validation += f", at most {most // length:,} of them"
    elif config.get("packing", "contiguous") != "contiguous":
        # Rows that start with a document are easier, and their length decides which tokens are discarded.
        validation += f", packed {config['packing']} in rows of {config['seq_len']}"
    else:
        validation += sampled_rows(at_hand, config)
    return validation


def data_of(saved: Json) -> Json:
    """What is trained on, and what is scored."""
    surveys = saved.get("data", {}).get("surveys", {})
    sets = [surveys, *surveys.get("extra", [])]  # of a mixture
    data = " + ".join(digest_of(each.get("train", {})) for each in sets)
    if saved["config"].get("bos_id", -1) >= 0:  # it decides how documents are shuffled
        data += f" with BOS {saved['config']['bos_id']}"
    return {"data": data, "validation": scored_tokens(surveys, saved.get("data", {}), saved)}


def values_over_time(values: Iterable[object]) -> object:
    """The one value that a run had, or those that it had one after another."""
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1:
        return " then ".join(map(str, distinct))
    return distinct[0] if distinct else None


def batch_split_of(metrics: Json) -> Json:
    """How a step's rows were divided. The ranks decide which rows share a micro-batch, and how it is padded."""
    ranks = [count for _, count in metrics.get("hardware", [])] or [metrics.get("world_size")]
    return {"micro_batch": values_over_time(metrics.get("micro_batches", [])), "ranks": values_over_time(ranks)}


def our_trainers_config(point: PointState, saved: Json) -> Json:
    metrics = point.metrics
    given = saved["config"]
    config = {f"--{key}" if key in OUR_KEYS else key: value for key, value in compared_fields(given).items()}
    if "n_layer" in config and "aspect_ratio" not in config:  # in train_gpt.py, --depth stands for it and the width
        config.pop("depth", None)
    for name in ("data_weights", "decay_weights"):  # only their ratios count
        if weights := config.pop(name, []):
            config[name] = ":".join(f"{weight / sum(weights):.6g}" for weight in weights)
    if any(groups := metrics.get("mg_groups", [])):  # more ranks than groups make more groups
        config["mg_groups"] = groups[0] if len(groups) == 1 else groups
    if given.get("time_budget"):  # faster hardware takes more steps
        config["hardware"] = kernels.hardware(metrics)
    if earlier := lineage.earlier_settings(metrics):
        config["before the fork"] = earlier
    for name, digest in metrics.get("outside_helpers", {}).items():  # the run's folder has no copy of these
        config[name if "/" in name else f"module {name}"] = digest[:8]
    if metrics.get("replaced_at"):  # its earlier validations do not count
        config["edited at step"] = metrics["replaced_at"]
    if given.get("init_optimizer"):  # it starts fresh if the source's checkpoint has gone
        config["init_optimizer"] = metrics.get("optimizer_warm_start", False)
    if "ensemble_members" in metrics:
        config["ensemble_members"] = metrics["ensemble_members"]
    if len(trainers := metrics.get("chain_trainers", [])) > 1:
        config["code of the chains"] = values_over_time(digest[:8] for digest in trainers)
    if self_checks.standing(point).depends_on_micro_batch:
        config |= batch_split_of(metrics)
    return config | kernels.numerics(metrics, given) | data_of(saved)


def validation_of(point: PointState) -> str:
    """The tokens that it is scored on; empty until it has started."""
    saved = read_json(point.folder / "config.json")
    if "config" in saved:
        return data_of(saved)["validation"]
    return other_programs_config(point)["validation"] if point.metrics else ""


def data_dir_of(point: PointState) -> str:
    """Today's tokens go by the folder's name alone, as a run that has waited for them knows no more."""
    record = point.run.record
    folder = record.settings.get("DATA_DIR", "")
    if not record.prepared_sha256 or record.prepared_sha256 == prepared_sha256(folder):
        return folder
    return f"the earlier tokens {record.prepared_sha256[:8]} in {folder}"


def other_programs_config(point: PointState) -> Json:
    """All that is known of it is how it was started."""
    record = point.run.record
    given = given_to(point)
    script = sources.submitted_script(point)
    return {
        "seed": given.seed,
        "program": script.name if script else record.settings.get("TRAINER", ""),
        "flags": given.flags,
        "ranks": point.metrics.get("world_size"),  # its batch may grow with them
        "validation": str(point.metrics.get("dataset_source") or data_dir_of(point)),
    }


def config_of(point: PointState) -> Json:
    """The seed, and all that sets a run's arm apart from others. Empty until the run has started."""
    saved = read_json(point.folder / "config.json")
    may_be_another_program = point.stage.foreign or point.run.record.bare
    if not point.metrics:
        return {}
    if "config" in saved:
        config = our_trainers_config(point, saved)
    elif may_be_another_program:
        config = other_programs_config(point)
    else:
        return {}
    return {"code": sources.code_of(point, saved).digest} | config
