"""Asks the device's scheduler for a nest's schedule."""

from __future__ import annotations

from .steps import StepList
from .survey import Survey, trips
from .tiling import Schedule

BLOCKS_FOR_A_REPAIR = 32


def choose_schedule(steps: StepList, survey: Survey, tune: bool) -> Schedule:
    may_pack, eager = steps.may_pack and not steps.gate, not steps.tuning_floor
    if steps.device == "cuda":
        from .cuda_routines import cuda_properties
        from .cuda_schedule import best_cuda_schedule, plain_cuda_schedule

        if not tune:
            return plain_cuda_schedule(survey)
        schedule = best_cuda_schedule(survey, cuda_properties()[0], may_pack, eager)
        if steps.gate and trips(schedule.tilings, survey.nest.outer) >= BLOCKS_FOR_A_REPAIR:
            schedule.chunks = 1  # a merge would cost its launch in every call, though it seldom runs
        return schedule
    if not tune:
        return Schedule(order=survey.nest.outer)
    from .cpu_schedule import CpuScheduler
    from .cpu_target import host_vector_bytes, host_vector_registers

    return CpuScheduler(survey, host_vector_bytes(), host_vector_registers(), steps.may_pack, eager).choose()
