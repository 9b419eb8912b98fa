cmake_minimum_required(VERSION 3.24)
project(knnmt LANGUAGES CXX)

option(KNNMT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(KNNMT_CUDA "Also build knnmt._cuda, the GPU back end" OFF)
option(KNNMT_BINDINGS "Build the Python module; without it the core can be cross-compiled" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)

# If the compiler fused multiply-adds as it saw fit, a row's result could depend on its tile.
set(cxx_options -Wall -Wextra -ffp-contract=off -fno-math-errno)
if(KNNMT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND cxx_options ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  # It calls Faiss's objects through classes of its own.
  set_source_files_properties(csrc/retrieval/faiss_index.cc PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=vptr)
  add_link_options(${sanitizers})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

file(GLOB core_sources CONFIGURE_DEPENDS
  csrc/backend/*.cc csrc/cpu/*.cc csrc/model/*.cc csrc/retrieval/*.cc csrc/search/*.cc)
add_library(engine STATIC ${core_sources})
find_package(Threads REQUIRED)
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Only these objects get a wider instruction set; cpu/kernels.cc picks one at run time.
function(add_instruction_set name)
  string(TOUPPER ${name} macro)
  add_library(${name} OBJECT csrc/cpu/simd/table.cc)
  target_compile_definitions(${name} PRIVATE
    KNNMT_${macro}_KERNELS KNNMT_TABLE=${name}_kernels KNNMT_ISA_NAME="${name}")
  target_compile_options(${name} PRIVATE ${ARGN})
  if(KNNMT_SANITIZE)
    # Checks on the tiles' own arrays push them out of the registers, and a real model then takes
    # hours. Every access to the heap is still checked.
    target_compile_options(${name} PRIVATE -O2 --param=asan-stack=0
      -fno-sanitize-address-use-after-scope
      -fno-sanitize=alignment,bounds,null,object-size,pointer-overflow,signed-integer-overflow)
  endif()
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_options -mavx2 -mfma -mf16c -mbmi -mpopcnt)
  add_instruction_set(avx2 ${avx2_options})
  # GCC 12 warns about its own AVX-512 headers.
  add_instruction_set(avx512vnni ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mavx512vnni -Wno-uninitialized -Wno-maybe-uninitialized)
endif()

if(KNNMT_BINDINGS)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cc)
  list(FILTER binding_sources EXCLUDE REGEX "/cuda\\.cc$")
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_compile_options(_core PRIVATE -O1)
  target_link_libraries(_core PRIVATE engine)
endif()

if(KNNMT_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)  # 90 comes with PTX, for later cards
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "knnmt needs CUDA 12 or later. Set KNNMT_CUDA=0 to build for the CPU alone.")
  endif()
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cc csrc/cuda/*.cu)
  pybind11_add_module(_cuda NO_EXTRAS
    ${cuda_sources} csrc/bindings/cuda.cc csrc/retrieval/faiss_index.cc)
  # The runtime is linked in and hidden, so it cannot be confused with Faiss's or PyTorch's.
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,libcudart_static.a)
  target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
  set_source_files_properties(csrc/bindings/cuda.cc PROPERTIES COMPILE_OPTIONS -O1)
  target_link_libraries(_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endif()
