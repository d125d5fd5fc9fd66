// One rank of a library under test. A failure ends the process.

#ifndef STAYLINE_BENCHMARKS_COLLECTIVES_LIBRARY_H_
#define STAYLINE_BENCHMARKS_COLLECTIVES_LIBRARY_H_

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace stayline::bench {

struct Place {
  int rank = 0;
  int size = 1;
  std::filesystem::path folder;  // Empty at first, and shared by the ranks.

  // Every rank's `value`, by way of the folder.
  std::vector<std::string> Exchange(const std::string& value) const;
};

class Library {
 public:
  virtual ~Library() = default;

  virtual int rank() const = 0;
  // Returns rank 0's value once all have called it.
  virtual int Agree(int value) = 0;
  // Runs `operation` on `data` in place, with `part` as the smaller side if it has two. All know
  // "all_reduce", a sum of float32.
  virtual void Run(const std::string& operation, std::span<float> data, std::span<float> part) = 0;
  // Whether "all_reduce" really sums.
  virtual bool computes() const { return true; }
};

std::unique_ptr<Library> OpenStayline(const Place& place, bool tcp);
std::unique_ptr<Library> OpenGloo(const Place& place);
std::unique_ptr<Library> OpenMpi();

// What the machine allows: one copy of the data on each rank, and two ranks swapping it over TCP.
std::unique_ptr<Library> OpenMemcpy(const Place& place);
std::unique_ptr<Library> OpenLoopback(const Place& place);

inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << "\n";
  std::_Exit(EXIT_FAILURE);
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace stayline::bench

#endif  // STAYLINE_BENCHMARKS_COLLECTIVES_LIBRARY_H_
