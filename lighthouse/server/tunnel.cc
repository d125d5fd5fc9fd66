#include "lighthouse/server/tunnel.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/bytes.h"

namespace stayline::lighthouse {
namespace {

// Enough for a handshake with a long chain of certificates, and then a health check. A caller that
// sends more is not cut off but left unread, so that a replica with a large greeting still hears
// why it is refused.
constexpr size_t kMaxUntrustedBytes = 20 << 10;
constexpr int kMaxUntrustedCalls = 16;

using Chunk = std::array<char, 16 << 10>;

// What cannot be sent is dropped. The other direction may still hold that side's last words, and
// reading those leads to the end.
void Flush(std::string& pending, const net::Socket& to) {
  while (!pending.empty() && to.valid()) {
    const Bytes bytes = BytesOf(pending);
    const size_t sent = to.TrySend({&bytes, 1}).value_or(bytes.size());
    if (sent == 0) return;
    pending.erase(0, sent);
  }
  if (pending.empty()) pending.shrink_to_fit();
}

}  // namespace

bool Tunnel::Pump() {
  Flush(to_caller_, caller_);
  for (;;) {
    if (!trusted_ && server_.valid() && calls_ > kMaxUntrustedCalls) return false;
    Flush(to_server_, server_);
    const Progress up = ReadCaller();
    const Progress down = ReadServer();
    if (up == Progress::kEnded || down == Progress::kEnded) return false;
    if (up == Progress::kBlocked && down == Progress::kBlocked) return true;
  }
}

Tunnel::Progress Tunnel::ReadCaller() {
  Chunk chunk;
  const size_t room =
      trusted_ ? chunk.size() : std::min(chunk.size(), kMaxUntrustedBytes - received_);
  if (!to_server_.empty() || room == 0) return Progress::kBlocked;
  const absl::StatusOr<size_t> count =
      caller_.TryReceive(std::as_writable_bytes(std::span(chunk).first(room)));
  if (!count.ok()) return Progress::kEnded;
  if (*count == 0) return Progress::kBlocked;
  received_ += *count;
  bool open = true;
  if (tls_.has_value()) {
    open = tls_->Decrypt({chunk.data(), *count}, to_server_, to_caller_);
    Flush(to_caller_, caller_);
  } else {
    to_server_.assign(chunk.data(), *count);
  }
  if (!trusted_) CountCalls(to_server_);
  return open ? Progress::kMoved : Progress::kEnded;
}

Tunnel::Progress Tunnel::ReadServer() {
  if (!to_caller_.empty() || !server_.valid()) return Progress::kBlocked;
  Chunk chunk;
  const absl::StatusOr<size_t> count = server_.TryReceive(std::as_writable_bytes(std::span(chunk)));
  if (!count.ok()) return Progress::kEnded;
  if (*count == 0) return Progress::kBlocked;
  if (!tls_.has_value()) {
    to_caller_.assign(chunk.data(), *count);
  } else if (!tls_->Encrypt({chunk.data(), *count}, to_caller_)) {
    return Progress::kEnded;
  }
  Flush(to_caller_, caller_);
  return Progress::kMoved;
}

// A frame's header is nine bytes, which begin with three of length and one of type.
void Tunnel::CountCalls(absl::string_view plain) {
  constexpr size_t kHeaderBytes = 9;
  constexpr size_t kHeadersFrame = 1;
  for (const char next : plain) {
    if (to_next_frame_ > 0) {
      --to_next_frame_;
      continue;
    }
    frame_header_.push_back(next);
    if (frame_header_.size() < kHeaderBytes) continue;
    const auto byte = [this](int i) -> size_t { return static_cast<uint8_t>(frame_header_[i]); };
    to_next_frame_ = byte(0) << 16 | byte(1) << 8 | byte(2);
    if (byte(3) == kHeadersFrame) ++calls_;
    frame_header_.clear();
  }
}

}  // namespace stayline::lighthouse
