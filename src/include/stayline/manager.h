// Fault-tolerant training: a loop of steps that the live replicas commit together.
//
//   for (;;) {  // Error handling left out.
//     StepInfo step = *manager->StartStep();
//     if (step.number >= total_steps) break;
//     Zero(sums);
//     sampler->ForEachBatch(step, [&](auto indices) { AddGradients(indices, sums); },
//                           [&] { manager->Contribute(Buffer::Of(sums), Buffer::Of(mean)); });
//     if (manager->Commit()->committed) Apply(mean);
//   }
//   manager->Finish();

#ifndef STAYLINE_MANAGER_H_
#define STAYLINE_MANAGER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "stayline/backend_options.h"
#include "stayline/process_group.h"
#include "stayline/state.h"
#include "stayline/step.h"

namespace stayline {

// Copies of the registered state on disk, for when every replica dies.
struct CheckpointOptions {
  // Default: $STAYLINE_CHECKPOINT_DIR, else that of the job's other replicas. One job to a folder.
  std::string folder = {};
  // The leader saves this often, and at each step whose number is a multiple of `steps`. Defaults:
  // $STAYLINE_CHECKPOINT_EVERY and $STAYLINE_CHECKPOINT_STEPS, else those of the job's other
  // replicas, else every ten minutes.
  std::optional<absl::Duration> every = {};
  int64_t steps = 0;
  // Older ones are removed once a new one is complete.
  int keep = 2;
  // Resumes from a checkpoint although its settings and signatures are not this run's. All that it
  // holds replaces this run's values. Default: $STAYLINE_RESUME_ANYWAY, else no.
  std::optional<bool> resume_anyway = {};
  // With no `folder`, or if that fails, saves in a folder of this run under $XDG_STATE_HOME, which
  // is removed when the job has ended well. Default: $STAYLINE_AUTO_SAVE, else yes.
  std::optional<bool> auto_save = {};
};

// Under `stayline run` the defaults are all that is needed.
struct ManagerOptions {
  // host:port, or several with commas between them: the job then uses one, and the others stand by.
  // Default: $STAYLINE_LIGHTHOUSE. With none the program runs as one replica by itself, unless a
  // scheduler's or a launcher's variables say that it is one of several.
  std::string lighthouse = {};
  // Default: $STAYLINE_JOB, else "default". Names are up to 128 bytes of printable UTF-8.
  std::string job = {};
  // The same on all shards. Default: $STAYLINE_REPLICA, else torchrun's $MASTER_ADDR and
  // $MASTER_PORT if there are several shards, else the host's name and the process id.
  std::string replica = {};
  // Tells a late restart of a finished run from a new run of the job. Default: $STAYLINE_RUN_ID.
  std::string run_id = {};

  // Which process of its replica this is. By default torchrun's $RANK and $WORLD_SIZE say, if
  // $MASTER_ADDR is set too; $STAYLINE_SHARDS=1 makes each process a replica all the same.
  int shard = 0;
  int shard_count = 0;

  // Training waits while fewer replicas are up; the lighthouse's own minimum applies too. Give all
  // replicas the same. Default: $STAYLINE_MIN_REPLICAS, else 1.
  int min_replicas = 0;

  // Fresh replicas copy the state of one of them: that whose $REPLICA_GROUP_ID is 0, for which they
  // wait, or else the first by name. Turn this off only if all start out equal.
  bool init_sync = true;
  // The steps that the registered state has behind it, if it was loaded from a checkpoint.
  Step initial_step = {};

  // Bounds each wait for a quorum or for a live peer. Time in which a member is healing and bytes
  // move does not count, nor does time on standby. Dead and frozen peers are noticed far sooner.
  absl::Duration timeout = kDefaultTimeout;
  // How long Create tries to reach the lighthouse.
  absl::Duration connect_timeout = absl::Seconds(5);

  // For votes and healing. `route_to` defaults to the lighthouse.
  NetworkOptions network = {};

  // The event log to append to. Default: $STAYLINE_EVENTS, else none.
  std::string events_path = {};

  // Further replicas wait in StartStep as spares. Default: $STAYLINE_MAX_REPLICAS, else no limit.
  int max_replicas = 0;
  // A replica that keeps this many steps in a row from committing stops, with kAborted.
  int max_vetoes = 16;
  // The audit compares a part of the replicated buffers in each step. It compares all of them in a
  // step whose number is a multiple of this. Default: $STAYLINE_AUDIT_STEPS, else none.
  int64_t audit_steps = 0;
  CheckpointOptions checkpoints = {};

