// Tests that run the same on a GPU and on the double. NCCL wants a process for each rank, so such a
// test starts its own program again for each, to run just that test as that rank.

#ifndef STAYLINE_TESTS_GPU_RANKS_H_
#define STAYLINE_TESTS_GPU_RANKS_H_

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "device/gpu.h"
#include "stayline/stayline.h"
#include "tests/support/groups.h"
#include "tests/support/process.h"

namespace stayline::test {

struct Flavor {
  const char* name;
  Base base;
  BackendKind backend;

  bool nccl() const { return backend == BackendKind::kNccl; }
};

inline auto AllFlavors() {
  return testing::Values(Flavor{"Nccl", Base::kWrapper, BackendKind::kNccl},
                         Flavor{"BabyNccl", Base::kBaby, BackendKind::kNccl},
                         Flavor{"Host", Base::kWrapper, BackendKind::kHost},
                         Flavor{"BabyHost", Base::kBaby, BackendKind::kHost});
}

inline std::string NameOfFlavor(const testing::TestParamInfo<Flavor>& info) {
  return info.param.name;
}

// What lets NCCL put several ranks on one GPU, over loopback. It takes them for different hosts.
Variables SharingOneGpu();

// One rank's group, on GPU 0, in that rank's process.
class RankContext {
 public:
  RankContext(const Flavor& flavor, int rank, int size, const std::string& folder);

  int rank() const { return rank_; }
  ProcessGroup& group() const { return *group_; }
  Gpu& gpu() const { return *Must(Gpu::Open(0)); }

  // Among the first `size` ranks; by default all. Returns whether this is one of them.
  bool Configure(int size = 0);
  // A barrier on a group of its own.
  void Meet() const;

  // Memory for a test's buffers. On a Baby group it is the shared kind if `shared`.
  Gpu::Memory Allocate(size_t bytes, bool shared) const;

 private:
  const int rank_;
  const std::shared_ptr<ProcessGroup> group_;
  const std::shared_ptr<ProcessGroup> side_;
  std::vector<std::string> handles_;
  int rounds_ = 0;
};

// Runs `program` on three configured ranks. At most once in a test.
void OnEachRank(const Flavor& flavor, const std::function<void(RankContext&)>& program,
                const Variables& variables = {});

// A stream on which nothing runs until Open.
class Gate {
 public:
  explicit Gate(Gpu& gpu);
  ~Gate();

  void* stream() const { return stream_.get(); }
  void Open();

 private:
  Gpu& gpu_;
  const Gpu::Stream stream_;
  std::promise<void> opened_;
  std::shared_future<void> open_ = opened_.get_future().share();
};

// What no process holds of the GPU's memory.
size_t FreeBytes(Gpu& gpu);

}  // namespace stayline::test

#define SKIP_WITHOUT_GPU() \
  if (const absl::Status found = Gpu::CheckDriver(); !found.ok()) GTEST_SKIP() << found.message()

#endif  // STAYLINE_TESTS_GPU_RANKS_H_
