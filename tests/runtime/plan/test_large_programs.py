"""Random programs at real sizes and with the real thresholds, against plain loops in double precision.

A long run, which prints its progress and how often each pass fired:
`python -m tests.runtime.plan.test_large_programs 10000 [--device cuda [--dry-run]] [--jobs 16] [--aim [PASS ...]]`
"""

import argparse
import faulthandler
import gc
import io
import multiprocessing
import os
import sys
import threading
import time
import traceback
import warnings
from collections import Counter, namedtuple
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from functools import partial
from importlib import import_module
from unittest import mock

import numpy as np
import pytest

import tkc
from tests.allowed_rounding import rounded_factors
from tests.devices import Device
from tests.large_aims import AIMS
from tests.large_contest import Contest
from tests.large_reference import OPTIONAL, without_passes
from tests.targets import IdleGpu
from tkc.runtime.debug import COMPILE_TIME_SWITCHES

# No plan lists the CPU's passes on routines, so each is counted by the function that does its rewrite.
ROUTINE_REWRITES = {"unmask_interiors": "unmasked", "share_rows": "read_as_rows", "join_calls": "as_one_call"}
NUMBA_EVERY = 50  # it takes several times as long as all the rest
PTX_EVERY = 5  # of the programs in a dry run
HANG_SECONDS = 300
FIRST_HITS = {"resident_loops": 7, "join_twin_loops": 10, "rounded_results": 5}  # seeds, for the aims that often miss
Outcome = namedtuple("Outcome", "seed checks fired fault seconds")


@contextmanager
def routine_passes():
    """Gives a set, and fills it on leaving. A routine that is compiled already does not count."""
    fired = set()
    with ExitStack() as stack:
        spies = {}
        for name, rewrite in ROUTINE_REWRITES.items():
            home = import_module(f"tkc.runtime.cpu.{name}")
            spies[name] = stack.enter_context(mock.patch.object(home, rewrite, wraps=getattr(home, rewrite)))
        yield fired
    fired.update(name for name, spy in spies.items() if spy.called)


@contextmanager
def named_in_errors(contest, aim):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {contest.precision}, by {contest.wrt}, {contest.options}, aimed at {aim}")
        error.add_note(str(contest.program))
        raise


def check_large_program(seed, device, aim=None):
    """Gives the counts of checks and of passes. Rounding can change a winner or cross a kink, but not in every draw."""
    contest = Contest(seed, device, aim)
    with named_in_errors(contest, aim):
        with_numba = seed % NUMBA_EVERY == 0 and device.name == "cpu"
        with routine_passes() as on_routines:
            first = contest.mismatch(0, with_numba)
        if first:
            assert not any(contest.mismatch(variant, with_numba) for variant in (1, 2)), first
            contest.counts["programs that were drawn again"] += 1
    contest.counts["large references"] += contest.reference.is_large
    return contest.counts, contest.fired() | Counter(on_routines)


def plan_large_program(seed, device, aim=None):
    """As `check_large_program` for a GPU, but it needs none and compares nothing: it finds a crash or malformed IR."""
    contest = Contest(seed, device, aim)
    contest.device = Device("cpu")  # where the arrays lie
    idle = mock.patch("tkc.runtime.plan.targets.target_of", lambda _: IdleGpu(compiles=seed % PTX_EVERY == 0))
    with named_in_errors(contest, aim), idle, redirect_stderr(io.StringIO()), np.errstate(all="ignore"):
        contest.calls(0)
    return contest.counts, contest.fired()


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(1, 13))
def test_a_large_program(device, seed):
    assert check_large_program(seed, device)[1]["tile"]


@pytest.mark.parametrize("seed", range(1, 7))
def test_a_large_program_plans_for_a_gpu(seed):
    assert plan_large_program(seed, Device("cuda"))[1]["tile"]


@pytest.mark.parametrize("aim", AIMS["cpu"])
def test_aimed_programs_reach_their_pass(aim):
    first = FIRST_HITS.get(aim, 1)
    assert any(check_large_program(seed, Device("cpu"), aim)[1][aim] for seed in range(first, first + 10))


@pytest.mark.parametrize("seed", [3, 4])
def test_the_allowances_for_rounding_do_not_hide_a_small_error(seed):
    contest = Contest(seed, Device("cpu"))
    contest.precision, contest.uses_autograd, usual = "float32", False, contest.outputs

    def slightly_wrong(module, *arguments, **options):
        *others, last = usual(module, *arguments, **options)
        return [*others, last * (1.001 if module is contest.module else 1)]

    assert contest.mismatch(0) is None
    contest.outputs = slightly_wrong
    assert "differ by over" in contest.mismatch(0)


