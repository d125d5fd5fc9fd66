#include "cli/resize.h"

#include <span>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "base/status.h"

namespace stayline::cli {

absl::Status Resize(Slots& slots, int count, const std::string& stem, const RunRecord& record) {
  std::vector<Slot*> wanted;
  for (Slot& slot : slots) {
    if (slot.wanted()) wanted.push_back(&slot);
  }
  for (int index = 0; std::ssize(wanted) < count; ++index) {
    if (index == std::ssize(slots)) {
      ASSIGN_OR_RETURN(StatusPage page, StatusPage::Create());
      slots.push_back({index, {absl::StrCat(stem, "-", index)}, std::move(page)});
    }
    Slot& slot = slots[index];
    if (slot.wanted()) continue;
    slot.start_at = SteadyNow();
    slot.failures = {};
    wanted.push_back(&slot);
  }

  std::ranges::stable_sort(wanted, std::greater(), [&](const Slot* slot) {
    const bool stays = slot->process != nullptr && !slot->scaled_away && !slot->killed_at;
    return std::tuple(stays && record.Holds(slot->name), stays && slot->has_trained(),
                      !record.began() && slot->index == 0, stays);
  });
  for (Slot* slot : std::span(wanted).subspan(count)) {
    slot->start_at = absl::InfiniteFuture();
    slot->scaled_away = true;
    if (slot->process != nullptr) slot->process->Stop();
  }
  return absl::OkStatus();
}

}  // namespace stayline::cli
