"""What is installed, what is missing, and the command that adds it."""

from __future__ import annotations

import platform
import subprocess
import sys
from importlib import metadata
from typing import NamedTuple

from tkc.version import __version__

_REQUIRED = ("lark", "jinja2", "numpy", "numba", "llvmlite", "scipy")
_PROBE_SECONDS = 60
_DRIVER = """
import ctypes, sys
driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
version, count = ctypes.c_int(), ctypes.c_int()
if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)) or driver.cuDeviceGetCount(ctypes.byref(count)):
    sys.exit("the driver finds no GPU")
print(f"CUDA {version.value // 1000}.{version.value % 1000 // 10}, GPUs: {count.value}")
"""
_CPU = "import llvmlite.binding as llvm, numba, scipy.linalg; print('for', llvm.get_host_cpu_name())"
_GPU = "import cupy; cupy.empty(1); print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode())"
_CUBLAS = "from cuda.pathfinder import load_nvidia_dynamic_lib as load; print(load('cublas').abs_path)"


class _Finding(NamedTuple):
    subject: str
    is_good: bool
    detail: str
    remedy: str = ""


def diagnose() -> tuple[str, bool]:
    """The report, and whether kernels can be compiled and run on the CPU."""
    core = [_package(name, f"pip install {name}") for name in _REQUIRED]
    if all(finding.is_good for finding in core):
        core.append(_probe("CPU kernels", _CPU, "pip install --upgrade numba numpy scipy"))
    driver = _probe("NVIDIA driver", _DRIVER, "only GPU calls need it: install NVIDIA's driver")
    extra = _install_extra("cuda12" if driver.detail.startswith("CUDA 12") else "cuda13")
    gpu = [driver, _package("cupy", extra, "cupy-cuda13x", "cupy-cuda12x"), _package("numba-cuda", extra)]
    if all(finding.is_good for finding in gpu):
        gpu.append(_probe("GPU kernels", _GPU, f"keep one CuPy, the one for this driver: {extra}"))
        gpu.append(_probe("cuBLAS", _CUBLAS, extra))
    frameworks = [_package(name, _install_extra(name)) for name in ("torch", "jax", "dask")]

    lines = [f"tkc {__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}"]
    for title, findings in (("Required", core), ("For the GPU", gpu), ("Frameworks (optional)", frameworks)):
        lines += ["", title]
        for subject, is_good, detail, remedy in findings:
            lines.append(f"  {'ok' if is_good else 'missing':8} {subject:14} {detail if is_good else remedy}")
            lines += [f"{'':26}({detail})"] if detail and not is_good else []
    return "\n".join(lines), all(finding.is_good for finding in core)


def _install_extra(extra: str) -> str:
    """On PyPI the name tkc belongs to another project."""
    return f'pip install ".[{extra}]" in a clone of tkc'


def _package(name: str, remedy: str, *other_names: str) -> _Finding:
    for distribution in (name, *other_names):
        try:
            return _Finding(name, True, metadata.version(distribution))
        except metadata.PackageNotFoundError:
            continue
    return _Finding(name, False, "", remedy)


def _probe(subject: str, program: str, remedy: str) -> _Finding:
    """In a process of its own, since a broken library may crash or hang."""
    try:
        command = [sys.executable, "-P", "-c", program]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return _Finding(subject, False, f"no answer in {_PROBE_SECONDS} s", remedy)
    said = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return _Finding(subject, done.returncode == 0, said[-1] if said else f"exit status {done.returncode}", remedy)