def test_a_reference_can_round_its_factors_as_tensor_cores_may():
    spec = "kernel f(a: real[N, K], x: real[K]) -> y:\n    y[i] = sum[k](a[i, k] * sin(x[k]))\n"
    rng = np.random.default_rng(0)
    a, x = rng.standard_normal((5, 7)), rng.standard_normal(7)
    with without_passes(), rounded_factors("float16"):
        found = tkc.load(spec).f(a, x)
    left, right = (one.astype(np.float16).astype(np.float64) for one in (a, np.sin(x)))
    np.testing.assert_allclose(found, left @ right, rtol=1e-12)


def outcome(device_name, seed, aims=(None,), check=check_large_program):
    """The seeds take the aims in turn."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    notice = threading.Timer(HANG_SECONDS / 2, print, [f"seed {seed} still runs"], {"flush": True})
    notice.start()
    warnings.simplefilter("ignore", tkc.SpecWarning)
    device, start, ignored = Device(device_name), time.perf_counter(), []
    sys.unraisablehook = lambda event: ignored.append(f"in a finaliser: {event.exc_value!r}")
    try:
        checks, fired = check(seed, device, aims[seed % len(aims)])
        return Outcome(seed, checks, fired, "\n".join(ignored), time.perf_counter() - start)
    except Exception:
        return Outcome(seed, {}, {}, traceback.format_exc(limit=-4), time.perf_counter() - start)
    finally:
        notice.cancel()
        faulthandler.cancel_dump_traceback_later()
        if device_name == "cuda" and not device.simulated:
            device.xp.get_default_memory_pool().free_all_blocks()


def collect_rarely():
    """The collector would spend a tenth of the run on PyTorch's objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def outcomes(check, seeds, jobs, patience=1.1 * HANG_SECONDS):
    """A pool replaces a worker that dies, but would wait for its result for ever."""
    waiting = set(seeds)
    with (
        multiprocessing.get_context("spawn").Pool(jobs, collect_rarely) as pool,
        suppress(multiprocessing.TimeoutError),
    ):
        results = pool.imap_unordered(check, seeds)
        while waiting:
            yield (result := results.next(patience))
            waiting.remove(result.seed)
    yield from (Outcome(seed, {}, {}, "its worker hung or died", patience) for seed in sorted(waiting))


def long_run(seeds, device_name, jobs, aims=(None,), check=check_large_program):
    """The number of faults."""
    programs, firings = Counter(dict.fromkeys([*COMPILE_TIME_SWITCHES, *OPTIONAL], 0)), Counter()
    all_checks, faults = Counter(), 0
    waiting, attempt = set(seeds), partial(outcome, device_name, aims=aims, check=check)
    for done, (seed, checks, fired, fault, seconds) in enumerate(outcomes(attempt, seeds, jobs), 1):
        all_checks.update(checks)
        programs.update(list(fired))
        firings.update(fired)
        waiting.remove(seed)
        faults += bool(fault)
        if fault or seconds > 15:
            print(f"seed {seed}, in {seconds:.0f} s: {fault or 'right'}", flush=True)
        if done % 50 == 0 or done == len(seeds):
            rest = f"go on with --first {min(waiting, default=max(seeds) + 1)}"
            passes = ", ".join(f"{name} {firings[name]} in {count}" for name, count in programs.most_common())
            print(f"{done} programs, {faults} faults, {rest}: {dict(all_checks)}; fired: {passes}", flush=True)
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Checks large random programs, always the same ones.")
    parser.add_argument("total", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--aim", nargs="*", default=[None], metavar="PASS", help="rare passes; without names, all")
    parser.add_argument("--dry-run", action="store_true", help="only plan and lower for a GPU, which needs none")
    options = parser.parse_args()
    if options.dry_run and options.device != "cuda":
        parser.error("--dry-run needs --device cuda")
    if unknown := set(options.aim).difference([None], AIMS[options.device]):
        parser.error(f"no opening aims at {', '.join(unknown)}: choose from {', '.join(AIMS[options.device])}")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    seeds = range(options.first, options.first + options.total)
    check = plan_large_program if options.dry_run else check_large_program
    sys.exit(long_run(seeds, options.device, options.jobs, options.aim or list(AIMS[options.device]), check) > 0)
