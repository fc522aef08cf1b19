"""KServe's REST client and NVIDIA's perf_analyzer, as their users run them."""

import json
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from processes import run
from serving import Lambda, Served, mlp, put

KSERVE_PYTHON = os.environ.get("TORCHRIG_KSERVE_PYTHON")
ROWS = torch.rand(8, 4, generator=torch.Generator().manual_seed(0))
DIRECT = {"no_proxy": "127.0.0.1"}

needs_perf_analyzer = pytest.mark.skipif(
    not shutil.which("perf_analyzer"), reason="needs perf_analyzer"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    put(mlp(0), folder / "mlp.pt2")
    put(Lambda(lambda net, x: torch.zeros_like(x) + net.total.add_(1)), folder / "counter.pt2")
    with Served(folder) as server:
        yield server


@pytest.fixture(scope="module")
def kserve(server):
    if not KSERVE_PYTHON:
        pytest.skip("needs TORCHRIG_KSERVE_PYTHON, a Python that has kserve")
    script = Path(__file__).with_name("kserve_client.py")
    command = [KSERVE_PYTHON, script, f"http://127.0.0.1:{server.port}", json.dumps(ROWS.tolist())]
    return json.loads(run(command, DIRECT).out.splitlines()[-1])


@pytest.mark.parametrize("encoding", ["plain", "gzip"])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("form", ["json", "binary"])
def test_kserve_gets_the_models_answer(kserve, form, count, encoding):
    answer = kserve[f"{form} {count} {encoding}"]
    assert answer.get("names") == ["mine", "mlp"], answer
    assert answer["binary"] == (form == "binary")
    torch.testing.assert_close(torch.tensor(answer["output"]), mlp(0)(ROWS[:count]))


def test_kserve_reads_health_and_the_reasons_for_errors(kserve):
    assert kserve["health"] == [True, True] and kserve["ready"] == [True, False]
    assert kserve["absent"]["status"] == 404
    assert kserve["misfit"]["status"] == 400 and "[1, 2]" in kserve["misfit"]["error"]


def test_kserve_steps_through_a_sequence(kserve):
    assert [step.get("output") for step in kserve["steps"]] == [[[n] * 4] for n in (1, 2, 3)]


def analyze(server, folder, model, *options):
    """Its report, and the requests that it measured. Each of them must have succeeded."""
    failed = server.statistics(model)["inference_stats"]["fail"]["count"]
    command = ["perf_analyzer", "-m", model, "-u", f"127.0.0.1:{server.port}", *options]
    report = run([*command, "--profile-export-file", folder / "profile.json"], DIRECT, timeout=60)
    assert server.statistics(model)["inference_stats"]["fail"]["count"] == failed, report
    (experiment,) = json.loads((folder / "profile.json").read_text())["experiments"]
    return report.out, experiment["requests"]


def figure_in(report, name):
    return int(re.search(rf"{name}: (\d+)", report)[1])


@needs_perf_analyzer
@pytest.mark.parametrize(
    ("form", "rows", "calls"),
    [
        ("binary", 1, "--sync"),
        ("json", 1, "--async"),
        ("binary", 8, "--async"),
        ("json", 8, "--sync"),
    ],
)
def test_perf_analyzer_gets_the_models_answers_and_the_servers_counts(
    server, tmp_path, form, rows, calls
):
    (tmp_path / "data.json").write_text(json.dumps({"data": [{"input": ROWS[0].tolist()}]}))
    options = ["-b", rows, calls, "--concurrency-range", 4, "--request-count", 40]
    options += ["--input-tensor-format", form, "--output-tensor-format", form]
    before = server.statistics("mlp")["inference_count"]
    report, requests = analyze(
        server, tmp_path, "mlp", *options, "--input-data", tmp_path / "data.json"
    )
    assert len(requests) == 40
    assert server.statistics("mlp")["inference_count"] == before + 40 * rows
    # Its first requests may be answered before it takes the counts that it starts from.
    assert 0 < figure_in(report, "Successful request count") <= 40
    assert 0 < figure_in(report, "Execution count") <= 40
    for request in requests:
        output = torch.tensor(request["response_outputs"][0]["output"])
        torch.testing.assert_close(output.view(rows, 3), mlp(0)(ROWS[:1]).expand(rows, 3))


@needs_perf_analyzer
def test_perf_analyzer_needs_only_the_models_name(server, tmp_path):
    report, requests = analyze(server, tmp_path, "mlp", "--request-count", 20)
    assert 0 < figure_in(report, "Inference count") <= len(requests) == 20


@needs_perf_analyzer
@pytest.mark.parametrize("calls", ["--async", "--sync"])
def test_perf_analyzer_runs_sequences_side_by_side(server, tmp_path, calls):
    options = [calls, "--shape", "input:1,4", "--concurrency-range", 3, "--request-count", 60]
    options += ["--sequence-length", 5, "--sequence-length-variation", 0]
    report, requests = analyze(server, tmp_path, "counter", *options)
    counts = defaultdict(list)
    for request in sorted(requests, key=lambda each: each["timestamp"]):
        counts[request["sequence_id"]].append(request["response_outputs"][0]["output"][0])
    assert list(counts.values()) == [[1, 2, 3, 4, 5]] * 12
    assert figure_in(report, "Sequence count") == 12
