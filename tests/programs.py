"""Seeded random programs over the whole language, with valid inputs: `random_program(seed)`.

Functions are applied inside their domains, recurrences contract, and thresholds avoid round numbers, so that
two correct implementations agree. Only the last statement may give an infinity or NaN.
`python -m tests.programs SEED` prints one.
"""

import itertools
import math
import random
import sys
from dataclasses import dataclass, field

import numpy as np

POINTS = 2500  # the most iterations of one statement, which keeps the interpreter quick
MOST_ARGUMENTS = 5

PREAMBLE = """\
const half = 1 / 2
def sq(u) = u * u
def blend(u, v) = half * u + sq(sin(v))
def bent(u, v) = round(2 * u) + v deriv cos(v), 1 + sin(u)
const taps = [[0.25, -1 / 3, 2], [1, 0, sqrt(2)]]
const jumps = [2, 0, 1]
def ends(a, n) = a[pad(n)] - a[pad(n + 1)]
"""

# In a template R, C, I and B stand for real, complex, integer and boolean expressions. X is an element of a
# real argument, which is exact and at most 2 in size.
TEMPLATES = {
    "real": [
        "R + R | R - R | R * R | R * R | R * R | X * X | (X - X)**2",
        "R + R | R * R | -R | R * 0.75 | R + 2 | R / (1.5 + sq(R)) | R^2 | X**3 | blend(R, R) | R * B | I / 4",
        "exp(X) | exp(-sq(R)) | tanh(R) | sin(R) | cos(R) | sigmoid(R) | sqrt(1 + sq(R)) | log(1.5 + sin(R))",
        "exp2(X) | expm1(X) | log2(3 + X) | log10(3 + X) | log1p(sq(R)) | rsqrt(1 + sq(R)) | tan(X / 2) | sinc(R)"
        " | asin(X / 3) | acos(X / 3) | atan(R) | sinh(X) | cosh(X) | asinh(R) | acosh(4 + X) | atanh(X / 3)"
        " | erf(R) | erfc(R) | lgamma(3 + X) | digamma(3 + X) | softplus(R) | abs2(R) | logaddexp(R, R)"
        " | atan2(R, 3 + X) | hypot(R, 3 + X) | xlogy(R, 3 + X) | (3 + X)**X | (3 + X)**1.5 | (3 + X)**-2 | pi * R",
        "silu(R) | gelu(R) | logsigmoid(R) | erfinv(X / 3) | i0e(R + 0.137) | i1e(5 * R) | R * normal(3, I)"
        " | bent(X, R) | R * uniform(I, I, I) | R if uniform(7, I) > 0.3 else 0"
        " | taps[wrap(I), jumps[clamp(I)]] * R | ends(jumps, I) * R",
        "min(R, R) | max(R, R) | relu(R - 0.137) | abs(R + 0.137) | clip(R, -0.613, 0.719) | sign(X) * R"
        " | floor(2 * X) | ceil(2 * X) | round(2 * X) | X % 0.75 | X // 0.75 | stop_gradient(R) * R"
        " | R if B else R | R if B else 0 | f64(R)",
    ],
    "complex": [
        "C + C | C - R | C * C | R * C | C * conj(C) | -C | complex(R, R) | cis(R) | R + 1j * R | C if B else R",
        "exp(-1j * R) | C / (3 + cis(R)) | R / (2j + cis(R)) | C**2 | sqrt(2 + cis(R)) | log(2 + cis(R))"
        " | exp(complex(X, X)) | sin(complex(X, X)) | tanh(cis(R)) | (2 + cis(R))**1.5",
    ],
    "int": [
        "I + I | I - I | I * 2 | I // 2 | I % 3 | min(I, I) | max(I, 1) | abs(I) | -I | clip(I, 0, 2) | int(2 * X)"
        " | I if B else I | B + B | I // (I % 3) | (I % 3)**2"
        " | I & I | I|2 | xor(I, I) | ~I | I << 1 | I >> 1 | I & 3 | 1 << I % 3 | I >> I % 3"
    ],
    "bool": [
        "R > 0.137 | X < X | -0.5 < X <= 1 | I < I | I != I | I % 2 == 0 | B and B | B or B | not B | isfinite(R)"
        " | B & ~B | xor(B, B)"
    ],
}
NARROWING = {
    "real": "f64(f16(X)) | bf16(X) * R | R * i8(64 * X) / 64",
    "int": "i8(64 * X) % 3 | u8(I) | i32(2 * X) | i16(I)",
}
FROM_COMPLEX = "real(C) | imag(C) | abs2(C) | abs(C + 0.137j) | angle(2 + cis(R))"
KINDS = {"R": "real", "C": "complex", "I": "int", "B": "bool"}


