"""One suite for both devices. Without a GPU, `cuda` is a simulation on host memory."""

import compileall
import gc
import os
import sys
import tempfile

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("MAKEFLAGS", None)  # the tests start makes of their own, with their own jobs
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already, so idle threads must not spin
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests import ROOT, fake_cupy  # noqa: E402
from tests.devices import HAS_GPU, Device  # noqa: E402

DEVICES = {"cpu": Device("cpu"), "cuda": Device("cuda")}
TUNED = {f"{name}-tuned": Device(name, tuned=True) for name in DEVICES}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where the GPU would be simulated")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("CuPy finds no GPU")
    if not hasattr(config, "workerinput"):  # the workers share their parent's
        cache = tempfile.TemporaryDirectory(prefix="tkc-cache-")
        os.environ["TKC_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)
        compileall.compile_dir(ROOT / "tkc", quiet=2)  # for the tests' many processes, which may not write bytecode


def pytest_collection_finish():
    """Keeps the collector from walking PyTorch, JAX and the cached modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    if HAS_GPU and item.get_closest_marker("heavy"):  # the workers share one GPU, and each pool keeps its peak
        DEVICES["cuda"].xp.get_default_memory_pool().free_all_blocks()


def _use(request, device):
    if device.simulated:
        if request.node.get_closest_marker("heavy"):
            pytest.skip("too much work for the simulated GPU")
        monkeypatch = request.getfixturevalue("monkeypatch")
        monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake_cupy.driver)
    return device


@pytest.fixture(params=DEVICES)
def device(request):
    return _use(request, DEVICES[request.param])


@pytest.fixture(params=DEVICES | TUNED)
def backend(request):
    """Each device, with plain and with tuned schedules."""
    return _use(request, (DEVICES | TUNED)[request.param])


@pytest.fixture(params=TUNED)
def tuned(request):
    return _use(request, TUNED[request.param])


@pytest.fixture
def cpu():
    return DEVICES["cpu"]


@pytest.fixture(params=["cuda"])
def gpu(request):
    return _use(request, DEVICES[request.param])


@pytest.fixture(params=["cuda-tuned"])
def tuned_gpu(request):
    return _use(request, TUNED[request.param])
