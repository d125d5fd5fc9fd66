#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <optional>
#include <stop_token>
#include <thread>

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

constexpr Key kKey = {1};

// The parameter says whether TCP is encrypted.
class Calls : public testing::TestWithParam<bool> {
 protected:
  Listener Open() const {
    const Listener plain = Must(Listener::Open({}));
    Contact contact = Must(Contact::FromHandle(plain.handle()));
    contact.encrypts = GetParam();
    std::vector<Socket> sockets;
    for (const Socket& door : plain.sockets()) sockets.push_back(Socket::Adopt(Fd(dup(door.fd()))));
    return Must(Listener::Adopt(contact.ToHandle(), Options(Transport::kAuto), std::move(sockets)));
  }
  static CallOptions Options(Transport transport = Transport::kTcp) {
    return {transport, GetParam() ? std::optional(kKey) : std::nullopt};
  }
  static std::future<absl::StatusOr<Socket>> Place(uint64_t session, const std::string& handle,
                                                   const CallOptions& options = Options()) {
    return std::async(std::launch::async, [=] {
      return Call::Make(handle, {.session = session, .caller = 7}, options,
                        Must(Waiter::Create(test::kPatience, {})));
    });
  }
  // Hears callers, and answers none, until `call` has ended.
  absl::Status Outcome(std::future<absl::StatusOr<Socket>> call) {
    while (call.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      EXPECT_OK(listener_.Advance());
    }
    return call.get().status();
  }
  std::pair<Socket, Socket> Connect() {
    auto call = Place(1, listener_.handle());
    Socket accepted = Must(listener_.Accept(1, waiter_)).socket;
    return {Must(call.get()), std::move(accepted)};
  }
  Socket Stranger() {
    return Must(Socket::Connect(Must(SocketAddress::Resolve(listener_.address())), waiter_));
  }

  Listener listener_ = Open();
  std::stop_source stop_;
  Waiter waiter_ = Must(Waiter::Create(test::kPatience, stop_.get_token()));
};

INSTANTIATE_TEST_SUITE_P(, Calls, testing::Bool(),
                         [](const auto& one) { return one.param ? "Encrypted" : "Plain"; });

TEST_P(Calls, GoOverAUnixSocketUnlessTcpIsAskedFor) {
  for (const Transport transport : {Transport::kAuto, Transport::kTcp}) {
    auto call = Place(1, listener_.handle(), Options(transport));
    EXPECT_EQ(Must(listener_.Accept(1, waiter_)).purpose.caller, 7);
    EXPECT_EQ(Must(call.get()).is_local(), transport == Transport::kAuto);
  }
}

TEST_P(Calls, ForALaterSessionAreKept) {
  auto early = Place(2, listener_.handle());
  bool heard = false;
  while (!heard) {
    ASSERT_OK(listener_.Advance());
    listener_.TryAccept([&](const Purpose&) { return !(heard = true); });
  }
  auto current = Place(1, listener_.handle());
  EXPECT_EQ(Must(listener_.Accept(1, waiter_)).purpose.session, 1);
  EXPECT_EQ(Must(listener_.Accept(2, waiter_)).purpose.session, 2);
  EXPECT_OK(early.get());
  EXPECT_OK(current.get());
}

TEST_P(Calls, GetPastSilenceGarbageAndAWrongSecret) {
  const Socket silent = Stranger();
  const Socket noisy = Stranger();
  ASSERT_OK(noisy.Send(BytesOf(std::string(200, 'x')), waiter_));
  Contact wrong = Must(Contact::FromHandle(listener_.handle()));
  wrong.secret = "a guess";
  EXPECT_THAT(Outcome(Place(1, wrong.ToHandle())),
              Fails(kPeerLost, GetParam() ? "TLS handshake failed" : "connection"));
  EXPECT_TRUE(Connect().first.valid());
}

