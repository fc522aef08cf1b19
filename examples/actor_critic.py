"""Exports an agent with three methods, for actor_critic: actor_critic.py OUT.pt2."""

import sys

import torch
from torch import Tensor, nn

import torchrig


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 32), nn.Tanh())
        self.mean = nn.Linear(32, 2)
        self.log_std = nn.Parameter(torch.full((2,), -0.5))
        self.critic = nn.Linear(32, 1)

    def act(self, observation: Tensor, noise: Tensor) -> Tensor:
        return self.mean(self.body(observation)) + noise * self.log_std.exp()

    def log_prob(self, observation: Tensor, action: Tensor) -> Tensor:
        distance = (action - self.mean(self.body(observation))) / self.log_std.exp()
        return (-0.5 * distance.square() - self.log_std).sum(1)

    def value(self, observation: Tensor) -> Tensor:
        return self.critic(self.body(observation)).squeeze(1)


if __name__ == "__main__":
    x = torch.zeros(1, 2)
    torchrig.export(Agent(), sys.argv[1], {"act": (x, x), "log_prob": (x, x), "value": (x,)})
