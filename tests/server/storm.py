"""./dev soak-server [MINUTES]: 64 connections call models of ten times the capacity.

Workers are killed and files replaced. Each answer is checked, and memory must stay flat.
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
from serving import Served, body_of, mlp, put

MODELS, VARIANTS, INPUTS = 24, 6, 20


class Storm(contextlib.AbstractContextManager):
    """The model M has the weights of the variant M or M + 1."""

    def __init__(self, folder):
        self.folder = folder
        nets = [mlp(seed, 200) for seed in range(VARIANTS)]
        self.files = [put(net, folder / ".variants" / f"{i}.pt2") for i, net in enumerate(nets)]
        inputs = [torch.rand(1 + i % 3, 4) for i in range(INPUTS)]
        self.bodies = [json.dumps(body_of(input=x)).encode() for x in inputs]
        self.expected = [[net(x).detach().flatten().numpy() for x in inputs] for net in nets]
        for model in range(MODELS):
            self.replace(model, 0)
        self.right = self.kills = self.evictions = 0
        self.wrong, self.failed = [], []
        self.choose = random.Random(0)
        self.stop = threading.Event()
        self.server = Served(folder, "--capacity", "400KiB", "--workers", 2)
        self.clients = [threading.Thread(target=self.call, args=(seed,)) for seed in range(64)]
        for client in self.clients:
            client.start()

    def __exit__(self, *_):
        self.stop.set()
        with self.server:
            for client in self.clients:
                client.join()
            self.evictions = self.server.metric("evictions_total")

    def replace(self, model, variant):
        shutil.copyfile(self.files[(model + variant) % VARIANTS], self.folder / ".new")
        (self.folder / ".new").rename(self.folder / f"m{model}.pt2")

    def call(self, seed):
        choose = random.Random(seed).randrange
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=90)
        ) as connection:
            while not self.stop.is_set():
                model, case = choose(MODELS), choose(INPUTS)
                try:
                    connection.request("POST", f"/v2/models/m{model}/infer", self.bodies[case])
                    answer = json.load(connection.getresponse())
                except (OSError, http.client.HTTPException) as error:
                    self.wrong.append(repr(error))
                    return
                if "error" in answer:
                    self.failed.append(answer["error"])
                elif any(
                    np.abs(
                        answer["outputs"][0]["data"] - self.expected[(model + i) % VARIANTS][case]
                    ).max()
                    < 1e-5
                    for i in (0, 1)
                ):
                    self.right += 1
                else:
                    self.wrong.append(f"m{model} is wrong")

    def replace_files(self):
        """Takes a second or more, as the clients leave this thread little time."""
        for _ in range(5):
            time.sleep(0.2)
            self.replace(self.choose.randrange(MODELS), self.choose.randrange(2))

    def kill_a_worker(self):
        os.kill(self.choose.choice(self.server.workers()[:2]), signal.SIGKILL)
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
    print(f"{storm.kills} kills, {len(storm.failed)} failed requests")
    flat = [is_flat(name, series) for name, series in samples.items()]
    return "\n".join(storm.faults()[:20]) or not all(flat)


if __name__ == "__main__":
    sys.exit(main())
