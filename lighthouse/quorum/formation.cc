#include "lighthouse/quorum/formation.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

#include "base/text.h"
#include "lighthouse/quorum/lateness.h"

namespace stayline::lighthouse {
namespace {

using protocol::Intent;
using protocol::StepKind;
using Replicas = std::vector<const Replica*>;

constexpr absl::Duration kLeastGain = absl::Milliseconds(10);

template <typename Predicate>
Replicas Select(const Replicas& replicas, Predicate predicate) {
  Replicas selected;
  std::ranges::copy_if(replicas, std::back_inserter(selected), predicate);
  return selected;
}

std::string Names(const Replicas& replicas) {
  std::vector<std::string> names;
  for (const Replica* replica : replicas) names.push_back(replica->name());
  return JoinNames(names);
}

// The order of versions, except among those that no quorum has committed, whose nonces say nothing.
// There a member's goes first: replicas that sync rarely have trained long before their first step.
// Of equals the first by name is taken, as PyTorch takes rank 0.
auto Precedence(const Replica* replica) {
  const std::optional<Version>& version = replica->ready->version;
  const auto [step, quorum] = version.value_or(Version());
  const bool committed = quorum.counter > 0;
  return std::tuple(version.has_value(), step, quorum.counter, !replica->awaits_first(),
                    !committed && replica->incumbent(), committed ? quorum.nonce : 0);
}

// Each rule gives a reason to wait, or an empty string.
class Formation {
 public:
  Formation(const Situation& situation, const Settings& settings)
      : situation_(situation),
        settings_(settings),
        askers_(Select(situation.replicas, [](auto* r) { return r->ready.has_value(); })),
        ready_(Choose(askers_, situation.policy).chosen),
        busy_(Select(situation.replicas, [](auto* r) { return !r->ready.has_value(); })) {
    if (!ready_.empty()) best_ = std::ranges::max(ready_, {}, Precedence)->ready->version;
    holders_ = Select(ready_, [this](auto* r) { return r->ready->version == best_; });
    const auto begun =
        std::ranges::find_if(holders_, [](auto* r) { return r->member && r->underway(); });
    if (begun != holders_.end()) assignment_ = (*begun)->ready->intent.assigned_by;
  }

  Decision Decide() const {
    Decision decision = Decline();
    if (ready_.empty() || !decision.declined.empty()) return decision;
    for (const auto rule :
         {&Formation::AwaitReconnection, &Formation::AwaitMembers, &Formation::AwaitEnough,
          &Formation::AwaitState, &Formation::AwaitStarters, &Formation::AwaitLongestHistory,
          &Formation::AwaitLeader}) {
      if (std::string reason = (this->*rule)(); !reason.empty()) return {.waiting = reason};
    }
    return {.quorum = Form(), .chosen = ready_};
  }

 private:
  Decision Decline() const {
    Decision decision;
    const std::string common = assignment_.has_value() ? WhyNoneKeeps() : "";
    const std::set<const Replica*> holders(holders_.begin(), holders_.end());
    for (const Replica* replica : Select(askers_, std::mem_fn(&Replica::underway))) {
      std::string reason = common;
      if (!holders.contains(replica)) reason = "the others go on without this replica";
      if (!replica->member) reason = "the others have regrouped without this replica";
      if (!reason.empty()) decision.declined.emplace_back(replica, std::move(reason));
    }
    if (!AwaitState().empty() && AwaitReconnection().empty() && AwaitMembers().empty()) {
      for (const Replica* replica : Select(askers_, [](auto* r) { return r->ready->may_resume; })) {
        decision.declined.emplace_back(replica, "nobody is there to heal from");
      }
    }
    return decision;
  }

  // A step is kept by all of the quorum's holders that are left, or by none.
  std::string WhyNoneKeeps() const {
    if (!situation_.may_keep(best_->step)) return "members keep dying, perhaps of a sample";
    const Replicas others = Select(holders_, [this](auto* r) { return r->member && !Keeps(r); });
    if (!others.empty()) return absl::StrCat("the step is over on ", Names(others));
    auto left = std::ranges::count_if(holders_, [this](auto* r) { return Keeps(r); });
    if (!AwaitMembers().empty()) left += std::ranges::count_if(busy_, &Replica::member);
    return left < situation_.policy.min_replicas ? "fewer than min_replicas are left" : "";
  }

