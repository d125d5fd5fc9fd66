add_executable(steps_benchmark main.cc)
target_link_libraries(steps_benchmark PRIVATE stayline::stayline stayline_base)
