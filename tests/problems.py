"""Small training problems that the scenario `train` and Python both solve."""

import torch
from processes import scenario
from safetensors.torch import load, save_file
from torch import nn

CLIP = 0.5


class Problem:
    """A model and its data: "plain", "batch_norm", "wide" or "wider".

    The wide one has a gradient larger than a shared-memory buffer, and the wider one shards that
    Gloo sends in place. They are in float64, where even a wrongly scaled gradient shows through
    AdamW.
    """

    def __init__(self, kind):
        self.kind = kind
        self.dtype = torch.float64 if kind.startswith("wide") else torch.float32
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(6, 12, 7, generator=generator, dtype=self.dtype)
        self.y = torch.randn(6, 12, 3, generator=generator, dtype=self.dtype)

    def model(self):
        torch.manual_seed(0)
        width = {"wide": 401, "wider": 601}.get(self.kind, 19)
        return nn.Sequential(
            # Before a BatchNorm a bias gets only rounding noise, which AdamW would magnify.
            nn.Linear(7, width, bias=self.kind != "batch_norm"),
            nn.BatchNorm1d(width) if self.kind == "batch_norm" else nn.Identity(),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 3),
        ).to(self.dtype)

    def train_in_python(self, clip=0, group=None):
        net = self.model()
        model = nn.parallel.DistributedDataParallel(net, process_group=group) if group else net
        rows = slice(group.rank(), None, group.size()) if group else slice(None)
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        for x, y in zip(self.x, self.y, strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), clip)
            optimizer.step()
        return dict(net.state_dict())

    def command(self, folder, name="train", **options):
        model, data = folder / "model.safetensors", folder / "data.safetensors"
        save_file(self.model().state_dict(), model)
        save_file({"x": self.x, "y": self.y}, data)
        return scenario(name, model=model, data=data, out=folder / "rank", **options)

    def assert_close(self, weights, expected):
        tolerance = 1e-9 if self.dtype == torch.float64 else 2e-5
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


def common_weights(folder, size):
    """The weights that the ranks saved, which must be the same to the bit."""
    files = [folder / f"rank{rank}.safetensors" for rank in range(size)]
    first, *others = [load(file.read_bytes()) for file in files]
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)
    return first


def losses_in(folder):
    """Rank 0's, on its own rows."""
    return load((folder / "ranklosses.safetensors").read_bytes())["losses"]
