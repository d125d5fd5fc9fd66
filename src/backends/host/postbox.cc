#include "backends/host/postbox.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/status.h"
#include "device/memory.h"

namespace stayline::host {
namespace {

constexpr size_t kPieceBytes = size_t{64} << 10;

}  // namespace

void Postbox::Post(Transfers& from, Transfers::iterator transfer) {
  Transfers& queue = transfer->sends() ? sends_ : receives_;
  queue.splice(queue.end(), from, transfer);
}

bool Postbox::Advance(bool make_room, Transfers& done) {
  bool moved = AdvanceSends(done);
  moved |= Match(done);
  return ReadOn(make_room) || moved;
}

bool Postbox::AdvanceSends(Transfers& done) {
  if (sends_.empty()) return false;
  const Bytes header = BytesOf(sends_.front().descriptor);
  const Bytes payload = sends_.front().bytes;
  const size_t of_header = std::min(sent_, header.size());
  const std::array<Bytes, 2> rest = {header.subspan(of_header), payload.subspan(sent_ - of_header)};
  const size_t written = channel_.Write(
      std::span(rest.begin() + (rest[0].empty() ? 1 : 0), rest.end() - (rest[1].empty() ? 1 : 0)));
  sent_ += written;
  if (sent_ == header.size() + payload.size()) {
    sent_ = 0;
    done.splice(done.end(), sends_, sends_.begin());
  }
  return written > 0;
}

bool Postbox::Match(Transfers& done) {
  bool matched = false;
  for (auto message = messages_.begin(); message != messages_.end() && mismatch_.ok();) {
    const auto receive =
        std::ranges::find(receives_, message->descriptor.sequence,
                          [](const Transfer& one) { return one.descriptor.sequence; });
    if (message->receiver.empty() && receive != receives_.end()) {
      const std::string sent = ShapeOf(message->descriptor.shape());
      if (const std::string expected = ShapeOf(receive->descriptor.shape()); sent != expected) {
        mismatch_ = Error(kRanksDisagree, "ranks disagree on the message with tag ",
                          receive->descriptor.sequence, ": the sender has ", sent,
                          " and the receiver has ", expected);
        return true;
      }
      std::byte* next = receive->bytes.data();
      for (const std::vector<std::byte>& piece : message->set_aside) {
        next = std::ranges::copy(piece, next).out;
      }
      message->set_aside.clear();
      message->receiver.splice(message->receiver.end(), receives_, receive);
      matched = true;
    }
    if (message->receiver.empty() || message->missing() > 0) {
      ++message;
      continue;
    }
    done.splice(done.end(), message->receiver);
    message = messages_.erase(message);
    matched = true;
  }
  return matched;
}

bool Postbox::ReadOn(bool make_room) {
  if (!mismatch_.ok() || !(make_room || Receiving())) return false;
  if (messages_.empty() || messages_.back().missing() == 0) {
    const std::byte* header = channel_.Peek(sizeof(Descriptor));
    if (header == nullptr) return false;
    std::memcpy(&messages_.emplace_back().descriptor, header, sizeof(Descriptor));
    channel_.Consume(sizeof(Descriptor));
    return true;
  }

  Message& message = messages_.back();
  size_t read = 0;
  if (!message.receiver.empty()) {
    read = channel_.Read(message.receiver.front().bytes.subspan(message.arrived));
  } else if (make_room) {
    std::array<std::byte, kPieceBytes> piece;
    read = channel_.Read(std::span(piece).first(std::min(piece.size(), message.missing())));
    if (read > 0) message.set_aside.emplace_back(piece.begin(), piece.begin() + read);
  }
  message.arrived += read;
  return read > 0;
}

bool Postbox::Receiving() const {
  return !receives_.empty() || (!messages_.empty() && !messages_.back().receiver.empty());
}

pollfd Postbox::BeginSleep(bool make_room) {
  const bool to_read = (make_room || Receiving()) && channel_.read_error().ok();
  return to_read || has_sends() ? channel_.BeginSleep(to_read, has_sends()) : pollfd{.fd = -1};
}

absl::Status Postbox::error() const {
  RETURN_IF_ERROR(mismatch_);
  if (has_sends()) RETURN_IF_ERROR(channel_.write_error());
  return Receiving() ? channel_.read_error() : absl::OkStatus();
}

const Transfer* Postbox::MostUrgent() const {
  const Transfer* urgent = nullptr;
  const auto consider = [&urgent](const Transfers& transfers) {
    for (const Transfer& transfer : transfers) {
      if (urgent == nullptr || transfer.deadline < urgent->deadline) urgent = &transfer;
    }
  };
  consider(sends_);
  consider(receives_);
  if (!messages_.empty()) consider(messages_.back().receiver);
  return urgent;
}

void Postbox::MoveAllTo(Transfers& to) {
  to.splice(to.end(), sends_);
  to.splice(to.end(), receives_);
  for (Message& message : messages_) to.splice(to.end(), message.receiver);
  messages_.clear();
}

}  // namespace stayline::host
