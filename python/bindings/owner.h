// The lifetime of the objects that Python can close while another of its threads uses them.

#ifndef STAYLINE_PYTHON_BINDINGS_OWNER_H_
#define STAYLINE_PYTHON_BINDINGS_OWNER_H_

#include <memory>
#include <utility>

#include "base/status.h"
#include "python/bindings/calls.h"
#include "python/bindings/per_process.h"

namespace stayline::python {

// What Python holds of a group or a Manager. A call takes a reference of its own, so another thread
// may close the object meanwhile. The GIL guards it.
template <typename T>
class Owner {
 public:
  // `give_up` ends all waits in `object`.
  Owner(const char* noun, std::shared_ptr<T> object, GiveUp give_up)
      : noun_(noun), object_(LeakInForks(std::move(object))), give_up_(std::move(give_up)) {}

  std::shared_ptr<T> get() const {
    if (object_ == nullptr) Check(Error(kBadArgument, "this ", noun_, " has been shut down"));
    if (forks_ != Forks()) {
      Check(Error(kBadArgument, "this ", noun_, " belongs to the parent of this forked process"));
    }
    return object_;
  }

  const GiveUp& give_up() const { return give_up_; }

  // Returns what `call` does with the object, or raises.
  template <typename Call>
  auto Await(const Call& call) const {
    return Check(Blocking(give_up_, [&, object = get()] { return call(*object); }));
  }

  void Close() {
    std::shared_ptr<T> object = std::move(object_);
    if (forks_ != Forks()) return;
    Unlocked([&] {
      if (object.use_count() > 1) give_up_();
      object.reset();
    });
  }

 private:
  const char* noun_;
  std::shared_ptr<T> object_;
  GiveUp give_up_;
  int forks_ = Forks();
};

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_OWNER_H_
