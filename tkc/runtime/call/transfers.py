"""`cpu` and `gpu`, which move the arrays in a tree."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from copy import copy
from typing import Any

from .binding import REAL_DTYPES, check_broadcast, check_dtype
from .library import NUMBER_TYPES
from .numpy_arrays import NUMPY_LIBRARY
from .one_hot import OneHot
from .placement import as_operand, library_of, resolve_device
from .plain_arrays import require_plain


def tree_children(tree: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, dict):
        return dict(tree)
    if hasattr(tree, "__dataclass_fields__") and not isinstance(tree, type):  # TorchDynamo fails on is_dataclass
        return {item.name: getattr(tree, item.name) for item in dataclasses.fields(tree) if hasattr(tree, item.name)}
    return None


def with_children(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", type(tree))(children.values())
    if type(tree) in (list, dict):
        return children if isinstance(tree, dict) else list(children.values())
    rebuilt = copy(tree)
    for key, child in children.items():
        if isinstance(tree, list | dict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # also for a frozen dataclass
    return rebuilt


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    children = tree_children(tree)
    if children is None:
        return function(tree)
    return with_children(tree, {key: map_tree(function, child) for key, child in children.items()})


class Transfer:
    def __init__(self, name: str, device: str) -> None:
        self.__name__ = name
        self.device = device
        self.__doc__ = (
            f"Moves the arrays in nested tuples, lists, dicts and dataclasses to the {name.upper()}. An array that is"
            " there already is returned as it is, and a shared one is moved once."
        )

    def __repr__(self) -> str:
        return f"<transfer {self.__name__}(tree)>"

    def __call__(self, tree: Any) -> Any:
        is_compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
        if is_compiling is not None and is_compiling():  # TorchDynamo cannot trace the libraries
            tensor_type = sys.modules["torch"].Tensor
            return map_tree(lambda leaf: leaf.to(self.device) if isinstance(leaf, tensor_type) else leaf, tree)
        moved: dict[int, Any] = {}

        def move(leaf: Any) -> Any:
            library = library_of(leaf)
            if library is None:
                return leaf
            if library is NUMPY_LIBRARY and self.device != "cpu":
                require_plain(leaf, f"{self.__name__}: an array of the tree")
            if id(leaf) not in moved:
                moved[id(leaf)] = library.move(leaf, resolve_device(self.device, library, [library.device_of(leaf)]))
            return moved[id(leaf)]

        return map_tree(move, tree)

    def vjp(self, tree: Any) -> tuple[Any, Callable[[Any], Any]]:
        """The moved tree, and a pullback from a tree of cotangents to a tree of gradients."""
        originals = map_tree(lambda leaf: leaf, tree)

        def pullback(cotangents: Any) -> Any:
            """Each gradient is on its original's device. A number or None stands for a whole subtree."""
            return self._gradients(originals, cotangents, "tree")

        return self(tree), pullback

    def _gradients(self, tree: Any, cotangents: Any, path: str) -> Any:
        children = tree_children(tree)
        if children is None:
            return self._gradient(tree, cotangents, f"the cotangent of {path}")
        if cotangents is None or isinstance(cotangents, NUMBER_TYPES):
            given = dict.fromkeys(children, cotangents)
        else:
            given = tree_children(cotangents) or {}
        if given.keys() != children.keys():
            found = f"the entries {list(given)}" if given else f"the type {type(cotangents).__name__}"
            raise ValueError(f"{self.__name__}: {path} has the entries {list(children)}, but its cotangent has {found}")
        gradients = {key: self._gradients(child, given[key], f"{path}[{key!r}]") for key, child in children.items()}
        return with_children(tree, gradients)

    def _gradient(self, original: Any, cotangent: Any, what: str) -> Any:
        home = library_of(original)
        if home is None:
            return None
        like, device = home.outline(original), home.device_of(original)
        if cotangent is None and like.dtype not in REAL_DTYPES:
            return None
        index: Any = ...
        if isinstance(cotangent, OneHot):
            cotangent.check(f"{self.__name__}: {what}", like.shape)
            index, cotangent = cotangent.index, cotangent.value
        value = as_operand(0.0 if cotangent is None else cotangent, f"{self.__name__}: {what}")
        source = library_of(value)
        given = (source or home).describe(value, layout=False)
        check_dtype(self.__name__, what, "complex" if like.dtype.startswith("complex") else "real", given)
        check_broadcast(self.__name__, what, given.shape, like.shape)
        if source is not None:
            if home is NUMPY_LIBRARY:
                value = source.release(value)
            elif source not in (home, NUMPY_LIBRARY):
                raise TypeError(f"{self.__name__}: {what} is a {source.name} array, but the original is of {home.name}")
            else:
                value = value if source is home else home.adopt(value)
                value = home.move(value, device) if device else value
        dtype = next(dtype for dtype in (like.dtype, given.dtype, "float64") if dtype in REAL_DTYPES)
        return home.filled(like.shape, dtype, device, index, value)


to_cpu = Transfer("cpu", "cpu")
to_gpu = Transfer("gpu", "cuda")
