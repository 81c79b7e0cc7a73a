"""Trains a small language model on tkc's manual, with tkc's layers and with PyTorch's. Run `make language_model`."""

import copy
import time
from pathlib import Path

import layers
import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn import functional

HEADS, WINDOW, LENGTHS = 2, 16, range(33, 97)


class TorchLayers:
    """The kernels of layers.tk, as one would write them in PyTorch."""

    @staticmethod
    def rmsnorm(x, gain):
        return functional.rms_norm(x, gain.shape, gain, eps=1e-6)

    @staticmethod
    def add_dropped(x, update, rate, seed):
        return x + functional.dropout(update, rate)

    @staticmethod
    def window_attention(qkv, slope, window):
        q, k, v = qkv.transpose(1, 3).unbind(2)
        time = torch.arange(qkv.shape[1], device=qkv.device)
        age = time[:, None] - time
        bias = (-slope[:, None, None] * age).masked_fill((age < 0) | (age >= window), -torch.inf)
        return functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)

    @staticmethod
    def state_space(u, step, gate):
        states = [torch.zeros_like(u[:, 0])]
        for now, weight in zip(u.unbind(1), step.sigmoid().unbind(1), strict=True):
            states.append(torch.lerp(states[-1], now, weight))
        return torch.stack(states[1:], 1) * functional.silu(gate)

    @staticmethod
    def token_loss(x, vocabulary, token):
        return functional.cross_entropy((x @ vocabulary.T).flatten(0, 1), token.flatten())


class Model(nn.Module):
    """A state-space layer, windowed attention and a hidden layer, over bytes."""

    def __init__(self, width=64, rate=0.05):
        super().__init__()
        self.rate = rate
        self.embedding = nn.Embedding(128, width)
        self.gains = nn.ParameterList(torch.ones(width) for _ in range(4))
        self.into = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(3))
        self.back = nn.ModuleList(nn.Linear(inner, width) for inner in (width, width, 3 * width))
        self.vocabulary = nn.Parameter(torch.zeros(128, width))
        self.register_buffer("slope", 0.25 ** torch.arange(1.0, HEADS + 1))

    def forward(self, ops, text, step):
        """The loss of predicting each next byte. `ops` has the layers, and `step` seeds the dropout."""
        mixers = (
            lambda z: ops.state_space(*z.chunk(3, -1)),
            lambda z: ops.window_attention(z.unflatten(-1, (3, HEADS, -1)), self.slope, WINDOW).flatten(-2),
            functional.gelu,
        )
        x = self.embedding(text[:, :-1])
        for n, mix in enumerate(mixers):
            update = self.back[n](mix(self.into[n](ops.rmsnorm(x, self.gains[n]))))
            x = ops.add_dropped(x, update, self.rate if self.training else 0.0, len(mixers) * step + n)
        return ops.token_loss(ops.rmsnorm(x, self.gains[-1]), self.vocabulary, text[:, 1:])


def batches(count, lengths=LENGTHS, rows=16):
    """Passages of the manual. Each batch has a length of its own."""
    pages = sorted((Path(__file__).resolve().parent.parent / "docs").glob("*.md"))
    text = torch.tensor(list("".join(page.read_text("utf-8") for page in pages).encode("ascii", "replace")))
    chosen = torch.randint(len(lengths), (count,))
    return [text[torch.randint(len(text) - lengths[n], (rows, 1)) + torch.arange(lengths[n] + 1)] for n in chosen]


def train(model, ops, texts):
    """The loss and the seconds of each step."""
    optimizer, losses, seconds = torch.optim.AdamW(model.parameters(), 1e-2), [], []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(texts))
    for step, text in enumerate(texts):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(ops, text, step)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return torch.tensor(losses), torch.tensor(seconds)


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, texts = Model().to(device), [text.to(device) for text in batches(600)]
    figure, axis = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for name, ops, line in (("tkc", layers, "-"), ("PyTorch", TorchLayers, "--")):
        losses, seconds = train(copy.deepcopy(model), ops, texts)
        print(f"{name}: loss {losses[-50:].mean():.3f}, {1e3 * seconds.median():.1f} ms a step, {seconds.sum():.0f} s")
        axis.plot(range(5, len(texts), 10), losses.view(-1, 10).mean(1), line, label=name)
    axis.set(xlabel="step", ylabel="loss, in nats a byte")
    axis.legend()
    figure.savefig("language_model.png", dpi=64)
