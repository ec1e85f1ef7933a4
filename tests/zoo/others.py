"""Networks for graphs, tables and recommendations."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

from tests.zoo.cases import Case, N, entry, pairs, rand, stack


class _Dense(nn.Module):
    """A library's own Linear: no subclass of nn.Linear."""

    def __init__(self, a, b):
        super().__init__()
        self.weight, self.bias = nn.Parameter(rand(b, a) / a**0.5), nn.Parameter(rand(b) / 10)

    def forward(self, z):
        return F.linear(z, self.weight, self.bias)


class _Gather(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, nodes, index):
        return self.net(nodes.index_add(0, index[1], nodes[index[0]]))


@entry
def pyg_mlp():
    """pyg-team/pytorch_geometric torch_geometric/nn/models/mlp.py, with its default BatchNorm."""

    class MLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.fcs = nn.ModuleList(_Dense(*p) for p in pairs([32, 64, 64, 8]))
            self.norms, self.bend = nn.ModuleList(nn.BatchNorm1d(64) for _ in "ab"), nn.ReLU()

        def forward(self, z):
            for layer, norm in zip(self.fcs, self.norms, strict=False):
                z = F.dropout(self.bend(norm(layer(z))), p=0.0, training=self.training)
            return F.dropout(self.fcs[-1](z), p=0.0, training=self.training)

    return Case(MLP(), (rand(N, 32),), 3)


@entry
def pyg_gin():
    """pyg-team/pytorch_geometric examples/mutag_gin.py at 07ba774: GINConv(Sequential(...))."""

    net = _Gather(nn.Sequential(*stack([32, 32, 32], nn.ReLU)))
    return Case(net, (rand(N, 32), torch.randint(N, (2, 50))), 2)


@entry
def rtdl_mlp():
    """yandex-research/rtdl-revisiting-models package/rtdl_revisiting_models.py."""

    class MLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(
                nn.Sequential(
                    OrderedDict(fc=nn.Linear(n, 384), bend=nn.ReLU(), drop=nn.Dropout(0.1))
                )
                for n in (8, 384)
            )
            self.end = nn.Linear(384, 1)

        def forward(self, z):
            for block in self.blocks:
                z = block(z)
            return self.end(z)

    return Case(MLP(), (rand(N, 8),), 3)


@entry
def tabm():
    """yandex-research/tabm tabm.py, TabM.make's defaults: 32 members share each weight."""

    class Shared(nn.Module):
        def __init__(self, a, b):
            super().__init__()
            self.weight = nn.Parameter(rand(b, a) / a**0.5)
            self.before, self.after, self.bias = (
                nn.Parameter(rand(32, n).sign()) for n in (a, b, b)
            )

        def forward(self, z):
            return (z * self.before) @ self.weight.T * self.after + self.bias

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(
                nn.Sequential(Shared(n, 512), nn.ReLU(), nn.Dropout(0.1)) for n in (8, 512, 512)
            )
            self.heads = nn.Parameter(rand(32, 512, 1) / 23)

        def forward(self, z):
            z = z.unsqueeze(1).expand(-1, 32, -1)
            for block in self.blocks:
                z = block(z)
            return (z.transpose(0, 1) @ self.heads).transpose(0, 1)

    return Case(Net(), (rand(4, 8),), 4)


@entry
def dlrm():
    """facebookresearch/dlrm dlrm_s_pytorch.py, bench/dlrm_s_criteo_kaggle.sh; the interaction is
    given.
    """

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.bottom = nn.Sequential(*stack([13, 512, 256, 64, 16], nn.ReLU, nn.ReLU))
            self.top = nn.Sequential(*stack([367, 512, 256, 1], nn.ReLU, nn.Sigmoid))

        def forward(self, dense, products):
            return self.top(torch.cat([self.bottom(dense), products], 1))

    return Case(Towers(), (rand(N, 13), rand(N, 351)), 7)
