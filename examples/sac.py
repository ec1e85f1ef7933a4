"""Train stable-baselines3's SAC on Pendulum. One line fuses its actor, critics and targets.

    pip install stable-baselines3
    python examples/sac.py [--steps 6000] [--width 256]

Without a GPU it trains on PyTorch's path, and the plan that it prints is for an RTX 40.
"""

import argparse

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy

import fusedmlp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--width", type=int, default=256)
    given = parser.parse_args()
    shape = {"net_arch": [given.width] * 2}
    agent = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, policy_kwargs=shape, seed=0)

    fusedmlp.compile(agent.policy, inplace=True)

    def values(seen: torch.Tensor) -> object:
        return agent.critic(seen, agent.actor(seen))

    seen = torch.zeros(agent.batch_size, 3, device=agent.device)
    print(fusedmlp.explain(values, seen, gpu=None if seen.is_cuda else "sm_89"))
    for steps in (0, given.steps):
        agent.learn(steps)
        reward, _ = evaluate_policy(agent, agent.get_env(), n_eval_episodes=5)
        print(f"after {steps:,} steps: a mean reward of {reward:.0f}")


if __name__ == "__main__":
    main()
