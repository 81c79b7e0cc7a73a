"""Modules in the form that users get, with the runtime inside, and new processes to run them in."""

import os
import subprocess
import sys
import textwrap
from functools import cache

import tkc
from tests import api_kernels
from tests.devices import change_targets
from tkc.compiler import as_module

TWICE = "kernel twice(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n"
WITHOUT_TKC = "import sys; sys.modules.update(dict.fromkeys(['tkc', 'lark']))\n"  # importing these now fails


def embedded(spec, **options):
    """As `tkc.load`, which uses the installed runtime in place of the one that a module carries."""
    return as_module(tkc.compile_source(spec, **options))


@cache
def api_module(order):
    return embedded(api_kernels.SPEC, order=order)


def run_python(script, folder, prelude="", **variables):
    """What the script prints."""
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def record_launches(module):
    """A list that gains the step and the stream of each launch, by the plans that the module makes from now on."""
    launches = []

    def record(target):
        usual_load = target.load

        def load(step, *rest):
            run = usual_load(step, *rest)
            return lambda stream, *arguments: launches.append((step, stream)) or run(stream, *arguments)

        target.load = load

    change_targets(module, record)
    return launches


def tasks_of(kernel):
    """Those that the kernel has been called for, oldest first."""
    return [call.bound.task for call in kernel.declaration.warm_calls.values()]
