#include "codec/offers.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status.h"
#include "codec/lighthouse.h"
#include "codec/version.h"

namespace stayline::codec {
namespace {

using protocol::Member;

bool IsUnchanged(const Member& before, const Member& member) {
  const auto fields = [](const protocol::Handles& handles) {
    const auto& [group, vote, heal, liveness] = handles;
    return std::tie(group, vote, heal, liveness);
  };
  return before.name == member.name &&
         std::ranges::equal(before.shards, member.shards, {}, fields, fields);
}

void Keep(const Member& member, uint32_t rank, uint32_t base_rank, wire::Offer* out) {
  wire::KeptMembers* run = out->kept().empty() ? nullptr : out->mutable_kept(out->kept_size() - 1);
  if (run == nullptr || run->rank() + run->count() != rank ||
      run->base_rank() + run->count() != base_rank || run->holds() != member.holds ||
      run->contributes() != member.contributes) {
    run = out->add_kept();
    run->set_rank(rank);
    run->set_base_rank(base_rank);
    run->set_holds(member.holds);
    run->set_contributes(member.contributes);
  }
  run->set_count(run->count() + 1);
}

// The runs go forwards through the base, so the result is no larger than that and `listed`
// together.
absl::StatusOr<std::vector<Member>> Rebuild(const wire::Offer& offer, std::vector<Member> listed,
                                            const std::vector<Member>& base) {
  std::vector<Member> members;
  members.reserve(base.size() + listed.size());
  auto next = listed.begin();
  size_t base_rank = 0;
  for (const wire::KeptMembers& run : offer.kept()) {
    while (members.size() < run.rank() && next != listed.end())
      members.push_back(std::move(*next++));
    const size_t end = size_t{run.base_rank()} + run.count();
    if (members.size() != run.rank() || run.base_rank() < base_rank || end > base.size()) {
      return Error(kCorrupt, "an offer keeps members that the one before did not have");
    }
    for (base_rank = run.base_rank(); base_rank < end; ++base_rank) {
      Member& member = members.emplace_back(base[base_rank]);
      member.holds = run.holds();
      member.contributes = run.contributes();
    }
  }
  std::move(next, listed.end(), std::back_inserter(members));
  return members;
}

}  // namespace

wire::Downward EncodeOffer(const protocol::Offer& offer, const protocol::Quorum* base) {
  if (base == nullptr) return Encode(offer);
  wire::Downward message;
  wire::Offer* out = message.mutable_offer();
  out->set_sequence(offer.sequence);
  Encode(base->id, out->mutable_base());
  PutAllButMembers(*offer.quorum, out->mutable_quorum());
  const std::vector<Member>& before = base->members;
  uint32_t base_rank = 0;
  for (uint32_t rank = 0; rank < offer.quorum->members.size(); ++rank) {
    const Member& member = offer.quorum->members[rank];
    while (base_rank < before.size() && before[base_rank].name < member.name) ++base_rank;
    if (base_rank < before.size() && IsUnchanged(before[base_rank], member)) {
      Keep(member, rank, base_rank++, out);
    } else {
      Put(member, out->mutable_quorum()->add_members());
    }
  }
  return message;
}

absl::StatusOr<std::optional<protocol::Downward>> StreamDecoder::Decode(
    const wire::Downward& message) {
  if (!message.has_offer()) return codec::Decode(message);
  const wire::Offer& offer = message.offer();
  protocol::Quorum quorum = Get(offer.quorum());
  if (offer.has_base() || !offer.kept().empty()) {
    if (base_ == nullptr || base_->id != codec::Decode(offer.base())) {
      return Error(kCorrupt, "an offer builds on a quorum that was not the last one offered");
    }
    ASSIGN_OR_RETURN(quorum.members, Rebuild(offer, std::move(quorum.members), base_->members));
  }
  base_ = std::make_shared<protocol::Quorum>(std::move(quorum));
  return std::optional<protocol::Downward>(protocol::Offer{offer.sequence(), base_});
}

}  // namespace stayline::codec
