// A replica for the recovery tests: `recovery_worker [WORDS [STEPS]]`. It trains a Model of WORDS
// words until the job is told to stop or has done STEPS steps, and prints "result STEPS DIGEST";
// or, if it leaves the job, "left with STEPS DIGEST".
// Signals make things happen: see worker.h.
//
// WORKER_GROUP=Baby         Uses a Baby group.
// WORKER_GPU=nccl|host      Its state and its gradient are on a GPU, and that is the backend.
// WORKER_TIMEOUT            The Manager's timeout.
// WORKER_STEP               The time that a step takes.
// WORKER_NAN_AT             A step at which its gradient is always NaN.
// WORKER_BAD_SAMPLE         A sample on which it reports an error.
// WORKER_DECAY_EVERY        One more of the samples 0, 5, 10 ... is bad after each so many steps.
// WORKER_DEADLY_SAMPLE      A sample on which it crashes.
// WORKER_EXIT="WHERE STEP STATUS"  From that step on it exits "in" a step, "after" one, after one
//                           as the "leader", after one "together" with all members, which must
//                           all be told so, or past the "finish".
// WORKER_TRACE              A file to which it appends "share QUORUM STEP EPOCH SAMPLE..." before
//                           each vote, and after each commit "state QUORUM STEP WORD PARENT CUBES":
//                           the state's first word after and before it, and the reduced sum of
//                           (sample + 1)^3.

#include "tests/recovery/worker.h"

#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "heal/transfer.h"
#include "stayline/stayline.h"
#include "tests/recovery/model.h"
#include "tests/support/mirror.h"

