"""Kernels that map, reduce, sort or move elements, at real sizes."""

import numpy as np
from sweep_testing import sweeps

ELEMENTS = 1 << 18


def each(template, words):
    """A node for each of the words, with an output of its own."""
    nodes = [template.format(word) for word in words.split()]
    return ";".join(f"y{index} = {node}" for index, node in enumerate(nodes))


def tensor_text(element_type, values):
    return f"{element_type}[{len(values)}] {{{', '.join(map(str, values))}}}"


@sweeps(ELEMENTS)
def test_unary(trial, rows, columns):
    operators = "Relu Sigmoid Tanh Gelu Erf Exp Elu Sin Round Abs Neg Sign Softsign IsNaN"
    trial.check(each("{} (x)", operators), {"x": trial.floats(rows, columns)})


@sweeps(ELEMENTS)
def test_binary(trial, rows, columns):
    other = trial.floats(*trial.pick((rows, columns), (rows, 1), (columns,)))
    trial.check(
        each("{} (a, b)", "Add Sub Mul Div Max Min PRelu Less")
        + "; y = Greater (a, b); yw = Where (y, a, b); yp = Pow (b, a)",
        {"a": trial.floats(rows, columns)},
        {"b": abs(other) + 0.5},
    )


@sweeps(ELEMENTS)
def test_cast(trial, rows, columns):
    trial.check(
        "y = Cast <to = 10> (x); y1 = Cast <to = 3> (x); y2 = Cast <to = 7> (y1);"
        "y3 = Cast <to = 9> (y2); y4 = Cast <to = 11> (x)",
        {"x": trial.floats(rows, columns, scale=9)},
    )


@sweeps(ELEMENTS)
def test_reductions(trial, outer, length, inner):
    operators = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceLogSumExp"
    axes = np.int64(trial.pick([0], [1], [2], [0, 2], [1, 2]))
    x = trial.floats(outer, length, inner)
    trial.check(each("{} (x, axes)", operators), {"x": x}, axes=axes)


@sweeps(ELEMENTS)
def test_extremes(trial, outer, length, inner):
    dtype, axis = trial.pick(np.uint8, np.int8, np.int32, np.float32), trial.pick(0, 1, 2)
    trial.check(
        f"y = ArgMax <axis = {axis}> (x); y1 = ArgMin <axis = {axis}, select_last_index = 1> (x);"
        "y2 = ReduceMax (x, axes); y3 = ReduceMin (x, axes)",
        {"x": trial.codes(outer, length, inner).astype(dtype)},
        axes=np.int64([axis]),
    )


@sweeps(ELEMENTS)
def test_along_an_axis(trial, rows, columns):
    axis = trial.pick(0, 1)
    trial.check(
        each(f"{{}} <axis = {axis}> (x)", "Softmax LogSoftmax Hardmax LpNormalization")
        + "; y = CumSum (x, axis)",
        {"x": trial.floats(rows, columns)},
        axis=np.int64(axis),
    )


@sweeps(ELEMENTS)
def test_normalization_of_rows(trial, rows, columns):
    columns = max(columns, 8)  # Of fewer numbers, the variance can be all rounding.
    trial.check(
        "y = LayerNormalization (x, scale, bias); y1 = RMSNormalization (x, scale);"
        "y2 = com.microsoft.SkipLayerNormalization (x, skip, scale, bias)",
        {"x": trial.floats(1, rows, columns), "skip": trial.floats(1, rows, columns)},
        {"scale": trial.floats(columns), "bias": trial.floats(columns)},
        opset=23,
    )


@sweeps(ELEMENTS)
def test_sorting(trial, rows, columns):
    x, axis = trial.integers(1000, rows, columns).astype(np.float32), trial.pick(0, 1)
    length = x.shape[axis]
    trial.check(
        f"y, y1 = TopK <axis = {axis}> (x, k); y2, y3, y4, y5 = Unique (x)",
        {"x": x},
        k=np.int64([min(length, trial.pick(5, 100, length))]),
    )


@sweeps(ELEMENTS)
def test_transposing(trial, outer, rows, columns):
    x = trial.codes(outer, rows, columns).astype(trial.pick(np.uint8, np.float32, np.int64))
    orders = "[0,2,1] [1,0,2] [2,1,0] [1,2,0] [2,0,1]"
    trial.check(each("Transpose <perm = {}> (x)", orders), {"x": x})


@sweeps(ELEMENTS)
def test_copying(trial, rows, columns):
    axis = trial.pick(0, 1)
    trial.check(
        f"y = Concat <axis = {axis}> (x, x); y1, y2 = Split <axis = {axis}, num_outputs = 2> (y);"
        "y3 = Slice (x, starts, ends, axes, steps); y4 = Tile (x, twice); y5 = Trilu (x);"
        f'y6 = Pad <mode = "{trial.pick("constant", "edge")}"> (x, pads); y7 = Expand (x, stack)',
        {"x": trial.codes(rows, columns).astype(trial.pick(np.float32, np.int64))},
        starts=np.int64([-1, 0]),
        ends=np.int64([-rows - 1, columns]),
        axes=np.int64([0, 1]),
        steps=np.int64([-1, 2]),
        twice=np.int64([2, 1]),
        pads=np.int64([1, 2, 3, 4]),
        stack=np.int64([2, 1, 1]),
    )


@sweeps(ELEMENTS)
def test_gathering_and_scattering(trial, rows, columns):
    trial.check(
        "y = Gather (x, picks); y1 = GatherElements (x, places); y2 = GatherND (x, paths);"
        'y3 = ScatterElements <reduction = "add"> (x, places, x);'
        'y4 = ScatterND <reduction = "max"> (x, paths, x); y5 = NonZero (x)',
        {
            "picks": trial.integers(rows, rows),
            "places": trial.integers(rows, rows, columns),
            "paths": np.arange(rows)[::-1, None].copy(),
        },
        {"x": trial.integers(4, rows, columns).astype(np.float32)},
    )


@sweeps(ELEMENTS)
def test_forest(trial, rows, features):
    """Each tree is one test with two leaves."""
    trees = trial.pick(3, 64)
    attributes = {
        "n_targets": 1,
        "tree_roots": list(range(trees)),
        "nodes_featureids": trial.integers(features, trees).tolist(),
        "nodes_modes": tensor_text("uint8", [0] * trees),
        "nodes_splits": tensor_text("float", trial.floats(trees)),
        "nodes_trueleafs": [1] * trees,
        "nodes_falseleafs": [1] * trees,
        "nodes_truenodeids": list(range(trees)),
        "nodes_falsenodeids": list(range(trees, 2 * trees)),
        "leaf_targetids": [0] * 2 * trees,
        "leaf_weights": tensor_text("float", trial.floats(2 * trees)),
    }
    text = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    trial.check(f"y = ai.onnx.ml.TreeEnsemble <{text}> (x)", {"x": trial.floats(rows, features)})
