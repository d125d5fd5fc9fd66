#ifndef STAYLINE_TESTS_SUPPORT_JOB_H_
#define STAYLINE_TESTS_SUPPORT_JOB_H_

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "stayline/stayline.h"
#include "tests/support/local_lighthouse.h"
#include "tests/support/matchers.h"
#include "tests/support/threads.h"

namespace stayline::test {

// Replicas named "0", "1" and so on, whose ranks are their numbers. The state of each is one
// number.
class Job {
 public:
  // The first quorum waits for `expected` replicas, if more than `count` are to be added.
  explicit Job(int count, const ManagerOptions& options = {}, int expected = 0,
               absl::Duration least_patience = absl::Hours(1))
      : lighthouse_(std::max(count, expected), least_patience) {
    for (int i = 0; i < count; ++i) Add(options);
  }

  Manager& Add(const ManagerOptions& options = {}, std::shared_ptr<ProcessGroup> group = nullptr) {
    const size_t index = managers_.size();
    Manager& manager =
        *managers_.emplace_back(lighthouse_.Join(std::to_string(index), options, std::move(group)));
    state.at(index) = static_cast<int>(100 + index);
    EXPECT_OK(manager.RegisterBuffer("state", Buffer::Of(&state.at(index), 1)));
    return manager;
  }

  void Kill(int index) { managers_[index].reset(); }
  Manager& operator[](int index) { return *managers_[index]; }
  LocalLighthouse& lighthouse() { return lighthouse_; }

  // Runs `program` on the first `count` replicas, by default all, at once.
  void Run(const std::function<void(Manager&, int)>& program, int count = -1) {
    InParallel(count < 0 ? static_cast<int>(managers_.size()) : count,
               [&](int i) { program(*managers_[i], i); });
  }

  std::array<int, 8> state = {};

 private:
  LocalLighthouse lighthouse_;
  std::vector<std::unique_ptr<Manager>> managers_;
};

// One step that does nothing.
inline void Pass(Manager& manager, int /*index*/ = 0) {
  ASSERT_OK(manager.StartStep());
  EXPECT_OK(Must(manager.Commit()).reason);
}

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_JOB_H_
