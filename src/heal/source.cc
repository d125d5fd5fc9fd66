#include "heal/source.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "device/memory.h"
#include "heal/staging.h"
#include "heal/transfer.h"

namespace stayline::heal {
namespace {

absl::Status SendSealed(const net::Socket& socket, Bytes bytes, const Request& request,
                        const net::Waiter& waiter) {
  RETURN_IF_ERROR(socket.Send(BytesOf(Seal::Of(bytes, request)), waiter));
  return socket.Send(bytes, waiter);
}

}  // namespace

Source::Source(net::Listener& listener, QuorumId quorum, Snapshot snapshot,
               std::function<void(const absl::Status&)> on_error)
    : on_error_(std::move(on_error)),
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
  RETURN_IF_ERROR(SendSealed(joiner, BytesOf(manifest_), {}, waiter));
  Staging staging;
  for (;;) {
    Request request;
    RETURN_IF_ERROR(joiner.Receive(MutableBytesOf(request), waiter));
    RETURN_IF_ERROR(waiter.Check());
    const Buffer whole =
        request.buffer < buffers_.size() ? AsBytes(buffers_[request.buffer].buffer) : Buffer();
    if (request.offset > whole.count ||
        request.size > std::min(whole.count - request.offset, kChunkBytes)) {
      return Error(kCorrupt, "it asked for bytes outside of the state, or for too many");
    }
    ASSIGN_OR_RETURN(const Bytes bytes, staging.Read(whole.Slice(request.offset, request.size)));
    RETURN_IF_ERROR(SendSealed(joiner, bytes, request, waiter));
  }
}

}  // namespace stayline::heal
