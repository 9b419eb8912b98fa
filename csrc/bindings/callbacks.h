// Calling Python from the engine's threads.
#pragma once

#include <functional>

#include "bindings/bindings.h"
#include "search/job.h"

namespace knnmt {

// A reference that any thread may copy or drop, with or without the GIL.
using Held = std::shared_ptr<PyObject>;
Held hold(py::object object);

// Runs `work` with the GIL. What Python raises in it is thrown in a form that any number of jobs
// can carry to their callers. Throws without running it once the interpreter is exiting.
void call_python(const std::function<void()>& work);

// Runs `wait`, which waits for the engine's threads, without the GIL and with `owners` alive. The
// garbage collector may get here from a callback, on one of those threads; then a new one waits.
void wait_for_engine(std::function<void()> wait, py::object owners);

// `function(distances, tokens, logits)` edits the logits. Neighbours come at their full stride.
Mixer python_mixer(py::object function, int vocabulary);

}  // namespace knnmt
