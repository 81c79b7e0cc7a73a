"""Prints expressions in the syntax of the `.tk` language, with no conversion that the reader would infer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.nodes import BATCH, Apply, Array, Const, Expr, Index, Loop, Number, Read, Reduce, Select, Size
from tkc.ir.primitives import BITWISE, FOLDING_GUARDS, PRIMITIVES
from tkc.ir.types import BOOL, BY_NAME, HALVES, INT, Kind, Precision, Type, promote, wider

RESERVED = ("if", "else", "and", "or", "not", "in", "True", "False")
CHOICE, OR, AND, NOT, COMPARE, BIT_OR, BIT_AND, SHIFT, SUM, PRODUCT, SIGN, POWER, ATOM = range(13)
_INFIX = {
    **{"add": ("+", SUM), "sub": ("-", SUM), "pow": ("**", POWER), "powi": ("**", POWER)},
    **{"mul": ("*", PRODUCT), "div": ("/", PRODUCT), "floordiv": ("//", PRODUCT), "mod": ("%", PRODUCT)},
    **{"lt": ("<", COMPARE), "le": ("<=", COMPARE), "gt": (">", COMPARE), "ge": (">=", COMPARE)},
    **{"eq": ("==", COMPARE), "ne": ("!=", COMPARE)},
    **{"bitor": ("|", BIT_OR), "bitand": ("&", BIT_AND), "shl": ("<<", SHIFT), "shr": (">>", SHIFT)},
}
ELLIPSIS = Index(BATCH.name)  # the index over the batch, where it can be written as `...`
_TYPE_NAMES = {type_: name for name, type_ in BY_NAME.items()}


class Piece(NamedTuple):
    text: str
    level: int  # of precedence
    type: Type  # as the text is read back; its user widens it to the type of the node

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


def type_name(type_: Type) -> str:
    return _TYPE_NAMES.get(type_) or _TYPE_NAMES[Type(type_.kind, Precision.CALL)]


def declared_extents(array: Array, spell: Callable[[Expr], str]) -> list[str]:
    return ["..." if extent is BATCH and not axis else spell(extent) for axis, extent in enumerate(array.shape)]


class Formulas:
    """`name` spells an array, a size or an index; `share` may swap a finished piece for a shorter one."""

    def __init__(
        self,
        name: Callable[[Array | Size | Index], str] = lambda named: named.name,
        share: Callable[[Expr, Piece], Piece] = lambda node, piece: piece,
    ) -> None:
        self.name, self.share = name, share
        self.built_ins: set[str] = set()  # those that the text relies on
        self._pieces: dict[Expr, Piece] = {}

    def piece(self, node: Expr) -> Piece:
        if node not in self._pieces:
            self._pieces[node] = self.share(node, self._piece(node))
        return self._pieces[node]

    def _piece(self, node: Expr) -> Piece:
        match node:
            case Const():
                return self.number(node.value)
            case Size() if node is BATCH:
                return Piece(self._call("size", "..."), ATOM, INT)
            case Size() | Index():
                return Piece(self.name(node), ATOM, INT)
            case Read():
                return Piece(self.element(node.array, node.subscripts), ATOM, node.type)
            case Apply(op="cast"):
                return self._cast(node)
            case Apply():
                return self._apply(node)
            case Select():
                return self._padded(node) or self._select(node)
        assert isinstance(node, Reduce)
        lowest = Kind.REAL if node.op in ("mean", "logsumexp") else Kind.INT
        binder = self.binder(node.loops, node.condition)
        [body], type_ = self._operands(node, [node.body], lowest)
        rank = f", rank={self.piece(node.rank).text}" if node.rank else ""
        return Piece(f"{node.op}[{binder}]({body.text}{rank})", ATOM, type_)

    def binder(self, loops: Sequence[Loop], condition: Expr) -> str:
        """`i in a:b, j in c:d if condition`."""
        ranges = ", ".join(
            "..."
            if loop.index is ELLIPSIS
            else f"{self.name(loop.index)} in {self.piece(loop.start).at(SUM)}:{self.piece(loop.stop).at(SUM)}"
            for loop in loops
        )
        return ranges if condition is build.TRUE else f"{ranges} if {self.piece(condition).at(OR)}".lstrip()

    def element(self, array: Array, subscripts: Sequence[Expr], pads: Sequence[int] = (), fill: str = "") -> str:
        parts = []
        for axis, (subscript, extent) in enumerate(zip(subscripts, array.shape, strict=True)):
            if array.is_batched and not axis and subscript is not ELLIPSIS:
                parts.append(self._call("flat", self.piece(subscript).text))
            elif axis in pads:
                parts.append(self._call("pad", self.piece(subscript).text + fill))
            elif isinstance(subscript, Apply) and subscript.op in FOLDING_GUARDS and subscript.args[1] is extent:
                parts.append(self._call(subscript.op, self.piece(subscript.args[0]).text))
            else:
                parts.append(self.piece(subscript).text)
        return self.name(array) + (f"[{', '.join(parts)}]" if parts else "")

    def number(self, value: Number) -> Piece:
        type_, text = build.const(value).type, repr(value)
        if isinstance(value, complex):
            is_imaginary = repr(value.real) == ("-0.0" if value.imag < 0 else "0.0") and 0 < abs(value.imag) < math.inf
            parts = (self.number(part).text for part in (value.real, value.imag))
            text = f"{value.imag!r}j" if is_imaginary else self._call("complex", *parts)
        elif not math.isfinite(value):
            self.built_ins.add(text.lstrip("-"))
        return Piece(text, SIGN if text[0] == "-" else ATOM, type_)

    def _call(self, function: str, *arguments: str) -> str:
        self.built_ins.add(function)
        return f"{function}({', '.join(arguments)})"

    def _exactly(self, piece: Piece, to: Type) -> Piece:
        if piece.type == to:
            return piece
        if to == BOOL:
            return Piece(f"{piece.at(SUM)} != 0", COMPARE, to)
        if to.is_weak and to.kind is Kind.REAL:
            return Piece(f"1.0 * {piece.at(SIGN)}", PRODUCT, to)
        name = type_name(to)
        function = f"as_{name}" if name in ("real", "complex") and not to.is_weak else name
        drops_imaginary = piece.type.kind is Kind.COMPLEX and to.kind is not Kind.COMPLEX
        return Piece(self._call(function, self._call("real", piece.text) if drops_imaginary else piece.text), ATOM, to)

    def _cast(self, node: Apply) -> Piece:
        source, to = node.args[0].type, node.type
        piece = self._exactly(self.piece(node.args[0]), source)
        # A real operand would stay real beside a complex one, so that conversion is always written.
        widens = source.kind is to.kind or source.kind < to.kind < Kind.COMPLEX
        return piece if widens and wider(source.precision, to.precision) is to.precision else self._exactly(piece, to)

    def _operands(self, node: Expr, operands: Sequence[Expr], lowest: Kind) -> tuple[list[Piece], Type]:
        """Pieces that promote to the operands' type, and the type that the text of `node` then has."""
        pieces = [self.piece(operand) for operand in operands]
        wanted = promote(*(operand.type for operand in operands), at_least=lowest)
        found = promote(*(piece.type for piece in pieces), at_least=lowest)
        if found.is_weak and found.kind is wanted.kind and node.type.is_float:
            return pieces, Type(node.type.kind)
        if found != wanted:
            widest = max(range(len(pieces)), key=lambda number: operands[number].type.kind)
            pieces[widest] = self._exactly(pieces[widest], operands[widest].type)
        return pieces, node.type

    def _apply(self, node: Apply) -> Piece:
        lowest = Kind.BOOL if node.op in BITWISE else PRIMITIVES[node.op].lowest  # they keep booleans
        pieces, type_ = self._operands(node, node.args, lowest)
        first, last = pieces[0], pieces[-1]
        if node.op in _INFIX:
            symbol, level = _INFIX[node.op]
            if level == POWER:
                return Piece(f"{first.at(ATOM)}**{last.at(SIGN)}", level, type_)
            # Comparisons would chain, and few readers know how bit operators rank beside them.
            left, right = (SUM, SUM) if level == COMPARE else (level, level + 1)
            return Piece(f"{first.at(left)} {symbol} {last.at(right)}", level, type_)
        if node.op in ("neg", "not"):
            prefix, level = ("-", SIGN) if node.op == "neg" else ("not ", NOT)
            return Piece(prefix + first.at(level), level, type_)
        texts = [piece.text for piece in pieces]
        if node.op == "polygamma":
            texts[0] = texts[0].removesuffix(".0")
        return Piece(self._call(node.op, *texts), ATOM, HALVES.get(node.op, type_))

    def _select(self, node: Select) -> Piece:
        condition = self.piece(node.condition)
        if node.otherwise is build.FALSE:
            return Piece(f"{condition.at(AND)} and {self.piece(node.then).at(AND)}", AND, BOOL)
        if node.then is build.TRUE:
            return Piece(f"{condition.at(OR)} or {self.piece(node.otherwise).at(OR)}", OR, BOOL)
        (then, otherwise), type_ = self._operands(node, [node.then, node.otherwise], Kind.BOOL)
        return Piece(f"{then.at(OR)} if {condition.at(OR)} else {otherwise.text}", CHOICE, type_)

    def _padded(self, node: Select) -> Piece | None:
        read, fill = node.then, node.otherwise
        if not (isinstance(read, Read) and isinstance(fill, Const)):
            return None
        tests = set(build.conjuncts(node.condition))
        axes = zip(read.subscripts, read.array.shape, strict=True)
        needed = [set(build.conjuncts(build.within(subscript, 0, extent))) for subscript, extent in axes]
        pads = [axis for axis, own in enumerate(needed) if own and own <= tests and (axis or not read.array.is_batched)]
        others = (subscript for axis, subscript in enumerate(read.subscripts) if axis not in pads)
        # The other subscripts of a padded read must be in bounds without the condition's help.
        if tests != set().union(*(needed[axis] for axis in pads)) or any(
            one.free & node.condition.free for one in others
        ):
            return None
        is_zero = repr(fill.value) in ("0", "0.0", "0j", "False")
        text = self.element(read.array, read.subscripts, pads, "" if is_zero else f", {self.number(fill.value).text}")
        return Piece(text, ATOM, node.type)
