"""A job with dropout, augmentation and a scheduler resumes as if it had never stopped."""

import functools
import math
import os
import random
import re
import resource
import signal
import time

import pytest
import torch
from checkpoint.saved import read_checkpoint, read_json
from processes import (
    Process,
    finish_all,
    run,
    scenario,
    start_ranks,
    torchrig_run,
    torchrun,
    wait_until,
)
from safetensors.torch import load_file

SAMPLES = 101
STEPS_PER_EPOCH = math.ceil(SAMPLES / (2 * 4))
NEVER = 10**9


@pytest.fixture(autouse=True)
def one_thread_under_any_launcher(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def job(folder, **options):
    return scenario("job", dir=folder / "checkpoints", out=folder / "out.safetensors", **options)


def run_job(folder, size=2, status=0, **options):
    return run(torchrig_run(size, job(folder, **options)), status=status)


def result(folder):
    return (folder / "out.safetensors").read_bytes()


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/checkpoint-[0-9]*"))


def wait_for_a_new_checkpoint(folder):
    newest = checkpoints(folder)[-1:]
    wait_until(lambda: checkpoints(folder)[-1:] != newest, "a new checkpoint")


def starts(process):
    return [int(step) for step in re.findall(r"started step=(\d+)", process.out)]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The result of a run that neither stops nor saves."""

    @functools.cache
    def with_options(**options):
        folder = tmp_path_factory.mktemp("unbroken")
        run_job(folder, every=NEVER, **options)
        weights = load_file(folder / "out.safetensors")
        assert all(tensor.isfinite().all() for tensor in weights.values())
        return result(folder)

    return with_options


def test_fifty_sigkills_change_no_bit(unbroken, tmp_path):
    # With the delay, the 50 lives together have time for only about half of the steps.
    epochs, longest_life, delay_ms = 120, 0.06, 2
    chance = random.Random(0)
    first_steps = []
    kills_during_a_save = 0
    for life in range(50):
        with start_ranks(2, job(tmp_path, epochs=epochs, delay_ms=delay_ms)) as ranks:
            ranks[0].wait_for("started")
            if life % 10 == 0:  # On a busy machine, no life may be long enough for a save.
                wait_for_a_new_checkpoint(tmp_path)
            time.sleep(chance.uniform(0, longest_life))
            victim = chance.choice(ranks)
            victim.send(signal.SIGKILL)
            assert victim.finish().status == -signal.SIGKILL
        assert "damaged" not in ranks[0].err
        first_steps += starts(ranks[0])
        kills_during_a_save += (tmp_path / "checkpoints/.torchrig-staging").exists()
    assert first_steps == sorted(first_steps)
    assert first_steps[-1] > 0
    assert kills_during_a_save > 0
    last = run_job(tmp_path, epochs=epochs, every=NEVER)
    assert f"finished step={epochs * STEPS_PER_EPOCH}" in last.out
    assert result(tmp_path) == unbroken(epochs=epochs)


def is_being_written(folder, rank):
    try:
        return any(folder.glob(f"checkpoints/.torchrig-staging/*/rank-{rank}.*"))
    except FileNotFoundError:
        return False


@pytest.mark.parametrize(
    ("mode", "way"),
    [
        ("sharded", {}),
        ("sharded", {"background": 1}),
        ("sharded", {"share": 1}),
        ("fully", {"background": 1, "share": 1}),
    ],
    ids=["whole", "background", "shared", "fully sharded"],
)
def test_kills_while_the_ranks_write_their_shards_damage_nothing(mode, way, unbroken, tmp_path):
    size, options = 3, {"epochs": 30, "width": 2048, mode: 1, "ema": 1}
    chance = random.Random(0)
    first_steps = []
    kills_during_a_save = 0
    for life in range(12):
        with start_ranks(size, job(tmp_path, **options, **way)) as ranks:
            # A new checkpoint shows that what the last life left in staging has gone.
            wait_for_a_new_checkpoint(tmp_path)
            writer = chance.randrange(size)
            wait_until(functools.partial(is_being_written, tmp_path, writer), "a rank's file")
            victim = ranks[life % size]
            victim.send(signal.SIGKILL)
            assert victim.finish().status == -signal.SIGKILL
        assert "damaged" not in ranks[0].err
        first_steps += starts(ranks[0])
        kills_during_a_save += is_being_written(tmp_path, writer)
    assert first_steps == sorted(set(first_steps))
    assert kills_during_a_save > 0
    last = run_job(tmp_path, size, every=NEVER, **options, **way)
    assert "damaged" not in last.err
    assert result(tmp_path) == unbroken(size=size, **options)


@pytest.mark.parametrize(
    ("numerics", "others"),
    [
        ({}, {"background": 1, "workers": 3}),
        ({"sharded": 1}, {}),
        ({"precision": "fp16"}, {}),
        ({"master": 1, "ema": 1}, {}),
        ({"master": 1, "sharded": 1}, {"background": 1}),
        ({"fully": 1, "precision": "fp16"}, {}),
        ({"fully": 1, "master": 1, "ema": 1}, {}),
    ],
    ids=[
        *("background", "sharded", "fp16", "master weights and average", "sharded master weights"),
        *("fully sharded fp16", "fully sharded master weights"),
    ],
)
def test_stopping_within_and_at_the_end_of_an_epoch_changes_no_bit(
    numerics, others, unbroken, tmp_path
):
    stops = [8, STEPS_PER_EPOCH]
    lives = [run_job(tmp_path, stop_after=stop, **numerics, **others) for stop in [*stops, NEVER]]
    assert [starts(life)[0] for life in lives] == [0, *stops]
    assert result(tmp_path) == unbroken(**numerics)


@pytest.mark.parametrize(("sizes", "sharded"), [((3, 1, 2), 0), ((3, 2, 4), 1)])
def test_another_number_of_ranks_skips_no_sample(sizes, sharded, tmp_path):
    seen = []
    for size, stop in zip(sizes, [3, 6, NEVER], strict=True):
        life = run_job(tmp_path, size, stop_after=stop, epochs=1, verbose=1, sharded=sharded)
        seen += map(int, " ".join(re.findall("samples=(.*)", life.out)).split())
    assert set(seen) == set(range(SAMPLES))
    # Only the padding of the last step repeats samples.
    assert len(seen) - SAMPLES < sizes[-1]


def test_a_run_that_gathers_is_killed_and_resumes_to_the_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHRIG_TRANSPORT", "gloo")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run_job(whole, 3, every=NEVER, fully=1)
    run(torchrig_run(3, job(broken, fully=1, every=4, crash_at=11)), status=None)
    assert starts(run_job(broken, 3, every=NEVER, fully=1)) == [8]
    assert result(broken) == result(whole)


def test_shares_pass_unchanged_through_other_numbers_of_ranks_and_through_ddp(tmp_path):
    options = {"ema": 1, "width": 67}
    first, second = tmp_path / "first", tmp_path / "second"
    run_job(first, 3, stop_after=4, fully=1, **options)
    source = checkpoints(first)[-1]
    for size, fully in (2, 1), (4, 1), (2, 0), (3, 1):
        run_job(second, size, from_=source, resave=1, fully=fully, **options)
        source = checkpoints(second)[-1]
    before = checkpoints(first)[-1]
    for name in "model.shares.json", "average.shares.json":
        assert "are equal" in run(["torchrig", "diff", before / name, source / name]).out
    for rank in range(3):
        old, new = (load_file(path / f"rank-{rank}.safetensors") for path in (before, source))
        state = [name for name in old if name.startswith("shard.")]
        assert state and all(torch.equal(old[name], new[name]) for name in state)


def test_sharded_state_resumes_on_other_ranks_as_unsharded_state_does(tmp_path):
    weights = []
    for sharded in 0, 1:
        folder = tmp_path / str(sharded)
        run_job(folder, 2, stop_after=5, sharded=sharded)
        run_job(folder, 3, epochs=1, sharded=sharded)
        weights.append(load_file(folder / "out.safetensors"))
    # The bias before the BatchNorm follows rounding noise, and the running mean follows the bias.
    for name in weights[0].keys() - {"0.bias", "1.running_mean"}:
        torch.testing.assert_close(weights[1][name], weights[0][name], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"width": 19}, {"width": 19, "master": 1}, {"width": 4096, "share": 1}],
    ids=["plain", "master weights", "shared"],
)
def test_shards_keep_every_bit_through_other_numbers_of_ranks(options, tmp_path):
    options = options | {"ema": 1}
    run_job(tmp_path, 3, stop_after=4, sharded=1, **options)
    parts, ranks = read_checkpoint(checkpoints(tmp_path)[-1])
    assert len(parts["optimizer"]["state"]["$numbered"]) == 6
    for size, sharded in (4, 1), (2, 1), (2, 0), (3, 1), (1, 1):
        run_job(tmp_path, size, resave=1, sharded=sharded, **options)
        new_parts, new_ranks = read_checkpoint(checkpoints(tmp_path)[-1])
        assert new_parts == parts
        assert new_ranks[: len(ranks)] == ranks[:size]
        assert all(own["values"] == ranks[0]["values"] for own in new_ranks[len(ranks) :])
        assert len(ranks := new_ranks) == size


@pytest.mark.parametrize("background", [0, 1])
def test_a_sharded_save_adds_no_more_than_a_ranks_own_share_of_memory(background, tmp_path):
    size, weights_mib, slack_mib = 4, 96, 8
    command = scenario("save_memory", dir=tmp_path, mib=weights_mib, background=background)
    out = run(torchrig_run(size, command)).out
    added = {int(r): float(mib) for r, mib in re.findall(r"rank=(\d) added_mib=(\S+)", out)}
    assert sorted(added) == list(range(size))
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    shard_mib = 2 * weights_mib / size  # AdamW has two moments.
    for rank, mib in added.items():
        written = (checkpoint / f"rank-{rank}.safetensors").stat().st_size / 2**20
        assert written == pytest.approx(shard_mib, abs=0.1)
        # Only a background save needs a copy of what the rank writes.
        copy = background * (shard_mib + (weights_mib if rank == 0 else 0))
        assert copy - slack_mib <= mib <= copy + slack_mib, out


def test_unchanged_tensors_are_stored_once_and_outlast_pruning(unbroken, tmp_path):
    run_job(tmp_path, stop_after=1, share=1)
    (first,) = tmp_path.glob("checkpoints/*/table.*.safetensors")
    with first.open() as held:  # While it is open, no other file can take its number.
        run_job(tmp_path, stop_after=5, share=1)
        assert not first.exists()
        numbers = [(kept / first.name).stat().st_ino for kept in checkpoints(tmp_path)]
        assert numbers == [os.fstat(held.fileno()).st_ino] * 2
    assert starts(run_job(tmp_path, share=1)) == [5]
    assert result(tmp_path) == unbroken()


@pytest.mark.parametrize("target", ["the launcher", "one rank"])
def test_sigterm_saves_all_ranks_at_one_step(target, unbroken, tmp_path):
    command = job(tmp_path, every=NEVER, delay_ms=200, verbose=1)
    if target == "the launcher":
        with Process(torchrig_run(2, command)) as first:
            first.wait_for("seen")
            first.send(signal.SIGTERM)
            finish_all([first])
    else:
        with start_ranks(2, command) as (first, second):
            second.wait_for("seen")
            second.send(signal.SIGTERM)
            finish_all([first, second])
    step = int(re.search(r"terminated step=(\d+)", first.out)[1])
    assert starts(run_job(tmp_path)) == [step]
    assert result(tmp_path) == unbroken()


@pytest.mark.parametrize("launcher", [torchrig_run, torchrun])
def test_a_launchers_restart_resumes(launcher, unbroken, tmp_path):
    process = run(launcher(2, job(tmp_path, crash_at=17, every=5), "--max-restarts=1"))
    assert starts(process) == [0, 15]
    assert result(tmp_path) == unbroken()


def test_a_second_job_on_the_folder_is_refused(tmp_path):
    with Process(torchrig_run(2, job(tmp_path, epochs=100, delay_ms=100))) as first:
        wait_until(lambda: checkpoints(tmp_path), "a checkpoint")
        second = run_job(tmp_path, status=1)
        assert second.err.count("another job is using this folder") == 2
        assert first.status is None


def test_damaged_checkpoints_are_passed_over_with_a_warning(unbroken, tmp_path):
    run_job(tmp_path, stop_after=9, keep=5)
    flipped, truncated, incomplete, unlisted = checkpoints(tmp_path)[1:]
    flip_last_byte(flipped / "model.safetensors")
    (truncated / "rank-1.safetensors").write_bytes(b"")
    (incomplete / "model.safetensors").unlink()
    (unlisted / "manifest.json").write_text("{")
    resumed = run_job(tmp_path)
    assert starts(resumed) == [5]
    for damaged in flipped, truncated, incomplete, unlisted:
        assert len(re.findall(f"damaged checkpoint.*{damaged.name}", resumed.err)) == 1
    assert result(tmp_path) == unbroken()


def test_resuming_fails_if_all_checkpoints_are_damaged(tmp_path):
    run_job(tmp_path, stop_after=3)
    before = checkpoints(tmp_path)
    for checkpoint in before:
        flip_last_byte(checkpoint / "state.safetensors")
    resumed = run_job(tmp_path, status=1)
    assert resumed.err.count("all checkpoints are damaged") == 2
    assert starts(resumed) == []
    assert checkpoints(tmp_path) == before


def test_the_last_few_are_kept_and_foreign_files_stay(tmp_path):
    run(job(tmp_path, stop_after=1))
    names = ["notes.txt", "checkpoint-best/model.safetensors", "checkpoint-000001/notes.txt"]
    foreign = [tmp_path / "checkpoints" / name for name in names]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    run(job(tmp_path, stop_after=9, keep=3))
    kept = sorted(path.parent.name for path in tmp_path.glob("checkpoints/*/manifest.json"))
    assert kept == [f"checkpoint-{number:06}" for number in (7, 8, 9)]
    assert len(checkpoints(tmp_path)) == 4
    assert all(path.read_text() == "mine" for path in foreign)


@pytest.mark.parametrize("background", [0, 1])
def test_a_full_disk_fails_all_ranks_and_spares_the_last_checkpoint(background, unbroken, tmp_path):
    run_job(tmp_path, stop_after=4, keep=1)
    (good,) = checkpoints(tmp_path)
    limit = (good / "state.safetensors").stat().st_size // 2

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    # The limit would also deny a shared-memory segment.
    command = torchrig_run(2, job(tmp_path, keep=1, background=background))
    failed = run(command, {"TORCHRIG_TRANSPORT": "gloo"}, status=1, preexec_fn=fill_the_disk)
    assert len(re.findall("error: .*cannot write it: File too large", failed.err)) == 2
    assert {path.name for path in good.parent.iterdir()} == {good.name, ".torchrig-lock"}
    assert starts(run_job(tmp_path)) == [4]
    assert result(tmp_path) == unbroken()


def test_python_opens_a_checkpoint(tmp_path):
    run_job(tmp_path)
    newest = checkpoints(tmp_path)[-1]
    manifest = read_json(newest, "manifest")
    assert (manifest["format"], manifest["version"]) == ("torchrig.checkpoint", 2)
    assert manifest["parts"] == {
        kind: kind for kind in ("model", "optimizer", "scheduler", "loader")
    }
    assert list(manifest["metrics"]) == ["loss"]
    sizes = {path.name: path.stat().st_size for path in newest.iterdir()}
    del sizes["manifest.json"]
    assert {name: entry["bytes"] for name, entry in manifest["files"].items()} == sizes

    parts, ranks = read_checkpoint(newest)
    assert [own["values"]["step"] for own in ranks] == [2 * STEPS_PER_EPOCH] * 2
    assert "exp_avg_sq" in parts["optimizer"]["state"]["$numbered"]["0"]
    final = load_file(tmp_path / "out.safetensors")
    del final["loss_sums"]
    torch.testing.assert_close(load_file(newest / "model.safetensors"), final, rtol=0, atol=0)
