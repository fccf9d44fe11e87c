// Brings Python into a process that may have none.
//
// Each bridge is two libraries. A host loads the first, which has no Python symbol. That one calls
// `load`, which finds or starts an interpreter, and only then opens the second.
#pragma once

namespace epkit::loader {

// The address of `symbol` in the library `name` of this package. Python is running when
// this returns. Throws a `Failure` that has the remedy; a later call tries again.
void* load(const char* name, const char* symbol);

// Throws what `load` would, in a program that has no Python, for lack of a usable libpython.
// `python` is the executable of the environment in question. Nothing is started.
void check_libpython(const char* python);

}  // namespace epkit::loader
