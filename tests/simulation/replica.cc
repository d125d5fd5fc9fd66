#include "tests/simulation/replica.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/match.h"

#include "base/overloaded.h"
#include "base/suspects.h"
#include "stayline/errors.h"

namespace stayline::simulation {
namespace {

namespace action = protocol::action;
using protocol::StepKind;

// Some of the machine's rare branches show in what it says.
constexpr std::array<std::pair<const char*, const char*>, 13> kToldBranches = {{
    {"resumed from step", "a checkpoint is loaded"},
    {"a checkpoint is passed over", "a checkpoint lacks a shard's file"},
    {"saved step", "a checkpoint is saved"},
    {"the disk has stalled, and", "a disk stalls"},
    {"does not keep up", "a checkpoint is left out"},
    {"could not save the job's state", "a last save fails"},
    {"has a NaN or an infinity", "a NaN costs a retry"},
    {" tries. Look at", "a NaN persists"},
    {"and will be healed", "damage is found"},
    {"again, after healing", "a replica is damaged again"},
    {"with no majority", "replicas differ with no majority"},
    {"steps in a row from committing", "a replica gives up after its vetoes"},
    {"of the step's contributors are left", "too few contributors are left to keep a step"},
}};

void Hear(World& world, absl::string_view line) {
  for (const auto& [phrase, branch] : kToldBranches) {
    if (absl::StrContains(line, phrase)) world.Reach(branch);
  }
}

protocol::ReplicaMachine::Options OptionsOf(World& world, int index,
                                            std::optional<protocol::LastStep> predecessor) {
  const Scenario& scenario = world.scenario;
  const uint64_t nonce = scenario.init_sync ? world.scheduler.Nonce() : 0;
  return {.identity = {.job = "job",
                       .replica = {{static_cast<char>('a' + index)}},
                       .shard_count = scenario.shards,
                       .incarnation = world.scheduler.Nonce(),
                       .min_replicas = scenario.min_replicas,
                       .standing = {.version = Version{.committed_by = {.nonce = nonce}}},
                       .max_replicas = scenario.max_replicas,
                       .keeps_checkpoints = scenario.checkpoints,
                       .auto_saves = scenario.checkpoints,
                       .predecessor = predecessor},
          .timeout = absl::Milliseconds(scenario.timeout),
          .max_vetoes = 3,
          .checkpoints = {.steps = scenario.checkpoints ? 8 : 0, .keep = 2}};
}

}  // namespace

Replica::Replica(World& world, int index, std::optional<protocol::LastStep> predecessor)
    : Replica(world, index, OptionsOf(world, index, predecessor)) {}

Replica::Replica(World& world, int index, const protocol::ReplicaMachine::Options& options)
    : world_(world),
      scheduler_(world.scheduler),
      index_(index),
      machine_(options, [&world] { return world.scheduler.Nonce(); }),
      reports_(world.scenario.shards) {
  scheduler_.Trace(name().text, " starts");
  for (const auto& [phrase, branch] : kToldBranches) world.tally.try_emplace(branch);
  const uint64_t weights = rules().version()->committed_by.nonce;
  for (int i = 0; i < world.scenario.shards; ++i) shards_.emplace_back(world, *this, i, weights);
  if (index == 0) world.first_weights.insert(weights);
  CheckRestoredState();
  if (!world.listed.empty()) failover_.emplace(world, *this, options.identity);
  Beat();
}

void Replica::Do(std::function<void()> event) {
  backlog_.push_back(std::move(event));
  if (frozen()) return;
  for (const auto& next : std::exchange(backlog_, {})) {
    if (!alive_) return;
    next();
    FollowFailover();
    ApplyEffects();
  }
  Run();
}

void Replica::WakeAt(Millis when) {
  scheduler_.At(when, [this] { Do([] {}); });
}

void Replica::Run() {
  while (alive_ && Advance()) {
  }
  if (!alive_ || machine_.wake_at() == absl::InfiniteFuture()) return;
  const Millis due = absl::ToUnixMillis(machine_.wake_at() + absl::Microseconds(999));
  if (std::exchange(timer_at_, due) != due) WakeAt(due);
}

bool Replica::Advance() {
  if (std::ranges::any_of(shards_, &Shard::Advance)) return true;
  if (std::ranges::all_of(shards_, [](const Shard& shard) { return shard.program().ended(); })) {
    End();
  } else if (std::ranges::all_of(reports_, [](const auto& report) { return report.has_value(); })) {
    std::vector<protocol::Report> all;
    for (auto& report : reports_) all.push_back(*std::exchange(report, std::nullopt));
    absl::StatusOr<protocol::Report> combined = protocol::Combine(all);
    if (!combined.ok()) throw Violation(absl::StrCat("G2: ", combined.status().message()));
    OnReport(*std::move(combined));
  } else if (scheduler_.time() >= machine_.wake_at()) {
    Dispatch(machine_.OnWake({scheduler_.time(), scheduler_.time()}));
  } else {
    return false;
  }
  return true;
}

void Replica::OnReport(protocol::Report report) {
  const auto actions = machine_.OnReport(std::move(report), {scheduler_.time(), scheduler_.time()});
  if (std::exchange(loading_, false)) CheckRestoredState();
  Dispatch(actions);
}

void Replica::Dispatch(const std::vector<protocol::Action>& actions) {
  ApplyEffects();
  for (const protocol::Action& action : actions) {
    Observe(action);
    for (Shard& shard : shards_) {
      shard.Enqueue(action);
      if (std::holds_alternative<protocol::ShardZeroAction>(action)) break;
    }
  }
}

void Replica::Observe(const protocol::Action& action) {
  const Overloaded observe = {
      [&](const action::Return& answer) {
        hands_back_ = scheduler_.Chance(world_.odds.hand_back);
        world_.hands_back |= hands_back_;
        if (!answer.status.ok()) Hear(world_, answer.status.message());
      },
      [&](const action::OpenPeers&) { before_restoring_ = rules().version(); },
      [&](const action::OpenCheckpoint&) { before_restoring_ = rules().version(); },
      [&](const action::Restore& next) { loading_ = next.stage == action::Restore::Stage::kLoad; },
      [&](const action::Record& record) {
        if (record.logged) scheduler_.Trace(name().text, ": ", record.event.reason);
        Hear(world_, record.event.reason);
        excused_from_saving_ |= absl::StrContains(record.event.reason, "with no majority");
      },
      [&](const action::BeginSnapshot& snapshot) { snapshot_is_compared_ = snapshot.hashes; },
      [&](const action::KeepSnapshot&) {
        if (!snapshot_is_compared_) return;
        for (Checker& checker : world_.checkers) checker.OnTrusted(last_vote_, "a snapshot");
      },
      [&](const action::MarkStepBegun& mark) { last_step_ = {mark.step, mark.step, true}; },
      [&](const action::MarkCommitted& mark) {
        scheduler_.Trace(name().text, " commits step ", mark.held - 1);
        last_step_ = {mark.held, Step(mark.held - 1), false};
        world_.checkers[0].OnHeld(this, mark.held);
        excused_from_saving_ = false;
        ++world_.commits;
      },
      [&](const action::AdviseResume&) {
        world_.Reach("a replica saves before it goes");
        if (!rules().chosen()) world_.Reach("a replica saves with no word from a lighthouse");
      },
      [](const auto&) {}};
  std::visit([&](const auto& some) { std::visit(observe, some); }, action);
}

void Replica::CheckRestoredState() {
  const Version& version = *rules().version();
  Checker::OnHeal(before_restoring_, version);
  world_.checkers[0].OnHeld(this, version.step);
  for (int i = 0; i < std::ssize(shards_); ++i) {
    world_.checkers[i].OnVersion(version, shards_[i].model());
  }
}

void Replica::OnBallot(const Round& vote) {
  last_vote_ = vote;
  for (int i = 0; i < std::ssize(shards_); ++i) {
    world_.checkers[i].OnBallot(vote, shards_[i].damage_to_find());
  }
}

void Replica::OnBallots(const Round& vote, std::span<const protocol::Ballot> ballots) {
  const protocol::QuorumSlot& slot = shards_[0].peers().slot();
  const protocol::Verdict verdict = protocol::Count(slot.quorum->members, ballots);
  const StepKind kind = ballots[0].kind;
  others_stay_ = ballots[slot.rank].leaves != 0 &&
                 std::ranges::count(ballots, 0, &protocol::Ballot::leaves) > 0;
  if (verdict.states_differ() && kind == StepKind::kAudit) {
    world_.Reach("damage is found before a save");
  }
  const bool joins = !slot.self().holds && ballots[0].version == slot.quorum->version;
  if (!verdict.outcome.committed || kind == StepKind::kReadOnly) return;
  if (kind == StepKind::kTrain && !joins) return;
  const char* unless_joining = kind == StepKind::kAudit ? "a checkpoint" : "the end";
  for (Checker& checker : world_.checkers) {
    checker.OnTrusted(vote, kind == StepKind::kTrain ? "a joiner's first step" : unless_joining);
  }
}

void Replica::ApplyEffects() {
  const protocol::Effects effects = machine_.TakeEffects();
  for (const protocol::Upward& message : effects.messages) Tell(message);
  for (const protocol::Effects::Line& line : effects.log) {
    scheduler_.Trace(line.text);
    Hear(world_, line.text);
  }
  if (effects.interruption) Interrupt(effects.interruption->quorum, effects.interruption->reason);
}

void Replica::Interrupt(QuorumId quorum, const absl::Status& reason) {
  if (!interruptions_.try_emplace(quorum, reason).second) return;
  machine_.OnInterruption(quorum, reason);
  for (Shard& shard : shards_) {
    if (shard.peers().IsIn(quorum)) shard.peers().Close();
  }
}

absl::Status Replica::interruption(QuorumId quorum) const {
  const auto found = interruptions_.find(quorum);
  return found == interruptions_.end() ? absl::OkStatus() : found->second;
}

void Replica::End() {
  scheduler_.Trace(name().text, " ends: ", rules().dismissal().message());
  world_.finished |= rules().dismissal().code() == kJobFinished;
  if (world_.scenario.checkpoints && !world_.finished && !excused_from_saving_ &&
      rules().version().has_value()) {
    CheckDeparture();
  }
  ResetConnections();
  if (stream_ != nullptr || failover_.has_value()) CloseStreams(world_.Hop(index_));
  alive_ = false;
}

// A state that has just come from a launcher's memory is that launcher's to save.
void Replica::CheckDeparture() {
  const Version version = rules().version().value_or(Version());
  const bool from_memory = version.committed_by.counter == 0 && world_.scenario.launchers > 0;
  world_.checkers[0].OnDeparture(this, from_memory ? Step() : version.step, others_stay_);
}

void Replica::Beat() {
  if (!alive_) return;
  scheduler_.After(kBeat, [this] { Beat(); });
  if (frozen()) return;
  Do([this] {
    if (failover_.has_value()) failover_->Connect();
    if (stream_ == nullptr) return Connect();
    const bool waits = std::ranges::all_of(shards_, &Shard::program_waits);
    machine_.OnHeartbeatDue(waits, scheduler_.time());
  });
}

void Replica::Connect() {
  if (failover_.has_value()) {
    if (!failover_->address().has_value()) return;
    world_.homes[index_] = world_.listed[*failover_->address()];
  }
  if (!world_.homes[index_]->alive() || !rules().dismissal().ok()) return;
  stream_ = &world_.homes[index_]->Accept(*this);
  machine_.OnConnected();
}

void Replica::FollowFailover() {
  if (!alive_ || !failover_.has_value()) return;
  if (!rules().dismissal().ok()) return failover_->Close(world_.Hop(index_));
  if (!failover_->Advance()) return;
  if (Stream* old = std::exchange(stream_, nullptr)) {
    old->lighthouse.Break(*old, world_.Hop(index_), 0);
    machine_.OnDisconnected({kPeerLost, "is between two lighthouses"});
    ApplyEffects();
  }
  Connect();
}

void Replica::CloseStreams(Millis delay) {
  if (stream_ != nullptr) stream_->lighthouse.Break(*stream_, delay, 0);
  if (failover_.has_value()) failover_->Close(delay);
}

void Replica::Tell(const protocol::Upward& message) {
  if (stream_ == nullptr) return;
  stream_->lighthouse.Send(*stream_, message);
  const auto* ready = std::get_if<protocol::Ready>(&message);
  if (ready == nullptr) return;
  if (absl::StrContains(ready->exit.reason, "not at the step that it expected"))
    world_.Reach("an offer is turned down");
  if (!scheduler_.Chance(world_.odds.late_ready)) return;
  scheduler_.After(world_.Lasting(scheduler_.Between(50, 1500)), [this, message] {
    if (!alive_ || stream_ == nullptr) return;
    world_.Reach("a copy of an old ready arrives");
    stream_->lighthouse.Send(*stream_, message, true);
  });
}

void Replica::OnMessage(Stream& stream, const protocol::Downward& message) {
  Do([this, &stream, message] {
    if (stream.for_presence) return failover_->OnMessage(stream, message);
    if (stream_ != &stream) return;
    if (const auto* released = std::get_if<protocol::Released>(&message)) {
      world_.Reach(released->saver.text.empty() ? "a quorum carries a leaver's state on"
                                                : "another replica has saved for a leaver");
    }
    if (std::holds_alternative<protocol::Overdue>(message)) {
      CheckDeparture();
      return Crash(false);
    }
    machine_.OnMessage(message, scheduler_.time());
  });
}

void Replica::OnDisconnected(Stream& stream) {
  Do([this, &stream] {
    if (stream.for_presence) return failover_->OnDisconnected(stream);
    if (stream_ != &stream) return;
    stream_ = nullptr;
    machine_.OnDisconnected({kPeerLost, "has lost the lighthouse"});
  });
}

void Replica::Crash(bool vanish) {
  if (!alive_) return;
  // The neighbours of a large process hear of its death before the lighthouse does.
  const bool large = !vanish && rules().slot().has_value() && scheduler_.Chance(30);
  if (large) {
    const protocol::QuorumSlot slot = *rules().slot();
    const auto death = WithSuspects({kPeerLost, "it has died"}, Suspicion::kDead, {slot.rank});
    for (const protocol::Member& member : slot.quorum->members) {
      Replica* peer = world_.replicas[IndexOf(member)];
      scheduler_.After(0, [=] { peer->Do([=] { peer->Interrupt(slot.quorum->id, death); }); });
    }
  }
  if (!vanish) ResetConnections();
  if (stream_ != nullptr || failover_.has_value()) {
    const Millis closing = world_.Hop(index_) + (large ? kHeartbeatTimeout / 2 : 0);
    CloseStreams(vanish ? 10 * kHeartbeatTimeout : closing);
  }
  alive_ = false;
  for (Shard& shard : shards_) shard.StopServing();
}

// Shard 0 lives to tell the lighthouse.
void Replica::LoseShard() {
  Do([this] {
    world_.Reach("a replica loses a shard");
    machine_.OnLoss({kPeerLost, "a shard is lost"});
    ApplyEffects();
    stream_ = nullptr;
    Crash(false);
  });
}

void Replica::Freeze(Millis span) {
  frozen_until_ = scheduler_.now() + span;
  WakeAt(frozen_until_);
}

void Replica::ResetConnections() {
  for (Shard& shard : shards_) shard.peers().Close();
}

void Replica::Request(protocol::Request::Kind kind) {
  Do([this, kind] { machine_.OnRequest({kind}); });
}

}  // namespace stayline::simulation
