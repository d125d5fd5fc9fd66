#include "heal/source.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "device/checksum.h"
#include "device/memory.h"
#include "heal/staging.h"

namespace stayline::heal {
namespace {

absl::Status SendChunk(const net::Socket& socket, Bytes bytes, const Request& request,
                       const net::Waiter& waiter) {
  RETURN_IF_ERROR(socket.Send(BytesOf(ChunkHeader::Of(bytes, request)), waiter));
  return socket.Send(bytes, waiter);
}

absl::Status SendChecksum(const net::Socket& socket, const Buffer& chunk,
                          const net::Waiter& waiter) {
  ASSIGN_OR_RETURN(const uint64_t checksum, Checksum(chunk));
  return socket.Send(BytesOf(ChunkHeader{chunk.bytes(), checksum}), waiter);
}

bool HasInput(const net::Socket& socket) {
  pollfd input = {.fd = socket.fd(), .events = POLLIN};
  return socket.has_buffered_input() || poll(&input, 1, 0) > 0;
}

}  // namespace

Source::Source(net::Listener& listener, QuorumId quorum, Snapshot snapshot,
               std::optional<GpuLink> gpu_link, std::function<void(const absl::Status&)> on_error)
    : on_error_(std::move(on_error)),
      gpu_link_(std::move(gpu_link)),
      snapshot_(std::move(snapshot)),
      buffers_(snapshot_.Buffers()),
      manifest_(EncodeManifest(snapshot_)),
      acceptor_([this, &listener, quorum](const std::stop_token& stop) {
        Report(AcceptJoiners(listener, quorum, stop));
      }) {}

void Source::Report(const absl::Status& ending) const {
  if (!muted_ && ending.code() != kPeerLost && ending.code() != kAborted) {
    on_error_(Annotate(ending, "cannot serve a joiner"));
  }
}

absl::Status Source::AcceptJoiners(net::Listener& listener, QuorumId quorum,
                                   const std::stop_token& stop) const {
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(absl::InfiniteDuration(), stop));
  std::vector<std::jthread> servers;
  for (;;) {
    ASSIGN_OR_RETURN(net::Listener::Accepted joiner, listener.Accept(SessionOf(quorum), waiter));
    servers.emplace_back([this, &stop, socket = std::move(joiner.socket)] {
      Report(Serve(socket, stop));
      socket.Shutdown();
    });
  }
}

absl::Status Source::Serve(const net::Socket& joiner, const std::stop_token& stop) const {
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(absl::InfiniteDuration(), stop));
  RETURN_IF_ERROR(SendChunk(joiner, BytesOf(manifest_), {}, waiter));
  Staging staging;
  for (std::optional<WireRequest> next;;) {
    ASSIGN_OR_RETURN(const WireRequest ask, next.has_value() ? *std::exchange(next, std::nullopt)
                                                             : ReceiveAsk(joiner, waiter));
    RETURN_IF_ERROR(waiter.Check());
    if (ask.gpu_link_to >= 0) {
      RETURN_IF_ERROR(SendOverGpuLink(joiner, ask, waiter, stop));
      continue;
    }
    const Buffer chunk = ChunkOf(buffers_, ask.request);
    if (ask.checksum_only != 0) {
      RETURN_IF_ERROR(SendChecksum(joiner, chunk, waiter));
      continue;
    }
    Buffer ahead;
    if (OnGpu(chunk) && HasInput(joiner)) {
      ASSIGN_OR_RETURN(next, ReceiveAsk(joiner, waiter));
      if (next->wants_bytes_on_socket()) ahead = ChunkOf(buffers_, next->request);
    }
    ASSIGN_OR_RETURN(const Bytes bytes, staging.Read(chunk, ahead));
    RETURN_IF_ERROR(SendChunk(joiner, bytes, ask.request, waiter));
  }
}

absl::StatusOr<WireRequest> Source::ReceiveAsk(const net::Socket& joiner,
                                               const net::Waiter& waiter) const {
  WireRequest ask;
  RETURN_IF_ERROR(joiner.Receive(MutableBytesOf(ask), waiter));
  const auto& [buffer, offset, size] = ask.request;
  const uint64_t most = ask.wants_bytes_on_socket() ? kChunkBytes : kGpuChunkBytes;
  if (buffer >= buffers_.size() || offset > buffers_[buffer].buffer.bytes() ||
      size > std::min(buffers_[buffer].buffer.bytes() - offset, most)) {
    return Error(kCorrupt, "it asked for bytes outside of the state, or for too many");
  }
  return ask;
}

absl::Status Source::SendOverGpuLink(const net::Socket& joiner, const WireRequest& ask,
                                     const net::Waiter& waiter, const std::stop_token& stop) const {
  const Buffer chunk = ChunkOf(buffers_, ask.request);
  if (!gpu_link_.has_value() || !gpu_link_->Carries(chunk))
    return joiner.Send(BytesOf(ChunkHeader()), waiter);
  RETURN_IF_ERROR(SendChecksum(joiner, chunk, waiter));
  // The joiner sees a failure too, and asks again.
  gpu_link_->send(chunk, Rank(static_cast<int>(ask.gpu_link_to)), stop).IgnoreError();
  return absl::OkStatus();
}

}  // namespace stayline::heal
