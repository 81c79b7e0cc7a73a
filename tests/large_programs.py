"""Seeded random programs at the sizes that switch the passes on, with hard data: `random_large_program(seed)`.

They stack the layers of `layers.py` and further ones, branch into several results, and may have batch axes.
`python -m tests.large_programs SEED [DEVICE [AIM]]` prints one.
"""

import math
import random
import sys
from dataclasses import dataclass, field

import numpy as np

from tests.batched_programs import lifted_kernel
from tests.large_aims import AIMS
from tests.large_loops import LoopLayers
from tests.layers import EXTENTS, Stack
from tests.programs import PREAMBLE, Extent, Program, brackets

LENGTHS = [*EXTENTS, 96, 128, 160, 257, 300, 512, 1000, 1031, 2048, 5003, 8192, 20_011, 65_536, 300_007, 2**21 + 3]
SCALES = {"cpu": (2**23, 2**21), "cuda": (2**27, 2**23)}  # the iterations of a statement, and the elements of an array
LAYERS = (
    *("affine", "normalise", "softmax", "pool", "gated", "pairs", "extreme", "window", "gather", "running", "forces"),
    *("cross", "stencil", "resample", "triangle", "ragged", "ranked", "cumulative", "recurrent", "steps", "holes"),
    *("product", "scatter", "attend", "kernel_sum") * 2,
)
# Some passes need a layer at a certain shape. The axis None takes the room that the others leave.
# An opening's weight is high where nothing else makes its passes fire.
OPENINGS = {
    **{("spread", shape): 1 for shape in [(3, None), (None, 5), (None,)]},
    **{(layer, shape): 1 for layer in ("running", "cumulative") for shape in [(None,), (2, None)]},
    **{("convolve", shape): 1.5 for shape in [(2, 3, 37, 48), (7, 16, 16, 16)]},
    **{("stencil", shape): 1 for shape in [(None, 300), (None, 8192), (None, 96, 40)]},
    **{("gated_unit", (512, 64)): 1, ("head", (512, 128)): 1, ("experts", (1031, 64)): 1, ("attend", (2, 300, 64)): 1},
    **{("forces", (None, 3)): 1, ("softmax", (None, 10)): 1, ("affine", (None, 300)): 1, ("corners", (None, 3)): 1},
    **{("few_rows", (None, 3)): 1, ("gram", (None, 17)): 1, ("covariance", (None, 5)): 2, ("ragged", (None,)): 2},
    **{("steps", (33, 48)): 1, ("steps", (12, 16)): 1, ("sources", (20_011,)): 1, ("wide_cell", (5, 8, 256)): 4},
    **{("cell", (8, 16, 48)): 3, ("cell", (5, 8, 64)): 3, ("leapfrog", (33, 48)): 3, ("leapfrog", (None, 300)): 2},
    **{("triangle", (128, 131)): 2, ("triangle", (300, 64)): 3, ("median", (3, 5003)): 3, ("nearest", (300, 3)): 3},
    **{("long_scores", (2, 8192)): 3, ("short_rows", (None, 21, 3)): 4, ("sideways", (None, 512)): 3},
    **{("lookup", (None, 32)): 2, ("readout", (5003, 32)): 4, ("perceptron", (None, 160)): 2},
    **{("weighted", (None, 64)): 5, ("attraction", (1031, 3)): 8, ("interpolate", (None,)): 6},
}
TENSOR_CORE_OPENINGS = {
    **{("gated_unit", (8192, 512)): 3, ("gated_unit", (1024, 128)): 3, ("head", (2048, 512)): 3},
    **{("head", (2048, 128)): 3, ("experts", (4096, 128)): 3, ("attend", (2, 512, 64)): 3},
    **{("convolve", (8, 32, 32, 32)): 3, ("loss", (2048, 512)): 6, ("weighted", (8192, 256)): 6},
    **{("perceptron", (8192, 256)): 6, ("whitened", (4096, 64)): 6},
}
HARDSHIPS = {
    "offset": lambda data, rng: data + 1000,
    "large": lambda data, rng: data * 2.0**27,  # its fifth power leaves the range, and its fourth does not
    "huge": lambda data, rng: data * 2.0**40,
    "tiny": lambda data, rng: data * 2.0**-50,
    "zeros": lambda data, rng: data * (rng.random(data.shape) < 0.5),
    "crowded": lambda data, rng: data * (rng.random(data.shape) < 0.7),  # for subscripts
}
FOR_REALS = [name for name in HARDSHIPS if name != "crowded"]


