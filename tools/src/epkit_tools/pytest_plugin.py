"""The conformance kit as pytest tests, one for each case.

    @pytest.mark.epkit_provider("mine", {"emulate": True})
    def test_conformance(conformance):
        conformance()

The marker takes the arguments of `Runner`, and the filters of `cases`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from epkit_tools.conformance import Runner

_FILTERS = ("suites", "operators", "names", "seeds")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "epkit_provider(provider, options=None, *, known_failures=None, timeout=60, oracle=None, "
        "suites=(), operators=(), names=(), seeds=None): "
        "whom the `conformance` fixture tests, and on which cases",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("epkit_provider")
    if marker and "conformance" in metafunc.fixturenames:
        from epkit_tools.conformance import cases  # Slow, and most test runs have no use for it.

        chosen = cases(**{key: marker.kwargs[key] for key in _FILTERS if key in marker.kwargs})
        metafunc.parametrize("conformance", chosen, ids=lambda case: case.name, indirect=True)


@pytest.fixture(scope="session")
def _epkit_runners() -> Iterator[dict[str, Runner | Exception]]:
    runners: dict[str, Runner | Exception] = {}
    yield runners
    for runner in runners.values():
        if not isinstance(runner, Exception):
            runner.close()


@pytest.fixture
def conformance(
    request: pytest.FixtureRequest, _epkit_runners: dict[str, Runner | Exception]
) -> Callable[[], None]:
    """Call it to run one case. Declined cases are skipped, and known failures are xfailed."""
    from epkit.errors import Error
    from epkit_tools.conformance import Runner

    marker = request.node.get_closest_marker("epkit_provider")
    if marker is None:
        pytest.fail("the `conformance` fixture needs @pytest.mark.epkit_provider", pytrace=False)
    arguments = {key: value for key, value in marker.kwargs.items() if key not in _FILTERS}
    key = repr((marker.args, arguments))
    if key not in _epkit_runners:
        try:
            _epkit_runners[key] = Runner(*marker.args, **arguments)
        except (Error, OSError) as error:
            _epkit_runners[key] = error

    def check() -> None:
        __tracebackhide__ = True
        runner = _epkit_runners[key]
        if isinstance(runner, Exception):
            pytest.fail(str(runner), pytrace=False)
        result = runner.run(request.param)
        if result.verdict == "declined":
            pytest.skip(result.explanation)
        if result.verdict == "known_failures":
            pytest.xfail(result.explanation)
        if result.verdict == "failed":
            pytest.fail(f"{result.outcome}: {result.explanation}", pytrace=False)

    return check
