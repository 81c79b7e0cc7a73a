"""Replays a loop of short launches as one CUDA graph, which a GPU runs with smaller gaps than a stream.

A graph holds every launch of the loop with its arguments, so it serves the calls whose addresses and numbers are the
same. Memory pools make that the rule in a loop of calls. It is built when such a call comes again, and node by node:
a stream capture would make a synchronisation on any other thread fail. Under the caller's own capture, the launches
go into the caller's graph.
"""

from __future__ import annotations

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from ..schedule.target import LoopRun
from . import native_launch
from .native_launch import Chain

GRAPH_LAUNCHES = range(8, 2**13 + 1)
LONGEST_GRAPH = 32  # slices, of some 10 ms each: long launches gain nothing, and Ctrl-C cannot end a graph
MOST_KEPT_LAUNCHES = 2**15  # in all graphs; the least recently used make room
MOST_REMEMBERED_CALLS = 64  # of one loop, that have no graph
FREE_BUILDS = 4
REPLAYS_A_BUILD, CALLS_A_BUILD = 4, 64  # either earns a further one, so that builds that never pay stay rare


class LoopGraph(NamedTuple):
    executable: c_void_p
    run: LoopRun


# Graphs are destroyed only to make room, never by the collector: that could strike during a capture, and end it.
LOOP_GRAPHS: OrderedDict[tuple[object, int | None, str], LoopGraph] = OrderedDict()
GRAPH_LOCK = threading.Lock()  # the driver's graphs are not safe between threads


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    return bool(native_launch.cuda_driver().cuStreamIsCapturing(c_void_p(stream), byref(status)) or status.value)


def built(launch_all: Callable[[Any], LoopRun]) -> LoopGraph | None:
    """None if the driver refuses, as it does when memory is short."""
    driver, chain, executable = native_launch.cuda_driver(), Chain(), c_void_p()
    if driver.cuGraphCreate(byref(chain), 0):
        return None
    try:
        run = launch_all(chain)
        if run.launches is None:
            return None
        status = driver.cuGraphInstantiateWithFlags(byref(executable), c_void_p(chain.graph), ctypes.c_uint64(0))
        return None if status else LoopGraph(executable, run)
    finally:
        driver.cuGraphDestroy(c_void_p(chain.graph))


def make_room() -> None:
    """The driver frees a graph that is still running once it has finished."""
    while sum(graph.run.launches or 0 for graph in LOOP_GRAPHS.values()) > MOST_KEPT_LAUNCHES:
        native_launch.cuda_driver().cuGraphExecDestroy(LOOP_GRAPHS.popitem(last=False)[1].executable)


class LoopGraphs:
    """Those of one loop of one plan."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.identity = object()
        self.builds_left: float = FREE_BUILDS

    def run(self, key: str, stream: int, launch_all: Callable[[Any], LoopRun]) -> LoopRun:
        if key in self.seen and not is_capturing(stream) and (run := self.replayed(key, stream, launch_all)):
            return run
        run = launch_all(stream)
        self.builds_left += 1 / CALLS_A_BUILD
        if run.launches is not None and run.launches in GRAPH_LAUNCHES and run.slices <= LONGEST_GRAPH:
            if len(self.seen) >= MOST_REMEMBERED_CALLS:
                self.seen.clear()
            self.seen.add(key)
        return run

    def replayed(self, key: str, stream: int, launch_all: Callable[[Any], LoopRun]) -> LoopRun | None:
        driver, context = native_launch.cuda_driver(), c_void_p()
        driver.cuCtxGetCurrent(byref(context))
        name = self.identity, context.value, key
        with GRAPH_LOCK:
            if name not in LOOP_GRAPHS and self.builds_left >= 1:
                self.builds_left -= 1
                if graph := built(launch_all):
                    LOOP_GRAPHS[name] = graph
                    make_room()
            graph = LOOP_GRAPHS.get(name)
            if not graph or driver.cuGraphLaunch(graph.executable, c_void_p(stream)):
                return None
            LOOP_GRAPHS.move_to_end(name)
            self.builds_left = min(self.builds_left + 1 / REPLAYS_A_BUILD, FREE_BUILDS)
            return graph.run
