stayline_layer(quorum
  SOURCES quorum/admission.cc quorum/fault_search.cc quorum/fault_tracker.cc quorum/finished_runs.cc
          quorum/formation.cc quorum/handover.cc quorum/job.cc quorum/job_history.cc
          quorum/job_log.cc quorum/job_status.cc quorum/lateness.cc quorum/presence_table.cc
          quorum/quorum_tracker.cc quorum/replica_table.cc quorum/rules.cc quorum/selection.cc
          quorum/shard_rendezvous.cc
  USES stayline_protocol)
# The simulator's mutants link their own copies of these.
set_source_files_properties(quorum/handover.cc quorum/job.cc quorum/presence_table.cc
  quorum/quorum_tracker.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

stayline_layer(report
  SOURCES report/json.cc report/prometheus.cc
  USES stayline_codec stayline_quorum
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::prometheus)

stayline_layer(server
  SOURCES server/caller_queue.cc server/calls.cc server/gate.cc server/launcher_table.cc
          server/peers.cc server/poller.cc
          server/relay.cc server/server.cc server/server_tls.cc server/session_call.cc
          server/sessions.cc server/tunnel.cc
  USES stayline_codec stayline_quorum stayline_net stayline_grpc
  PRIVATE stayline_health_proto stayline_grpc_reflection OpenSSL::SSL)

stayline_layer(torchft
  SOURCES torchft/adapter.cc torchft/participants.cc
  USES stayline_server stayline_torchft_proto)

stayline_layer(dashboard
  SOURCES dashboard/dashboard.cc dashboard/host_names.cc dashboard/http.cc
  USES stayline_net stayline_quorum
  PRIVATE stayline_report PkgConfig::microhttpd)
stayline_embed(stayline_dashboard page.h
  dashboard/page/app.js dashboard/page/index.html dashboard/page/style.css)

stayline_layer(lighthouse
  SOURCES lighthouse.cc
  USES stayline_dashboard stayline_server
  PRIVATE stayline_torchft)

add_executable(stayline-lighthouse main.cc)
target_compile_definitions(stayline-lighthouse PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(stayline-lighthouse PRIVATE stayline_lighthouse absl::synchronization CLI11::CLI11)
