#include "backends/host/link_setup.h"

#include "backends/host/memory_channel.h"
#include "backends/host/socket_channel.h"
#include "base/status.h"

namespace stayline::host {

absl::StatusOr<std::unique_ptr<Channel>> LinkSetup::Advance() {
  if (unanswered()) {
    ASSIGN_OR_RETURN(const bool answered, call_->Advance());
    if (!answered) return nullptr;
    socket_ = std::move(*call_).TakeSocket();
    call_.reset();
    socket_.SetLinkTimeout(absl::InfiniteDuration());
  }
  if (socket_.is_local()) {
    ASSIGN_OR_RETURN(const bool settled, is_caller_ ? OfferMemory() : TakeMemory());
    if (!settled) return nullptr;
  }
  if (!memory_.has_value()) return MakeSocketChannel(std::move(socket_));
  return MakeMemoryChannel(std::move(socket_), *std::move(memory_), is_caller_ ? 1 : 0);
}

pollfd LinkSetup::interest() const {
  return unanswered() ? call_->interest() : pollfd{.fd = socket_.fd(), .events = POLLIN};
}

// A new socket has room for the one byte that each side sends.
absl::StatusOr<bool> LinkSetup::OfferMemory() {
  if (!std::exchange(offered_, true)) {
    Fd memory = SharedMemory::Allocate(MemoryChannelBytes()).value_or(Fd());
    TryMap(memory);
    if (!memory_.has_value()) memory = Fd();
    RETURN_IF_ERROR(socket_.TrySendFd(memory).status());
  }
  uint8_t mapped = 0;
  ASSIGN_OR_RETURN(const size_t received, socket_.TryReceive(MutableBytesOf(mapped)));
  if (received > 0 && mapped == 0) memory_.reset();
  return received > 0;
}

absl::StatusOr<bool> LinkSetup::TakeMemory() {
  ASSIGN_OR_RETURN(const std::optional<Fd> offer, socket_.TryReceiveFd());
  if (!offer.has_value()) return false;
  TryMap(*offer);
  const uint8_t mapped = memory_.has_value() ? 1 : 0;
  const Bytes reply = BytesOf(mapped);
  RETURN_IF_ERROR(socket_.TrySend({&reply, 1}).status());
  return true;
}

void LinkSetup::TryMap(const Fd& memory) {
  absl::StatusOr<SharedMemory> mapping = SharedMemory::Map(memory, MemoryChannelBytes());
  if (mapping.ok()) memory_ = *std::move(mapping);
}

}  // namespace stayline::host
