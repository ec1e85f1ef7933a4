"""Whole training runs with the kernels forced on."""

import pytest
import torch
from torch import nn

import fusedmlp
from tests.support import DEVICE, assert_same, fused_copy, network, randn, run_python


@pytest.mark.exhaustive
def test_stable_baselines_dqn(tmp_path, strict):
    sb3 = pytest.importorskip("stable_baselines3")
    agents = []
    for fused in (True, False):
        agent = sb3.DQN(
            "MlpPolicy", "CartPole-v1", learning_starts=32, train_freq=8, target_update_interval=32,
            exploration_final_eps=0.9, buffer_size=200, seed=0, device=DEVICE,
        )  # fmt: skip
        start = agent.q_net_target.q_net[0].weight.clone()
        if fused:
            fusedmlp.fuse(agent.policy)
        agents.append(agent.learn(80))
    ours, eager = agents
    assert strict.count("backward") == 6
    assert not torch.equal(ours.q_net_target.q_net[0].weight, start)
    assert_same(list(ours.policy.parameters()), list(eager.policy.parameters()))

    ours.save(tmp_path / "agent.zip")
    script = """if True:
        import sys, stable_baselines3, torch
        sys.modules["fusedmlp"] = None
        agent = stable_baselines3.DQN.load("agent.zip", device="cpu")
        print(*agent.q_net(torch.ones(1, 4))[0].tolist())
    """
    loaded = torch.tensor([float(each) for each in run_python("-c", script, cwd=tmp_path).split()])
    assert_same(loaded, ours.q_net(torch.ones(1, 4, device=DEVICE))[0].cpu())


@pytest.mark.newest_only
@pytest.mark.exhaustive
def test_a_deep_network_follows_eagers_loss_curve(strict):
    torch.manual_seed(1)
    fused = fusedmlp.FusedMLP([2, *[32] * 16, 1], init="looks_linear", device=DEVICE)
    eager = fusedmlp.unfuse(fused_copy(fused))
    x = torch.rand(32, 2, device=DEVICE) * 2 - 1
    target, curves = x.sum(1, keepdim=True).exp(), []
    for model in (fused, eager):
        optimizer, losses = torch.optim.SGD(model.parameters(), 2e-3, momentum=0.5), []
        for _ in range(15):
            optimizer.zero_grad()
            losses.append((model(x) - target).square().mean())
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    assert_same(*curves)
    assert curves[0][-1] < 0.5 * curves[0][0] and strict == ["forward", "backward"] * 15


def test_a_signed_distance_fit_with_an_eikonal_loss(strict):
    eager = network((3, 32, 32, 32, 1), lambda: nn.Softplus(beta=100))
    fused, points, gradients = fused_copy(eager), randn(48, 3), []
    for model in (fused, eager):
        optimizer, found = torch.optim.SGD(model.parameters(), 1e-3), []
        for _ in range(2):
            x = points.clone().requires_grad_()
            distance = model(x)
            (normal,) = torch.autograd.grad(distance.sum(), x, create_graph=True)
            sphere = (distance[:, 0] - (points.norm(dim=1) - 1)).square().mean()
            optimizer.zero_grad()
            (sphere + 0.1 * (normal.norm(dim=1) - 1).square().mean()).backward()
            found += [each.grad.clone() for each in model.parameters()]
            optimizer.step()
        gradients.append(found)
    assert_same(*gradients)
    assert strict == ["forward", *["derivative"] * 3] * 2
