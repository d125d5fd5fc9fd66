// What is measured. All subjects of a table live in the same processes, which mpirun starts and MPI
// keeps in step. A failure ends the process.

#ifndef STAYLINE_BENCHMARKS_COLLECTIVES_SUBJECTS_H_
#define STAYLINE_BENCHMARKS_COLLECTIVES_SUBJECTS_H_

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "benchmarks/figures.h"
#include "stayline/backend_options.h"
#include "stayline/process_group_baby.h"

namespace stayline::bench {

// The processes, by way of MPI.
class World {
 public:
  World();
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // The greatest of all ranks' values. It is also a barrier.
  static double Max(double value);
  std::vector<std::string> Exchange(const std::string& value) const;

 private:
  int rank_ = 0;
  int size_ = 0;
};

// One call of an operation on `data`. `spare` is as large, for those that work out of place.
using Call = std::function<void(std::span<float> data, std::span<float> spare)>;

// Sums of float32, in place.
Call StaylineSum(std::shared_ptr<ProcessGroup> group);
Call GlooSum(const World& world, const std::string& address = "127.0.0.1");
Call MpiSum();

// Stayline's other work. The larger side of each has the size of `data`.
Call StaylineSumOfBFloat16(std::shared_ptr<ProcessGroup> group);
Call StaylineSumOutOfPlace(std::shared_ptr<ProcessGroup> group);
Call StaylineReduceScatter(std::shared_ptr<ProcessGroup> group, bool in_place);
Call StaylineAllGather(std::shared_ptr<ProcessGroup> group, bool in_place);
// All of the data from rank 0 to the others.
Call StaylineBroadcast(std::shared_ptr<ProcessGroup> group);

// What the machine allows: one copy of the data on each rank, and two ranks swapping it over TCP.
Call Memcpy();
Call BareTcp(const World& world);
// And what OpenSSL does: each rank encrypts the data with TLS's cipher, a record at a time.
Call BareCipher();

std::shared_ptr<ProcessGroup> OpenGroup(const World& world, Transport transport);
std::shared_ptr<ProcessGroup> OpenGroup(const World& world, const NetworkOptions& network);
std::shared_ptr<ProcessGroupBaby> OpenBaby(const World& world, const BabyOptions& options = {});

}  // namespace stayline::bench

#endif  // STAYLINE_BENCHMARKS_COLLECTIVES_SUBJECTS_H_
