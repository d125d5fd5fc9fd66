// The exchange with which the members that are left of a step begin to make up a share: they learn
// what work each has, and get the averages that only some have. contributions.h says why that is
// enough.

#ifndef STAYLINE_MANAGER_REGROUPING_H_
#define STAYLINE_MANAGER_REGROUPING_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "manager/contributions.h"
#include "stayline/manager.h"
#include "stayline/process_group.h"

namespace stayline {

// What one shard brings.
struct Regrouping {
  std::vector<int64_t> note;
  bool has_samples = false;
  bool partly_averaged = false;  // On any shard of its replica.
  absl::Duration timeout;
};

// For the training thread, on all members. The result lacks their names. Whether or not it fails,
// `contributions` says afterwards which averages are here.
absl::StatusOr<Survivors> Regroup(ProcessGroup& group, const Regrouping& own,
                                  Contributions& contributions);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_REGROUPING_H_
