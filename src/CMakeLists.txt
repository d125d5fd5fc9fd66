# The public headers.
add_library(stayline_api INTERFACE)
target_include_directories(stayline_api INTERFACE include)
target_compile_features(stayline_api INTERFACE cxx_std_20)
target_link_libraries(stayline_api INTERFACE absl::status absl::statusor absl::time)

# The layers, from the bottom up. Each uses only those above it in this file.

stayline_layer(base
  SOURCES base/deferred_deleter.cc base/exit_status.cc base/hash.cc base/ids.cc base/library.cc
          base/log.cc base/memory_limit.cc base/process_handle.cc base/random.cc base/shared_memory.cc base/status.cc
          base/stacks.cc base/suspects.cc base/text.cc
  USES stayline_api absl::strings absl::str_format Threads::Threads
  PRIVATE absl::symbolize nlohmann_json::nlohmann_json PkgConfig::xxhash spdlog::spdlog ${CMAKE_DL_LIBS})

stayline_layer(net
  SOURCES net/address.cc net/call.cc net/contact.cc net/credentials.cc net/forks.cc net/handshake.cc
          net/interface.cc net/link_error.cc net/listener.cc net/socket.cc net/tls_session.cc
          net/token_certificates.cc net/waiter.cc
  USES stayline_base
  PRIVATE stayline_handle_proto OpenSSL::Crypto OpenSSL::SSL)

stayline_layer(device
  SOURCES device/bounce_buffer.cc device/buffer.cc device/checksum.cc device/copy.cc
          device/finite.cc device/fold.cc device/gpu_reduce.cc device/memory.cc device/quantize.cc
          device/readiness.cc device/reduce.cc
  USES stayline_base absl::inlined_vector
  PRIVATE hwy::hwy)
# A sanitized build is not optimised, but vector code is of no use without.
set_source_files_properties(device/checksum.cc device/fold.cc device/quantize.cc
  PROPERTIES COMPILE_OPTIONS $<$<BOOL:${STAYLINE_SANITIZE}>:-O1>)
