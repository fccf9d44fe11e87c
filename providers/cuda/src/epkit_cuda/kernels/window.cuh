#pragma once

#include "common.cuh"

namespace epkit {

// How a window slides along one axis. The members are those of the toolkit's Window.
struct Window {
  i64 size;
  i64 stops;
  i64 width;
  i64 stride;
  i64 dilation;
  i64 before;
  i64 after;
};

}  // namespace epkit
