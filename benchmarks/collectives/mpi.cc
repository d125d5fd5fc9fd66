#include <mpi.h>

#include "benchmarks/collectives/library.h"

namespace stayline::bench {
namespace {

class Mpi final : public Library {
 public:
  Mpi() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  }
  ~Mpi() override { MPI_Finalize(); }

  int rank() const override { return rank_; }

  int Agree(int value) override {
    MPI_Bcast(&value, 1, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return value;
  }

  void Run(const std::string& /*operation*/, std::span<float> data,
           std::span<float> /*part*/) override {
    MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  }

 private:
  int rank_ = 0;
};

}  // namespace

std::unique_ptr<Library> OpenMpi() { return std::make_unique<Mpi>(); }

}  // namespace stayline::bench
