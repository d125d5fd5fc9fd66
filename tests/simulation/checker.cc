#include "tests/simulation/checker.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"

namespace stayline::simulation {

void Checker::OnFinishedWork(const Round& round, const ReplicaName& member) {
  finished_[round].insert(member);
}

void Checker::OnTrusted(const Round& vote, const char* what) {
  if (damage_[vote].size() > 1) throw Violation(absl::StrCat("G10: the members differ at ", what));
}

void Checker::OnCommit(const Round& round, const protocol::Quorum& quorum,
                       const std::vector<Gradient>& gradients, const Model& model) {
  for (const protocol::Member& member : quorum.members) {
    if (finished_[round].contains(member.name)) continue;
    throw Violation("G2: a step committed that " + member.name.text + " did not finish");
  }
  for (const Gradient& gradient : gradients) {
    if (gradient.nan_at != 0) throw Violation("G10: a gradient that is not finite was applied");
    if (gradient.samples == 0 || gradient.from_weights == model.weights) continue;
    throw Violation("G3: a gradient from other weights went into a step");
  }
}

void Checker::OnVersion(const Version& version, const Model& model) {
  const std::pair state(model.weights, model.assigner.position());
  if (states_.try_emplace(version, state).first->second == state) return;
  throw Violation(absl::StrCat("G1: two states have the version of step ", version.step.value(),
                               " and quorum ", ToString(version.committed_by)));
}

void Checker::OnHeal(const std::optional<Version>& from, const Version& to) {
  if (!from.has_value() || from->step <= to.step) return;
  throw Violation(
      absl::StrCat("G4: a replica healed from step ", from->step.value(), " to ", to.step.value()));
}

void Checker::OnQuorum(const protocol::Quorum& quorum, int64_t heard) {
  const int64_t step = quorum.version.step;
  if (step < heard - 1) {
    throw Violation(absl::StrCat("G4: a quorum starts at step ", step,
                                 " while a connected replica is at ", heard));
  }
  if (step < heard && quorum.lost_step < heard) throw Violation("G4: a loss goes unreported");
}

void Checker::OnWholeBatch(const std::vector<Gradient>& gradients, int64_t size) {
  for (const Gradient& gradient : gradients) size -= std::popcount(gradient.samples);
  if (size != 0) throw Violation("G11: a step committed with a part of its batch");
}

uint64_t Checker::CountSamples(uint64_t seen, const std::vector<Gradient>& gradients,
                               const Position& position, bool epoch_ended) {
  for (const Gradient& gradient : gradients) {
    if ((seen & gradient.samples) != 0) throw Violation("G7: a sample was used twice");
    seen |= gradient.samples;
  }
  if (!epoch_ended) return seen;
  for (const int64_t sample : position.skipped()) seen |= uint64_t{1} << sample;
  if (seen != (uint64_t{1} << kSamples) - 1) throw Violation("G7: an epoch missed a sample");
  return 0;
}

void Checker::OnHeld(const void* life, Step step) { held_[life] = std::max(held_[life], step); }

// One that is left may be a step behind, if the last vote did not reach it. If that one has
// crashed, the loss is not this replica's doing.
void Checker::OnDeparture(const void* life, Step step, bool others_were_to_stay) {
  held_.erase(life);
  const auto carries_on = [step](const auto& other) { return other.second >= step - 1; };
  // One that was to stay may have left too, and saved the step that it had.
  const int64_t enough = step - (others_were_to_stay ? 1 : 0);
  if (saved_ >= enough || std::ranges::any_of(held_, carries_on)) return;
  throw Violation(
      absl::StrCat("G9: the last holder of step ", step.value(), " left without saving"));
}

void Checker::OnPruned(Step left) const {
  if (left < saved_) throw Violation("G9: the newest complete checkpoint was removed");
}

void Checker::OnFinish(Step step) const {
  if (saved_ < step) throw Violation("G9: the job finished, and its last state is not on disk");
}

}  // namespace stayline::simulation
