#include "cli/fault_injector.h"

#include <vector>

#include "absl/time/clock.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"

namespace stayline::cli {

FaultInjector::FaultInjector(absl::Duration period, std::optional<int> max_kills)
    : period_(period), max_kills_(max_kills), kill_at_(SteadyNow() + period) {}

absl::Time FaultInjector::wake_at() const {
  return kill_at_ > SteadyNow() ? kill_at_ : absl::InfiniteFuture();
}

void FaultInjector::KillIfDue(Slots& slots, RunRecord& record) {
  if (SteadyNow() < kill_at_ || kills_ == max_kills_) return;
  std::vector<Slot*> victims;
  int needed = 0;
  for (Slot& slot : slots) {
    if (slot.process == nullptr) continue;
    // One at a time: the record counts a replica as a holder until it has been seen to end.
    if (slot.killed_at.has_value() || slot.scaled_away) return;
    if (slot.page->stage == StatusPage::Stage::kFinishing) return;
    if (record.CanSpare(slot.name)) {
      victims.push_back(&slot);
    } else if (++needed > 1) {
      return;  // Only one can be the last holder, so there is none.
    }
  }
  if (victims.empty()) return;
  Slot& victim = *victims[RandomNonce() % victims.size()];
  victim.killed_at = absl::Now();
  victim.process->KillShard(RandomNonce());
  LogInfo("killing ", victim.name.text);
  record.OnKill(victim.name, *victim.killed_at);
  ++kills_;
  kill_at_ = SteadyNow() + period_;
}

}  // namespace stayline::cli
