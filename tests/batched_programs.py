"""The random programs of `programs.py` with batch axes, narrow types, arrays with defaults and solved sizes.

Some arguments and all that is computed gain `...`, in the text. `python -m tests.batched_programs SEED` prints one.
"""

import random
import re
import sys
from dataclasses import replace

from tests.programs import PREAMBLE, Extent, random_program

BATCHES = [[(), ()], [(3,), (1,), ()], [(2, 2), (2, 1), (2,), ()], [(2, 1), (1, 2)], [(2, 1, 2), (2,)], [(0, 2), (2,)]]
BATCHED_DEF = "def ends_in_batch(a, n) = a[..., pad(n)] - a[..., pad(n + 1)]\n"
GRAD = re.compile(r" *(.*) = grad\(\w+, (.*)\)")
CALL = re.compile(r"(.*) = (part\d+)\((.*)\)")


def with_ellipsis(line, names):
    """In each declaration and each use of these arrays."""

    def lifted(found):
        head = found[1] + (found[2] or "")
        return found[0] if found[1] not in names else f"{head}[..., " if found[3] else f"{head}[...]"

    line = re.sub(
        r"\bends\((\w+),", lambda call: "ends_in_batch(@" + call[1] + "," if call[1] in names else call[0], line
    )
    line = re.sub(r"(?<!@)\b([exy]\d+)\b(: \w+)?(\[)?", lifted, line)
    return re.sub(r" while (.*):$", r" while all[...](\1):", line).replace("@", "")


def lifted_kernel(source, names):
    header, *lines = source.rstrip("\n").split("\n")
    signature, results = header.split(" -> ")
    names, body = set(names), []
    for line in lines:
        if call := CALL.fullmatch(line):
            names |= set(re.findall(r"y\d+", call[1])) if names & set(call[3].split(", ")) else set()
        elif call := GRAD.fullmatch(line):
            names |= {
                name for name, by in zip(*(part.split(", ") for part in call.groups()), strict=True) if by in names
            }
        else:
            names |= set(re.findall(r"^ *(?:\w+ )?([ey]\d+)", line))
        body.append(line if call else with_ellipsis(line, names))
    return "\n".join([f"{with_ellipsis(signature, names)} -> {results}", *body]) + "\n"


def with_sizes_solved(main, program):
    """Drops the `int` arguments that a product tells."""
    products = [extent.parts[1:] for array in program.parameters for extent in array.shape if len(extent.parts) == 3]
    texts = {extent.text for array in program.parameters for extent in array.shape}
    for a, b in (pair for pair in products if f"({pair[0].text} * {pair[1].text})" in texts):
        for size, factor in ((a, b), (b, a)):
            if size.text in program.sizes and factor.text in texts and factor.value:
                main = main.replace(f", {size.text}: int", "", 1)
                del program.sizes[size.text]
    return main


def random_batched_program(seed):
    rng = random.Random(seed)
    program = random_program(seed, has_loop=rng.random() < 0.25, is_narrow=True)
    *callees, main = (f"kernel {source}" for source in program.spec.split("kernel ")[1:])
    main, arrays = with_sizes_solved(main, program), [array for array in program.parameters if array.shape]
    for array in arrays[1:]:
        if array.kind == "real" and set(array.shape) <= set(arrays[0].shape) and rng.random() < 0.3:
            main = main.replace(f"{array.name}: {array.type}", f"{array.name}: {array.type} = 0.25", 1)
            program.parameters[program.parameters.index(array)] = replace(array, shape=())
    batched = [array for array in arrays if array is arrays[0] or rng.random() < 0.7]
    batches = rng.choice(BATCHES)
    for place, array in enumerate(batched):
        batch = batches[place] if place < 2 else rng.choice(batches)
        array.shape = (*(Extent(str(extent), extent) for extent in batch), *array.shape)
        array.axis = rng.randrange(len(array.shape))
    main = lifted_kernel(main, [array.name for array in batched]) if batched else main
    for place, callee in enumerate(callees):
        if formals := re.findall(r"(x\d+): \w+\[", callee.split("\n")[0]):
            callees[place] = lifted_kernel(callee, formals)
    return replace(program, spec="\n".join([PREAMBLE + BATCHED_DEF, *callees, main]))


if __name__ == "__main__":
    print(random_batched_program(int(sys.argv[1])))