# Highway can multiply only one file of a translation unit.
set_source_files_properties(device/checksum.cc device/quantize.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CUDAToolkit_FOUND)
  target_sources(stayline_device PRIVATE device/cuda/driver.cc device/cuda/gpu.cc)
  target_include_directories(stayline_device SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  stayline_kernels(stayline_device device/cuda/kernels.cu stayline_kernel_image)
else()
  target_sources(stayline_device PRIVATE device/cuda/absent.cc)
endif()

stayline_layer(group
  SOURCES group/alone.cc group/communicator.cc group/communicator_state.cc group/descriptor.cc
          group/device_claim.cc group/flight_recorder.cc group/operation.cc group/process_group.cc
          group/quantized.cc group/roster.cc group/shape.cc group/slices.cc group/task.cc
          group/work.cc
  USES stayline_device)

stayline_layer(host
  SOURCES backends/host/algorithms.cc backends/host/butterfly.cc backends/host/butterfly_plan.cc
          backends/host/connector.cc backends/host/context.cc backends/host/copies.cc
          backends/host/exchanges.cc backends/host/host_communicator.cc backends/host/link.cc
          backends/host/link_pool.cc backends/host/link_setup.cc backends/host/links.cc
          backends/host/memory_channel.cc backends/host/mesh.cc backends/host/p2p_engine.cc
          backends/host/peer_messages.cc backends/host/pinned_stagers.cc backends/host/reductions.cc
          backends/host/socket_channel.cc backends/host/through_root.cc backends/host/topology.cc
          backends/host/tree.cc
  USES stayline_group stayline_net)

stayline_layer(nccl
  SOURCES backends/nccl/engine.cc backends/nccl/launch_order.cc backends/nccl/launch_thread.cc
          backends/nccl/moves.cc backends/nccl/nccl_communicator.cc backends/nccl/predecessors.cc
          backends/nccl/predictor.cc backends/nccl/reductions.cc backends/nccl/signals.cc
  USES stayline_host)
if(NCCL_FOUND)
  target_sources(stayline_nccl PRIVATE backends/nccl/library.cc)
  target_include_directories(stayline_nccl SYSTEM
    PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(stayline_nccl PRIVATE backends/nccl/absent.cc)
endif()

stayline_layer(events
  SOURCES events/event.cc events/event_log.cc events/log_relay.cc events/status_page.cc
  USES stayline_base
  PRIVATE nlohmann_json::nlohmann_json)

stayline_layer(protocol
  SOURCES protocol/audit.cc protocol/bad_samples.cc protocol/checks.cc protocol/ending.cc
          protocol/failover.cc protocol/joining.cc protocol/member_rules.cc protocol/membership.cc
          protocol/replica_machine.cc protocol/reports.cc protocol/restoring.cc
          protocol/save_schedule.cc protocol/saving.cc protocol/speed.cc protocol/timing.cc
          protocol/vote.cc protocol/voting.cc protocol/work_assignment.cc protocol/writing.cc
  USES stayline_events)
# The simulator's mutants link their own copies of these.
set_source_files_properties(protocol/ending.cc protocol/failover.cc protocol/member_rules.cc
  protocol/reports.cc protocol/restoring.cc protocol/saving.cc protocol/vote.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

stayline_layer(codec
  SOURCES codec/lighthouse.cc codec/offers.cc codec/operator.cc codec/shards.cc
  USES stayline_protocol stayline_lighthouse_proto stayline_shards_proto)

stayline_layer(client
  SOURCES client/channel.cc client/endpoint.cc client/endpoints.cc client/failover_link.cc
          client/grpc_link.cc client/requests.cc
  USES stayline_codec stayline_net)

stayline_layer(shards
  SOURCES shards/rendezvous.cc shards/shard_group.cc shards/transport.cc
  USES stayline_client stayline_net stayline_protocol
  PRIVATE stayline_codec)

stayline_layer(heal
  SOURCES heal/capture.cc heal/progress.cc heal/pull.cc heal/registry.cc heal/restoration.cc
          heal/snapshot.cc heal/source.cc heal/staging.cc
  USES stayline_device stayline_net stayline_protocol
  PRIVATE stayline_codec stayline_state_proto)

stayline_layer(checkpoint
  SOURCES checkpoint/background_write.cc checkpoint/draft.cc checkpoint/extent.cc checkpoint/file.cc
          checkpoint/folder.cc checkpoint/layout.cc checkpoint/resharding.cc checkpoint/run_folder.cc
          checkpoint/shard_files.cc checkpoint/snapshot_store.cc checkpoint/spool.cc
  USES stayline_heal
  PRIVATE stayline_state_proto)

stayline_layer(manager
  SOURCES manager/auditor.cc manager/checkpoint_store.cc manager/compute_timer.cc
          manager/contributions.cc manager/create.cc manager/executor.cc
          manager/gpu_link.cc manager/gpu_watch.cc manager/gradient_check.cc
          manager/heal_watchdog.cc manager/in_process_lighthouse.cc manager/link_watch.cc manager/liveness.cc
          manager/machine_driver.cc manager/managed_process_group.cc manager/manager_impl.cc
          manager/open_step.cc manager/program_state.cc manager/quorum_session.cc
          manager/regrouping.cc manager/reporter.cc manager/run_once.cc manager/settings.cc
          manager/shard_driver.cc manager/snapshot_reading.cc manager/snapshotter.cc
          manager/standalone.cc manager/step_keeper.cc
          manager/stop_signals.cc manager/watchdog.cc
  USES stayline_checkpoint stayline_client stayline_shards stayline_events stayline_host
       stayline_quorum)

stayline_layer(sampler
  SOURCES sampler/division.cc sampler/permutation.cc sampler/position.cc sampler/sample_assigner.cc
          sampler/sampler.cc sampler/step_plan.cc
  USES stayline_base
  PRIVATE stayline_state_proto)
set_source_files_properties(sampler/step_plan.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
