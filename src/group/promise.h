// The backends' side of stayline/work.h. Thread-safe.

#ifndef STAYLINE_GROUP_PROMISE_H_
#define STAYLINE_GROUP_PROMISE_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"

#include "stayline/work.h"

namespace stayline {

// The producing end of a Work. Copies refer to the same one.
class Promise {
 public:
  Promise();

  Work work() const { return Work(state_); }

  // Wakes the waiters and runs the callbacks. Call it once, with no lock held.
  void Complete(const absl::Status& result) const;

  // Says that the operation is on a GPU's stream, and how to make another wait for it. Until this
  // or Complete is called, Work::WaitOnStream blocks.
  void Launch(std::function<absl::Status(void* stream)> order) const;

  // Work::WaitOnStream, announcing no StreamWait.
  static absl::Status Order(const Work& work, void* stream);
  // A step looks at this Work's result anyway, so there is to be no StreamWait for it.
  static void MarkVotedOn(const Work& work);

  // Work::Wait, but it also waits for the callbacks that completion set off.
  static absl::Status WaitWithCallbacks(const Work& work);

 private:
  std::shared_ptr<Work::State> state_;
};

// Announced to the process, through a Subscription, when WaitOnStream has returned before the end
// of an operation: the program may be using an output that turns out to be garbage.
struct StreamWait {
  Work work;
};

// A Work that ends when all of `works` have, with the first error among them.
Work All(const std::vector<Work>& works);

// The same Work, with what `change` makes of its result.
Work Map(const Work& work, absl::Status (*change)(const absl::Status&));

}  // namespace stayline

#endif  // STAYLINE_GROUP_PROMISE_H_
