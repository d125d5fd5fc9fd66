// What a replica checks for itself, whatever a lighthouse tells it; and the vote.

#include "protocol/member_rules.h"

#include "tests/support/matchers.h"

namespace stayline::protocol {
namespace {

using test::Fails;

constexpr Version kOwn = {Step(5), {1, 1}};

Offer OfferOf(uint64_t sequence, Version version, bool holds) {
  const std::vector<Member> members = {{.name = {"a"}, .shards = {{}}, .holds = holds},
                                       {.name = {"b"}, .shards = {{}}, .holds = true}};
  return {sequence,
          std::make_shared<Quorum>(Quorum{.id = {9, 9}, .version = version, .members = members})};
}

MemberRules Asking() {
  MemberRules rules({.replica = {"a"}, .standing = {.version = kOwn}});
  rules.Ask({});
  return rules;
}

TEST(MemberRules, TakesOnlyAnOfferForItsLatestRequest) {
  MemberRules rules = Asking();
  rules.Ask({});
  rules.OnMessage(OfferOf(1, kOwn, true));
  EXPECT_FALSE(rules.slot().has_value());
  rules.OnMessage(OfferOf(2, kOwn, true));
  EXPECT_TRUE(rules.slot().has_value());
}

TEST(MemberRules, NeverHealsBackwardsNorPassesForAHolder) {
  for (const Offer& offer :
       {OfferOf(1, {Step(4), {2, 2}}, false), OfferOf(1, {Step(5), {2, 2}}, true)}) {
    MemberRules rules = Asking();
    const std::vector<Upward> replies = rules.OnMessage(offer);
    EXPECT_FALSE(rules.slot().has_value());
    ASSERT_EQ(replies.size(), 1);
    EXPECT_EQ(std::get<Ready>(replies[0]).sequence, 2);
  }
}

TEST(MemberRules, IgnoresTheRevocationOfAnotherQuorum) {
  MemberRules rules = Asking();
  rules.OnMessage(OfferOf(1, kOwn, true));
  rules.OnMessage(Revoked{{9, 8}, "stale"});
  EXPECT_OK(rules.CheckSlot({}));
}

TEST(MemberRules, TheVersionMovesOnlyWhenATrainingStepCommits) {
  MemberRules rules = Asking();
  rules.OnMessage(OfferOf(1, kOwn, true));
  const auto vote = [&](StepKind kind, Choice other) {
    const Intent intent = {.kind = kind};
    const auto ballot = [&](Choice choice) {
      return rules.Vote(intent, {.choice = choice, .scope = AuditScope::kWhole});
    };
    rules.OnBallots(std::vector{ballot(Choice::kYes), ballot(other)});
    return *rules.version();
  };
  EXPECT_EQ(vote(StepKind::kTrain, Choice::kVeto), kOwn);
  EXPECT_EQ(vote(StepKind::kReadOnly, Choice::kYes), kOwn);
  EXPECT_EQ(vote(StepKind::kFinish, Choice::kYes), kOwn);
  EXPECT_EQ(vote(StepKind::kTrain, Choice::kYes), (Version{Step(6), {9, 9}}));
}

Verdict CountWith(const Ballot& third) {
  const std::vector<Member> members = {{.name = {"a"}}, {.name = {"b"}}, {.name = {"c"}}};
  return Count(members, std::vector{Ballot{.samples = 3, .choice = Choice::kYes},
                                    Ballot{.samples = 0, .choice = Choice::kYes}, third});
}

TEST(Vote, CommitsAndCountsTheSamples) {
  const Verdict verdict = CountWith({.samples = 4, .choice = Choice::kYes});
  EXPECT_TRUE(verdict.outcome.committed);
  EXPECT_FALSE(verdict.quorum_ends);
  EXPECT_EQ(verdict.outcome.samples, 7);
  EXPECT_THAT(verdict.outcome.contributors,
              testing::ElementsAre(Contribution{Rank(0), 3}, Contribution{Rank(2), 4}));
  EXPECT_TRUE(CountWith({.choice = Choice::kYes, .wants_change = 1}).quorum_ends);
}

TEST(Vote, OneDissenterStopsTheStepAndIsNamed) {
  const auto reason = [](const Ballot& third) {
    const Verdict verdict = CountWith(third);
    EXPECT_FALSE(verdict.outcome.committed);
    EXPECT_TRUE(verdict.quorum_ends);
    return verdict.outcome.reason;
  };
  EXPECT_THAT(reason({.choice = Choice::kVeto}), Fails(kAborted, "vetoed by c"));
  EXPECT_THAT(reason({.choice = Choice::kFailed}), Fails(kAborted, "failed on c"));
  EXPECT_THAT(reason({.version = {.committed_by = {.nonce = 1}}, .choice = Choice::kYes}),
              Fails(kRanksDisagree, "different versions"));
  EXPECT_THAT(reason({.kind = StepKind::kFinish, .choice = Choice::kYes}),
              Fails(kRanksDisagree, "a trains while c finishes"));
  EXPECT_THAT(reason({.label = 1, .choice = Choice::kYes}),
              Fails(kRanksDisagree, "a and c have shares of different assignments"));
  const std::vector<Ballot> readers = {{.kind = StepKind::kReadOnly},
                                       {.label = 1, .kind = StepKind::kReadOnly}};
  EXPECT_THAT(Count({{.name = {"a"}}, {.name = {"b"}}}, readers).outcome.reason,
              Fails(kRanksDisagree, "different read-only"));
}

}  // namespace
}  // namespace stayline::protocol
