// A shard's part in the state audit: hashing its replicated buffers within a share of the training
// time, and naming what differs. protocol/audit.h has the rules.

#ifndef STAYLINE_MANAGER_AUDITOR_H_
#define STAYLINE_MANAGER_AUDITOR_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/clock.h"
#include "group/communicator.h"
#include "heal/capture.h"
#include "protocol/audit.h"

namespace stayline {

// Turns time spent in steps into bytes that may be hashed.
class AuditBudget {
 public:
  static constexpr double kShare = 0.004;
  // A state up to this size is hashed whole in each of a replica's first steps, whatever the time.
  // That is paid once, and shows a program's mistakes at the step that makes them.
  static constexpr uint64_t kSmallStateBytes = 4 << 20;
  static constexpr int kFirstSteps = 100;

  // Counts a step, and returns the size of the next window; often 0.
  uint64_t Earn(absl::Duration step_time);
  // A window has taken `overhead` to find the buffers, and then `hashing` for `bytes`.
  void Spend(absl::Duration overhead, absl::Duration hashing, uint64_t bytes);
  void set_state_bytes(uint64_t bytes) { state_bytes_ = bytes; }

 private:
  double credit_ = 0;  // In seconds. Negative after a window that was dearer than planned.
  double overhead_ = 0;
  double bytes_per_second_ = 1e9;
  uint64_t state_bytes_ = UINT64_MAX;
  int first_steps_left_ = kFirstSteps;
};

// For the training thread. It reads the state at the end of a step, which has not changed it.
class Auditor {
 public:
  explicit Auditor(heal::StateCapture& capture) : capture_(capture) {}

  void BeginStep() { begun_at_ = SteadyNow(); }
  void ClearValues() { values_.clear(); }
  // As Manager::RequireEqual.
  void AddValue(const std::string& name, std::string value) { values_[name] = std::move(value); }

  // Digests for the ballot. Each covers the step's values, and the first nothing else.
  uint64_t HashValues() const;
  absl::StatusOr<uint64_t> HashWindow(const protocol::AuditWindow& window);
  absl::StatusOr<uint64_t> HashWhole();
  // Once in a step, for the ballot.
  uint32_t AffordableKib();

  // All members call this when their digests of the whole differ. It compares them buffer by
  // buffer, and names the first that differs and who holds what; or returns OK if none does.
  absl::Status Compare(Communicator& members) const;

 private:
  struct Entry {
    std::string name;
    uint64_t hash = 0;
    std::string remark;  // For the error.
  };

  heal::StateCapture& capture_;
  AuditBudget budget_;
  absl::Time begun_at_;
  std::map<std::string, std::string> values_;
  std::vector<Entry> entries_;  // Of the latest HashWhole.
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_AUDITOR_H_
