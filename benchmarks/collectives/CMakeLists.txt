find_package(MPI REQUIRED COMPONENTS C)
find_library(GLOO_LIBRARY gloo REQUIRED)

add_executable(collectives_benchmark
  footprint.cc gloo.cc limits.cc main.cc mpi.cc rebuilds.cc stayline.cc table.cc)
target_compile_definitions(collectives_benchmark PRIVATE OMPI_SKIP_MPICXX)
target_link_libraries(collectives_benchmark
  PRIVATE stayline::stayline stayline_net hwy::hwy OpenSSL::Crypto MPI::MPI_C ${GLOO_LIBRARY})
