"""Networks with gates."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.zoo.cases import Case, N, entry, rand


class _Mixing(nn.Module):
    """Every hidden layer chooses between two codes of the input."""

    def __init__(self, inputs, width):
        super().__init__()
        self.one, self.other = nn.Linear(inputs, width), nn.Linear(inputs, width)

    def mixer(self, z):
        one, other = self.one(z).tanh(), self.other(z).tanh()
        return lambda gate: gate * one + (1 - gate) * other


@entry
def pina_modified_mlp():
    """mathLab/PINA pina/_src/model/feed_forward.py (ResidualFeedForward), its defaults."""

    class Net(_Mixing):
        def __init__(self):
            super().__init__(2, 20)
            self.gates, self.end = (
                nn.ModuleList(nn.Linear(n, 20) for n in (2, 20)),
                nn.Linear(20, 1),
            )

        def forward(self, z):
            mix = self.mixer(z)
            for gate in self.gates:
                z = mix(gate(z).tanh())
            return self.end(z)

    return Case(Net(), (rand(N, 2),), 5, order=2)


@entry
def pina_piratenet():
    """mathLab/PINA pina/_src/model/pirate_network.py: three blocks; 256 is the paper's width."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fcs = nn.ModuleList(nn.Linear(256, 256) for _ in "abc")
            self.gains, self.share = (
                nn.Parameter(rand(3, 256) / 10),
                nn.Parameter(torch.full((1,), 0.3)),
            )

        def forward(self, start, mix):
            z = start
            for k, layer in enumerate(self.fcs):
                z = torch.tanh(layer(z) * self.gains[k].exp())
                z = mix(z) if k < 2 else z
            return self.share * z + (1 - self.share) * start

    class Net(_Mixing):
        def __init__(self):
            super().__init__(256, 256)
            self.register_buffer("waves", rand(2, 128))
            self.blocks, self.end = nn.ModuleList(Block() for _ in "abc"), nn.Linear(256, 1)

        def forward(self, z):
            angle = z @ self.waves
            z = torch.cat([angle.cos(), angle.sin()], -1)
            mix = self.mixer(z)
            for block in self.blocks:
                z = block(z, mix)
            return self.end(z)

    return Case(Net(), (rand(N, 2),), 13, order=2)


@entry
def ft_transformer_ffn():
    """yandex-research/rtdl-revisiting-models, FTTransformer's default feed-forward part."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = (
                nn.LayerNorm(192),
                nn.Linear(192, 512),
                nn.Linear(256, 192),
            )

        def forward(self, z):
            value, gate = self.up(self.norm(z)).chunk(2, -1)
            return z + self.down(F.dropout(value * gate.relu(), 0.1, self.training))

    return Case(Gated(), (rand(3, 9, 192),), 2)


@entry
def tabnet():
    """dreamquark-ai/tabnet pytorch_tabnet/tab_network.py: one feature transformer; rows:
    batch_size in fit.
    """

    class Gated(nn.Module):
        def __init__(self, inputs):
            super().__init__()
            self.fc, self.norm = (
                nn.Linear(inputs, 32, bias=False),
                nn.BatchNorm1d(32, momentum=0.02),
            )

        def forward(self, z):
            z = torch.cat([self.norm(part) for part in self.fc(z).chunk(-(-len(z) // 128))])
            return z[:, :16] * z[:, 16:].sigmoid()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = Gated(54), nn.ModuleList(Gated(16) for _ in "abc")

        def forward(self, z):
            z = self.first(z)
            for unit in self.rest:
                z = (z + unit(z)) * math.sqrt(0.5)
            return z

    return Case(Net(), (rand(N, 54),), 4)
