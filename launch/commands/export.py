"""Write a run in a form that other tools take. Nothing is uploaded."""

from __future__ import annotations

from ..config import sites
from . import export_hf
from .parser import Parser


def main(argv: list[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", nargs="?", help="a run, or a file of weights; by default the latest run")
    forms = parser.add_mutually_exclusive_group(required=True)
    forms.add_argument("--hf", metavar="DIR", help=export_hf.__doc__)
    args = parser.parse_args(argv)
    settings, _ = sites.resolve()
    return export_hf.export(settings, args.run, args.hf)
