#include "lighthouse/quorum/finished_runs.h"

namespace stayline::lighthouse {

Run Run::Of(const protocol::Hello& hello) {
  const bool by_name = hello.run_id.empty() && !hello.keeps_checkpoints;
  return {hello.job, hello.run_id, by_name ? hello.replica.text : ""};
}

void FinishedRuns::Add(const Run& run, const Version& version, absl::Time any_name_until) {
  if (!run.id.empty() || !run.replica.empty()) Put(run, {version, absl::InfiniteFuture()});
  if (run.id.empty()) Put({.job = run.job}, {version, any_name_until});
}

std::optional<Version> FinishedRuns::Find(const Run& run, absl::Time now) const {
  for (const Run& key : {run, Run{.job = run.job, .id = run.id}}) {
    const auto found = marks_.find(key);
    if (found != marks_.end() && now < found->second.until) return found->second.version;
  }
  return std::nullopt;
}

void FinishedRuns::Put(const Run& run, const Mark& mark) {
  if (marks_.insert_or_assign(run, mark).second) by_age_.push_back(run);
  if (by_age_.size() <= kCapacity) return;
  marks_.erase(by_age_.front());
  by_age_.pop_front();
}

}  // namespace stayline::lighthouse
