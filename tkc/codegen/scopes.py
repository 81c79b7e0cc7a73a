"""Finds and renames the uses of global names in Python source."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Set
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NAMED = (*_FUNCTIONS, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_SKIPPED_FIELDS = frozenset({"ctx", "op", "ops", "id", "attr", "name", "arg", "kind", "type_comment"})
_FIELDS: dict[type, tuple[str, ...]] = {ast.Constant: ()}

Mention = tuple[str, Any]  # a name, and the node that holds it


class Scope:
    """The names that one scope mentions. A relative import binds nothing, since pasting removes it."""

    def __init__(self, *nodes: Any) -> None:
        self.bound: set[str] = set()
        self.relative_imports: list[tuple[ast.ImportFrom, bool]] = []  # with whether it is alone in its block
        self._mentions: list[Mention] = []
        self._from_inner: list[Mention] = []
        self._declared_global: set[str] = set()
        self._walrus: set[str] = set()
        self._visit(list(nodes))

    @property
    def mentions(self) -> list[Mention]:
        """At the top level, these are the mentions of globals and built-ins."""
        return self._mentions + self._from_inner

    def _visit(self, pending: list[Any]) -> None:
        while pending:
            node = pending.pop()
            kind = type(node)
            if kind is ast.Name:
                self._mentions.append((node.id, node))
                if type(node.ctx) is not ast.Load:
                    self.bound.add(node.id)
            elif kind is list:
                pending += node
                if node and type(node[0]) is ast.ImportFrom:
                    pending = self._note_lone_import(node, pending)
            elif kind is ast.Attribute:
                pending.append(node.value)
            elif isinstance(node, ast.AST) and not self._visit_binder(node, pending):
                if kind not in _FIELDS:
                    _FIELDS[kind] = tuple(name for name in kind._fields if name not in _SKIPPED_FIELDS)
                for name in _FIELDS[kind]:
                    pending.append(getattr(node, name))

    def _note_lone_import(self, block: list[Any], pending: list[Any]) -> list[Any]:
        if all(type(node) is ast.ImportFrom and node.level for node in block):
            self.relative_imports += [(node, node is block[0]) for node in block]
            return pending[: -len(block)]
        return pending

    def _visit_binder(self, node: Any, pending: list[Any]) -> bool:
        """Whether the node's children are dealt with."""
        if isinstance(node, ast.expr):
            if isinstance(node, _COMPREHENSIONS):
                first, *rest = node.generators
                pending.append(first.iter)
                values = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
                inner = Scope(first.target, first.ifs, rest, *values)
                inner.bound -= inner._walrus
                self.bound |= inner._walrus
                self._walrus |= inner._walrus
                self._absorb(inner)
                return True
            if isinstance(node, ast.NamedExpr):
                self._walrus.add(node.target.id)
            if not isinstance(node, ast.Lambda):
                return False
        if isinstance(node, _NAMED) and node.name:
            self.bound.add(node.name)
            self._mentions.append((node.name, node))
        if isinstance(node, (*_FUNCTIONS, ast.Lambda)):
            signature = node.args
            parameters = [*signature.posonlyargs, *signature.args, *signature.kwonlyargs]
            parameters += filter(None, (signature.vararg, signature.kwarg))
            pending += (signature.defaults, signature.kw_defaults, [parameter.annotation for parameter in parameters])
            pending += (getattr(node, "decorator_list", None), getattr(node, "returns", None))
            inner = Scope(node.body)
            inner.bound.update(parameter.arg for parameter in parameters)
            self._absorb(inner)
        elif isinstance(node, ast.ClassDef):
            pending += (node.decorator_list, node.bases, node.keywords)
            self._absorb(Scope(node.body), is_class=True)
        elif isinstance(node, ast.ImportFrom) and node.level:
            self.relative_imports.append((node, False))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.bound.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.Global):
            self._declared_global.update(node.names)
            self._mentions += [(name, node) for name in node.names]
        else:
            return False
        return True

    def _absorb(self, inner: Scope, is_class: bool = False) -> None:
        local = inner.bound - inner._declared_global
        self._from_inner += [mention for mention in inner._mentions if mention[0] not in local]
        # The functions in a class do not see its names.
        self._from_inner += [mention for mention in inner._from_inner if is_class or mention[0] not in local]
        self.relative_imports += inner.relative_imports


def global_names(source: str) -> Set[str]:
    return {name for name, _ in Scope(ast.parse(source).body).mentions}


def rename_globals(source: str, renames: Mapping[str, str]) -> str:
    """Leaves locals, attributes, strings and comments as they are."""
    tree = ast.parse(source)
    lines = source.encode().split(b"\n")
    edits = []
    for name, node in Scope(tree.body).mentions:
        if name in renames:
            line = node.lineno - 1
            found = re.compile(rb"(?<!\w)%s(?!\w)" % re.escape(name.encode())).search(lines[line], node.col_offset)
            if found:
                edits.append((line, found.start(), found.end(), renames[name].encode()))
            if isinstance(node, ast.Global):
                node.names = [renames[name] if other == name else other for other in node.names]
            else:
                setattr(node, "id" if isinstance(node, ast.Name) else "name", renames[name])
    for line, start, end, new in sorted(set(edits), reverse=True):
        lines[line] = lines[line][:start] + new + lines[line][end:]
    edited = b"\n".join(lines).decode()
    # Before Python 3.12, positions inside f-strings may be off. Printing the tree is right, but loses the comments.
    return edited if ast.dump(ast.parse(edited)) == ast.dump(tree) else ast.unparse(tree)
