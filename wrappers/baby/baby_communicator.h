// The Communicator of a ProcessGroupBaby. Thread-safe.

#ifndef STAYLINE_WRAPPERS_BABY_BABY_COMMUNICATOR_H_
#define STAYLINE_WRAPPERS_BABY_BABY_COMMUNICATOR_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "backends/host/connector.h"
#include "base/deferred_deleter.h"
#include "base/mutex.h"
#include "group/communicator.h"
#include "wrappers/baby/child_process.h"
#include "wrappers/baby/child_sockets.h"
#include "wrappers/baby/packer.h"
#include "wrappers/baby/region_leases.h"

namespace stayline::baby {

// The parent's side of a communicator that lives in a child. Callers post their own commands. A
// thread reads the replies, makes the copies that the child asks for, keeps the deadlines, and
// after a failure completes all Works once the child is gone.
class BabyCommunicator final : public Communicator {
 public:
  // `listener` and `arena` outlive it. `on_child_gone` is called once, on its thread.
  BabyCommunicator(std::shared_ptr<CommunicatorState> shared, std::unique_ptr<ChildProcess> child,
                   const net::Listener& listener, const host::SocketObserver& on_lent, Arena& arena,
                   const BackendOptions& options, std::function<void()> on_child_gone);
  ~BabyCommunicator() override;

  // Lends the child the listener, and waits until all ranks have joined.
  absl::Status Configure(const wire::baby::Prepare& prepare,
                         const host::Configuration& configuration);

  Work Start(Task&& task) override;

 private:
  // An operation that the child has yet to finish.
  struct Order {
    AsyncTask pending;
    Descriptor descriptor;
    bool begun = false;  // In `comm_state()`. A collective is once those before it have ended.
    PackedOperands packed;
    wire::baby::Command command;
  };
  using Orders = std::map<uint64_t, std::shared_ptr<Order>>;  // By the command's id.

  struct Queue {
    Outbox outbox;
    Orders orders = {};
    // The last of them, whose commands wait until the first one's streams are ready.
    std::deque<std::shared_ptr<Order>> held = {};
  };

  absl::Status Place(const std::shared_ptr<Order>& order);
  void Begin(Order& order);
  // Posts what can be posted, and returns whether anything is left.
  absl::StatusOr<bool> Release(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Forget(uint64_t region);

  // The thread's.
  absl::Status Tend();
  absl::Status Hear(const wire::baby::Reply& reply);
  void Complete(uint64_t id, Order& order);
  // When to look again if nothing happens. An error if the child is overdue.
  absl::StatusOr<absl::Time> Review(absl::Duration pause);
  void Close();

  const absl::Duration patience_;
  const std::function<void()> on_child_gone_;
  const net::Listener& listener_;
  const std::shared_ptr<ChildProcess> child_;
  ChildSockets sockets_;
  Inbox replies_;
  const Promise configured_;

  Mutex mutex_;
  std::array<Queue, 2> queues_ ABSL_GUARDED_BY(mutex_);  // By RingId.
  std::shared_ptr<Packer> packer_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, uint64_t> forgetting_ ABSL_GUARDED_BY(mutex_);  // Regions, by command.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  RegionLeases leases_;
  DeferredDeleter deleter_;  // The thread's.
  const std::stop_callback<std::function<void()>> on_failure_;
  std::thread thread_;
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_BABY_COMMUNICATOR_H_
