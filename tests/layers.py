"""Seeded random programs in the shapes of real models: `random_layers(seed)`.

Each statement takes the one before it through a bias, a normalisation, a product, a distance or the like. Programs
over the whole language seldom have such structure, which the passes that save work look for.
`python -m tests.layers SEED` prints one.
"""

import itertools
import math
import random
import sys

from tests.programs import PREAMBLE, Array, Chooser, Extent, Program, brackets

POINTS = 9000  # the most iterations of one statement
EXTENTS = [2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 21, 24, 32, 33, 37, 48, 64, 67, 70, 131]
ACTIVATIONS = "{} | {} | tanh({}) | sin({}) | sigmoid({}) | relu({} - 0.137) | exp(-sq({})) | softplus({})"


class Stack(Chooser):
    """Writes one kernel. An axis is named by its index; `top` is the latest array, over the axes `axes`."""

    def __init__(self, rng, points=POINTS, elements=POINTS // 3):
        """A statement has at most `points` iterations, and the first argument at most so many `elements`."""
        self.rng, self.numbers, self.points, self.elements = rng, itertools.count(), points, elements
        self.extents, self.parameters, self.lines = {}, [], []
        self.axes = self.first_axes()
        self.top = self.argument(self.axes)

    def first_axes(self):
        axes = []
        for _ in range(self.pick([1, 2, 2, 2, 3, 3, 4])):
            axes.append(self.new_axis(axes, self.elements))
        return axes

    def volume(self, axes):
        return math.prod(self.extents[axis].value for axis in axes)

    def length(self, room):
        return self.pick([value for value in EXTENTS if value <= room] or [1])

    def new_axis(self, beside, points=None, like=None):
        """Sometimes as long as the axis `like`, which makes a square."""
        room = (points or self.points) // self.volume(beside)
        name = self.name("i")
        extent = Extent(name.upper(), self.length(room))
        is_square = like and self.extents[like].value <= room and self.chance(0.5)
        self.extents[name] = self.extents[like] if is_square else extent
        return name

    def some(self, axes, least=1):
        count = self.rng.randint(min(least, len(axes)), max(len(axes) - 1, min(least, len(axes))))
        chosen = self.rng.sample(axes, count)
        return [axis for axis in axes if axis in chosen]

    def argument(self, axes, kind="real", **details):
        """An element of a new argument."""
        array = Array(self.name("x"), kind, tuple(self.extents[axis] for axis in axes), **details)
        if axes:
            array.layout = self.pick("plain | plain | plain | plain | transposed | transposed | sliced | reversed")
            array.axis = self.rng.randrange(len(axes))
        self.parameters.append(array)
        return array.name + brackets(axes)

    def define(self, axes, value):
        element = self.name("y") + brackets(axes)
        ranges = ", ".join(f"{axis} in 0:{self.extents[axis].text}" for axis in axes)
        self.lines.append(f"{element} = {value}" + f" where {ranges}" * bool(axes))
        return element

    def push(self, axes, value):
        self.axes, self.top = axes, self.define(axes, self.pick(ACTIVATIONS).format(f"({value})"))

    def condition(self, axes):
        """On any of the axes, so that it may be the same for all terms of a sum."""
        first, second = self.pick(axes), self.pick(axes)
        form = self.pick("flags | data | {0} <= {1} | {0} + 2 > {1} | {0} % 3 != 1 | {0} != {1} | both")
        if form == "both":
            return f"{self.condition(axes)} and {self.condition(axes)}"
        if form == "flags":
            return self.argument(self.some(axes), "bool")
        return f"{self.argument(self.some(axes))} > -0.613" if form == "data" else form.format(first, second)

    def reduced(self, op, over, term, kept, filters=0.35, rank=""):
        condition = f" if {self.condition([*kept, *over])}" if self.chance(filters) else ""
        text = f"{op}[{', '.join(over)}{condition}]({term}{rank})"
        limits = {"min": "min({}, 5)", "max": "max({}, -5)", "logsumexp": "logaddexp({}, 0.5)"}
        return limits.get(op, "{}").format(text) if condition or rank else text

    @property
    def top_name(self):
        return self.top.partition("[")[0]

    def element_at(self, name, axis, position):
        return name + brackets(position if a == axis else a for a in self.axes)

    def split(self):
        over = self.some(self.axes)
        return over, [axis for axis in self.axes if axis not in over]

    def kernel(self, results):
        formals = ", ".join(f"{array.name}: {array.type}" for array in self.parameters)
        return "\n    ".join([f"kernel main({formals}) -> {', '.join(results)}:", *self.lines]) + "\n"

    # Layers

    def affine(self):
        scale, shift = (self.argument(self.some(self.axes, 0 if self.chance(0.2) else 1)) for _ in range(2))
        value = self.pick(["{} + {} * {}", "{} * {} + {}"]).format(self.top, scale, shift)
        if self.chance(0.3):
            value = f"{value} if {self.condition(self.axes)} else {self.pick(['0', self.top])}"
        self.push(self.rng.sample(self.axes, len(self.axes)) if self.chance(0.2) else self.axes, value)

    def normalise(self):
        over, kept = self.split()
        op, filters = self.pick([("mean", 0), ("mean", 0), ("sum", 0.6)])
        centre = self.define(kept, self.reduced(op, over, self.top, kept, filters))
        spread = self.define(kept, self.reduced(op, over, f"({self.top} - {centre})**2", kept, filters))
        along = self.pick([over, kept])
        scaled = f"({self.top} - {centre}) / sqrt({spread} + 0.1) * {self.argument(along)}"
        self.push(self.axes, f"{scaled} + {self.argument(along)}")

    def softmax(self):
        over, kept = self.split()
        condition = self.condition(self.axes) if self.chance(0.4) else None
        term = f"{self.top} if {condition} else -inf" if condition and self.chance(0.4) else self.top
        bindings = ", ".join(over) + f" if {condition}" * (bool(condition) and term == self.top)
        total = f"logsumexp[{bindings}]({term})"
        total = self.define(kept, f"logaddexp({total}, 0.5)" if condition else total)
        value = f"exp({self.top} - {total})"
        self.axes, self.top = self.axes, self.define(self.axes, value + f" if {condition} else 0" * bool(condition))

    def pool(self):
        over, kept = self.split()
        term = self.pick(["{}", "{} * {}", "tanh({} + {})"]).format(self.top, self.argument(self.some(self.axes)))
        self.push(kept, self.reduced(self.pick("sum | sum | sum | logsumexp"), over, term, kept))

    def gated(self):
        """A filter on a weight's own axes passes all terms of that weight's gradient, or none."""
        (over, kept), along = self.split(), self.some(self.axes)
        shuffled = self.rng.sample(self.axes, len(self.axes))
        term = f"{self.top} * {self.argument(along)} * {self.argument(shuffled)}"
        self.push(kept, f"sum[{', '.join(over)} if {self.condition(along)}]({term})")

    def product(self):
        """With batch axes or none, and sometimes a third factor."""
        inner = self.pick(self.axes)
        new, kept = self.new_axis(self.axes, like=self.pick(self.axes)), [a for a in self.axes if a != inner]
        batch = self.some(kept, 0) if self.chance(0.3) else []
        factors = [self.top, self.argument([*batch, *self.rng.sample([inner, new], 2)])]
        factors += [self.argument(self.some([*self.axes, new]))] if self.chance(0.25) else []
        total = self.reduced("sum", [inner], " * ".join(factors), [*kept, new])
        self.push(
            [*kept, new], f"{total} / {self.extents[inner].text}" + f" + {self.argument([new])}" * self.chance(0.4)
        )

    def pairs(self):
        inner = self.pick(self.axes)
        new, kept = self.new_axis(self.axes, like=self.pick(self.axes)), [a for a in self.axes if a != inner]
        gap = self.pick("({})**2 | ({})**2 | abs({})").format(f"{self.top} - {self.argument([new, inner])}")
        distance = f"sum[{inner}]({gap}) / {self.extents[inner].text}"
        op = self.pick("sum | sum | logsumexp | min | max")
        term = f"exp(-{distance}) * {self.argument([new])}" if op == "sum" else f"{self.argument([new])} - {distance}"
        rank = f", rank={self.pick([1, 2])}" if op in ("min", "max") and self.chance(0.4) else ""
        self.push(kept, self.reduced(op, [new], term, kept, rank=rank))

    def extreme(self):
        """The offsets keep the terms apart, so that the winner is the same in both precisions."""
        over, kept = self.split()
        self.push(kept, self.reduced(self.pick("min | max"), over, f"{self.top} + {self.argument(self.axes)}", kept))

    def window(self):
        axis = self.pick(self.axes)
        tap = self.new_axis(self.axes, min(self.points, 5 * self.volume(self.axes)))
        position = self.pick("pad | pad | clamp | wrap | reflect") + f"({self.pick(['', '2 * '])}{axis} + {tap} - 1)"
        read = self.element_at(self.top_name, axis, position)
        weight = self.argument([*self.some([a for a in self.axes if a != axis], 0), tap])
        self.push(self.axes, self.reduced("sum", [tap], f"{read} * {weight}", self.axes, 0.15))

    def gather(self):
        axis = self.pick(self.axes)
        others = [a for a in self.axes if a != axis]
        new = self.new_axis(others, self.elements)
        row = self.argument([new], "int", positions=self.extents[axis])
        read = self.element_at(self.top_name, axis, row)
        self.push([new if a == axis else a for a in self.axes], f"{read} * {self.argument([new])}")

    def running(self):
        axis = self.pick(self.axes)
        name, sign = self.name("y"), self.pick("- | +")
        earlier = self.element_at(name, axis, f"pad({axis} {sign} 1)")
        element, decay = name + brackets(self.axes), f"sin({self.argument(self.some(self.axes))})"
        self.lines += [
            f"{name}: real{brackets(self.extents[a].text for a in self.axes)}",
            f"{element} = {self.top} + 0.9 * {decay} * {earlier} scan {'-' * (sign == '+')}{axis}",
        ]
        self.top = element


def random_layers(seed):
    stack = Stack(random.Random(seed))
    layers = [stack.affine, stack.normalise, stack.softmax, stack.pool, stack.gated, stack.pairs, stack.product] * 2
    layers += [stack.product, stack.extreme, stack.window, stack.gather, stack.running]
    results = []
    for _ in range(stack.pick([1, 1, 2, 2, 3, 4])):
        if stack.axes:
            stack.pick(layers)()
            results = [*(name for name in results if stack.chance(0.15)), stack.top_name]
    return Program(seed, f"{PREAMBLE}\n{stack.kernel(results)}", stack.parameters, {})


if __name__ == "__main__":
    print(random_layers(int(sys.argv[1])))
