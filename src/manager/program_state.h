// What the program has registered with a Manager, and the means to read it. It runs the program's
// hooks, and so is for the training thread alone.

#ifndef STAYLINE_MANAGER_PROGRAM_STATE_H_
#define STAYLINE_MANAGER_PROGRAM_STATE_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "heal/capture.h"
#include "heal/registry.h"
#include "manager/auditor.h"
#include "protocol/actions.h"
#include "stayline/manager.h"

namespace stayline {

class ProgramState {
 public:
  // `timeout` bounds the wait for a GPU.
  explicit ProgramState(absl::Duration timeout)
      : capture_(registry_, timeout), auditor_(capture_) {}

  heal::Registry& registry() { return registry_; }
  heal::StateCapture& capture() { return capture_; }
  Auditor& auditor() { return auditor_; }

  absl::Status AddSampler(SampleHooks hooks);
  // Empty if there is no sampler.
  std::optional<int64_t> MaxSkippedSamples(int64_t by_default) const;
  protocol::result::Samples Describe(const protocol::action::DescribeSamples& question) const;

 private:
  heal::Registry registry_;
  heal::StateCapture capture_;
  Auditor auditor_;
  std::optional<SampleHooks> sampler_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_PROGRAM_STATE_H_
