find_package(Eigen3 CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

add_library(fashion_mnist_training STATIC dataset.cc network.cc trainer.cc)
target_include_directories(fashion_mnist_training PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(fashion_mnist_training
  PUBLIC stayline::stayline
  PRIVATE absl::str_format Eigen3::Eigen PkgConfig::xxhash ZLIB::ZLIB)

add_executable(fashion_mnist main.cc)
target_link_libraries(fashion_mnist
  PRIVATE fashion_mnist_training CLI11::CLI11 nlohmann_json::nlohmann_json)
