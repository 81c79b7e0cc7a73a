"""Trains a graph attention network in JAX to label nodes whose own features are noisy. Run `make graph_network`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from neighbours import attend
from scipy.spatial import KDTree

CLASSES = 3


def graph(count):
    """Points in a pinwheel of three classes, each linked to its nearest neighbours."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (count, 2))
    turn = (np.arctan2(*points.T) + 2 * np.hypot(*points.T)) / (2 * np.pi)
    labels = (turn % 1 * CLASSES).astype(int)
    features = np.eye(CLASSES)[labels] + rng.standard_normal((count, CLASSES))
    src = KDTree(points).query(points, 8)[1].ravel()
    return points, labels, jnp.asarray(features), (jnp.asarray(src), jnp.arange(count).repeat(8))


def predict(layers, h, edges):
    for number, layer in enumerate(layers):
        h = (jnp.tanh(h) if number else h) @ layer["weights"] + layer["bias"]
        h = attend(h, h @ layer["key"], h @ layer["query"], *edges)
    return h


def train(features, edges, known, labels, steps=200):
    """Gradient descent on the `known` nodes. Returns the layers, and the loss at each step."""
    rng, widths = np.random.default_rng(1), (CLASSES, 16, 16, CLASSES)
    layers = [
        {"weights": rng.standard_normal((a, b)) / a**0.5} | dict.fromkeys(("bias", "key", "query"), np.zeros(b))
        for a, b in zip(widths, widths[1:], strict=False)
    ]

    def loss(layers):
        return -jax.nn.log_softmax(predict(layers, features, edges))[known, labels].mean()

    def step(layers, _):
        value, gradients = jax.value_and_grad(loss)(layers)
        return jax.tree.map(lambda parameter, gradient: parameter - 0.3 * gradient, layers, gradients), value

    return jax.lax.scan(step, jax.tree.map(jnp.asarray, layers), length=steps)


if __name__ == "__main__":
    points, labels, features, edges = graph(3_000)
    known = np.arange(300)
    layers, losses = train(features, edges, known, labels[known])
    guesses = {"features alone": features.argmax(1), "graph network": predict(layers, features, edges).argmax(1)}

    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
    for axis, (name, guess) in zip(axes, guesses.items(), strict=False):
        title = f"{name}: {(guess == labels)[len(known) :].mean():.0%} right"
        print(title)
        axis.scatter(*points.T, s=9, c=np.array(["C0", "C1", "C2"])[guess], linewidths=0)
        axis.set(title=title, xticks=[], yticks=[])
    axes[2].plot(losses)
    axes[2].set(title="training loss", xlabel="step", ylim=0)
    figure.savefig("graph_network.png", dpi=60)
