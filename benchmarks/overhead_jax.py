"""What the default hook, rules included, adds to a small transformer's compiled step.

    python benchmarks/overhead_jax.py [--steps 100] [--batch 32]

A plain training and a hooked one take turns on one core, a step each, after the first looks are
over. The hooked one ends only when its data is written. The exit status is 1 if it adds 3%, in wall
time or in the CPU time of all threads. It also says how far the two trainings' weights differ.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

if hasattr(os, "sched_setaffinity"):  # before XLA counts the cores
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import flax.linen as nn
import jax
import numpy as np
import optax

import smhook
import smhook_jax

TARGET = 0.03
FIRST_STEPS, LENGTH, WIDTH, DEPTH, WORDS = 52, 64, 128, 2, 256


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(WORDS, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(np.arange(LENGTH))
        for _ in range(DEPTH):
            x += nn.SelfAttention(4)(nn.LayerNorm()(x), nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(WORDS)(nn.LayerNorm()(x))


def texts(count: int, batch: int) -> np.ndarray:
    """Each word is one of the eight after the word before."""
    strides = np.random.default_rng(0).integers(1, 9, (count, batch, LENGTH + 1))
    return (strides.cumsum(axis=-1) % WORDS).astype(np.int32)


class Training:
    def __init__(self, tx: Any, params: Any) -> None:
        def loss_of(params: Any, text: jax.Array) -> jax.Array:
            scores = Transformer().apply(params, text[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()

        def step(params: Any, state: Any, text: jax.Array) -> Any:
            updates, state = tx.update(jax.grad(loss_of)(params, text), state, params)
            return optax.apply_updates(params, updates), state

        self._step = jax.jit(step, donate_argnums=(0, 1))
        self.state = jax.device_put(params), jax.jit(tx.init)(params)

    def step(self, text: np.ndarray) -> None:
        self.state = jax.block_until_ready(self._step(*self.state, text))


def timed(call: Callable[..., object], *arguments: object) -> np.ndarray:
    began = time.perf_counter(), time.process_time()
    call(*arguments)
    return np.subtract((time.perf_counter(), time.process_time()), began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()
    steps = options.steps
    logging.disable(logging.WARNING)
    data = texts(FIRST_STEPS + steps, options.batch)
    params = jax.jit(Transformer().init)(jax.random.key(0), data[0, :, :-1])
    params = jax.tree.map(np.array, params)
    with tempfile.TemporaryDirectory() as folder:
        with smhook_jax.Hook(folder, strict=True) as hook:
            # The plain one is traced first, while nothing is attached.
            plain = Training(optax.adamw(1e-3), params)
            starts = [timed(plain.step, data[0]) + timed(plain.step, data[1])]
            hooked = Training(hook.wrap(optax.adamw(1e-3)), params)
            starts += [timed(hooked.step, data[0]) + timed(hooked.step, data[1])]
            times = np.zeros((2, 2))
            for number, text in enumerate(data[2:], 2):
                for side in (number % 2, 1 - number % 2):
                    times[side] += timed((plain, hooked)[side].step, text) * (number >= FIRST_STEPS)
            times[1] += timed(hook.flush)
        looks = smhook.create_trial(folder).tensor("Transformer_output_0").steps()
        findings = [each.rule for each in smhook.check(folder).findings]
    gaps = jax.tree.map(
        lambda a, b: np.abs(np.subtract(a, b)).max(), plain.state[0], hooked.state[0]
    )
    wall, cpu = (times[1] / times[0] - 1).tolist()
    is_missed = max(wall, cpu) >= TARGET or bool(findings)
    print(
        f"step {1e3 * times[0, 1] / steps:.1f} ms; added: {wall:+.1%} of wall time, "
        f"{cpu:+.1%} of CPU time; target {TARGET:.0%}{', missed' * is_missed}\n"
        f"looks: {sum(x >= FIRST_STEPS for x in looks)} in {steps} steps\n"
        f"compiling: {starts[0][1]:.1f} s plain, {starts[1][1]:.1f} s hooked; "
        f"findings: {findings}; weights differ by up to {max(jax.tree.leaves(gaps)):.2g}"
    )
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
