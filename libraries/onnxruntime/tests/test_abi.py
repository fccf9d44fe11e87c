"""Every struct and enum in native/abi is laid out as in onnxruntime's own headers.

One program prints the facts. It is compiled once with our headers and once with theirs.
"""

import re
import subprocess
from pathlib import Path

from tests.systems import not_on_windows

pytestmark = not_on_windows("it compiles programs as it goes, and Wine has no compiler")

NATIVE = Path(__file__).parents[1] / "native"
OURS = "".join(f'#include "{header}"\n' for header in sorted(NATIVE.glob("abi/*.h")))

PROGRAM = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
#include <typeinfo>
template <class R, class... A> const char* signature(R (*)(A...)) {
  return typeid(R(A...)).name();
}
template <class T> requires(!std::is_function_v<std::remove_pointer_t<T>>)
const char* signature(T) { return "data"; }
template <class R, class... A> bool gives_status(R (*)(A...)) {
  return std::is_same_v<R, OrtStatus*>;
}
#define MEMBER(S, m) printf(#S "." #m " at %zu, size %zu\\n", offsetof(S, m), sizeof(S::m));
#define TYPED(S, m) MEMBER(S, m) printf(#S "." #m " is %s\\n", signature(decltype(S::m){}));
#define SIZE(T) printf(#T " has size %zu\\n", sizeof(T));
#define VALUE(name) printf(#name " = %d\\n", int(name));
#define GIVES_STATUS(m) printf(#m " %d\\n", gives_status(decltype(OrtApi::m){}));
int main() {
"""


def output_of(*command, source=None):
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compiled(source, folder, *flags):
    return output_of("c++", "-std=c++20", f"-I{folder}", "-xc++", "-", *flags, source=source)


def facts(headers, folder, statements, tmp_path):
    compiled(headers + PROGRAM + "\n".join(statements) + "}", folder, "-o", tmp_path / "facts")
    return output_of(tmp_path / "facts").splitlines()


def their_facts(folder, statements, tmp_path):
    return facts('#include "onnxruntime_c_api.h"\n', folder, statements, tmp_path)


def statements_on_our_declarations():
    declared = compiled(OURS, NATIVE, "-E", "-P")
    for name, body in re.findall(r"\bstruct (Ort\w+) \{(.*?)\};", declared, re.DOTALL):
        if name != "OrtEpApi":  # We only call its first slots.
            yield f"SIZE({name})"
        for member in map(str.strip, body.split(";")[:-1]):
            found = re.search(r"\(\s*\*(\w+)\)\s*\(", member) or re.search(r"(\w+)$", member)
            yield f"{'MEMBER' if member.startswith('UnusedSlot') else 'TYPED'}({name}, {found[1]})"
    for name, body in re.findall(r"\benum (\w+) : int \{(.*?)\};", declared, re.DOTALL):
        yield f"SIZE({name})"
        yield from (f"VALUE({value})" for value in re.findall(r"(\w+) =", body))


def test_offsets_sizes_values_and_signatures(onnxruntime_headers, tmp_path):
    statements = list(statements_on_our_declarations())
    ours = facts(OURS, NATIVE, statements, tmp_path)
    assert {"OrtApi.Run at 72, size 8", "OrtApi has size 3320", "ORT_EP_FAIL = 11"} < set(ours)
    assert ours == their_facts(onnxruntime_headers, statements, tmp_path)


def test_which_unused_slots_return_a_status(onnxruntime_headers, tmp_path):
    slots = re.sub("//.*", "", (NATIVE / "abi/slots.inc").read_text())
    unused = re.findall(r"UNUSED(_PLAIN)?\((\w+)\)", slots)
    statements = [f"GIVES_STATUS({name})" for _, name in unused]
    expected = [f"{name} {int(not plain)}" for plain, name in unused]
    assert expected
    assert their_facts(onnxruntime_headers, statements, tmp_path) == expected
