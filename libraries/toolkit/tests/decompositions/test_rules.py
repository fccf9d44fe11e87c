"""Each rule computes what its operator does, and ends in the primitives."""

import numpy as np
import pytest
from cpu_testing import node_model

from epkit_toolkit._decompositions.dispatch import RULES
from libraries.toolkit.tests.decompositions import microsoft_cases, standard_cases
from libraries.toolkit.tests.decompositions.support import check, run_on

CASES = [*standard_cases.CASES, *microsoft_cases.CASES]
FUNCTIONS = {
    **{
        op: getattr(np, op.lower())
        for op in ("Log1p", "Expm1", "Tanh", "Sinh", "Cosh", "Cos", "Tan")
    },
    **{
        op: getattr(np, f"arc{op[1:]}")
        for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")
    },
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(-x, 0)),
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_primitives_alone(case):
    check(case)


@pytest.mark.parametrize("op", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "steps"), [(np.float16, 1), (np.float32, 8), (np.float64, 8)])
def test_functions_keep_their_digits_over_the_whole_range(op, dtype, steps):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        sizes = [
            *2 ** rng.uniform(limits.minexp, limits.maxexp, 500),
            *rng.uniform(0, 10, 500),
            *(1 + np.float64(limits.eps) * np.arange(-3, 4)),
            *(np.pi / 2 * np.arange(9)),
            *(np.log(float(limits.max)) + np.array([-1, 0.5, 1])),
            *(limits.max, np.inf, np.nan),
        ]
        x = np.array([sizes, np.negative(sizes)]).astype(dtype)
        expected = FUNCTIONS[op](x.astype(np.longdouble)).astype(dtype)
    (y,) = run_on("stepwise", *node_model(op, x, opset=29))
    np.testing.assert_allclose(y, expected, rtol=steps * limits.eps, atol=limits.smallest_normal)


def test_every_rule_has_a_case():
    assert {case.op for case in CASES} | FUNCTIONS.keys() == RULES.keys()
