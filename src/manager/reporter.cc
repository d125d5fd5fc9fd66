#include "manager/reporter.h"

#include <atomic>

#include "base/environment.h"
#include "base/log.h"
#include "base/status.h"
#include "events/log_relay.h"

namespace stayline {
namespace {

using Stage = StatusPage::Stage;

// Marks the page as this Manager's, and returns what it says of the one before.
std::optional<protocol::LastStep> TakeOver(const StatusPage& page, const std::string& job) {
  const Stage stage = page->stage.exchange(Stage::kJoined);
  const uint64_t hash = StatusPage::IdOfJob(job);
  if (page->job.exchange(hash) != hash || stage > Stage::kFinishing) {
    page->held = page->begun = page->saved_step = page->expected_steps = 0;
    page->open = false;
  }
  if (page->held == 0 && !page->open) return std::nullopt;
  return protocol::LastStep{Step(page->held), Step(page->begun), page->open};
}

}  // namespace

absl::StatusOr<Reporter> Reporter::Open(const ManagerOptions& options) {
  const std::string launcher_pipe = Environment(kLauncherPipeVariable);
  if (!launcher_pipe.empty()) {
    const std::string shard = options.shard_count > 1 ? absl::StrCat("/", options.shard) : "";
    RelayLogToLauncher(options.replica + shard, launcher_pipe);
  }
  Reporter reporter;
  if (options.shard == 0) {
    ASSIGN_OR_RETURN(reporter.events_,
                     EventLog::Open({options.replica}, options.events_path, launcher_pipe));
  }
  // A replica in a container cannot get at its launcher's page. The event log warns of that.
  if (const std::string path = Environment(kStatusPageVariable); !path.empty()) {
    reporter.page_ = StatusPage::Attach(path, options.shard).value_or(StatusPage());
  }
  if (options.shard == 0) reporter.predecessor_ = TakeOver(reporter.page_, options.job);
  return reporter;
}

void Reporter::Take(const protocol::action::Record& record) {
  record.logged ? events_.Tell(record.event) : events_.Record(record.event);
}

void Reporter::Take(const protocol::action::MarkStepBegun& mark) const {
  page_->held.store(mark.step, std::memory_order_relaxed);
  page_->begun.store(mark.step, std::memory_order_relaxed);
  page_->open.store(true, std::memory_order_relaxed);
  page_->searchable.store(mark.has_sampler, std::memory_order_relaxed);
  page_->trial.store(mark.trial, std::memory_order_relaxed);
}

void Reporter::Take(const protocol::action::MarkCommitted& mark) const {
  page_->held.store(mark.held, std::memory_order_relaxed);
  page_->open.store(false, std::memory_order_relaxed);
  page_->commits.fetch_add(1, std::memory_order_relaxed);
}

void Reporter::Take(const protocol::action::MarkFinishing& /*mark*/) const {
  page_->stage = Stage::kFinishing;
}

void Reporter::Take(const protocol::action::MarkEnded& mark) const {
  using enum protocol::action::MarkEnded::How;
  if (mark.how == kFinished) page_->held = mark.held;
  const Stage unfinished = mark.how == kDrained ? Stage::kDrained : Stage::kTooLate;
  page_->stage = mark.how == kFinished ? Stage::kFinished : unfinished;
}

void Reporter::Take(const protocol::action::AdviseResume& /*advice*/) const {
  if (HasLauncher()) return;
  LogWarning("the job's state is saved; to resume it, set ", kCheckpointDirVariable, "=",
             page_.saved_in());
}

void Reporter::MarkCheckpoint(Step step, const std::filesystem::path& folder) const {
  page_.SetSaved(step, folder);
}

bool Reporter::HasLauncher() { return !Environment(kRunFolderVariable).empty(); }

}  // namespace stayline
