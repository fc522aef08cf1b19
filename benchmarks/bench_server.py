"""torchrig serve against KServe and LitServe, under wrk; its switches, restarts and fairness."""

import argparse
import contextlib
import csv
import http.client
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness import (
    ROOT,
    Peer,
    Result,
    Rounds,
    Side,
    first_output,
    peer,
    print_processor,
    print_table,
    run,
)

TITLES = {
    "mlp": "MLP 32-128-128-10",
    "minilm": "all-MiniLM-L6-v2, 16 tokens",
    "bert": "BERT base, 16 tokens",
}


@dataclass
class Running:
    pid: int
    port: int
    body: Path

    def ask(self, name: str) -> Result:
        start = time.perf_counter()
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as connection:
            connection.request(
                "POST",
                f"/v2/models/{name}/infer",
                self.body.read_bytes(),
                {"Content-Type": "application/json"},
            )
            data = json.load(connection.getresponse())["outputs"][0]["data"]
        return {
            "ms": 1000 * (time.perf_counter() - start),
            "mean": statistics.fmean(map(abs, data)),
        }

    def load(self, name: str, connections: int, seconds: int, among: int = 0) -> Result:
        url = f"http://127.0.0.1:{self.port}/v2/models/{name}/infer"
        return run(
            [
                "wrk",
                "-t1",
                f"-c{connections}",
                f"-d{seconds}s",
                "--timeout",
                "60s",
                "-s",
                ROOT / "benchmarks" / "load.lua",
                url,
                "--",
                self.body,
                among,
            ]
        )

    def analyze(self, name: str, connections: int) -> Result:
        """Three windows of a second, however much they differ, since the rounds show the spread."""
        data, table = self.body.with_suffix(".data"), self.body.with_suffix(".csv")
        row = json.loads(self.body.read_text())["inputs"][0]["data"]
        data.write_text(json.dumps({"data": [{"input": row}]}))
        words = ["perf_analyzer", "-m", name, "-u", f"127.0.0.1:{self.port}", "--async"]
        words += ["--concurrency-range", str(connections), "--max-threads", "1"]
        words += ["--warmup-request-count", "200", "--measurement-interval", "1000"]
        words += ["--stability-percentage", "999", "--input-data", str(data), "-f", str(table)]
        done = subprocess.run(words, capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
        (figures,) = csv.DictReader(table.read_text().strip().splitlines())
        per_second = float(figures["Inferences/Second"])
        return {
            "ms": 1000 / per_second,
            "per_second": per_second,
            "p99_ms": float(figures["p99 latency"]) / 1000,
        }

    def calls(self, name: str) -> tuple[int, float]:
        """How often the model has been called, and the milliseconds that took in all."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        ) as connection:
            connection.request("GET", f"/v2/models/{name}/stats")
            batches = json.load(connection.getresponse())["model_stats"][0]["batch_stats"]
        totals = [batch["compute_infer"] for batch in batches]
        return sum(each["count"] for each in totals), sum(each["ns"] for each in totals) / 1e6


@contextlib.contextmanager
def started(
    command: Sequence[object], ask: Callable[[int], object], /, **variables: str
) -> Iterator[tuple[int, int]]:
    """The command gets a port as its last word. Gives its process group and that port, once a
    request by `ask` succeeds there."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    words = [*map(str, command), str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            words, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError, KeyError, ValueError):
                    ask(port)
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(f"{' '.join(words)} does not answer:\n{log.read()}")
            yield process.pid, port
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def serving(
    command: Sequence[object], folder: Path, name: str, **variables: str
) -> Iterator[Running]:
    body = folder / f"{name}.body"
    with started(command, lambda port: Running(0, port, body).ask(name), **variables) as process:
        yield Running(*process, body)


def ours(folder: Path, *options: object) -> list[object]:
    return ["torchrig", "serve", folder, *options, "--port"]


def python(way: str, folder: Path, name: str) -> list[object]:
    """./dev bench has put the servers into an environment beside the build."""
    interpreter = Path(os.environ["TORCHRIG_BUILD_DIR"]).parent / "servers" / "bin" / "python3"
    return [interpreter if word == sys.executable else word for word in peer("server")] + [
        way,
        folder,
        name,
    ]


def under_load(
    command: Sequence[object],
    direct: Sequence[object],
    folder: Path,
    name: str,
    /,
    **variables: str,
) -> Result:
    with serving(command, folder, name, **variables) as server:
        # Until all of a peer's processes have their model.
        for _ in range(60):
            if server.load(name, 32, 1)["per_second"] > 30:
                break
        server.load(name, 32, 1)
        result = server.load(name, 32, 4)
        if result["errors"]:
            sys.exit(f"{command} failed {result['errors']} requests.")
        result |= {"ms": 1000 / result["per_second"], "mean": server.ask(name)["mean"]}
        alone = server.load(name, 1, 1)["median_ms"]
    own = run(direct, 0, **variables)["ms"] if name == "mlp" else 0
    return result | {"alone_ms": alone, "added_us": 1000 * (alone - own)}


def compare_load(folder: Path, name: str, rounds: int) -> None:
    def side(command: Sequence[object], direct: Sequence[object]) -> "partial[Result]":
        return partial(under_load, command, direct, folder, name)

    sides: dict[str, Side] = {
        title: Peer(side(python(title.lower(), folder, name), python("direct", folder, name)))
        for title in ("KServe", "LitServe")
    }
    for workers in (1, 0):
        sides[f"torchrig, --workers {workers}"] = side(
            ours(folder, "--workers", workers), ["bench", "server", "resident", folder, name]
        )
    measured = Rounds(sides, rounds)
    faster = min(("KServe", "LitServe"), key=measured.median)
    last = (
        ("added_us", "added to one request, us")
        if name == "mlp"
        else ("alone_ms", "one request, ms")
    )
    rows = [["", "requests a second", "speed", "99th percentile, ms", last[1]]]
    for each in sides:
        measured.require_agreement(each, "KServe", "mean", 1e-4)
        label = ", ".join(filter(None, (each, measured.allocator(each))))
        rows.append(
            [
                label,
                measured.spread(each, "per_second"),
                f"{measured.speedup(each, faster):.2f}x",
                measured.spread(each, "p99_ms"),
                measured.spread(each, last[0]),
            ]
        )
    print_table(f"{TITLES[name]}, on 32 connections", rows)


def analyzed(folder: Path, name: str, workers: int, connections: int) -> Result:
    with serving(ours(folder, "--workers", workers), folder, name) as server:
        return server.analyze(name, connections)


def print_analyzed(folder: Path, name: str, rounds: int) -> None:
    sides: dict[str, Side] = {
        f"--workers {workers}, {count} at once": partial(analyzed, folder, name, workers, count)
        for workers in (1, 0)
        for count in (1, 32)
    }
    measured = Rounds(sides, rounds)
    rows = [
        [side, measured.spread(side, "per_second"), measured.spread(side, "p99_ms")]
        for side in sides
    ]
    print_table(
        f"{TITLES[name]}, by perf_analyzer, with binary tensors",
        [["", "requests a second", "99th percentile, ms"], *rows],
    )


def beside_bert(folder: Path, workers: int) -> Result:
    """The MLP is asked by the clock. A client that waited for each answer would ask least while
    the answers are slow, and so hide them."""
    with (
        serving(ours(folder, "--workers", workers), folder, "bert") as bert,
        ThreadPoolExecutor(128) as threads,
    ):
        small = replace(bert, body=folder / "mlp.body")
        small.ask("mlp")
        alone = statistics.median(bert.ask("bert")["ms"] for _ in range(9))
        load = threads.submit(bert.load, "bert", 32, 15)
        time.sleep(2)
        # It meets a batch that was sized with no neighbour in sight, so it has its own column.
        first = small.ask("mlp")["ms"]
        calls_before, ms_before = bert.calls("bert")
        asked = []
        for _ in range(500):
            asked.append(threads.submit(small.ask, "mlp"))
            time.sleep(0.02)
        calls, ms = bert.calls("bert")
        p99 = statistics.quantiles([each.result()["ms"] for each in asked], n=100)[-1]
        if errors := load.result()["errors"]:
            sys.exit(f"BERT failed {errors} requests.")
    call = (ms - ms_before) / (calls - calls_before)
    return {
        "ms": p99,
        "call_ms": call,
        "calls": p99 / call,
        "first_ms": first,
        "alone_ms": alone,
        "per_second": load.result()["per_second"],
    }


def print_beside_bert(folder: Path, rounds: int) -> None:
    sides: dict[str, Side] = {
        f"torchrig, --workers {count}": partial(beside_bert, folder, count) for count in (1, 0)
    }
    columns = {
        "ms": "the MLP's 99th percentile, ms",
        "calls": "in BERT's calls (target: under 2)",
        "first_ms": "its first request, ms",
        "call_ms": "BERT's mean call, ms",
        "alone_ms": "a lone request to BERT, ms",
        "per_second": "BERT's requests a second",
    }
    measured = Rounds(sides, rounds)
    rows = [[side, *(measured.spread(side, figure) for figure in columns)] for side in sides]
    print_table(
        f"{TITLES['mlp']}, beside {TITLES['bert']} on 32 connections",
        [["", *columns.values()], *rows],
    )


def evicted(folder: Path, workers: int) -> Result:
    with serving(
        ours(folder, "--capacity", "450MiB", "--workers", workers), folder, "bert"
    ) as server:
        times = []
        for turn in range(24):
            times.append(server.ask(("twin", "bert")[turn % 2])["ms"])
            time.sleep(0.5 * (turn < 3))
    return {"ms": statistics.median(times[4:])}


def after_a_death(folder: Path, name: str) -> Result:
    with serving(ours(folder), folder, name) as server:
        times = []
        for _ in range(3):
            time.sleep(1.5)
            server.ask(name)
            children = " ".join(
                path.read_text() for path in Path(f"/proc/{server.pid}").glob("task/*/children")
            )
            start = time.perf_counter()
            os.kill(int(children.split()[0]), signal.SIGKILL)
            server.ask(name)
            times.append(1000 * (time.perf_counter() - start))
    return {"ms": statistics.median(times)}


def print_times(title: str, sides: dict[str, Side], rounds: int) -> None:
    measured, first = Rounds(sides, rounds), next(iter(sides))
    rows = [
        [side, measured.spread(side), f"{measured.speedup(side, first):.2f}x"] for side in sides
    ]
    print_table(title, [["", "ms", "speed"], *rows])


def main() -> None:
    # Each with the models that it needs.
    parts = {
        "mlp": ["mlp"],
        "minilm": ["minilm"],
        "perf_analyzer": ["mlp", "minilm"],
        "neighbour": ["mlp", "bert"],
        "evicted": ["bert"],
        "death": ["minilm", "bert"],
        "variants": ["minilm"],
        "text": [],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--measure",
        action="append",
        choices=["memory", "throughput", "first", "exports", "scale"],
        help="of the part variants; may be repeated; by default all",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part '{unknown.pop()}'")
    print_processor()
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as name:
        folder = Path(name)
        models = {model for part in args.parts or parts for model in parts[part]}
        for model in sorted(models):
            run(python("prepare", folder, model))
        if "bert" in models:
            (folder / "twin.pt2").hardlink_to(folder / "bert.pt2")
        for part in args.parts or parts:
            if part in TITLES:
                compare_load(folder, part, args.rounds)
            elif part == "perf_analyzer":
                if not shutil.which(part):
                    print("\nperf_analyzer is left out: it is not on the PATH.")
                    continue
                for model in parts[part]:
                    print_analyzed(folder, model, args.rounds)
            elif part == "neighbour":
                print_beside_bert(folder, args.rounds)
            elif part == "variants":
                # Not at the top, since that module imports this one.
                from variants import print_variants

                print_variants(folder, args.measure, args.rounds)
            elif part == "text":
                from text_serving import print_text

                print_text(args.rounds)
            elif part == "evicted":
                sides: dict[str, Side] = {
                    "the pool, in its program": partial(
                        run, ["bench", "server", "evicted", folder, "bert"]
                    )
                }
                sides |= {
                    f"torchrig, --workers {count}": partial(evicted, folder, count)
                    for count in (1, 0)
                }
                print_times(
                    f"An evicted model with a warm cache: {TITLES['bert']}", sides, args.rounds
                )
            else:
                for model in parts[part]:
                    sides = {
                        "starting a process and loading": partial(
                            first_output, ["bench", "server", "first", folder, model]
                        ),
                        "the standby": partial(after_a_death, folder, model),
                    }
                    print_times(
                        f"From a worker's death to an answer: {TITLES[model]}", sides, args.rounds
                    )


if __name__ == "__main__":
    main()
