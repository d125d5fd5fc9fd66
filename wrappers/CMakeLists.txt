stayline_layer(backends
  SOURCES backends.cc
  USES stayline_nccl)

# What both ends of a Baby group use.
stayline_layer(baby_channel
  SOURCES baby/child_channel.cc baby/mailbox.cc
  USES stayline_group stayline_net stayline_baby_proto)

add_executable(stayline-baby baby/child/main.cc baby/child/child_worker.cc)
target_link_libraries(stayline-baby PRIVATE stayline_baby_channel stayline_backends)
# It is started for each Configure, and loading libraries is most of what that costs.
target_link_options(stayline-baby PRIVATE LINKER:--as-needed)

stayline_layer(wrappers
  SOURCES baby/arena.cc baby/baby_communicator.cc baby/child_process.cc baby/child_sockets.cc
          baby/child_spawner.cc baby/packer.cc baby/process_group_baby.cc
          error_swallowing_process_group.cc fault_injecting_process_group.cc linger.cc metrics.cc
          process_group_dummy.cc process_group_wrapper.cc rebuilder.cc
  USES stayline_baby_channel stayline_backends)
add_dependencies(stayline_wrappers stayline-baby)
file(RELATIVE_PATH installed_baby ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR}/stayline-baby)
set_property(SOURCE baby/process_group_baby.cc PROPERTY COMPILE_DEFINITIONS
  STAYLINE_BUILT_BABY="$<TARGET_FILE:stayline-baby>" STAYLINE_INSTALLED_BABY="${installed_baby}")
