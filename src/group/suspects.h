// An error may say which ranks it saw to be at fault, in a form that code can read.

#ifndef STAYLINE_GROUP_SUSPECTS_H_
#define STAYLINE_GROUP_SUSPECTS_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"

#include "stayline/ids.h"

namespace stayline {

// Only for what a rank sees at first hand. A peer that closes its connection may be passing on
// another's failure, and is no suspect.
enum class Charge : uint8_t {
  kUnreachable,
  kLate,  // It had not begun the operation at the deadline.
  kDead,
};

absl::Status Accuse(absl::Status error, Charge charge, const std::vector<Rank>& ranks);
std::vector<Rank> Accused(const absl::Status& error, Charge charge);

}  // namespace stayline

#endif  // STAYLINE_GROUP_SUSPECTS_H_
