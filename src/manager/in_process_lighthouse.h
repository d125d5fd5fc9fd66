// The lighthouse's rules on a thread of this process, with links that use no network. A program
// that names no lighthouse has one to itself, and so takes the same steps as it would in a job.

#ifndef STAYLINE_MANAGER_IN_PROCESS_LIGHTHOUSE_H_
#define STAYLINE_MANAGER_IN_PROCESS_LIGHTHOUSE_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "client/link.h"
#include "lighthouse/quorum/rules.h"

namespace stayline {

// Thread-safe, except that a link's observer must not call it.
class InProcessLighthouse {
 public:
  explicit InProcessLighthouse(const lighthouse::Settings& settings);
  ~InProcessLighthouse();

  // The link keeps `lighthouse` alive.
  static std::unique_ptr<client::Link> Connect(std::shared_ptr<InProcessLighthouse> lighthouse);

  // Both are as of all that the links have sent.
  std::vector<protocol::JobStatus> Status();
  int64_t CountRequests();  // Messages other than heartbeats.

 private:
  class Link;

  void Post(std::function<void()> task);
  void PostAndWait(const std::function<void()>& task);
  void Serve();
  void Apply(const lighthouse::Effects& effects);

  std::atomic<uint64_t> last_session_ = 0;

  // The serving thread's.
  lighthouse::Rules rules_;
  std::map<lighthouse::SessionId, client::LinkObserver*> observers_;
  int64_t requests_ = 0;
  bool stopping_ = false;

  Mutex mutex_;
  CondVar posted_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_IN_PROCESS_LIGHTHOUSE_H_