namespace stayline::test {
namespace {

constexpr size_t kWordsPerChunk = heal::kChunkBytes / sizeof(uint64_t);

std::array<std::atomic<bool>, NSIG> signalled;
sem_t released;
std::atomic<std::byte*> trapped_page;
std::atomic<bool> slow;
// The traps are for the threads that serve joiners. These are the pages that the audit has read.
std::vector<std::byte*> lifted_pages;

void Say(absl::string_view line) {
  if (write(STDOUT_FILENO, line.data(), line.size()) < 0) _exit(2);
}

std::byte* PageOf(void* address) {
  return static_cast<std::byte*>(address) - (reinterpret_cast<uintptr_t>(address) % getpagesize());
}

void OnSignal(int signal, siginfo_t* info, void* /*context*/) {
  if (signal == kReleaseSignal) {
    sem_post(&released);
  } else if (signal != SIGSEGV) {
    signalled[signal] = true;
  } else if (gettid() == getpid() && info->si_code == SEGV_ACCERR) {
    mprotect(lifted_pages.emplace_back(PageOf(info->si_addr)), 1, PROT_READ | PROT_WRITE);
  } else if (std::byte* page = trapped_page.exchange(nullptr)) {
    mprotect(page, 1, PROT_READ | PROT_WRITE);
    Say("stalled\n");
    TEMP_FAILURE_RETRY(sem_wait(&released));
  } else if (slow && info->si_code == SEGV_ACCERR) {
    mprotect(PageOf(info->si_addr), 1, PROT_READ | PROT_WRITE);
    usleep(50'000);
  } else {
    std::signal(SIGSEGV, SIG_DFL);
  }
}

// Makes the thread that next reads the middle of the state, for a joiner, stall there.
void SetTrap(Model& model) {
  trapped_page = PageOf(&model.state[model.state.size() / 2]);
  mprotect(trapped_page, 1, PROT_NONE);
  Say("trap set\n");
}

void SlowDown(Model& model) {
  slow = true;
  for (size_t i = kWordsPerChunk / 2; i < model.state.size(); i += kWordsPerChunk) {
    mprotect(PageOf(&model.state[i]), 1, PROT_NONE);
  }
  Say("trap set\n");
}

void ObeyBetweenSteps(Manager& manager, Model& model) {
  for (std::byte* page : std::exchange(lifted_pages, {})) mprotect(page, 1, PROT_NONE);
  lifted_pages.reserve((model.state.size() / kWordsPerChunk) +
                       2);  // The handler must not allocate.
  if (signalled[kLeaveSignal].exchange(false)) manager.Leave();
  if (signalled[kTrapSignal].exchange(false)) SetTrap(model);
  if (signalled[kSlowSignal].exchange(false)) SlowDown(model);
}

void ObeyInStep(Manager& manager, ProcessGroup& group) {
  if (signalled[kHangSignal].exchange(false)) {
    Say("hanging\n");
    TEMP_FAILURE_RETRY(sem_wait(&released));
  }
  if (signalled[kVetoSignal].exchange(false)) {
    manager.ReportError(absl::InternalError("told to veto"));
  }
  if (signalled[kResetSignal].exchange(false)) group.Abort("told to reset");
}

absl::Duration Span(const char* variable, absl::Duration fallback) {
  return ParseDuration(variable, Environment(variable)).value_or(fallback);
}

absl::StatusOr<StepInfo> StartStep(Manager& manager) {
  for (;;) {
    absl::StatusOr<StepInfo> step = manager.StartStep();
    if (!absl::StartsWith(step.status().message(), "the replicas did not")) return step;
    std::cerr << step.status().message() << "\n";
  }
}

absl::StatusOr<std::shared_ptr<ProcessGroup>> OpenGroup() {
  const BackendOptions options = {.kind = Environment("WORKER_GPU") == "nccl" ? BackendKind::kNccl
                                                                              : BackendKind::kHost};
  if (Environment("WORKER_GROUP") == "Baby") return ProcessGroupBaby::Create(options);
  return ProcessGroupWrapper::Create(options);
}

// Numbers that the worker computes on the host, and shows to Stayline there or on a GPU.
class Shown {
 public:
  explicit Shown(const Buffer& host) : buffer_(host) {
    if (!Environment("WORKER_GPU").empty()) buffer_ = mirror_.emplace(host).twin();
  }

  const Buffer& buffer() const { return buffer_; }
  void Put(size_t count = SIZE_MAX) const {
    if (mirror_.has_value()) mirror_->Upload(count);
  }
  void Get() const {
    if (mirror_.has_value()) mirror_->Download();
  }

 private:
  Buffer buffer_;
  std::optional<Mirror> mirror_;
};

// The gradient's part that can be NaN.
class RealGradient {
 public:
  void Clear() { own_ = 1; }
  void Compute(int64_t step, bool has_samples) {
    const bool told = has_samples && signalled[kNanSignal].exchange(false);
    if (told || absl::StrCat(step) == nan_at_) own_ = NAN;
    shown_own_.Put();
  }
  void Contribute(Manager& manager) const {
    manager.Contribute(shown_own_.buffer(), shown_mean_.buffer());
  }
  void CheckApplied(const StepOutcome& outcome) const {
    shown_mean_.Get();
    if (outcome.samples > 0 && std::isnan(mean_)) std::abort();
  }

 private:
  const std::string nan_at_ = Environment("WORKER_NAN_AT");
  float own_ = 0;
  float mean_ = 0;
  const Shown shown_own_{Buffer::Of(&own_, 1)};
  const Shown shown_mean_{Buffer::Of(&mean_, 1)};
};

void ObeyCorruption(Model& model, const Shown& state) {
  if (!signalled[kCorruptSignal].exchange(false)) return;
  model.state.back() ^= 1;
  state.Put();
}

void ObeyGpuHang(absl::FunctionRef<void()> contribute) {
  if (!signalled[kGpuHangSignal].exchange(false)) return contribute();
  Gpu& gpu = *Gpu::Open(0).value();
  gpu.Notify([] { absl::SleepFor(absl::Hours(1)); }, nullptr).IgnoreError();
  if (Environment("WORKER_WAITS_EARLY").empty()) contribute();
  gpu.Synchronize(nullptr).IgnoreError();
}

// Returns whether the sample in `variable` is in the share.
bool Has(const std::vector<int64_t>& share, const char* variable) {
  int64_t sample = 0;
  return absl::SimpleAtoi(Environment(variable), &sample) && std::ranges::count(share, sample) > 0;
}

bool HasDecayed(int64_t sample, int64_t step) {
  int64_t every = 0;
  return absl::SimpleAtoi(Environment("WORKER_DECAY_EVERY"), &every) && sample % 5 == 0 &&
         step >= every * (1 + (sample / 5));
}

void ObeySamples(Manager& manager, const std::vector<int64_t>& share, int64_t step) {
  if (Has(share, "WORKER_DEADLY_SAMPLE")) raise(SIGBUS);
  if (Has(share, "WORKER_BAD_SAMPLE") ||
      std::ranges::any_of(share, [step](int64_t sample) { return HasDecayed(sample, step); })) {
    manager.ReportError(absl::DataLossError("it is cut short"));
  }
}

// With a `group`, it first waits for the other members to get here.
void ObeyExit(Manager& manager, absl::string_view where, int64_t step,
              ProcessGroup* group = nullptr) {
  static const std::vector<std::string> order = absl::StrSplit(Environment("WORKER_EXIT"), ' ');
  if (where.empty() || order[0] != where || step < std::stol(order.at(1))) return;
  if (group != nullptr) group->Barrier().IgnoreError();
  std::cerr << "told to exit\n";
  manager.Abandon(absl::AbortedError("told to exit")).IgnoreError();
  _exit(std::stoi(order.at(2)));
}

// It adds up over the members, to show which samples a step has used.
uint64_t SumOfCubes(std::span<const int64_t> share) {
  uint64_t sum = 0;
  for (const int64_t sample : share) sum += (sample + 1) * (sample + 1) * (sample + 1);
  return sum;
}

absl::Status Train(size_t words, int64_t steps) {
  Model model(words);
  uint64_t stopping = 0;
  std::array<uint64_t, 3> own = {};
  std::array<uint64_t, 3> sums = {};
  const Shown state(Buffer::Of(model.state));
  const Shown gradient(Buffer::Of(own));
  const Shown total(Buffer::Of(sums));
  RealGradient real;
  ASSIGN_OR_RETURN(const auto group, OpenGroup());
  ASSIGN_OR_RETURN(const auto manager,
                   Manager::Create(group, {.timeout = Span("WORKER_TIMEOUT", kDefaultTimeout)}));
  ASSIGN_OR_RETURN(const auto sampler, Sampler::Create(*manager, {.size = Model::kSamples,
                                                                  .global_batch = Model::kBatch}));
  RETURN_IF_ERROR(manager->RegisterBuffer("model", state.buffer()));
  RETURN_IF_ERROR(manager->RegisterBuffer("stopping", Buffer::Of(&stopping, 1)));
  const int shard = manager->step().shard;
  int owner = shard;  // Shows if state crosses from one shard to another.
  RETURN_IF_ERROR(manager->RegisterBuffer("owner", Buffer::Of(&owner, 1)));
  const absl::Duration step_time = Span("WORKER_STEP", absl::Milliseconds(2));
  std::ofstream trace(Environment("WORKER_TRACE"), std::ios::app);
  const auto note = [&](const char* what, const StepInfo& step, const auto&... rest) {
    trace << absl::StrCat(what, " ", ToString(step.quorum), " ", step.number.value(), " ", rest...,
                          "\n")
          << std::flush;
  };

  bool straggles = false;
  for (int64_t done = 0;;) {
    ObeyBetweenSteps(*manager, model);
    const absl::StatusOr<StepInfo> started = StartStep(*manager);
    if (started.status().code() == kLeft)
      Say(absl::StrCat("left with ", done, " ", model.Digest(), "\n"));
    ASSIGN_OR_RETURN(const StepInfo step, started);
    done = step.number;
    if (owner != shard) return Error(kCorrupt, "shard ", shard, " has the state of ", owner);
    if (stopping > 0 || step.number == steps) break;

    if (step.healed) state.Get();
    straggles ^= signalled[kStraggleSignal].exchange(false);
    std::vector<int64_t> share;
    const auto compute = [&](std::span<const int64_t> batch) {
      share.insert(share.end(), batch.begin(), batch.end());
      if (straggles) absl::SleepFor(2 * step_time * std::ssize(batch));
    };
    absl::Duration rest = step_time;
    real.Clear();
    const auto contribute = [&, &replica = *manager] {
      own = {Model::Gradient(share), signalled[kStopSignal], SumOfCubes(share)};
      gradient.Put();
      real.Compute(done, !share.empty());
      absl::SleepFor(std::exchange(rest, {}));
      ObeyInStep(replica, *group);
      ObeySamples(replica, share, done);
      ObeyExit(replica, "in", done);
      ObeyGpuHang([&] {
        replica.Contribute(gradient.buffer(), total.buffer(), Average::kNone);
        real.Contribute(replica);
      });
    };
    const StepInfo voted = sampler->ForEachBatch(step, compute, contribute).value_or(step);
    if (shard == 0) note("share", voted, sampler->epoch(), " ", absl::StrJoin(share, " "));
    ASSIGN_OR_RETURN(const StepOutcome outcome, manager->Commit());
    if (outcome.committed) {
      total.Get();
      real.CheckApplied(outcome);
      const uint64_t parent = model.state[0];
      model.Apply(step.number, sums[0]);
      state.Put(step.number == 0 ? words : 1);
      ObeyCorruption(model, state);
      note("state", voted, model.state[0], " ", parent, " ", sums[2]);
      stopping = sums[1];
      ObeyExit(*manager, step.is_leader ? "leader" : "", done);
      ObeyExit(*manager, "together", done, group.get());
      ObeyExit(*manager, "after", done++);
    }
  }
  RETURN_IF_ERROR(manager->Finish());
  ObeyExit(*manager, "finish", steps);
  state.Get();
  Say(absl::StrCat("result ", manager->step().number.value(), " ", model.Digest(), "\n"));
  return absl::OkStatus();
}

int Main(const std::vector<std::string>& arguments) {
  sem_init(&released, 0, 0);
  struct sigaction action = {};
  action.sa_sigaction = OnSignal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : {kStopSignal, kLeaveSignal, kVetoSignal, kResetSignal, kTrapSignal,
                           kReleaseSignal, kSlowSignal, kHangSignal, kGpuHangSignal, kCorruptSignal,
                           kNanSignal, kStraggleSignal, SIGSEGV}) {
    sigaction(signal, &action, nullptr);
  }
  const absl::Status status = Train(arguments.size() > 1 ? std::stoul(arguments[1]) : 1000,
                                    arguments.size() > 2 ? std::stol(arguments[2]) : -1);
  if (!status.ok()) std::cerr << status.message() << "\n";
  return ExitCode(status);
}

}  // namespace
}  // namespace stayline::test

int main(int argc, char** argv) { return stayline::test::Main({argv, argv + argc}); }
