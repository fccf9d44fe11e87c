import epkit
import epkit.cache
from core.tests.cache.providers import Storing, affine
from core.tests.support import model, registered


def test_cache_lists_and_clears(cli):
    assert "0 entries" in cli("cache").out
    with registered(chip=Storing()):
        epkit.InferenceSession(model(affine()), providers=["chip"]).close()
    (epkit.cache.folder() / f"{'0' * 64}.entry").write_text("junk")

    listing = cli("cache").out
    assert all(word in listing for word in ("partition", "chip", "affine", "unreadable"))
    report = cli("cache", "list", "--json").json
    assert report["size"] == sum(path.stat().st_size for path in epkit.cache.folder().iterdir())
    assert "Removed 2 entries" in cli("cache", "clear").out
    assert cli("cache", "--json").json["entries"] == []
    assert cli("cache", "wipe").is_one_error("wipe")


def test_compile_writes_a_file_that_other_commands_take(cli, model_file):
    path = model_file(affine())
    assert "nodes: cpu 2" in cli("compile", path, "-p", "cpu", "--shape", "n=3").out
    path.unlink()
    report = cli("compile", "model.epkit", "-o", "again", "--json").json
    assert report["counts"] == {"cpu": 2}
    ran = cli("run", "again")
    assert (ran.status, "warning" in ran.err, "x float32[3]" in ran.err) == (0, False, True)
    assert "compiled again" in cli("run", "again", "-p", "reference").err
    assert cli("explain", "again").status == 0


def test_compile_explains_a_users_error(cli, model_file):
    path = model_file(affine())
    assert cli("compile", path, "-o", path).is_one_error("part of the model")
    assert cli("compile", path, "-o", "no/such").is_one_error("folder does not exist")
    assert cli("compile", path, "--shape", "m=3").is_one_error("no input or dimension 'm'")
    assert cli("compile", "missing.onnx").is_one_error("does not exist")
