// Dividing a machine's GPUs among its replicas. A replica's shards all see its part, and each takes
// the GPU of its LOCAL_RANK, as under torchrun.

#ifndef STAYLINE_CLI_GPUS_H_
#define STAYLINE_CLI_GPUS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace stayline::cli {

inline constexpr const char* kVisibleGpusVariable = "CUDA_VISIBLE_DEVICES";

// A value of that variable for each replica, or nothing if it is to stay as it is. Too few GPUs are
// an error if the variable names them. Otherwise the program may need none, and if it does, its
// group refuses two ranks on one.
absl::StatusOr<std::vector<std::string>> DivideGpus(int replicas, int shards);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_GPUS_H_
