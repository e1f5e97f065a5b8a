"""python launch/runtime supervise|node|torchrun|rendezvous|probe|daemon|python ...

It is run as a folder, so that the job's own program inherits no PYTHONPATH.
"""

import importlib
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).absolute().parents[2])
program = importlib.import_module(f"launch.runtime.{sys.argv[1]}")
sys.exit(program.main(sys.argv[2:]))
