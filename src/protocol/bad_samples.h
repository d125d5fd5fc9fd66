// A member's part in the search for a bad sample, which lighthouse/quorum/fault_search.h leads:
// whether the job skips what that has found, or stops. All members decide alike.

#ifndef STAYLINE_PROTOCOL_BAD_SAMPLES_H_
#define STAYLINE_PROTOCOL_BAD_SAMPLES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "protocol/reports.h"

namespace stayline::protocol {

// For the first training step of `quorum`. Returns a line for each sample that it skips, or the
// error with which the job is to stop.
absl::StatusOr<std::vector<std::string>> ReviewBadSamples(const Quorum& quorum,
                                                          const result::Samples& samples,
                                                          int64_t max_skipped);

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_BAD_SAMPLES_H_
