"""`torchrig run`, `torchrig doctor`, and the tool's help."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from processes import (
    Process,
    descendants,
    is_alive,
    run,
    scenario,
    state_and_parent,
    torchrig_run,
    wait_until,
)

LONG_TRAINING = scenario("fault", steps=6000, delay_ms=10)
# One child stays in the rank's group. The other is an orphan in a session of its own.
START_CHILDREN = 'sleep 60 & echo "child $!"; (setsid sleep 60 & echo "child $!"); '


def shell(size, script, *options):
    return torchrig_run(size, ["sh", "-c", script], *options)


def open_files(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield link, os.readlink(link)


def listening_addresses(pids):
    own = {target for pid in pids for _, target in open_files(pid)}
    for table, family in [("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)]:
        path = Path("/proc/net", table)
        for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else []):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                words = re.findall(".{8}", row[1].partition(":")[0])
                packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words)
                yield socket.inet_ntop(family, packed)


def test_arguments_reach_the_program_untouched():
    words = ["", "a b", "-n", "7", "--", "--help", "$HOME", "*", "'\"\\", "[a,b]", "é", "\udcff"]
    job = run(torchrig_run(1, ["printf", r"<%s>\n", *words]))
    assert job.out == "".join(f"<{word}>\n" for word in words)


def test_each_rank_gets_torchruns_variables():
    job = run(shell(3, "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR"))
    assert sorted(job.out.splitlines()) == [f"{rank} {rank} 3 3 127.0.0.1" for rank in range(3)]


def test_only_rank_zero_reads_standard_input(tmp_path):
    (tmp_path / "input").write_text("hello\n")
    with (tmp_path / "input").open() as source:
        job = run(shell(2, 'echo "$RANK:$(cat)"'), stdin=source)
    assert sorted(job.out.split()) == ["0:hello", "1:"]


def test_lines_written_in_pieces_stay_whole():
    writer = """
import os, time
rank = os.environ["RANK"].encode()
for _ in range(10):
    for piece in (rank * 50_000, rank * 50_000, b"\\n"):
        os.write(1, piece), os.write(2, piece), time.sleep(0.002)
