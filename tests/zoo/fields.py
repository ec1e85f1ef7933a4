"""Neural fields and physics."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.zoo.cases import Case, N, entry, pairs, rand, stack


@entry
def nerf_pytorch():
    """yenchenlin/nerf-pytorch run_nerf_helpers.py."""

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.ModuleList(
                nn.Linear(n, 256) for n in [63, 256, 256, 256, 256, 319, 256, 256]
            )
            self.density, self.code = nn.Linear(256, 1), nn.Linear(256, 256)
            self.shade, self.colour = nn.ModuleList([nn.Linear(283, 128)]), nn.Linear(128, 3)

        def forward(self, encoded):
            where, towards = torch.split(encoded, [63, 27], dim=-1)
            z = where
            for depth, layer in enumerate(self.trunk):
                z = F.relu(layer(z))
                if depth == 4:
                    z = torch.cat([where, z], -1)
            sigma, z = self.density(z), torch.cat([self.code(z), towards], -1)
            for layer in self.shade:
                z = F.relu(layer(z))
            return torch.cat([self.colour(z), sigma], -1)

    return Case(Field(), (rand(N, 90),), 12)


@entry
def siren():
    """vsitzmann/siren modules.py (FCBlock), as in train_sdf.py."""

    class ByHand(nn.Linear):
        def forward(self, z):
            z = z.matmul(self.weight.permute(-1, -2))
            z += self.bias.unsqueeze(-2)
            return z

    class Wave(nn.Module):
        def forward(self, z):
            return torch.sin(30 * z)

    class Loop(nn.Sequential):  # stands for torchmeta's Sequential, which hands parameters down
        def forward(self, z, params=None):
            for child in self._modules.values():
                z = child(z)
            return z

    wave, blocks = Wave(), []
    for a, b in pairs([3, 256, 256, 256, 256, 1]):
        layer = ByHand(a, b)
        bound = 1 / a if a == 3 else math.sqrt(6 / a) / 30
        nn.init.uniform_(layer.weight, -bound, bound)
        blocks.append(Loop(layer, wave) if b > 1 else Loop(layer))
    return Case(Loop(*blocks), (rand(1, N, 3),), 5, order=1)


@entry
def deepsdf():
    """facebookresearch/DeepSDF networks/deep_sdf_decoder.py, examples/chairs/specs.json."""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            shapes = [(259, 512), (512, 512), (512, 512), (512, 253)] + [(512, 512)] * 4
            for k, shape in enumerate(shapes):
                setattr(self, f"fc{k}", nn.utils.weight_norm(nn.Linear(*shape)))
            self.fc8, self.bend, self.squash = nn.Linear(512, 1), nn.ReLU(), nn.Tanh()

        def forward(self, code_and_point):
            z = code_and_point
            for k in range(9):
                z = getattr(self, "fc" + str(k))(torch.cat([z, code_and_point], 1) if k == 4 else z)
                if k < 8:
                    z = F.dropout(self.bend(z), p=0.2, training=self.training)
            return self.squash(z)

    return Case(Decoder(), (rand(N, 259),), 9)


@entry
def deepxde_fnn():
    """lululxvi/deepxde deepxde/nn/pytorch/fnn.py, examples/pinn_forward/Burgers.py."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fcs, self.bend = (
                nn.ModuleList(nn.Linear(*p) for p in pairs([2, 20, 20, 20, 1])),
                torch.tanh,
            )

        def forward(self, z):
            for layer in self.fcs[:-1]:
                z = self.bend(layer(z))
            return self.fcs[-1](z)

    return Case(Net(), (rand(N, 2),), 4, order=2)


@entry
def physicsnemo_fc():
    """NVIDIA/physicsnemo physicsnemo/models/mlp/fully_connected.py, its default 6 x 512."""

    class Stage(nn.Module):
        def __init__(self, a, b, bend):
            super().__init__()
            self.fc, self.bend = nn.Linear(a, b), bend

        def forward(self, z):
            return self.bend(self.fc(z))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList(Stage(a, b, nn.SiLU()) for a, b in pairs([2] + [512] * 6))
            self.end = Stage(512, 3, nn.Identity())

        def forward(self, z):
            if not torch.compiler.is_compiling() and z.shape[-1] != 2:
                raise ValueError("two coordinates, please")
            for stage in self.stages:
                z = stage(z)
            return self.end(z)

    return Case(Net(), (rand(N, 2),), 7, order=2)


@entry
def meshgraphnet():
    """NVIDIA/physicsnemo physicsnemo/nn/module/gnn_layers/mesh_graph_mlp.py, in an edge block."""

    class EdgeUpdate(nn.Module):
        def __init__(self):
            super().__init__()
            shared = nn.ReLU()
            self.net = nn.Sequential(
                *stack([384, 128, 128, 128], lambda: shared), nn.LayerNorm(128)
            )

        def forward(self, edges, nodes, index):
            return edges + self.net(torch.cat([edges, nodes[index[0]], nodes[index[1]]], 1))

    return Case(EdgeUpdate(), (rand(N, 128), rand(8, 128), torch.randint(8, (2, N))), 3)


@entry
def torchdiffeq():
    """rtqichen/torchdiffeq examples/ode_demo.py."""

    class Slope(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*stack([2, 50, 2], nn.Tanh))

        def forward(self, time, state):
            return self.net(state.pow(3))

    return Case(Slope(), (torch.tensor(0.0), rand(20, 1, 2)), 2)


@entry
def e3nn_radial():
    """e3nn/e3nn e3nn/nn/_fc.py, as MACE's radial net."""

    class Scaled(nn.Module):
        def __init__(self, a, b, bends):
            super().__init__()
            self.weight, self.fan, self.bends = nn.Parameter(rand(a, b)), a, bends  # [in, out]

        def forward(self, z):
            z = z @ (self.weight / self.fan**0.5)
            return F.silu(z).mul(1.679) * 1.0 if self.bends else z

    net = nn.Sequential(*(Scaled(a, b, b == 64) for a, b in pairs([8, 64, 64, 64, 512])))
    return Case(net, (rand(N, 8),), 4, order=1)
