"""A real Slurm: two nodes that each claim 64 CPUs and 8 H100s, and one without GPUs."""

import contextlib
import os
import re
import shutil
import socket
import stat
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import free_port, kill_tree, listening, missing, need, run, until

from .daemons import Daemons

CONFIG = """
ClusterName={name}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdTimeout=20
MessageTimeout=5
KillWait=20
MaxArraySize=50
NodeName=DEFAULT CPUs=64 RealMemory=400000
NodeName=gpu1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} Gres=gpu:h100:8 Features=fast
NodeName=gpu2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} Gres=gpu:h100:8 Features=fast
NodeName=cpu1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} CPUs=16 RealMemory=64000
PartitionName=gpu Nodes=gpu1,gpu2 Default=YES MaxTime=2-00:00:00 PriorityTier=1
PartitionName=cpu Nodes=cpu1 MaxTime=12:00:00 PriorityTier=1
PartitionName=urgent Nodes=gpu1,gpu2 MaxTime=00:10:00 PriorityTier=10
"""
ACCOUNTING = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={ports[4]}
AccountingStoragePass={folder}/munge.socket
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
# Short, so that tests see Slurm forget a job; but a job that was stopped must still get to ask why.
MinJobAge=12
"""
DATABASE = """
AuthInfo=socket={folder}/munge.socket
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={ports[4]}
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={ports[5]}
StorageUser=root
"""
NODES = ("gpu1", "gpu2", "cpu1")
NEWER = Path(sys.prefix, "slurm-24.11")  # as install_slurm.sh makes it
VERSIONS = ["system", pytest.param("24.11", marks=pytest.mark.slow)]


def only_on(version):
    """For a long test, so that the suite stays short. SLOWRUN_TEST_EVERY_SLURM=1 runs it on both all the same."""
    versions = VERSIONS if os.environ.get("SLOWRUN_TEST_EVERY_SLURM") else [version]
    return pytest.mark.parametrize("cluster", versions, indirect=True)


class Slurm(Daemons):
    def __init__(self, accounting=False, version="system"):
        need("slurmctld", "slurmd", "sbatch", "munged", *["slurmdbd", "mariadbd"] * accounting, root=True)
        self.is_newer = version != "system"
        if self.is_newer and not (NEWER / "bin-ready").exists():
            missing(f"needs Slurm 24.11: bash tests/support/services/install_slurm.sh {NEWER}")
        super().__init__()
        self.accounting = accounting
        self.path = f"{NEWER}/bin-ready:{os.environ['PATH']}" if self.is_newer else os.environ["PATH"]
        self.env = {"SLURM_CONF": self.folder / "slurm.conf", "PATH": self.path}
        self.plugins = f"PluginDir={next(NEWER.glob('usr/lib/*/slurm-wlm'))}\n" if self.is_newer else ""

    def program(self, name):
        return shutil.which(name, path=self.path)

    def wrapped(self, folder, name, script):
        """A PATH on which a site's wrapper stands for a command. The script runs the real one as $REAL."""
        (folder / "bin").mkdir(exist_ok=True)
        (folder / "bin" / name).write_text(f"#!/bin/bash\nREAL={self.program(name)}\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
        return f"{folder}/bin:{self.path}"

    def write_config(self, path, **facts):
        template = CONFIG + ACCOUNTING if self.accounting else CONFIG
        path.write_text(template.format(**self.facts | facts) + self.plugins)

    def boot(self):
        folder = self.folder
        host = socket.gethostname().split(".")[0]
        facts = self.facts = {
            "name": "testbed",
            "folder": folder,
            "host": host,
            "ports": [free_port() for _ in range(6)],
        }
        self.write_config(folder / "slurm.conf")
        if self.is_newer:
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "gres.conf").write_text(
            "".join(f"NodeName={n} Name=gpu Type=h100 File={folder}/{n}-[0-7]\n" for n in NODES[:2])
        )
        for node in NODES[:2]:
            for i in range(8):
                os.mknod(folder / f"{node}-{i}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o400)
        places = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *places)
        until((folder / "munge.socket").exists, what="munged")
        if self.accounting:
            self.boot_accounting(facts)
        self.start("slurmctld", self.program("slurmctld"), "-D")
        until(lambda: listening(facts["ports"][0]), 60)
        for node in NODES:
            self.start(node, self.program("slurmd"), "-D", "-N", node, "-d", self.program("slurmstepd"))
        self.await_idle()

    def boot_accounting(self, facts):
        folder, ports = self.folder, facts["ports"]
        database = ["--no-defaults", f"--datadir={folder}/db", "--user=root"]
        run("mariadb-install-db", *database, "--skip-test-db", "--auth-root-authentication-method=normal")
        self.start(
            "mariadbd",
            "mariadbd",
            *database,
            f"--socket={folder}/db.socket",
            f"--port={ports[5]}",
            "--bind-address=127.0.0.1",
            "--innodb-flush-log-at-trx-commit=0",
        )
        until(lambda: listening(ports[5]), 60)
        (folder / "slurmdbd.conf").write_text(DATABASE.format(**facts) + self.plugins)
        (folder / "slurmdbd.conf").chmod(0o600)
        self.start("slurmdbd", self.program("slurmdbd"), "-D")
        until(lambda: listening(ports[4]), 60)
        self("sacctmgr", "-i", "add", "cluster", "testbed")
        self("sacctmgr", "-i", "add", "account", "physics")
        self("sacctmgr", "-i", "add", "user", "root", "account=physics")

    def add_cluster(self, name):
        """A second controller on the same accounting. It has no running nodes, so its jobs stay in the queue."""
        ports = [*(free_port() for _ in range(4)), *self.facts["ports"][4:]]
        config = self.folder / f"{name}.conf"
        self.write_config(config, name=name, ports=ports)
        config.write_text(
            config.read_text().replace("/state", f"/state-{name}").replace("/slurmctld.pid", f"/{name}.pid")
        )
        self("sacctmgr", "-i", "add", "cluster", name)
        self.start(name, "env", f"SLURM_CONF={config}", self.program("slurmctld"), "-D")
        until(lambda: "gpu" in self("sinfo", "-M", name, ok=None), 60, f"the cluster {name}")

    @contextlib.contextmanager
    def partition(self, name, *fields):
        self("scontrol", "create", f"PartitionName={name}", "Nodes=gpu1,gpu2", *fields)
        try:
            yield
        finally:
            self.clear()
            self("scontrol", "delete", f"PartitionName={name}")

    def reconfigure(self, text):
        """The file is replaced whole: a daemon may still be reading it, and dies of an empty one."""
        path = self.env["SLURM_CONF"]
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)
        self("scontrol", "reconfigure")

    @contextlib.contextmanager
    def configured(self, *lines):
        """With more lines in slurm.conf, in place of any that set the same."""
        text = before = self.env["SLURM_CONF"].read_text()
        settings = dict(line.split("=", 1) for line in lines)
        for name, value in settings.items():
            text = re.sub(rf"^{name}=.*\n", "", text, flags=re.M) + f"{name}={value}\n"

        def in_force():
            shown = self("scontrol", "show", "config", ok=None)
            return all(re.search(rf"^{name} += {re.escape(value)}", shown, re.M) for name, value in settings.items())

        try:
            self.reconfigure(text)
            until(in_force, 60, str(lines))
            yield
        finally:
            self.reconfigure(before)

    def end_in(self, job, seconds):
        """Bring a running job's time limit forward. Slurm looks at limits every 30 s, whatever it is told."""
        self("scontrol", "update", f"job={job}", f"EndTime=now+{seconds}")

    def __exit__(self, *_):
        self.kill_steps()
        super().__exit__()

    def kill_steps(self, node=None):
        """A step's daemon leaves its slurmd's tree, so it is found through its tasks."""
        steps = set()
        for task in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = task.environ()
                ours = env.get("SLURM_CONF") == str(self.env["SLURM_CONF"]) and node in (
                    None,
                    env.get("SLURMD_NODENAME"),
                )
                if ours and task.ppid() and psutil.Process(task.ppid()).name() == "slurmstepd":
                    steps.add(task.ppid())
        for pid in steps:
            kill_tree(pid)

    def __call__(self, *command, ok=True):
        return run(*command, ok=ok, cwd=self.folder, **self.env).stdout

    def queue(self, format="%i"):
        return self("squeue", "-hr", "-o", format).splitlines()

    def job(self, job):
        return dict(word.split("=", 1) for word in self("scontrol", "-o", "show", "job", job).split() if "=" in word)

    def await_idle(self):
        until(lambda: set(self("sinfo", "-hN", "-o", "%T", ok=None).split()) == {"idle"}, 120, "idle nodes")

    def clear(self):
        if "slurmctld" not in self.processes:
            self.start("slurmctld")
        for node in set(NODES) - set(self.processes):
            self.start(node)
        until(lambda: "UP" in self("scontrol", "ping", ok=None), 60)
        if jobs := self.queue():
            self("scancel", *jobs)
        until(lambda: time.sleep(0.2) or not self.queue(), 120, "an empty queue")
        self.await_idle()
