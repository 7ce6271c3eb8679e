"""Runs math-verify's slow steps, unchanged, for a user's reward. Only workers import this."""

import pickle
import sys

import math_verify

from gfcr_jax.rewards._math.adapter import dumps


def call(module: str, function: str, arguments: bytes) -> bytes:
    """Calls one of math-verify's functions. Arguments and result are pickled."""
    args, kwargs = pickle.loads(arguments)
    return dumps(getattr(sys.modules[module], function)(*args, **kwargs))


# The first parse builds the grammar's tables, which would otherwise count against a job's time limit.
math_verify.parse(r"$\frac{\sqrt{8}}{2} + x$", parsing_timeout=None)
