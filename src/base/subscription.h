// How a lower layer tells a higher one of something, without knowing it. Thread-safe.

#ifndef STAYLINE_BASE_SUBSCRIPTION_H_
#define STAYLINE_BASE_SUBSCRIPTION_H_

#include <functional>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace stayline {

// While one of these exists, it hears of each `Event` that any thread of the process announces.
template <typename Event>
class Subscription {
 public:
  // `hear` must not announce such an event, nor make or destroy one of its subscriptions.
  explicit Subscription(std::function<void(const Event&)> hear) : hear_(std::move(hear)) {
    const MutexLock lock(all().mutex);
    all().subscriptions.push_back(this);
  }
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;
  // Waits for a call of `hear` that has begun.
  ~Subscription() {
    const MutexLock lock(all().mutex);
    std::erase(all().subscriptions, this);
  }

  static void Announce(const Event& event) {
    const MutexLock lock(all().mutex);
    for (const Subscription* subscription : all().subscriptions) subscription->hear_(event);
  }

 private:
  struct All {
    Mutex mutex;
    std::vector<const Subscription*> subscriptions;
  };

  // Never destroyed: an abandoned thread may announce while the process exits.
  static All& all() {
    static auto& all = *new All;
    return all;
  }

  const std::function<void(const Event&)> hear_;
};

}  // namespace stayline

#endif  // STAYLINE_BASE_SUBSCRIPTION_H_
