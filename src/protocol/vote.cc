#include "protocol/vote.h"

#include <algorithm>
#include <string>

#include "base/status.h"
#include "base/text.h"

namespace stayline::protocol {
namespace {

const char* Describe(StepKind kind) {
  switch (kind) {
    case StepKind::kTrain:
      return "trains";
    case StepKind::kReadOnly:
      return "takes a read-only step";
    case StepKind::kFinish:
      return "finishes";
  }
  return "takes an unknown kind of step";
}

absl::Status CheckSameStep(const std::vector<Member>& members, std::span<const Ballot> ballots) {
  for (size_t rank = 1; rank < ballots.size(); ++rank) {
    const std::string& first = members[0].name.text;
    const std::string& other = members[rank].name.text;
    if (ballots[rank].version != ballots[0].version) {
      return Error(kRanksDisagree, first, " and ", other, " are at different versions");
    }
    if (ballots[rank].kind != ballots[0].kind) {
      return Error(kRanksDisagree, first, " ", Describe(ballots[0].kind), " while ", other, " ",
                   Describe(ballots[rank].kind));
    }
    if (ballots[rank].label != ballots[0].label) {
      return Error(kRanksDisagree, first, " and ", other,
                   ballots[0].kind == StepKind::kTrain ? " have shares of different deals"
                                                       : " take different read-only steps");
    }
  }
  return absl::OkStatus();
}

}  // namespace

Verdict Count(const std::vector<Member>& members, std::span<const Ballot> ballots) {
  std::vector<std::string> vetoers;
  std::vector<std::string> failed;
  for (size_t rank = 0; rank < ballots.size(); ++rank) {
    if (ballots[rank].choice == Choice::kYes) continue;
    (ballots[rank].choice == Choice::kVeto ? vetoers : failed).push_back(members[rank].name.text);
  }

  Verdict verdict = {
      .counted = true,
      .vetoed = !vetoers.empty(),
      .somebody_trains = std::ranges::count(ballots, StepKind::kTrain, &Ballot::kind) > 0};
  StepOutcome& outcome = verdict.outcome;
  outcome.reason = CheckSameStep(members, ballots);
  if (!vetoers.empty()) outcome.reason.Update(Error(kAborted, "vetoed by ", JoinNames(vetoers)));
  if (!failed.empty()) outcome.reason.Update(Error(kAborted, "failed on ", JoinNames(failed)));
  if (!outcome.reason.ok()) return verdict;

  verdict.diverged =
      std::ranges::count(ballots, 0U, &Ballot::digest) == 0 &&
      std::ranges::count(ballots, ballots[0].digest, &Ballot::digest) < std::ssize(ballots);
  if (verdict.diverged) {
    outcome.reason = Error(kRanksDisagree, "the state audit found that the members differ");
    return verdict;
  }

  outcome.committed = true;
  verdict.quorum_ends = std::ranges::any_of(ballots, &Ballot::wants_change);
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    if (ballots[rank].samples <= 0) continue;
    outcome.contributors.push_back({.rank = Rank(rank), .samples = ballots[rank].samples});
    outcome.samples += ballots[rank].samples;
  }
  return verdict;
}

}  // namespace stayline::protocol