@dataclass(frozen=True)
class Extent:
    text: str
    value: int
    parts: tuple = ()  # a subscript's template, then the extents of the indices that keep it in range


@dataclass(eq=False)
class Index:
    name: str
    extent: Extent
    used: bool = False
    inferred: bool = False  # it stands alone on some axis, so its range need not be written
    disputed: bool = False  # it also stands alone on an axis of another extent

    def __str__(self):
        self.used = True
        return self.name


@dataclass(eq=False)
class Array:
    name: str
    kind: str
    shape: tuple
    positions: Extent | None = None  # its entries are subscripts of such an axis
    ascending: bool = False  # they are the bounds of ragged rows
    default: float | None = None
    layout: str = "plain"
    axis: int = 0  # where the layout applies

    @property
    def type(self):
        return self.kind + brackets(extent.text for extent in self.shape)

    def draw(self, rng, precision):
        """Data that single precision holds exactly, in this argument's layout."""
        shape = whole = [extent.value for extent in self.shape]
        if self.layout == "broadcast":
            shape = [1 if axis == self.axis else extent for axis, extent in enumerate(whole)]
        if self.kind == "bool":
            data = rng.random(shape) < 0.6
        elif self.kind == "int":
            low, high = (0, self.positions.value + self.ascending) if self.positions else (-3, 4)
            dtype = (np.int64, np.int32, np.int16 if high < 2**15 else np.int32)[len(self.name + self.layout) % 3]
            data = rng.integers(low, high, shape, dtype=dtype)
            data = np.sort(data) if self.ascending else data
        else:
            parts = rng.uniform(-2, 2, [2, *shape]).astype(np.float32).astype(precision)
            data = parts[0] + 1j * parts[1] if self.kind == "complex" else parts[0]
        if not shape:
            return data.item()
        return np.broadcast_to(data, whole) if self.layout == "broadcast" else laid_out(data, self.layout, self.axis)


def laid_out(data, layout, axis=0):
    """The same values, arranged otherwise in memory."""
    if layout == "transposed":
        return np.moveaxis(np.moveaxis(data, axis, -1).copy(), -1, axis)
    if layout == "reversed":
        return np.flip(np.flip(data, axis).copy(), axis)
    if layout == "sliced":
        return np.repeat(data, 2, axis)[(slice(None),) * axis + (slice(1, None, 2),)]
    return data


@dataclass
class Program:
    """`spec` holds the kernel `main`."""

    seed: int
    spec: str
    parameters: list
    sizes: dict  # those that are arguments

    def arguments(self, precision="float64", variant=0):
        """Inputs by name. Another `variant` has other values, and the same layouts."""
        rng = np.random.default_rng([self.seed, variant])
        return {array.name: array.draw(rng, precision) for array in self.parameters} | self.sizes

    @property
    def differentiable(self):
        return [array.name for array in self.parameters if array.kind in ("real", "complex")]

    def __str__(self):
        inputs = (f"{a.name}: {[extent.value for extent in a.shape]} {a.layout}" for a in self.parameters)
        return f"# seed {self.seed}; {', '.join(inputs)}; {self.sizes}\n{self.spec}"


