#include "cli/event_file.h"

#include <algorithm>
#include <utility>

namespace stayline::cli {
namespace {

constexpr off_t kLongestEventFile = off_t{32} << 20;
constexpr absl::Duration kShortestGap = absl::Milliseconds(200);
// The gap between kept commits is the run's age over this. A month then has 20,000 of each replica.
constexpr int kGapsInAnAge = 2000;
constexpr int kEventChannel = 0;

}  // namespace

EventFile::EventFile(const std::filesystem::path& path)
    : queue_(LineQueue::kUsualCapacity, std::nullopt, AppendTo(path, kLongestEventFile)) {}

void EventFile::Add(const Event& event) {
  if (!begun_at_.has_value()) begun_at_ = event.time;
  Stretch& stretch = stretches_[event.replica];
  if (event.kind != Event::Kind::kCommit) {
    if (event.kind == Event::Kind::kEnd) {
      for (auto& [replica, other] : stretches_) EndStretch(other);
    }
    EndStretch(stretch);
  } else if (event.time < stretch.keep_at) {
    stretch.held = event;
    return;
  } else {
    stretch = {event.time + std::max(kShortestGap, (event.time - *begun_at_) / kGapsInAnAge), {}};
  }
  queue_.Push(kEventChannel, event.ToLine());
}

void EventFile::Flush(absl::Duration patience) { queue_.Flush(patience); }

void EventFile::EndStretch(Stretch& stretch) {
  const std::optional<Event> last = std::exchange(stretch, {}).held;
  if (last.has_value()) queue_.Push(kEventChannel, last->ToLine());
}

}  // namespace stayline::cli
