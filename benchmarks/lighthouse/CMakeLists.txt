add_executable(lighthouse_benchmark fake_replicas.cc main.cc)
target_link_libraries(lighthouse_benchmark
  PRIVATE stayline_client stayline_codec absl::synchronization CLI11::CLI11)
