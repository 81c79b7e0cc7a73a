"""Arguments that the user gives in an `.npz` file, and the sizes that they fix."""

from __future__ import annotations

import math
import unicodedata
import zipfile
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from tkc.commands.samples import as_stored
from tkc.diagnostics import counted, did_you_mean
from tkc.ir import walk
from tkc.ir.formulas import type_name
from tkc.ir.interpreter import DTYPES, evaluate_size
from tkc.ir.nodes import Kernel, Size
from tkc.ir.types import INT


def read_npz(path: str, kernels: Sequence[Kernel]) -> dict[str, np.ndarray]:
    """Each key is `x`, for every kernel with such an argument, or `kernel.x`."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            data = {unicodedata.normalize("NFKC", key): np.asarray(archive[key]) for key in archive}
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is no .npz file of plain arrays; write one with np.savez(path, x=x, ...)") from None
    names = [array.name for kernel in kernels for array in kernel.arguments]
    keys = [*names, *(f"{kernel.name}.{array.name}" for kernel in kernels for array in kernel.arguments)]
    for key in data:
        if key not in keys:
            advice = did_you_mean(key, keys, f"name each array after one of: {', '.join(dict.fromkeys(names))}")
            raise ValueError(f"{path} has the array `{key}`, which is no kernel's argument; {advice}")
    return data


def arguments_for(kernel: Kernel, data: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Those that the data has, in the interpreter's dtypes, and with their batch axes broadcast into one."""
    found, batches = {}, {}
    for parameter in kernel.parameters:
        array, name = parameter.array, parameter.array.name
        if (given := data.get(f"{kernel.name}.{name}", data.get(name))) is None:
            continue
        declared = parameter.stored or type_name(array.type)
        if not np.can_cast(given.dtype, DTYPES[array.type.kind], "same_kind"):
            raise ValueError(f"`{name}` is {declared}, but its data has dtype {given.dtype}")
        found[name] = as_stored(parameter, given := given.astype(DTYPES[array.type.kind]))
        if array.type == INT and (found[name] != given).any():
            raise ValueError(f"`{name}` is {declared}, but its data does not fit in that")
        rank, is_default = len(array.shape) - array.is_batched, not given.ndim and parameter.default is not None
        if array.is_batched and given.ndim >= rank and not is_default:
            batches[name] = given.shape[: given.ndim - rank]
        elif given.ndim != rank and not is_default:
            raise ValueError(f"`{name}` has {counted(rank, 'axis', 'axes')}, but its data has the shape {given.shape}")
    try:
        batch = np.broadcast_shapes(*batches.values())
    except ValueError:
        raise ValueError(f"the batch axes of the data do not broadcast: {batches}") from None
    for name, own in batches.items():
        rest = found[name].shape[len(own) :]
        found[name] = np.broadcast_to(found[name], batch + rest).reshape(math.prod(batch), *rest)
    return found


def sizes_of(kernel: Kernel, given: Mapping[str, np.ndarray], fixed: Mapping[str, int]) -> dict[str, int]:
    """The `int` scalars among the arguments, the `fixed` sizes, and each size that is all that an extent lacks."""
    arrays = [array for array in kernel.arguments if array.name in given]
    sizes = dict(fixed) | {one.name: int(given[one.name]) for one in arrays if one.type == INT and not one.shape}
    axes = [pair for array in arrays for pair in zip(array.shape, given[array.name].shape, strict=False)]
    for extent, length in sorted(axes, key=lambda pair: not isinstance(pair[0], Size)) * len(axes):
        unknown = {node.name for node in walk.nodes(extent) if isinstance(node, Size)} - sizes.keys()
        if len(unknown) == 1:
            [name] = unknown
            here, further = (evaluate_size(extent, sizes | {name: length + step}) for step in (0, 1))
            if further != here:
                sizes[name] = max(length + (length - here) // (further - here), 0)
    return sizes
