"""Fully sharded jobs in real processes: against Python's FSDP2, under a cap, and with faults."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from problems import CLIP, Problem, common_weights, losses_in
from processes import TRANSPORTS, finish_all, on_tmpfs, run, scenario, start_ranks, torchrig_run
from safetensors.torch import load_file, save_file

SIZES = [2, 3, 4]
KINDS = ["plain", "wide"]
NOTICE_SECONDS = 10


@pytest.fixture(autouse=True)
def one_thread_a_rank(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def train_with_fsdp2(problem, group):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.DeviceMesh.from_group(group, "cpu")
    net = problem.model()
    for layer in net[0], net[3], net[5], net:
        fully_shard(layer, mesh=mesh)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    rows, losses = slice(group.rank(), None, group.size()), []
    for x, y in zip(problem.x, problem.y, strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(net(x[rows]), y[rows])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP)
        optimizer.step()
        losses.append(loss.detach())
    weights = {name: value.full_tensor() for name, value in net.state_dict().items()}
    return weights, torch.stack(losses)


def fsdp2_rank(folder):
    """Four processes play the jobs of all sizes, since starting Python is slow."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=max(SIZES))
    results = {}
    for size in SIZES:
        group = dist.new_group(list(range(size)))
        for kind in KINDS if rank < size else []:
            results[kind, size] = train_with_fsdp2(Problem(kind), group)
    if rank == 0:
        torch.save(results, folder / "results.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def fsdp2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp2")
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    with start_ranks(max(SIZES), [sys.executable, __file__, folder], env) as ranks:
        finish_all(ranks)
    return torch.load(folder / "results.pt")


def assert_like_fsdp2(problem, folder, size, fsdp2):
    weights, losses = fsdp2[problem.kind, size]
    problem.assert_close(common_weights(folder, size), weights)
    problem.assert_close(losses_in(folder), losses)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_weights_match_fsdp2(kind, size, transport, fsdp2, tmp_path):
    problem = Problem(kind)
    command = torchrig_run(size, problem.command(tmp_path, fully=1, clip=CLIP))
    job = run(command, {"TORCHRIG_TRANSPORT": transport})
    assert (job.out, job.err) == (f"transport={TRANSPORTS[transport]}\n", "")
    assert_like_fsdp2(problem, tmp_path, size, fsdp2)


@pytest.mark.parametrize(("size", "teams"), [(2, 1), (3, 1), (4, 1), (4, 2)])
def test_on_the_simulated_accelerator_they_match_too(size, teams, fsdp2, tmp_path):
    problem = Problem("plain")
    command = problem.command(tmp_path, fully=1, clip=CLIP, device=1, replicas=teams)
    with start_ranks(size, command, {"TORCHRIG_TEST_DEVICE": "simulated"}) as ranks:
        finish_all(ranks)
    assert ranks[0].out == "transport=simulated NCCL\n"
    assert_like_fsdp2(problem, tmp_path, size, fsdp2)


def test_if_shared_memory_is_too_small_it_says_so_once_and_gathers(fsdp2, tmp_path):
    problem, small = Problem("wide"), tmp_path / "small"
    small.mkdir()
    # The transport fits, at 2 MiB for two ranks, and the weights do not.
    command = torchrig_run(2, problem.command(tmp_path, fully=1, clip=CLIP))
    job = run(on_tmpfs(small, "3m", command), {"TORCHRIG_SHM_DIR": small})
    assert job.out == "transport=shared memory\n"
    assert len(re.findall("do not fit into shared memory.*gathered.*No space left", job.err)) == 1
    assert_like_fsdp2(problem, tmp_path, 2, fsdp2)


def test_one_rank_alone_trains_as_it_would_unwrapped(tmp_path):
    problem = Problem("batch_norm")
    run(problem.command(tmp_path, fully=1))
    problem.assert_close(common_weights(tmp_path, 1), problem.train_in_python())


def peak_mib(*command):
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return usage.ru_maxrss / 1024


def train_under_a_cap(folder, transport, layers, copies, **options):
    """A rank has room for less than `copies` of the model. Returns the MiB of all together."""
    options |= {"layers": layers, "cap_mib": 0.9 * 4 * layers * copies}
    options |= {"out": folder / "model.safetensors", "dir": folder / "run"}
    env = {"TORCHRIG_TRANSPORT": transport}
    refused = run(torchrig_run(4, scenario("capped", ddp=1, **options)), env, status=1)
    assert "can't allocate memory" in refused.err
    job = run(torchrig_run(4, scenario("capped", **options)), env)
    first, second, restored = map(float, re.findall(r"loss=(\S+)", job.out))
    assert second < first and restored == second
    return float(re.search(r"added_mib=(\S+)", job.out)[1])


def test_ranks_that_run_out_of_memory_with_buckets_under_way_exit_with_the_error(tmp_path):
    command = scenario("capped", ddp=1, adamw=1, layers=64, cap_mib=576, dir=tmp_path)
    for _ in range(5):
        job = run(torchrig_run(4, command), {"TORCHRIG_TRANSPORT": "gloo"}, status=1)
        assert "can't allocate memory" in job.err and "terminate" not in job.err


