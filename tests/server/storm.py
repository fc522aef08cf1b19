"""./dev soak-server [MINUTES]: 64 connections call models of ten times the capacity.

Some step sequences, and one sends requests that are too slow. Workers are killed and stopped, and
files replaced. No answer may be wrong or stale, and memory must stay flat.
"""

import contextlib
import http.client
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from serving import Lambda, Served, body_of, mlp, put, put_faulty, sleeping

MODELS, VARIANTS, INPUTS = 24, 6, 20


class Storm(contextlib.AbstractContextManager):
    """After G replacements, the model M has the weights of the variant M + G."""

    def __init__(self, folder):
        self.folder = folder
        nets = [mlp(seed, 200) for seed in range(VARIANTS)]
        self.files = [put(net, folder / ".variants" / f"{i}.pt2") for i, net in enumerate(nets)]
        inputs = [torch.rand(1 + i % 3, 4) for i in range(INPUTS)]
        self.bodies = [json.dumps(body_of(input=x)).encode() for x in inputs]
        self.expected = [[net(x).detach().flatten().numpy() for x in inputs] for net in nets]
        # For each model, the replacements that have begun, and those that are done.
        self.begun, self.done = [-1] * MODELS, [-1] * MODELS
        for model in range(MODELS):
            self.replace(model)
        put(Lambda(lambda net, x: net.total.add_(x.sum()) + x * 0), folder / "sum.pt2")
        self.right = self.steps = self.slow = self.kills = self.evictions = 0
        self.wrong, self.failed = [], []
        self.choose = random.Random(0)
        self.stop = threading.Event()
        options = ["--capacity", "400KiB", "--workers", 2, "--call-timeout", 2]
        self.server = Served(folder, *put_faulty(folder), *options, "--log-level", "error")
        works = [self.call] * 55 + [self.step] * 8 + [self.dawdle]
        self.clients = [
            threading.Thread(target=self.run_client, args=each) for each in enumerate(works)
        ]
        for client in self.clients:
            client.start()

    def __exit__(self, *_):
        self.stop.set()
        with self.server:
            for client in self.clients:
                client.join()
            self.evictions = self.server.metric("evictions_total")

    def replace(self, model):
        self.begun[model] += 1
        shutil.copyfile(self.files[(model + self.begun[model]) % VARIANTS], self.folder / ".new")
        (self.folder / ".new").rename(self.folder / f"m{model}.pt2")
        self.done[model] += 1

    def run_client(self, seed, work):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=90)

        def infer(model, body):
            connection.request("POST", f"/v2/models/{model}/infer", body)
            return json.load(connection.getresponse())

        choose = random.Random(seed)
        with contextlib.closing(connection):
            while not self.stop.is_set():
                try:
                    work(infer, choose)
                except (OSError, http.client.HTTPException) as error:
                    self.wrong.append(repr(error))
                    return

    def call(self, infer, choose):
        model, case = choose.randrange(MODELS), choose.randrange(INPUTS)
        oldest = self.done[model]
        answer = infer(f"m{model}", self.bodies[case])
        allowed = [
            self.expected[(model + i) % VARIANTS][case]
            for i in range(oldest, self.begun[model] + 1)
        ]
        if "error" in answer:
            self.failed.append(answer["error"])
        elif any(np.abs(answer["outputs"][0]["data"] - each).max() < 1e-5 for each in allowed):
            self.right += 1
        else:
            self.wrong.append(f"m{model} is wrong or stale")

    def step(self, infer, choose):
        """One sequence. A step that fails has not happened, and is sent again."""
        sequence, length, total, done = choose.getrandbits(63) + 1, choose.randrange(1, 30), 0, 0
        while done < length:
            value = float(choose.randrange(100))
            flags = {
                "sequence_id": sequence,
                "sequence_start": done == 0,
                "sequence_end": done == length - 1,
            }
            answer = infer(
                "sum", json.dumps(body_of(input=torch.full((1, 4), value)) | {"parameters": flags})
            )
            if "error" in answer:
                self.failed.append(answer["error"])
                if self.stop.is_set():
                    return
                continue
            total, done = total + 4 * value, done + 1
            self.steps += 1
            if answer["outputs"][0]["data"][0] != total:
                self.wrong.append("a sequence is wrong")

    def dawdle(self, infer, _):
        error = infer("faulty", json.dumps(body_of(input=sleeping(1_000_000)))).get("error", "")
        self.slow += "time limit" in error
        if "time limit" not in error and "was killed" not in error:
            self.wrong.append(f"a slow request got {error!r}")
        error = infer("faulty", json.dumps(body_of(input=sleeping(0)))).get("error", "")
        if error and "was killed" not in error:
            self.wrong.append(f"a quick request after a slow one got {error!r}")
        self.stop.wait(8)

    def replace_files(self):
        """Takes a second or more, as the clients leave this thread little time."""
        for _ in range(5):
            time.sleep(0.2)
            self.replace(self.choose.randrange(MODELS))

    def kill_a_worker(self):
        """One in three is stopped, which the server must notice."""
        number = signal.SIGSTOP if self.kills % 3 == 2 else signal.SIGKILL
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.choose.choice(self.server.workers()[:2]), number)
        self.kills += 1

    def faults(self):
        """A killed worker may fail the one request that it ran alone."""
        others = [text for text in self.failed if "was killed" not in text]
        return self.wrong + others + ["more failures than kills"] * (len(self.failed) > self.kills)


def main():
    from soak import is_flat

    seconds = max(60, int(60 * float(sys.argv[1] if sys.argv[1:] else 20)))
    samples = {"front": [], "oldest worker": []}
    with tempfile.TemporaryDirectory() as folder, Storm(Path(folder)) as storm:

        def sample():
            for series, pid in zip(
                samples.values(), [storm.server.pid, *storm.server.workers()], strict=False
            ):
                with contextlib.suppress(OSError):
                    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                    series.append(
                        (
                            pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
                            len(os.listdir(f"/proc/{pid}/fd")),
                        )
                    )

        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for _ in range(2):
                storm.replace_files()
                sample()
            storm.kill_a_worker()
    print(f"{storm.right} right answers, {storm.evictions:.0f} evictions")
    print(f"{storm.steps} steps of sequences, {storm.slow} requests that were too slow")
    print(f"{storm.kills} kills and stops, {len(storm.failed)} failed requests")
    flat = [is_flat(name, series) for name, series in samples.items()]
    return "\n".join(storm.faults()[:20]) or not all(flat)


if __name__ == "__main__":
    sys.exit(main())
