stayline_layer(cli
  SOURCES child.cc console.cc detach.cc dismiss.cc export.cc fork_server.cc gpus.cc
          memory_tier.cc outcome.cc pipe.cc replica_process.cc restart_policy.cc run.cc run_files.cc run_record.cc status.cc
          summary.cc supervisor.cc tracebacks.cc
  USES stayline_checkpoint stayline_codec stayline_events stayline_quorum stayline_net
  PRIVATE stayline_client stayline_lighthouse stayline_report)
stayline_embed(stayline_cli warm_sources.h
  warm/fork_server.py warm/import_record.py warm/import_replay.py warm/launch.py
  warm/process_identity.py warm/sitecustomize.py)

add_executable(stayline-cli main.cc)
set_target_properties(stayline-cli PROPERTIES OUTPUT_NAME stayline)
target_compile_definitions(stayline-cli PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(stayline-cli PRIVATE stayline_cli CLI11::CLI11)
