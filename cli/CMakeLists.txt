stayline_layer(cli
  SOURCES child.cc completion.cc console.cc descriptors.cc detach.cc dismiss.cc event_file.cc
          fault_injector.cc fork_server.cc gpus.cc key.cc lighthouse_watch.cc line_queue.cc live_view.cc
          memory_tier.cc narrator.cc outcome.cc pipe.cc process_output.cc progress_parser.cc python.cc
          replica_process.cc replica_starter.cc resize.cc restart_policy.cc restarts.cc run.cc
          run_files.cc run_record.cc scale.cc status.cc summary.cc supervisor.cc survey.cc terminal.cc
          tracebacks.cc
  USES stayline_checkpoint stayline_client stayline_codec stayline_events stayline_quorum stayline_net
  PRIVATE stayline_lighthouse stayline_report)
stayline_embed(stayline_cli warm_sources.h
  warm/fork_server.py warm/import_record.py warm/import_replay.py warm/launch.py
  warm/process_identity.py warm/sitecustomize.py)
stayline_embed(stayline_cli torchft_alias_source.h torchft_alias.py)

stayline_layer(doctor
  SOURCES doctor/doctor.cc doctor/finding.cc doctor/folders.cc doctor/lighthouses.cc doctor/machine.cc
          doctor/python.cc doctor/variables.cc
  USES stayline_base
  PRIVATE stayline_cli stayline_manager stayline_nccl nlohmann_json::nlohmann_json)
stayline_embed(stayline_doctor python_check_source.h doctor/python_check.py)
# What pyproject.toml requires, as "python>=3.10 numpy>=1.24 torch>=2.10".
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../pyproject.toml)
file(READ ../pyproject.toml pyproject)
string(REPLACE "requires-python = \"" "python" pyproject "${pyproject}")
string(REGEX MATCHALL "(python|numpy|torch)>=[0-9.]+" requirements "${pyproject}")
list(JOIN requirements " " requirements)
target_compile_definitions(stayline_doctor
  PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}" STAYLINE_REQUIREMENTS="${requirements}")

stayline_layer(run_report
  SOURCES report/analysis.cc report/history.cc report/log_files.cc report/page.cc report/report.cc
  USES stayline_events
  PRIVATE stayline_checkpoint nlohmann_json::nlohmann_json)
stayline_embed(stayline_run_report report_page.h report/page/format.js report/page/report.css
  report/page/report.html report/page/report.js report/page/timeline.js)

add_executable(stayline-cli main.cc)
set_target_properties(stayline-cli PROPERTIES OUTPUT_NAME stayline)
target_compile_definitions(stayline-cli PRIVATE STAYLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(stayline-cli PRIVATE stayline_cli stayline_doctor stayline_run_report CLI11::CLI11)