os.write(1, rank), os.write(2, rank)
"""
    job = run(torchrig_run(3, [sys.executable, "-c", writer]))
    expected = {(rank, length): n for rank in "012" for length, n in [(100_000, 10), (1, 1)]}
    for text in job.out, job.err:
        assert Counter(("".join(set(line)), len(line)) for line in text.splitlines()) == expected


@pytest.mark.parametrize(("size", "threads"), [(1, 2), (2, 1), (3, 1)])
def test_cores_are_divided_among_the_ranks(size, threads, monkeypatch):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    job = run(
        torchrig_run(size, scenario("info")), preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    assert re.findall(r"threads=(\d+)", job.out) == [str(threads)] * size


def test_the_users_thread_count_is_kept():
    assert run(shell(2, "echo $OMP_NUM_THREADS"), {"OMP_NUM_THREADS": 5}).out == "5\n5\n"


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_signals_are_forwarded_to_every_rank(name):
    script = f"trap 'echo caught $RANK; exit 0' {name}; echo ready; while :; do sleep 0.05; done"
    with Process(shell(2, script)) as job:
        job.wait_for("ready", 2)
        job.send(signal.Signals["SIG" + name])
        assert job.finish(10).status == 0
    assert sorted(re.findall(r"caught (\d)", job.out)) == ["0", "1"]


def test_ranks_that_ignore_sigterm_are_killed_after_the_grace_and_not_restarted():
    script = "trap '' TERM; echo ready; sleep 60"
    with Process(shell(2, script, "--grace", 0.2, "--max-restarts", 3)) as job:
        job.wait_for("ready", 2)
        job.send(signal.SIGTERM)
        assert job.finish(10).status == 128 + signal.SIGKILL
    assert job.out.count("ready") == 2


def test_first_failure_is_named_and_ends_the_others():
    script = "trap '' TERM; case $RANK in 0) sleep 1; exit 9;; 1) sleep 60;; 2) exit 7;; esac"
    job = run(shell(3, script), status=7, timeout=20)
    assert re.search(r"rank 2 \(pid \d+\) failed first: it exited with status 7", job.err)
    assert job.err.count("failed first") == 1


@pytest.mark.parametrize(
    ("kind", "status", "cause"), [("die", 137, "signal 9"), ("throw", 1, "the user's own failure")]
)
def test_the_rank_that_failed_is_blamed_rather_than_its_peers(kind, status, cause):
    job = run(torchrig_run(3, scenario("fault", kind=kind, rank=1)), status=status)
    assert re.search(r"rank 1 \(pid \d+\) failed first", job.err)
    assert cause in job.err


@pytest.mark.parametrize(
    ("program", "advice"),
    [("no-such-program", "No such file"), ("plain", "Put ./"), ("./plain", "Permission denied")],
)
def test_a_program_that_cannot_run_is_reported_once(program, advice, tmp_path):
    (tmp_path / "plain").touch()
    job = run(torchrig_run(3, [program], "--max-restarts", 2), status=127, cwd=tmp_path)
    assert job.err.count(f'cannot run "{program}"') == 1
    assert advice in job.err


@pytest.mark.parametrize(
    ("words", "complaint"), [(["-n", 2], "Name a program"), (["-n", 0, "--", "true"], "--ranks")]
)
def test_a_bad_command_line_is_explained(words, complaint):
    assert complaint in run(["torchrig", "run", *words], status=2).err


@pytest.mark.parametrize("status", [0, 3])
def test_children_of_ranks_end_with_the_job(status):
    script = START_CHILDREN + f"exit {status}"
    children = re.findall(r"child (\d+)", run(shell(2, script), status=status, timeout=20).out)
    assert len(children) == 4
    assert not any(map(is_alive, children))


@pytest.mark.parametrize("victim", ["launcher", "its group", "parent of the ranks"])
def test_sigkill_of_the_launcher_leaves_no_process_or_segment(victim):
    script = START_CHILDREN + "exec " + " ".join(LONG_TRAINING)
    with Process(shell(2, script), start_new_session=True) as job:
        ranks = job.wait_for(r"ready rank=\d pid=(\d+)", 2)
        family = descendants(job.pid)
        assert {int(pid) for pid in ranks + job.wait_for(r"child (\d+)", 4)} <= set(family)
        maps = Path(f"/proc/{ranks[0]}/maps").read_text()
        segments = re.findall(r"/dev/shm/\S+", maps)
        assert segments
        targets = {"launcher": job.pid, "its group": -job.pid}
        os.kill(targets.get(victim) or state_and_parent(ranks[0])[1], signal.SIGKILL)
        assert job.finish(10).status != 0
        wait_until(lambda: not any(map(is_alive, family)), "the job's processes to end", 10)
    assert not any(map(os.path.exists, segments))


def test_a_job_listens_only_on_loopback_and_keeps_its_memory_private():
    with Process(torchrig_run(2, LONG_TRAINING)) as job:
        job.wait_for("ready", 2)
        family = [job.pid, *descendants(job.pid)]
        assert set(listening_addresses(family)) == {"127.0.0.1"}
        files = [file for pid in family for file in open_files(pid)]
        modes = {link.stat().st_mode & 0o777 for link, to in files if to.startswith("/dev/shm/")}
        assert modes == {0o600}


def test_two_jobs_run_at_once():
    with Process(torchrig_run(2, LONG_TRAINING)) as first:
        first.wait_for("ready", 2)
        assert run(torchrig_run(3, scenario("info"))).out.count("sum=6") == 3
        assert first.status is None


@pytest.mark.parametrize(("allowed", "status"), [(1, 5), (4, 0)])
def test_a_failed_job_is_restarted_up_to_the_limit(allowed, status):
    script = "echo $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 5"
    job = run(shell(2, script, "--max-restarts", allowed), status=status)
    restarts = min(allowed, 2)
    assert job.out.split() == [str(count) for count in range(restarts + 1) for _ in range(2)]
    assert job.err.count("restarting the job") == restarts


def test_debug_mode_runs_one_rank_as_the_launchers_own_process():
    job = run(shell(4, "echo $$; exec scenario info"), {"TORCHRIG_DEBUG": 1})
    assert re.fullmatch(rf"{job.pid}\nrank=0 size=1 .* transport=none device=cpu\n", job.out)
    assert "debug mode" in job.err


def test_doctor_describes_the_installation_and_passes_its_self_test():
    report = dict(re.findall(r"(?m)^([\w -]+): +(.*)$", run(["torchrig", "doctor"]).out))
    assert Path(report["LibTorch"]).is_file()
    assert "CPU" in report["devices"]
    assert "Gloo" in report["backends"]
    assert "free in /dev/shm" in report["shared memory"]
    assert "world of one" in report["job"]
    assert report["self-test"].startswith("passed, with 2 ranks")


def test_doctor_says_which_kernels_are_in_use():
    assert re.search("kernels: .*products.*direct gradients", run(["torchrig", "doctor"]).out)
    stock = run(["torchrig", "doctor"], {"TORCHRIG_KERNELS": "stock"})
    assert re.search("kernels: +stock, as TORCHRIG_KERNELS says", stock.out)
    assert stock.err == ""
    wrong = run(["torchrig", "doctor"], {"TORCHRIG_KERNELS": "quick"}, status=1)
    assert re.search("kernels: .*auto, stock or torchrig", wrong.out)


def test_doctor_fails_when_its_self_test_does():
    doctor = run(["torchrig", "doctor"], {"TORCHRIG_TRANSPORT": "pigeon"}, status=1)
    assert re.search("self-test: +failed", doctor.out)
    assert "TORCHRIG_TRANSPORT" in doctor.err


def test_version_names_torchrig_and_libtorch():
    text = run(["torchrig", "--version"]).out
    assert re.fullmatch(r"torchrig \d+\.\d+\.\d+ \(LibTorch 2\.\d+\S*\)\n", text)


def test_every_command_has_help():
    listing = run(["torchrig", "--help"]).out.lower().partition("subcommands:")[2]
    commands = re.findall(r"(?m)^  ([\w-]+)", listing)
    assert set(commands) >= {"run", "inspect", "convert", "diff", "pack", "doctor", "export"}
    for command in commands:
        assert f"torchrig {command} [" in run(["torchrig", command, "--help"]).out


def test_a_reader_that_stalls_does_not_keep_a_terminated_job():
    with subprocess.Popen(
        ["torchrig", "run", "-n", "2", "--", "yes"], stdout=subprocess.PIPE
    ) as job:
        assert job.stdout.readline() == b"y\n"
        time.sleep(0.3)
        job.terminate()
        assert job.wait(timeout=10) == 128 + signal.SIGTERM


def test_a_slow_reader_gets_all_that_ranks_wrote_after_sigterm():
    script = "trap 'seq 20000; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen(list(map(str, shell(1, script))), stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"ready\n"
        job.terminate()
        time.sleep(1.5)
        assert job.communicate(timeout=10)[0].split() == [b"%d" % n for n in range(1, 20001)]
        assert job.returncode == 0


def test_output_that_cannot_be_written_fails_the_job():
    with open("/dev/full", "wb") as full:
        job = run(shell(2, "echo result"), status=1, stdout=full)
    assert job.err.count("No space left on device") == 1


def test_a_prompt_is_shown_and_other_lines_do_not_run_into_it(tmp_path):
    script = """
    if [ $RANK = 0 ]; then printf 'name? '; read name; echo "hello $name"
    else until [ -e go ]; do sleep 0.05; done; echo other; fi"""
    with Process(shell(2, script), stdin=subprocess.PIPE, cwd=tmp_path) as job:
        job.wait_for(r"name\? ")
        (tmp_path / "go").touch()
        job.wait_for("other")
        job.popen.communicate(b"Ada\n", timeout=10)
    assert job.out == "name? \nother\nhello Ada\n"
