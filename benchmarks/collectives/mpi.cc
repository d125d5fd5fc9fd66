#include <mpi.h>

#include "benchmarks/collectives/subjects.h"

namespace stayline::bench {

World::World() {
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
}

World::~World() { MPI_Finalize(); }

double World::Max(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

std::vector<std::string> World::Exchange(const std::string& value) const {
  const auto width = static_cast<int>(Max(static_cast<double>(value.size()))) + 1;
  std::vector<char> all(static_cast<size_t>(width) * size_);
  value.copy(&all[width * rank_], width);
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, all.data(), width, MPI_CHAR, MPI_COMM_WORLD);
  std::vector<std::string> values;
  for (int rank = 0; rank < size_; ++rank) values.emplace_back(&all[width * rank]);
  return values;
}

Call MpiSum() {
  return [](std::span<float> data, auto) {
    MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
}

}  // namespace stayline::bench
