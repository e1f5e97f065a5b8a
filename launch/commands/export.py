"""Write a run in a form that other tools take. Nothing is uploaded."""

from __future__ import annotations

from ..config import sites
from ..errors import UserError
from . import export_hf, export_slowrun
from .parser import Parser


def main(argv: list[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", nargs="?", help="a run, or a file of weights; by default the latest run")
    forms = parser.add_mutually_exclusive_group(required=True)
    forms.add_argument("--hf", metavar="DIR", help=export_hf.__doc__)
    forms.add_argument("--slowrun", metavar="DIR", help=export_slowrun.__doc__)
    parser.add_argument("--baseline", metavar="RUN", help="with --slowrun: put the comparison with it in the draft")
    parser.add_argument("--force", action="store_true", help="with --slowrun: replace the files in DIR")
    args = parser.parse_args(argv)
    settings, _ = sites.resolve()
    if args.slowrun is not None:
        return export_slowrun.export(settings, args.run, args.slowrun, args.baseline, args.force)
    if args.baseline is not None or args.force:
        raise UserError("--baseline and --force go with --slowrun: leave them out")
    return export_hf.export(settings, args.run, args.hf)
