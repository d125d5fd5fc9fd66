// Offers that say what has changed since the one before.

#include "codec/offers.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "gtest/gtest.h"

#include "codec/lighthouse.h"
#include "stayline/errors.h"

namespace stayline::test {
namespace {

protocol::Member MemberNumber(int number, int incarnation = 0) {
  const std::string handle = absl::StrFormat("%040d%040d", number, incarnation);
  return {{absl::StrFormat("replica-%04d", number)}, {{handle, handle, handle, ""}}, true, true};
}

protocol::Offer OfferOf(uint64_t counter, std::vector<protocol::Member> members) {
  return {counter, std::make_shared<protocol::Quorum>(protocol::Quorum{
                       .id = {counter, 7}, .members = std::move(members), .stop = "why"})};
}

protocol::Offer OfferOfAll(uint64_t counter, int count) {
  std::vector<protocol::Member> members(count);
  for (int i = 0; i < count; ++i) members[i] = MemberNumber(i);
  return OfferOf(counter, std::move(members));
}

TEST(Offers, AnySeriesOfQuorumsArrivesAsItWasSent) {
  std::mt19937 random(1);
  codec::StreamDecoder decoder;
  std::shared_ptr<const protocol::Quorum> base;
  int kept = 0;
  for (uint64_t counter = 1; counter <= 2000; ++counter) {
    std::vector<protocol::Member> members;
    for (int i = 0; i < 12; ++i) {
      if (random() % 5 == 0) continue;
      protocol::Member& member = members.emplace_back(MemberNumber(i, random() % 8 == 0 ? 1 : 0));
      member.holds = random() % 6 != 0;
      member.contributes = random() % 6 != 0;
      if (random() % 20 == 0) member.shards[0].liveness = "other";
    }
    if (random() % 10 == 0) std::ranges::shuffle(members, random);
    const protocol::Offer offer = OfferOf(counter, members);
    const wire::Downward sent = codec::EncodeOffer(offer, base.get());
    kept += sent.offer().kept_size();
    const auto received = decoder.Decode(sent);
    ASSERT_TRUE(received.ok()) << received.status();
    ASSERT_EQ(codec::Encode(**received).SerializeAsString(),
              codec::Encode(offer).SerializeAsString());
    base = offer.quorum;
  }
  EXPECT_GT(kept, 2000);
}

TEST(Offers, TheirSizeIsThatOfTheChange) {
  const protocol::Offer before = OfferOfAll(1, 1000);
  std::vector<protocol::Member> members = before.quorum->members;
  members.erase(members.begin() + 10);
  EXPECT_LT(codec::EncodeOffer(OfferOf(2, members), before.quorum.get()).ByteSizeLong(), 100);
  members[499] = MemberNumber(500, 1);
  EXPECT_LT(codec::EncodeOffer(OfferOf(2, members), before.quorum.get()).ByteSizeLong(), 400);
}

TEST(Offers, OneThatDoesNotFitItsBaseIsRejected) {
  const protocol::Offer first = OfferOfAll(1, 4);
  const wire::Downward sound = codec::EncodeOffer(OfferOfAll(2, 5), first.quorum.get());
  EXPECT_EQ(codec::StreamDecoder().Decode(sound).status().code(), kCorrupt);

  const std::vector<std::function<void(wire::Offer&)>> faults = {
      [](auto& offer) { offer.mutable_base()->set_nonce(8); },
      [](auto& offer) { offer.clear_base(); },
      [](auto& offer) { offer.mutable_kept(0)->set_count(5); },
      [](auto& offer) { offer.mutable_kept(0)->set_base_rank(UINT32_MAX); },
      [](auto& offer) { offer.mutable_kept(0)->set_rank(2); },
      [](auto& offer) {
        *offer.add_kept() = wire::KeptMembers(offer.kept(0));
        offer.mutable_kept(1)->set_rank(4);
      }};
  for (const auto& fault : faults) {
    codec::StreamDecoder decoder;
    ASSERT_TRUE(decoder.Decode(codec::EncodeOffer(first, nullptr)).ok());
    wire::Downward damaged = sound;
    fault(*damaged.mutable_offer());
    EXPECT_EQ(decoder.Decode(damaged).status().code(), kCorrupt) << damaged.DebugString();
    EXPECT_TRUE(decoder.Decode(sound).ok());
  }
}

}  // namespace
}  // namespace stayline::test
