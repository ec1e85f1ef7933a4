"""Networks for atoms, points and densities."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.zoo.cases import Case, N, entry, pairs, rand, stack


@entry
def torchani_2x():
    """aiqm/torchani torchani/nn/_containers.py (like_2x): hydrogen's and carbon's networks of
    seven.
    """

    class Element(nn.Module):
        def __init__(self, sizes):
            super().__init__()
            self.fcs = nn.ModuleList(nn.Linear(*p) for p in pairs(sizes))

        def forward(self, z):
            for layer in self.fcs[:-1]:
                z = F.celu(layer(z), alpha=0.1)
            return self.fcs[-1](z)

    class Energy(nn.Module):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList(Element([1008, n, 192, 160, 1]) for n in (256, 224))

        def forward(self, surroundings, kind):
            total = surroundings.new_zeros(len(kind), 1)
            for k, net in enumerate(self.nets):
                mine = (kind == k).nonzero()[:, 0]  # a graph break inside the loop
                if len(mine):
                    total.index_add_(0, mine, net(surroundings[mine]))
            return total

    return Case(Energy(), (rand(N, 1008), torch.arange(N) % 2), 8, order=1)


@entry
def fno_channel_mlp():
    """neuraloperator/neuraloperator neuralop/layers/channel_mlp.py, as an FNO's projection."""

    class Pointwise(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Conv1d(64, 128, 1), nn.Conv1d(128, 1, 1)

        def forward(self, field):
            return self.down(F.gelu(self.up(field.flatten(2)))).unflatten(2, field.shape[2:])

    return Case(Pointwise(), (rand(2, 64, 4, 3),), 2)


@entry
def pointnet():
    """yanx27/Pointnet_Pointnet2_pytorch models/pointnet_utils.py: the trunk, without its two
    T-nets.
    """

    class Trunk(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList(
                nn.Sequential(nn.Conv1d(a, b, 1), nn.BatchNorm1d(b))
                for a, b in pairs([3, 64, 128, 1024])
            )

        def forward(self, z):
            for stage in self.stages[:-1]:
                z = stage(z).relu()
            return self.stages[-1](z).amax(2)

    return Case(Trunk(), (rand(2, 3, N),), 3)


@entry
def onet_decoder():
    """autonomousvision/occupancy_networks im2mesh/onet/models/decoder.py (DecoderCBatchNorm)."""

    class Steered(nn.Module):
        def __init__(self, outputs):
            super().__init__()
            self.norm, self.fc = nn.BatchNorm1d(256, affine=False), nn.Conv1d(256, outputs, 1)
            self.gain, self.shift = nn.Conv1d(256, 256, 1), nn.Conv1d(256, 256, 1)

        def forward(self, z, code):
            return self.fc(F.relu(self.gain(code) * self.norm(z) + self.shift(code)))

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.halves, self.end = (
                nn.Conv1d(3, 256, 1),
                nn.ModuleList(Steered(256) for _ in range(10)),
                Steered(1),
            )

        def forward(self, points, code):
            z, code = self.stem(points.mT), code[..., None]
            for k in range(0, 10, 2):
                z = z + self.halves[k + 1](self.halves[k](z, code), code)
            return self.end(z, code)[:, 0]

    return Case(Decoder(), (rand(2, N, 3), rand(2, 256)), 34)


@entry
def gaussians_4d():
    """hustvl/4DGaussians scene/deformation.py, arguments/__init__.py: heads of two layers on one
    trunk.
    """

    class Deform(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Linear(128, 64)
            self.heads = nn.ModuleList(
                nn.Sequential(nn.ReLU(), *stack([64, 64, n], nn.ReLU)) for n in (3, 3, 4)
            )

        def forward(self, planes):
            z = self.trunk(planes)
            return [head(z) for head in self.heads]

    return Case(Deform(), (rand(N, 128),), 7)


@entry
def zuko_nsf():
    """probabilists/zuko zuko/flows: forward returns a distribution, and the layers run in its
    log_prob.
    """

    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList(
                nn.Sequential(*stack([8, 64, 64, 69], nn.ReLU)) for _ in "abc"
            )

        def forward(self, context):
            def density(z):  # a stand-in for the splines
                for net in self.nets:
                    z = z + net(torch.cat([z, context], -1)).unflatten(-1, (3, 23)).mean(-1)
                return -z.square().sum(-1)

            return density

    class Later(Case):
        def call(self, model, context):
            return model(context)(context.new_ones(N, 3))

    return Later(Lazy(), (rand(N, 5),), 9, inplace=True)
