// Messages one way between two processes, through a ring in memory that they share. Neither end
// ever waits for the other.

#ifndef STAYLINE_WRAPPERS_BABY_MAILBOX_H_
#define STAYLINE_WRAPPERS_BABY_MAILBOX_H_

#include <array>
#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"

#include "base/fd.h"
#include "base/ring_end.h"

namespace stayline::baby {

// All zeros when new.
struct Ring {
  RingEnd writer;  // It never sleeps.
  RingEnd reader;
  std::array<char, size_t{32} << 10> bytes;
};

// For one thread at a time. `doorbell` is an eventfd; it and `ring` outlive both ends.
class Outbox {
 public:
  Outbox(Ring& ring, const Fd& doorbell) : ring_(ring), doorbell_(doorbell) {}

  // What does not fit into the ring waits for a Flush.
  void Post(const google::protobuf::MessageLite& message);
  // Returns whether all has gone out.
  bool Flush();

 private:
  Ring& ring_;
  const Fd& doorbell_;
  std::string unsent_;
};

// For one thread, except for Wake.
class Inbox {
 public:
  Inbox(Ring& ring, const Fd& doorbell) : ring_(ring), doorbell_(doorbell) {}

  // Returns whether a whole message had come.
  absl::StatusOr<bool> Take(google::protobuf::MessageLite& message);

  // To sleep: call Doze, look for anything that a Wake would be about, and call Sleep. That returns
  // at a message, a Wake or `deadline`; or, with true, when `other` can be read.
  void Doze() { ring_.reader.BeginSleep(); }
  bool Sleep(absl::Time deadline, int other = -1);
  void Wake();

 private:
  Ring& ring_;
  const Fd& doorbell_;
  std::string received_;
  size_t taken_ = 0;  // Of `received_`.
};

}  // namespace stayline::baby

#endif  // STAYLINE_WRAPPERS_BABY_MAILBOX_H_
