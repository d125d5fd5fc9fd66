// Dividing a machine's GPUs among its replicas. A replica's shards all see its part, and each takes
// the GPU of its LOCAL_RANK, as under torchrun.

#ifndef STAYLINE_CLI_GPUS_H_
#define STAYLINE_CLI_GPUS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace stayline::cli {

inline constexpr const char* kVisibleGpusVariable = "CUDA_VISIBLE_DEVICES";

struct GpuPlan {
  // A value of that variable for each replica, and for further ones as far as GPUs are left; or
  // nothing if it is to stay as it is.
  std::vector<std::string> parts;
  // Says that the machine has too few. A program may need none, so that is an error only once it
  // sets NCCL up.
  std::string shortage;
  // If not 0, more replicas than this would have to share a GPU that they may need.
  int most_replicas = 0;
};

// Too few GPUs are an error at once if the variable names them.
absl::StatusOr<GpuPlan> DivideGpus(int replicas, int shards);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_GPUS_H_
