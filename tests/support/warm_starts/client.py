"""Runs as each Python starts. It has the server run the program, or it returns, and the program starts as usual."""

import os
import sys

FORWARDED_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def imports_torch(words):
    """`words` follow `python`. A wrong guess costs only time."""
    if words[0] == "-m":
        return words[1:2] in (["torch.distributed.run"], ["data_prep"])
    if words[0].startswith("-"):
        return False
    if os.path.isdir(words[0]):
        return os.path.basename(words[0]) == "train" and words[1:2] not in (["bundle"], ["stamp"], ["seal"])
    if not os.path.isfile(words[0]):
        return False
    with open(words[0], "rb") as script:
        return b"\nimport torch" in script.read()


def is_inherited(file):
    """Python's own files, such as the one that it reads this from, are not inheritable."""
    return os.path.exists(f"/proc/self/fd/{file}") and os.get_inheritable(file)


def has_only_plain_streams():
    """A terminal, or a further open file, would not reach the program."""
    inherited = set(filter(is_inherited, map(int, os.listdir("/proc/self/fd"))))
    return inherited == {0, 1, 2} and not any(map(os.isatty, inherited))


def request_for(words):
    import resource

    umask = os.umask(0)
    os.umask(umask)
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    return {
        "python": sys.executable,
        "command": sys.orig_argv,
        "words": words,
        "variables": dict(os.environ),
        "folder": os.getcwd(),
        "umask": umask,
        "limits": {limit: resource.getrlimit(limit) for limit in limits},
        "pid": os.getpid(),
    }


def stand_in(words):
    """Returns only if the server declines."""
    import marshal
    import signal
    import socket

    request = marshal.dumps(request_for(words))
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as answers:
        try:
            connection.connect(os.environ["SLOWRUN_TEST_WARM"] + "/socket")
            socket.send_fds(connection, [len(request).to_bytes(4)], [0, 1, 2])
            connection.sendall(request)
            pid = answers.readline()
        except OSError:
            return
        if not pid:
            return

        def forward(number, _):
            if os.path.exists(f"/proc/{int(pid)}"):
                os.kill(int(pid), number)

        for name in FORWARDED_SIGNALS:
            signal.signal(getattr(signal, name), forward)
        code = int(answers.readline() or -signal.SIGKILL)
    if code < 0:  # a signal has ended the program
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main():
    words = sys.orig_argv[1:]
    if words[:1] == ["-u"]:  # as torchrun starts a rank
        words = words[1:]
    if words and "SLURM_JOB_ID" not in os.environ and imports_torch(words) and has_only_plain_streams():
        stand_in(words)


main()
