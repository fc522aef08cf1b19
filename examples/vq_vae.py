"""Exports a VQ-VAE, for vq_vae: vq_vae.py OUT.pt2."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import torchrig


class StraightThrough(torch.autograd.Function):
    """Gives the nearest codes, and hands their gradient to the encoder."""

    @staticmethod
    def forward(ctx: Any, latents: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
        indices = (latents[:, None] - codebook).square().sum(2).argmin(1)
        return codebook[indices], indices

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class VqVae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 16))
        self.codebook = nn.Buffer(torch.randn(32, 4) * 0.2)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        latents = self.encoder(x)
        codes, indices = StraightThrough.apply(latents, self.codebook)
        if self.training:
            # Each code moves towards the mean of its latents.
            with torch.no_grad():
                chosen = functional.one_hot(indices, len(self.codebook)).t().float()
                counts = chosen.sum(1, keepdim=True)
                self.codebook += (
                    0.1 * (chosen @ latents - counts * self.codebook) / counts.clamp_min(1)
                )
        error = functional.mse_loss(self.decoder(codes), x)
        return {"error": error, "commitment": functional.mse_loss(latents, codes.detach())}


if __name__ == "__main__":
    torchrig.export(VqVae(), sys.argv[1], (torch.zeros(1, 16),))
