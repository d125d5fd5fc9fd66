// Ranks that are threads, each on the double's device of its number.

#ifndef STAYLINE_TESTS_NCCL_ON_GPUS_H_
#define STAYLINE_TESTS_NCCL_ON_GPUS_H_

#include <future>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "stayline/stayline.h"
#include "tests/double/control.h"
#include "tests/support/groups.h"
#include "tests/support/mirror.h"

namespace stayline::test {

inline Groups NcclGroups(int size, absl::Duration abort_timeout = kPatience) {
  Groups groups(0, Wiring::kMixed);
  for (int rank = 0; rank < size; ++rank) {
    groups.ranks.push_back(MakeGroup(Base::kWrapper, {.kind = BackendKind::kNccl,
                                                      .network = NetworkOf(Wiring::kMixed, rank),
                                                      .device_ids = {rank},
                                                      .abort_timeout = abort_timeout}));
  }
  return groups;
}

// An all-reduce of ones.
struct Sum {
  struct Options {
    std::optional<absl::Duration> timeout = {};
    std::shared_ptr<void> keep_alive = nullptr;
    bool stream_ordered = false;
    void* stream = nullptr;
  };

  explicit Sum(ProcessGroup& group) : Sum(group, {}) {}
  Sum(ProcessGroup& group, Options options)
      : mirror(Buffer::Of(values), nullptr, group.nccl_gpu().value_or(0)) {
    Buffer buffer = mirror.twin();
    buffer.stream = options.stream;
    Operation operation = Operation::AllReduce(buffer);
    operation.timeout = options.timeout;
    operation.keep_alive = std::move(options.keep_alive);
    operation.stream_ordered = options.stream_ordered;
    work = group.Submit(std::move(operation));
  }

  std::vector<int> values = std::vector<int>(1000, 1);
  Mirror mirror;
  Work work;
};

inline void ExpectSums(const Groups& groups) {
  groups.Run([](ProcessGroup& group, int /*rank*/) {
    const Sum sum(group);
    ASSERT_OK(sum.work.Wait());
    sum.mirror.Download();
    EXPECT_THAT(sum.values, testing::Each(group.size()));
  });
}

// A stream on which nothing runs until Open.
class BusyStream {
 public:
  explicit BusyStream(int gpu) : stream_(Must(Must(Gpu::Open(gpu))->NewStream())) {
    EXPECT_OK(Must(Gpu::Open(gpu))
                  ->Notify([open = opened_.get_future().share()] { open.wait(); }, get()));
  }

  void* get() const { return stream_.get(); }
  void Open() { opened_.set_value(); }

 private:
  const Gpu::Stream stream_;
  std::promise<void> opened_;
};

class OnTheDouble : public testing::Test {
 protected:
  ~OnTheDouble() override { gpu_double::Clear(); }
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_NCCL_ON_GPUS_H_
