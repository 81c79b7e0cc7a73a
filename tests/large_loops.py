"""The layers of `large_programs.py` that step through time, as scans and as loops."""

from tests.programs import Extent, brackets


class LoopLayers:
    def repeat(self, first, counter, count):
        """Makes the lines from the `first` on the body of a loop."""
        self.lines[first:] = [f"for {counter} in 0:{count}:", *(f"    {line}" for line in self.lines[first:])]

    def cumulative(self):
        axis = self.pick(self.axes)
        name = self.declare(self.axes)
        self.lines.append(
            f"{name}{brackets(self.axes)} = {self.element_at(name, axis, f'pad({axis} - 1)')} + {self.top} scan {axis}"
        )
        self.push(self.axes, f"{name}{brackets(self.axes)} * rsqrt({self.extents[axis].text})")

    def recurrent(self):
        time, feature = self.axes[0], self.axes[-1]
        is_small = (
            self.extents[feature].value * self.volume(self.axes) <= self.points and self.extents[time].value <= 5003
        )
        if time == feature or not is_small:
            return self.running()
        name, inner = self.declare(self.axes), self.axis_of(self.extents[feature])
        earlier = name + brackets({time: f"pad({time} - 1)", feature: inner}.get(axis, axis) for axis in self.axes)
        mixed = (
            f"sum[{inner}]({self.argument([feature, inner])} * {earlier}) * 0.4 * rsqrt({self.extents[feature].text})"
        )
        self.lines.append(f"{name}{brackets(self.axes)} = tanh({mixed} + {self.top}) scan {time}")
        self.top = name + brackets(self.axes)

    def wide_cell(self):
        self.points = max(self.points, self.volume(self.axes) * self.extents[self.axes[-1]].value)
        self.recurrent()

    def steps(self):
        count = self.pick([n for n in (2, 3, 5, 17, 20) if n * self.volume(self.axes) <= self.points] or [2])
        state, outside = self.define(self.axes, self.top), len(self.lines)
        name, source, axes = state.partition("[")[0], self.top, self.axes
        self.top = state
        self.pick([self.stencil, self.stencil, self.cross, self.forces, self.stencil])()
        self.lines.append(f"{state} = 0.7 * {state} + 0.1 * tanh({self.top}) + 0.2 * {source} {self.ranges(axes)}")
        self.repeat(outside, self.name("t"), count)
        self.top = name + brackets(axes)

    def sources(self):
        """Each step adds a few terms to a large state."""
        (cell,), time, source = self.axes, self.axis_of(self.pick([3, 5, 20])), self.axis_of(self.pick([1, 7, 40]))
        state, place = self.define([cell], self.top), self.argument([time, source], "int", positions=self.extents[cell])
        self.top, outside = state, len(self.lines)
        self.lines.append(f"{self.at(cell, place)} += {self.argument([time, source])} {self.ranges([source])}")
        if self.chance(0.6):
            self.lines.append(
                f"{state} = 0.7 * {state} + 0.1 * ({self.neighbours(self.top_name)}) {self.ranges([cell])}"
            )
        self.repeat(outside, time, self.extents[time].text)

    def cell(self):
        """Its gates are blocks of one weight. It is a scan, or a loop with the input's product inside."""
        (time, row, feature), is_scan = self.axes, self.chance(0.7)
        unit, inner, gates = self.axis_of(self.extents[feature]), self.axis_of(self.extents[feature]), self.pick([2, 3])
        width = self.extents[feature]
        blocks = self.axis_of(Extent(f"{gates} * {width.text}", gates * width.value))
        own, given = (self.argument([blocks, axis]).partition("[")[0] for axis in (inner, feature))
        history = self.declare(axes := [time, row, unit])
        state = f"{history}[pad({time} - 1), {row}, {{}}]" if is_scan else f"{self.declare(axes[1:])}[{row}, {{}}]"

        def gate(number):
            place = f"{number} * {width.text} + {unit}"
            mixed = f"sum[{inner}]({own}[{place}, {inner}] * {state.format(inner)})"
            return f"(0.4 * {mixed} + sum[{feature}]({given}[{place}, {feature}] * {self.top})) * rsqrt({width.text})"

        new = f"tanh({gate(0)})" + f" * sigmoid({gate(2)})" * (gates == 3)
        value = f"0.5 * ({new} + sigmoid({gate(1)}) * {state.format(unit)})"
        self.axes, self.top = axes, history + brackets(axes)
        if is_scan:
            return self.lines.append(f"{self.top} = {value} {self.ranges(axes)} scan {time}")
        outside, ranges = len(self.lines), self.ranges(axes[1:])
        self.lines += [f"{state.format(unit)} = {value} {ranges}", f"{self.top} = {state.format(unit)} {ranges}"]
        self.repeat(outside, time, self.extents[time].text)

    def leapfrog(self):
        """Two states that hand their values on, and a probe that takes a few entries in each step."""
        axes, time, probe = self.axes, self.axis_of(self.pick([3, 5, 18])), self.axis_of(self.pick([2, 7, 40]))
        now, before = self.define(axes, self.top), self.define(axes, f"0.9 * {self.top}")
        self.top, axis = now, self.longest()
        trace, place = self.declare([time]), self.argument([probe], "int", positions=self.extents[axis])
        outside, speed = len(self.lines), self.argument(self.some(axes))
        change = f"0.1 * {speed} * tanh({self.neighbours(self.top_name)})"
        following = self.define(axes, f"1.2 * {now} - 0.5 * {before} + {change}")
        self.lines += [f"{before} = {now} {self.ranges(axes)}", f"{now} = {following} {self.ranges(axes)}"]
        picked = self.top_name + brackets(place if one == axis else "0" for one in axes)
        gain = self.argument([time, probe])
        self.lines.append(
            f"{trace}[{time}] += {picked} * {gain} {self.ranges([probe])}"
            if self.chance(0.6)
            else f"{trace}[{time}] max= sum[{probe}]({picked} * {gain})"
        )
        self.repeat(outside, time, self.extents[time].text)
        self.top = self.define(axes, f"{now} + mean[{probe}t]({trace}[{probe}t])")
