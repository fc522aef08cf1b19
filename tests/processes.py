"""Starts programs with time-outs, and ends what it started by process id."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PATIENCE = 120
NOBODY = 65534
TRANSPORTS = {"auto": "shared memory", "gloo": "Gloo"}


def wait_until(condition, what, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout:.0f} s for {what}"
        time.sleep(0.005)
    return result


def state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "X", 0
    return state, int(parent)


def is_alive(pid):
    return state_and_parent(pid)[0] not in "XZ"


def descendants(pid):
    parents = {int(p): state_and_parent(p)[1] for p in os.listdir("/proc") if p.isdigit()}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found[1:]


class Process(contextlib.AbstractContextManager):
    """A running program, with `env` added to ours. Leaving the scope kills it and its children."""

    def __init__(self, command, env=None, **options):
        self.command = [str(word) for word in command]
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._files[0], "stderr": self._files[1]}
        variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
        self.popen = subprocess.Popen(self.command, env=variables, **streams | options)
        self.pid = self.popen.pid
        self._final = None

    def __exit__(self, *_):
        if self.status is None:
            for pid in [self.pid, *descendants(self.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.popen.wait()
        self._final = self.out, self.err
        for file in self._files:
            file.close()

    def __repr__(self):
        return f"{self.command}, status {self.status}\n{self.out[-2000:]}\n{self.err[-4000:]}"

    def _text(self, stream):
        if self._final:
            return self._final[stream]
        fd = self._files[stream].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="surrogateescape")

    @property
    def out(self):
        return self._text(0)

    @property
    def err(self):
        return self._text(1)

    @property
    def status(self):
        return self.popen.poll()

    def send(self, number):
        self.popen.send_signal(number)

    def wait_for(self, pattern, count=1):
        """Returns the matches in stdout, once there are `count`."""

        def matches():
            ended = self.status is not None
            found = re.findall(pattern, self.out)
            assert len(found) >= count or not ended, f"no {pattern!r} from {self}"
            return found if len(found) >= count else None

        return wait_until(matches, repr(pattern))

    def finish(self, timeout=PATIENCE):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(timeout)
        assert self.status is not None, f"still running after {timeout:.0f} s: {self}"
        return self


def run(command, env=None, status=0, timeout=PATIENCE, **options):
    """Runs a program to its end, which must be with `status` unless that is None."""
    with Process(command, env, **options) as process:
        process.finish(timeout)
    assert status in (None, process.status), repr(process)
    return process


@contextlib.contextmanager
def together(processes):
    """Takes a generator, so that a failed start still ends the earlier ones."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(process) for process in processes]


def finish_all(processes, status=0, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    for process in processes:
        process.finish(max(0, deadline - time.monotonic()))
    assert all(process.status == status for process in processes), "\n".join(map(repr, processes))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def rank_variables(rank, size, port):
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": 1,
    }


def start_ranks(size, command, env=None):
    """Starts a job with no launcher, so that nothing but the ranks can notice a fault."""
    port = free_port()
    return together(
        Process(command, rank_variables(rank, size, port) | (env or {})) for rank in range(size)
    )


def scenario(name, /, **arguments):
    """A trailing underscore is dropped from a key, for `in_` and `from_`."""
    return ["scenario", name, *(f"{key.rstrip('_')}={value}" for key, value in arguments.items())]


def torchrig_run(size, command, *options):
    return ["torchrig", "run", "-n", size, *options, "--", *command]


def torchrun(size, command, *options, address="127.0.0.1", port=None):
    meeting = [f"--master-addr={address}", f"--master-port={port or free_port()}"]
    return ["torchrun", f"--nproc-per-node={size}", *meeting, *options, "--no-python", *command]


def mpirun(hosts, command, *options):
    return ["mpirun", "--host", hosts, "--bind-to", "none", *options, *command]


def as_mpi_user():
    """What to put before a command. mpirun declines to run as root, so root runs it as nobody."""
    prefix = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    prefix = ["env", *prefix] if os.geteuid() == 0 else ["env"]
    if "Open MPI" not in run([*prefix, "mpirun", "--version"], status=None).out:
        pytest.skip("needs Open MPI's mpirun")
    if (trial := run([*prefix, *scenario("info")], status=None)).status != 0:
        pytest.skip(f"an ordinary user cannot run the programs: {trial.err.strip()}")
    return prefix


@contextlib.contextmanager
def mpi_folder():
    """A folder that the user of as_mpi_user() owns. pytest's own are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        if os.geteuid() == 0:
            os.chown(name, NOBODY, NOBODY)
        yield Path(name)


def on_tmpfs(folder, size, command):
    """The command, in a mount namespace of its own where `folder` holds only `size` bytes."""
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if (trial := run(["env", *prefix, "true"], status=None)).status != 0:
        pytest.skip(f"cannot mount a private tmpfs: {trial.err.strip()}")
    return [*prefix, *command]
