find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Tests are long and run briefly, so build time matters more than their speed.
add_compile_options($<$<NOT:$<BOOL:${STAYLINE_SANITIZE}>>:-O0>)

stayline_layer(test_support
  SOURCES conformance/scenario.cc recovery/cluster.cc support/census.cc support/local_lighthouse.cc
          support/main.cc support/process.cc support/reference.cc support/stalled_disk.cc
          support/story.cc
  USES stayline::stayline stayline_cli stayline_manager stayline_quorum GTest::gmock)

# stayline_suite(NAME SOURCES file... [USES target...] [LIBRARY_PATH folder]) makes the program NAME_tests.
function(stayline_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LIBRARY_PATH" "SOURCES;USES")
  list(TRANSFORM arg_SOURCES PREPEND ${name}/)
  add_executable(${name}_tests ${arg_SOURCES})
  target_link_libraries(${name}_tests PRIVATE stayline_test_support ${arg_USES})
  # Added to the path that is there, which may lead to an instrumented Abseil.
  if(arg_LIBRARY_PATH)
    set(environment ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${arg_LIBRARY_PATH})
  endif()
  gtest_discover_tests(${name}_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 300 LABELS ${name} ${environment})
endfunction()

stayline_suite(unit
  SOURCES admission_test.cc bad_samples_test.cc caller_queue_test.cc checkpoint_test.cc damage_test.cc embedding_test.cc
          failover_test.cc handover_test.cc heal_test.cc keeping_test.cc last_holder_test.cc lateness_test.cc
          launch_order_test.cc launcher_test.cc launcher_output_test.cc launcher_table_test.cc machine_test.cc making_up_test.cc
          manager_test.cc member_rules_test.cc mesh_test.cc
          net_test.cc offers_test.cc reduce_test.cc safeguards_test.cc sampler_test.cc scarcity_test.cc
          selection_test.cc shards_test.cc snapshot_store_test.cc snapshots_test.cc speed_test.cc
          stacks_test.cc stories_test.cc topology_test.cc
  USES hwy::hwy stayline_server)
set_source_files_properties(unit/checkpoint_test.cc
  PROPERTIES COMPILE_DEFINITIONS "TEST_DATA=\"${CMAKE_CURRENT_SOURCE_DIR}/data\"")

# For scripts/test-jitter.
add_library(jitter MODULE EXCLUDE_FROM_ALL jitter/jitter.cc)
set_target_properties(jitter PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_subdirectory(fuzz)
add_subdirectory(simulation)

stayline_suite(conformance
  SOURCES extras_test.cc large_groups_test.cc lifecycle_test.cc messages_test.cc mistakes_test.cc
          operations_test.cc quantized_test.cc team.cc)

stayline_suite(baby SOURCES child_test.cc memory_test.cc USES stayline_baby_channel)

set_source_files_properties(conformance/scenario.cc support/reference.cc
  PROPERTIES COMPILE_OPTIONS -O3)

# Built with the rest, and run by hand.
add_executable(large_tests large/large_test.cc)
target_link_libraries(large_tests PRIVATE stayline_test_support)

add_executable(recovery_worker recovery/worker.cc)
target_link_libraries(recovery_worker PRIVATE stayline::stayline stayline_heal)

stayline_suite(recovery
  SOURCES cli_test.cc elastic_service_test.cc endings_test.cc fashion_mnist_test.cc
          operator_test.cc recovery_test.cc scale_test.cc shards_test.cc standby_test.cc
  USES fashion_mnist_training nlohmann_json::nlohmann_json)
add_dependencies(recovery_tests
  elastic_service fashion_mnist recovery_worker stayline-cli stayline-lighthouse)

if(NOT NCCL_FOUND)
  return()
endif()

# Here both suites run on the double. scripts/gpu-check takes the first to a GPU.
add_subdirectory(double)
set(double_folder ${PROJECT_BINARY_DIR}/gpu_double)

stayline_suite(gpu
  SOURCES behaviour_test.cc operations_test.cc ranks.cc recovery_test.cc
  LIBRARY_PATH ${double_folder})
target_include_directories(gpu_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
add_dependencies(gpu_tests nccl_double recovery_worker stayline-lighthouse)

add_executable(open_nccl_group nccl/open_group.cc)
target_link_libraries(open_nccl_group PRIVATE stayline::stayline)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${NCCL_INCLUDE_DIR}/../lib REQUIRED)
find_library(CUDA_DRIVER_STUB cuda PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH REQUIRED)

stayline_suite(nccl
  SOURCES balance_test.cc devices_test.cc doctor_test.cc faults_test.cc heal_test.cc
          launching_test.cc loading_test.cc ../double/rules_test.cc
  USES nccl_double
  LIBRARY_PATH ${double_folder})
set_source_files_properties(nccl/loading_test.cc
  PROPERTIES COMPILE_DEFINITIONS "DRIVER_STUB=\"${CUDA_DRIVER_STUB}\";REAL_NCCL=\"${NCCL_LIBRARY}\"")
add_dependencies(nccl_tests open_nccl_group recovery_worker stayline-cli)
