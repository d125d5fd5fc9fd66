stayline_layer(quorum
  SOURCES quorum/formation.cc quorum/job.cc quorum/job_arrivals.cc quorum/rules.cc
  USES stayline_protocol)

stayline_layer(server
  SOURCES server/calls.cc server/server.cc
  USES stayline_quorum stayline_net
  PRIVATE stayline_codec)

add_executable(stayline-lighthouse main.cc)
target_compile_definitions(stayline-lighthouse PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(stayline-lighthouse PRIVATE stayline_server CLI11::CLI11)
