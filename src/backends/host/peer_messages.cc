#include "backends/host/peer_messages.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/status.h"

namespace stayline::host {
namespace {

constexpr size_t kPieceBytes = size_t{64} << 10;

std::pair<int64_t, uint64_t> AddressOf(const Descriptor& message) {
  return {message.sequence, message.topic};
}

}  // namespace

void PeerMessages::Connect(const absl::StatusOr<Channel*>& channel) {
  if (channel_ != nullptr) return;
  channel_ = channel.value_or(nullptr);
  link_error_ = channel.status();
}

void PeerMessages::Post(Transfers& from, Transfers::iterator transfer) {
  Transfers& queue = transfer->sends() ? sends_ : receives_;
  queue.splice(queue.end(), from, transfer);
}

bool PeerMessages::Advance(bool make_room, Transfers& done) {
  if (channel_ == nullptr) return false;
  bool moved = AdvanceSends(done);
  moved |= Match(done);
  return ReadOn(make_room) || moved;
}

bool PeerMessages::HasMessageFor(const Transfer& receive) const {
  const auto address = AddressOf(receive.descriptor);
  const auto fits = [&address](const auto& one) { return AddressOf(one.descriptor) == address; };
  const auto is_free = [&fits](const Message& one) { return one.receiver.empty() && fits(one); };
  return std::ranges::count_if(messages_, is_free) > std::ranges::count_if(receives_, fits);
}

bool PeerMessages::AdvanceSends(Transfers& done) {
  if (sends_.empty() || !fault_.ok()) return false;
  const Transfer& send = sends_.front();
  const Bytes header = BytesOf(send.descriptor);
  const size_t of_header = std::min(sent_, header.size());
  const std::array<Bytes, 2> rest = {header.subspan(of_header), Unsent(send, sent_ - of_header)};
  if (!fault_.ok()) return true;
  const size_t written = channel_->Write(
      std::span(rest.begin() + (rest[0].empty() ? 1 : 0), rest.end() - (rest[1].empty() ? 1 : 0)));
  sent_ += written;
  if (sent_ == header.size() + send.bytes.size()) {
    sent_ = fetched_ = 0;
    done.splice(done.end(), sends_, sends_.begin());
  }
  return written > 0;
}

Bytes PeerMessages::Unsent(const Transfer& send, size_t offset) {
  if (send.stager == nullptr || send.bytes.empty()) return send.bytes.subspan(offset);
  const Bytes window = send.stager->window();
  if (offset == fetched_) {
    fetched_ = std::min(offset + window.size(), send.bytes.size());
    Copy(send, CopyOp::Way::kFetch, offset, fetched_ - offset);
  }
  return window.subspan(offset % window.size(), fetched_ - offset);
}

bool PeerMessages::Match(Transfers& done) {
  bool matched = false;
  for (auto message = messages_.begin(); message != messages_.end() && fault_.ok();) {
    const auto receive =
        std::ranges::find(receives_, AddressOf(message->descriptor),
                          [](const Transfer& one) { return AddressOf(one.descriptor); });
    if (message->receiver.empty() && receive != receives_.end()) {
      const std::string sent = message->descriptor.Payload();
      if (const std::string expected = receive->descriptor.Payload(); sent != expected) {
        fault_ = Error(kRanksDisagree, "ranks disagree on the message with tag ",
                       receive->descriptor.sequence, ": the sender has ", sent,
                       " and the receiver has ", expected);
        return true;
      }
      for (size_t offset = 0; const std::vector<std::byte>& piece : message->set_aside) {
        Place(*receive, std::exchange(offset, offset + piece.size()), piece);
      }
      message->set_aside.clear();
      message->receiver.splice(message->receiver.end(), receives_, receive);
      matched = true;
    }
    if (message->receiver.empty() || message->missing() > 0 || !fault_.ok()) {
      ++message;
      continue;
    }
    done.splice(done.end(), message->receiver);
    message = messages_.erase(message);
    matched = true;
  }
  return matched;
}

bool PeerMessages::ReadOn(bool make_room) {
  if (!fault_.ok() || !(make_room || Receiving())) return false;
  if (messages_.empty() || messages_.back().missing() == 0) {
    const std::byte* header = channel_->Peek(sizeof(Descriptor));
    if (header == nullptr) return false;
    std::memcpy(&messages_.emplace_back().descriptor, header, sizeof(Descriptor));
    channel_->Consume(sizeof(Descriptor));
    return true;
  }

  Message& message = messages_.back();
  size_t read = 0;
  if (!message.receiver.empty()) {
    read = ReadInto(message.receiver.front(), message.arrived);
  } else if (make_room) {
    std::array<std::byte, kPieceBytes> piece;
    read = channel_->Read(std::span(piece).first(std::min(piece.size(), message.missing())));
    if (read > 0) message.set_aside.emplace_back(piece.begin(), piece.begin() + read);
  }
  message.arrived += read;
  return read > 0;
}

size_t PeerMessages::ReadInto(const Transfer& receive, size_t offset) {
  const MutableBytes rest = receive.bytes.subspan(offset);
  if (receive.stager == nullptr) return channel_->Read(rest);
  const MutableBytes window = receive.stager->window();
  const size_t read = channel_->Read(window.first(std::min(window.size(), rest.size())));
  if (read > 0) Copy(receive, CopyOp::Way::kDeliver, offset, read);
  return read;
}

void PeerMessages::Place(const Transfer& receive, size_t offset, Bytes piece) {
  const bool direct = receive.stager == nullptr;
  std::ranges::copy(piece, direct ? &receive.bytes[offset] : receive.stager->window().data());
  if (!direct) Copy(receive, CopyOp::Way::kDeliver, offset, piece.size());
}

void PeerMessages::Copy(const Transfer& transfer, CopyOp::Way way, size_t offset, size_t bytes) {
  const CopyOp copy = {.way = way, .far = transfer.bytes.data() + offset, .bytes = bytes};
  if (fault_.ok()) fault_ = transfer.stager->Copy({&copy, 1}, transfer.deadline);
}

bool PeerMessages::Receiving() const {
  return !receives_.empty() || (!messages_.empty() && !messages_.back().receiver.empty());
}

pollfd PeerMessages::BeginSleep(bool make_room) {
  if (channel_ == nullptr) return {.fd = -1};
  const bool to_read = (make_room || Receiving()) && channel_->read_error().ok();
  return to_read || has_sends() ? channel_->BeginSleep(to_read, has_sends()) : pollfd{.fd = -1};
}

absl::Status PeerMessages::error() const {
  RETURN_IF_ERROR(fault_);
  RETURN_IF_ERROR(link_error_);
  if (channel_ == nullptr) return absl::OkStatus();
  if (has_sends()) RETURN_IF_ERROR(channel_->write_error());
  return Receiving() ? channel_->read_error() : absl::OkStatus();
}

const Transfer* PeerMessages::MostUrgent() const {
  const Transfer* urgent = nullptr;
  const auto consider = [&urgent](const Transfers& transfers) {
    for (const Transfer& transfer : transfers) {
      if (urgent == nullptr || transfer.deadline < urgent->deadline) urgent = &transfer;
    }
  };
  consider(sends_);
  consider(receives_);
  for (const Message& message : messages_) consider(message.receiver);
  return urgent;
}

void PeerMessages::MoveAllTo(Transfers& to) {
  to.splice(to.end(), sends_);
  to.splice(to.end(), receives_);
  for (Message& message : messages_) to.splice(to.end(), message.receiver);
  messages_.clear();
}

}  // namespace stayline::host