  bool Keeps(const Replica* replica) const {
    return replica->member && replica->ready->version == best_ &&
           replica->ready->intent.assigned_by == assignment_;
  }

  // A new lighthouse knows nothing, so it lets the replicas of an earlier one find it first.
  std::string AwaitReconnection() const {
    if (situation_.just_started) {
      return "the lighthouse has just started, and gives running replicas time to reconnect";
    }
    if (!situation_.elsewhere.empty()) {
      return absl::StrCat("waiting for ", JoinNames(situation_.elsewhere),
                          " to use the same lighthouse");
    }
    if (situation_.absent.empty()) return "";
    return absl::StrCat("waiting for ", JoinNames(situation_.absent), " to reconnect");
  }

  // The latest quorum goes on for as long as it likes; the join timeout starts only when one of its
  // members wants another. This is what keeps a job to one history.
  std::string AwaitMembers() const {
    const auto is_member = [](const Replica* replica) { return replica->member; };
    const Replicas busy =
        Select(busy_, [this](auto* r) { return r->member && situation_.now < r->awaited_until; });
    // Members never arrive at quite the same time. With less patience than this, each quorum could
    // lose one, whose return would end the next.
    const absl::Duration patience = std::max(settings_.join_timeout, settings_.heartbeat_timeout);
    const Replicas waiting = Select(askers_, is_member);
    absl::Duration slack;
    for (const Replica* replica : waiting) slack = std::max(slack, replica->ready->slack);
    if (busy.empty() || HaveWaited(waiting, patience + slack)) return "";
    return absl::StrCat("waiting for ", Names(busy), " to reach a step boundary");
  }

  std::string AwaitEnough() const {
    if (std::ssize(ready_) < situation_.policy.min_replicas) {
      return absl::StrCat("only ", Names(ready_), ready_.size() == 1 ? " is" : " are",
                          " ready, and min_replicas is ", situation_.policy.min_replicas);
    }
    return "";
  }

  std::string AwaitState() const {
    if (!best_.has_value()) return "no replica that is ready holds a whole state";
    if (holders_.front()->awaits_first()) return protocol::kWaitingForReplicaZero;
    return "";
  }

  // Before the first step and after the last, nobody's training is held up by waiting for a replica
  // that is still loading.
  std::string AwaitStarters() const {
    const bool starting = std::ranges::none_of(askers_, &Replica::member);
    // A job whose quorum has ended on the way from another lighthouse has no members here.
    const bool moved = situation_.has_standbys && best_->committed_by.counter > 0 &&
                       situation_.departed.step <= best_->step &&
                       std::ranges::any_of(holders_, [](auto* r) { return r->hello.sequence > 0; });
    const Replicas awaited = Select(busy_, [&](auto* r) {
      return r->stays() && (r->sequence > 0 ? starting : (starting && !moved) || Finishing());
    });
    if (awaited.empty() || HaveWaited(holders_, settings_.join_timeout)) return "";
    return absl::StrCat("waiting for ", Names(awaited), " to get ready");
  }

  // G4. A replica that is one step ahead is given up in the end: the vote reached it alone, and it
  // may hang. One that is further ahead never is, as long as it lives.
  std::string AwaitLongestHistory() const {
    const int64_t tolerated = best_->step + (HaveWaited(holders_, settings_.join_timeout) ? 1 : 0);
    const Replicas ahead = Select(busy_, [&](auto* r) { return r->step() > tolerated; });
    if (!ahead.empty()) return absl::StrCat("waiting for the newer state of ", Names(ahead));

    const Departed& departed = situation_.departed;
    if (departed.step > best_->step && situation_.now < departed.may_return_until) {
      return absl::StrCat("waiting for ", departed.name, " to come back with step ",
                          departed.step.value());
    }
    return "";
  }

