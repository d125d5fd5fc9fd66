// Fault-tolerant training: a loop of steps that the live replicas commit together.
//
//   for (;;) {  // Error handling left out.
//     StepInfo step = *manager->StartStep();
//     if (step.number >= total_steps) break;
//     SumGradients(sampler->Share(step), grads);
//     manager->AllReduce(Buffer::Of(grads));
//     if (manager->Commit()->committed) Apply(grads);
//   }
//   manager->Finish();

#ifndef STAYLINE_MANAGER_H_
#define STAYLINE_MANAGER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "stayline/backend_options.h"
#include "stayline/process_group.h"
#include "stayline/state.h"
#include "stayline/step.h"

namespace stayline {

// Under `stayline run` the defaults are all that is needed.
struct ManagerOptions {
  // host:port. Default: $STAYLINE_LIGHTHOUSE.
  std::string lighthouse = {};
  // Default: $STAYLINE_JOB, else "default". Names are up to 128 bytes of printable UTF-8.
  std::string job = {};
  // Default: $STAYLINE_REPLICA, else the host's name and the process id.
  std::string replica = {};
  // Tells a late restart of a finished run from a new run of the job. Default: $STAYLINE_RUN_ID.
  std::string run_id = {};

  // Which process of its replica this is. More than one shard is kUnsupported.
  int shard = 0;
  int shard_count = 1;

  // Training waits while fewer replicas are up; the lighthouse's own minimum applies too. Give all
  // replicas the same. Default: $STAYLINE_MIN_REPLICAS, else 1.
  int min_replicas = 0;

  // Fresh replicas copy the state of one of them. Turn this off only if all start out equal.
  bool init_sync = true;
  // The steps that the registered state has behind it, if it was loaded from a checkpoint.
  Step initial_step = {};

  // Bounds each wait for a quorum or for a live peer, which may be one that is healing. Dead and
  // frozen peers are noticed far sooner.
  absl::Duration timeout = kDefaultTimeout;
  // How long Create tries to reach the lighthouse.
  absl::Duration connect_timeout = absl::Seconds(5);

  // For votes and healing. `route_to` defaults to the lighthouse.
  NetworkOptions network = {};

  // The event log to append to. Default: $STAYLINE_EVENTS, else none.
  std::string events_path = {};
};

// What Manager::AllReduce divides the contributors' sum by.
enum class Average : uint8_t {
  kOverSamples,       // Each buffer holds a sum over its replica's samples.
  kOverContributors,  // Each replica counts once.
  kNone,
};

// One replica's place in a job. A single training thread registers state and calls StartStep,
// StartReadOnlyStep, Commit, AwaitChange and Finish. The other methods may be called from any
// thread.
class Manager {
 public:
  // Connects to the lighthouse. From now on the Manager configures and aborts `group`, which
  // carries the steps' collectives; do not use it directly.
  static absl::StatusOr<std::unique_ptr<Manager>> Create(std::shared_ptr<ProcessGroup> group,
                                                         const ManagerOptions& options = {});

  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  // Unless the replica has finished or left, the others see a failure and retry their step.
  virtual ~Manager() = default;

  // Register all that a step changes, under the same names on every replica, before the first step.
  // The memory must stay valid while a step is open or starting.
  virtual absl::Status RegisterBuffer(const std::string& name, Buffer buffer,
                                      StateKind kind = StateKind::kReplicated) = 0;
  virtual absl::Status RegisterState(const std::string& name, StateHooks hooks) = 0;

  // Calls `hook` inside Commit for each training step that commits, to advance registered state.
  virtual void OnCommit(std::function<void(const StepInfo&, const StepOutcome&)> hook) = 0;

  // Opens a training step. Returns at once while the quorum stands; otherwise waits for the next
  // one and heals if this replica is behind. An open step that has issued nothing is dropped, so a
  // loop may break right after this call.
  //
  // After kDeadline the call may be repeated. kJobFinished and kLeft mean that this replica is
  // done; kNameTaken and kRanksDisagree are refusals. After any error the registered state may be
  // out of date or half healed: save state right after a Commit, or after a Finish that succeeded.
  virtual absl::StatusOr<StepInfo> StartStep() = 0;

  // Opens a step that changes no state, such as validation. It is voted on like any other, and is
  // to be repeated until it commits. After a failure it runs among just those replicas that still
  // ask for it, so give read-only steps that follow each other different labels.
  virtual absl::StatusOr<StepInfo> StartReadOnlyStep(const std::string& label = "") = 0;

  // Says how many samples (or tokens) this replica brings to the open step, before the step's first
  // reduction. The default is 1, and Sampler::Share reports the size of the share. With 0 the
  // replica contributes nothing, and its share goes back to the sampler.
  virtual void ReportSamples(int64_t samples) = 0;

  // All members issue the same operations in a step, whether they contribute or not.
  //
  // Starts averaging `buffer` in place over the step's contributors; what the other members'
  // buffers hold is ignored. There is no need to wait or to check: Commit does both.
  virtual Work AllReduce(Buffer buffer, Average average = Average::kOverSamples) = 0;

  // Starts any operation among the step's members. In a reduction, a member that does not
  // contribute adds the operator's identity, and kAvg divides by the number of contributors.
  //
  // An operation that is refused (kBadArgument, kUnsupported) does not hinder later ones. Unless it
  // was a blocking one, whose caller has seen the refusal, Commit returns that too.
  virtual Work Submit(Operation operation) = 0;

  // Vetoes the open step: it commits nowhere. The step's other operations may then be skipped.
  virtual void ReportError(const absl::Status& error) = 0;

  // Not OK once the open step is known to have failed. Long computations may poll it and go
  // straight to Commit.
  virtual absl::Status step_status() const = 0;

  // That of the group.
  virtual std::string FlightRecord() const = 0;

  // The step that was opened last. Before the first, this replica is its only member.
  virtual StepInfo step() const = 0;

  // Waits for the step's operations and their callbacks, votes, and closes the step. A failure of a
  // peer or a veto is an outcome, not an error: start the step again. An error means that the
  // program misused the step (kBadArgument, kUnsupported), which a retry would not cure.
  virtual absl::StatusOr<StepOutcome> Commit() = 0;

  // For a member with nothing to do, between steps: sleeps until somebody joins, leaves or dies, or
  // returns kDeadline. On OK take a step, and come back here. A join or a leave takes effect after
  // that step, so this returns at once again, and the step after shows the new members. It is the
  // lighthouse that wakes idle members, so none wakes while that is down.
  virtual absl::Status AwaitChange(absl::Duration timeout = absl::InfiniteDuration()) = 0;

  // Asks to leave the job at no cost to the others. They learn of it in the next vote, so carry on
  // with the loop until StartStep returns kLeft; if it is waiting for a quorum, it does so at once.
  // The last replica to leave takes the state with it. Not for signal handlers: it takes a lock.
  virtual void Leave() = 0;

  // Ends the job. On success this replica holds the job's last state, as do all that finished with
  // it, and a replica that is restarted too late will be told kJobFinished. If others turn out to
  // train on, the job is left to them, and the result is kLeft.
  virtual absl::Status Finish() = 0;

 protected:
  Manager() = default;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_H_
