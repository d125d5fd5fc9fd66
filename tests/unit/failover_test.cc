// Lists of lighthouses: reading one, choosing from one, and the lighthouse's side of presence. The
// simulator has the two sides together.

#include "protocol/failover.h"

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"

#include "base/environment.h"
#include "client/endpoints.h"
#include "lighthouse/quorum/rules.h"
#include "net/interface.h"
#include "tests/support/matchers.h"

namespace stayline::test {
namespace {

TEST(Endpoints, AreReadAsPeopleTypeThem) {
  for (const char* list : {"a:1,[::1]:2", " a:1 , [::1]:2,\n", "a:1 [::1]:2", "a : 1,,[::1]:2",
                           "http://a:1/,[::1]:2,A:1"}) {
    EXPECT_EQ(client::AddressesOf(Must(client::ParseEndpoints(list))), "a:1,[::1]:2") << list;
  }
  EXPECT_THAT(client::ParseEndpoints(" , "), Fails(kBadArgument, "has no host:port in it"));
  EXPECT_THAT(client::ParseEndpoints("a,b:1"), Fails(kBadArgument, "'a' is not host:port"));
  EXPECT_THAT(client::ParseEndpoints("a:1,a:2,a:3,a:4,a:5,a:6,a:7,a:8,a:9"),
              Fails(kBadArgument, "the limit is 8"));
}

TEST(Endpoints, OneWithNoRouteIsPassedOver) {
  const std::string interface = Environment(kInterfaceVariable);
  // NOLINTBEGIN(concurrency-mt-unsafe)
  const absl::Cleanup restore = [&] { setenv(kInterfaceVariable, interface.c_str(), 1); };
  unsetenv(kInterfaceVariable);
  // NOLINTEND(concurrency-mt-unsafe)
  // No resolver sends such a name on.
  EXPECT_TRUE(Must(net::ChooseAddress({.route_to = "no..host:1,127.0.0.1:1"})).is_loopback());
  EXPECT_THAT(net::ChooseAddress({.route_to = "no..host:1,no..other:1"}),
              Fails(kPeerLost, "cannot resolve 'no..host'"));
}

TEST(Endpoints, AHostsOwnNameDoesNotHideItsReplicasFromOtherHosts) {
  const std::string interface = Environment(kInterfaceVariable);
  // NOLINTBEGIN(concurrency-mt-unsafe)
  const absl::Cleanup restore = [&] {
    setenv(kInterfaceVariable, interface.c_str(), 1);
    unsetenv(kTokenVariable);
  };
  unsetenv(kInterfaceVariable);
  const auto host_for = [](const char* lighthouse) {
    return Must(net::ChooseAddress({.route_to = lighthouse})).ToHostPort().host;
  };
  // Like a name, this resolves to 127.0.1.1, and it needs no entry in /etc/hosts.
  const char* const own_name = "127.257:1";
  EXPECT_EQ(host_for(own_name), "127.0.0.1");
  setenv(kTokenVariable, "a token of some length", 1);
  // NOLINTEND(concurrency-mt-unsafe)
  EXPECT_EQ(host_for(own_name), host_for(""));
  EXPECT_EQ(host_for("127.0.0.1:1"), "127.0.0.1");
  EXPECT_TRUE(Must(net::ChooseAddress({.route_to = "localhost:1"})).is_loopback());
}

// Two lighthouses with a heartbeat timeout of 800 ms, which answer at once if they have a reply.
class Choosing : public testing::Test {
 protected:
  Choosing() {
    for (const int i : {0, 1}) failover_.OnMessage(i, protocol::Welcome{absl::Milliseconds(100)});
  }

  std::optional<int> After(int milliseconds) {
    for (const absl::Time end = now_ + absl::Milliseconds(milliseconds); now_ < end;) {
      for (const auto& [to, beat] : failover_.Advance(now_ += absl::Milliseconds(1))) {
        ++beats_[to];
        if (replies_[to].has_value()) failover_.OnMessage(to, *replies_[to]);
      }
    }
    return failover_.in_use();
  }

  protocol::Failover failover_{2};
  std::array<std::optional<protocol::PresenceReply>, 2> replies_ = {
      protocol::PresenceReply{.lighthouse = 10, .heard = 3},
      protocol::PresenceReply{.lighthouse = 20, .heard = 3}};
  std::array<int, 2> beats_ = {};
  absl::Time now_;
};

TEST_F(Choosing, BeginsWithTheFirstAndStaysWhereTheJobIs) {
  EXPECT_EQ(After(2), 0);
  replies_[0]->users = 1;
  EXPECT_EQ(After(5000), 0);
}

TEST_F(Choosing, BeginsWhereTheJobIs) {
  replies_[1]->users = 1;
  EXPECT_EQ(After(2), 1);
}

TEST_F(Choosing, WaitsOnlyBrieflyForOneThatIsSilentAndBeatsOnlyOnceToIt) {
  replies_[0].reset();
  EXPECT_EQ(After(150), std::nullopt);
  EXPECT_EQ(After(100), 1);
  After(2000);
  EXPECT_EQ(beats_[0], 1);
}

TEST_F(Choosing, MovesOnlyForALastingReason) {
  replies_[0]->users = 3;
  ASSERT_EQ(After(1000), 0);
  replies_[1]->heard = 4;
  EXPECT_EQ(After(300), 0);
  replies_[0]->heard = 4;
  EXPECT_EQ(After(1000), 0);
  replies_[1]->heard = 5;
  EXPECT_EQ(After(800), 1);
}

TEST_F(Choosing, LeavesOneThatFreezesButNotForAPauseOfItsOwn) {
  replies_[0]->users = 3;
  ASSERT_EQ(After(1000), 0);
  const auto reply = std::exchange(replies_[0], std::nullopt);
  ASSERT_EQ(After(250), 0);
  now_ += absl::Seconds(5);
  EXPECT_EQ(After(50), 0);
  failover_.OnMessage(0, *reply);
  EXPECT_EQ(After(501), 1);
}

// The lighthouse's rules. Replica 'a' has the streams 1 for its presence and 11 for its session.
class Presence : public testing::Test {
 protected:
  static constexpr uint64_t kThis = 7;
  static constexpr uint64_t kAnother = 8;

