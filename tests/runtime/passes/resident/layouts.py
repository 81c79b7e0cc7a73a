"""Makes every loop resident that can be, in a layout that is drawn at random: all must give the same results."""

import math
import random

from tests.devices import change_targets, steps_of
from tkc.runtime.schedule.launches import Launch


def resident(device, module, seed=None, **adjustments):
    """With a seed, the model's estimates are noise, and its limits are small."""
    device.prepare(module, force=["resident_loops"], least_resident_steps=0, **adjustments)

    def scramble(target):
        usual = target.resident_costs

        def costs():
            model, draws = usual(), random.Random(seed)
            estimate = model.cycles
            model.scratch_room = draws.choice([0, 64, model.scratch_room, model.scratch_room])
            model.most_copies, model.most_staged_steps = draws.choice([1, 4, 16]), draws.choice([2, 4])
            model.cycles = lambda *plan: draws.random() ** 4 if math.isfinite(estimate(*plan)) else math.inf
            return model

        target.resident_costs = costs

    if seed is not None:
        change_targets(module, scramble)
    return module


def resident_launches(module):
    return [step for step in steps_of(module) if isinstance(step, Launch) and step.nest.has_phases]
