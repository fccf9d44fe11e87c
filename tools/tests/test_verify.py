"""`epkit verify`."""

import pytest

pytestmark = pytest.mark.usefixtures("flawed_installed")

CHAIN = """g (float[4, 8] x) => (float[4, 8] y) {
    [a] first = Tanh (x)
    [b] second = Exp (first)
    [c] third = Add (second, first)
    [d] fourth = Relu (third)
    [e] y = Mul (fourth, fourth)
}"""


@pytest.fixture
def verify(cli, model_file):
    def run(flaw, *more, model=CHAIN):
        providers = ["-p", f"flawed:flaw={flaw}", "-p", "reference", "--trusted", "reference"]
        return cli("verify", model_file(model), *providers, *more)

    return run


def test_agreement(verify):
    done = verify("", "--json")
    assert (done.status, done.json["agrees"], done.json["first_divergence"]) == (0, True, None)


def test_names_the_first_node_and_the_size_of_its_error(verify):
    done = verify("rounds", "--json")
    found = done.json["first_divergence"]
    assert (done.status, found["node"], found["op"], found["provider"]) == (1, "c", "Add", "flawed")
    assert found["relative_error"] == pytest.approx(0.002, rel=0.01)
    assert "First node that diverges: c (Add) on flawed" in verify("rounds").out


def test_finds_a_fault_that_fetching_every_value_hides(verify):
    found = verify("fuses_wrongly", "--json").json["first_divergence"]
    assert (found["node"], found["when_fused"]) == ("d", True)


def test_tolerance_follows_the_precision_unless_given(verify):
    assert verify("rounds_and_admits").status == 0
    assert verify("rounds_and_admits", "--tolerance", "1e-3").status == 1


@pytest.mark.filterwarnings("ignore::epkit.errors.FallbackWarning")
def test_a_provider_that_ran_nothing_is_not_verified(verify):
    done = verify("", model="g (float[2] x) => (float[2] y) { y = Neg (x) }")
    assert done.is_one_error("flawed ran no node")