  static lighthouse::SessionId PresenceOf(char name) {
    return lighthouse::SessionId(name - 'a' + 1);
  }
  static lighthouse::SessionId SessionOf(char name) {
    return lighthouse::SessionId(name - 'a' + 11);
  }
  static protocol::Hello HelloOf(char name) {
    return {.job = "job", .replica = {{name}}, .standing = {.version = Version()}};
  }

  void Send(lighthouse::SessionId stream, const protocol::Upward& message) {
    if (std::holds_alternative<protocol::Hello>(message)) rules_.OnConnect(stream, now_);
    Note(rules_.OnMessage(stream, message, now_));
  }
  void Note(const lighthouse::Effects& effects) {
    for (const std::string& line : effects.log) log_ += line + "\n";
  }
  void Appear(char name, uint64_t uses) {
    Send(PresenceOf(name), protocol::PresenceHello(HelloOf(name)));
    Send(PresenceOf(name), protocol::Presence{uses});
  }
  void Ask(char name) {
    Send(SessionOf(name), HelloOf(name));
    Send(SessionOf(name), protocol::Ready{.sequence = 1, .version = Version(), .shards = {{}}});
  }
  protocol::JobStatus Status() {
    Note(rules_.OnTick(now_));
    return rules_.Status(now_).at(0);
  }

  absl::Time now_;
  lighthouse::Rules rules_{{}, [] { return kThis; }, now_ - absl::Milliseconds(2000)};
  std::string log_;
};

TEST_F(Presence, NoQuorumFormsWithoutAReplicaThatIsElsewhereOrOnItsWay) {
  Appear('b', kAnother);
  EXPECT_EQ(Status().state, "standby");
  Appear('a', kThis);
  Ask('a');
  EXPECT_EQ(Status().waiting, "waiting for b to use the same lighthouse");
  Send(PresenceOf('b'), protocol::Presence{kThis});
  EXPECT_EQ(Status().state, "waiting");
  Ask('b');
  EXPECT_THAT(log_, testing::HasSubstr("formed at step 0 with a and b"));
}

TEST_F(Presence, SurvivorsThatComeWithNoQuorumDoNotWaitForAReplicaThatIsLoading) {
  for (const char name : {'a', 'b'}) Appear(name, kThis);
  Send(SessionOf('b'), HelloOf('b'));
  protocol::Hello survivor = HelloOf('a');
  survivor.sequence = 1;
  Send(SessionOf('a'), survivor);
  Send(SessionOf('a'),
       protocol::Ready{.sequence = 2, .version = Version{Step(5), {1, 1}}, .shards = {{}}});
  EXPECT_THAT(log_, testing::HasSubstr("formed at step 5 with a,"));
}

TEST_F(Presence, OneThatHasLeftIsNotWaitedFor) {
  Appear('b', kThis);
  Send(SessionOf('b'), HelloOf('b'));
  Send(SessionOf('b'), protocol::Leave{});
  Send(PresenceOf('b'), protocol::Presence{kThis});
  Ask('a');
  EXPECT_EQ(Status().state, "training");
}

TEST_F(Presence, NobodyIsDrainedWhileOneOfThemCannotBeTold) {
  for (const char name : {'a', 'b'}) Appear(name, kThis);
  for (const char name : {'a', 'b'}) Ask(name);
  Note(rules_.OnDisconnect(SessionOf('b'), now_));
  const auto dismissal = rules_.OnDismiss({.job = "job", .force = true}, now_);
  EXPECT_THAT(dismissal.told, Fails(kBadArgument, "b is reconnecting"));
  EXPECT_THAT(dismissal.effects.deliveries, testing::IsEmpty());
}

TEST_F(Presence, AMemberIsDeadOnlyOnceBothItsStreamsHaveEnded) {
  for (const char name : {'a', 'b'}) Appear(name, kThis);
  for (const char name : {'a', 'b'}) Ask(name);
  Note(rules_.OnDisconnect(SessionOf('b'), now_));
  EXPECT_EQ(Status().state, "training");
  Note(rules_.OnDisconnect(PresenceOf('b'), now_));
  EXPECT_THAT(log_, testing::HasSubstr("b lost its connection"));
  EXPECT_EQ(Status().state, "waiting");
}

}  // namespace
}  // namespace stayline::test
