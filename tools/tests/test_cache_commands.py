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
