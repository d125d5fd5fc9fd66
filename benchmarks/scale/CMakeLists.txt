add_executable(scale_benchmark main.cc sockets.cc)
target_link_libraries(scale_benchmark PRIVATE stayline::stayline stayline_net CLI11::CLI11)
