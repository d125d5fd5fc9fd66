// Ranks that disagree, and operations that make no sense.

#include <latch>

#include "tests/conformance/team.h"

namespace stayline::test {
namespace {

class Mistakes : public testing::TestWithParam<Variant> {
 protected:
  // `make` gives each of three ranks its operation, on a buffer of a million floats.
  void ExpectDisagreement(const std::string& message,
                          const std::function<Operation(Buffer, int)>& make) {
    for (const Wiring wiring : kWirings) {
      Team team(GetParam(), 3, wiring);
      std::latch all_have_heard(3);
      EXPECT_FALSE(team.Run([&](ProcessGroup& group, int rank) {
        std::vector<float> memory(1'000'000, 1);
        const absl::Status result =
            team.Result(group, group.Submit(make(Buffer::Of(memory), rank)));
        EXPECT_THAT(result, Fails(kRanksDisagree, message))
            << "on rank " << rank << ", " << Name(wiring);
        EXPECT_EQ(std::ranges::count(memory, 1), memory.size());
        all_have_heard.arrive_and_wait();
      }));
      EXPECT_TRUE(team.Run([](ProcessGroup& group, int) { EXPECT_OK(group.Barrier()); }));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, Mistakes, testing::ValuesIn(kPluralVariants),
                         [](const auto& variant) { return Name(variant.param); });

TEST_P(Mistakes, DifferentOperations) {
  ExpectDisagreement("has barrier", [](Buffer buffer, int rank) {
    return rank == 2 ? Operation::Barrier() : Operation::AllReduce(buffer);
  });
}

// One of the counts would take the small algorithm, and the other the large one.
TEST_P(Mistakes, DifferentCounts) {
  ExpectDisagreement("disagree on the count", [](Buffer buffer, int rank) {
    return Operation::AllReduce(rank == 1 ? buffer.Slice(0, 2) : buffer);
  });
}

TEST_P(Mistakes, DifferentTypes) {
  ExpectDisagreement("has int32", [](Buffer buffer, int rank) {
    if (rank == 0) buffer.dtype = DType::kInt32;
    return Operation::Broadcast(buffer, Rank(0));
  });
  ExpectDisagreement("has 2-byte raw", [](Buffer buffer, int rank) {
    return Operation::Broadcast({buffer.data, 10, DType::kRaw, rank == 1 ? 2U : 3U}, Rank(0));
  });
}

TEST_P(Mistakes, DifferentOperators) {
  ExpectDisagreement("has AVG", [](Buffer buffer, int rank) {
    return Operation::AllReduce(buffer, rank == 2 ? ReduceOp::kAvg : ReduceOp::kSum);
  });
}

TEST_P(Mistakes, OnlySomeQuantise) {
  ExpectDisagreement("disagree on quantisation", [](Buffer buffer, int rank) {
    return rank == 1 ? Operation::QuantizedAllReduce(buffer) : Operation::AllReduce(buffer);
  });
}

TEST_P(Mistakes, DifferentRoots) {
  ExpectDisagreement("disagree on the root", [](Buffer buffer, int rank) {
    return Operation::Reduce(buffer, Rank(rank / 2));
  });
}

TEST_P(Mistakes, DifferentSplitsOfOneTotal) {
  ExpectDisagreement("the count for each rank", [](Buffer buffer, int rank) {
    const std::vector<size_t> counts =
        rank == 0 ? std::vector<size_t>{2, 1, 3} : std::vector<size_t>{2, 2, 2};
    return Operation::AllGather(buffer.Slice(100, 2), {buffer.Slice(0, 6), counts});
  });
}

TEST_P(Mistakes, ACountThatOnlyOnePairKnows) {
  ExpectDisagreement("sends 5 to rank 1", [](Buffer buffer, int rank) {
    const std::vector<size_t> sends = {4, rank == 2 ? 5U : 4U, 4};
    return Operation::AllToAll({buffer.Slice(0, 8 + sends[1]), sends}, buffer.Slice(100, 12));
  });
  ExpectDisagreement("which expects 4", [](Buffer buffer, int rank) {
    return Operation::Gather(buffer.Slice(100, rank == 2 ? 0 : 4), buffer.Slice(0, 12), Rank(0));
  });
}

TEST_P(Mistakes, AMalformedOperationIsRefusedAndTheGroupGoesOn) {
  EXPECT_TRUE(Team(GetParam(), 2, Wiring::kSharedMemory).Run([](ProcessGroup& group, int rank) {
    std::vector<float> memory(100);
    const auto at = [&](size_t offset, size_t count) {
      return Buffer::Of(memory).Slice(offset, count);
    };
    const auto refused = [&](const Operation& operation, const char* message,
                             absl::StatusCode code = kBadArgument) {
      EXPECT_THAT(group.Run(operation), Fails(code, message));
    };
    refused(Operation::AllReduce({.count = 1}), "null pointer");
    refused(Operation::AllReduce(at(0, 4), at(10, 5)), "has 4 elements, and its own output 5");
    refused(Operation::AllReduce(at(0, 4), at(2, 4)), "overlaps");
    refused(Operation::AllReduce(at(0, 4), {&memory[10], 4, DType::kInt32}),
            "mix float32 and int32");
    refused(Operation::AllReduce(at(0, 0), Buffer::OnGpu<float>(1, nullptr, 0)),
            "on the host and on GPU 1");
    refused(Operation::QuantizedAllReduce(at(0, 4), ReduceOp::kMax), "a MAX of float32",
            kUnsupported);
    refused(Operation::QuantizedAllReduce({memory.data(), 4, DType::kInt32}), "a SUM of int32",
            kUnsupported);
    refused({.quantized = true}, "only an all-reduce can be quantised", kUnsupported);
    refused(Operation::Broadcast(at(0, 4), Rank(2)), "no rank 2 in a group of 2");
    refused(Operation::AllGather(at(0, 2), at(10, 5)), "do not divide among 2 ranks");
    refused(Operation::AllGather(at(2 - (2 * rank), 2), at(0, 4)), "overlaps");
    refused(Operation::AllGather(at(0, 2), std::vector{at(10, 2), at(11, 2)}), "overlaps");
    refused(Operation::ReduceScatter(std::vector(3, at(0, 2)), at(10, 2)), "3 inputs for 2 ranks");
    refused(Operation::AllToAll({at(0, 4), {1, 2}}, at(10, 4)), "counts that add up to its 4");
    refused(Operation::AllToAll({at(0, 4), {5, ~size_t{0}}}, at(10, 4)),
            "counts that add up to its 4");
    refused(Operation::Send(at(0, 1), Rank(rank)), "this rank itself");
    refused(Operation::Batch({Operation::Barrier(), Operation::Batch({})}), "do not nest");
    refused(
        Operation::Batch({Operation::Barrier(), Operation::AllReduce(at(0, 1), ReduceOp::kBitXor)}),
        "XOR of float32", kUnsupported);
    EXPECT_EQ(group.FlightRecord(), "");
    EXPECT_OK(group.Run(Operation::Batch({})));
    EXPECT_OK(group.Barrier());
  }));
}

}  // namespace
}  // namespace stayline::test
