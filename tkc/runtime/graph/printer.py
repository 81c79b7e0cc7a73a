"""Prints a nest as nested loops, with a name for each reducer and each value that is used twice.

    nest row_norms
        parallel i in 0:$1000:
            sum1 = sum over d in 0:3:
                t1 = x[i * 3 + d]
                t1 * t1
            y[i] = sqrt(sum1)

`$1000` is a size: the planner sees its value, and the compiled code gets it as a parameter. Subscripts are offsets into
a buffer. A value stands just inside the innermost loop that it depends on. Equal nests give equal text.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from .nodes import TRUE, ZERO, Axis, Buffer, Node, graph_nodes

LONGEST_UNNAMED = 60  # characters
INDENT = "    "
ATOM_PRECEDENCE = 9
INFIX_OPERATORS = {
    "or": ("or", 1),
    "and": ("and", 2),
    **{op: (sign, 4) for op, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()},
    **{op: (sign, 5) for op, sign in {"add": "+", "sub": "-"}.items()},
    **{op: (sign, 6) for op, sign in {"mul": "*", "div": "/", "quotient": "//", "remainder": "%"}.items()},
}
PREFIX_OPERATORS = {"not": ("not ", 3), "neg": ("-", 7)}


class PrintableNest(Protocol):
    """A `Nest`, which also has `outer`; or a `TiledNest`, which has `grid`, `thread_axes` and `gate`."""

    @property
    def name(self) -> str: ...

    @property
    def effects(self) -> tuple[Node, ...]: ...


class Phrase(NamedTuple):
    text: str
    precedence: int = ATOM_PRECEDENCE

    def at(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class PrintedLoop:
    def __init__(self, axes: frozenset[Axis]) -> None:
        self.axes = axes
        self.lines: list[str] = []
        self.phrases: dict[Node, Phrase] = {}


def format_nest(nest: PrintableNest) -> str:
    """The text of a `Nest` or a `TiledNest`, ending with a newline."""
    printer, root = NestPrinter(nest.effects), PrintedLoop(frozenset())
    headers = []
    if (gate := getattr(nest, "gate", TRUE)) is not TRUE:
        headers.append(f"only if {printer.phrase(gate, [root]).text}")
    outer: list[Axis] = []
    for word, attribute in (("parallel", "outer"), ("grid", "grid"), ("threads", "thread_axes")):
        if axes := getattr(nest, attribute, ()):
            headers.append(f"{word} {', '.join(printer.range_of(axis, axis.count, [root]) for axis in axes)}")
            outer += axes
    loops = [root, PrintedLoop(frozenset(outer))] if headers else [root]
    printer.effects(nest.effects, loops)
    if headers:
        root.lines += [f"{'; '.join(headers)}:", *indented(loops[1].lines)]
    return "".join(f"{line}\n" for line in (f"nest {nest.name}", *indented(root.lines)))


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def opens_block(node: Node) -> bool:
    return node.is_binder or node.op in ("stage", "fused_effects")


def enclosing_loops(node: Node, loops: Sequence[PrintedLoop]) -> Sequence[PrintedLoop]:
    """The loops around a node, up to the innermost that it depends on."""
    return loops[: 1 + max((depth for depth, loop in enumerate(loops) if loop.axes & node.free), default=0)]


class NestPrinter:
    def __init__(self, effects: Sequence[Node]) -> None:
        self.uses = Counter(arg for node in graph_nodes(effects) for arg in node.args)
        self.names: dict[Axis | Buffer | Node, str] = {}
        self.taken: set[str] = set()
        self.serials: Counter[str] = Counter()

    def numbered(self, stem: str) -> str:
        name = None
        while name is None or name in self.taken:
            self.serials[stem] += 1
            name = f"{stem}{self.serials[stem]}"
        self.taken.add(name)
        return name

    def name_of(self, thing: Axis | Buffer | Node, wanted: str) -> str:
        if thing not in self.names:
            wanted = wanted.replace(" ", "_").replace("*", "_")
            self.names[thing] = self.numbered(f"{wanted}.") if wanted in self.taken else wanted
            self.taken.add(wanted)
        return self.names[thing]

    def range_of(self, axis: Axis, count: Node, loops: Sequence[PrintedLoop]) -> str:
        if axis.kind == "guard":
            return f"when {self.phrase(count, loops).text}"
        kind = "" if axis.kind in ("loop", "block") else f" ({axis.kind})"
        return f"{self.name_of(axis, axis.name)} in 0:{self.phrase(count, loops).at(5)}{kind}"

    def phrase(self, root: Node, loops: Sequence[PrintedLoop]) -> Phrase:
        """Adds the lines that define its named parts to the loops that they belong in."""

        def known(node: Node) -> Phrase | None:
            return enclosing_loops(node, loops)[-1].phrases.get(node)

        for node in graph_nodes([root], lambda node: not opens_block(node) and known(node) is None):
            around = enclosing_loops(node, loops)
            if node in around[-1].phrases:
                continue
            if opens_block(node):
                phrase = self.block(node, around)
            else:
                phrase = self.operation(node, [enclosing_loops(arg, around)[-1].phrases[arg] for arg in node.args])
                if node.args and (self.uses[node] > 1 or len(phrase.text) > LONGEST_UNNAMED):
                    name = self.numbered("t")
                    around[-1].lines.append(f"{name} = {phrase.text}")
                    phrase = Phrase(name)
            around[-1].phrases[node] = phrase
        return enclosing_loops(root, loops)[-1].phrases[root]

    def operation(self, node: Node, args: Sequence[Phrase]) -> Phrase:
        op, detail = node.op, node.detail
        if op in INFIX_OPERATORS:
            sign, precedence = INFIX_OPERATORS[op]
            return Phrase(
                f"{args[0].at(precedence + (precedence == 4))} {sign} {args[1].at(precedence + 1)}", precedence
            )
        if op in PREFIX_OPERATORS:
            sign, precedence = PREFIX_OPERATORS[op]
            return Phrase(sign + args[0].at(precedence + 1), precedence)
        match op:
            case "axis" | "counter":
                return Phrase(self.name_of(node, detail if op == "axis" else op))
            case "const":
                return Phrase(repr(detail))
            case "size":
                return Phrase(f"${node.low}")
            case "scalar":
                return Phrase(f"{detail[0]}.imag" if detail[1] else detail[0])
            case "select":
                return Phrase(f"{args[1].at(1)} if {args[0].at(1)} else {args[2].text}", 0)
            case "load":
                mask = "" if node.mask is TRUE else f" if {args[1].at(1)}"
                return Phrase(f"{self.detail_text(detail.buffer)}[{args[0].text}{mask}]{self.options(detail, 1)}")
        texts = [arg.text for arg in args]
        if detail is not None:
            texts.append(self.detail_text(detail))
        return Phrase(f"{node.dtype if op == 'cast' else op}({', '.join(texts)})")

    def detail_text(self, detail: Any) -> str:
        if isinstance(detail, Axis | Buffer):
            return self.name_of(detail, detail.detail if isinstance(detail, Axis) else detail.name)
        if isinstance(detail, tuple):
            return f"({', '.join(map(self.detail_text, detail))})"
        return str(detail) if detail is None or isinstance(detail, str | int | float) else type(detail).__name__

    def options(self, detail: Any, shown: int) -> str:
        """The fields of a `LoadInfo` or a `BinderInfo`, after the first `shown`, that are not at their defaults."""
        fields = [name for name in detail._fields[shown:] if getattr(detail, name) != detail._field_defaults[name]]
        texts = [f"{name}={self.detail_text(getattr(detail, name))}" for name in fields]
        return f"{{{', '.join(texts)}}}" if texts else ""

    def block(self, node: Node, loops: Sequence[PrintedLoop]) -> Phrase:
        if node.op in ("stage", "fused_effects"):
            inside = PrintedLoop(frozenset())
            earlier = [self.phrase(arg, loops).text for arg in node.args if arg.op == "stage"]
            self.effects(node.args[len(earlier) :], [*loops, inside])
            header = " after ".join([node.op, *earlier])
        else:
            ranges, inside = self.entered(node, loops)
            value, position, mask = (
                self.phrase(arg, [*loops, inside]) for arg in (node.value, node.position, node.mask)
            )
            at = "" if node.position is ZERO else f" {'at' if node.is_arg_reducer else 'with'} {position.text}"
            inside.lines.append(value.text + at + ("" if node.mask is TRUE else f" when {mask.text}"))
            header = f"{node.op}{self.options(node.detail, 1)} over {ranges}"
        name = self.numbered(node.op)
        loops[-1].lines += [f"{name} = {header}:", *indented(inside.lines)]
        return Phrase(name)

    def entered(self, node: Node, loops: Sequence[PrintedLoop]) -> tuple[str, PrintedLoop]:
        """The ranges of a binder, and the inside of its loops. A count may use the binder's earlier axes."""
        inside = PrintedLoop(frozenset(node.axes))
        pairs = zip(node.axes, node.counts, strict=False)
        return ", ".join(self.range_of(axis, count, [*loops, inside]) for axis, count in pairs), inside

    def effects(self, effects: Sequence[Node], loops: Sequence[PrintedLoop]) -> None:
        """Neighbours over the same axes share their loops."""
        if effects and effects[0].op in ("steps", "phase"):
            return self.phases(effects, loops)
        for (axes, _), neighbours in groupby(effects, lambda effect: (effect.axes, effect.counts)):
            group = list(neighbours)
            ranges, inside = self.entered(group[0], loops)
            for effect in group:
                line = self.effect(effect, [*loops, inside])
                inside.lines.append(line)
            loops[-1].lines += [f"for {ranges}:", *indented(inside.lines)] if axes else inside.lines

    def phases(self, nodes: Sequence[Node], loops: Sequence[PrintedLoop]) -> None:
        """A phase names its values afresh, since memory changes between phases."""
        for node in nodes:
            if node.op == "steps":
                inside = PrintedLoop(frozenset([node.detail]))
                header = f"for {self.range_of(node.detail, node.args[0], loops)}:"
                self.phases(node.args[1:], [*loops, inside])
            else:
                header, inside = "phase, after a barrier:" if node.detail else "phase:", PrintedLoop(frozenset())
                self.effects(node.args, [inside])
            loops[-1].lines += [header, *indented(inside.lines)]

    def effect(self, node: Node, loops: Sequence[PrintedLoop]) -> str:
        value, position, mask = (self.phrase(arg, loops) for arg in (node.value, node.position, node.mask))
        over = node.detail
        sign = {"store": "=", "update": "+=" if over.combine == "sum" else f"{over.combine}="}.get(node.op)
        target = "" if over.target is None else self.detail_text(over.target)
        place = f"{target}[{position.text}]{self.options(over, 3)}"
        line = f"{place} {sign} {value.text}" if sign else f"{node.op} {place}: {value.text}"
        return line if node.mask is TRUE else f"{line} when {mask.text}"
