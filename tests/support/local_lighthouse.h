// The lighthouse's real rules on a thread of this process, with links that use no network.

#ifndef STAYLINE_TESTS_SUPPORT_LOCAL_LIGHTHOUSE_H_
#define STAYLINE_TESTS_SUPPORT_LOCAL_LIGHTHOUSE_H_

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "client/link.h"
#include "lighthouse/quorum/rules.h"
#include "stayline/manager.h"

namespace stayline::test {

class LocalLighthouse {
 public:
  // The first quorum waits for `replicas` replicas, and nobody is ever timed out.
  // By default nobody is ever late, as tests hold members up on purpose.
  explicit LocalLighthouse(int replicas, absl::Duration least_patience = absl::Hours(1));
  ~LocalLighthouse();

  // A Manager named `name`, on `group` or else a new ProcessGroupWrapper.
  std::unique_ptr<Manager> Join(const std::string& name, ManagerOptions options = {},
                                std::shared_ptr<ProcessGroup> group = nullptr);

  // Returns once the replica has a request for a quorum outstanding.
  void AwaitWaiting(const std::string& name);
  // As the status has it.
  std::string StateOf(const std::string& name);

  // How many messages it has got, heartbeats aside.
  int messages();

 private:
  class Link;

  void Post(std::function<void()> task);
  void PostAndWait(const std::function<void()>& task);
  void Serve();
  void Apply(const lighthouse::Effects& effects);

  // The serving thread's.
  lighthouse::Rules rules_;
  std::map<lighthouse::SessionId, client::LinkObserver*> observers_;
  uint64_t last_session_ = 0;
  int messages_ = 0;

  Mutex mutex_;
  CondVar posted_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_LOCAL_LIGHTHOUSE_H_
