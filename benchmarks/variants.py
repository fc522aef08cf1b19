"""The part `variants` of bench_server.py: many fine-tunes of one MiniLM, and peft beside them."""

import contextlib
import http.client
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from bench_server import TITLES, Running, ours, python, serving
from harness import ROOT, Peer, Result, Rounds, Side, peer, print_table, run

BASE = "minilm"
VARIANTS, MANY_VARIANTS, EXPORTS = 1000, 10_000, 20
CONNECTIONS = 32
# load.lua puts a random number in place of the star.
ANY_VARIANT = "variant-*"
CAPACITY = "4GiB"
TOLERANCE = 1e-4
MIB = 1 << 20


@dataclass
class Family:
    """A folder of models that differ from each other in `own_bytes` of weights each."""

    folder: Path
    names: list[str]
    own_bytes: int
    # Python's, for some of the models.
    answers: dict[str, list[float]]


@dataclass
class Served:
    """Every answer that Python has given too is compared with Python's."""

    server: Running
    family: Family

    def connect(self) -> "contextlib.closing[http.client.HTTPConnection]":
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=120)
        connection.connect()
        return contextlib.closing(connection)

    def call(self, names: Iterable[str], rows: int = 1) -> list[float]:
        """One request after another on one connection, and the milliseconds of each."""
        request = json.loads(self.server.body.read_text())
        request["inputs"][0]["shape"][0] = rows
        request["inputs"][0]["data"] *= rows
        body, times = json.dumps(request).encode(), []
        with self.connect() as connection:
            for name in names:
                start = time.perf_counter()
                connection.request(
                    "POST", f"/v2/models/{name}/infer", body, {"Content-Type": "application/json"}
                )
                response = connection.getresponse()
                answer = response.read()
                times.append(1000 * (time.perf_counter() - start))
                if response.status != 200:
                    sys.exit(f"{name} answers {response.status}: {answer.decode()}")
                if rows == 1 and name in self.family.answers:
                    data = json.loads(answer)["outputs"][0]["data"]
                    require_equal(name, data, self.family.answers[name])
        return times

    def call_at_once(self, names: Sequence[str]) -> None:
        shares = (names[first::CONNECTIONS] for first in range(CONNECTIONS))
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            list(threads.map(self.call, shares))

    def call_all(self) -> None:
        self.call_at_once(self.family.names)
        self.call(self.family.answers)
        self.settle()

    def load(self, name: str, connections: int, seconds: int) -> Result:
        result = self.server.load(name, connections, seconds, len(self.family.names))
        if result["errors"]:
            sys.exit(f"{name} failed {result['errors']} requests.")
        # wrk leaves a batch running, which the next side should not meet.
        self.call([BASE])
        return result | {"ms": 1000 / result["per_second"]}

    def metric(self, name: str, prefix: str = "") -> float:
        """The sum over the models whose names start with the prefix."""
        with self.connect() as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        values = re.findall(rf'^torchrig_{name}{{model="{prefix}.*}} (\S+)$', text, re.MULTILINE)
        if not values:
            sys.exit(f"The server has no metric torchrig_{name}.")
        return sum(map(float, values))

    def processes(self) -> list[Path]:
        front = Path(f"/proc/{self.server.pid}")
        children = " ".join(path.read_text() for path in front.glob("task/*/children"))
        return [front, *(Path("/proc", child) for child in children.split())]

    def busy_cores(self, seconds: float) -> float:
        def ticks() -> int:
            lines = ((process / "stat").read_text() for process in self.processes())
            return sum(sum(map(int, line.rpartition(")")[2].split()[11:13])) for line in lines)

        before = ticks()
        time.sleep(seconds)
        return (ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds

    def settle(self) -> None:
        """Waits for work that follows the answers, such as the standby's loading."""
        deadline = time.monotonic() + 30
        while self.busy_cores(0.25) > 0.1:
            if time.monotonic() > deadline:
                sys.exit("The server is still busy 30 s after its last request.")

    def memory(self, prefix: str = "") -> Result:
        self.settle()
        rollups = "".join((process / "smaps_rollup").read_text() for process in self.processes())
        kib = sum(map(int, re.findall(r"^Pss: +(\d+) kB", rollups, re.MULTILINE)))
        return {"pss_mib": kib / 1024, "arena_mib": self.metric("resident_bytes", prefix) / MIB}


def require_equal(name: str, own: Sequence[float], expected: Sequence[float]) -> None:
    for value, other in zip(own, expected, strict=True):
        if not abs(value - other) <= TOLERANCE:
            sys.exit(f"{name} answers {value} where Python has {other}.")


def ratios(values: Iterable[float], others: Iterable[float]) -> str:
    """The median and the range of the ratios within rounds."""
    each = [value / other for value, other in zip(values, others, strict=True)]
    return f"{statistics.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})"


@dataclass
class Peft:
    """Keeps one process for each allocator, which waits while the other sides run."""

    command: Sequence[object]
    stack: contextlib.ExitStack
    processes: dict[str, "subprocess.Popen[str]"]

    def measure(self, way: str, held: int, /, **variables: str) -> Result:
        key = str(variables)
        if key not in self.processes:
            self.processes[key] = self.stack.enter_context(
                subprocess.Popen(
                    list(map(str, self.command)),
                    env=os.environ
                    | variables
                    | {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
        process = self.processes[key]
        assert process.stdin and process.stdout
        print(way, held, file=process.stdin, flush=True)
        result: Result = json.loads(process.stdout.readline() or sys.exit("peft has failed."))
        return result


@dataclass
class Measures:
    # Has the base and its request.
    prepared: Path
    scratch: Path
    rounds: int

    def command(self, way: str, folder: Path, count: int) -> list[object]:
        return [*peer("variant"), way, folder, BASE, count, self.prepared / f"{BASE}.body"]

    def folder_with(self, *files: Path) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for file in files:
            (folder / file.name).hardlink_to(file)
        return folder

    def write(self, way: str, folder: Path, prefix: str, count: int) -> Family:
        written = run(self.command(way, folder, count))
        # Or the disk would still be written while the server is timed.
        os.sync()
        return Family(folder, [f"{prefix}-{number}" for number in range(count)], **written)

    def write_variants(self, count: int) -> Family:
        folder = self.folder_with(self.prepared / f"{BASE}.pt2")
        return self.write("adapters", folder, "variant", count)

    @cached_property
    def variants(self) -> Family:
        return self.write_variants(VARIANTS)

    @contextlib.contextmanager
    def serve(self, family: Family, first: str = BASE) -> Iterator[Served]:
        with serving(ours(family.folder, "--capacity", CAPACITY), self.prepared, first) as server:
            served = Served(
                Running(server.pid, server.port, self.prepared / f"{BASE}.body"), family
            )
            served.settle()
            yield served
            if evictions := served.metric("evictions_total"):
                sys.exit(f"{CAPACITY} did not hold all models: {evictions:.0f} were evicted.")

    def memory(self) -> None:
        def side(family: Family) -> Result:
            with self.serve(family) as served:
                # Chance sizes the batches of a load, so both sides first meet every size.
                for rows in range(1, CONNECTIONS + 1):
                    served.call([BASE], rows)
                served.call_at_once(family.names)
                return served.memory()

        variants = self.variants
        folder = self.folder_with(self.prepared / f"{BASE}.pt2")
        base, all_called = "the base alone", f"{VARIANTS:,} variants"
        sides: dict[str, Side] = {
            base: partial(side, Family(folder, [BASE] * VARIANTS, 0, variants.answers)),
            all_called: partial(side, variants),
        }
        measured, adapters = Rounds(sides, self.rounds), VARIANTS * variants.own_bytes / MIB
        rows = [["", base, all_called, "added, in adapters' bytes (target: 1.25x)"]]
        for figure, label in (("pss_mib", "PSS of all processes"), ("arena_mib", "the arena")):
            pairs = zip(*(measured.values(each, figure) for each in sides), strict=True)
            added = ratios((more - less for less, more in pairs), [adapters] * self.rounds)
            rows.append(
                [f"{label}, MiB", *(measured.spread(each, figure) for each in sides), added]
            )
        print_table(
            f"{TITLES[BASE]}: memory after {VARIANTS:,} requests, "
            f"with {adapters:.0f} MiB of adapters, all called",
            rows,
        )

    def throughput(self) -> None:
        base, mixed = "torchrig, the base alone", "torchrig, a random variant"
        # peft walks all its adapters in each call, so it is at its best with one batch's worth.
        peers = {
            f"peft, {label}, holding {held:,}": (way, held)
            for held in (VARIANTS, CONNECTIONS)
            for way, label in (("switch", "set_adapter"), ("mix", "mixed batches"))
        }
        with self.serve(self.variants) as served, contextlib.ExitStack() as stack:
            served.call_all()
            served.load(BASE, CONNECTIONS, 1)
            peft = Peft(self.command("peft", self.variants.folder, VARIANTS), stack, {})
            sides: dict[str, Side] = {
                base: partial(served.load, BASE, CONNECTIONS, 3),
                mixed: partial(served.load, ANY_VARIANT, CONNECTIONS, 3),
            }
            sides |= {side: Peer(partial(peft.measure, *how)) for side, how in peers.items()}
            measured = Rounds(sides, self.rounds)
        holding_all = [side for side, (_, held) in peers.items() if held == VARIANTS]
        columns = {
            "against the base (target: 0.85x)": base,
            f"against peft's best with {VARIANTS:,} (target: 3x)": min(
                holding_all, key=measured.median
            ),
            "against its best of all": min(peers, key=measured.median),
        }
        rows = [
            [
                ", ".join(filter(None, (side, measured.allocator(side)))),
                measured.spread(side, "per_second"),
                *(
                    ratios(measured.values(over), measured.values(side))
                    for over in columns.values()
                ),
            ]
            for side in sides
        ]
        print_table(
            f"{TITLES[BASE]}: {VARIANTS:,} variants on {CONNECTIONS} connections, "
            "and peft with no HTTP",
            [["", "requests a second", *columns], *rows],
        )

    def first(self) -> None:
        def side() -> Result:
            names = self.variants.names[:100]
            with self.serve(self.variants) as served:
                served.call([BASE] * 20)
                times = served.call(name for name in names for _ in range(2))
            first, warm = times[::2], times[1::2]
            return {
                "ms": statistics.median(first),
                "warm_ms": statistics.median(warm),
                "earliest_ms": first[0],
            }

        measured = Rounds({"": side}, self.rounds)
        warm = measured.values("", "warm_ms")
        rows = [
            [label, measured.spread("", figure), ratios(measured.values("", figure), warm)]
            for figure, label in (
                ("warm_ms", "a variant's second request"),
                ("ms", "its first (target: 1.5x)"),
                ("earliest_ms", "the first to any variant"),
            )
        ]
        print_table(
            f"{TITLES[BASE]}: the first request to a variant, with its base resident "
            "and a warm cache",
            [["", "ms", "in warm requests"], *rows],
        )

    def exports(self) -> None:
        def side(family: Family) -> Result:
            with self.serve(family, "mlp") as served:
                first, *later = served.call(family.names)
                # Again, since weights may be found equal only after a model's first answer.
                served.settle()
                served.call(family.names)
                return served.memory("whole-") | {"ms": first, "later_ms": statistics.median(later)}

        # The MLP tells when the server is up, so that no export is called before it is timed.
        if not (mlp := self.prepared / "mlp.pt2").exists():
            run(python("prepare", self.prepared, "mlp"))
        family = self.write("exports", self.folder_with(mlp), "whole", EXPORTS)
        folder = self.folder_with(mlp, family.folder / f"{family.names[0]}.pt2")
        one, all_called = "one export", f"{EXPORTS} exports"
        sides: dict[str, Side] = {
            one: partial(side, Family(folder, family.names[:1] * EXPORTS, 0, family.answers)),
            all_called: partial(side, family),
        }
        measured, heads = Rounds(sides, self.rounds), (EXPORTS - 1) * family.own_bytes / MIB
        title = f"{TITLES[BASE]}: {EXPORTS} whole exports with different heads"
        rows = [["", one, all_called, "against one and the other heads (target: 1.1x)"]]
        for figure, label in (("pss_mib", "PSS of all processes"), ("arena_mib", "the arena")):
            least = (value + heads for value in measured.values(one, figure))
            ratio = ratios(measured.values(all_called, figure), least)
            rows.append(
                [f"{label}, MiB", *(measured.spread(each, figure) for each in sides), ratio]
            )
        print_table(f"{title}, all called", rows)
        alone = measured.values(one)
        rows = [
            [label, measured.spread(each, figure), ratios(measured.values(each, figure), alone)]
            for label, each, figure in (
                ("the only export", one, "ms"),
                (f"the first of {EXPORTS}", all_called, "ms"),
                ("a later one", all_called, "later_ms"),
            )
        ]
        print_table(
            f"{title}, the first request to each, with a warm cache",
            [["", "ms", "in the only export's time"], *rows],
        )

    def scale(self) -> None:
        def side(served: Served) -> Result:
            # Both servers run throughout, so what one does while idle slows both sides alike.
            idle = 100 * served.busy_cores(0.5)
            lone = served.load(ANY_VARIANT, 1, 1)["median_ms"]
            return served.load(ANY_VARIANT, CONNECTIONS, 3) | {"lone_ms": lone, "idle": idle}

        families = self.variants, self.write_variants(MANY_VARIANTS)
        sides: dict[str, Side] = {}
        with contextlib.ExitStack() as stack:
            for family in families:
                served = stack.enter_context(self.serve(family))
                served.call_all()
                sides[f"{len(family.names):,} variants"] = partial(side, served)
            measured = Rounds(sides, self.rounds)
        few, many = sides
        rows = [["", few, many, "ratio (target: 1x)"]]
        for figure, label in (
            ("lone_ms", "a lone request, ms"),
            ("per_second", f"requests a second on {CONNECTIONS} connections"),
        ):
            ratio = ratios(measured.values(many, figure), measured.values(few, figure))
            rows.append([label, *(measured.spread(each, figure) for each in sides), ratio])
        rows.append(["idle, % of a core", *(measured.spread(each, "idle") for each in sides), ""])
        print_table(f"{TITLES[BASE]}: a random variant, after all have been called", rows)


def print_variants(prepared: Path, chosen: Sequence[str], rounds: int) -> None:
    # Each with the GiB that its files need.
    sizes = {"memory": 0.4, "throughput": 0.4, "first": 0.4, "exports": 1.8, "scale": 3.3}
    chosen = chosen or list(sizes)
    needed, free = sum(sizes[each] for each in chosen), shutil.disk_usage(prepared).free / (1 << 30)
    if free < needed:
        sys.exit(f"The variants need {needed:.1f} GiB, but {ROOT / '.dev'} has {free:.1f} free.")
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as scratch:
        measures = Measures(prepared, Path(scratch), rounds)
        for each in chosen:
            getattr(measures, each)()
