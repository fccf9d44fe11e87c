"""Discovery, names, options, and breaches of the contract."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, GeneralPath, Host, floats, model
from epkit import sdk

NEG = model("g (float[N] x) => (float[N] y) { y = Neg(x) }")
X = {"x": floats(1, 2)}

WORKING = """
from core.tests.support import Host
host = Host()
epkit_capability, epkit_compile = host.epkit_capability, host.epkit_compile
"""


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    """Install a provider, as pip would. Gives the name of its module."""

    def add(name, code, more=""):
        module = f"{name}_{abs(hash(request.node.name))}_{len(list(tmp_path.iterdir()))}"
        folder = tmp_path / module
        info = folder / f"{module}-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[epkit.providers]\n{name} = {module}\n{more}")
        (folder / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(folder)
        return module

    return add


def test_importing_every_public_name_does_not_import_onnx():
    # The stand-in for onnxruntime does this, in programs whose models are all in the cache.
    code = "import sys; from epkit import *; print('onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_importing_epkit_is_silent_and_loads_nothing_slow():
    slow = {"onnx", "importlib_metadata", "epkit_cpu", "socket", "queue"}
    code = f"import epkit, sys; print({slow} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")


def test_names_that_are_imported_on_demand_are_listed_and_no_others_appear():
    code = """
import epkit
assert set(epkit.__all__) <= set(dir(epkit))
assert not hasattr(epkit, "Compile")
from epkit import *
print(compile.__module__, Profile.__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["epkit._api.compiling", "Profile"]


def test_a_plugin_is_imported_only_when_asked_for(install):
    wanted, other = install("wanted", WORKING), install("other", WORKING)
    session = epkit.InferenceSession(NEG, providers=["wanted"], strict=True)
    assert session.placement.counts == {"wanted": 1}
    assert wanted in sys.modules
    assert other not in sys.modules
    status = epkit.provider_status("wanted")
    assert (status.distribution, status.version, status.usable) == (wanted, "1.2", True)


@pytest.mark.parametrize("code", ["raise OSError('libfoo.so')", "raise SystemExit('libfoo.so')"])
def test_a_plugin_that_raises_on_import_gives_one_warning_and_harms_no_other(install, code):
    module = install("broken", code)
    install("sound", WORKING)
    with pytest.warns(epkit.FallbackWarning, match=f"libfoo.so.*uninstall {module}") as caught:
        session = epkit.InferenceSession(NEG, providers=["broken", "sound"])
    assert [each.filename for each in caught] == [__file__]
    assert session.run(None, X)[0].tolist() == [-1, -2]
    assert [(each.kind, each.provider) for each in session.placement.fallbacks] == [
        ("unusable", "broken")
    ]
    with pytest.raises(epkit.FallbackError, match=r"libfoo\.so"):
        epkit.InferenceSession(NEG, providers=["broken", "sound"], strict=True)

    status = {each.name: each for each in epkit.list_providers()}["broken"]
    assert (status.installed, status.loads, status.usable) == (True, False, False)
    assert "BrokenExecutionProvider" not in epkit.get_available_providers()
    assert "SoundExecutionProvider" in epkit.get_available_providers()
    assert epkit.InferenceSession(NEG, strict=True).placement.counts == {"cpu": 1}


def test_two_distributions_with_one_name_are_both_named(install):
    first, second = install("twin", WORKING), install("twin", WORKING)
    cause = epkit.provider_status("twin").unavailable.cause
    assert first in cause
    assert second in cause


def test_names_aliases_and_install_hints(install):
    more = "[epkit.aliases]\nFastNPUExecutionProvider = npu\n[epkit.extras]\nabsent = fast\n"
    install("npu", WORKING, more)
    for name in ("npu", "NPU", "FastNPUExecutionProvider", "fastnpuexecutionprovider"):
        session = epkit.InferenceSession(NEG, providers=[name], strict=True)
        assert session.get_providers() == ["FastNPUExecutionProvider", "CPUExecutionProvider"]
    with pytest.raises(epkit.InvalidOption, match="did you mean 'npu'"):
        epkit.InferenceSession(NEG, providers=["npuu"])
    with pytest.warns(epkit.FallbackWarning, match=r'pip install "epkit\[fast\]"'):
        epkit.InferenceSession(NEG, providers=["absent", "npu"])


def test_a_missing_provider_and_an_unlisted_one_share_one_warning():
    with pytest.warns(epkit.FallbackWarning, match="(?s)'dml' cannot be.*'cpu' was not") as caught:
        session = epkit.InferenceSession(NEG, providers=["DmlExecutionProvider"])
    assert len(caught) == 1
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": "cpu"},
        {"providers": 3},
        {"providers": [3]},
        {"providers": [("cpu", 3)]},
        {"providers": ["cpu"], "provider_options": [{}, {}]},
        {"providers": [("cpu", {})], "provider_options": [{}]},
        {"provider": ["cpu"]},
        {"sess_options": ["cpu"]},
        {"sess_options": epkit.SessionOptions(intra_op_num_threads="2")},
        {"sess_options": epkit.SessionOptions(max_specializations=0)},
    ],
)
def test_malformed_arguments(arguments):
    with pytest.raises(epkit.InvalidOption):
        epkit.InferenceSession(NEG, **arguments)


