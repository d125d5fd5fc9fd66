// Tells the outside what a replica does: the event log, and the page in which a launcher sees where
// it stands. Only shard 0 has anything to tell.

#ifndef STAYLINE_MANAGER_REPORTER_H_
#define STAYLINE_MANAGER_REPORTER_H_

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

#include "events/event_log.h"
#include "events/status_page.h"
#include "protocol/actions.h"
#include "stayline/manager.h"

namespace stayline {

// For one thread at a time.
class Reporter {
 public:
  // `options` are resolved.
  static absl::StatusOr<Reporter> Open(const ManagerOptions& options);

  // What the page said of the last process that ran this replica in this job.
  const std::optional<protocol::LastStep>& predecessor() const { return predecessor_; }

  void Take(const protocol::action::Record& record);
  void Take(const protocol::action::MarkStepBegun& mark) const;
  void Take(const protocol::action::MarkCommitted& mark) const;
  void Take(const protocol::action::MarkFinishing& mark) const;
  void Take(const protocol::action::MarkEnded& mark) const;
  void Take(const protocol::action::AdviseResume& advice) const;
  void MarkCheckpoint(Step step, const std::filesystem::path& folder) const;
  // For any thread.
  void ExpectSteps(int64_t total) const { page_->expected_steps = total; }

  // A launcher tells its user how to resume, and removes the run's folder.
  static bool HasLauncher();

 private:
  Reporter() = default;

  EventLog events_;
  StatusPage page_;
  std::optional<protocol::LastStep> predecessor_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_REPORTER_H_
