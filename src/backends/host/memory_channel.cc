#include "backends/host/memory_channel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace stayline::host {
namespace {

// No wake-up is lost: a sleeper sets `asleep` and then looks at the counters, its peer moves a
// counter and then looks at `asleep`, and all four accesses are sequentially consistent.
class MemoryChannel final : public Channel {
 public:
  MemoryChannel(net::Socket socket, SharedRings rings, int side)
      : socket_(std::move(socket)),
        rings_(std::move(rings)),
        side_(side),
        mine_(rings_.signals(side)),
        theirs_(rings_.signals(1 - side)) {}

  size_t Write(std::span<const Bytes> pieces) override {
    const uint64_t before = written_;
    for (const Bytes piece : pieces) {
      const size_t size = Room(piece.size());
      std::memcpy(rings_.At(side_, written_), piece.data(), size);
      written_ += size;
      if (size < piece.size()) break;
    }
    if (written_ != before) Publish(mine_.written, written_);
    return written_ - before;
  }

  size_t Read(MutableBytes bytes) override {
    const size_t size = Arrived(bytes.size());
    if (size == 0) return 0;
    std::memcpy(bytes.data(), rings_.At(1 - side_, read_), size);
    Consume(size);
    return size;
  }

  const std::byte* Peek(size_t size) override {
    return Arrived(size) == size ? rings_.At(1 - side_, read_) : nullptr;
  }

  void Consume(size_t size) override {
    read_ += size;
    Publish(mine_.read, read_);
  }

  const absl::Status& read_error() const override { return error_; }
  const absl::Status& write_error() const override { return error_; }

  pollfd BeginSleep(bool /*to_read*/, bool /*to_write*/) override {
    mine_.asleep = 1;
    return {.fd = socket_.fd(), .events = POLLIN};
  }

  void EndSleep(short events) override {
    mine_.asleep = 0;
    if (events == 0) return;
    std::array<std::byte, 64> bells;
    error_.Update(socket_.TryReceive(bells).status());
  }

  void Shutdown() override { socket_.Shutdown(); }
  bool shares_memory() const override { return true; }

 private:
  // How much of `wanted` can be written, or read. The peer's counters lie in its cache, so they are
  // looked at only when the last look does not suffice.
  size_t Room(size_t wanted) {
    if (written_ + wanted > peer_read_ + rings_.capacity()) peer_read_ = theirs_.read;
    return std::min({wanted, peer_read_ + rings_.capacity() - written_, rings_.capacity()});
  }
  size_t Arrived(size_t wanted) {
    if (read_ + wanted > peer_written_) peer_written_ = theirs_.written;
    return std::min({wanted, peer_written_ - read_, rings_.capacity()});
  }

  void Publish(std::atomic<uint64_t>& counter, uint64_t value) {
    counter = value;
    if (theirs_.asleep == 0 || theirs_.asleep.exchange(0) == 0) return;
    // If the socket is full the peer has been woken, and if it is closed there is nobody to wake.
    const char bell = 0;
    const Bytes piece = BytesOf(bell);
    socket_.TrySend({&piece, 1}).IgnoreError();
  }

  const net::Socket socket_;
  const SharedRings rings_;
  const int side_;
  SharedRings::Signals& mine_;
  SharedRings::Signals& theirs_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  uint64_t peer_written_ = 0;
  uint64_t peer_read_ = 0;
  absl::Status error_;
};

}  // namespace

std::unique_ptr<Channel> MakeMemoryChannel(net::Socket socket, SharedRings rings, int side) {
  return std::make_unique<MemoryChannel>(std::move(socket), std::move(rings), side);
}

}  // namespace stayline::host
