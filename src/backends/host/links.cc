#include "backends/host/links.h"

#include <sys/eventfd.h>

namespace stayline::host {

void LinkInbox::Deliver(Arrival arrival) {
  {
    const MutexLock lock(mutex_);
    arrivals_.push_back(std::move(arrival));
    filled_ = true;
  }
  Ring();
}

std::vector<Arrival> LinkInbox::Take() {
  if (!filled_) return {};
  const MutexLock lock(mutex_);
  filled_ = false;
  return std::exchange(arrivals_, {});
}

void LinkInbox::EndSleep(short events) const {
  if (eventfd_t rings = 0; events != 0) eventfd_read(doorbell_.get(), &rings);
}

void LinkInbox::Ring() const { eventfd_write(doorbell_.get(), 1); }

}  // namespace stayline::host