TEST_P(Calls, NeedTheSameTokenAndTheSameChoiceOfEncryption) {
  EXPECT_THAT(Outcome(Place(1, listener_.handle(), {Transport::kTcp, Key{2}})),
              GetParam() ? Fails(kPeerLost, "is its STAYLINE_TOKEN another?")
                         : Fails(kRanksDisagree, "it does not encrypt"));
  if (!GetParam()) return;
  EXPECT_THAT(Outcome(Place(1, listener_.handle(), {})), Fails(kRanksDisagree, "it encrypts"));
  // The handle alone does not get a caller in, even one that pretends that it says otherwise.
  Contact edited = Must(Contact::FromHandle(listener_.handle()));
  edited.encrypts = false;
  EXPECT_EQ(Outcome(Place(1, edited.ToHandle(), {Transport::kTcp})).code(), kPeerLost);
}

TEST_P(Calls, DoNotTrustWhoeverAnswersAtThePort) {
  const Socket door = Must(Socket::Listen(Must(ChooseAddress({}))));
  const Contact contact = {.secret = "s",
                           .tcp = Must(SocketAddress::OfSocket(door.fd())).ToHostPort(),
                           .encrypts = GetParam()};
  auto call = Place(1, contact.ToHandle());
  ASSERT_OK(waiter_.Wait(door.fd(), POLLIN));
  const Socket answering = Must(door.TryAccept());
  ASSERT_OK(answering.Send(BytesOf(Proof{}), waiter_));
  EXPECT_THAT(call.get(), Fails(kPeerLost, GetParam() ? "TLS handshake" : "some other program"));
}

TEST_P(Calls, ShowTheirBytesOnTheWireOnlyIfPlain) {
  const auto [near, far] = Connect();
  const std::string weights = "the weights of the model";
  ASSERT_OK(near.Send(BytesOf(weights), waiter_));
  ASSERT_OK(waiter_.Wait(far.fd(), POLLIN));
  std::string wire(100, '\0');
  ASSERT_GT(recv(far.fd(), wire.data(), wire.size(), MSG_PEEK), 0);
  EXPECT_EQ(wire.find(weights) == std::string::npos, GetParam());

  std::string received(weights.size(), '\0');
  ASSERT_OK(far.Receive(MutableBytesOf(received), waiter_));
  EXPECT_EQ(received, weights);

  // The same bytes again, from somebody on the path.
  ASSERT_GT(send(near.fd(), wire.data(), wire.size(), 0), 0);
  EXPECT_EQ(far.Receive(MutableBytesOf(received), waiter_).ok(), !GetParam());
}

// More records than one key is used for, and messages longer than the sockets' buffers.
TEST_P(Calls, CarryMessagesOfAnySizeForLong) {
  const auto [near, far] = Connect();
  const auto message = [](size_t i) {
    return std::string(i % 5'000 == 0 ? 100 * i + 1 : 1 + (i % 7), static_cast<char>(i));
  };
  constexpr size_t kMessages = 70'000;
  const std::jthread sender([&, &socket = near] {
    const Waiter waiter = Must(Waiter::Create(test::kPatience, {}));
    for (size_t i = 0; i < kMessages; ++i) ASSERT_OK(socket.Send(BytesOf(message(i)), waiter));
  });
  for (size_t i = 0; i < kMessages; ++i) {
    std::string received(message(i).size(), '\0');
    ASSERT_OK(far.Receive(MutableBytesOf(received), waiter_));
    ASSERT_TRUE(received == message(i)) << i;
  }
}

TEST_P(Calls, AreRefusedThoughAForkOutlivesTheListener) {
  std::optional<Listener> peer = Open();
  const std::string handle = peer->handle();
  const pid_t copy = fork();
  if (copy == 0) _exit(raise(SIGSTOP));
  ASSERT_EQ(waitpid(copy, nullptr, WUNTRACED), copy);
  peer.reset();
  EXPECT_THAT(Place(1, handle, Options(Transport::kAuto)).get(), Fails(kPeerLost, "refused"));
  kill(copy, SIGKILL);
  waitpid(copy, nullptr, 0);
}

TEST_P(Calls, EndAtAStopOrATimeout) {
  EXPECT_THAT(listener_.Accept(1, Must(Waiter::Create(absl::Milliseconds(1), {}))).status(),
              Fails(kDeadline, "1ms"));
  stop_.request_stop();
  EXPECT_EQ(listener_.Accept(1, waiter_).status().code(), kAborted);
}

}  // namespace
}  // namespace stayline::net
