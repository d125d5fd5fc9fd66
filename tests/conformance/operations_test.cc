// Every operation on every variant, against a serial reference.

#include <atomic>
#include <latch>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "tests/conformance/scenario.h"
#include "tests/conformance/team.h"

namespace stayline::test {
namespace {

using enum OpKind;
using testing::AnyOf;

class Operations : public testing::TestWithParam<std::tuple<Case, Variant>> {
 protected:
  Scenario Make(int size, size_t count, bool in_place = false) const {
    return Scenario(
        {case_.kind, case_.layout, size, count, TypeFor(case_.kind), ReduceOp::kSum, in_place});
  }

  // Enough to take several rounds and to fill the channels.
  size_t Large(int size) const {
    const bool one_buffer =
        case_.kind == kAllReduce || case_.kind == kReduce || case_.kind == kBroadcast;
    return one_buffer ? 300'007 : (400'000 / size) + 1;
  }

  const Case case_ = std::get<0>(GetParam());
  const Variant variant_ = std::get<1>(GetParam());
};

// The same parameters, less the variant that has no peers to lose.
class Failures : public Operations {};

std::string NameOf(const testing::TestParamInfo<Operations::ParamType>& info) {
  return absl::StrCat(std::get<0>(info.param).name, "_", Name(std::get<1>(info.param)));
}

INSTANTIATE_TEST_SUITE_P(, Operations,
                         testing::Combine(testing::ValuesIn(kCases),
                                          testing::ValuesIn(AllVariants())),
                         NameOf);
INSTANTIATE_TEST_SUITE_P(, Failures,
                         testing::Combine(testing::ValuesIn(kCases),
                                          testing::ValuesIn(kPluralVariants)),
                         NameOf);

std::vector<Work> Start(ProcessGroup& group, Scenario::Attempt& attempt, bool blocking = false) {
  std::vector<Work> works;
  for (Operation& operation : attempt.operations) {
    operation.blocking = blocking;
    works.push_back(group.Submit(operation));
    if (blocking) works.back().Wait().IgnoreError();
  }
  return works;
}

absl::Status Finish(const Team& team, ProcessGroup& group, const std::vector<Work>& works) {
  absl::Status result;
  for (const Work& work : works) result.Update(team.Result(group, work));
  return result;
}

// Runs `scenarios` one by one and blocking, or all in flight at once.
void ExpectRight(Team& team, const std::vector<Scenario>& scenarios, bool blocking) {
  EXPECT_TRUE(team.Run([&](ProcessGroup& group, int rank) {
    std::vector<Scenario::Attempt> attempts;
    std::vector<std::vector<Work>> works;
    for (const Scenario& scenario : scenarios) {
      works.push_back(Start(group, attempts.emplace_back(scenario.Prepare(rank)), blocking));
    }
    for (size_t i = 0; i < attempts.size(); ++i) {
      EXPECT_OK(Finish(team, group, works[i]));
      EXPECT_TRUE(attempts[i].IsRight()) << "rank " << rank << ", scenario " << i;
    }
  }));
}

TEST_P(Operations, MatchTheReference) {
  for (int size = 1; size <= (variant_ == Variant::kDummy ? 1 : 8); ++size) {
    std::vector<Scenario> small;
    for (const size_t count : {0, 1, 2, 7, 1021, 8193}) {
      for (const bool in_place : {false, true}) small.push_back(Make(size, count, in_place));
    }
    const std::vector<Scenario> large = {Make(size, Large(size)), Make(size, Large(size), true)};
    for (const Wiring wiring : kWirings) {
      // The other variants come down to the same backend, so for them the wirings take turns.
      if (variant_ != Variant::kWrapper && wiring != kWirings.at(size % 3)) continue;
      SCOPED_TRACE(absl::StrCat(size, " ranks, ", Name(wiring)));
      Team team(variant_, size, wiring);
      ExpectRight(team, small, true);
      ExpectRight(team, small, false);
      ExpectRight(team, large, size % 2 == 0);
    }
  }
}

TEST_P(Failures, FailAtAnAbortAndWorkAgainAfterIt) {
  const std::vector<Scenario> scenarios = {Make(3, 1000)};
  for (const Wiring wiring : kWirings) {
    Team team(variant_, 3, wiring);
    EXPECT_FALSE(team.Run([&](ProcessGroup& group, int rank) {
      Scenario::Attempt attempt = scenarios[0].Prepare(rank);
      // The operation cannot end before the abort, as no other rank begins it before aborting.
      if (rank != 0) group.Abort("enough");
      const std::vector<Work> works = Start(group, attempt);
      if (rank == 0) group.Abort("enough");
      const absl::Status result = Finish(team, group, works);
      EXPECT_THAT(result, AnyOf(Fails(kAborted, "enough"),
                                Fails(rank == 0 ? kPeerLost : kAborted, "lost")));
    }));
    ExpectRight(team, scenarios, true);
  }
}

// Rank 2 begins the operation and dies while rank 1 has yet to come. So the others get its first
// bytes and never its last, unless it had very little to say.
TEST_P(Failures, NeverGiveWrongDataWhenAPeerIsLostInTheMiddle) {
  const std::vector<Scenario> scenarios = {Make(3, Large(1))};
  for (const Wiring wiring : kWirings) {
    Team team(variant_, 3, wiring);
    std::latch lost(1);
    std::atomic<int> failures = 0;
    EXPECT_FALSE(team.Run([&](ProcessGroup& group, int rank) {
      Scenario::Attempt attempt = scenarios[0].Prepare(rank);
      if (rank == 1) lost.wait();
      const std::vector<Work> works = Start(group, attempt);
      if (rank == 2) {
        Eventually("the operation to begin",
                   [&] { return absl::StrContains(group.FlightRecord(), "still running"); });
        group.Abort("died");
      }
      const absl::Status result = Finish(team, group, works);
      if (rank == 2) lost.count_down();
      if (result.ok()) {
        EXPECT_TRUE(attempt.IsRight());
        EXPECT_EQ(team.Result(group, group.Submit(Operation::Barrier())).code(), kPeerLost);
      } else {
        EXPECT_THAT(result, rank == 2 ? Fails(kAborted, "died") : Fails(kPeerLost, "lost rank"));
        ++failures;
      }
    }));
    // A rank that needs nothing from the lost one may get through.
    const bool even = case_.layout == Layout::kSingle;
    EXPECT_GT(failures, even && (case_.kind == kAllReduce || case_.kind == kAllToAll) ? 2 : 0);
    ExpectRight(team, scenarios, false);
  }
}

class Reductions : public Operations {};

INSTANTIATE_TEST_SUITE_P(, Reductions,
                         testing::Combine(testing::Values(kCases[0], kCases[1], kCases[2]),
                                          testing::ValuesIn(AllVariants())),
                         NameOf);

TEST_P(Reductions, TakeEveryTypeAndOperatorOrSayUnsupported) {
  const int size = variant_ == Variant::kDummy ? 1 : 3;
  Team team(variant_, size, Wiring::kSharedMemory);
  for (const Reduction& reduction : AllReductions()) {
    SCOPED_TRACE(absl::StrCat(Name(reduction.op), " of ", Name(reduction.dtype)));
    const Buffer type = {.dtype = reduction.dtype};
    const auto make = [&](size_t count) {
      return Scenario({case_.kind, case_.layout, size, count, type, reduction.op});
    };
    if (reduction.supported) {
      ExpectRight(team, {make(37), make((33'000 / type.element_size()) + 1)}, true);
      continue;
    }
    const Scenario meaningless = make(5);
    EXPECT_TRUE(team.Run([&](ProcessGroup& group, int rank) {
      EXPECT_THAT(group.Run(meaningless.Prepare(rank).operations[0]),
                  Fails(kUnsupported, "has no meaning"));
      EXPECT_OK(group.Barrier());
    }));
  }
}

}  // namespace
}  // namespace stayline::test