  // SIGTERM, SIGHUP and a first SIGINT mean Leave, and handlers of the program's still run. If this
  // is true that holds from Create on, and by default from the first step: until then there is
  // nothing to lose. Default: $STAYLINE_DRAIN_ON_SIGTERM.
  std::optional<bool> drain_on_sigterm = {};
  // Ends this process with status 1 if the Manager still lives this long after the replica has lost
  // a shard, as when it waits for that in a collective of its own; or if the process does after its
  // GPU has hung. Time spent saving does not count. Default: $STAYLINE_WATCHDOG, else 30 seconds.
  // Unless this is infinite, it also ends a replica that stays late for its whole `timeout`.
  std::optional<absl::Duration> watchdog = {};
  // Ends the replica at once, as if it had died. Create, and every call that is waiting or comes
  // later, fails with kAborted; an open step does not commit here.
  std::stop_token cancel = {};

  // When a member is lost in the middle of a training step, the others finish it with the shares
  // that they have, and the lost share goes back to the sampler. This holds for the time up to
  // AwaitContributions, if the step has no operation but Contribute till then. Give all replicas
  // the same. Default: $STAYLINE_KEEP_STEPS, else no.
  std::optional<bool> keep_steps = {};

  // The job leaves out this many samples that fail on every replica, and stops at the next, with
  // kBadSample. Give all replicas the same. Default: $STAYLINE_MAX_SKIPPED_SAMPLES, else 0.
  int64_t max_skipped_samples = 0;
};

// How the Manager asks whatever assigns the samples about them, to tell a bad sample from a bad
// replica. The hooks run on the training thread, before the open step has moved the position.
struct SampleHooks {
  // The length of the share that `range` is in, with the samples that are skipped; or a bound.
  std::function<int64_t(const SampleRange& range, Step step)> share_size = {};
  // Its first sample, for people: "sample 37".
  std::function<std::string(const SampleRange& range, Step step)> name = {};
  // How many samples committed steps have skipped.
  std::function<int64_t()> skipped = {};
  // In place of ManagerOptions::max_skipped_samples.
  std::optional<int64_t> max_skipped = {};
};

// What the members that are left of a step tell each other, before they make up a share.
struct Survivors {
  struct Member {
    ReplicaName name;
    bool has_samples = false;  // By ReportSamples.
    std::vector<int64_t> note;
  };

  std::vector<Member> members;
  // The first contributions, this many, have been averaged with the lost members' parts in them.
  // Their inputs are gone, and must not be written to.
  size_t finished = 0;
  // So have some on this shard or another. The lost work must then be repeated exactly as it was.
  bool partly_averaged = false;
};

// What Manager::AllReduce divides the contributors' sum by.
enum class Average : uint8_t {
  kOverSamples,       // Each buffer holds a sum over its replica's samples.
  kOverContributors,  // Each replica counts once.
  kNone,
};

// One replica's place in a job. A single training thread registers state and calls StartStep,
// StartReadOnlyStep, SetLossPolicy, Contribute, AwaitContributions, MakeUp, RequireEqual,
// AddToTally, Commit, AwaitChange, SetSlack, Abandon, StopJob and Finish. The other methods may be
// called from any thread. Subclassing outside Stayline is not supported.
//
// Each shard of a replica has a Manager. Their training threads make the same calls, and get the
// same answers; operations run among the shards of one number. Once a shard is lost, the replica is
// over, and those calls fail on the others.
class Manager {
 public:
  // Connects to the lighthouse, and waits for the replica's other shards. From now on the Manager
  // configures and aborts `group`, which carries the steps' collectives; do not use it directly.
  static absl::StatusOr<std::unique_ptr<Manager>> Create(std::shared_ptr<ProcessGroup> group,
                                                         const ManagerOptions& options = {});

  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;
  // Unless the replica has finished or left, the others see a failure and retry their step. It does
  // not touch the registered state, and so saves nothing: see Abandon.
  virtual ~Manager() = default;

  // Register all that a step changes, under the same names on every replica, before the first step.
  // The memory must stay valid while a step is open or starting.
  virtual absl::Status RegisterBuffer(const std::string& name, Buffer buffer,
                                      StateKind kind = StateKind::kReplicated) = 0;
  virtual absl::Status RegisterState(const std::string& name, StateHooks hooks) = 0;

  // Records, before the first step, something that makes this job this job and is in no signature,
  // such as its learning rate. A replica or a checkpoint with another value is refused, with the
  // first line that differs. A setting that only one of two has is not compared.
  virtual absl::Status RegisterSetting(const std::string& name, std::string value) = 0;

  // For a sampler of one's own, which must then follow StepInfo::trial and StepInfo::skipped.
  virtual absl::Status RegisterSamples(SampleHooks hooks) = 0;

