#include "backends/host/socket_channel.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"

namespace stayline::host {
namespace {

// A small Peek asks the kernel for this much, so that a header and its payload take one call.
constexpr size_t kReadAhead = 4096;

class SocketChannel final : public Channel {
 public:
  SocketChannel(net::Socket socket, size_t capacity)
      : socket_(std::move(socket)),
        storage_(std::make_unique_for_overwrite<std::byte[]>(capacity)),
        staging_(storage_.get(), capacity) {}

  size_t Write(std::span<const Bytes> pieces) override {
    return write_error_.ok() ? Moved(socket_.TrySend(pieces), write_error_) : 0;
  }

  size_t Read(MutableBytes bytes) override {
    if (staged() == 0) return Receive(bytes);
    const size_t size = std::min(staged(), bytes.size());
    std::memcpy(bytes.data(), &staging_[begin_], size);
    Consume(size);
    return size;
  }

  const std::byte* Peek(size_t size) override {
    if (staged() < size) {
      const size_t wanted = std::max(size, kReadAhead);
      if (begin_ + wanted > staging_.size()) {
        std::memmove(staging_.data(), &staging_[begin_], staged());
        end_ -= std::exchange(begin_, 0);
      }
      end_ += Receive(staging_.subspan(end_, wanted - staged()));
    }
    return staged() >= size ? &staging_[begin_] : nullptr;
  }

  void Consume(size_t size) override {
    begin_ += size;
    if (begin_ == end_) begin_ = end_ = 0;
  }

  const absl::Status& read_error() const override { return read_error_; }
  const absl::Status& write_error() const override { return write_error_; }

  pollfd BeginSleep(bool to_read, bool to_write) override {
    return {.fd = socket_.fd(),
            .events =
                static_cast<short>((to_read ? POLLIN : 0) | (to_write ? POLLOUT | POLLRDHUP : 0))};
  }

  // A peer that has shut down with its window full never resets the connection, so a writer would
  // wait for ever. Nobody closes only one direction: the end of its stream means that it is gone.
  void EndSleep(short events) override {
    if ((events & POLLRDHUP) != 0) write_error_.Update(Error(kPeerLost, "connection closed"));
  }

  void Shutdown() override { socket_.Shutdown(); }
  void ShutdownWrites() override { host::ShutdownWrites(socket_); }

 private:
  static size_t Moved(const absl::StatusOr<size_t>& result, absl::Status& error) {
    if (!result.ok()) error = result.status();
    return result.value_or(0);
  }

  size_t Receive(MutableBytes bytes) {
    return read_error_.ok() ? Moved(socket_.TryReceive(bytes), read_error_) : 0;
  }

  size_t staged() const { return end_ - begin_; }

  const net::Socket socket_;
  const std::unique_ptr<std::byte[]> storage_;
  const MutableBytes staging_;
  size_t begin_ = 0;
  size_t end_ = 0;
  absl::Status read_error_;
  absl::Status write_error_;
};

}  // namespace

void ShutdownWrites(const net::Socket& socket) { shutdown(socket.fd(), SHUT_WR); }

std::unique_ptr<Channel> MakeSocketChannel(net::Socket socket, size_t chunk_bytes) {
  return std::make_unique<SocketChannel>(std::move(socket), chunk_bytes + kReadAhead);
}

}  // namespace stayline::host
