"""A real SLURM of one node, in network and process namespaces that hold nothing else."""

import contextlib
import os
import shutil

import pytest
from processes import Process, descendants, run, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
NodeName=node CPUs=4
PartitionName=all Nodes=node Default=YES
"""
# SLURM resolves no name on a host whose only address is 127.0.0.1.
START = """
hostname node
ip link set lo up
ip address add 10.213.1.1/32 dev lo
mount --bind hosts /etc/hosts
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" \\
  --pid-file=munge.pid --seed-file=munge.seed &
until [ -e munge.socket ]; do sleep 0.05; done
slurmctld -D &
echo started
slurmd -D
"""


class Slurm:
    def __init__(self, folder, init):
        self.enter = ["nsenter", f"--target={init}", "--net", "--uts", "--pid", "--mount"]
        self.enter += [f"--wd={folder}", "env", f"SLURM_CONF={folder}/slurm.conf"]

    def start(self, *command):
        return Process([*self.enter, *command])

    def run(self, *command, status=0):
        return run([*self.enter, *command], status=status)


@contextlib.contextmanager
def start_slurm(folder):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "srun", "munged", "ip"])):
        pytest.skip("needs Debian's slurm-wlm, munge and iproute2")
    apart = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if (trial := run([*apart, "true"], status=None)).status != 0:
        pytest.skip(f"cannot make namespaces for SLURM: {trial.err.strip()}")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    # The plugin for version 2 needs systemd. No cgroup is used.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "hosts").write_text("127.0.0.1 localhost\n10.213.1.1 node\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    for name in "state", "spool":
        (folder / name).mkdir()
    with Process(
        [*apart, "sh", "-ec", START], {"SLURM_CONF": folder / "slurm.conf"}, cwd=folder
    ) as daemons:
        daemons.wait_for("started")
        slurm = Slurm(folder, descendants(daemons.pid)[0])

        def is_ready():
            assert daemons.status is None, repr(daemons)
            return "idle\n" in slurm.run("sinfo", "-h", "-o", "%T", status=None).out

        wait_until(is_ready, "SLURM's node", 60)
        yield slurm
