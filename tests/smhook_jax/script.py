"""An Optax script. Given a port, a rank and a folder, it is one of two processes with a hook.

Any further arguments are the ranks that do not use theirs.
"""

import sys

import jax
import numpy as np
import optax

rng = np.random.default_rng(0)
X, W = rng.normal(size=(8, 4)).astype("float32"), rng.normal(size=(4, 4)).astype("float32")


def train(tx, spread=jax.device_put):
    average = optax.ema(0.9)

    @jax.jit
    def step(w, state, averaged, x):
        updates, state = tx.update(jax.grad(lambda w: ((x @ w["w"]) ** 2).mean())(w), state)
        w = optax.apply_updates(w, updates)
        return w, state, average.update(w, averaged)[1]

    w, x = {"w": spread(W)}, spread(X)
    state, averaged = tx.init(w), average.init(w)
    for _ in range(12):
        w, state, averaged = step(w, state, averaged, x)


if __name__ == "__main__" and len(sys.argv) == 1:
    train(optax.chain(optax.clip(100.0), optax.sgd(0.1)))
elif __name__ == "__main__":
    import smhook_jax

    port, rank, out_dir, *lacking = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))
    if lacking:
        smhook_jax.steps._PATIENCE_MS = 500
    with smhook_jax.Hook(out_dir, strict=True) as hook:
        train(
            optax.sgd(0.1) if rank in lacking else hook.wrap(optax.sgd(0.1)),
            lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__),
        )
