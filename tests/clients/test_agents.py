"""The real classes of TorchRL and stable-baselines3, through both front ends."""

import copy
import warnings

import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE, assert_same, fused_copy, randn, results


@pytest.mark.parametrize("front_end", ["fuse", "trust", "compile"])
def test_torchrls_mlp(front_end, strict):
    modules = pytest.importorskip("torchrl.modules")
    model = modules.MLP(8, (3, 4), num_cells=[16, 16], activation_class=nn.ReLU, device=DEVICE)
    with warnings.catch_warnings(action="error", category=UserWarning):
        trust = [modules.MLP] * (front_end == "trust")
        fused = (
            fusedmlp.compile(model) if front_end == "compile" else fused_copy(model, trust=trust)
        )
    x = randn(5, 8)
    assert fused(x[:, :2], x[:, 2:]).shape == (5, 3, 4)
    assert_same(results(fused, x), results(model, x))
    assert strict == ["forward", "forward", "backward"]


@pytest.mark.exhaustive
def test_stable_baselines_ppo(strict, tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    agents = []
    for compiled in (True, False):
        agent = sb3.PPO(
            "MlpPolicy", "Pendulum-v1", n_steps=8, batch_size=8, n_epochs=2, seed=0, device=DEVICE,
            policy_kwargs={"optimizer_class": torch.optim.SGD, "net_arch": [16, 16]},
            learning_rate=0.1,
        )  # fmt: skip
        start = copy.deepcopy(agent.policy.state_dict())
        if compiled:
            agent.policy = fusedmlp.compile(agent.policy)
        agents.append(agent.learn(8))
    ours, eager = agents
    assert strict.count("backward") == 2 * 2
    assert not torch.equal(ours.policy.action_net.weight, start["action_net.weight"])
    assert_same(list(ours.policy.parameters()), list(eager.policy.parameters()))

    seen, done = randn(4, 3), randn(4, 1)
    method = fusedmlp.compile(eager.policy.evaluate_actions)
    assert str(fusedmlp.explain(method, seen, done)).startswith("6 of 6 layers fused")
    ours.save(tmp_path / "agent.zip")
    loaded = sb3.PPO.load(tmp_path / "agent.zip", device=DEVICE)
    actions = [each.predict(seen.cpu().numpy(), deterministic=True)[0] for each in (ours, loaded)]
    assert_same(*map(torch.from_numpy, actions))


@pytest.mark.exhaustive
def test_stable_baselines_sac(strict):
    sb3 = pytest.importorskip("stable_baselines3")
    policy = sb3.SAC(
        "MlpPolicy", "Pendulum-v1", buffer_size=8, device=DEVICE,
        policy_kwargs={"net_arch": [16, 16]},
    ).policy  # fmt: skip

    def actor_loss(seen):
        actions, log_probability = policy.actor.action_log_prob(seen)
        return log_probability[:, None] - torch.minimum(*policy.critic(seen, actions))

    seen, outcomes = randn(4, 3), []
    for function in (fusedmlp.compile(actor_loss), actor_loss):
        torch.manual_seed(1)
        loss = function(seen)
        outcomes.append([loss, *torch.autograd.grad(loss.sum(), list(policy.actor.parameters()))])
    assert_same(*outcomes)
    assert strict.count("forward") == strict.count("backward") == 3
    assert fusedmlp.explain(fusedmlp.compile(actor_loss), seen).fused_layers == 10
