find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# python_module(TARGET FOLDER [NANOBIND_OPTION...])
function(python_module target folder)
  nanobind_add_module(${target} NB_SUPPRESS_WARNINGS ${ARGN}
    bindings/calls.cc bindings/checkpoint.cc bindings/group.cc bindings/inbox.cc
    bindings/interrupt.cc bindings/manager.cc bindings/module.cc bindings/operation.cc
    bindings/process.cc bindings/sampler.cc)
  target_compile_definitions(${target}
    PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}" STAYLINE_HAS_NCCL=$<BOOL:${NCCL_FOUND}>)
  target_link_libraries(${target} PRIVATE stayline::stayline stayline_checkpoint)
  # Two copies of gRPC in one process crash unless neither can see the other, and grpcio has one.
  set_target_properties(${target} PROPERTIES
    STAYLINE_STATIC_GRPC ON OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)
endfunction()

python_module(_core stayline NOSTRIP)  # The stacks of a hung replica need the symbols.
target_compile_options(nanobind-static PRIVATE -w)
# For the GPU checks, which run under whichever Python the other machine has.
python_module(_core_abi3 abi3 BACKEND_MODULE nanobind_backend)
set_target_properties(_core_abi3 PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)

set(programs stayline-baby stayline-cli stayline-lighthouse)
add_custom_target(stayline_python DEPENDS _core ${programs})

if(NOT SKBUILD)
  # Links make this folder of the build a package to put on PYTHONPATH.
  file(GLOB sources CONFIGURE_DEPENDS stayline/*)
  foreach(source ${sources})
    cmake_path(GET source FILENAME name)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stayline)
    file(CREATE_LINK ${source} ${CMAKE_CURRENT_BINARY_DIR}/stayline/${name} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${CMAKE_CURRENT_BINARY_DIR}/stayline/_bin SYMBOLIC)
  return()
endif()

# A wheel holds all the libraries that it needs, except those that every Linux has. Unlike a RUNPATH,
# an RPATH also serves those libraries' own needs.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/_libs")
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/../_libs" STAYLINE_STATIC_GRPC ON)
foreach(target _core ${programs})
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--disable-new-dtags)
endforeach()
install(TARGETS _core ${programs} RUNTIME_DEPENDENCY_SET needed
  LIBRARY DESTINATION stayline COMPONENT python
  RUNTIME DESTINATION stayline/_bin COMPONENT python)
install(RUNTIME_DEPENDENCY_SET needed DESTINATION stayline/_libs COMPONENT python
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|rt|stdc\\+\\+|z)\\.so")
install(FILES _stayline_commands.py DESTINATION . COMPONENT python)
