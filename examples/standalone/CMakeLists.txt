# A project of its own, which may be copied anywhere.
#   cmake -B build                       uses an installed Stayline
#   cmake -B build -DSTAYLINE_GIT=URL    fetches and builds one
cmake_minimum_required(VERSION 3.25)
project(fit_line CXX)

if(STAYLINE_GIT)
  include(FetchContent)
  FetchContent_Declare(stayline GIT_REPOSITORY ${STAYLINE_GIT} GIT_TAG HEAD)
  FetchContent_MakeAvailable(stayline)
elseif(NOT TARGET stayline::stayline)
  find_package(stayline REQUIRED)
endif()

add_executable(fit_line main.cc)
target_link_libraries(fit_line PRIVATE stayline::stayline)
