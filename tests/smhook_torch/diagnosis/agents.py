"""Losses that move, and supervised ones that look like them."""

import copy

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F


def mlp(outputs=4, width=16):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, outputs))


def states(rows=32):
    return torch.randn(rows, 8)


def payout(x, action):
    return (action == x[..., :4].argmax(-1)).float()


def noise(rows=32):
    return torch.randn(rows, 4)


def refresh(target, net, share=1.0):
    for old, new in zip(target.parameters(), net.parameters(), strict=True):
        old.data.lerp_(new.data, share)


# Each takes the network, and returns the loss as a function of the step.


def episodes(net, baseline=True, generator=None):
    def loss(step):
        likelihoods = []
        for _ in range(5 + step % 3):
            policy = Categorical(net(states(1)).softmax(-1))
            action = torch.tensor([generator.integers(4)]) if generator else policy.sample()
            likelihoods.append(policy.log_prob(action))
        returns = torch.linspace(len(likelihoods), 1, len(likelihoods))
        returns -= returns.mean() * baseline
        return torch.cat([-x * y for x, y in zip(likelihoods, returns, strict=True)]).sum()

    return loss


def episodes_without_baseline(net):
    return episodes(net, baseline=False, generator=np.random.default_rng(0))


def bandit(net):
    def loss(step):
        scores = net(x := states())
        action = torch.multinomial(scores.softmax(1), 1)[:, 0]
        return (F.cross_entropy(scores, action, reduction="none") * payout(x, action)).mean()

    return loss


def gaussian_policy(net):
    def loss(step):
        policy = Normal(net(x := states()), 0.5)
        reward = -(((action := policy.sample()) - x[:, :4]) ** 2).sum(1)
        return -(policy.log_prob(action).sum(1) * (reward - reward.mean())).mean()

    return loss


def clipped_ratio(net):
    rollout = []

    def loss(step):
        if step % 4 == 0:
            with torch.no_grad():
                policy = Categorical(logits=net(x := states()))
                action = policy.sample()
            rollout[:] = x, action, policy.log_prob(action), payout(x, action) - 0.3
        x, action, before, gain = rollout
        ratio = (Categorical(logits=net(x)).log_prob(action) - before).exp()
        return -torch.min(gain * ratio, gain * ratio.clamp(0.8, 1.2)).mean()

    return loss


def best_of_its_own_choices(net):
    def loss(step):
        x = states(6)
        with torch.no_grad():
            actions = torch.stack([Categorical(logits=net(each)).sample() for each in x])
        return F.cross_entropy(net(x), actions)

    return loss


def q_learning(net, target=None, every=1000, share=1.0):
    target = target or copy.deepcopy(net)

    def loss(step):
        if step % every == every - 1:
            refresh(target, net, share)
        with torch.no_grad():
            goal = 1 + 0.9 * target(states()).amax(1)
        return F.smooth_l1_loss(net(states())[:, 0], goal)

    return loss


def soft_target(net):
    return q_learning(net, mlp(), every=1, share=0.01)


def own_next_values(net):
    return lambda step: (net(states())[:, 0] - 1 - net(states()).amax(1).detach()).pow(2).mean()


def averaged_teacher(net):
    teacher = copy.deepcopy(net).requires_grad_(False)

    def loss(step):
        refresh(teacher, net, 0.01)
        x = states()
        return -F.cosine_similarity(net(x), teacher(x)).mean()

    return loss


def growing_sum(net):
    return lambda step: F.mse_loss(net(states(4 + step)), noise(4 + step), reduction="sum")


# These have nothing to learn, and that must be said.


def frozen_teacher(net):
    teacher = mlp(width=32)

    def loss(step):
        with torch.no_grad():
            goal = teacher(states()) + noise()
        return F.mse_loss(net(states()), goal)

    return loss


def frozen_reference(net):
    reference = copy.deepcopy(net)

    def loss(step):
        with torch.no_grad():
            before = reference(x := states())
        return -F.logsigmoid(((net(x) - before) * noise()).sum(1)).mean()

    return loss


def sampled_latents(net):
    def loss(step):
        mean, log_std = net(states()).chunk(2, 1)
        z = mean + torch.randn_like(mean) * log_std.exp()
        divergence = Normal(mean, log_std.exp()).log_prob(z) - Normal(0, 1).log_prob(z)
        return F.mse_loss(0.01 * z, noise()[:, :2]) + 0.01 * divergence.mean()

    return loss


def weighted_denoising(net):
    average = copy.deepcopy(net)

    def loss(step):
        refresh(average, net, 0.1)
        if step % 4 == 0:
            with torch.no_grad():
                average(states())
        goal, weight = noise(), 1 + 0.2 * torch.rand(32)
        return (((net(states()) - goal) ** 2).mean(1) * weight).mean()

    return loss


def masked_sequences(net):
    def loss(step):
        labels, masks = torch.randint(4, (4, 32)), torch.rand(4, 32) < 0.9
        terms = [F.cross_entropy(net(states()), each, reduction="none") for each in labels]
        return (torch.stack(terms) * masks).sum() / masks.sum()

    return loss


def validated(net, inputs=None, is_regression=True):
    held_out = states()

    def loss(step):
        with torch.no_grad():
            net(inputs() if inputs else held_out)
        scores = net(states())
        if is_regression:
            return F.mse_loss(scores, noise())
        return F.cross_entropy(scores, torch.randint(4, (32,)))

    return loss


def validated_on_more(net):
    return validated(net, lambda: states(100))


def validated_on_new_batches(net):
    return validated(net, states, is_regression=False)


def scored_on_its_own_batch(net):
    def loss(step):
        x = states()
        with torch.no_grad():
            net(x)
        return F.mse_loss(net(x), noise())

    return loss


def wrong_sign(net):
    def loss(step):
        x, weights = states(), 1 + torch.rand(32)
        terms = F.cross_entropy(net(x), x[:, :4].argmax(1), reduction="none")
        return (terms * -weights).mean()

    return loss