def brackets(items):
    text = ", ".join(map(str, items))
    return f"[{text}]" if text else ""


def points(scope):
    return math.prod(max(index.extent.value, 1) for index in scope)


class Chooser:
    """Choices from `self.rng`, and names from `self.numbers`."""

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, options):
        return self.rng.choice(options.split(" | ") if isinstance(options, str) else options)

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"


@dataclass
class Writer(Chooser):
    """Writes one kernel, and invents arguments as its formulas come to need them."""

    rng: random.Random
    sizes: list
    numbers: itertools.count
    has_loop = is_narrow = False
    uses_complex: bool
    parameters: list = field(default_factory=list)
    arrays: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    callees: list = field(default_factory=list)

    def indices(self, count, scope=()):
        """Up to `count` new indices, as far as the budget allows."""
        extents, found = self.sizes + [extent for array in self.arrays for extent in array.shape], []
        for _ in range(count):
            fitting = [extent for extent in extents if points([*scope, *found]) * extent.value <= POINTS]
            if fitting:
                found.append(Index(self.name("i"), self.pick(fitting)))
        return found

    # Reads

    def argument(self, kind, shape, **details):
        layout = self.pick("plain | plain | plain | transposed | transposed | sliced | reversed | broadcast")
        array = Array(self.name("x"), kind, tuple(shape), **details)
        if shape:
            array.layout, array.axis = layout, self.rng.randrange(len(shape))
        self.parameters.append(array)
        return array

    def shape_over(self, scope):
        """Favours inner indices, and sometimes gives an axis room for a strided or shifted subscript."""
        chosen = [index for index in scope if self.chance(0.85 if index is scope[-1] else 0.6)][-3:]
        shape = [index.extent for index in self.rng.sample(chosen, len(chosen))]
        if shape and self.chance(0.25):
            a, b = shape[0], self.pick(scope).extent
            shape[0] = self.pick(
                [
                    Extent(f"({a.text} + {b.text})", a.value + b.value, ("{} + {}", a, b)),
                    Extent(f"(2 * {a.text} + {b.text})", 2 * a.value + b.value, ("2 * {} + {}", a, b)),
                    Extent(f"({a.text} + 2 * {b.text})", a.value + 2 * b.value, ("{} + 2 * {}", a, b)),
                    Extent(f"({a.text} * {b.text})", a.value * b.value, (f"{b.text} * {{}} + {{}}", a, b)),
                    Extent(f"(3 * {a.text} + 1)", 3 * a.value + 1, ("3 * {} + 1", a)),
                ]
            )
        return shape if math.prod(extent.value for extent in shape) <= 2 * POINTS else shape[-1:]

    def alone(self, index):
        index.inferred = True
        return str(index)

    def subscript(self, extent, scope, left=False):
        def over(wanted):
            return [index for index in scope if index.extent == wanted]

        if extent.parts and all(map(over, extent.parts[1:])) and self.chance(0.9):
            return extent.parts[0].format(*(self.pick(over(part)) for part in extent.parts[1:]))
        if over(extent) and self.chance(0.55 if left else 0.88):
            index = over(extent)[-1] if self.chance(0.6) else self.pick(over(extent))
            if self.chance(0.88):
                return self.alone(index)
            return self.pick([f"{extent.text} - 1 - {index}", f"{index} // 2"])
        if not scope:
            return self.pick(["0", f"{extent.text} - 1"]) if extent.value else "pad(0)"
        if extent.value and self.chance(0.5 if left else 0.25):
            return self.lookup(extent, scope)
        form = self.pick("{0} - 1 | {0} + 2 | 2 * {0} - 1 | 3 - {0} | {0} + {1} - 2 | {0} - {1} | {0}")
        position = form.format(self.pick(over(extent) or scope), self.pick(scope) if "{1}" in form else None)
        guards = ["pad({})"] * 3 + ([] if left else ["pad({}, 1)"])
        if extent.value:
            guards += ["wrap({})", "clamp({})", "reflect({})", f"({{}}) % {extent.text}"]
        guard = self.pick(guards)
        return guard.format(position)

    def lookup(self, extent, scope):
        if self.chance(0.25):
            return f"{self.pick('wrap | clamp | pad')}(int(floor(4 * {self.exact(scope)})))"
        chosen = self.rng.sample(scope, min(len(scope), self.pick([1, 1, 2])))
        table = self.argument("int", [index.extent for index in chosen], positions=extent)
        return self.pick("{} | {} | pad({} - 1)").format(table.name + brackets(map(self.alone, chosen)))

    def element(self, array, scope):
        subscripts = [self.subscript(extent, scope) for extent in array.shape]
        if array.kind == "bool" or sum(text.startswith("pad(") for text in subscripts) > 1:
            subscripts = [text.replace(", 1)", ")") if text.startswith("pad(") else text for text in subscripts]
        return array.name + brackets(subscripts)

    def read(self, kind, scope, arguments_only=False):
        def usable(arrays):
            return [array for array in arrays if array.kind == kind and not array.positions]

        computed, given = [] if arguments_only else usable(self.arrays), usable(self.parameters)
        if computed and self.chance(0.55):
            return self.element(computed[-1] if self.chance(0.6) else self.pick(computed), scope)
        if given and (len(self.parameters) >= MOST_ARGUMENTS or self.chance(0.4)):
            extents = {index.extent for index in scope}
            return self.element(self.pick([a for a in given if a.shape and set(a.shape) <= extents] or given), scope)
        shape = self.shape_over(scope) if scope else [self.pick(self.sizes)] * self.chance(0.5)
        default = 0.25 if kind == "real" and not shape and self.chance(0.3) else None
        return self.element(self.argument(kind, shape, default=default), scope)

    def exact(self, scope):
        return self.read("real", scope, arguments_only=True)

    # Expressions

    def leaf(self, kind, scope):
        if kind in ("int", "bool") and scope and self.chance(0.6):
            form = self.pick("{0} | {0} | {0} - {1}" if kind == "int" else "{0} > 0 | {0} != {1} | {0} <= {1}")
            return f"({form.format(self.pick(scope), self.pick(scope) if '{1}' in form else None)})"
        if kind == "int" and self.chance(0.4):
            return self.pick(["2", self.pick(self.sizes).text])
        if kind == "real" and scope and self.chance(0.04):
            index = self.pick(scope)
            return f"({self.argument(kind, [index.extent]).name}[{index} - 1] if {index} > 0 else 0)"
        if kind == "real" and scope and self.chance(0.04):
            tap, index = self.name("i"), self.pick(scope)
            array = self.argument(kind, [index.extent]).name
            return f"sum[{tap}](taps[1, {tap}] * ends({array}, {index} - jumps[{tap}]))"
        return self.read(kind, scope)

    def expression(self, kind, scope, depth):
        if depth <= 0 or self.chance(0.1):
            return self.leaf(kind, scope)
        if self.chance(0.1 if kind == "bool" else 0.22):
            return self.reducer(kind, scope, depth)
        if self.is_narrow and kind in NARROWING and self.chance(0.1):
            return self.fill(self.pick(NARROWING[kind]), scope, depth - 1)
        from_complex = kind == "real" and self.uses_complex and self.chance(0.2)
        return self.fill(self.pick(FROM_COMPLEX if from_complex else self.pick(TEMPLATES[kind])), scope, depth - 1)

    def fill(self, template, scope, depth):
        def part(letter):
            if letter in KINDS:
                return self.expression(KINDS[letter], scope, depth)
            return self.exact(scope) if letter == "X" else letter

        return f"({''.join(map(part, template))})"

    def ranges(self, index, scope):
        """A written range inside the index's extent, or None for the whole of it."""
        stop = index.extent.text
        if self.chance(0.75):
            return None
        if not scope or self.chance(0.2):
            return self.pick([f"1:{stop}", f"0:{stop} - 1", f"0:{stop} // 2"])
        outer = self.pick(scope)
        if self.chance(0.35):
            rows = Extent(f"({outer.extent.text} + 1)", outer.extent.value + 1)
            bounds = self.argument("int", [rows], positions=index.extent, ascending=True).name
            outer.disputed = True
            return f"{bounds}[{outer}]:{bounds}[{outer} + 1]"
        near = [f"{outer}:{stop}", f"max({outer} - 2, 0):min({outer} + 2, {stop})"]
        return self.pick([*near, f"0:{outer} + 1" if outer.extent == index.extent else f"0:min({outer}, {stop})"])

    def binding(self, index, written=None):
        if written is None and index.inferred and not index.disputed and self.chance(0.9):
            return index.name
        return f"{index.name} in {written or f'0:{index.extent.text}'}"

    def where(self, indices, written=None):
        bindings = [self.binding(index, (written or {}).get(index)) for index in indices]
        clauses = [binding for binding in bindings if " in " in binding]
        return f" where {', '.join(clauses)}" if clauses else ""

    def reducer(self, kind, scope, depth, finite=True):
        op = self.pick(
            {
                "real": "sum | sum | sum | sum | sum | mean | prod | min | max | logsumexp | softmax",
                "complex": "sum | sum | sum | mean | prod",
                "int": "sum | min | max | argmin | argmax",
                "bool": "any | all",
            }[kind]
        )
        bound = self.indices(1 if op.startswith("arg") else self.pick([1, 1, 1, 2]), scope)
        if not bound:
            return self.leaf(kind, scope)
        inner = [*scope, *bound]
        written = [self.ranges(index, [*scope, *bound[:n]]) for n, index in enumerate(bound)]
        condition = f" if {self.expression('bool', inner, self.pick([0, 1]))}" if self.chance(0.2) else ""
        rank = ""
        if op.removeprefix("arg") in ("min", "max") and self.chance(0.3):
            rank = f", rank={self.pick([1, 2, *(index for index in scope if index.extent.value < 6)])}"
        may_be_empty = bool(any(written) or condition or rank or not all(index.extent.value for index in bound))
        if op == "mean" and may_be_empty and finite:
            op = "sum"
        if op.startswith("arg"):
            body = self.fill(self.pick("X | X - X | abs(X - X) | I"), inner, 0)
        elif op == "softmax":
            body = ", ".join(self.expression(kind, inner, depth - 1) for _ in range(2))
        elif op == "prod":
            small = kind == "real" and points(bound) < 6
            body = self.fill(
                "X" if small else f"1 + {'sin' if kind == 'real' else 'cis'}(R) / {points(bound)}", inner, 1
            )
        elif kind in ("real", "complex") and self.chance(0.35):
            body = " * ".join(self.read(kind, inner) for _ in range(self.pick([2, 2, 3])))
        else:
            body = self.expression(kind, inner, depth - 1)
        text = f"{op}[{', '.join(map(self.binding, bound, written))}{condition}]({body}{rank})"
        if not may_be_empty or not finite:
            return text
        limits = {"min": "min({}, 3)", "max": "max({}, -3)", "logsumexp": "logaddexp({}, 0.5)"}
        return limits.get(op, "{}").format(text)

    # Statements

    def float_kind(self):
        return "complex" if self.uses_complex and self.chance(0.5) else "real"

    def value(self, kind, scope, finite=True):
        depth = self.pick([1, 2, 2, 3])
        if kind != "bool" and self.chance(0.55):
            return self.reducer(kind, scope, depth, finite)
        return self.expression(kind, scope, depth)

    def result(self, kind, indices):
        return Array(self.name("y"), kind, tuple(index.extent for index in indices))

    def definition(self, last):
        kind = self.pick("int | bool") if self.chance(0.04 if last else 0.15) else self.float_kind()
        scope = self.indices(self.pick([0, 1, 1, 1, 2, 2, 3]))
        array, written = self.result(kind, scope), {}
        value = self.value(kind, scope, finite=not last)
        if kind == "real" and scope and self.chance(0.2):
            self.lines.append(f"{array.name}: {array.type}{self.pick(['', ' = 0.5'])}")
            written = {scope[-1]: self.ranges(scope[-1], scope[:-1])}
        self.lines.append(f"{array.name}{brackets(scope)} = {value}{self.where(scope, written)}")
        return [array]

    def einstein(self, last):
        kind, indices = self.float_kind(), self.indices(self.pick([1, 2, 2, 3, 3, 4]))
        kept = [index for index in indices[1:] if self.chance(0.6)]
        value = " * ".join(self.read(kind, indices) for _ in range(self.pick([1, 2, 2, 3])))
        if self.chance(0.3):
            value += f" * {self.expression('real', indices, 1)}"
        op = ""
        if kind == "real" and (last or all(index.extent.value for index in indices)) and self.chance(0.35):
            op = self.pick(["min ", "max ", "logsumexp "])
        array, left = self.result(kind, kept), brackets(kept)
        self.lines.append(f"{op}{array.name}{left} := {value}{self.where([i for i in indices if i.used])}")
        return [array]

    def updates(self, last):
        kind = "int" if self.chance(0.08) else self.float_kind()
        outer = self.indices(self.pick([1, 1, 2]))
        array, operators = self.result(kind, outer), "+= | += | -=" + " | max= | min=" * (kind != "complex")
        if kind == "real" and self.chance(0.3):
            value = self.expression(kind, outer, 1)
            self.lines.append(f"{array.name}{brackets(outer)} = {value}{self.where(outer)}")
        else:
            fill = self.pick(["", "", " = 1", " = -inf" if last and kind == "real" else ""])
            operators = "max=" if fill == " = -inf" else operators
            self.lines.append(f"{array.name}: {array.type}{fill}")
        for _ in range(self.pick([1, 1, 2])):
            scope = [Index(self.name("i"), extent) for extent in array.shape if self.chance(0.6)]
            scope += self.indices(self.pick([1, 1, 2]), scope)
            left = brackets(self.subscript(extent, scope, left=True) for extent in array.shape)
            value = self.expression(kind, scope, self.pick([0, 1, 2]))
            where, operator = self.where([index for index in scope if index.used]), self.pick(operators)
            if kind != "int" and operators != "max=" and self.chance(0.2):
                operator, value = "*=", f"1 + {'sin' if kind == 'real' else 'cis'}(real({value})) / {points(scope) + 1}"
            self.lines.append(f"{array.name}{left} {operator} {value}{where}")
        return [array]

    def scan(self, last):
        kind, scope = self.float_kind(), self.indices(self.pick([1, 2, 2, 3]))
        array = self.result(kind, scope)
        scanned = self.rng.sample(scope, min(len(scope), self.pick([1, 1, 2])))
        signs = {index: self.pick("- | - | +") for index in scanned}

        def earlier(changes):
            return array.name + brackets(changes.get(index, index) for index in scope)

        def back(index, steps=1):
            return {index: f"pad({index} {signs[index]} {steps})"}

        first, others = scanned[0], [index for index in scope if index not in scanned]
        reads = [earlier(back(index, self.pick([1, 1, 2]))) for index in scanned]
        if len(scanned) == 2 and self.chance(0.5):
            reads.append(earlier(back(first) | {scanned[1]: f"pad({scanned[1]} {self.pick('+ | -')} 1)"}))
        elif others and points(scope) * others[0].extent.value <= POINTS and self.chance(0.4):
            mixed = Index(self.name("i"), others[0].extent)
            term = f"sin({self.exact([*scope, mixed])}) * {earlier(back(first) | {others[0]: mixed})}"
            reads.append(f"mean[{mixed}]({term})")
        elif others and self.chance(0.3):
            reads.append(earlier(back(first) | {others[0]: f"wrap({others[0]} + 1)"}))
        elif signs[first] == "-" and self.chance(0.3):
            reads.append(f"({earlier({first: f'{first} - 1'})} if {first} > 0 else 1)")
        forms = ["{}", "sin({1}) * {0}"] + ["tanh({})", "max({0}, {1})", "logaddexp({0}, {1})"] * (kind == "real")
        terms = [self.pick(forms).format(read, self.exact(scope)) for read in reads]
        value = f"{self.expression(kind, scope, 1)} + ({' + '.join(terms)}) * {0.9 / len(terms):.2f}"
        where = self.where([index for index in scope if index.disputed])
        order = ", ".join(("" if signs[index] == "-" else "-") + index.name for index in scanned)
        self.lines += [f"{array.name}: {array.type}", f"{array.name}{brackets(scope)} = {value}{where} scan {order}"]
        return [array]

    def loop(self, last):
        """Steps that rewrite, set a part of or add to one or two states, and stay bounded."""
        kind, outside = self.float_kind(), len(self.arrays)
        scopes = [self.indices(self.pick([1, 1, 2])) for _ in range(self.pick([1, 2]))]
        states = [self.result(kind, scope) for scope in scopes]
        for array, scope in zip(states, scopes, strict=True):
            self.lines += [f"{array.name}: {array.type}", f"{array.name}{brackets(scope)} = {self.read(kind, scope)}"]
        self.arrays += states
        step, lines = Index(self.name("t"), min(self.sizes, key=lambda size: abs(size.value - 5))), []
        for _ in range(self.pick([1, 2, 3])):
            array, operator = self.pick(states), self.pick("= | = | +=")
            own = [
                Index(self.name("i"), extent) if self.chance(0.7) or not extent.value else None
                for extent in array.shape
            ]
            scope = list(filter(None, own))
            left = brackets(index or f"wrap({self.pick(['', '2 * '])}{step})" for index in own)
            state = self.element(self.pick(states), [*scope, step])
            value = f"0.5 * {state} + {self.expression(kind, [*scope, step], self.pick([0, 1]))}"
            value = f"0.3 * {'sin' if kind == 'real' else 'cis'}(real({value}))"
            ranges = {index: self.ranges(index, [step]) for index in scope[-1:]}
            lines.append(f"    {array.name}{left} {operator} {value}{self.where(scope, ranges)}")
        condition = f" while {self.expression('bool', [step], 0)} or {step} < 2" if self.chance(0.2) else ""
        self.lines += [f"for {self.pick(['', '-'])}{step} in 0:{step.extent.text}{condition}:", *lines]
        del self.arrays[outside:]
        return states

    def window(self, last):
        """A strided correlation, whose extent is inferred from a shifted subscript."""
        signal, taps, stride = self.pick(self.sizes), self.pick(self.sizes), self.pick([1, 2, 3])
        if not taps.value or signal.value * taps.value > POINTS:
            return self.definition(last)
        x, w, i, k = self.argument("real", [signal]), self.argument("real", [taps]), self.name("i"), self.name("i")
        count = max((signal.value - taps.value) // stride + 1, 0)
        extent = Extent(f"max(({signal.text} - {taps.text}) // {stride} + 1, 0)", count)
        array = Array(self.name("y"), "real", (extent,))
        op = self.pick("sum | sum | max")
        self.lines.append(f"{array.name}[{i}] = {op}[{k}]({x.name}[{stride} * {i} + {k}] * {w.name}[{k}])")
        return [array]

    def gradient(self, last):
        """Of a value that is sure to depend on one or two arrays."""
        known = [array for array in (*self.parameters, *self.arrays) if array.kind == "real"]
        scope = self.indices(self.pick([1, 2]))
        by = self.rng.sample(known, min(len(known), self.pick([1, 2]))) or [
            self.argument("real", self.shape_over(scope))
        ]
        value = " * ".join([*(f"sin({self.element(array, scope)})" for array in by), self.value("real", scope)])
        objective, arrays = self.name("e"), [Array(self.name("y"), "real", array.shape) for array in by]
        self.lines.append(f"{objective}{brackets(scope)} = {value}{self.where(scope)}")
        names = [", ".join(array.name for array in group) for group in (arrays, by)]
        self.lines.append(f"{names[0]} = grad({objective}, {names[1]})")
        return arrays

    def call(self, last):
        callee = Writer(self.rng, self.sizes, self.numbers, self.uses_complex)
        results, name, actual = callee.body(self.pick([1, 2]), outermost=False), self.name("part"), []
        self.callees.append(callee.source(name, results))
        for formal in callee.formals():
            if isinstance(formal, Extent):
                actual.append(formal.text)
                continue
            matches = [a for a in self.parameters if (a.type, a.positions) == (formal.type, None)]
            if formal.positions or not matches or self.chance(0.3):
                self.parameters.append(formal)
                matches = [formal]
            actual.append(self.pick(matches).name)
        arrays = [Array(self.name("y"), result.kind, result.shape) for result in results]
        self.lines.append(f"{', '.join(array.name for array in arrays)} = {name}({', '.join(actual)})")
        return arrays

    def body(self, count, outermost=True):
        """Writes `count` statements, and returns the results."""
        forms = (
            [self.definition] * 9 + [self.einstein, self.updates] * 3 + [self.scan] * 2 + [self.window, self.gradient]
        )
        for number in range(count):
            self.arrays += self.pick(forms + [self.call] * outermost)(outermost and number == count - 1)
        if outermost and self.has_loop:
            self.arrays += self.loop(True)
        unread = [array for array in self.arrays if sum(f"{array.name}[" in line for line in self.lines) < 2]
        return [array for array in self.arrays if array is self.arrays[-1] or array in unread or self.chance(0.25)]

    def formals(self):
        """The parameters, the sizes that no axis of theirs binds, then the parameters with defaults."""
        bound = {extent for array in self.parameters for extent in array.shape}
        free = [size for size in self.sizes if size not in bound and size.text.isidentifier()]
        required = [array for array in self.parameters if array.default is None]
        return required + free + [array for array in self.parameters if array.default is not None]

    def source(self, name, results):
        def declared(formal):
            if isinstance(formal, Extent):
                return f"{formal.text}: int"
            return f"{formal.name}: {formal.type}" + ("" if formal.default is None else f" = {formal.default}")

        header = f"kernel {name}({', '.join(map(declared, self.formals()))}) -> {', '.join(r.name for r in results)}:"
        return "\n    ".join([header, *self.lines]) + "\n"


def random_program(seed, has_loop=False, is_narrow=False):
    """One that `is_narrow` converts to narrow types, and has small sizes, which leave room for a batch."""
    rng = random.Random(seed)
    values = [
        rng.choice([3, 5, 8, 17, 19, 33, 67, 131]),
        rng.choice([2, 3, 5, 7, 16, 21, 37]),
        rng.choice([1, 2, 3, 4]),
    ]
    values = [value % 14 for value in values] if is_narrow else values
    if rng.random() < 0.15:
        values[rng.randrange(3)] = rng.choice([0, 1])
    sizes = [Extent(name, value) for name, value in zip("NMK", values, strict=True)]
    writer = Writer(rng, sizes + [Extent("3", 3)] * (rng.random() < 0.2), itertools.count(), rng.random() < 0.2)
    writer.has_loop, writer.is_narrow = has_loop, is_narrow
    results = writer.body(rng.choice([0, 0, 1] if has_loop else [1, 1, 2, 2, 3]))
    spec = "\n".join([PREAMBLE, *writer.callees, writer.source("main", results)])
    given = {formal.text: formal.value for formal in writer.formals() if isinstance(formal, Extent)}
    return Program(seed, spec, writer.parameters, given)


if __name__ == "__main__":
    print(random_program(int(sys.argv[1])))
