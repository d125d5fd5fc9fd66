// The names and numbers of a job, each a type of its own.

#ifndef STAYLINE_IDS_H_
#define STAYLINE_IDS_H_

#include <compare>
#include <concepts>
#include <cstdint>
#include <string>

namespace stayline {

// An integer with a meaning. It reads as a plain number (`step.number % 100`, `names[rank]`), but
// making one is explicit, so a step cannot be passed or compared where a rank is meant.
template <typename Tag, typename Rep>
class Number {
 public:
  constexpr Number() = default;
  constexpr explicit Number(Rep value) : value_(value) {}

  constexpr Rep value() const { return value_; }
  constexpr operator Rep() const { return value_; }  // NOLINT(google-explicit-constructor)

  friend constexpr auto operator<=>(Number, Number) = default;
  template <typename OtherTag, typename OtherRep>
    requires(!std::same_as<Tag, OtherTag>)
  void operator<=>(Number<OtherTag, OtherRep>) const = delete;
  template <typename OtherTag, typename OtherRep>
    requires(!std::same_as<Tag, OtherTag>)
  void operator==(Number<OtherTag, OtherRep>) const = delete;

 private:
  Rep value_ = 0;
};

// A position in a group or a quorum, from 0.
using Rank = Number<struct RankTag, int>;

// A count of committed training steps, which is also the number of the next one.
using Step = Number<struct StepTag, int64_t>;

// Names a replica within its job. A restarted replica keeps its name.
struct ReplicaName {
  std::string text;

  friend auto operator<=>(const ReplicaName&, const ReplicaName&) = default;
};

// Names a quorum. The counter orders quorums; the random nonce keeps them apart even when two
// lighthouses hand out the same counter.
struct QuorumId {
  uint64_t counter = 0;
  uint64_t nonce = 0;

  friend auto operator<=>(const QuorumId&, const QuorumId&) = default;
};

// What a replica's state is. Replicas at one version hold the same state, and of two versions the
// greater wins.
struct Version {
  Step step;
  QuorumId committed_by;

  friend auto operator<=>(const Version&, const Version&) = default;
};

// The counter, a dash, and the nonce in 16 hexadecimal digits.
std::string ToString(QuorumId id);

}  // namespace stayline

#endif  // STAYLINE_IDS_H_
