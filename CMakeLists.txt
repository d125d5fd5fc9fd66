cmake_minimum_required(VERSION 3.25)
# The only place where the version is written, besides its heading in CHANGELOG.md.
project(stayline VERSION 0.2.0 DESCRIPTION "Fault-tolerant distributed training" LANGUAGES C CXX)

option(STAYLINE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(STAYLINE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(STAYLINE_BUILD_BENCHMARKS "Build the benchmarks, which need Gloo and Open MPI" OFF)
option(STAYLINE_BUILD_PYTHON "Build the Python package, which needs nanobind" OFF)
option(STAYLINE_CUDA "Support GPUs, if the CUDA Toolkit is found" ON)
set(STAYLINE_CUDA_ARCH all-major CACHE STRING "The GPUs to compile kernels for, as nvcc's -arch")
option(STAYLINE_WERROR "Treat warnings as errors" OFF)
set(STAYLINE_SANITIZE "" CACHE STRING "With Clang: address (and undefined behaviour), or thread")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The type of build" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of the time to compile a file goes into its headers, so a target's files are compiled as one.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# With fused multiply-add, machines that have it would round unlike those that do not.
add_compile_options(-ffp-contract=off)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion
                    -Wno-missing-field-initializers $<$<BOOL:${STAYLINE_WERROR}>:-Werror>)
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>)
# Clang gives this warning for what libstdc++ 12's stable_sort calls.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
# g++ 12 gives this warning for the alternatives that a std::variant does not hold.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

if(STAYLINE_SANITIZE)
  set(sanitizers -fsanitize=${STAYLINE_SANITIZE} -fno-sanitize-recover=all)
  if(STAYLINE_SANITIZE STREQUAL address)
    # The vptr check opens a pipe, so it accuses a process that has run out of descriptors.
    list(PREPEND sanitizers -fsanitize=undefined -fno-sanitize=vptr)
  endif()
  add_compile_options(${sanitizers} -gline-tables-only -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
  # Instrumented vector code is slow to compile, so on x86 only AVX2 and the baseline are.
  add_compile_definitions("HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3|HWY_AVX3_DL)")
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

add_subdirectory(proto)
add_subdirectory(src)
add_subdirectory(wrappers)
add_subdirectory(lighthouse)
add_subdirectory(cli)

add_library(stayline INTERFACE)
add_library(stayline::stayline ALIAS stayline)
target_link_libraries(stayline INTERFACE stayline_api
  $<LINK_ONLY:stayline_wrappers> $<LINK_ONLY:stayline_manager> $<LINK_ONLY:stayline_sampler>)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(STAYLINE_BUILD_EXAMPLES OR STAYLINE_BUILD_TESTS)
  add_subdirectory(examples)
endif()
if(STAYLINE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(STAYLINE_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(STAYLINE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
