"""What the examples share: a mesh of 8 devices, and a training loop."""

import jax
import optax

import jdist


def eight_devices(**sizes):
    """Real accelerators if there are any, and otherwise simulated CPU devices."""
    jax.config.update("jax_num_cpu_devices", 8)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes))


def train(loss, params, *batch, steps=30, rate=1e-2):
    """Fits `params` to one batch with Adam, and returns the losses."""
    optimizer = optax.adam(rate)

    @jdist.spmdize
    def step(params, state, batch):
        value, grads = jdist.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    state, losses = optimizer.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state, batch)
        losses.append(float(value))
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} in {steps} steps\n{jdist.explain(step, params, state, batch)}")
    return losses
