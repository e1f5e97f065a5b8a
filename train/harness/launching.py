"""Run a program as one rank, and turn its failures into one message each."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from harness.config import RunConfig
from harness.errors import UserError, first_line, is_out_of_memory, leave
from harness.flags import parse_config
from harness.older_formats import has_old_recipes
from harness.origins import format_error
from harness.ranks import World, node_name
from harness.resumable import explain


def launch(program: Callable[[Any, World], Any], kind: type[RunConfig]) -> NoReturn:
    world = None
    try:
        cfg, _ = parse_config(sys.argv[1:], kind)
        world = World.join(cfg)
        if world.size > 1:  # only rank 0 is sure to see the run folder
            cfg, _ = parse_config(sys.argv[1:], kind, old=world.tell(has_old_recipes(cfg.run_dir)))
        program(cfg, world)
        world.agree(True)  # no rank leaves while another may still need it
    except (UserError, OSError) as error:
        if isinstance(error, UserError) and os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # most such faults strike every rank: let the first one speak
        leave(1, f"error: {explain(error)}")
    except KeyboardInterrupt:
        leave(130)
    except Exception as error:
        if is_out_of_memory(error):
            leave(1, f"error: {explain(error)}")
        if world and world.size > 1 and re.search(r"gloo|NCCL|Connection (closed|reset)", str(error)):
            time.sleep(2.5)  # long enough for a dead rank's heartbeat to be missed
            leave(1, f"error: rank {world.rank} lost contact with {world.culprits()}: {first_line(error)}")
        rank = os.environ.get("RANK", 0)
        leave(1, f"{format_error(error)}error: rank {rank} on {node_name()} failed: {error!r}")
    leave(0)
