// The process's one pool of worker threads.
#pragma once

#include <cstdint>

#include "runtime/function_ref.h"

namespace epkit {

using PoolTask = FunctionRef<void(int64_t index, int thread)>;

// How many threads can work on one job, the caller included. Starts no thread.
int pool_size();

// Runs task(i, thread) for every i below `count`, with `thread` below `threads` and 0 for the
// caller. Rethrows the first exception.
//
// Each thread starts on its own share of the indices, so that consecutive kernels find their rows
// in the same core's cache, and then helps the others. The pool serves one job at a time: a caller
// that finds it busy does its own work, since the cores are taken anyway.
void run_in_parallel(int64_t count, int threads, PoolTask task);

}  // namespace epkit
