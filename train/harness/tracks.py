"""The rules of Slowrun's leaderboard tracks."""

from __future__ import annotations

import math
from typing import Any

TRACK_RULES = {"tiny": (15, 8), "slow": (60, 8), "two_hour": (120, 8), "unlimited": (7 * 24 * 60, 64)}  # minutes, H100s


def is_scored_as_the_records(cfg: Any) -> bool:
    """On all of Slowrun's validation tokens but the few rows that it drops, and without a longer context to help."""
    row_multiple = math.gcd(cfg.row_multiple, cfg.batch_rows)
    return cfg.eval_tokens >= 10_000_000 and row_multiple <= 256 and cfg.seq_len <= 2048


def track_result(track: str, official: bool, hardware: list[list[Any]], seconds: float) -> dict[str, Any] | None:
    """How a run stands against the rules of its track."""
    if track not in TRACK_RULES:
        return None
    minutes, gpus = TRACK_RULES[track]
    rules = {
        "official_data": official,
        "hardware": all("H100" in name and count <= gpus for name, count in hardware),
        "time": seconds <= 60 * minutes,
    }
    return {"name": track, "met": all(rules.values()), "rules": rules}
