#include "bindings/callbacks.h"

#include <pthread.h>

#include <thread>

namespace knnmt {
namespace {

// A thread that asks for the GIL while Python finalises is killed, so exit first shuts them out.
std::atomic<bool> exiting{false};
std::atomic<int> visits{0};
thread_local int own_visits = 0;

struct Visit {
  Visit() { ++visits, ++own_visits; }
  ~Visit() { --visits, --own_visits; }
};

void shut_out_visits() {
  exiting = true;
  const ReleasedGil release;
  while (visits > own_visits) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

struct PythonError {
  Held exception;
};

// Raising the original would add the caller's frames, and so its job, to the traceback that the
// job holds: a cycle through C++, which the garbage collector cannot see.
void raise_copy(py::handle original) {
  auto raised = py::reinterpret_borrow<py::object>(original);
  try {
    const py::object copy = py::module_::import("copy").attr("copy")(original);
    for (const char* name :
         {"args", "__traceback__", "__cause__", "__context__", "__suppress_context__"})
      copy.attr(name) = original.attr(name);
    raised = copy;
  } catch (const py::error_already_set&) {  // its constructor does not take its own `args`
  }
  py::set_error(py::type::handle_of(raised), raised);
}

}  // namespace

Held hold(py::object object) {
  return Held(object.release().ptr(), [](PyObject* held) {
    const Visit visit;
    if (exiting) return;
    const py::gil_scoped_acquire gil;
    Py_XDECREF(held);
  });
}

void call_python(const std::function<void()>& work) {
  const Visit visit;
  if (exiting) throw std::runtime_error("Python is exiting, so knnmt cannot call back into it");
  const py::gil_scoped_acquire gil;
  try {
    work();
  } catch (const py::error_already_set& error) {
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    throw PythonError{hold(error.value())};
  }
}

void wait_for_engine(std::function<void()> wait, py::object owners) {
  if (own_visits) return std::thread([wait, held = hold(owners)] { wait(); }).detach();
  const ReleasedGil release;
  wait();
}

Mixer python_mixer(py::object function, int vocabulary) {
  return [held = hold(function), vocabulary](int rows, const Neighbors& neighbors, float* logits) {
    call_python([&] {
      // Copies, since the function may keep its arguments.
      const Array<float> edited({rows, vocabulary}, logits);
      py::handle(held.get())(Array<float>({rows, neighbors.stride}, neighbors.distances),
                             Array<int32_t>({rows, neighbors.stride}, neighbors.tokens), edited);
      std::copy_n(edited.data(), size_t(rows) * vocabulary, logits);
    });
  };
}

void bind_callbacks(py::module_& module) {
  py::module_::import("atexit").attr("register")(py::cpp_function(shut_out_visits));
  pthread_atfork(nullptr, nullptr, [] { visits = own_visits; });
  py::register_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const PythonError& failure) {
      raise_copy(failure.exception.get());
    }
  });
  py::class_<Mixer>(module, "Mixer").def(py::init(&python_mixer));
}

}  // namespace knnmt
