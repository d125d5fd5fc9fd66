#include "protocol/vote.h"

#include <algorithm>
#include <optional>
#include <string>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "protocol/audit.h"

namespace stayline::protocol {
namespace {

constexpr const char* kLastingPayload = "stayline/lasting";

const char* Describe(StepKind kind) {
  switch (kind) {
    case StepKind::kTrain:
      return "trains";
    case StepKind::kReadOnly:
      return "takes a read-only step";
    case StepKind::kFinish:
      return "finishes";
    case StepKind::kAudit:
      return "audits its state";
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
                   ballots[0].kind == StepKind::kTrain ? " have shares of different assignments"
                                                       : " take different read-only steps");
    }
  }
  return absl::OkStatus();
}

std::string NamesOf(const std::vector<Member>& members, const std::vector<Rank>& ranks) {
  std::vector<std::string> names;
  for (const Rank rank : ranks) names.push_back(members[rank].name.text);
  return JoinNames(names);
}

// For digests of the whole state that differ.
void CountDigests(const std::vector<Member>& members, std::span<const Ballot> ballots,
                  Verdict& verdict) {
  const std::optional<std::vector<Rank>> minority = Minority(ballots);
  if (!minority.has_value()) {
    verdict.finding = Verdict::Finding::kNoMajority;
    verdict.job_stops = true;
    verdict.outcome.reason = Error(kRanksDisagree, "the replicas' states differ, with no majority");
    return;
  }
  verdict.finding = Verdict::Finding::kDamage;
  verdict.audited = true;
  verdict.damaged = *minority;
  std::vector<Rank> again = AtFault(ballots, *minority);
  std::erase_if(again, [&](Rank rank) { return ballots[rank].damaged_before == 0; });
  verdict.job_stops = !again.empty();
  verdict.outcome.reason = verdict.job_stops
                               ? Error(kRanksDisagree, "the state of ", NamesOf(members, again),
                                       " differs from the others' again, after healing")
                               : Error(kCorrupt, "the state of ", NamesOf(members, *minority),
                                       " differs from the others', and will be healed");
}

void CountNonFinite(const std::vector<Member>& members, std::span<const Ballot> ballots,
                    Verdict& verdict) {
  std::vector<Rank> sources;
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    if (ballots[rank].gradient == GradientState::kOwnNotFinite) sources.emplace_back(rank);
  }
  verdict.finding = Verdict::Finding::kNotFinite;
  verdict.non_finite_tries =
      std::ranges::max(ballots, {}, &Ballot::non_finite_tries).non_finite_tries + 1;
  verdict.job_stops = verdict.non_finite_tries >= kMaxNonFiniteTries;
  verdict.outcome.reason =
      Error(kNotFinite, "the gradient",
            sources.empty() ? "" : absl::StrCat(" of ", NamesOf(members, sources)),
            " has a NaN or an infinity",
            verdict.job_stops ? absl::StrCat(", in ", verdict.non_finite_tries, " tries") : "");
}

// Whether it takes an audit to tell if the step's snapshots are sound.
bool CompareSnapshots(std::span<const Ballot> ballots, Verdict& verdict) {
  uint64_t digest = 0;
  bool complete = true;
  bool for_disk = false;
  for (const Ballot& ballot : ballots) {
    const SnapshotVote& vote = ballot.snapshot;
    for_disk |= vote.for_disk != 0;
    complete &= vote.digest != 0;
    if (digest == 0) digest = vote.digest;
    verdict.snapshots_differ |= vote.digest != 0 && vote.digest != digest;
  }
  verdict.snapshots_agree = complete && !verdict.snapshots_differ;
  return verdict.snapshots_differ || (for_disk && !complete);
}

// Sets the finding, if there is one.
void CheckForDamage(const std::vector<Member>& members, std::span<const Ballot> ballots,
                    Verdict& verdict) {
  const auto all_have = [&](auto field, auto value) {
    return std::ranges::count(ballots, value, field) == std::ssize(ballots);
  };
  const bool equal = all_have(&Ballot::digest, ballots[0].digest);
  const bool finite = all_have(&Ballot::gradient, GradientState::kFinite);
  const bool declined = std::ranges::count(ballots, AuditScope::kDeclined, &Ballot::scope) > 0;
  const bool in_doubt = CompareSnapshots(ballots, verdict);
  if (ballots.size() > 1 && !declined && !all_have(&Ballot::scope, AuditScope::kWhole)) {
    // A flipped bit in a weight may be why the gradient is not finite.
    if (equal && finite && !in_doubt && all_have(&Ballot::scope, AuditScope::kWindow)) return;
    verdict.finding = Verdict::Finding::kNeedsAudit;
    verdict.quorum_ends = false;
    return;
  }
  if (!equal) return CountDigests(members, ballots, verdict);
  verdict.audited = ballots[0].kind != StepKind::kReadOnly;
  if (!finite) CountNonFinite(members, ballots, verdict);
}

}  // namespace

absl::Status VetoFor(const absl::Status& error) {
  absl::Status veto = Error(kAborted, "vetoed: ", error.ok() ? "no reason given" : error.message());
  const absl::StatusCode code = error.code();
  if (!error.ok() && code != kAborted && code != kPeerLost && code != kDeadline) {
    veto.SetPayload(kLastingPayload, {});
  }
  return veto;
}

bool MayPass(const absl::Status& failure) {
  return !failure.GetPayload(kLastingPayload).has_value();
}

void Evidence::Merge(const Evidence& shard) {
  digest = Hash(BytesOf(shard.digest), digest);
  affordable_kib = std::min(affordable_kib, shard.affordable_kib);
  choice = std::max(choice, shard.choice);
  gradient = std::max(gradient, shard.gradient);
  scope = std::max(scope, shard.scope);
  compute_us = std::max(compute_us, shard.compute_us);
  snapshot.wish = std::max(snapshot.wish, shard.snapshot.wish);
  AddTally(shard.tally, tally);
}

void AddTally(std::span<const int64_t> part, std::vector<int64_t>& sum) {
  sum.resize(std::max(sum.size(), part.size()));
  for (size_t i = 0; i < part.size(); ++i) {
    sum[i] = static_cast<int64_t>(static_cast<uint64_t>(sum[i]) + static_cast<uint64_t>(part[i]));
  }
}

Verdict Count(const std::vector<Member>& members, std::span<const Ballot> ballots) {
  std::vector<std::string> vetoers;
  std::vector<std::string> failed;
  for (size_t rank = 0; rank < ballots.size(); ++rank) {
    if (ballots[rank].choice == Choice::kYes) continue;
    (ballots[rank].choice == Choice::kVeto ? vetoers : failed).push_back(members[rank].name.text);
  }

  Verdict verdict = {.counted = true,
                     .somebody_trains = std::ranges::any_of(ballots, [](const Ballot& ballot) {
                       return ballot.kind == StepKind::kTrain && ballot.just_healed == 0;
                     })};
  StepOutcome& outcome = verdict.outcome;
  outcome.reason = CheckSameStep(members, ballots);
  outcome.vetoed = !vetoers.empty();
  if (outcome.vetoed) outcome.reason.Update(Error(kAborted, "vetoed by ", JoinNames(vetoers)));
  if (!failed.empty()) outcome.reason.Update(Error(kAborted, "failed on ", JoinNames(failed)));
  if (!outcome.reason.ok()) return verdict;

  CheckForDamage(members, ballots, verdict);
  if (verdict.finding != Verdict::Finding::kNone) return verdict;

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
