"""Calls appear in profilers under their kernels' names."""

import numpy as np
import pytest

import tkc

SPEC = "kernel pick(t: real[N], at: int[M]) -> y:\n    y = sum[i](t[at[i]]**3)\n"


def test_pytorchs_profiler_names_the_value_and_each_derivative():
    torch = pytest.importorskip("torch")
    pick, t, at = tkc.load(SPEC, order=2).pick, torch.ones(3, requires_grad=True), torch.tensor([0, 2])
    pick(t, at)  # a call that is warm already must be seen too
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        [gradient] = torch.autograd.grad(pick(t, at), t, create_graph=True)
        gradient.sum().backward()
        pick.jvp((t.detach(), at), (t.detach(), None), check=False)
    names = [event.name for event in profile.events() if event.name.startswith("tkc::")]
    assert list(dict.fromkeys(names)) == [f"tkc::pick{end}" for end in ("", ".backward", ".backward.backward", ".jvp")]


@pytest.mark.parametrize("tool", ["", "absent.so"])
def test_a_gpu_call_is_an_nvtx_range_only_under_a_tool(gpu, monkeypatch, tool):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", tool)
    events, cupy = [], gpu.xp
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePush", events.append)
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePop", lambda: events.append("end"))
    pick = gpu.prepare(tkc.load(SPEC)).pick
    pick.grad(cupy.asarray(np.ones(3)), cupy.asarray(np.array([0, 2])))
    with pytest.raises(IndexError):
        pick(cupy.asarray(np.ones(3)), cupy.asarray(np.array([0, 3])))
    assert events == ["tkc::pick", "end", "tkc::pick.backward", "end", "tkc::pick", "end"] * bool(tool)
