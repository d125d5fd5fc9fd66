stayline_layer(wrappers
  SOURCES error_swallowing_process_group.cc fault_injecting_process_group.cc metrics.cc
          process_group_dummy.cc process_group_wrapper.cc
  USES stayline_group
  PRIVATE stayline_host)
