"""The slowest nodes in `epkit profile`."""

import pytest

MODEL = """g (float[1, 2, 8, 8] x) => (float[1, 2, 8, 8] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}> {
    [conv] convolved = Conv (x, w)
    [relu] positive = Relu (convolved)
    [call] y = local.Wave (positive)
}
<domain: "local", opset_import: ["" : 21]> Wave (a) => (c) { b = Sin (a)  c = Softmax (b) }"""


@pytest.fixture
def profile(cli, model_file):
    model = model_file(MODEL, '"" : 21, "local" : 1')
    return lambda *more: cli("profile", model, "-p", "cpu", "--runs", "3", *more)


def test_nodes_have_the_models_names_and_add_up_to_the_kernels(profile):
    report = profile("--json").json
    totals = {tuple(total["nodes"]): total for total in report["nodes"]}
    assert totals.keys() == {("conv", "relu"), ("call",)}
    assert (totals["call",]["operators"], totals["call",]["calls"]) == (["Sin", "Softmax"], 6)
    seconds = [total["seconds"] for total in report["nodes"]]
    assert seconds == sorted(seconds, reverse=True)
    assert sum(seconds) == pytest.approx(sum(total["seconds"] for total in report["operators"]))


def test_the_table_has_as_many_rows_as_asked_for(profile):
    def rows(*more):
        return profile(*more).out.partition("slowest nodes")[2].split("\n\n")[0].splitlines()[1:]

    assert sorted(row.split("  ")[0] for row in rows()) == ["call", "conv, relu"]
    assert len(rows("--slowest", "1")) == 1
