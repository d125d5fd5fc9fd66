// One operation on all ranks of a group: its inputs, and what a serial program makes of them.

#ifndef STAYLINE_TESTS_CONFORMANCE_SCENARIO_H_
#define STAYLINE_TESTS_CONFORMANCE_SCENARIO_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/bytes.h"
#include "stayline/operation.h"
#include "tests/support/reference.h"

namespace stayline::test {

// The reference has its own, so that it does not lean on the library's IsReduction.
inline bool Reduces(OpKind kind) {
  return kind == OpKind::kAllReduce || kind == OpKind::kReduce || kind == OpKind::kReduceScatter;
}

// Sums are of float32, whose bits show the order of the additions. Moves are of an awkward size.
inline Buffer TypeFor(OpKind kind) {
  return Reduces(kind) || kind == OpKind::kBatch ? Buffer{.dtype = DType::kFloat32}
                                                 : Buffer{.dtype = DType::kRaw, .raw_size = 3};
}

// How a buffer for each rank is passed.
enum class Layout : uint8_t {
  kSingle,      // One buffer in equal parts.
  kList,        // Separate buffers of one size.
  kSplit,       // One buffer with counts, some of them 0.
  kUnevenList,  // Separate buffers with those counts.
};

struct Case {
  const char* name;
  OpKind kind;
  Layout layout = Layout::kSingle;
};

inline constexpr auto kCases = std::to_array<Case>({
    {"AllReduce", OpKind::kAllReduce},
    {"Reduce", OpKind::kReduce},
    {"ReduceScatter", OpKind::kReduceScatter},
    {"ReduceScatterList", OpKind::kReduceScatter, Layout::kList},
    {"ReduceScatterUneven", OpKind::kReduceScatter, Layout::kSplit},
    {"Broadcast", OpKind::kBroadcast},
    {"AllGather", OpKind::kAllGather},
    {"AllGatherUneven", OpKind::kAllGather, Layout::kSplit},
    {"AllGatherUnevenList", OpKind::kAllGather, Layout::kUnevenList},
    {"Gather", OpKind::kGather},
    {"GatherUnevenList", OpKind::kGather, Layout::kUnevenList},
    {"Scatter", OpKind::kScatter},
    {"ScatterUnevenList", OpKind::kScatter, Layout::kUnevenList},
    {"AllToAll", OpKind::kAllToAll},
    {"AllToAllUneven", OpKind::kAllToAll, Layout::kSplit},
    {"AllToAllUnevenList", OpKind::kAllToAll, Layout::kUnevenList},
    {"Barrier", OpKind::kBarrier},
    {"SendRecv", OpKind::kSend},
    {"Batch", OpKind::kBatch},
});

struct Setting {
  // kSend stands for each rank sending to the next and receiving from the one before, and kBatch
  // for a batch of several kinds.
  OpKind kind;
  Layout layout = Layout::kSingle;
  int size = 1;
  size_t count = 0;  // In a buffer, or in an average part of one.
  Buffer type = {};
  ReduceOp op = ReduceOp::kSum;
  bool in_place = false;
  bool coarse = false;  // As in Tensor::Random.
};

class Scenario {
 public:
  explicit Scenario(const Setting& setting);

  // One rank's memory for one run.
  class Attempt {
   public:
    // More than one only for kSend.
    std::vector<Operation> operations;

    // Has the operations use other memory: `move` is given each region, and returns its new place.
    // Copy them back before IsRight.
    void Relocate(const std::function<Buffer(MutableBytes)>& move);

    // Whether the outputs are right, and all else is as it was.
    bool IsRight() const;

   private:
    friend class Scenario;
    struct Region {
      Tensor actual;
      std::vector<std::byte> expected;
    };
    std::vector<Region> regions_;
  };

  Attempt Prepare(int rank) const;

 private:
  // The elements that go from one rank to another.
  size_t CountOf(int from, int to) const;
  std::vector<const Tensor*> InputsOf(int rank) const;
  std::vector<const Tensor*> OutputsOf(int rank) const;
  std::vector<Buffer> LayOut(const std::vector<const Tensor*>& parts, Attempt& attempt,
                             bool fill) const;
  PerRank Pass(const std::vector<Buffer>& parts) const;

  Setting setting_;
  int root_;
  std::vector<std::vector<Tensor>> data_;  // By sender; and by receiver, if each gets its own.
  std::vector<Tensor> reduced_;            // By receiver, likewise.
  std::vector<Scenario> members_;          // Of a batch.
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_CONFORMANCE_SCENARIO_H_
