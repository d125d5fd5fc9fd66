// The rules of the state audit, which rides on the vote (G10).
//
// In each training step the members hash the same window of their state, and their ballots carry
// the digests. If those differ, or a member wants it, they hash all of it and vote again. Members
// outside the majority are then damaged, and give up their version so that they heal. Like the
// other rules, these have no clock and touch no state: manager/auditor.h does the hashing.

#ifndef STAYLINE_PROTOCOL_AUDIT_H_
#define STAYLINE_PROTOCOL_AUDIT_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "protocol/ballot.h"
#include "stayline/ids.h"

namespace stayline::protocol {

// Bytes of a shard's replicated buffers, laid end to end. It wraps around.
struct AuditWindow {
  uint64_t offset = 0;
  uint64_t size = 0;
};

// What the step after `ballots` hashes: the next bytes, as many as all members can afford.
AuditWindow NextWindow(std::span<const Ballot> ballots);

// For ballots with digests of the whole state: the members outside the majority, or nothing if
// there is no majority.
std::optional<std::vector<Rank>> Minority(std::span<const Ballot> ballots);

// Those of `minority` that are at fault themselves. A joiner is not, if it may have copied damage.
std::vector<Rank> AtFault(std::span<const Ballot> ballots, std::vector<Rank> minority);

// What audits have shown of one replica's state.
class AuditRecord {
 public:
  explicit AuditRecord(Step step) : replaced_at_(step) {}

  // The state is now one of this replica's own making, or a copy of its peers'.
  void OnLoaded(Step step);
  void OnHealed(const Version& version);
  // The whole state is to be compared at the next chance.
  void Request() { requested_ = true; }
  // The whole state at `step` is that of the majority; or it is not.
  void OnPassed(Step step);
  void OnDamaged(bool at_fault);

  bool requested() const { return requested_; }
  // From finding damage until the state has been replaced.
  bool damaged() const { return damaged_; }
  bool damaged_before() const { return damaged_before_; }
  // A new state is compared as it is, and again after its first update, which shows whether all
  // that the update depends on has come with it.
  bool is_new() const { return !passed_at_.has_value() || *passed_at_ <= replaced_at_; }
  bool passed_at(Step step) const { return passed_at_ == step; }
  Trust trust() const;

 private:
  Step replaced_at_;
  std::optional<Step> passed_at_;  // Since then.
  bool copied_ = false;
  bool joined_late_ = false;  // The peers had trained together before.
  bool requested_ = false;
  bool damaged_ = false;
  bool damaged_before_ = false;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_AUDIT_H_
