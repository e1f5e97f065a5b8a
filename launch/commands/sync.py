"""Upload what runs logged to wandb offline. Run it where there is internet, as on the login node."""

from __future__ import annotations

from pathlib import Path

from ..config import sites
from ..environment import programs
from ..errors import UserError
from ..formatting import plural
from ..runs import lookup, state
from .parser import Parser


def unsynced(folder: Path) -> list[Path]:
    """A run that restarted has an offline folder for each start, and they go up in order."""
    return [offline for offline in sorted(folder.glob("wandb/offline-run-*")) if not any(offline.glob("*.synced"))]


def main(argv: list[str]) -> int:
    parser = Parser("sync", __doc__)
    parser.add_argument("run", nargs="?", help="by default, every run that has ended")
    args = parser.parse_args(argv)
    settings, _ = sites.resolve()
    runs = [lookup.find(settings, args.run)[0]] if args.run else lookup.every(settings)
    ended = [point for points in state.states(runs) for point in points if not point.active]
    folders = [offline for point in ended for offline in unsynced(point.folder)]
    for folder in folders:
        if programs.call(settings, ["-m", "wandb", "sync", "--append", str(folder)]).returncode:
            raise UserError(f"wandb could not upload {folder}: run `wandb login`, and try again")
    print(f"uploaded {plural(len(folders), 'offline folder')}")
    return 0
