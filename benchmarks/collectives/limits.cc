// Not libraries, but what two ranks could do at best.

#include <algorithm>

#include "benchmarks/collectives/library.h"
#include "net/socket.h"

namespace stayline::bench {
namespace {

// Two ranks and a TCP connection. An all-reduce of b bytes sends b bytes each way, so that is what
// this does, spinning and with no arithmetic.
class Loopback : public Library {
 public:
  explicit Loopback(const Place& place) : rank_(place.rank) {
    const net::Waiter waiter = Check(net::Waiter::Create(absl::Minutes(1), {}));
    const net::Socket door =
        Check(net::Socket::Listen(Check(net::SocketAddress::Resolve({"127.0.0.1"}))));
    const std::string own = Check(net::SocketAddress::OfSocket(door.fd())).ToHostPort().ToString();
    const net::HostPort first = Check(net::HostPort::Parse(place.Exchange(own)[0]));
    if (rank_ == 0) Check(waiter.Wait(door.fd(), POLLIN));
    socket_ =
        Check(rank_ == 0 ? door.TryAccept()
                         : net::Socket::Connect(Check(net::SocketAddress::Resolve(first)), waiter));
  }

  int rank() const override { return rank_; }
  bool computes() const override { return false; }

  int Agree(int value) override {
    int theirs = value;
    Swap(MutableBytesOf(theirs));
    return rank_ == 0 ? value : theirs;
  }

  void Run(const std::string& /*operation*/, std::span<float> data,
           std::span<float> /*part*/) override {
    Swap(std::as_writable_bytes(data));
  }

 private:
  // Only bytes that have been sent are overwritten.
  void Swap(MutableBytes bytes) const {
    constexpr size_t kPiece = size_t{256} << 10;
    for (size_t sent = 0, received = 0; received < bytes.size();) {
      const Bytes next = bytes.subspan(sent, std::min(kPiece, bytes.size() - sent));
      if (!next.empty() && sent <= received + kPiece) sent += Check(socket_.TrySend({&next, 1}));
      if (received < sent)
        received += Check(socket_.TryReceive(bytes.subspan(received, sent - received)));
    }
  }

  const int rank_;
  net::Socket socket_;
};

class Memcpy final : public Loopback {
 public:
  using Loopback::Loopback;

  void Run(const std::string& /*operation*/, std::span<float> data,
           std::span<float> /*part*/) override {
    if (copy_.size() < data.size()) copy_.resize(data.size());
    std::ranges::copy(data, copy_.begin());
  }

 private:
  std::vector<float> copy_;
};

}  // namespace

std::unique_ptr<Library> OpenMemcpy(const Place& place) { return std::make_unique<Memcpy>(place); }
std::unique_ptr<Library> OpenLoopback(const Place& place) {
  return std::make_unique<Loopback>(place);
}

}  // namespace stayline::bench
