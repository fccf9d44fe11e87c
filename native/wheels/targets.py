"""The systems that we build wheels for: each one's compiler, Python's headers, and audit."""

import abc
import platform
import re
import shlex
import sys
import zipfile
from importlib.resources import files
from pathlib import Path

import pefile

from native.wheels.commands import ROOT, from_conda_forge, pip, python, run

# Some of our dependencies have no wheels for an older one.
GLIBC = "2.28"


class Target(abc.ABC):
    """
    Attributes:
        folder: Where its tools are fetched to, and its objects kept.
        tag: The platform in the name of a wheel that has not been audited yet.
    """

    def __init__(self, tag: str) -> None:
        self.folder = ROOT / "build/wheels" / tag
        self.tag = tag

    @abc.abstractmethod
    def cmake_variables(self, version: str) -> dict[str, object]:
        """What toolchain.cmake and FindPython.cmake need for this Python. It fetches that first."""

    @abc.abstractmethod
    def audit(self, wheel: Path) -> Path:
        """Ends the program if the wheel needs what the system may lack. Gives the wheel to keep."""

    def _fetch_python(self, version: str, conda_platform: str) -> Path:
        prefix = self.folder / f"python-{version}"
        return from_conda_forge(
            prefix, "--platform", conda_platform, "--no-deps", f"python={version}"
        )

    def _fetch_numpy(self, tag: str) -> Path:
        """Its headers differ between systems, but not between Pythons."""
        folder = self.folder / "numpy"
        if not folder.exists():
            wanted = ["--platform", tag, "--python-version", "3.11", "--only-binary", ":all:"]
            pip("install", "--no-compile", "--target", folder, *wanted, "numpy>=2")
        return folder / "numpy/_core/include"


class Manylinux(Target):
    """This machine's processor, with conda-forge's GCC and an old glibc.

    Zig would bring an unwinder of its own, and glibc uses GCC's when Python ends a thread.
    """

    def __init__(self) -> None:
        self._processor = platform.machine()
        self._conda_platform = "linux-" + self._processor.removeprefix("x86_")
        self._policy = f"manylinux_{GLIBC.replace('.', '_')}_{self._processor}"
        super().__init__(f"linux_{self._processor}")

    def cmake_variables(self, version: str) -> dict[str, object]:
        conda = self._conda_platform
        gcc = from_conda_forge(
            self.folder / "gcc", f"gxx_impl_{conda}=12", f"sysroot_{conda}={GLIBC}"
        )
        # It would have every library look in this folder first, on the user's machine too.
        for specs in gcc.glob("lib/gcc/*/*/specs"):
            specs.write_text(specs.read_text().replace(f"-rpath {gcc}/lib", ""))
        return {
            "EPKIT_SYSTEM": "Linux",
            "EPKIT_PROCESSOR": self._processor,
            "EPKIT_TOOLS": gcc / f"bin/{self._processor}-conda-linux-gnu-",
            "EPKIT_PYTHON_VERSION": version,
            "EPKIT_PYTHON_HEADERS": self._fetch_python(version, conda) / f"include/python{version}",
            "EPKIT_NUMPY_HEADERS": self._fetch_numpy(self._policy),
        }

    def audit(self, wheel: Path) -> Path:
        repaired = wheel.parent / "repaired"
        python("auditwheel", "repair", "--plat", self._policy, "--only-plat", "-w", repaired, wheel)
        return next(repaired.iterdir())


class Windows(Target):
    """With Zig's clang, which brings MinGW's headers, and links its C++ library statically."""

    _ZIG = str(files("ziglang") / "zig")
    _ALWAYS_THERE = re.compile(r"(api-ms-win-.*|bcrypt|kernel32|python3\d+)\.dll")

    def __init__(self, processor: str, machine: str) -> None:
        self._processor, self._machine = processor, machine
        super().__init__(f"win_{machine.lower()}")

    def cmake_variables(self, version: str) -> dict[str, object]:
        # The headers and the exported names are the same on Arm64.
        prefix = self._fetch_python(version, "win-64")
        return {
            "EPKIT_SYSTEM": "Windows",
            "EPKIT_PROCESSOR": self._machine,
            "EPKIT_TOOLS": f"{self.tools()}/",
            "EPKIT_PYTHON_VERSION": version,
            "EPKIT_PYTHON_HEADERS": prefix / "include",
            "EPKIT_PYTHON_LIBRARY": self._import_library(prefix, version),
            "EPKIT_NUMPY_HEADERS": self._fetch_numpy(self.tag),
        }

    def tools(self) -> Path:
        """A folder with `cc`, `c++`, `ar` and `ranlib`, since CMake wants a program for each."""
        # Zig would add debugging aids, and it spells Arm's architectures in its own way.
        # Any flag that it reads itself may make it compile its libraries again, for minutes.
        compiler = f"-target {self._processor}-windows-gnu -g0 -fno-sanitize=undefined "
        if self._machine == "ARM64":
            compiler += '"${@/#-march=armv8.2-a/-mcpu=generic+v8_2a}"'
        else:
            compiler += '-Xclang -mframe-pointer=none "$@"'
        folder = self.folder / "bin"
        folder.mkdir(parents=True, exist_ok=True)
        for name, rest in {"cc": compiler, "c++": compiler, "ar": '"$@"', "ranlib": '"$@"'}.items():
            script = f"#!/usr/bin/env bash\nexec {shlex.quote(self._ZIG)} {name} {rest}\n"
            # ccache takes a newer file for another compiler.
            if not (path := folder / name).exists() or path.read_text() != script:
                path.write_text(script)
                path.chmod(0o755)
        return folder

    def _import_library(self, prefix: Path, version: str) -> Path:
        dll = prefix / f"python{version.replace('.', '')}.dll"
        library, listing = dll.with_suffix(".lib"), dll.with_suffix(".def")
        if not library.exists():
            names = [each.name.decode() for each in pefile.PE(dll).DIRECTORY_ENTRY_EXPORT.symbols]
            listing.write_text("\n".join([f"LIBRARY {dll.name}", "EXPORTS", *names, ""]))
            machine = "arm64" if self._machine == "ARM64" else "i386:x86-64"
            run(self._ZIG, "dlltool", "-m", machine, "-d", listing, "-l", library)
        return library

    def audit(self, wheel: Path) -> Path:
        with zipfile.ZipFile(wheel) as archive:
            paths = [path for path in archive.namelist() if path.endswith((".dll", ".pyd"))]
            images = {Path(path).name: pefile.PE(data=archive.read(path)) for path in paths}
        if not images:
            sys.exit(f"{wheel.name} has no library.")
        machine = pefile.MACHINE_TYPE[f"IMAGE_FILE_MACHINE_{self._machine}"]
        for name, image in images.items():
            if image.FILE_HEADER.Machine != machine:
                sys.exit(f"{name} in {wheel.name} is for another processor.")
            for needed in (each.dll.decode().lower() for each in image.DIRECTORY_ENTRY_IMPORT):
                if needed not in images and not self._ALWAYS_THERE.fullmatch(needed):
                    sys.exit(f"{name} in {wheel.name} needs {needed}, which Windows may lack.")
        return wheel


WINDOWS_X64 = Windows("x86_64", "AMD64")
TARGETS: dict[str, Target] = {
    "linux": Manylinux(),
    "windows-x64": WINDOWS_X64,
    "windows-arm64": Windows("aarch64", "ARM64"),
}
