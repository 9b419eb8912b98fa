// Bindings check, unwrap and call. The core borrows arrays, so Python objects keep them alive.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <stdexcept>
#include <string>

#include "backend/backend.h"

namespace knnmt {

namespace py = pybind11;

void bind_model(py::module_& module);
void bind_retrieval(py::module_& module);
void bind_engine(py::module_& module);
void bind_callbacks(py::module_& module);
void bind_host_model(py::module_& module);
void bind_ops(py::module_& module);

// Python ends a daemon thread that asks for the GIL during exit by unwinding it, which from
// pybind11's own guard aborts the process. This one leaves the thread asleep instead.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() { restore(state_); }

 private:
  [[gnu::noinline]] static void restore(PyThreadState* state) {
    struct Unwinding {
      bool underway = true;
      ~Unwinding() {
        while (underway) pause();
      }
    } unwinding;
    PyEval_RestoreThread(state);
    unwinding.underway = false;
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// `value` itself as an array, never a copy. A negative length in `shape` allows any.
template <class T>
Array<T> borrow(py::handle value, const char* name, std::initializer_list<py::ssize_t> shape) {
  bool fits = py::isinstance<Array<T>>(value);
  auto array = py::reinterpret_borrow<Array<T>>(value);
  fits = fits && array.ndim() == py::ssize_t(shape.size());
  for (size_t i = 0; fits && i < shape.size(); ++i)
    fits = shape.begin()[i] < 0 || shape.begin()[i] == array.shape(i);
  if (fits) return array;
  const auto describe = py::str("expected {} as a contiguous {} array of shape {}, got {} {}");
  throw std::invalid_argument(describe.format(name, py::dtype::of<T>(), std::vector(shape),
                                              py::getattr(value, "dtype", py::none()),
                                              py::getattr(value, "shape", py::none())));
}

// Hands a vector's memory to NumPy, as `rows` rows if that is given.
template <class T>
py::array to_array(std::vector<T> values, py::ssize_t rows = 0) {
  auto* owned = new std::vector<T>(std::move(values));
  const py::capsule owner(owned, [](void* p) { delete static_cast<std::vector<T>*>(p); });
  const py::ssize_t size = owned->size();
  return rows ? Array<T>({rows, size / rows}, owned->data(), owner)
              : Array<T>(size, owned->data(), owner);
}

}  // namespace knnmt
