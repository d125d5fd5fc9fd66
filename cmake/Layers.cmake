# stayline_layer(NAME SOURCES file... [USES target...] [PRIVATE target...])
#
# One layer as the static library stayline_NAME. USES are the layers and libraries that its headers
# need; PRIVATE are those that only its sources do.
function(stayline_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;PRIVATE")
  add_library(stayline_${name} STATIC ${arg_SOURCES})
  target_include_directories(stayline_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(stayline_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
endfunction()

# stayline_proto(NAME [GRPC])
#
# The code generated from stayline/wire/NAME.proto, as the static library stayline_NAME_proto.
function(stayline_proto name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GRPC" "" "")
  set(proto ${CMAKE_CURRENT_SOURCE_DIR}/stayline/wire/${name}.proto)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/stayline/wire/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(flags --cpp_out=${CMAKE_CURRENT_BINARY_DIR})
  set(libraries protobuf::libprotobuf)
  if(arg_GRPC)
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    list(APPEND flags --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
         --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
    list(APPEND libraries stayline_grpc)
  endif()
  add_custom_command(OUTPUT ${outputs} DEPENDS ${proto}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${flags} ${proto})
  add_library(stayline_${name}_proto STATIC ${outputs})
  target_compile_options(stayline_${name}_proto PRIVATE -w $<$<CONFIG:Release>:-O1>)
  target_include_directories(stayline_${name}_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(stayline_${name}_proto PUBLIC ${libraries})
endfunction()

# stayline_embed(TARGET HEADER FILE...)
#
# Gives TARGET the header HEADER, in which the text of each FILE is a constant: app.js is k_app_js.
function(stayline_embed target header)
  set(text "#pragma once\n")
  foreach(path ${ARGN})
    file(READ ${path} content)
    cmake_path(GET path FILENAME name)
    string(MAKE_C_IDENTIFIER k_${name} name)
    string(APPEND text "inline constexpr char ${name}[] = R\"embedded(${content})embedded\";\n")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  file(CONFIGURE OUTPUT embedded/${header} CONTENT "@text@" @ONLY)
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
endfunction()

# stayline_kernels(TARGET SOURCE SYMBOL)
#
# Compiles the CUDA file SOURCE for each of STAYLINE_CUDA_ARCH, and gives TARGET the result as the
# array SYMBOL. The driver loads that, so nothing links the CUDA runtime.
#
# A driver that is older than the toolkit loads neither its machine code nor its PTX. So SYMBOL_ptx is
# the PTX relabelled as that of CUDA 11.0, and ptxas checks that it has no newer instruction.
function(stayline_kernels target source symbol)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${symbol})
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -fmad=false ${CMAKE_CURRENT_SOURCE_DIR}/${source}
           -I ${PROJECT_SOURCE_DIR}/src -I ${PROJECT_SOURCE_DIR}/src/include)
  add_custom_command(OUTPUT ${stem}.c DEPENDS ${source} DEPFILE ${stem}.d VERBATIM
    COMMAND ${nvcc} -fatbin -arch=${STAYLINE_CUDA_ARCH} -Xfatbin -compress-all
            -MD -MF ${stem}.d -MT ${stem}.c -o ${stem}.fatbin
    COMMAND ${nvcc} -ptx -arch=compute_75 -o ${stem}.ptx
    COMMAND sed -i -e "s/^.version .*/.version 7.0/" -e "s/^.target .*/.target sm_60/" ${stem}.ptx
    COMMAND ${PTXAS} -O0 -arch=sm_75 ${stem}.ptx -o ${stem}.cubin
    COMMAND ${BIN2C} --const --type longlong --name ${symbol} ${stem}.fatbin > ${stem}.c
    COMMAND ${BIN2C} --const --type longlong --padd 0 --name ${symbol}_ptx ${stem}.ptx >> ${stem}.c)
  target_sources(${target} PRIVATE ${stem}.c)
endfunction()
