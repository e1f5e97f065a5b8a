"""Start the programs that import torch as forks of one process that has imported it already.

Importing torch takes most of a small run's time, and the tests start some thousands of such programs. So a Python that
is about to run one hands its arguments, variables, folder and standard streams to a server (client.py), which forks and
runs the program with them (server.py). The first Python stays as its stand-in, and ends as it does.

Only commands that a test runs to their end start in this way. These start from nothing, as they would for a user:

- whatever a test starts in the background, to watch or to interrupt it;
- all that runs within Slurm, a terminal or another namespace;
- a program with another Python, or with a variable that Python or torch reads as it loads, such as PYTHONPATH;
- a command that is given COLD, and with `pytest --cold` every command.

Except with `--cold`, every Python also collects its garbage less often. Collections took a tenth of the tests' time.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
VARIABLE = "SLOWRUN_TEST_WARM"  # the folder with the server's socket, and the client's code
COLD = {VARIABLE: None}
GC_THRESHOLD = "SLOWRUN_TEST_GC_THRESHOLD"  # new objects between two collections

# Python runs the lines of a .pth file as it starts. Without the variables, these do nothing.
HOOK = f"""\
import gc, os; {GC_THRESHOLD!r} in os.environ and gc.set_threshold(int(os.environ[{GC_THRESHOLD!r}]))
import os; {VARIABLE!r} in os.environ and exec(open(os.environ[{VARIABLE!r}] + '/client.py').read(), {{}})
"""


def install_hook():
    """Whether this Python now has it. Only a virtual environment is ours to add to."""
    if sys.platform != "linux" or sys.prefix == sys.base_prefix:
        return False
    path = Path(sysconfig.get_path("purelib"), "slowrun_test_warm_starts.pth")
    try:
        if not path.exists() or path.read_text() != HOOK:
            path.write_text(HOOK)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving():
    """Within this, the processes that inherit this one's variables start warm."""
    if not install_hook():
        yield
        return
    os.environ[GC_THRESHOLD] = "100000"
    with tempfile.TemporaryDirectory(prefix="slowrun-warm-") as folder, socket.socket(socket.AF_UNIX) as listener:
        shutil.copy(HERE / "client.py", folder)
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        command = [sys.executable, "-u", HERE / "server.py", str(listener.fileno())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # The server ends when its input is closed, so it cannot outlive the tests.
        with subprocess.Popen(command, pass_fds=[listener.fileno()], start_new_session=True, **pipes):
            listener.close()  # or clients would wait for ever on a server that has died
            os.environ[VARIABLE] = folder
            try:
                yield
            finally:
                del os.environ[VARIABLE], os.environ[GC_THRESHOLD]