  // What follows a validation, or the job's end, is mostly the leader's to do. One that is late
  // between steps is probably at such work now, so it has no successor yet.
  std::string AwaitLeader() const {
    const Replica* leader = situation_.absent_leader;
    if (leader == nullptr || !leader->pace.between_steps || NextStep().kind == StepKind::kTrain) {
      return "";
    }
    return absl::StrCat("waiting for the leader, ", leader->name(), ", which is late");
  }

  // Whether the share that a joiner takes off the others saves them more time than its heal costs.
  bool JoinersAreWorthTheWait() const {
    const absl::Duration heal_time = HealTime(situation_.replicas);
    const auto gains = [&](const Replica* r) {
      return r->ready->assigns_samples &&
             r->pace.compute_time / std::ssize(ready_) > heal_time + kLeastGain;
    };
    return heal_time > absl::ZeroDuration() && std::ranges::any_of(holders_, gains);
  }

  protocol::Quorum Form() const {
    protocol::Quorum quorum = {.version = *best_,
                               .intent = NextStep(),
                               .lost_step = situation_.departed.step,
                               .min_replicas = situation_.policy.min_replicas};
    for (const Replica* replica : situation_.replicas) {
      if (replica->step() > best_->step)
        quorum.lost_step = std::max(quorum.lost_step, replica->version->step);
    }
    // A step that is kept, or read-only, is taken by those that ask for it, while the rest wait.
    const Replicas chosen = Select(ready_, [&](auto* r) {
      if (assignment_.has_value()) return Keeps(r);
      return !quorum.intent.read_only() || r->ready->intent.GoesWith(quorum.intent);
    });
    quorum.one_step = chosen.size() < ready_.size();
    quorum.leader_away =
        situation_.absent_leader != nullptr && quorum.intent.kind == StepKind::kTrain;
    // Joiners normally heal while the others compute. At the start, or when the others are too few,
    // it is better to wait for their work.
    const bool all_contribute = best_->step == 0 || quorum.intent.read_only() ||
                                std::ssize(holders_) < quorum.min_replicas ||
                                (holders_.size() < ready_.size() && JoinersAreWorthTheWait());
    for (const Replica* replica : chosen) {
      const bool holds = replica->ready->version == best_;
      quorum.members.push_back({.name = replica->hello.replica,
                                .shards = replica->ready->shards,
                                .holds = holds,
                                .contributes = holds || all_contribute});
    }
    const auto leader = std::ranges::max_element(chosen, {}, [this](auto* r) {
      const bool leads = r->ready->leads;
      return std::tuple(r->ready->version == best_, leads, leads && r->incumbent());
    });
    quorum.leader = Rank(static_cast<int>(leader - chosen.begin()));
    quorum.checkpoints = (*leader)->ready->checkpoints;
    for (const Replica* replica : ready_) quorum.checkpoints.FillFrom(replica->ready->checkpoints);
    return quorum;
  }

  // At any version a program's read-only steps come before the step that moves on. The leader's is
  // first, since a quorum without the leader would choose another.
  Intent NextStep() const {
    if (assignment_.has_value()) return {.assigned_by = assignment_};
    const Replicas readers = Select(holders_, [](auto* r) { return r->ready->intent.read_only(); });
    if (!readers.empty()) {
      return std::ranges::max(readers, {}, [](auto* r) { return r->ready->leads; })->ready->intent;
    }
    return {.kind = Finishing() ? StepKind::kFinish : StepKind::kTrain};
  }

  bool Finishing() const {
    return std::ranges::all_of(holders_,
                               [](auto* r) { return r->ready->intent.kind == StepKind::kFinish; });
  }

  bool HaveWaited(const Replicas& ready, absl::Duration span) const {
    return std::ranges::any_of(ready,
                               [&](auto* r) { return situation_.now >= r->ready_at + span; });
  }

  const Situation& situation_;
  const Settings& settings_;
  const Replicas askers_;
  const Replicas ready_;  // Those of them that are not kept on standby.
  const Replicas busy_;
  std::optional<Version> best_;
  Replicas holders_;  // The ready replicas at the best version.
  std::optional<QuorumId>
      assignment_;  // The quorum that assigned the step which they have begun, if any.
};

}  // namespace

Decision Decide(const Situation& situation, const Settings& settings) {
  return Formation(situation, settings).Decide();
}

}  // namespace stayline::lighthouse
