#include "wrappers/baby/child_channel.h"

#include <utility>

#include "base/status.h"

namespace stayline::baby {

ChildChannel::ChildChannel(net::Socket socket, SharedMemory memory)
    : socket_(std::move(socket)), memory_(std::move(memory)) {}

absl::StatusOr<ChildChannel> ChildChannel::Create(net::Socket socket, const Fd& arena,
                                                  const net::Waiter& waiter) {
  ASSIGN_OR_RETURN(const Fd file, SharedMemory::Allocate(sizeof(Shared)));
  ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Map(file, sizeof(Shared)));
  RETURN_IF_ERROR(socket.SendFd(arena, waiter));
  RETURN_IF_ERROR(socket.SendFd(file, waiter));
  ChildChannel channel(std::move(socket), std::move(memory));
  for (Fd& doorbell : channel.doorbells_) {
    ASSIGN_OR_RETURN(doorbell, net::OpenEvent());
    RETURN_IF_ERROR(channel.socket_.SendFd(doorbell, waiter));
  }
  return channel;
}

absl::StatusOr<ChildChannel> ChildChannel::Accept(net::Socket socket, Fd& arena,
                                                  const net::Waiter& waiter) {
  ASSIGN_OR_RETURN(arena, socket.ReceiveFd(waiter));
  ASSIGN_OR_RETURN(const Fd file, socket.ReceiveFd(waiter));
  ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Map(file, sizeof(Shared)));
  ChildChannel channel(std::move(socket), std::move(memory));
  for (Fd& doorbell : channel.doorbells_) {
    ASSIGN_OR_RETURN(doorbell, channel.socket_.ReceiveFd(waiter));
  }
  return channel;
}

}  // namespace stayline::baby
