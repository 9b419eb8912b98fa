#include "bindings/bindings.h"

PYBIND11_MODULE(_core, module) {
  module.doc() = "The native engine. It is no public interface.";
  pybind11::register_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const knnmt::DeviceError& failure) {
      pybind11::set_error(pybind11::module_::import("knnmt.errors").attr("DeviceError"),
                          failure.what());
    }
  });
  knnmt::bind_model(module);
  knnmt::bind_retrieval(module);
  knnmt::bind_engine(module);
  knnmt::bind_callbacks(module);
  knnmt::bind_host_model(module);
  knnmt::bind_ops(module);
}
