#ifndef STAYLINE_GROUP_ALONE_H_
#define STAYLINE_GROUP_ALONE_H_

#include "absl/status/status.h"

#include "stayline/operation.h"

namespace stayline {

// Validates `operation` and runs it as the only rank of a group.
absl::Status RunAlone(const Operation& operation);

}  // namespace stayline

#endif  // STAYLINE_GROUP_ALONE_H_
