"""DTensors in two processes over gloo, against the same call on whole NumPy arrays."""

import os
import socket
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import tkc
from tests.shard_cases import CASES, SPEC, as_tuple, assert_same, unsharded


def whole(tensors):
    return [tensor.full_tensor().detach().resolve_conj().numpy() for tensor in tensors]


def sharded(mesh, arguments, *axes):
    def place(array):
        placements = [Shard(axis % array.ndim) for axis in axes]
        return distribute_tensor(torch.tensor(array), mesh, placements).requires_grad_(array.dtype.kind in "fc")

    return [place(one) if isinstance(one, np.ndarray) else one for one in arguments]


def check(kernel, arguments, tensors, name):
    expected, cotangents, gradients = unsharded(kernel, arguments)
    results = as_tuple(kernel(*tensors))
    assert_same(whole(results), expected, name)
    pairs = [(r.full_tensor(), torch.tensor(c)) for r, c in zip(results, cotangents, strict=True) if c is not None]
    leaves = [one for one in tensors if getattr(one, "requires_grad", False)]
    outputs, weights = zip(*pairs, strict=True)
    assert_same(whole(torch.autograd.grad(outputs, leaves, weights)), gradients, name)
    with torch.no_grad():
        assert_same(whole(kernel.vjp(*tensors)[1](*cotangents)), gradients, name)


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    ops, mesh = tkc.load(SPEC), init_device_mesh("cpu", (2,))
    for name, arguments in CASES.items():
        for axis in (0, -1):
            check(getattr(ops, name), arguments, sharded(mesh, arguments, axis), f"{name}, axis {axis}")

    x, y, v = CASES["gauss"]
    assert ops.gauss(*sharded(mesh, [x], 0), y, v).placements == (Shard(0),)
    assert ops.gauss(x, *sharded(mesh, [y, v], 0)).placements == (Partial(),)
    assert ops.gauss(*sharded(mesh, [x, y], 1), v).placements == (Replicate(),)
    w, x, b = CASES["affine"]
    assert_same(whole([ops.affine(*sharded(mesh, [w], 1), x, b)]), [np.tanh(w @ x + b[:, None])])
    with pytest.raises(TypeError, match="do not mix"):
        ops.affine(*sharded(mesh, [w], 1), torch.tensor(x), b)

    grid = init_device_mesh("cpu", (1, 2))
    for name in ("chamfer", "softmax"):
        check(getattr(ops, name), CASES[name], sharded(grid, CASES[name], 0, -1), f"{name}, on a grid")
    dist.destroy_process_group()


def test_two_processes(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
