"""Policies and critics."""

import torch
from torch import nn

from tests.zoo.cases import Case, N, entry, pairs, rand, stack


@entry
def cleanrl_ppo():
    """vwxyzjn/cleanrl cleanrl/ppo_continuous_action.py. The original has no forward()."""

    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Sequential(*stack([17, 64, 64, 1], nn.Tanh))
            self.mean = nn.Sequential(*stack([17, 64, 64, 6], nn.Tanh))
            self.spread = nn.Parameter(torch.zeros(1, 6))

        def forward(self, seen, done):
            policy = torch.distributions.Normal(self.mean(seen), self.spread.exp())
            return policy.log_prob(done).sum(1), self.value(seen)

    return Case(Agent(), (rand(N, 17), rand(N, 6)), 6)


@entry
def rsl_rl():
    """leggedrobotics/rsl_rl rsl_rl/modules/mlp.py; sizes: legged_gym
    envs/base/legged_robot_config.py.
    """

    class MLP(nn.Sequential):
        def forward(self, x):
            for child in self:
                x = child(x)
            return x

    shared = nn.ELU()
    return Case(MLP(*stack([235, 512, 256, 128, 12], lambda: shared)), (rand(N, 235),), 4)


@entry
def sb3_ppo():
    """DLR-RM/stable-baselines3 common/torch_layers.py (MlpExtractor), common/policies.py."""

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.pi, self.vf = (nn.Sequential(*stack([17, 64, 64], nn.Tanh, nn.Tanh)) for _ in "ab")
            self.to_action, self.to_value = nn.Linear(64, 6), nn.Linear(64, 1)

        def forward(self, seen):
            a, v = self.pi(seen), self.vf(seen)
            return self.to_action(a), self.to_value(v)

    return Case(Policy(), (rand(N, 17),), 6)


@entry
def sb3_sac():
    """DLR-RM/stable-baselines3 sac/policies.py, common/policies.py (ContinuousCritic)."""

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*stack([17, 256, 256], nn.ReLU, nn.ReLU))
            self.centre, self.spread = nn.Linear(256, 6), nn.Linear(256, 6)
            self.critics = [nn.Sequential(*stack([23, 256, 256, 1], nn.ReLU)) for _ in "ab"]
            for k, critic in enumerate(self.critics):
                self.add_module(f"q{k}", critic)

        def forward(self, seen, done):
            z, both = self.body(seen), torch.cat([seen, done], 1)
            return self.centre(z), self.spread(z).clamp(-20, 2), *(q(both) for q in self.critics)

    return Case(Policy(), (rand(N, 17), rand(N, 6)), 10)


class _Joining(nn.Sequential):
    def forward(self, *parts):
        return super().forward(torch.cat(parts, -1) if len(parts) > 1 else parts[0])


@entry
def torchrl_mlp():
    """pytorch/rl torchrl/modules/models/models.py (MLP): a Sequential that joins its arguments."""

    return Case(_Joining(*stack([23, 256, 256, 1], nn.ReLU)), (rand(N, 17), rand(N, 6)), 3)


class _Mapped(nn.Module):
    """Stacked parameters, and one body on the meta device, under vmap."""

    def __init__(self, make, count):
        super().__init__()
        stacked, _ = torch.func.stack_module_state([make() for _ in range(count)])
        self.names, self.stacked = list(stacked), nn.ParameterList(stacked.values())
        self.body = [make().to("meta")]

    def forward(self, z):
        def one(values):
            return torch.func.functional_call(
                self.body[0], dict(zip(self.names, values, strict=True)), (z,)
            )

        return torch.vmap(one, randomness="different")(list(self.stacked))


@entry
def torchrl_ensemble():
    """pytorch/rl torchrl/objectives/sac.py: the twin critics run under vmap."""

    return Case(_Mapped(lambda: _Joining(*stack([23, 256, 256, 1], nn.ReLU)), 2), (rand(N, 23),), 3)


@entry
def mbrl_pets():
    """facebookresearch/mbrl-lib mbrl/models/gaussian_mlp.py: seven members, as in MBPO."""

    class Members(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.weight = nn.Parameter(rand(7, inputs, outputs) / inputs**0.5)
            self.bias = nn.Parameter(torch.zeros(7, 1, outputs))

        def forward(self, z):
            return z @ self.weight + self.bias

    layers = [each for pair in pairs([23, *[200] * 4, 36]) for each in (Members(*pair), nn.ReLU())]
    return Case(nn.Sequential(*layers[:-1]), (rand(7, N, 23),), 5)


@entry
def bro_actor():
    """naumix/BiggerRegularizedOtimistic_Torch bro_torch.py. Its critics are 512 wide."""

    class Actor(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Linear(17, 256), nn.LayerNorm(256), nn.ReLU())
            first, second = ([nn.Linear(256, 256), nn.LayerNorm(256)] for _ in "ab")
            self.blocks = nn.ModuleList([nn.Sequential(*first, nn.ReLU(), *second)])
            self.centre, self.spread = nn.Linear(256, 6), nn.Linear(256, 6)

        def forward(self, seen):
            z = self.stem(seen)
            for block in self.blocks:
                z = z + block(z)
            return self.centre(z), torch.tanh(self.spread(z)).exp()

    return Case(Actor(), (rand(N, 17),), 5)
