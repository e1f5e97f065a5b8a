"""Send a run's rows to wandb, in a thread of its own, so that nothing that wandb does can stop the run."""

from __future__ import annotations

import inspect
import os
import queue
import threading
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import asdict
from typing import Any

from harness.config import RunConfig
from harness.errors import first_line


def wandb_logged_in() -> bool:
    """By the library's own rules, which change between versions."""
    try:
        import wandb
    except ModuleNotFoundError:
        return False
    if "prompt" in inspect.signature(wandb.login).parameters:
        return wandb.login(prompt=False, verify=False)
    return bool(wandb.api.api_key)  # type: ignore[attr-defined]


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=4).close()
    except urllib.error.HTTPError:  # a refusal is an answer
        return True
    except OSError:
        return False
    return True


def wandb_mode() -> str:
    """online, offline or disabled. Asking first saves the time for which wandb waits for a silent server."""
    mode = os.environ.get("WANDB_MODE") or "online"
    if mode == "offline":
        return "offline"
    if mode != "online" or not wandb_logged_in():
        return "disabled"
    if os.environ.get("SLOWRUN_INTERNET") == "0":
        return "offline"
    import wandb

    server = wandb.setup().settings.base_url
    if answers(server):
        return "online"
    print(f"warning: wandb's server, {urllib.parse.urlsplit(server).hostname}, does not answer", flush=True)
    return "offline"


class Uploader:
    def __init__(self, cfg: RunConfig, name: str, wandb_id: str) -> None:
        self.cfg = cfg
        self.name = name
        self.wandb_id = wandb_id
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()  # None ends them
        self.thread = threading.Thread(target=self.upload, daemon=True)
        self.thread.start()

    def start_wandb(self, mode: Any) -> Any:
        import wandb

        cfg = self.cfg
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", cfg.wandb_project),
            group=cfg.wandb_group or None,
            name=self.name,
            id=self.wandb_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=cfg.run_dir,
            config=asdict(cfg),
            settings=wandb.Settings(console="off", silent=True, init_timeout=12 if mode == "online" else 90),
        )

    def upload(self) -> None:
        try:
            mode = wandb_mode()
            if mode == "disabled":
                return
            run = None
            if mode == "online":
                try:
                    run = self.start_wandb("online")
                    print("wandb: online", flush=True)
                except Exception as error:
                    print(f"warning: wandb's server did not take the run ({first_line(error)})", flush=True)
            if run is None:
                run = self.start_wandb("offline")
                print("wandb: offline; upload later with `bash submit.sh sync`", flush=True)
            for row in iter(self.rows.get, None):
                values = {key: value for key, value in row.items() if not key.startswith("_")}
                run.log(values, step=row["_step"], commit=True)
            run.finish()
        except Exception as error:
            print(f"warning: going on without wandb ({type(error).__name__}: {error})", flush=True)

    def log(self, row: dict[str, Any]) -> None:
        if self.thread.is_alive():
            self.rows.put(row)

    def close(self) -> None:
        self.rows.put(None)
        self.thread.join(30)