  // Adds `count` numbers to the tally, and returns the place of the first. Small sums that are
  // needed only once a step has committed go there: they ride in the vote, and cost no collective.
  virtual absl::StatusOr<size_t> ExtendTally(size_t count) = 0;

  // As ManagerOptions::initial_step, for state that is loaded between Create and the first step.
  virtual absl::Status SetInitialStep(Step step) = 0;

  // Says at which step the job will end, so that `stayline run` can show the time left. It changes
  // nothing else, and may be said again at any time. 0 means that the end is not known.
  virtual void ExpectSteps(int64_t total) = 0;

  // Calls `hook` inside Commit for each training step that commits, to advance registered state.
  virtual void OnCommit(std::function<void(const StepInfo&, const StepOutcome&)> hook) = 0;

  // Opens a training step. Returns at once while the quorum stands; otherwise waits for the next
  // one and heals if this replica is behind. An open step that has issued nothing is dropped, so a
  // loop may break right after this call.
  //
  // After kDeadline the call may be repeated. kJobFinished and kLeft mean that this replica is
  // done; kNameTaken and kRanksDisagree are refusals. The latter, kNotFinite and kBadSample also
  // say that the job has stopped, for a fault that retries did not cure. A replica that may be the
  // last to hold the state has saved it before it gets kDeadline, kLeft or the job's stop.
  //
  // After any error the registered state may be out of date or half healed: save state of your own
  // right after a Commit, or after a Finish that succeeded.
  virtual absl::StatusOr<StepInfo> StartStep() = 0;

  // Opens a step that changes no state, such as validation. It is voted on like any other, and is
  // to be repeated until it commits. After a failure it runs among just those replicas that still
  // ask for it, so give read-only steps that follow each other different labels.
  virtual absl::StatusOr<StepInfo> StartReadOnlyStep(const std::string& label = "") = 0;

  // Says how many samples (or tokens) this replica brings to the open step, before the step's first
  // reduction. The default is 1, and Sampler::Share reports the size of the share. With 0 the
  // replica contributes nothing, and its share goes back to the sampler. All shards report the
  // replica's number.
  virtual void ReportSamples(int64_t samples) = 0;

  // All members issue the same operations in a step, whether they contribute or not.
  //
  // Starts averaging `buffer` in place over the step's contributors; what the other members'
  // buffers hold is ignored. There is no need to wait or to check: Commit does both.
  //
  // In a training step this is a gradient: if the result has a NaN or an infinity, the step does
  // not commit. Commit searches a buffer that is on a GPU, which must stay valid till then.
  virtual Work AllReduce(Buffer buffer, Average average = Average::kOverSamples) = 0;

  // Starts any operation among the step's members. In a reduction, a member that does not
  // contribute adds the operator's identity, and kAvg divides by the number of contributors. The
  // result need not be finite.
  //
  // An operation that is refused (kBadArgument, kUnsupported) does not hinder later ones. Unless it
  // was a blocking one, whose caller has seen the refusal, Commit returns that too.
  virtual Work Submit(Operation operation) = 0;

  // Holds from the next step on, and for an open one that has issued nothing and was to be retried.
  // The default is kRetry, and Sampler::ForEachBatch sets kMakeUp, with which shares also follow
  // the members' speeds. With keep_steps it is always kHandBack.
  virtual void SetLossPolicy(LossPolicy policy) = 0;

  // As AllReduce, and as Submit of an all-reduce, but these can be done again if a member is lost.
  // Leave the buffers alone, and keep their streams, until AwaitContributions or Commit has
  // returned.
  //
  // An output may overlap the inputs of earlier contributions, and is then written once those have
  // finished. If it is its own input, which keep_steps refuses, a loss that is noticed after this
  // call costs a retry. The Work says only how the first attempt went, if that has begun.
  virtual void Contribute(Buffer input, Buffer output, Average average = Average::kOverSamples) = 0;
  virtual Work Contribute(Operation all_reduce) = 0;

  // For a program that reads those outputs before it commits. Returns the step as it is now: if it
  // was kept it has fewer members, whose new ranks hold for all later operations. After an error
  // the outputs are undefined; go on to Commit. So they are if the step is `incomplete`.
  virtual absl::StatusOr<StepInfo> AwaitContributions() = 0;

  // For a sampler, in a step that is `incomplete`. Exchanges each survivor's `note` of the work
  // that it has, and calls `divide`, which must decide alike on all. On OK compute what that has
  // given this replica, report the samples in all, and make all the contributions again. After an
  // error, as from `divide`, go on to Commit.
  //
  // What has ended the others may be in their samples, so a last survivor first saves the state.
  // If that is not `whole`, as the start of the step has found it, the step is retried instead.
  virtual absl::Status MakeUp(const std::vector<int64_t>& note, bool whole,
                              const std::function<absl::Status(const Survivors&)>& divide) = 0;