@dataclass(frozen=True)
class Options:
    level: int = field(default=1, metadata={"aliases": ["opt_level"]})
    fast: bool = False
    scale: float = 1.0
    mode: Literal["burst", "low"] = "low"
    path: str | None = None

    def __post_init__(self):
        if self.level > 9:
            raise sdk.InvalidOption("level is at most 9")


class Configurable(Host):
    def __init__(self):
        super().__init__(options=Options, ignored_options=frozenset({"arena_extend_strategy"}))

    @sdk.hookimpl
    def epkit_open(self, options, settings):
        self.options, self.settings = options, settings


def test_options_are_converted_and_come_back_as_text(register):
    provider = register("tuned", Configurable())
    given = {"opt_level": "3", "fast": "True", "scale": 2, "mode": "BURST", "path": Path("a")}
    session = epkit.InferenceSession(NEG, None, ["tuned"], [given | {"arena_extend_strategy": "x"}])
    assert provider.options == Options(3, True, 2.0, "burst", "a")
    text = session.get_provider_options()["TunedExecutionProvider"]
    assert text == {"level": "3", "fast": "1", "scale": "2.0", "mode": "burst", "path": "a"}
    session.set_providers([("tuned", text | {"level": np.int64(4)})])
    assert provider.options == Options(4, True, 2.0, "burst", "a")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"levle": 1}, "did you mean 'level'"),
        ({"level": "high"}, "must be an integer"),
        ({"level": 1.5}, "must be an integer"),
        ({"level": None}, "must be an integer"),
        ({"level": 10}, "at most 9"),
        ({"level": 1, "opt_level": 2}, "given twice"),
        ({"fast": 2}, "true or false"),
        ({"mode": "turbo"}, "one of 'burst', 'low'"),
        ({"emulate": "perhaps"}, "true or false"),
    ],
)
def test_a_bad_option_names_itself_and_closes_what_was_opened(register, given, message):
    earlier = register("earlier", Host())
    register("tuned", Configurable())
    with pytest.raises(epkit.InvalidOption, match=f"provider 'tuned': .*{message}"):
        epkit.InferenceSession(NEG, providers=["earlier", ("tuned", given)])
    assert earlier.log == ["open", "close state"]


def test_session_options_reach_providers_as_a_copy(register):
    provider = register("tuned", Configurable())
    options = epkit.SessionOptions()
    options.intra_op_num_threads = 3
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("a", "1")
    session = epkit.InferenceSession(NEG, options, ["tuned"])
    options.add_session_config_entry("a", "2")
    expected = sdk.Settings(threads=3, optimize=False, keep_memory=False, config={"a": "1"})
    assert provider.settings == expected
    assert session.get_session_options().get_session_config_entry("a") == "1"
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_the_environment_overrides_the_list(register, monkeypatch):
    provider = register("tuned", Configurable())
    monkeypatch.setenv("EPKIT_PROVIDERS", "tuned:level=5,path=c:/a=b, cpu")
    session = epkit.InferenceSession(NEG, providers=["reference"])
    assert session.placement.counts == {"tuned": 1}
    assert provider.options == Options(level=5, path="c:/a=b")
    monkeypatch.setenv("EPKIT_PROVIDERS", "tunde")
    with pytest.raises(epkit.InvalidOption, match=r"EPKIT_PROVIDERS.*did you mean 'tuned'"):
        epkit.InferenceSession(NEG)


class WithDevices(Host):
    def __init__(self, answer):
        super().__init__()
        self.devices = answer

    @sdk.hookimpl
    def epkit_devices(self):
        return self.devices()


def test_an_emulated_device_is_used_only_when_asked_for(register):
    register("sim", WithDevices(lambda: [sdk.Device("sim", kind="npu", emulated=True)]))
    assert "SimExecutionProvider" not in epkit.get_available_providers()
    assert "sim" not in epkit.InferenceSession(NEG).placement.counts
    with pytest.raises(epkit.FallbackError, match='"emulate": True'):
        epkit.InferenceSession(NEG, providers=["sim"], strict=True)
    session = epkit.InferenceSession(NEG, providers=[("sim", {"emulate": True})], strict=True)
    assert session.placement.counts == {"sim": 1}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: sdk.Unavailable("no driver", "install it"), "no driver. Remedy: install it"),
        (list, "found no device"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: ["gpu"], "must give Device objects"),
        (lambda: [sdk.Device("far", present=False)], "only be compiled for"),
    ],
)
def test_a_provider_without_a_device_says_why(register, answer, message):
    register("gpu", WithDevices(answer))
    with pytest.warns(epkit.FallbackWarning, match=message):
        epkit.InferenceSession(NEG, providers=["gpu", "cpu"])
    status = epkit.provider_status("gpu")
    assert status.loads
    assert not status.usable


