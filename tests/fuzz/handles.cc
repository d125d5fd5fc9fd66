// Handles, and whatever a stranger may send to the port behind one.

#include "absl/strings/escaping.h"

#include "net/call.h"
#include "net/listener.h"
#include "tests/fuzz/input.h"

namespace stayline::fuzz {
namespace {

void FuzzHandle(FuzzedDataProvider& input) {
  const std::string valid = net::Contact{"secret", {"127.0.0.1", 1234}, "name"}.ToHandle();
  std::string inner;
  absl::WebSafeBase64Unescape(valid, &inner);
  const std::string handle =
      input.ConsumeBool() ? Spoil(input, valid) : absl::WebSafeBase64Escape(Spoil(input, inner));
  const absl::StatusOr<net::Contact> contact = net::Contact::FromHandle(handle);
  if (!contact.ok()) return;
  const absl::StatusOr<net::Contact> again = net::Contact::FromHandle(contact->ToHandle());
  Require(again.ok() && again->ToHandle() == contact->ToHandle(), "a handle survives a round trip");
}

void FuzzPort(FuzzedDataProvider& input) {
  static net::Listener listener = net::Listener::Open({.interface = "lo"}).value();
  const net::Waiter waiter = net::Waiter::Create(absl::Seconds(20), {}).value();
  const net::Contact contact = net::Contact::FromHandle(listener.handle()).value();
  const net::Greeting forged = net::MakeGreeting({.caller = 1}, "not the secret");
  const net::Socket stranger =
      net::Socket::Connect(net::SocketAddress::Local(contact.local_name), waiter).value();
  const std::string bytes = Spoil(input, {reinterpret_cast<const char*>(&forged), sizeof(forged)});
  stranger.Send(BytesOf(bytes), waiter).IgnoreError();

  net::Call call = net::Call::Begin(listener.handle(), {.caller = 2}, {}).value();
  call.Advance().IgnoreError();
  const auto accepted = listener.Accept(0, waiter);
  Require(accepted.ok() && accepted->purpose.caller == 2, "only the genuine caller gets through");
}

}  // namespace
}  // namespace stayline::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  (input.ConsumeBool() ? stayline::fuzz::FuzzPort : stayline::fuzz::FuzzHandle)(input);
  return 0;
}
