#include "wrappers/baby/mailbox.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status.h"
#include "net/waiter.h"

namespace stayline::baby {
namespace {

// Each message follows its length.
using Length = uint32_t;

// How many of `wanted` bytes from `position` on come before the ring wraps.
size_t Unbroken(const Ring& ring, uint64_t position, uint64_t wanted) {
  return std::min(wanted, ring.bytes.size() - (position % ring.bytes.size()));
}

}  // namespace

void Outbox::Post(const google::protobuf::MessageLite& message) {
  const auto length = static_cast<Length>(message.ByteSizeLong());
  unsent_.append(reinterpret_cast<const char*>(&length), sizeof(length));
  std::ignore = message.AppendToString(&unsent_);  // It fails only beyond 2 GiB.
  Flush();
}

bool Outbox::Flush() {
  while (!unsent_.empty()) {
    const uint64_t written = ring_.writer.written();
    const uint64_t room = ring_.bytes.size() - (written - ring_.reader.read());
    const size_t size = Unbroken(ring_, written, std::min(room, unsent_.size()));
    if (size == 0) return false;
    unsent_.copy(&ring_.bytes[written % ring_.bytes.size()], size);
    unsent_.erase(0, size);
    if (ring_.writer.PublishWritten(written + size, ring_.reader))
      eventfd_write(doorbell_.get(), 1);
  }
  return true;
}

absl::StatusOr<bool> Inbox::Take(google::protobuf::MessageLite& message) {
  for (;;) {
    Length length = 0;
    const size_t left = received_.size() - taken_;
    if (left >= sizeof(length)) std::memcpy(&length, &received_[taken_], sizeof(length));
    if (left >= sizeof(length) + length) {
      const char* const start = &received_[taken_ + sizeof(length)];
      taken_ += sizeof(length) + length;
      if (message.ParseFromArray(start, static_cast<int>(length))) return true;
      return Error(kCorrupt, "a message between the group and its child makes no sense");
    }
    const uint64_t read = ring_.reader.read();
    const size_t size = Unbroken(ring_, read, ring_.writer.written() - read);
    if (size == 0) return false;
    received_.erase(0, std::exchange(taken_, 0));
    received_.append(&ring_.bytes[read % ring_.bytes.size()], size);
    std::ignore = ring_.reader.PublishRead(read + size, ring_.writer);
  }
}

bool Inbox::Sleep(absl::Time deadline, int other) {
  std::vector<pollfd> fds = {{doorbell_.get(), POLLIN}, {other, POLLIN}};
  if (ring_.writer.written() == ring_.reader.read()) net::PollUntil(fds, deadline);
  ring_.reader.EndSleep();
  if (eventfd_t rings = 0; fds[0].revents != 0) eventfd_read(doorbell_.get(), &rings);
  return fds[1].revents != 0;
}

void Inbox::Wake() {
  if (ring_.reader.ClaimWakeUp()) eventfd_write(doorbell_.get(), 1);
}

}  // namespace stayline::baby