  // Vetoes the open step: it commits nowhere. The step's other operations may then be skipped.
  // With a Sampler, a second failure of the step starts a search for the sample or the replica that
  // is to blame. If the step turns out to fail on any sample, the job stops; unless the code says
  // that this may pass, as kAborted, kPeerLost and kDeadline do.
  virtual void ReportError(const absl::Status& error) = 0;

  // For a program that reduces its gradients with Submit, and searches them itself: the average has
  // a NaN or an infinity, so the step is not to commit. With `own`, so had this replica's part.
  virtual void ReportNonFinite(bool own) = 0;

  // Says that the open step's update depends on `value`, such as a learning rate. Members whose
  // values differ are treated as if their state did. All must give the same names.
  virtual void RequireEqual(const std::string& name, std::string value) = 0;

  // Adds `values` to the open step's tally, from `place` on. The shards' are added up too.
  virtual void AddToTally(size_t place, std::span<const int64_t> values) = 0;

  // Not OK once the open step is known to have failed. Long computations may poll it and go
  // straight to Commit. Shards may find out at different times.
  virtual absl::Status step_status() const = 0;

  // That of the group.
  virtual std::string FlightRecord() const = 0;

  // The step that was opened last. Before the first, this replica is its only member. Finish counts
  // as a step, so afterwards `is_leader` picks one of the replicas that finished.
  virtual StepInfo step() const = 0;

  // Waits for the step's operations and their callbacks, votes, and closes the step. A failure of a
  // peer, a veto, a gradient that is not finite or damaged state is an outcome, not an error: start
  // the step again. An error means that the program misused the step (kBadArgument, kUnsupported),
  // that the replicas differ with no majority (kRanksDisagree) or that a shard is lost, none of
  // which a retry would cure.
  virtual absl::StatusOr<StepOutcome> Commit() = 0;

  // For a member with nothing to do, between steps: sleeps until somebody joins, leaves or dies, or
  // returns kDeadline. On OK take a step, and come back here. A join or a leave takes effect after
  // that step, so this returns at once again, and the step after shows the new members. It is the
  // lighthouse that wakes idle members, so none wakes while that is down.
  virtual absl::Status AwaitChange(absl::Duration timeout = absl::InfiniteDuration()) = 0;

  // Asks to leave the job at no cost to the others. They learn of it in the next vote, so carry on
  // with the loop until StartStep returns kLeft; if it is waiting for a quorum, it does so at once.
  // The last replica to leave saves the state. Not for signal handlers: it takes a lock.
  virtual void Leave() = 0;

  // For a program that cannot go on: leaves at once, and gives up any open step. If no other
  // replica carries the state on, this one first saves it, provided that it is `whole`: as the
  // start of a training step has found it or would. By default it counts as whole from StartStep
  // until a step commits or a read-only one starts. Returns the failure of that save.
  virtual absl::Status Abandon(const absl::Status& reason, std::optional<bool> whole = {}) = 0;

  // Stops the job for a fault that no restart would cure. Carry on to the next StartStep or Finish,
  // where the state is whole: that saves it, and returns `reason`. `stayline run` then drains the
  // other replicas.
  virtual void StopJob(const absl::Status& reason) = 0;

  // While any member has this set, joiners wait, unless they are needed to reach min_replicas.
  virtual void SetShrinkOnly(bool shrink_only) = 0;

  // For programs that work a long time between steps, and so do not get to them together: from the
  // next step on, this replica waits that much longer for a live member, on top of its `timeout`
  // and of the lighthouse's join timeout. Dead ones are noticed as soon as ever.
  virtual void SetSlack(absl::Duration slack) = 0;

  // Ends the job. On success this replica holds the job's last state, as do all that finished with
  // it, and a replica that is restarted too late will be told kJobFinished. If others turn out to
  // train on, the job is left to them, and the result is kLeft. All wait until one has saved that
  // state, and fail if the job has a checkpoint folder to which none of them can write.
  //
  // That state is audited first, unless a member says not to: its program has changed the state
  // since the last step, on purpose and perhaps on that replica alone.
  virtual absl::Status Finish(bool audit = true) = 0;

 protected:
  Manager() = default;
};

// Does something once for the job, such as saving the best model. Call it between steps on all
// replicas: the leader runs `action` in a read-only step, while the rest wait. If the leader dies
// before that step has committed, its successor runs `action` again, so it has to bear repeating.
//
// The leader gets the error of `action`, and is expected to end. One with no peer left gets OK, and
// the error from the next StartStep or Finish, as after StopJob.
absl::Status RunOnce(Manager& manager, const std::string& label,
                     const std::function<absl::Status()>& action);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_H_
