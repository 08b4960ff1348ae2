"""stable-baselines3's algorithms on gymnasium's environments."""

from collections import defaultdict

import gymnasium
import numpy as np
from ledger import Training, main, program
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise


class History(Logger):
    """Every value that the algorithm logs."""

    def __init__(self):
        super().__init__(None, [])
        self.of = defaultdict(list)

    def record(self, key, value, exclude=None):
        self.of[key.removeprefix("train/")].append(value)


def learn(agent, timesteps, gain):
    """Returns the log, once the return of an episode has risen by `gain`."""
    agent.set_logger(history := History())
    agent.learn(timesteps)
    returns = agent.get_env().env_method("get_episode_rewards")[0]
    first, last = np.mean(returns[:5]), np.mean(returns[-5:])
    assert last > first + gain, (first, last)
    training = Training()
    training.finish(agent.policy)
    return training, history.of


def short_pendulum():
    """It starts near the top, where balancing is learnt in some hundred updates."""

    class NearTheTop(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed, options={"x_init": 0.2, "y_init": 0.2})

    return NearTheTop(gymnasium.make("Pendulum-v1", max_episode_steps=25))


@program
def sb3_ppo():
    """PPO on CartPole."""
    agent = PPO("MlpPolicy", make_vec_env("CartPole-v1", 4, 0), 1e-3, 128, n_epochs=4, seed=0)
    training, log = learn(agent, 5120, gain=25)
    for loss in log["loss"]:  # only that of each rollout's last minibatch is logged
        for _ in range(agent.n_epochs * agent.n_envs * agent.n_steps // agent.batch_size - 1):
            training.step()
        training.step(loss)


@program
def sb3_a2c():
    """A2C on CartPole."""
    agent = A2C("MlpPolicy", make_vec_env("CartPole-v1", 8, 0), seed=0)
    training, log = learn(agent, 12000, gain=25)
    for policy, value in zip(log["policy_loss"], log["value_loss"], strict=True):
        training.step(policy, agent.vf_coef * value)


@program
def sb3_dqn():
    """DQN on CartPole, with a target network."""
    settings = {"buffer_size": 10_000, "target_update_interval": 100, "exploration_fraction": 0.3}
    agent = DQN("MlpPolicy", "CartPole-v1", 2e-3, batch_size=64, seed=0, **settings)
    training, log = learn(agent, 5000, gain=25)
    for loss in log["loss"]:
        training.step(loss)


OFF_POLICY = {"buffer_size": 1000, "batch_size": 64, "gamma": 0.9, "tau": 0.05, "seed": 0}


@program(misses="losses")
def sb3_sac():
    """SAC on Pendulum: three optimizers in a step."""
    small = {"net_arch": [64, 64]}
    agent = SAC("MlpPolicy", short_pendulum(), 3e-3, policy_kwargs=small, **OFF_POLICY)
    training, log = learn(agent, 700, gain=20)
    for losses in zip(log["ent_coef_loss"], log["critic_loss"], log["actor_loss"], strict=True):
        training.step(*losses)


@program
def sb3_td3():
    """TD3 on Pendulum: the actor learns on every second step."""
    noise, small = NormalActionNoise(np.zeros(1), np.full(1, 0.1)), {"net_arch": [64, 64]}
    agent = TD3(
        "MlpPolicy", short_pendulum(), 3e-3, action_noise=noise, policy_kwargs=small, **OFF_POLICY
    )
    training, log = learn(agent, 800, gain=20)
    for count, critic in enumerate(log["critic_loss"], 1):
        training.step(critic, 0 if count % 2 else log["actor_loss"][count // 2 - 1])


if __name__ == "__main__":
    main()
