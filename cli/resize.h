// The launcher's part in `stayline scale`: which replicas go, and which places new ones take.

#ifndef STAYLINE_CLI_RESIZE_H_
#define STAYLINE_CLI_RESIZE_H_

#include <string>

#include "absl/status/status.h"
#include "cli/run_record.h"
#include "cli/slot.h"

namespace stayline::cli {

// Makes `count` of the slots wanted. New replicas take the lowest numbers that are free, and so the
// GPUs of those that have left; they are named STEM-NUMBER, and are due at once. Those that are
// drained are the ones with the least to lose, so a replica that holds the job's state stays.
absl::Status Resize(Slots& slots, int count, const std::string& stem, const RunRecord& record);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RESIZE_H_
