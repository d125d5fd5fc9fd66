// A Baby group's hold on one child, from a ChildSpawner to a BabyCommunicator.

#ifndef STAYLINE_WRAPPERS_BABY_CHILD_PROCESS_H_
#define STAYLINE_WRAPPERS_BABY_CHILD_PROCESS_H_

#include <unistd.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/fd.h"
#include "base/process_handle.h"
#include "wrappers/baby/child_channel.h"

namespace stayline::baby {

// A running stayline-baby. It dies with the thread that spawned it, if not before.
class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Spawn(const std::string& program,
                                                             const Fd& arena);

  ChildProcess(pid_t pid, ProcessHandle handle, ChildChannel channel);
  // Kills it, and waits for its end however long that takes.
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  const ChildChannel& channel() const { return channel_; }

  // Becomes readable when the process has ended.
  int exit_fd() const { return handle_.fd(); }

  // May be called from any thread, also after the end. Does nothing in a fork of this process.
  void Kill() const;

  // Returns whether it has ended by `deadline`.
  bool AwaitExit(absl::Time deadline) const;
  // Waits for its end, and says how that came: "was killed by SIGSEGV".
  std::string Reap() const;

 private:
  const pid_t pid_;
  const pid_t parent_ = getpid();
  const ProcessHandle handle_;
  const ChildChannel channel_;
};

// Kills `child`, and reaps it here if it ends within `patience`. Otherwise it leaves that to a
// thread of its own, along with `in_use`.
void Reap(std::shared_ptr<ChildProcess> child, absl::Duration patience,
          std::shared_ptr<void> in_use = nullptr);

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_CHILD_PROCESS_H_