def test_adamws_state_is_made_saved_and_resumed_under_a_cap(tmp_path):
    added = train_under_a_cap(tmp_path, "gloo", layers=64, copies=2.5, adamw=1)
    assert added < 1.25 * 4 * 256
    shutil.rmtree(tmp_path)


def test_a_model_larger_than_a_ranks_memory_is_built_trained_saved_and_loaded(tmp_path):
    layers, out, folder = 128, tmp_path / "model.safetensors", tmp_path / "run"
    # The cap does not count shared memory, but the sum does.
    assert train_under_a_cap(tmp_path, "auto", layers, copies=1) < 1.25 * 2 * 512

    converted = tmp_path / "converted.safetensors"
    idle = peak_mib("torchrig", "--version")
    assert peak_mib("torchrig", "convert", folder / "checkpoint-000001", converted) < idle + 100
    assert run(["cmp", out, converted]).status == 0
    torch.manual_seed(0)
    weights = [torch.nn.Linear(1024, 1024).weight[:2].clone() for _ in range(layers)]
    # The gradient fades with depth, so the first layers still have the values they were built with.
    torch.testing.assert_close(load_file(out)["50.weight"][:2], weights[50], rtol=0, atol=1e-7)
    shutil.rmtree(tmp_path)


def failing_ranks(kind, transport, folder):
    command = scenario("sharded_fault", kind=kind, rank=1, out=folder / "alone.safetensors")
    return start_ranks(3, command, {"TORCHRIG_TRANSPORT": transport})


@pytest.mark.parametrize(
    ("kind", "transport"),
    [
        *((kind, way) for kind in ("evaluate", "save") for way in TRANSPORTS),
        ("gather", "auto"),
        ("branch", "gloo"),
        ("build", "gloo"),
    ],
)
def test_a_lone_call_is_a_prompt_error_on_all_ranks(kind, transport, tmp_path):
    with failing_ranks(kind, transport, tmp_path) as ranks:
        finish_all(ranks, status=1, timeout=2 * NOTICE_SECONDS)
    for rank in ranks:
        assert re.search("different collectives.*fully sharded model together", rank.err), rank
    assert not list(tmp_path.iterdir())


def test_a_rank_that_dies_in_a_step_fails_the_others_and_hides_the_weights(tmp_path):
    with failing_ranks("die", "auto", tmp_path) as ranks:
        finish_all(ranks[::2], status=1, timeout=2 * NOTICE_SECONDS)
    for rank in ranks[::2]:
        assert "rank 1 has died" in rank.err
        assert '"0.weight" is half stepped' in rank.out


def test_a_rank_that_cannot_start_a_transfer_ends_the_job_though_it_goes_on():
    with start_ranks(2, scenario("starved", rank=1), {"TORCHRIG_TRANSPORT": "gloo"}) as ranks:
        finish_all(ranks, status=1, timeout=2 * NOTICE_SECONDS)
    assert ranks[1].out == "skipped\n"
    for rank in ranks:
        assert re.search("Rank 1 has failed: .*can't allocate memory", rank.err), rank


def test_shares_in_more_files_than_may_be_open_are_joined(tmp_path):
    whole = torch.arange(300 * 16.0).view(30, 160)
    files = [f"model.share-{rank}.safetensors" for rank in range(300)]
    for name, share in zip(files, whole.flatten().split(16), strict=True):
        save_file({"w": share.clone()}, tmp_path / name)
    tensors = [{"name": "w", "shape": [160, 30], "strides": [1, 160]}]
    listing = {"format": "torchrig.shares", "version": 1, "files": files, "tensors": tensors}
    (tmp_path / "model.shares.json").write_text(json.dumps(listing))
    run(["prlimit", "--nofile=100", "torchrig", "convert", tmp_path, tmp_path / "out.safetensors"])
    assert torch.equal(load_file(tmp_path / "out.safetensors")["w"], whole.t())


@pytest.fixture
def checkpoint(tmp_path):
    job = scenario("job", dir=tmp_path, out=tmp_path / "out.pt", fully=1, stop_after=1)
    run(torchrig_run(2, job))
    return tmp_path / "checkpoint-000001"


def test_a_damaged_list_of_shares_is_refused_with_the_cause(checkpoint):
    path = checkpoint / "model.shares.json"
    good = json.loads(path.read_text())
    first, *rest = good["tensors"]
    for change, message in [
        ({"version": 2}, "Upgrade torchrig"),
        ({"files": good["files"][:1]}, 'shares of "0.weight" do not make up|out of range'),
        ({"files": ["../model.safetensors"]}, "outside"),
        ({"files": []}, "names no files"),
        ({"tensors": [first | {"shape": [2, 6]}]}, "do not make up"),
        ({"tensors": [first | {"strides": [0, 1]}]}, "do not make up"),
        ({"tensors": [first | {"name": "other"}]}, '"other" should be here'),
        ({"tensors": [first, first]}, "twice"),
        ({"tensors": [{"shape": 3}, *rest]}, "damaged"),
    ]:
        path.write_text(json.dumps(good | change))
        assert re.search(message, run(["torchrig", "inspect", path], status=2).err), change


if __name__ == "__main__":
    fsdp2_rank(Path(sys.argv[1]))