class LargeStack(LoopLayers, Stack):
    def __init__(self, rng, points, most_elements, shape=()):
        self.most_elements, self.masked_by, self.shape = most_elements, {}, shape
        super().__init__(rng, points, most_elements >> rng.choice([0, 1, 3] if shape else [1, 2, 3, 4, 5, 6, 8]))

    def first_axes(self):
        """One axis takes the room that the others leave."""
        if self.shape:
            lengths = [length and length + self.pick([0, 0, 0, 1, 8 if length > 3 else 0]) for length in self.shape]
            room = max(self.elements // math.prod(filter(None, lengths)), 2)
            return [self.axis_of(length or room + self.pick([0, 0, 3])) for length in lengths]
        axes = []
        for _ in range(self.pick([0, 1, 1, 1, 1, 2, 2, 3])):
            axes.append(
                self.axis_of(min(self.pick([3, 4, *EXTENTS, 128, 300]), self.elements // 64 // self.volume(axes) + 2))
            )
        long = self.axis_of(max(value for value in LENGTHS if value <= self.elements // self.volume(axes)))
        axes.insert(self.pick([0, 0, self.rng.randint(0, len(axes))]), long)
        return axes

    def length(self, room):
        fitting = sorted(value for value in LENGTHS if value <= room) or [1]
        return self.pick(fitting[-5:] if self.chance(0.65) else fitting)

    def new_axis(self, beside, points=None, like=None):
        """It may take the place of any one of the others."""
        shortest = min((self.extents[axis].value for axis in beside), default=1)
        return super().new_axis(beside, points or min(self.points, self.most_elements * shortest), like)

    def axis_of(self, length):
        name = self.name("i")
        self.extents[name] = length if isinstance(length, Extent) else Extent(name.upper(), length)
        return name

    def reduced(self, op, over, term, kept, filters=0.35, rank=""):
        """A long sum is scaled, or the next function would flatten it."""
        text = super().reduced(op, over, term, kept, filters, rank)
        return f"({text} * {self.volume(over) ** -0.5:.3g})" if op == "sum" and self.volume(over) > 16 else text

    def at(self, axis, position):
        return self.element_at(self.top_name, axis, position)

    def replaced(self, axis, new):
        return [new if one == axis else one for one in self.axes]

    def longest(self):
        return max(self.axes, key=lambda axis: self.extents[axis].value)

    def shortest(self):
        return min(reversed(self.axes), key=lambda axis: self.extents[axis].value)

    def declare(self, axes, fill=""):
        name = self.name("y")
        self.lines.append(f"{name}: real{brackets(self.extents[axis].text for axis in axes)}{fill}")
        return name

    def ranges(self, axes):
        return "where " + ", ".join(f"{axis} in 0:{self.extents[axis].text}" for axis in axes)

    def rows(self, axis, count=0):
        """A new axis in place of this one, which some argument binds."""
        room = self.extents[axis].value * self.pick([1, 1, 2])
        new = self.axis_of(count or self.pick([2, 4, 7, 33, 300, self.length(room), self.length(room // 8)]))
        self.extents[new] = Extent(new.upper(), min(self.extents[new].value, room))
        return new, self.argument([new])

    # Layers

    def scatter(self, rows=0):
        axis = self.longest() if rows or self.chance(0.5) else self.pick(self.axes)
        new, weight = self.rows(axis, rows)
        op = self.pick("+= | += | += | += | max=")
        name = self.declare(self.replaced(axis, new), " = -3" * (op == "max="))
        for term in self.rng.sample(
            [self.top, f"-{self.top}", f"sin({self.top})"], self.pick([1, 2]) if op == "+=" else 1
        ):
            row, where = self.argument([axis], "int", positions=self.extents[new]), self.ranges(self.axes)
            condition = f" if {self.condition(self.axes)}" if self.chance(0.2) else ""
            self.lines.append(
                f"{self.element_at(name, axis, row)} {op} {term} * {self.argument([axis])} {where}{condition}"
            )
        scale = min(self.extents[new].value / self.extents[axis].value, 1) ** 0.5
        self.push(axes := self.replaced(axis, new), f"{name}{brackets(axes)} * {scale:.3g} + {weight}")

    def forces(self):
        """Along edges, whose two ends get opposite terms."""
        axis, short = self.longest(), self.shortest()
        edge = self.new_axis(
            [one for one in self.axes if one != axis], min(2 * self.volume(self.axes), self.most_elements)
        )
        ends, axes = (
            [self.argument([edge], "int", positions=self.extents[axis]) for _ in range(2)],
            self.replaced(axis, edge),
        )
        gap = self.define(axes, f"{self.at(axis, ends[0])} - {self.at(axis, ends[1])}")
        kept, square = [one for one in axes if one != short or one == edge], f"{gap}**2"
        pull = self.define(
            kept, f"{self.argument([edge])} * rsqrt(0.1 + {square if short == axis else f'sum[{short}]({square})'})"
        )
        name = self.declare(self.axes)
        for end, sign in zip(ends, "+-", strict=True):
            self.lines.append(f"{self.element_at(name, axis, end)} {sign}= {pull} * {gap} {self.ranges(axes)}")
        self.top = name + brackets(self.axes)

    def cross(self):
        axis = self.shortest()
        other, turned = self.argument(self.axes), [f"({axis} + {n}) % {self.extents[axis].text}" for n in (1, 2)]
        second = self.element_at(other.partition("[")[0], axis, turned[1])
        self.push(self.axes, f"{self.at(axis, turned[0])} * {second} - {self.top} * {other}")

    def neighbours(self, name):
        guard, reads = self.pick("wrap | wrap | pad | clamp"), []
        for _ in range(self.pick([2, 2, 3, 4])):
            axis = self.pick([*self.axes, self.axes[-1]])
            reads.append(self.element_at(name, axis, f"{guard}({axis} {self.pick('+ | -')} {self.pick([1, 1, 2])})"))
        return f"{reads[0]} {self.pick('+ | - | *')} {' + '.join(reads[1:])}"

    def stencil(self):
        for _ in range(self.pick([1, 2, 2])):
            self.push(self.axes, f"0.5 * ({self.neighbours(self.top_name)})")

    def resample(self):
        axis, step = self.pick(self.axes), self.pick([2, 2, 3])
        reads = [self.at(axis, f"{axis} // {step}"), self.at(axis, f"pad({step} * {axis} + 1)")]
        self.push(self.axes, f"{self.pick(reads)} * {self.argument(self.some(self.axes))}")

    def partner(self, axis):
        """A second axis, for the pairs. None if they would be too many."""
        room = self.points // self.volume(self.axes)
        fits = self.extents[axis].value <= room
        return (
            self.axis_of(self.extents[axis] if fits and self.chance(0.6) else self.length(room)) if room > 16 else None
        )

    def attend(self):
        axis, feature = self.longest(), self.axes[-1]
        if axis == feature or not (key := self.partner(axis)):
            return self.softmax()
        keys, inner = self.replaced(axis, key), self.axis_of(self.extents[feature])
        k, v = self.argument(keys), self.argument(keys)
        term = f"{self.at(feature, inner)} * {k.replace(f'{feature}]', f'{inner}]')}"
        score = self.define([*self.axes[:-1], key], f"sum[{inner}]({term}) / sqrt({self.extents[feature].text})")
        masks = ["", f" if {key} <= {axis}", f" if {axis} - 40 < {key} <= {axis}", f" if {self.condition([axis, key])}"]
        results = [f"softmax[{key}{mask}]({score}, {v})" for mask in self.rng.sample(masks, self.pick([1, 1, 2]))]
        self.push(self.axes, " + ".join(results))

    def kernel_sum(self):
        """With a parameter that all pairs share, and a few columns or none."""
        axis, short = self.longest(), self.shortest()
        if axis == short or not (other := self.partner(axis)):
            return self.pool()
        kept, is_own = [one for one in self.axes if one != short], self.extents[other] is self.extents[axis]
        second = self.at(axis, other) if is_own and self.chance(0.6) else self.argument([other, short])
        square = f"mean[{short}]((({self.top} - {second}) {self.pick('* | /')} (2.5 + {self.argument([short])}))**2)"
        weight = self.pick("exp(-{}) | 1 / (1 + {}) | rsqrt(0.1 + {})").format(square)
        columns = [self.axis_of(self.pick([2, 3, 5]))] * self.chance(0.5)
        over, kept = ([axis, other], [one for one in kept if one != axis]) if self.chance(0.25) else ([other], kept)
        term = f"{weight} * {self.argument([other, *columns])}"
        self.push([*kept, *columns], self.reduced("sum", over, term, [*kept, *columns], 0.15))

    def triangle(self):
        axis = self.pick(self.axes)
        if self.extents[axis].value * self.volume(self.axes) > self.points or self.extents[axis].value > 2048:
            return self.window()
        other, extent = self.axis_of(self.extents[axis]), self.extents[axis].text
        span = self.pick([f"0:{axis} + 1", f"{axis}:{extent}", f"max({axis} - 20, 0):{axis} + 1"])
        self.push(
            self.axes,
            f"sum[{other} in {span}]({self.argument([axis, other])} * {self.at(axis, other)}) * rsqrt({extent})",
        )

    def ragged(self):
        axis = self.longest()
        new, weight = self.rows(axis)
        bounds = self.axis_of(Extent(f"{new.upper()} + 1", self.extents[new].value + 1))
        pointers, place = self.argument([bounds], "int", positions=self.extents[axis], ascending=True), self.name("i")
        column = self.argument([axis], "int", positions=self.extents[axis]).replace(f"[{axis}]", f"[{place}]")
        span = ":".join(pointers.replace(f"[{bounds}]", f"[{at}]") for at in (new, f"{new} + 1"))
        term = (
            f"{self.argument([axis]).replace(f'[{axis}]', f'[{place}]')} * {self.at(axis, self.pick([place, column]))}"
        )
        scale = min(self.extents[new].value / self.extents[axis].value, 1) ** 0.5
        self.push(self.replaced(axis, new), f"sum[{place} in {span}]({term}) * {scale:.3g} + {weight}")

    def ranked(self):
        over = self.pick([axis for axis in self.axes if self.extents[axis].value <= 1031] or self.axes)
        rank = self.extents[over].value // 2 if self.extents[over].value <= 1031 else self.pick([1, 5])
        kept, term = [axis for axis in self.axes if axis != over], f"{self.top} + {self.argument(self.axes)}"
        self.push(kept, self.reduced(self.pick("min | max"), [over], term, kept, 0.15, f", rank={rank}"))

    def spread(self):
        """Along the longest axis, in any spelling."""
        over = [self.longest()]
        kept = [axis for axis in self.axes if axis not in over]
        if self.chance(0.4):
            total = self.define(kept, f"logsumexp[{over[0]}]({self.top})")
            return self.push(self.axes, f"{self.top} - {total} + 9")
        centre = self.define(kept, f"mean[{over[0]}]({self.top})")
        square = self.pick("({0} - {1})**2 | ({1} - {0})**2 | ({1} - {0}) * ({1} - {0}) | abs({1} - {0})")
        self.push(kept, f"mean[{over[0]}]({square.format(self.top, centre)}) - 1")

    def convolve(self):
        batch, channel, *sides = self.axes
        taps, new = [self.axis_of(self.pick([3, 3, 5])) for _ in sides], self.axis_of(self.pick([4, 8, 16]))
        guard = self.pick("pad | pad | pad | clamp")
        places = [f"{guard}({side} + {tap} - 1)" for side, tap in zip(sides, taps, strict=True)]
        axes, read = [batch, new, *sides], self.top_name + brackets([batch, channel, *places])
        self.push(
            axes, self.reduced("sum", [channel, *taps], f"{read} * {self.argument([new, channel, *taps])}", axes, 0)
        )

    def nearest(self):
        (row, feature), other = self.axes, self.axis_of(self.pick([1031, 2048, 5003]))
        distance = f"sum[{feature}](({self.top} - {self.argument([other, feature])})**2)"
        self.push([row], self.reduced(self.pick("min | max"), [other], distance, [row], 0.1))

    def median(self):
        row, column = self.axes
        self.push(
            [row], self.reduced("min", [column], self.top, [row], 0.2, f", rank={self.extents[column].text} // 2")
        )

    def lookup(self):
        self.parameters[0].layout, self.parameters[0].axis = "transposed", 0
        (row, feature), point = self.axes, self.axis_of(self.extents[self.axes[0]].value * self.pick([1, 2]) + 3)
        picked = self.at(row, self.argument([point], "int", positions=self.extents[row]))
        self.push([point, feature], f"{picked} * {self.argument([point])}")

    def readout(self):
        """A hidden layer, of which data picks the rows."""
        axes = [self.axes[0], self.axis_of(self.pick([5, 24, 48]))]
        self.axes, self.top = axes, self.define(axes, f"tanh({self.linear(axes[1])})")
        self.pick([self.ragged, self.ragged, self.gather, self.forces])()

    def perceptron(self):
        """A hidden layer, which may be a mere bottleneck."""
        row, feature = self.axes
        axes = [row, self.axis_of(self.pick([8, 48, self.extents[feature].value]))]
        inner = self.pick("tanh({}) | silu({}) | {}**2 | {}").format(self.linear(axes[1]))
        self.axes, self.top = axes, self.define(axes, inner)
        self.push(axes := [row, self.axis_of(self.pick([10, 130]))], self.linear(axes[1]))

    def interpolate(self):
        """Each coordinate of a point has a gradient of its own, through a table that the point's place picks from."""
        (cell,), side = self.axes, self.axis_of(2)
        point, coordinate = self.axis_of(self.extents[cell].value // 3 + 1), self.axis_of(Extent("2", 2))
        place = self.argument([point], "int", positions=self.extents[cell])
        both = self.argument([point, coordinate])
        first, second = (both.replace(f"{coordinate}]", f"{column}]") for column in (0, 1))
        weight = f"({first} if {side} == 1 else 1 - {first}) * sin({second})"
        entry = self.pick("{} | stop_gradient({}) | stop_gradient({})").format(self.at(cell, f"wrap({place} + {side})"))
        self.axes, self.top = [point], self.define([point], f"sum[{side} in 0:2]({weight} * {entry})")

    def covariance(self):
        row, column = self.axes
        other, centre = self.axis_of(self.extents[column]), self.define([column], f"mean[{row}]({self.top})")
        second = f"{self.at(column, other)} - {centre.replace(column, other)}"
        self.push([column, other], f"mean[{row}](({self.top} - {centre}) * ({second}))")

    def sideways(self):
        self.parameters[0].layout, self.parameters[0].axis = "transposed", 0
        row, column = self.axes
        scale = self.define([row], f"rsqrt(0.1 + mean[{column}](sq({self.top})))")
        self.push(self.axes, f"{self.top} * {scale} * {self.argument([column])}")

    def weighted(self):
        """Its gradients read the result."""
        (row, key), new = self.axes, self.axis_of(self.pick([24, 64]))
        total = self.define([row], f"logsumexp[{key}]({self.top})")
        self.axes, term = [row, new], f"exp({self.top} - {total}) * {self.argument([key, new])}"
        self.top = self.define(self.axes, f"sum[{key}]({term})")

    def loss(self):
        """Its two gradients sum one large array of probabilities, along different axes."""
        (row, feature), word = self.axes, self.axis_of(self.pick([512, 1000]))
        weight, label = self.argument([word, feature]), self.argument([row], "int", positions=self.extents[word])
        scale = self.pick(["", "", "", " / 16"])
        logit, own = (f"sum[{feature}]({self.top} * {weight.replace(word + ',', one + ',')})" for one in (word, label))
        self.axes = self.pick([[], [row]])
        term = f"logsumexp[{word}]({logit}{scale}) - {own}{scale}"
        self.top = self.define(self.axes, term if self.axes else f"mean[{row}]({term})")

    def corners(self):
        """Short rows that each point picks, with a short product for their weights."""
        (row, feature), corner = self.axes, self.axis_of(self.pick([2, 3, 4]))
        point = self.axis_of(self.extents[row].value // 2 + 1)
        picked = self.at(row, self.argument([point, corner], "int", positions=self.extents[row]))
        term = f"{self.argument([point, corner])} * prod[{feature} in 0:3](1 + {picked})"
        self.push([point], self.reduced("sum", [corner], term, [point], 0.2))

    def few_rows(self):
        self.scatter(self.pick([2, 3, 4, 7]))

    def attraction(self):
        """Each point is on both sides of its pairs, and so is its gradient."""
        (row, feature), other, inner = self.axes, *(self.axis_of(self.extents[axis]) for axis in self.axes)
        gap, inner_gap = (f"({self.top_name}[{other}, {d}] - {self.top_name}[{row}, {d}])" for d in (feature, inner))
        law = self.pick("* rsqrt({}) | / ({})**1.5 | / ({})**1.5 | / ({})")
        term = f"{self.argument([other])} * {gap} {law.format(f'0.1 + sum[{inner}]({inner_gap}**2)')}"
        self.top = self.define(self.axes, super().reduced("sum", [other], term, self.axes, 0.1))

    def projected_pairs(self):
        """A point is at a distance of exactly 0 from itself, and the law magnifies anything else."""
        row, feature = self.axes[0], self.axis_of(self.pick([2, 3, 8, 40]))
        layer = self.pick("{} | {} | tanh({})").format(self.linear(feature))
        self.axes, self.top = [row, feature], self.define([row, feature], layer)
        law = self.pick("sqrt({}) | log({}) | exp(-sqrt({}))").format(f"1e-12 + sum[{feature}](({self.top} - {{}})**2)")
        if self.chance(0.4):  # some points are alone in their groups
            group, totals = self.argument([row], "int", positions=self.extents[row]), self.declare(self.axes)
            total = f"{totals}[{group}, {feature}]"
            self.lines.append(f"{total} += {self.top} {self.ranges(self.axes)}")
            return self.push([row], law.format(total))
        other = self.axis_of(self.extents[row])
        picked = self.argument([other], "int", positions=self.extents[row]) if self.chance(0.3) else other
        term = f"{law.format(self.at(row, picked))} * {self.argument([other])}"
        return self.push([row], self.reduced("sum", [other], term, [row], 0.2))

    def long_scores(self):
        (row, feature), other = self.axes, self.axis_of(self.pick([3, 17]))
        score = self.reduced("sum", [feature], f"{self.top} * {self.argument([other, feature])}", [row, other], 0)
        self.push([row], f"logsumexp[{other}]({score})")

    def gram(self):
        row, column = self.axes
        other = self.axis_of(self.extents[column])
        scale = f"(2.5 + {self.argument([column])}) {self.pick('* | /')} sqrt({self.extents[row].text})"
        self.push([column, other], f"sum[{row}]({self.top} * {self.at(column, other)} / ({scale}))")

    def short_rows(self):
        *self.axes, short = self.axes
        self.top = self.define(self.axes, f"sum[{short}]({self.top} * {self.argument([short])})")
        self.push(self.axes[:1], self.reduced("sum", self.axes[1:], f"sq({self.top})", self.axes[:1]))

    def linear(self, new, *picked):
        row, feature = self.axes
        term = f"{self.top} * {self.argument([*picked, *self.rng.sample([new, feature], 2)])}"
        return self.reduced("sum", [feature], term, [row, new], 0)

    def gated_unit(self):
        axes = [self.axes[0], self.axis_of(2 * self.extents[self.axes[1]].value + self.pick([0, 0, 1, 32]))]
        gate, value = (self.define(axes, self.linear(axes[1])) for _ in range(2))
        self.axes, self.top = axes, self.define(axes, f"silu({gate}) * {value}")
        self.push(axes := [axes[0], self.axis_of(64)], self.linear(axes[1]))

    def whitened(self):
        """Each centre has a matrix of its own, and the gradients of both sum over the same products."""
        (row, feature), centre, new = self.axes, self.axis_of(self.pick([3, 8])), self.axis_of(self.pick([48, 64]))
        gap = f"({self.top} - {self.argument([centre, feature])})"
        depth = self.reduced(
            "sum", [feature], f"{self.argument([centre, new, feature])} * {gap}", [row, centre, new], 0
        )
        self.push([row, centre], f"mean[{new}]({self.pick('{}**2 | {}**2 | softplus({})').format(depth)}) - 1")

    def head(self):
        row, word = self.axes[0], self.axis_of(self.pick([128, 300, 1000]))
        logit, label = (
            self.define([row, word], self.linear(word)),
            self.argument([row], "int", positions=self.extents[word]),
        )
        self.push([row], f"logsumexp[{word}]({logit}) - {logit.replace(f'{word}]', f'{label}]')} - 6")

    def experts(self):
        row, expert, new = self.axes[0], self.axis_of(self.pick([2, 4, 7])), self.axis_of(self.pick([64, 96]))
        key = self.argument([row], "int", positions=self.extents[expert])
        self.push([row, new], self.linear(new, expert).replace(f"[{expert},", f"[{key},"))

    def modulated(self):
        """Small parameters act on a layer's input inside its sum, so their gradients sum over the whole layer."""
        (row, feature), new = self.axes, self.axis_of(self.pick([64, 96, 130]))
        law = self.pick("{0} * {1} | ({0} if {0} > 0 else {1} * {0}) | tanh({0} * {1}) | exp(-({0} - {1})**2)")
        self.top = law.format(self.top, self.argument(self.pick([[feature], [feature], [row], []])))
        self.push([row, new], self.linear(new))

    def messages(self):
        """A layer on the rows that edges pick, whose results they add up. It may be larger than any scratch array."""
        (row, feature), edge, new = self.axes, self.axis_of(self.pick([2**18 + 5, 300_007])), self.axis_of(72)
        source, target = (self.argument([edge], "int", positions=self.extents[row]) for _ in range(2))
        self.axes, self.top = [edge, feature], self.at(row, source)
        name, term = self.declare([row, new]), self.pick("{} | tanh({})").format(self.linear(new))
        self.lines.append(f"{name}[{target}, {new}] += {term} {self.ranges([edge, new])}")
        self.push([row, new], f"{name}[{row}, {new}] / 8")

    def holes(self):
        """An argument that is NaN wherever its flag is off."""
        along = self.some(self.axes)
        flag, data = self.argument(along, "bool"), self.argument(along)
        self.masked_by[self.parameters[-1].name] = self.parameters[-2].name
        if self.chance(0.5):
            return self.push(self.axes, f"{self.top} * {data} if {flag} else {self.pick(['0', self.top])}")
        over, kept = self.split()
        self.push(kept, f"sum[{', '.join(over)} if {flag}]({self.top} * {data}) * {self.volume(over) ** -0.5:.3g}")


@dataclass
class LargeProgram(Program):
    hardships: dict = field(default_factory=dict)  # by argument
    masked_by: dict = field(default_factory=dict)
    opening: str = ""

    def arguments(self, precision="float64", variant=0):
        rng, found = np.random.default_rng([self.seed, variant, 1]), super().arguments(precision, variant)
        for name, hardship in self.hardships.items():
            found[name][...] = HARDSHIPS[hardship](found[name], rng)
        for name, flags in self.masked_by.items():
            found[name][~found[flags]] = np.nan
        return found

    def __str__(self):
        return f"# {self.hardships}\n{super().__str__()}"


def random_large_program(seed, device="cpu", aim=None):
    """`aim` names a pass of `AIMS`."""
    rng = random.Random(seed)
    batch = rng.choice([(), (), (), (), (), (3,), (2, 2)])
    openings = OPENINGS | (TENSOR_CORE_OPENINGS if device == "cuda" else {})
    opening, shape = (
        rng.choices([*openings], [*openings.values()])[0] if rng.random() < 0.8 else (rng.choice(LAYERS), ())
    )
    if aim:
        opening, shape = AIMS[device][aim].layer, rng.choice(AIMS[device][aim].shapes)
    stack = LargeStack(rng, *(limit >> 2 * bool(batch) for limit in SCALES[device]), shape)
    results, first_branch = [], []
    for layer in [opening, *rng.choices(LAYERS, k=stack.pick([0, 0, 1, 1, 2] if shape else [0, 1, 1, 1, 2, 2]))]:
        before = stack.axes, stack.top
        if stack.axes:
            getattr(stack, layer)()
            results = [*(name for name in results if stack.chance(0.3)), stack.top_name]
        if stack.chance(0.2) or stack.volume(stack.axes) > stack.most_elements:  # the next layer is a second branch
            if aim and not first_branch:  # it stays a result, or the opening might be dead code
                first_branch = [stack.top_name]
            stack.axes, stack.top = before
    results = list(dict.fromkeys(first_branch + results))
    kernel, arrays = stack.kernel(results), [one for one in stack.parameters if one.shape]
    if batch:
        apart = {*stack.masked_by, *stack.masked_by.values()}
        batched = [one for one in arrays if one is arrays[0] or (one.name not in apart and rng.random() < 0.4)]
        kernel = lifted_kernel(kernel, [one.name for one in batched])
        for one in batched:
            one.shape = (*(Extent(str(extent), extent) for extent in batch), *one.shape)
    hardships = {}
    for one in rng.sample(arrays, min(rng.choice([0, 0, 1, 1, 2]), len(arrays))):
        if one.kind != "bool" and not one.ascending:
            hardships[one.name] = rng.choice(FOR_REALS) if one.kind == "real" else "crowded"
    return LargeProgram(seed, f"{PREAMBLE}\n{kernel}", stack.parameters, {}, hardships, stack.masked_by, opening)


if __name__ == "__main__":
    print(random_large_program(int(sys.argv[1]), *sys.argv[2:]))
