// An error may say which ranks it saw to be at fault, in a form that code can read.

#ifndef STAYLINE_BASE_SUSPECTS_H_
#define STAYLINE_BASE_SUSPECTS_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"

#include "stayline/ids.h"

namespace stayline {

// Only for what a rank sees at first hand. A peer that closes its connection may be passing on
// another's failure, and is no suspect.
enum class Suspicion : uint8_t {
  kUnreachable,
  kLate,  // It had not begun the operation at the deadline.
  kDead,
};

absl::Status WithSuspects(absl::Status error, Suspicion suspicion, const std::vector<Rank>& ranks);
std::vector<Rank> Suspects(const absl::Status& error, Suspicion suspicion);

}  // namespace stayline

#endif  // STAYLINE_BASE_SUSPECTS_H_
