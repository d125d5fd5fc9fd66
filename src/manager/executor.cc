#include "manager/executor.h"

#include <algorithm>

#include "base/status.h"
#include "checkpoint/run_folder.h"

namespace stayline {

namespace action = protocol::action;
namespace result = protocol::result;

Executor::Executor(Resources resources, ProgramState& program, shards::ShardGroup& shards,
                   int shard, absl::Duration timeout)
    : resources_(std::move(resources)),
      program_(program),
      shards_(shards),
      shard_(shard),
      timeout_(timeout),
      on_progress_([&shards] { shards.NoteProgress(); }),
      snapshots_(program.capture(), resources_.checkpoints, on_progress_) {}

template <typename Kind>
std::optional<protocol::Report> Executor::Guard(const Kind& action) {
  if constexpr (protocol::HasResult<Kind>) {
    try {
      return Take(action);
    } catch (...) {
      if (std::current_exception() == nullptr) throw;  // The thread is being cancelled.
      if (from_hook_ == nullptr) from_hook_ = std::current_exception();
      return
          typename Kind::Result{InQuorum(Error(kBadArgument, "a state hook threw an exception"))};
    }
  } else {
    Take(action);
    return std::nullopt;
  }
}

std::optional<protocol::Report> Executor::Execute(const protocol::SharedAction& action) {
  return std::visit([this](const auto& kind) { return Guard(kind); }, action);
}

std::optional<protocol::Report> Executor::Execute(const protocol::ShardZeroAction& action) {
  return std::visit([this](const auto& kind) { return Guard(kind); }, action);
}

void Executor::EndCall() {
  source_.reset();
  heal_progress_.Clear();
  program_.capture().Reset();
  if (from_hook_ != nullptr) std::rethrow_exception(std::exchange(from_hook_, nullptr));
}

absl::Duration Executor::step_timeout() const {
  return session_->healing() ? absl::InfiniteDuration() : peer_timeout();
}

absl::Status Executor::InQuorum(const absl::Status& result) {
  if (result.ok() || !session_.has_value()) return result;
  absl::Status explained = session_->Explain(result);
  shards_.Interrupt(session_->id(), explained);
  return explained;
}

result::Done Executor::Take(const action::Connect& action) {
  source_.reset();
  session_.emplace(resources_.endpoints, shards_, action.slot,
                   QuorumSession::Options{shard_, timeout_, action.heartbeat_timeout});
  return {InQuorum(session_->Connect())};
}

result::Done Executor::Take(const action::Serve& /*action*/) {
  absl::StatusOr<heal::Snapshot> snapshot =
      program_.capture().Whole(session_->version(), session_->interrupted());
  if (!snapshot.ok()) return {InQuorum(snapshot.status())};
  session_->Serve(*std::move(snapshot));
  return {};
}

void Executor::Take(const action::EndHealing& /*action*/) { session_->EndHealing(); }

void Executor::Take(const action::BreakOff& action) {
  source_ = session_->TakeSource();
  resources_.endpoints.group->Abort(action.reason);
}

void Executor::Take(const action::BeginFinish& /*action*/) {
  resources_.endpoints.group->Abort("this replica is finishing");
  session_->WatchHealing(peer_timeout(), [] { return true; });
}

void Executor::Take(const action::Disconnect& /*action*/) {
  restoration_.reset();
  session_.reset();
  program_.capture().Reset();  // After a hook's failure, a last save tries the hooks again.
}

result::Digest Executor::Take(const action::HashState& action) {
  Auditor& auditor = program_.auditor();
  const absl::StatusOr<uint64_t> digest =
      action.window.has_value() ? auditor.HashWindow(*action.window) : auditor.HashWhole();
  return {InQuorum(digest.status()), digest.value_or(0),
          action.window.has_value() ? auditor.AffordableKib() : 0};
}

result::Done Executor::Take(const action::CompareState& /*action*/) {
  return {program_.auditor().Compare(session_->votes())};
}

result::Done Executor::Take(const action::OpenPeers& action) {
  auto opened = heal::Restoration::FromPeers(program_.registry(),
                                             session_->PullFrom(action.sources), heal_progress_);
  if (!opened.ok()) return {InQuorum(opened.status())};
  restoration_ = *std::move(opened);
  return {.bytes = restoration_->missing_bytes()};
}

result::Done Executor::Take(const action::OpenCheckpoint& action) {
  const CheckpointStore& checkpoints = resources_.checkpoints;
  const std::string path = checkpoints.PathOf(action.folder, action.version);
  auto opened = checkpoints.Open(action, program_.registry(), heal_progress_, on_progress_);
  if (!opened.ok()) return {Annotate(opened.status(), path)};
  restoration_ = *std::move(opened);
  return {.path = path};
}

result::Done Executor::Take(const action::Restore& action) {
  program_.capture().Reset();
  switch (action.stage) {
    case action::Restore::Stage::kCheck:
      return {InQuorum(restoration_->Check())};
    case action::Restore::Stage::kCopy:
      return {InQuorum(restoration_->Copy())};
    case action::Restore::Stage::kOverwrite:
      return {InQuorum(restoration_->Overwrite())};
    case action::Restore::Stage::kLoad:
      break;
  }
  return {InQuorum(restoration_->Load())};
}

void Executor::Take(const action::UseJobFolder& action) {
  resources_.checkpoints.Use(protocol::Folder::kJob, action.path);
}

result::Snapshot Executor::Take(const action::BeginSnapshot& action) {
  return snapshots_.Begin(action);
}

result::Digest Executor::Take(const action::AwaitSnapshot& action) {
  return snapshots_.Await(action.patience);
}

void Executor::Take(const action::KeepSnapshot& /*action*/) { snapshots_.Keep(); }

result::Write Executor::Take(const action::AwaitWrite& action) {
  return resources_.checkpoints.write().Await(action, on_progress_);
}

void Executor::Take(const action::PublishDraft& /*action*/) {
  resources_.checkpoints.write().Publish();
}

void Executor::Take(const action::RemoveBefore& action) {
  resources_.checkpoints.write().RemoveBefore(action.oldest_kept);
}

void Executor::Take(const action::EndWrite& /*action*/) { resources_.checkpoints.EndWrite(); }

void Executor::Take(const action::Release& /*action*/) {
  restoration_.reset();
  snapshots_.Drop();
}

result::Ballots Executor::Take(const action::ExchangeBallots& action) {
  return session_->Exchange(action, step_timeout());
}

result::Checkpoints Executor::Take(const action::ListCheckpoints& action) {
  return resources_.checkpoints.List(action.patience);
}

result::Samples Executor::Take(const action::DescribeSamples& action) {
  return program_.Describe(action);
}

void Executor::Take(const action::MarkCheckpoint& action) {
  resources_.reporter.MarkCheckpoint(action.step, resources_.checkpoints.Get(action.folder).path());
}

void Executor::Take(const action::MarkEnded& action) {
  if (action.how == action::MarkEnded::How::kFinished) snapshots_.Clear();
  resources_.reporter.Take(action);
}

void Executor::Take(const action::RemoveRunFolder& /*action*/) {
  const CheckpointStore& checkpoints = resources_.checkpoints;
  if (!Reporter::HasLauncher() &&
      std::ranges::count(checkpoints.folders(), protocol::Folder::kRun) > 0) {
    checkpoint::RemoveRunFolderOnSuccess(checkpoints.Get(protocol::Folder::kRun).path());
  }
}

}  // namespace stayline
