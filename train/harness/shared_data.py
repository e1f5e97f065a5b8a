"""What the points of a sweep share of their data: the opened files, and the results of costly searches in them.

Which searches a run needs, and so which faults it has, is not shared. That is worked out for each run.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


def results_of(data: Any) -> dict[Hashable, Any]:
    """They are attached from outside, as the Data of an older release has no place for them."""
    return vars(data).setdefault("shared_results", {})


def copy_for_a_run(data: Any) -> Any:
    """It has the same files and results. What is noted on it, such as its faults, stays its own."""
    own = copy.copy(data)
    own.facts = dict(data.facts)
    vars(own)["shared_results"] = results_of(data)
    return own


def shared(search: Callable[..., Result]) -> Callable[..., Result]:
    """Make a search of a Data run once for each choice of its other arguments. It must depend on nothing else."""

    @functools.wraps(search)
    def once(data: Any, *arguments: Hashable) -> Result:
        results = results_of(data)
        key = (search, *arguments)
        if key not in results:
            results[key] = search(data, *arguments)
        return results[key]

    return once
