find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# python_module(TARGET FOLDER [NANOBIND_OPTION...])
function(python_module target folder)
  nanobind_add_module(${target} NB_SUPPRESS_WARNINGS ${ARGN}
    bindings/calls.cc bindings/checkpoint.cc bindings/group.cc bindings/inbox.cc
    bindings/interrupt.cc bindings/manager.cc bindings/module.cc bindings/operation.cc
    bindings/process.cc bindings/sampler.cc bindings/torchft.cc)
  target_compile_definitions(${target}
    PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}" STAYLINE_HAS_NCCL=$<BOOL:${NCCL_FOUND}>)
  target_link_libraries(${target} PRIVATE stayline::stayline stayline_checkpoint
    stayline_client stayline_events stayline_torchft_proto)
  # Two copies of gRPC in one process crash unless neither can see the other, and grpcio has one.
  set_target_properties(${target} PROPERTIES
    STAYLINE_STATIC_GRPC ON OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)
endfunction()

# Through the stable ABI, one module serves every Python. The small part of nanobind that differs
# between them comes from the package nanobind-backend.
set(any_python BACKEND_MODULE nanobind_backend)
# The modules keep their symbols, which the stacks of a hung replica need.
if(SKBUILD)
  python_module(_core stayline NOSTRIP ${any_python})
else()
  python_module(_core stayline NOSTRIP)
  target_compile_options(nanobind-static PRIVATE -w)
  # For the GPU checks, which run under whichever Python the other machine has.
  python_module(_core_abi3 abi3 ${any_python})
  set_target_properties(_core_abi3 PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
endif()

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

set_target_properties(${programs} PROPERTIES STAYLINE_STATIC_GRPC ON)
foreach(target ${programs})
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
endforeach()
install(TARGETS _core ${programs}
  LIBRARY DESTINATION stayline COMPONENT python
  RUNTIME DESTINATION stayline/_bin COMPONENT python)
install(FILES _stayline_commands.py DESTINATION . COMPONENT python)

# A wheel holds all the libraries that it needs, except those that every Linux has.
if(STAYLINE_SDK)
  # auditwheel copies them in.
  install(DIRECTORY ${STAYLINE_SDK}/licenses DESTINATION ${SKBUILD_METADATA_DIR} COMPONENT python)
  return()
endif()
# Unlike a RUNPATH, an RPATH also serves those libraries' own needs.
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/_libs")
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/../_libs")
foreach(target _core ${programs})
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()
# install(RUNTIME_DEPENDENCY_SET) would add each library with its link, which a wheel makes two copies.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES RESOLVED_DEPENDENCIES_VAR libraries MODULES $<TARGET_FILE:_core>
    EXECUTABLES $<TARGET_FILE:stayline-baby> $<TARGET_FILE:stayline-cli> $<TARGET_FILE:stayline-lighthouse>
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|rt|stdc[+][+]|z)[.]so")
  file(MAKE_DIRECTORY ${CMAKE_INSTALL_PREFIX}/stayline/_libs)
  foreach(library ${libraries})
    get_filename_component(name ${library} NAME)
    file(COPY_FILE ${library} ${CMAKE_INSTALL_PREFIX}/stayline/_libs/${name})
  endforeach()
]] COMPONENT python)
