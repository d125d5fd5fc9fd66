find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
# Python's own ssl module must not come upon a wheel's copy.
set(OPENSSL_USE_STATIC_LIBS ${SKBUILD})
find_package(OpenSSL REQUIRED)
# A current Protobuf works only through its own package file, and Debian 12's has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)

# gRPC: its shared libraries, or its archives for a target that has the property STAYLINE_STATIC_GRPC.
add_library(stayline_grpc INTERFACE)
set(static $<BOOL:$<TARGET_PROPERTY:STAYLINE_STATIC_GRPC>>)
target_link_libraries(stayline_grpc INTERFACE $<$<NOT:${static}>:gRPC::grpc++>)
add_library(stayline_grpc_reflection INTERFACE)
target_link_libraries(stayline_grpc_reflection INTERFACE
  $<$<NOT:${static}>:gRPC::grpc++_reflection>)
if(STAYLINE_BUILD_PYTHON)
  # Each question about gRPC takes pkg-config seconds, and pkg_check_modules asks some twenty.
  execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --static --libs-only-l grpc++
    OUTPUT_VARIABLE needs COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(needs UNIX_COMMAND "${needs}")
  list(FILTER needs INCLUDE REGEX "^-l(absl_.*|cares|re2|z)$")
  foreach(archive address_sorting upb gpr grpc grpc++)
    find_library(${archive}_ARCHIVE lib${archive}.a HINTS ${gRPC_DIR}/../.. REQUIRED)
    list(PREPEND needs ${${archive}_ARCHIVE})
  endforeach()
  # CMake may move a target ahead of archives that it does not know to need it, but leaves files be.
  list(APPEND needs ${OPENSSL_SSL_LIBRARY} ${OPENSSL_CRYPTO_LIBRARY})
  target_link_libraries(stayline_grpc INTERFACE "$<${static}:${needs};OpenSSL::SSL>")
  find_library(reflection_ARCHIVE libgrpc++_reflection.a HINTS ${gRPC_DIR}/../.. REQUIRED)
  target_link_libraries(stayline_grpc_reflection INTERFACE
    $<${static}:${reflection_ARCHIVE}> stayline_grpc protobuf::libprotobuf)
endif()

# Only the headers and nvcc are used. The driver and NCCL are loaded at run time.
if(STAYLINE_CUDA)
  find_package(CUDAToolkit 12)
endif()
if(CUDAToolkit_FOUND)
  find_program(BIN2C bin2c HINTS ${CUDAToolkit_BIN_DIR} ${CUDAToolkit_LIBRARY_ROOT}/bin REQUIRED)
  find_program(PTXAS ptxas HINTS ${CUDAToolkit_BIN_DIR} ${CUDAToolkit_LIBRARY_ROOT}/bin REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
            PATH_SUFFIXES include)
endif()
if(CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR)
  set(NCCL_FOUND ON)
elseif(CUDAToolkit_FOUND)
  message(NOTICE "Stayline: nccl.h was not found, so there is no NCCL backend. Set NCCL_ROOT.")
elseif(STAYLINE_CUDA)
  message(NOTICE "Stayline: no CUDA Toolkit was found, so this build refuses GPU buffers.")
endif()
