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


def torchrl_sac_update(front_end):
    """The losses and gradients, and the shapes that PyTorch multiplied."""
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import SACLoss, SoftUpdate

    torch.manual_seed(0)
    body = nn.Sequential(MLP(3, 4, num_cells=[12]), NormalParamExtractor())
    policy = TensorDictModule(body, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(policy, ["loc", "scale"], distribution_class=TanhNormal)
    critic = front_end(MLP(5, 1, num_cells=[16, 16], activation_class=nn.ReLU))
    loss = SACLoss(actor, ValueOperator(critic, ["observation", "action"]), target_entropy=-2.0)
    SoftUpdate(loss.to(DEVICE), tau=0.1)
    done = torch.zeros(6, 1, dtype=torch.bool, device=DEVICE)
    after = {"observation": randn(6, 3), "reward": randn(6, 1), "done": done, "terminated": done}
    batch = TensorDict(
        {"observation": randn(6, 3), "action": randn(6, 2).tanh(), "next": after}, [6]
    )

    def update():
        losses = [each for name, each in loss(batch.clone()).items() if name.startswith("loss")]
        leaves = [each for each in loss.parameters() if each.requires_grad]
        return [*losses, *torch.autograd.grad(sum(losses), leaves)]

    update()
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
        found = update()
    products = [each for each in profile.events() if each.name.endswith("mm")]
    return found, [set().union(*each.input_shapes) for each in products]


@pytest.mark.parametrize("front_end", [fusedmlp.fuse, fusedmlp.compile])
def test_torchrls_sac_leaves_no_product_of_its_critics(front_end, kernels, unchecked):
    pytest.importorskip("torchrl")
    (ours, left), (eager, products) = map(torchrl_sac_update, (front_end, lambda each: each))
    assert_same(ours, eager)
    assert sum(16 in each for each in products) >= 17 and not any(16 in each for each in left)
    assert kernels.count("forward") == 2 * 3 and kernels.count("backward") == 2 * 2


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
    # The policy stores and validates a distribution between its trunks and their last layers.
    assert strict.count("backward") == 4 * 2
    assert not torch.equal(ours.policy.action_net.weight, start["action_net.weight"])
    assert_same(list(ours.policy.parameters()), list(eager.policy.parameters()))

    seen, done = randn(4, 3), randn(4, 1)
    method = fusedmlp.compile(eager.policy.evaluate_actions)
    assert str(fusedmlp.explain(method, seen, done)).startswith("6 of 6 layers fused")
    ours.save(tmp_path / "agent.zip")
    loaded = sb3.PPO.load(tmp_path / "agent.zip", device=DEVICE)
    actions = [each.predict(seen.cpu().numpy(), deterministic=True)[0] for each in (ours, loaded)]
    assert_same(*map(torch.from_numpy, actions))


def sac_after_training(compiled, width, steps):
    """Its weights before and after, and the products that PyTorch ran in the last step."""
    import stable_baselines3 as sb3

    agent = sb3.SAC(
        "MlpPolicy", "Pendulum-v1", buffer_size=64, batch_size=32, seed=0, device="cpu",
        policy_kwargs={"optimizer_class": torch.optim.SGD, "net_arch": [width, width]},
        learning_rate=0.01, learning_starts=64,
    ).learn(64)  # fmt: skip
    start = copy.deepcopy(list(agent.policy.parameters()))
    if compiled:
        fusedmlp.compile(agent.policy, inplace=True)
    agent.train(steps - 1, 32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        agent.train(1, 32)
    products = sum(each.name in ("aten::mm", "aten::addmm") for each in profile.events())
    return start, [each.detach() for each in agent.policy.parameters()], products


@pytest.mark.exhaustive
@pytest.mark.newest_only
def test_stable_baselines_sac_trains_on_compiled_kernels(emulate):
    pytest.importorskip("stable_baselines3")
    _, ours, left = emulate(89, sac_after_training, True, 32, 10)
    start, eager, products = sac_after_training(False, 32, 10)
    assert left == 0 and products > 40
    assert not any(map(torch.equal, start, eager))
    assert_same(ours, eager)
