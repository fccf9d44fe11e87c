// What Python needs to save a program, and to build it again. All of it needs the GIL.
#pragma once

#include <string>

#include "python/convert.h"
#include "runtime/kernel.h"

namespace epkit {

// Makes the kernel from `packed`, a list of byte arrays, or if that is None by packing. In the
// latter case `recorded` becomes the arrays and the inputs which they replace, if there are any.
std::unique_ptr<Kernel> create_kernel_with_tape(Setup& setup, py::handle packed,
                                                py::object& recorded);

// The linker's digest of this module. The layout of packed weights may change with any build.
std::string build_id();

}  // namespace epkit
