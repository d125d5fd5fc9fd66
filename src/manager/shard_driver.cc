#include "manager/shard_driver.h"

#include <unistd.h>

#include <csignal>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "manager/settings.h"

namespace stayline {
namespace {

using protocol::Report;
using protocol::SharedAction;
using protocol::action::Return;

protocol::ReplicaMachine::Options MachineOptions(const ManagerOptions& options,
                                                 const Reporter& reporter) {
  protocol::Hello identity = IdentityOf(options);
  identity.predecessor = reporter.predecessor();
  const CheckpointOptions& own = options.checkpoints;
  return {.identity = std::move(identity),
          .timeout = options.timeout,
          .max_vetoes = options.max_vetoes,
          .audit_steps = options.audit_steps,
          .checkpoints = {own.folder, own.every, own.steps, own.keep}};
}

}  // namespace

// A sibling may be waiting for a peer for the whole timeout, so it gets longer than that.
ShardDriver::ShardDriver(const ManagerOptions& options, Executor::Resources resources,
                         ProgramState& program, const ProgramActivity& activity,
                         shards::Connections siblings, std::unique_ptr<client::Link> link)
    : name_(options.replica),
      activity_(activity),
      shards_({name_}, options.shard, std::move(siblings), 2 * options.timeout),
      watchdog_(name_, *options.watchdog, [this] { return shards_.last_progress(); }),
      executor_(std::move(resources), program, shards_, options.shard, options.timeout) {
  if (link != nullptr) {
    machine_.emplace(MachineOptions(options, executor_.resources().reporter), std::move(link),
                     static_cast<MachineDriver::Observer&>(*this));
  }
  gpu_watch_.emplace(options.timeout, [this](const absl::Status& error) { OnGpuHang(error); });
  shards_.Start(*this);
  if (machine_.has_value()) machine_->Start();
  on_cancel_.emplace(options.cancel, [this] { shards_.Lose(Error(kAborted, "it was cancelled")); });
}

ShardDriver::~ShardDriver() {
  on_cancel_.reset();
  executor_.Execute(protocol::action::Disconnect{});
  // Several shards do not end together, so each of those only publishes what it has been told to.
  if (shards_.alone() && executor_.resources().checkpoints.is_writing()) {
    Call(protocol::call::Close{.takes_actions = true});
  }
  shards_.Stop();
  if (machine_.has_value()) machine_->Stop();
  gpu_watch_.reset();
}

Return ShardDriver::Call(Report call, absl::FunctionRef<void()> on_begun) {
  if (last_answer_.has_value()) return *last_answer_;
  absl::StatusOr<Return> answer =
      machine_.has_value() ? Lead(std::move(call), on_begun) : Follow(call, on_begun);
  if (!answer.ok()) answer = Return{.status = answer.status(), .dismissal = answer.status()};
  if (!answer->dismissal.ok()) {
    executor_.Execute(protocol::action::Release{});
    executor_.Execute(protocol::action::Disconnect{});
    last_answer_ = {.status = answer->dismissal,
                    .dismissal = answer->dismissal,
                    .holds_final_state = answer->holds_final_state};
  }
  executor_.EndCall();
  return *std::move(answer);
}

absl::StatusOr<Return> ShardDriver::Lead(Report call, absl::FunctionRef<void()> on_begun) {
  // A single shard completes a call that has begun, so a cancel does not undo a save.
  RETURN_IF_ERROR(shards_.loss());
  ASSIGN_OR_RETURN(std::optional<Report> report, shards_.Gather(std::move(call)));
  on_begun();
  for (;;) {
    for (protocol::Action& action : machine_->Advance(std::exchange(report, std::nullopt))) {
      auto* const shared = std::get_if<SharedAction>(&action);
      if (shared == nullptr) {
        report = executor_.Execute(std::get<protocol::ShardZeroAction>(action));
        continue;
      }
      shards_.Broadcast(*shared);
      if (auto* answer = std::get_if<Return>(shared)) return std::move(*answer);
      if (std::optional<Report> own = executor_.Execute(*shared)) {
        ASSIGN_OR_RETURN(report, shards_.Gather(*std::move(own)));
      }
    }
  }
}

absl::StatusOr<Return> ShardDriver::Follow(const Report& call, absl::FunctionRef<void()> on_begun) {
  shards_.Send(call);
  for (bool first = true;; first = false) {
    ASSIGN_OR_RETURN(SharedAction action, shards_.AwaitAction(call));
    if (first) on_begun();
    if (auto* answer = std::get_if<Return>(&action)) return std::move(*answer);
    if (const std::optional<Report> own = executor_.Execute(action)) shards_.Send(*own);
  }
}

void ShardDriver::Post(const protocol::Request& request) {
  if (!machine_.has_value()) return shards_.Forward(request);
  machine_->Post([&](auto& machine) { machine.OnRequest(request); });
}

void ShardDriver::OnShardProgress() {
  machine_->Post([](auto& machine) { machine.OnProgress(); });
}

void ShardDriver::OnInterruption(QuorumId quorum, const absl::Status& reason) {
  if (machine_) machine_->Post([&](auto& machine) { machine.OnInterruption(quorum, reason); });
}

void ShardDriver::OnLoss(const absl::Status& loss) {
  LogWarning(loss.message());
  if (machine_) machine_->Post([&](auto& machine) { machine.OnLoss(loss); });
  if (!shards_.alone()) watchdog_.Arm("the replica's end", Watchdog::Until::kDestroyed);
}

void ShardDriver::OnKill() {
  LogWarning(name_, " is killed, as an operator has asked");
  if (machine_.has_value()) shards_.ForwardKill();
  kill(getpid(), SIGKILL);
  // The first process of a container is immune to that.
  _exit(128 + SIGKILL);
}

void ShardDriver::OnOverdue(const std::string& reason) {
  if (machine_.has_value()) shards_.ForwardOverdue(reason);
  // A launcher ends all shards at the first exit, so each gives the others time for their stacks.
  watchdog_.EndNow(reason, shards_.alone() ? absl::ZeroDuration() : absl::Seconds(1));
}

void ShardDriver::OnLeftBehind() {
  watchdog_.Arm("the job finished without it", Watchdog::Until::kDestroyed);
}

void ShardDriver::OnRevoked(QuorumId quorum, const absl::Status& reason) {
  shards_.Interrupt(quorum, reason);
  gpu_watch_->Probe();
}

void ShardDriver::OnGpuHang(const absl::Status& error) {
  LogWarning(name_, " leaves the job: ", error.message());
  watchdog_.Arm("its GPU failed", Watchdog::Until::kExit);
  Post({protocol::Request::Kind::kGpuFailed, error});
}

}  // namespace stayline
