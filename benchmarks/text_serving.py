"""The part `text` of bench_server.py: MiniLM on real sentences, and the tokenizer."""

import base64
import contextlib
import http.client
import json
import math
import os
import signal
import statistics
import sys
import tempfile
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from bench_server import ours, started
from harness import ROOT, Peer, Result, Rounds, Side, peer, print_table, run
from variants import ratios

MODEL, ROUTE = "minilm", "/v1/embeddings"
CONNECTIONS, SECONDS = 32, 2
CORES = len(os.sched_getaffinity(0))
TOLERANCE = 1e-4
TOKENIZERS = {"minilm": "MiniLM (WordPiece)", "gpt2": "GPT-2 (BPE)", "xlm-r": "XLM-R (Unigram)"}
# No peer reports its use to its makers.
PRIVATE = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
Command = Sequence[object]


def body_of(text: str) -> str:
    """With base64, which OpenAI's client asks for, and which costs a server in Python least."""
    return json.dumps({"model": MODEL, "input": text, "encoding_format": "base64"})


def embed(port: int, text: str) -> Sequence[float]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    with contextlib.closing(connection):
        connection.request("POST", ROUTE, body_of(text), {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
    return array("f", base64.b64decode(answer["data"][0]["embedding"]))


@dataclass
class Sentences:
    # A request's body on each line.
    bodies: Path
    tokens: list[int]

    @classmethod
    def read(cls, file: Path) -> "Sentences":
        texts, tokens = json.loads(file.read_text())
        bodies = file.with_suffix(".bodies")
        bodies.write_text("\n".join(map(body_of, texts)))
        return cls(bodies, tokens)

    def load(self, port: int, seconds: int) -> Result:
        options = ["-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "60s"]
        script, url = ROOT / "benchmarks" / "bodies.lua", f"http://127.0.0.1:{port}{ROUTE}"
        result = run(["wrk", *options, "-s", script, url, "--", self.bodies])
        if result["errors"] or not result["answers"]:
            sys.exit(f"{url} gave {result['answers']} answers and {result['errors']} errors.")
        rate = sum(islice(cycle(self.tokens), result["answers"])) / result["seconds"]
        return result | {"tokens_a_second": rate, "ms": 1000 / rate}


@dataclass
class Servers:
    """A server starts at its first load, and lasts as long as the stack."""

    # sentence-transformers' embeddings, by their texts.
    expected: dict[str, list[float]]
    stack: contextlib.ExitStack
    # The process group and the port, by the command and its variables.
    running: dict[str, tuple[int, int]] = field(default_factory=dict)

    def error(self, port: int) -> float:
        """The requests go at once, so that they share batches."""
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            answers = list(threads.map(partial(embed, port), self.expected))
        pairs = zip(answers, self.expected.values(), strict=True)
        gaps = [abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True)]
        return max(gaps) if all(map(math.isfinite, gaps)) else math.inf

    def measure(self, sentences: Sentences, command: Command, /, **variables: str) -> Result:
        key = str((command, variables))
        if key not in self.running:
            start = started(command, partial(embed, text="Hello"), **variables | PRIVATE)
            self.running[key] = _, port = self.stack.enter_context(start)
            sentences.load(port, 1)
            self.error(port)
        group, port = self.running[key]
        os.killpg(group, signal.SIGCONT)
        result = sentences.load(port, SECONDS)
        # These wait behind the requests that wrk has left, which the next side should not meet.
        result["error"] = self.error(port)
        # Some peers poll while they are idle. torchrig would take a stopped worker for a lost one.
        if command[0] != "torchrig":
            os.killpg(group, signal.SIGSTOP)
        return result


@dataclass
class Tuned:
    """A peer that tries all its settings in the first round, and then keeps the fastest."""

    run: Callable[..., Result]
    # By their settings, in words.
    commands: dict[str, Command]
    tolerance: float = TOLERANCE
    in_python: bool = True

    def measure(self, **variables: str) -> Result:
        results = {words: self.run(each, **variables) for words, each in self.commands.items()}
        best = min(results, key=lambda words: results[words]["ms"])
        self.commands = {best: self.commands[best]}
        return results[best]

    def side(self) -> Side:
        return Peer(self.measure) if self.in_python else self.measure


def with_tools(*words: object) -> list[object]:
    """./dev bench has put LitServe, onnx and gguf into an environment beside the build."""
    python = Path(os.environ["TORCHRIG_BUILD_DIR"]).parent / "text" / "bin" / "python3"
    return [*(python if word == sys.executable else word for word in peer("text_server")), *words]


def onnx_runtime(way: str, folder: Path, *settings: tuple[int, int]) -> dict[str, Command]:
    """Each setting is the threads and the rows of a call. Fused attention pays only on several."""
    return {
        f"{CORES // threads} x {threads} threads, batches of {rows}": with_tools(
            way, folder, "fused.onnx" if threads > 1 else "onnx/model.onnx", threads, rows
        )
        for threads, rows in settings
    }


def infinity(folder: Path, engine: str, rows: int) -> Command:
    """Its ONNX engine finds a local model only in the working directory."""
    home = folder / "infinity"
    return [
        *("env", "-C", folder / "onnx", f"INFINITY_HOME={home}", f"HF_HOME={home}"),
        *("HF_HUB_OFFLINE=1", ROOT / ".dev" / "infinity" / "bin" / "infinity_emb", "v2"),
        *("--model-id", ".", "--served-model-name", MODEL, "--engine", engine),
        *("--device", "cpu", "--dtype", "float32", "--pooling-method", "mean"),
        *("--batch-size", rows, "--no-model-warmup", "--no-trust-remote-code"),
        *("--url-prefix", "/v1", "--log-level", "error", "--host", "127.0.0.1", "--port"),
    ]


def llama(folder: Path, slots: int) -> Command:
    tokens = 64 * slots
    return [
        *(ROOT / ".dev" / "llama" / "bin" / "llama-server", "--model", folder / "model.gguf"),
        *("--embeddings", "--pooling", "mean", "--threads", CORES, "--parallel", slots),
        *("--batch-size", tokens, "--ubatch-size", tokens, "--ctx-size", 256 * slots),
        # Its flash attention rounds the keys and values to float16.
        *("--flash-attn", "off", "--cache-ram", 0, "--threads-http", CONNECTIONS + 2),
        *("--log-disable", "--host", "127.0.0.1", "--port"),
    ]


def is_installed(title: str, name: str) -> bool:
    found = (ROOT / ".dev" / f"{name}.done").exists()
    if not found:
        print(f"\n{title} is left out: ./dev bench could not install it.")
    return found


def other_servers(folder: Path, load: Callable[..., Result]) -> dict[str, Tuned]:
    litserve = onnx_runtime("litserve", folder, (1, 4), (CORES, 8))
    found = {"ONNX Runtime behind LitServe": Tuned(load, litserve)}
    if is_installed("Infinity", "infinity"):
        engines = {
            f"{engine}, batches of {rows}": infinity(folder, engine, rows)
            for engine, rows in (("optimum", 4), ("torch", 8))
        }
        found["Infinity"] = Tuned(load, engines)
    if is_installed("llama.cpp", "llama"):
        slots = {f"{count} slots": llama(folder, count) for count in (2, 4, 8)}
        # Its GELU is a table of float16.
        found["llama.cpp"] = Tuned(load, slots, tolerance=2e-3, in_python=False)
    return found


def print_serving(folder: Path, rounds: int) -> None:
    mixed, equal = (Sentences.read(folder / f"{name}.json") for name in ("mixed", "equal"))
    own, even = "torchrig", f"torchrig, all of {equal.tokens[0]} tokens"
    apart = f"torchrig, --workers {CORES}"
    offline = "ONNX Runtime in one process, sorted"
    with contextlib.ExitStack() as stack:
        servers = Servers(json.loads((folder / "expected.json").read_text()), stack)
        others = other_servers(folder, partial(servers.measure, mixed))
        settings = onnx_runtime("sorted", folder, (1, 8), (1, 16), (CORES, 16), (CORES, 32))
        peers = others | {offline: Tuned(partial(run, ranks=0, **PRIVATE), settings)}
        sides: dict[str, Side] = {
            title: partial(servers.measure, sentences, ours(folder / "models"))
            for title, sentences in {own: mixed, even: equal}.items()
        }
        sides[apart] = partial(servers.measure, mixed, ours(folder / "models", "--workers", CORES))
        sides |= {title: each.side() for title, each in peers.items()}
        measured = Rounds(sides, rounds)
    targets = {even: "0.9x", min(others, key=measured.median): "1.5x", offline: "0.9x"}
    speeds = {"torchrig's speed": own, f"with {CORES} workers": apart}
    rows = [["", "tokens a second", *speeds, "target", "99th percentile, ms", "error"]]
    for side in sides:
        tuned, error = peers.get(side), max(measured.values(side, "error"))
        if not error <= (tuned.tolerance if tuned else TOLERANCE):
            sys.exit(f"'{side}' differs from sentence-transformers by {error}.")
        label = [side, *(tuned.commands if tuned else []), measured.allocator(side)]
        rows.append(
            [
                ", ".join(filter(None, label)),
                measured.spread(side, "tokens_a_second"),
                *(ratios(measured.values(side), measured.values(each)) for each in speeds.values()),
                targets.get(side, ""),
                measured.spread(side, "p99_ms") if side != offline else "",
                f"{error:.0e}",
            ]
        )
    print_table(
        f"all-MiniLM-L6-v2 in float32: {len(mixed.tokens)} sentences of {min(mixed.tokens)} to "
        f"{max(mixed.tokens)} tokens, {statistics.fmean(mixed.tokens):.1f} on average, "
        f"one a request on {CONNECTIONS} connections",
        rows,
    )


def print_tokenizers(folder: Path, rounds: int) -> None:
    rows = [["", "torchrig, ms", "tokenizers, ms", "speed (target: 1x)"]]
    for name, title in TOKENIZERS.items():
        files = [folder / f"{name}.tokenizer.json", folder / "sentences.json"]
        sides: dict[str, Side] = {
            "own": partial(run, ["bench", "server", "tokenizer", *files]),
            "peer": Peer(partial(run, [*peer("tokenizer"), *files])),
        }
        measured = Rounds(sides, rounds)
        measured.require_agreement("own", "peer", "tokens", 0)
        rows.append(
            [
                f"{title}, {measured.median('own', 'tokens'):,.0f} tokens",
                measured.spread("own"),
                ", ".join(filter(None, (measured.spread("peer"), measured.allocator("peer")))),
                ratios(measured.values("peer"), measured.values("own")),
            ]
        )
    print_table("The tokenizer on one thread: one pass over those sentences", rows)


def print_text(rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=ROOT / ".dev") as name:
        folder = Path(name)
        run([*peer("text_files"), folder])
        run(with_tools("convert", folder), 0, **PRIVATE)
        # Or the disk would still be written while a server is timed.
        os.sync()
        print_serving(folder, rounds)
        print_tokenizers(folder, rounds)
