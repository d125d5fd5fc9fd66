// The stream is a sequence of frames. Each is its length and then that many bytes of data, or a
// length of 0 and then a Marker. A frame ends only where a piece or one of its chunks does, so what
// Peek is asked for lies in one.

#include "backends/host/socket_channel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "base/status.h"

namespace stayline::host {
namespace {

using FrameLength = uint32_t;

// A frame that is abandoned halfway has to be finished from a copy.
constexpr size_t kMaxFrameBytes = 4 * kChunkBytes;
constexpr size_t kMaxPieces = 7;
// The kernel is asked for this much more, so that a header and a short payload take one call.
constexpr size_t kReadAhead = 1024;

size_t LengthOfFrame(std::span<const Bytes> pieces) {
  size_t length = 0;
  for (const Bytes piece : pieces.first(std::min(pieces.size(), kMaxPieces))) {
    const size_t room = kMaxFrameBytes - length;
    if (piece.size() > room) return length + (room / kChunkBytes * kChunkBytes);
    length += piece.size();
  }
  return length;
}

class SocketChannel final : public Channel {
 public:
  using Channel::Channel;

  size_t Write(std::span<const Bytes> pieces) override {
    if (frame_left_ == 0) {
      frame_left_ = LengthOfFrame(pieces);
      length_ = static_cast<FrameLength>(frame_left_);
      length_left_ = sizeof(length_);
    }
    std::array<Bytes, 1 + kMaxPieces> rest;
    const size_t sent = Send(RestOfFrame(pieces, rest));
    const size_t of_length = std::min(sent, length_left_);
    length_left_ -= of_length;
    frame_left_ -= sent - of_length;
    return sent - of_length;
  }

  void Abandon(std::span<const Bytes> unsent) override {
    std::array<Bytes, 1 + kMaxPieces> rest;
    for (const Bytes piece : RestOfFrame(unsent, rest)) Append(piece);
    frame_left_ = length_left_ = 0;
  }

  size_t Read(MutableBytes bytes) override {
    if (!OpenFrame()) return 0;
    bytes = bytes.first(std::min(bytes.size(), unread_));
    if (staged() == 0) {
      const size_t received = Receive(bytes);
      unread_ -= received;
      return received;
    }
    const size_t size = std::min(staged(), bytes.size());
    std::memcpy(bytes.data(), &staging_[begin_], size);
    Consume(size);
    return size;
  }

  const std::byte* Peek(size_t size) override {
    if (!OpenFrame()) return nullptr;
    if (unread_ >= size) return Stage(size) ? &staging_[begin_] : nullptr;
    read_error_ = Error(kCorrupt, "it sent less than was due");
    return nullptr;
  }

  void Consume(size_t size) override {
    unread_ -= size;
    Unstage(size);
  }

  void PostMarker(const Marker& marker) override {
    Append(BytesOf(FrameLength{0}));
    Append(BytesOf(marker));
  }

  bool FlushMarkers() override {
    while (!backlog_.empty()) {
      const Bytes all = backlog_;
      const size_t sent = Send({&all, 1});
      if (sent == 0) return false;
      backlog_.erase(backlog_.begin(), backlog_.begin() + static_cast<ptrdiff_t>(sent));
    }
    backlog_.shrink_to_fit();
    return true;
  }

  bool at_marker() const override { return marker_.has_value(); }

  std::optional<Marker> TakeMarker() override {
    while (OpenFrame()) {
      const bool complete = Stage(std::min(unread_, kChunkBytes));
      Consume(std::min(unread_, staged()));
      if (!complete) break;
    }
    return std::exchange(marker_, std::nullopt);
  }

  const absl::Status& read_error() const override { return read_error_; }
  const absl::Status& write_error() const override { return write_error_; }

  pollfd BeginSleep(bool to_read, bool to_write) override {
    return {.fd = socket()->fd(),
            .events =
                static_cast<short>((to_read ? POLLIN : 0) | (to_write ? POLLOUT | POLLRDHUP : 0))};
  }

