import os
import sys
import zipfile

from epkit import _entry_points as entry_points

POINTS = """
[console_scripts]
tool = tool:main

[epkit.providers]
# off = nothing
{name} = os.path : join [extra]
"""


def files_of(folder, name, version):
    return {
        f"{folder}/{'METADATA' if folder.endswith('dist-info') else 'PKG-INFO'}": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n\nVersion: in the text\n"
        ),
        f"{folder}/entry_points.txt": POINTS.format(name=f"p{version}"),
    }


def test_reading_folders_agrees_with_the_library(tmp_path, monkeypatch):
    files = {
        **files_of("first/My.Chip-2.dist-info", "My.Chip", 2),
        **files_of("second/my_chip-1.dist-info", "my-chip", 1),
        **files_of("second/other.egg-info", "other", 3),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    extra = [str(tmp_path / name) for name in ("first", "missing", "second")]
    monkeypatch.setattr(sys, "path", [*extra, *sys.path])
    found = list(entry_points._from_folders())
    assert sorted(found) == sorted(entry_points._from_library())
    assert [(point.name, point.version) for point in found[:2]] == [("p2", "2"), ("p3", "3")]
    assert found[0].load() is os.path.join


def test_a_zipped_distribution_is_found(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        for name, text in files_of("chip-4.dist-info", "chip", 4).items():
            archive.writestr(name, text)
    monkeypatch.syspath_prepend(tmp_path / "app.zip")
    assert entry_points.find_entry_points()[0][1:] == ("p4", "os.path : join [extra]", "chip", "4")
