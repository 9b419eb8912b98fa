# Builds knnmt._cuda from its own sources, with this folder in place of CUDA and cuBLASLt.
cmake_minimum_required(VERSION 3.24)
project(cuda_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
file(GLOB kernels CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
file(GLOB host CONFIGURE_DEPENDS ${csrc}/cuda/*.cc)
list(APPEND host ${csrc}/bindings/cuda.cc ${csrc}/retrieval/faiss_index.cc)
set(emulator cublas.cc runtime.cc threads.cc)
foreach(group kernels host emulator)
  set_source_files_properties(${${group}} PROPERTIES LANGUAGE CXX UNITY_GROUP ${group})
endforeach()
set_source_files_properties(${csrc}/bindings/cuda.cc PROPERTIES UNITY_GROUP bindings)

pybind11_add_module(_cuda NO_EXTRAS ${kernels} ${host} ${emulator})
set_target_properties(_cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(_cuda PRIVATE . ${csrc})
# Fortification forbids a longjmp to another stack.
target_compile_options(_cuda PRIVATE -Wall -Wextra -Wno-unknown-pragmas -Wno-subobject-linkage
  -U_FORTIFY_SOURCE -fno-strict-aliasing)
# Only what runs for each emulated thread is optimised. A misaligned access traps, as on a GPU.
set(unity ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/_cuda.dir/Unity)
set_source_files_properties(${unity}/unity_kernels_cxx.cxx PROPERTIES COMPILE_OPTIONS
  "-O1;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
set_source_files_properties(${unity}/unity_emulator_cxx.cxx PROPERTIES COMPILE_OPTIONS -O2)