  // A peer that has shut down with its window full never resets the connection, so a writer would
  // wait for ever. Nobody closes only one direction: the end of its stream means that it is gone.
  void EndSleep(short events) override {
    if ((events & POLLRDHUP) != 0) write_error_.Update(Error(kPeerLost, "connection closed"));
  }

 private:
  static size_t Moved(const absl::StatusOr<size_t>& result, absl::Status& error) {
    if (!result.ok()) error = result.status();
    return result.value_or(0);
  }

  size_t Send(std::span<const Bytes> pieces) {
    return write_error_.ok() ? Moved(socket()->TrySend(pieces), write_error_) : 0;
  }

  size_t Receive(MutableBytes bytes) {
    return read_error_.ok() ? Moved(socket()->TryReceive(bytes), read_error_) : 0;
  }

  // What is left of the frame that is being written, of which `pieces` have the data.
  std::span<const Bytes> RestOfFrame(std::span<const Bytes> pieces, std::span<Bytes> rest) const {
    size_t count = 0;
    if (length_left_ > 0) rest[count++] = BytesOf(length_).last(length_left_);
    for (size_t left = frame_left_; left > 0; pieces = pieces.subspan(1)) {
      rest[count] = pieces[0].first(std::min(pieces[0].size(), left));
      left -= rest[count++].size();
    }
    return rest.first(count);
  }

  void Append(Bytes bytes) { backlog_.insert(backlog_.end(), bytes.begin(), bytes.end()); }

  // Returns whether a frame has data that is unread.
  bool OpenFrame() {
    if (unread_ > 0) return true;
    FrameLength length = 0;
    if (at_marker() || !Stage(sizeof(length))) return false;
    std::memcpy(&length, &staging_[begin_], sizeof(length));
    if (length > kMaxFrameBytes) {
      read_error_ = Error(kCorrupt, "it sent garbage");
    } else if (length > 0) {
      Unstage(sizeof(length));
      unread_ = length;
    } else if (Stage(sizeof(length) + sizeof(Marker))) {
      std::ranges::copy(staging_.subspan(begin_ + sizeof(length), sizeof(Marker)),
                        MutableBytesOf(marker_.emplace()).begin());
      Unstage(sizeof(length) + sizeof(Marker));
    }
    return unread_ > 0;
  }

  // Returns whether the stream's next `size` bytes are in the staging area.
  bool Stage(size_t size) {
    if (staged() >= size) return true;
    const size_t wanted = size + kReadAhead;
    if (begin_ + wanted > staging_.size() || staged() <= kReadAhead) {
      std::memmove(staging_.data(), staging_.data() + begin_, staged());
      end_ -= std::exchange(begin_, 0);
    }
    end_ += Receive(staging_.subspan(end_, wanted - staged()));
    return staged() >= size;
  }

  void Unstage(size_t size) { begin_ += size; }
  size_t staged() const { return end_ - begin_; }

  // Writing.
  FrameLength length_ = 0;
  size_t length_left_ = 0;
  size_t frame_left_ = 0;
  std::vector<std::byte> backlog_;  // The rest of an abandoned frame, and markers.
  absl::Status write_error_;

  // Reading.
  const std::unique_ptr<std::byte[]> storage_ =
      std::make_unique_for_overwrite<std::byte[]>(kChunkBytes + kReadAhead);
  const MutableBytes staging_{storage_.get(), kChunkBytes + kReadAhead};
  size_t begin_ = 0;
  size_t end_ = 0;
  size_t unread_ = 0;  // Of the open frame, staged or not.
  std::optional<Marker> marker_;
  absl::Status read_error_;
};

}  // namespace

std::unique_ptr<Channel> MakeSocketChannel(net::Socket socket) {
  return std::make_unique<SocketChannel>(std::move(socket));
}

}  // namespace stayline::host
