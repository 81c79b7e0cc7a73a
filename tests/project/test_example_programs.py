"""The larger programs of examples/, at small sizes, against dense NumPy and PyTorch."""

import runpy
import sys

import numpy as np
import torch
from scipy.optimize import minimize

import tkc
from tests import ROOT

EXAMPLES = ROOT / "examples"


def program(monkeypatch, name, spec):
    monkeypatch.setitem(sys.modules, spec, tkc.load(EXAMPLES / f"{spec}.tk"))
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_sinkhorn_finds_a_plan_with_both_marginals(monkeypatch):
    names = program(monkeypatch, "sinkhorn", "transport")
    x, y = (cloud.double() for cloud in names["clouds"](60))
    f, g = names["solve"](x, y, 0.3, 200)
    plan = ((f[:, None] + g - torch.cdist(x, y) ** 2 / 2) / 0.3**2).exp() / 60
    torch.testing.assert_close(torch.cat([plan.sum(0), plan.sum(1)]), torch.ones(120).double())
    torch.testing.assert_close(names["destinations"](x, y, g, 0.3), plan @ y)


def test_gaussian_process_reaches_the_greatest_likelihood(monkeypatch):
    names = program(monkeypatch, "gaussian_process", "covariance")
    x, y = names["observations"](80)

    def loss(logarithms):
        length, scale, noise = np.exp(logarithms)
        covariance = scale**2 * np.exp(-((x - x.T) ** 2) / (2 * length**2)) + noise**2 * np.eye(len(x))
        return y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(covariance)[1]

    best = np.exp(minimize(loss, np.log([0.5, 1, 0.3])).x)
    np.testing.assert_allclose(names["fit"](x, y, np.eye(len(x))), best, rtol=1e-2)


def test_graph_network_beats_the_features_alone(monkeypatch):
    names = program(monkeypatch, "graph_network", "neighbours")
    _, labels, features, edges = names["graph"](600)
    layers, losses = names["train"](features, edges, np.arange(150), labels[:150], steps=100)
    assert losses[-1] < losses[0] / 2
    assert (features.argmax(1) == labels)[150:].mean() < 0.7
    assert (names["predict"](layers, features, edges).argmax(1) == labels)[150:].mean() > 0.85


def test_language_model_has_pytorchs_gradients_and_learns(monkeypatch):
    names = program(monkeypatch, "language_model", "layers")
    torch.manual_seed(0)
    model, texts = names["Model"](width=16).double().eval(), names["batches"](1, lengths=(24,), rows=4)
    torch.nn.init.normal_(model.vocabulary)
    losses = [model(ops, texts[0], 0) for ops in (names["layers"], names["TorchLayers"])]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in losses))
    assert len({model.train()(names["layers"], texts[0], step).item() for step in (0, 1, 1)}) == 2
    text = torch.tensor(list(b"A text of its own, since every edit of the manual would change the loss. " * 2))
    passages = [text[torch.randint(len(text) - 24, (4, 1)) + torch.arange(25)] for _ in range(40)]
    losses, _ = names["train"](model, names["layers"], passages)
    assert losses[-5:].mean() < losses[0] / 2


def test_waveform_inversion_finds_the_disc_and_the_bar(monkeypatch):
    names = program(monkeypatch, "waveform_inversion", "acoustics")
    arguments, truth = names["survey"](48), names["true_speed"](48)
    found, misfits = names["invert"](names["shoot"](truth, *arguments), arguments, 20)
    assert misfits[-1] < misfits[0] / 100
    assert np.linalg.norm(found - truth) < np.linalg.norm(truth - names["BACKGROUND"]) / 2


def test_channel_flow_predicts_what_more_drag_does(monkeypatch):
    names = program(monkeypatch, "channel_flow", "lattice")
    solid, box = names["channel"](16)
    _, sensitivity = names["flow_and_sensitivity"](solid, box, 200)
    change = 1e-6 * np.random.default_rng(0).random(solid.shape)
    more, less = (names["flow_and_sensitivity"](solid + sign * change, box, 200)[0][1][box].mean() for sign in (1, -1))
    np.testing.assert_allclose((sensitivity * change).sum(), (more - less) / 2, rtol=1e-5)
