#include "lighthouse/quorum/selection.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace stayline::lighthouse {
namespace {

using Replicas = std::vector<const Replica*>;

// G4. Some other replica holds a state that is at most one step older than the newest.
bool CanDoWithout(const Replica* replica, const Replicas& replicas, int64_t newest) {
  return std::ranges::any_of(replicas, [&](auto* other) {
    return other != replica && other->step() >= std::max<int64_t>(newest - 1, 0);
  });
}

// Leaves out whoever has a part in the most faults, and again until none is left. So a replica that
// is cut off from all goes, rather than all the others.
void AvoidFaults(Selection& selection, const Policy& policy) {
  Replicas& chosen = selection.chosen;
  std::vector<Fault> faults = policy.faults;
  int64_t newest = 0;
  for (const Replica* replica : chosen) newest = std::max(newest, replica->step());
  while (!faults.empty() && std::ssize(chosen) > policy.min_replicas) {
    std::map<ReplicaName, int> parts;  // In how many faults each of the chosen has one.
    for (const Replica* replica : chosen) parts[replica->hello.replica] = 0;
    std::erase_if(faults,
                  [&](auto& f) { return !parts.contains(f.first) || !parts.contains(f.second); });
    for (const Fault& fault : faults) {
      ++parts[fault.first];
      if (fault.second != fault.first) ++parts[fault.second];
    }
    const auto guilt = [&](const Replica* r) {
      const int count = parts[r->hello.replica];
      return std::tuple(count > 0 && CanDoWithout(r, chosen, newest) ? count : 0, !r->incumbent(),
                        -r->step(), r->name());
    };
    const Replica* worst = std::ranges::max(chosen, {}, guilt);
    if (std::get<0>(guilt(worst)) == 0) return;
    const auto concerns = [&name = worst->hello.replica](const Fault& fault) {
      return fault.first == name || fault.second == name;
    };
    selection.standby.emplace_back(worst, std::ranges::find_if(faults, concerns)->reason);
    std::erase(chosen, worst);
  }
}

void KeepToSize(Selection& selection, const Policy& policy) {
  Replicas& chosen = selection.chosen;
  int64_t size = policy.max_replicas > 0 ? policy.max_replicas : std::ssize(chosen);
  std::string reason = absl::StrCat("it is a spare, as max_replicas is ", policy.max_replicas);
  const int64_t incumbents = std::ranges::count_if(chosen, &Replica::incumbent);
  if (incumbents < size &&
      std::ranges::any_of(chosen, [](auto* r) { return r->incumbent() && r->shrink_only; })) {
    size = incumbents;
    reason = "the members have set shrink_only";
  }
  size = std::max<int64_t>(size, policy.min_replicas);
  if (std::ssize(chosen) <= size) return;

  // Incumbents keep their places, except to a replica whose history is longer than theirs.
  std::ranges::stable_sort(chosen, std::greater(),
                           [](auto* r) { return std::pair(r->incumbent(), r->step()); });
  const auto furthest = std::ranges::max_element(
      chosen, {}, [](auto* r) { return std::pair(r->step(), !r->awaits_first()); });
  std::rotate(chosen.begin(), furthest, furthest + 1);
  for (; std::ssize(chosen) > size; chosen.pop_back()) {
    selection.standby.emplace_back(chosen.back(), reason);
  }
  std::ranges::sort(chosen, {}, &Replica::name);
}

}  // namespace

Selection Choose(std::vector<const Replica*> candidates, const Policy& policy) {
  Selection selection = {.chosen = std::move(candidates)};
  AvoidFaults(selection, policy);
  KeepToSize(selection, policy);
  return selection;
}

}  // namespace stayline::lighthouse
