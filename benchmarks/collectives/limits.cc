#include <algorithm>
#include <array>

#include "openssl/evp.h"

#include "benchmarks/collectives/subjects.h"
#include "net/socket.h"

namespace stayline::bench {

Call Memcpy() {
  return
      [](std::span<float> data, std::span<float> spare) { std::ranges::copy(data, spare.begin()); };
}

// An all-reduce of b bytes on two ranks sends b bytes each way. So does this, in pieces that stay
// in cache, spinning, and with no arithmetic.
Call BareTcp(const World& world) {
  const net::Waiter waiter = Check(net::Waiter::Create(absl::Minutes(1), {}));
  const net::Socket door =
      Check(net::Socket::Listen(Check(net::SocketAddress::Resolve({"127.0.0.1"}))));
  const std::string own = Check(net::SocketAddress::OfSocket(door.fd())).ToHostPort().ToString();
  const net::HostPort first = Check(net::HostPort::Parse(world.Exchange(own)[0]));
  if (world.rank() == 0) Check(waiter.Wait(door.fd(), POLLIN));
  const auto socket = std::make_shared<net::Socket>(Check(
      world.rank() == 0 ? door.TryAccept()
                        : net::Socket::Connect(Check(net::SocketAddress::Resolve(first)), waiter)));

  return [socket](std::span<float> data, auto) {
    constexpr size_t kPiece = size_t{128} << 10;
    const MutableBytes bytes = std::as_writable_bytes(data);
    for (size_t sent = 0, received = 0; received < bytes.size();) {
      const Bytes next = bytes.subspan(sent, std::min(kPiece, bytes.size() - sent));
      if (!next.empty() && sent <= received + kPiece) sent += Check(socket->TrySend({&next, 1}));
      if (received < sent) {
        received += Check(socket->TryReceive(bytes.subspan(received, sent - received)));
      }
    }
  };
}

Call BareCipher() {
  const std::shared_ptr<EVP_CIPHER_CTX> cipher(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  const std::array<uint8_t, 16> key = {};
  EVP_EncryptInit_ex(cipher.get(), EVP_aes_128_gcm(), nullptr, key.data(), nullptr);
  return [cipher, key](std::span<float> data, auto) {
    std::array<uint8_t, 16 << 10> record;
    for (Bytes rest = std::as_bytes(data); !rest.empty();) {
      int size = static_cast<int>(std::min(rest.size(), record.size()));
      EVP_EncryptInit_ex(cipher.get(), nullptr, nullptr, nullptr, key.data());
      EVP_EncryptUpdate(cipher.get(), record.data(), &size,
                        reinterpret_cast<const uint8_t*>(rest.data()), size);
      rest = rest.subspan(size);
      EVP_EncryptFinal_ex(cipher.get(), record.data(), &size);
    }
  };
}

}  // namespace stayline::bench
