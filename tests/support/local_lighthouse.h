// Managers on threads of a test, which share a lighthouse in its process.

#ifndef STAYLINE_TESTS_SUPPORT_LOCAL_LIGHTHOUSE_H_
#define STAYLINE_TESTS_SUPPORT_LOCAL_LIGHTHOUSE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "manager/in_process_lighthouse.h"
#include "stayline/manager.h"

namespace stayline::test {

class LocalLighthouse {
 public:
  // The first quorum waits for `replicas` replicas, and nobody is ever timed out.
  // By default nobody is ever late, as tests hold members up on purpose.
  explicit LocalLighthouse(int replicas, absl::Duration least_patience = absl::Hours(1));

  // A Manager named `name`, on `group` or else a new ProcessGroupWrapper.
  std::unique_ptr<Manager> Join(const std::string& name, ManagerOptions options = {},
                                std::shared_ptr<ProcessGroup> group = nullptr);

  // Returns once the replica has a request for a quorum outstanding.
  void AwaitWaiting(const std::string& name);
  // As the status has it.
  std::string StateOf(const std::string& name);

  // How many messages it has got, heartbeats aside.
  int64_t messages() { return lighthouse_->CountRequests(); }

 private:
  std::shared_ptr<InProcessLighthouse> lighthouse_;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_LOCAL_LIGHTHOUSE_H_
