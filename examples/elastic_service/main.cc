// Elastic collectives with no model state. The members of a service share out 64 partitions, and
// sleep until one of them joins, leaves or dies. Ctrl-C makes a member leave.
//
//   stayline-lighthouse &
//   STAYLINE_LIGHTHOUSE=localhost:29510 elastic_service    # In as many terminals as you like.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>
#include <vector>

#include "stayline/stayline.h"

namespace {

constexpr int kPartitions = 64;

absl::Status Serve(stayline::Manager& manager) {
  const auto group = stayline::ManagedProcessGroup::Create(manager);
  for (stayline::QuorumId announced;;) {
    // A step is the unit that succeeds or is tried again. A read-only one needs no state.
    const absl::StatusOr<stayline::StepInfo> step = manager.StartReadOnlyStep();
    if (!step.ok()) return step.status();
    const pid_t own_pid = getpid();
    std::vector<pid_t> pids(group->size());
    group->Submit(stayline::Operation::AllGather(stayline::Buffer::Of(&own_pid, 1),
                                                 stayline::Buffer::Of(pids)));
    const absl::StatusOr<stayline::StepOutcome> outcome = manager.Commit();
    if (!outcome.ok()) return outcome.status();

    if (outcome->committed && step->quorum != announced) {
      announced = step->quorum;
      const stayline::IndexRange own = stayline::SplitEvenly(kPartitions, *step);
      std::cout << "serving partitions " << own.begin << " to " << own.end - 1 << " among pids";
      for (const pid_t pid : pids) std::cout << " " << pid;
      std::cout << "\n" << std::flush;
    }
    if (absl::Status status = manager.AwaitChange(); !status.ok()) return status;
  }
}

absl::Status Run() {
  // Leave is not safe in a signal handler, so a thread waits for the signals instead.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  const auto group = stayline::ProcessGroupWrapper::Create();
  if (!group.ok()) return group.status();
  const auto manager = stayline::Manager::Create(*group, {.init_sync = false});
  if (!manager.ok()) return manager.status();
  const std::jthread watcher([&] {
    int received = 0;
    sigwait(&signals, &received);
    (*manager)->Leave();
  });
  absl::Status ending = Serve(**manager);
  kill(getpid(), SIGTERM);  // Ends the watcher, if no signal has.
  return ending;
}

}  // namespace

int main() {
  const absl::Status ending = Run();
  std::cerr << "elastic_service: " << ending.message() << "\n";
  return ending.code() == stayline::kLeft ? EXIT_SUCCESS : EXIT_FAILURE;
}
