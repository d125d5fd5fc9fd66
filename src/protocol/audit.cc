#include "protocol/audit.h"

#include <algorithm>
#include <map>

namespace stayline::protocol {

AuditWindow NextWindow(std::span<const Ballot> ballots) {
  const uint64_t kib = std::ranges::min(ballots, {}, &Ballot::affordable_kib).affordable_kib;
  return {.offset = std::ranges::max(ballots, {}, &Ballot::audited_to).audited_to,
          .size = ballots.size() > 1 ? kib << 10 : 0};
}

std::optional<std::vector<Rank>> Minority(std::span<const Ballot> ballots) {
  const Trust highest = std::ranges::max(ballots, {}, &Ballot::trust).trust;
  std::map<uint64_t, int> votes;
  int total = 0;
  for (const Ballot& ballot : ballots) {
    const int weight = highest == Trust::kUnchecked ? 1 : static_cast<int>(ballot.trust);
    votes[ballot.digest] += weight;
    total += weight;
  }
  // Joiners whose heals all lack the same thing agree, so they do not win by themselves.
  const auto winner = std::ranges::find_if(ballots, [&](const Ballot& ballot) {
    return ballot.trust == highest && 2 * votes[ballot.digest] > total;
  });
  if (winner == ballots.end()) return std::nullopt;
  std::vector<Rank> minority;
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    if (ballots[rank].digest != winner->digest) minority.emplace_back(rank);
  }
  return minority;
}

std::vector<Rank> AtFault(std::span<const Ballot> ballots, std::vector<Rank> minority) {
  const auto unchecked = [&](Rank rank) { return ballots[rank].trust == Trust::kUnchecked; };
  if (!std::ranges::all_of(minority, unchecked)) std::erase_if(minority, unchecked);
  return minority;
}

void AuditRecord::OnLoaded(Step step) {
  replaced_at_ = step;
  passed_at_.reset();
  copied_ = joined_late_ = damaged_ = false;
}

void AuditRecord::OnHealed(const Version& version) {
  OnLoaded(version.step);
  copied_ = true;
  joined_late_ = version.committed_by.counter > 0;
}

void AuditRecord::OnPassed(Step step) {
  passed_at_ = step;
  requested_ = false;
}

void AuditRecord::OnDamaged(bool at_fault) {
  damaged_ = true;
  damaged_before_ |= at_fault;
}

Trust AuditRecord::trust() const {
  if (copied_ && !passed_at_.has_value()) return Trust::kUnchecked;
  return joined_late_ && is_new() ? Trust::kJustHealed : Trust::kEstablished;
}

}  // namespace stayline::protocol