def test_with_no_list_only_accelerators_that_keep_precision_come_first(register):
    register("a_half", Accelerator(precision="float16"))
    register("a_host", Host())
    register("a_hidden", Accelerator(listed=False))
    register("b_full", Accelerator())
    assert epkit.InferenceSession(NEG, strict=True).placement.counts == {"b_full": 1}
    ours = [name for name in epkit.get_available_providers() if name[1] == "_" or "CPU" in name]
    assert [name[:-17] for name in ours] == ["B_full", "A_half", "CPU", "A_host"]
    assert "ReferenceExecutionProvider" not in epkit.get_available_providers()


class Misspelt(Host):
    @sdk.hookimpl
    def epkit_device(self): ...


class Unmarked(Host):
    def epkit_devices(self): ...


class Greedy(Host):
    @sdk.hookimpl
    def epkit_devices(self, weather): ...


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Misspelt(), "did you mean 'epkit_devices'"),
        (Unmarked(), "not marked with @hookimpl"),
        (Greedy(), "weather"),
        (Host(api_version=2), "API version 2"),
        (Host(api_version=0), "API version 0"),
        (Host(api_version="1"), "API version '1'"),
        (object(), "lacks the hook epkit_capability"),
    ],
)
def test_a_plugin_that_breaks_the_contract_is_not_registered(plugin, message):
    with pytest.raises(epkit.ProviderError, match=message):
        epkit.register_provider("bad", plugin)
    assert "BadExecutionProvider" not in epkit.get_all_providers()


def test_a_provider_of_an_earlier_api_version_is_accepted(monkeypatch):
    monkeypatch.setattr("epkit._plugins.plugin.API_VERSION", 2)
    epkit.register_provider("old", Host(api_version=1))
    try:
        assert "OldExecutionProvider" in epkit.get_available_providers()
    finally:
        epkit.unregister_provider("old")


@pytest.mark.parametrize("name", ["cpu", "CPUExecutionProvider", "a b", ""])
def test_a_taken_or_malformed_name_cannot_be_registered(name):
    with pytest.raises(epkit.InvalidOption):
        epkit.register_provider(name, Host())


@pytest.mark.parametrize(
    ("member", "breach", "message"),
    [
        ("answer", lambda graph, nodes: nodes, "neither a Claim nor a Refusal"),
        ("answer", lambda graph, nodes: [sdk.Claim(nodes)], "made of nodes"),
        ("answer", lambda graph, nodes: (1 / 0 for _ in nodes), "epkit_capability raised Zero"),
        ("before_compile", lambda partition: {}["k"], "epkit_compile raised KeyError"),
        ("before_run", lambda partition: {}["k"], "running bad#0 raised KeyError"),
        ("compute", lambda partition, inputs: [], "a list of 1 outputs, and gave 0"),
        ("compute", lambda partition, inputs: -inputs[0], "and gave ndarray"),
        ("compute", lambda partition, inputs: [[1.0]], "gave list as output 0"),
        ("compute", lambda partition, inputs: [np.zeros(2)], "gave ndarray of float64"),
    ],
)
@pytest.mark.parametrize("run_options", [None, GeneralPath()], ids=["short", "general"])
def test_a_providers_bug_is_raised_with_its_name(register, member, breach, message, run_options):
    setattr(register("bad", Host()), member, breach)
    with pytest.raises(epkit.ProviderError, match=f"provider 'bad': .*{message}"):
        epkit.InferenceSession(NEG, providers=["bad", "cpu"]).run(None, X, run_options)


def test_profile_levels_reach_providers_and_runs(register):
    class Profiled(Accelerator):
        @sdk.hookimpl
        def epkit_profile(self, level):
            self.log.append(level)

    provider = register("npu", Profiled())
    session = epkit.InferenceSession(NEG, providers=["npu"])
    with session.profile(level=epkit.ProfileLevel.RUNS):
        session.set_providers(["npu"])
        session.run(None, X)
    levels = [entry for entry in provider.log if isinstance(entry, epkit.ProfileLevel)]
    assert levels == [epkit.ProfileLevel.RUNS, epkit.ProfileLevel.RUNS, epkit.ProfileLevel.OFF]
