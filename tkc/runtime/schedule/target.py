"""All that planning and launching need to know of a device. `cpu/target.py` and `cuda/target.py` fill it in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..debug import Switches
from ..graph.nodes import Axis, Buffer, Nest, Node
from ..loops.instructions import Routine
from ..tuning import Tuning
from .choices import Choices
from .launches import Gemm, Launch, TiledNest
from .nest_stats import NestStats
from .schedule import Schedule
from .tiling import Split

Run = Callable[..., None]  # takes the stream, the number of blocks, then the routine's arguments


class TensorCorePasses(NamedTuple):
    """Each takes the plan's `StepList` first."""

    fuse: Callable[[Any, Sequence[Nest], Collection[Buffer]], list[Nest]]  # a program, given its outputs
    share: Callable[[Any, Sequence[Nest]], bool]
    join: Callable[[Any, Nest, Callable[[Nest], Nest]], Nest]  # given what simplifies the upcoming nests
    plan: Callable[[Any, Nest], Nest | bool]
    scatter: Callable[[Any, Nest], bool]  # plans one whose products are too large to store whole
    claim: Callable[[Any, Nest], Nest]  # keeps its products on tensor cores, however small a panel makes them
    recomputed: Callable[[Any, Nest], Collection[Node]]  # its products that are better not stored
    narrow: Callable[[Any, Sequence[Nest], Collection[Buffer]], list[Nest]]  # halves those that serve only as factors


class LoopRun(NamedTuple):
    state: Sequence[int]  # the counters and the swapped addresses afterwards
    launches: int | None  # None if Python had to take part
    slices: float = 0  # their work, in units of that between two looks at Python's signals


class Replays(Protocol):
    def run(self, key: str, stream: int, launch_all: Callable[[Any], LoopRun]) -> LoopRun:
        """Does what `launch_all(stream)` does, which is the same for equal keys."""


class Target:
    """A parameter `steps` is the plan's `StepList`, which is built on this class."""

    name: str
    model: str  # for which choices are tuned
    choices: Choices | None = None
    processors: int  # cores or multiprocessors; never the thread count, on which no bit of a result may depend
    operation_costs: Mapping[str, float]
    threads_iterations: bool  # each parallel iteration gets a thread, in place of a turn of a block's loop
    transposes_slow_blas: bool  # so a stored product is laid out to need none
    pads_rows: bool  # rows a large power of two apart would evict each other from the cache
    has_host_memory: bool  # so that native code can test a flag
    record_header: int  # words before the arguments in the record of a launch
    has_masked_vectors = False  # a masked read of neighbours costs about as much as a plain one
    has_wgmma = False
    shared_bytes = 0  # that one block on tensor cores may have

    def __init__(self, tuning: Tuning, switches: Switches) -> None:
        self.tuning, self.switches = tuning, switches

    @property
    def identity(self) -> Hashable:
        """Equal for two targets of one module that plan alike."""
        return self.name, self.processors, self.switches

    def decide(self, choice: str, nest: Nest, pays: bool) -> bool:
        """Whether to take a path that is right either way. By default, if the pass estimates that it pays."""
        return pays

    def stats(self, nest: Nest) -> NestStats:
        raise NotImplementedError

    def plan_scatter(self, steps: Any, stats: NestStats) -> None:
        """Makes an update whose subscripts may collide free of races."""
        raise NotImplementedError

    def plan_parallel_scan(self, steps: Any, scan: Nest, in_order: Nest) -> bool:
        """Plans a scan in parallel along its own axis, if the device gains by that."""
        return False

    def tensor_cores(self, steps: Any) -> TensorCorePasses | None:
        """None unless the device has them, and they suit the plan's precision."""
        return None

    def resident_costs(self) -> Any:
        """Its `ResidentCosts`, by which a whole loop becomes one launch."""
        raise NotImplementedError

    def plain_schedule(self, stats: NestStats) -> Schedule:
        """The schedule of an untuned nest. It is the same for every small shape, so that they share their code."""
        raise NotImplementedError

    def best_schedule(self, steps: Any, stats: NestStats) -> Schedule:
        raise NotImplementedError

    def stage_operands(self, nest: Nest, schedule: Schedule, splits: Mapping[Axis, Split]) -> tuple[Nest, list[Axis]]:
        """The nest with the schedule's staged values in shared memory, and the thread axes that fill it."""
        return nest, []

    def coalesce_stores(
        self, effects: Sequence[Node], outer: Sequence[Split], threads: int
    ) -> tuple[list[Node], list[Node]]:
        """The effects that are left for each element of a tile, and those that write for the whole block."""
        return list(effects), []

    def finish(self, steps: Any, nest: TiledNest, schedule: Schedule) -> TiledNest:
        """Runs the device's passes over the tiled nest."""
        raise NotImplementedError

    def lower(self, nest: TiledNest, parameters: Sequence[Buffer | Node]) -> Routine:
        raise NotImplementedError

    def llvm_text(self, routine: Routine) -> str:
        raise NotImplementedError

    def load(self, step: Launch, key: str, lower: Callable[[], Routine]) -> Run:
        """The routine that `key` stands for: from memory, else from disk, else compiled from `lower()`.

        It may have an attribute `record`, which takes the same arguments and launches nothing. That gives None for now,
        or the words with which the loop machine launches it: the address of a function, and all that this reads.
        """
        raise NotImplementedError

    def replays(self) -> Replays | None:
        """For one loop, if the device can record it."""
        return None

    def blas_workspace(self, step: Gemm) -> Buffer | None:
        return None

    def gemm(self, place: tuple[int, int, int], *arguments: Any) -> None:
        """`place` is the stream, and the address and bytes of the workspace. The rest is as for `cpu_gemm`."""
        raise NotImplementedError

    def half_gemm(self, place: tuple[int, int, int], *arguments: Any) -> None:
        """As `gemm`, on halves. In place of the dtype stands a pair: the factors' and the result's."""
        raise NotImplementedError

    def read(self, address: int, count: int, stream: int) -> Callable[[], Sequence[int]]:
        """Reads so many int64 after the stream's work so far. What it gives waits for them, and must be called."""
        raise NotImplementedError
