add_executable(elastic_service main.cc)
target_link_libraries(elastic_service PRIVATE stayline::stayline)
