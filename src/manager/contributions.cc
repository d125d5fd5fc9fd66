#include "manager/contributions.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace stayline {

bool Overlap(const Buffer& one, const Buffer& other) {
  const auto begin = [](const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); };
  return one.device == other.device &&
         std::max(begin(one), begin(other)) <
             std::min(begin(one) + one.bytes(), begin(other) + other.bytes());
}

void Contributions::Add(Operation operation, OperationRole role) {
  size_t after = entries_.size();
  while (after > 0 && !Overlap(operation.output, entries_[after - 1].operation.input)) --after;
  entries_.push_back({std::move(operation), role, after});
}

std::optional<Work> Contributions::Obstacle() const {
  return finished_ < entries_[sent_].after ? entries_[finished_].work : std::nullopt;
}

size_t Contributions::Send() {
  const Entry& entry = entries_[sent_];
  overwritten_ |= entry.after > 0;
  spoilt_ |= Overlap(entry.operation.input, entry.operation.output);
  return sent_++;
}

std::vector<Work> Contributions::Works() const {
  std::vector<Work> works;
  for (const Entry& entry : entries_) {
    if (entry.work.has_value()) works.push_back(*entry.work);
  }
  return works;
}

void Contributions::Rewind() {
  for (Entry& entry : entries_) entry.work.reset();
  if (!overwritten_) finished_ = 0;
  sent_ = finished_;
}

Contributions Contributions::Restart(size_t finished) {
  Contributions next;
  next.sent_ = next.finished_ = finished;
  next.overwritten_ = finished > 0;
  return std::exchange(*this, std::move(next));
}

}  // namespace stayline
