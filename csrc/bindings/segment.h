#pragma once

#include "bindings/bindings.h"
#include "retrieval/memory.h"

namespace knnmt {

// Borrows the arrays of a knnmt.memory.Segment.
inline Segment read_segment(py::handle segment, int width) {
  const auto values = borrow<int32_t>(segment.attr("values"), "values", {-1});
  const py::ssize_t size = values.size();
  Segment native{size,          nullptr,
                 nullptr,       nullptr,
                 values.data(), borrow<int32_t>(segment.attr("pairs"), "pairs", {size}).data()};
  const py::object keys = segment.attr("keys");
  if (py::isinstance<Array<int8_t>>(keys)) {
    native.int8_keys = borrow<int8_t>(keys, "keys", {size, width}).data();
    native.scales = borrow<float>(segment.attr("scales"), "scales", {size}).data();
  } else if (!keys.is_none()) {
    native.float_keys = borrow<float>(keys, "keys", {size, width}).data();
  }
  return native;
}

}  // namespace knnmt
