"""Einsum and Det, against numpy."""

import numpy as np
import pytest
from cpu_testing import assert_same, examples, graph_model, normal, run_cpu, run_node
from hypothesis import given, strategies as st
from onnx import helper

import epkit

LETTERS = "abcdE"


def check_einsum(equation, *operands):
    expected = np.einsum(equation, *operands)
    assert_same(run_node("Einsum", *operands, equation=equation), [expected], 1e-4)


@examples(120)
@given(st.data(), st.sampled_from(["f", "d", "i", "q", "B"]))
def test_random_equations_agree_with_numpy(data, dtype):
    sizes = {letter: data.draw(st.sampled_from([1, 2, 3, 4, 9])) for letter in LETTERS}
    terms = data.draw(st.lists(st.text(LETTERS, max_size=4), min_size=1, max_size=4))
    shapes = [[sizes[letter] for letter in term] for term in terms]
    output = "".join(data.draw(st.permutations(sorted(set("".join(terms))))))
    output = output[: data.draw(st.integers(0, len(output)))]
    if data.draw(st.booleans()):
        at = data.draw(st.integers(0, len(output)))
        output = f"{output[:at]}...{output[at:]}"
        for index, term in enumerate(terms):
            at = data.draw(st.integers(0, len(term)))
            terms[index] = f"{term[:at]}...{term[at:]}"
            shapes[index][at:at] = data.draw(st.sampled_from([[2, 3], [1, 3], [2, 1]]))
    equation = ", ".join(terms) + data.draw(st.sampled_from(["", f" ->{output}"]))
    operands = [np.abs(2 * normal(*shape, seed=i)).astype(dtype) for i, shape in enumerate(shapes)]
    check_einsum(equation or " ", *map(np.asarray, operands))


@pytest.mark.parametrize(
    ("equation", "a", "b"),
    [
        ("bqhd,bkhd->bhqk", (3, 20, 4, 16), (3, 33, 4, 16)),
        ("bdq,bdk->bkq", (8, 40, 21), (8, 40, 19)),
        ("ij,kj->ki", (70, 500), (90, 500)),
        ("bij,bj->bi", (3, 37, 21), (3, 21)),
        ("bij,bi->bj", (3, 37, 21), (3, 37)),
        ("j,jk", (37,), (37, 21)),
        ("k,jk", (21,), (37, 21)),
        ("ij,jk->ik", (3, 0), (0, 4)),
        ("ij,ij->i", (3, 1), (1, 4)),
    ],
)
def test_products_of_every_size(equation, a, b):
    check_einsum(equation, normal(*a), normal(*b, seed=1))


@pytest.mark.parametrize(
    ("equation", "x", "weights"),
    [
        ("bsd,dhe->bshe", (2, 3, 4), (4, 5, 6)),
        ("bshe,deh->bsd", (2, 3, 4, 5), (6, 5, 4)),
        ("...i,oi->...o", (2, 3, 4), (5, 4)),
        ("i,i...->...", (4,), (4, 2)),
        ("bi,io->ob", (3, 4), (4, 3)),
        ("ib,io->bo", (3, 3), (3, 3)),
        ("bi,bi->b", (3, 3), (3, 3)),
        ("bi,io->bo", (3, 1), (4, 5)),
        ("bi,iox->bo", (3, 4), (4, 5, 2)),
        ("ai,io->o", (3, 4), (4, 5)),
    ],
)
def test_constant_weights_and_their_near_misses(equation, x, weights):
    x, weights = normal(*x), normal(*weights, seed=1)
    node = helper.make_node("Einsum", ["x", "w"], ["y"], equation=equation)
    model = graph_model([node], {"x": x}, {"w": weights}, static=True)
    assert_same(run_cpu(model, {"x": x}), [np.einsum(equation, x, weights)])


@pytest.mark.parametrize(
    "equation", ["ij,jk->ik", "ii,kj", "ij,kj->ii", "ij,kj->z", "ij", "i.j,kj", "ijk,kj"]
)
def test_bad_equations_are_errors(equation):
    with pytest.raises((epkit.InvalidModel, epkit.InvalidInput)):
        run_node("Einsum", normal(2, 3), normal(4, 3), equation=equation)


@pytest.mark.parametrize("shape", [(1, 1), (0, 0), (0, 3, 3), (2, 3, 4, 4), (40, 40)])
def test_determinant(shape):
    x = normal(*shape, dtype=np.float64)
    assert_same(run_node("Det", x), [np.linalg.det(x)], 1e-10)


def test_a_singular_matrix_has_determinant_zero():
    assert run_node("Det", np.array([[0, 1, 2], [0, 3, 4], [0, 5, 6]], np.float32))[0] == 0
