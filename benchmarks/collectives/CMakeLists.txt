find_package(MPI REQUIRED COMPONENTS C)
find_library(GLOO_LIBRARY gloo REQUIRED)

add_executable(collectives_rank gloo.cc limits.cc mpi.cc rank.cc stayline.cc)
target_compile_definitions(collectives_rank PRIVATE OMPI_SKIP_MPICXX)
target_link_libraries(collectives_rank PRIVATE stayline::stayline stayline_net MPI::MPI_C ${GLOO_LIBRARY})

add_executable(collectives_benchmark launch.cc main.cc)
target_link_libraries(collectives_benchmark PRIVATE stayline_cli)
add_dependencies(collectives_benchmark collectives_rank)
