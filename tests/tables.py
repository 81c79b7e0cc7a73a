"""Small kernels with known answers, as rows of a table."""

from dataclasses import dataclass, field

import numpy as np

from tests.devices import assert_close


@dataclass
class Case:
    """`source` is a kernel without its name, with `;` between lines. Cotangents are ones unless given."""

    name: str
    source: str
    arguments: list
    results: list
    gradients: dict = field(default_factory=dict)
    cotangents: list | None = None
    precision: str = "float64"

    @property
    def spec(self):
        header, body = self.source.split(":;")
        return "\n    ".join([f"kernel {self.name}{header}:", *(line.strip() for line in body.split(";"))]) + "\n"

    def inputs(self):
        """A list is real or complex data; pass integers and booleans as arrays."""

        def convert(argument):
            if not isinstance(argument, list):
                return argument
            return np.array(
                argument, np.result_type(self.precision, 1j) if np.iscomplexobj(argument) else self.precision
            )

        return [convert(argument) for argument in self.arguments]

    def seeds(self, results):
        return self.cotangents or [np.ones_like(result) if result.dtype.kind in "fc" else None for result in results]

    def compare(self, results, gradients=None):
        for found, expected in zip(results, self.results, strict=True):
            assert_close(found, np.asarray(expected), rtol=1e-5, what="a result")
        for name, expected in self.gradients.items() if gradients else ():
            assert_close(gradients[name], np.asarray(expected, complex), rtol=1e-5, what=f"d{name}")


def check_case(device, case, table):
    kernel = getattr(device.load("".join(one.spec for one in table)), case.name)
    results = device.call(kernel, *case.inputs())
    case.compare(results)
    if case.gradients:
        case.compare(*device.pull(kernel, case.inputs(), case.seeds(results), wrt=tuple(case.gradients)))


def integers(*values):
    return np.array(values, np.int64)


def case_name(case):
    return case.name
