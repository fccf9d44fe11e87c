// ZipMap, whose result is Python's: a list with a dict for each row.
#include "epkit/gil.h"
#include "python/convert.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Input 1 holds the labels.
void zip_map(Call& call) {
  const Tensor& x = call.input(0);
  const int64_t width = call.input(1).count();
  require(width > 0 && (x.rank() == 1 || x.rank() == 2) && x.dim(-1) == width, "expected rows of ",
          width, " scores, got the shape ", x.shape());
  const float* score = x.data<float>();
  WithGil gil;
  const py::list labels = to_python(call.input(1)).attr("tolist")();
  // A copy of a dict that has its keys already is quicker to fill than a new one.
  py::dict blank;
  for (py::handle label : labels) {
    blank[label] = py::none();
  }
  py::list rows(x.count() / width);
  for (size_t row = 0; row < rows.size(); ++row) {
    const auto map = py::reinterpret_steal<py::object>(PyDict_Copy(blank.ptr()));
    for (py::handle label : labels) {
      if (!map || PyDict_SetItem(map.ptr(), label.ptr(), py::float_(*score++).ptr()) < 0) {
        throw py::error_already_set();
      }
    }
    rows[row] = map;
  }
  call.set_output(0, hold(rows));
}

EPKIT_FUNCTION(zip_map, "ZipMap");

}  // namespace
}  // namespace epkit
