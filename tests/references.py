"""Special functions, where SciPy's are not exact enough to compare with."""

import numpy as np
from scipy import special


def digamma(x):
    """By reflection, since SciPy's loses digits near the poles."""
    offset = x - np.round(x)
    reflected = np.where(offset == 0, np.nan, special.digamma(1 - x) - np.pi / np.tan(np.pi * offset))
    return np.where(x < 0, reflected, special.digamma(x))


def lgamma(x):
    """SciPy's overflows on subnormals, and is negative at -inf."""
    return np.where(abs(x) < 1e-300, -np.log(abs(x)), special.gammaln(np.where(np.isinf(x), np.inf, x)))
