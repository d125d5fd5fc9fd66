#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <optional>
#include <stop_token>

#include "base/text.h"
#include "net/call.h"
#include "net/interface.h"
#include "net/listener.h"
#include "stayline/errors.h"
#include "tests/support/matchers.h"

namespace stayline::net {
namespace {

using test::Fails;
using test::Must;

TEST(HostPort, ParsesWhatPeopleType) {
  for (const char* text : {"host:80", " host:80\n", "http://host:80", "http://host:80/"}) {
    EXPECT_EQ(Must(HostPort::Parse(text)).ToString(), "host:80");
  }
  EXPECT_EQ(Must(HostPort::Parse("[::1]:80")).host, "::1");
  EXPECT_EQ(Must(HostPort::Parse("[::1]:80")).ToString(), "[::1]:80");
}

TEST(HostPort, SaysWhatIsWrong) {
  EXPECT_THAT(HostPort::Parse("host"), Fails(kBadArgument, "no port"));
  EXPECT_THAT(HostPort::Parse("[::1]"), Fails(kBadArgument, "no port"));
  EXPECT_THAT(HostPort::Parse(":80"), Fails(kBadArgument, "host is missing"));
  EXPECT_THAT(HostPort::Parse("::1:80"), Fails(kBadArgument, "brackets"));
  EXPECT_THAT(HostPort::Parse("host:65536"), Fails(kBadArgument, "up to 65535"));
  EXPECT_THAT(HostPort::Parse("ftp://host:80"), Fails(kBadArgument, "scheme"));
}

TEST(Interface, IsChosenByNameOrAddress) {
  EXPECT_EQ(Must(ChooseAddress({.interface = "lo"})).ToHostPort().host, "127.0.0.1");
  EXPECT_TRUE(Must(ChooseAddress({.interface = "127.0.0.1"})).is_loopback());
  EXPECT_THAT(ChooseAddress({.interface = "nosuch0"}), Fails(kBadArgument, "lo (127.0.0.1)"));
}

TEST(Text, StaysOneLineOfUtf8) {
  EXPECT_EQ(Printable("café\n\x1b[2J\xff"), "café\\n\\x1b[2J\xef\xbf\xbd");
  EXPECT_EQ(Printable("abcdef", 3), "abc...");
  EXPECT_OK(CheckName("name", "réplique 1"));
  EXPECT_THAT(CheckName("name", "\xff"), Fails(kBadArgument, "not printable"));
}

class Calls : public testing::Test {
 protected:
  Call Place(uint64_t session, const std::string& handle, Transport transport = Transport::kTcp) {
    return Must(Call::Place(handle, {.session = session, .caller = 7}, transport, waiter_));
  }
  Socket Stranger() {
    return Must(Socket::Connect(Must(SocketAddress::Resolve(listener_.address())), waiter_));
  }

  Listener listener_ = Must(Listener::Open({}));
  std::stop_source stop_;
  Waiter waiter_ = Must(Waiter::Create(test::kPatience, stop_.get_token()));
};

TEST_F(Calls, GoOverAUnixSocketUnlessTcpIsAskedFor) {
  for (const Transport transport : {Transport::kAuto, Transport::kTcp}) {
    Call call = Place(1, listener_.handle(), transport);
    EXPECT_EQ(Must(listener_.Accept(1, waiter_)).purpose.caller, 7);
    EXPECT_EQ(Must(std::move(call).AwaitAnswer(waiter_)).is_local(), transport == Transport::kAuto);
  }
}

TEST_F(Calls, ForALaterSessionAreKept) {
  Call early = Place(2, listener_.handle());
  const Call current = Place(1, listener_.handle());
  EXPECT_EQ(Must(listener_.Accept(1, waiter_)).purpose.session, 1);
  EXPECT_EQ(Must(listener_.Accept(2, waiter_)).purpose.session, 2);
  EXPECT_OK(std::move(early).AwaitAnswer(waiter_));
}

TEST_F(Calls, GetPastSilenceGarbageAndAWrongSecret) {
  const Socket silent = Stranger();
  const Socket noisy = Stranger();
  ASSERT_OK(noisy.Send(BytesOf(std::string(200, 'x')), waiter_));
  Contact wrong = Must(Contact::FromHandle(listener_.handle()));
  wrong.secret = "a guess";
  Call impostor = Place(1, wrong.ToHandle());
  Call genuine = Place(1, listener_.handle());

  ASSERT_OK(listener_.Accept(1, waiter_));
  EXPECT_OK(std::move(genuine).AwaitAnswer(waiter_));
  EXPECT_THAT(std::move(impostor).AwaitAnswer(waiter_), Fails(kPeerLost, "connection"));
}

TEST_F(Calls, DoNotTrustWhoeverAnswersAtThePort) {
  const Socket door = Must(Socket::Listen(Must(ChooseAddress({}))));
  const Contact contact = {.secret = "s",
                           .tcp = Must(SocketAddress::OfSocket(door.fd())).ToHostPort()};
  Call call = Place(1, contact.ToHandle());
  ASSERT_OK(waiter_.Wait(door.fd(), POLLIN));
  const Socket answering = Must(door.TryAccept());
  ASSERT_OK(answering.Send(BytesOf(Proof{}), waiter_));
  EXPECT_THAT(std::move(call).AwaitAnswer(waiter_), Fails(kPeerLost, "some other program"));
}

TEST_F(Calls, ThatAreHungUpOnEndAWaitForCallers) {
  std::optional<Listener> peer = Must(Listener::Open({}));
  Call answered = Place(1, peer->handle());
  Call dropped = Place(2, peer->handle());
  ASSERT_OK(peer->Accept(1, waiter_));
  std::array watched = {answered.HangUp(), dropped.HangUp()};
  EXPECT_FALSE(Must(listener_.AcceptUnless(watched, 1, waiter_)).has_value());
  EXPECT_NE(watched[0].revents, 0);
  EXPECT_EQ(watched[1].revents, 0);
  EXPECT_OK(std::move(answered).AwaitAnswer(waiter_));

  const std::string address = peer->address().ToString();
  peer.reset();
  EXPECT_FALSE(Must(listener_.AcceptUnless({&watched[1], 1}, 1, waiter_)).has_value());
  EXPECT_THAT(std::move(dropped).AwaitAnswer(waiter_), Fails(kPeerLost, address));
}

TEST_F(Calls, AreRefusedThoughAForkOutlivesTheListener) {
  std::optional<Listener> peer = Must(Listener::Open({}));
  const std::string handle = peer->handle();
  const pid_t copy = fork();
  if (copy == 0) _exit(raise(SIGSTOP));
  ASSERT_EQ(waitpid(copy, nullptr, WUNTRACED), copy);
  peer.reset();
  EXPECT_THAT(Call::Place(handle, {}, Transport::kAuto, waiter_).status(),
              Fails(kPeerLost, "refused"));
  kill(copy, SIGKILL);
  waitpid(copy, nullptr, 0);
}

TEST_F(Calls, EndAtAStopOrATimeout) {
  EXPECT_THAT(listener_.Accept(1, Must(Waiter::Create(absl::Milliseconds(1), {}))).status(),
              Fails(kDeadline, "1ms"));
  stop_.request_stop();
  EXPECT_EQ(listener_.Accept(1, waiter_).status().code(), kAborted);
}

}  // namespace
}  // namespace stayline::net
