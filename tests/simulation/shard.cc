#include "tests/simulation/shard.h"

#include <algorithm>
#include <utility>

#include "stayline/errors.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {

namespace action = protocol::action;
namespace result = protocol::result;
using Inbox = Peers::Inbox;
using protocol::WriteStage;
using Stage = action::Restore::Stage;

Shard::Shard(World& world, Replica& replica, int index, uint64_t weights)
    : world_(world),
      replica_(replica),
      index_(index),
      model_{weights, SampleAssigner(world.scenario.sampler)},
      peers_(world, replica, index),
      program_(world, replica, index, model_, peers_) {}

bool Shard::Advance() {
  const Millis now = world_.scheduler.now();
  // Another thread keeps the step, while the training thread computes or hangs.
  if ((now < hung_until_ && !program_.keeps_step()) || now < busy_until_) return false;
  if (poll_) {
    std::optional<protocol::Report> result = poll_();
    if (!result.has_value()) return false;
    poll_ = nullptr;
    for_all_shards_ ? replica_.OnShardReport(index_, *std::move(result))
                    : replica_.OnReport(*std::move(result));
    return true;
  }
  if (actions_.empty()) return program_.Advance();
  const protocol::Action next = std::move(actions_.front());
  actions_.pop_front();
  for_all_shards_ = std::holds_alternative<protocol::SharedAction>(next);
  deadline_ = now + world_.scenario.timeout;
  const auto take = [this](const auto& kind) { Take(kind); };
  std::visit([&](const auto& some) { std::visit(take, some); }, next);
  return true;
}

void Shard::After(Millis span, Poll poll) {
  busy_until_ = world_.scheduler.now() + span;
  if (span > 0) replica_.WakeAt(busy_until_);
  poll_ = std::move(poll);
}

void Shard::AwaitInQuorum(std::function<std::optional<absl::Status>()> status) {
  poll_ = [this, status = std::move(status)]() -> std::optional<protocol::Report> {
    const std::optional<absl::Status> ended = status();
    if (!ended.has_value()) return std::nullopt;
    if (!ended->ok()) replica_.Interrupt(peers_.quorum().id, *ended);
    return result::Done{*ended};
  };
}

void Shard::Take(const action::Return& action) {
  if (std::exchange(serves_on_, false)) serving_.reset();
  if (action.outcome.committed) damage_to_find_ = model_.damage;
  program_.OnReturn(action);
}

void Shard::Take(const action::Connect& action) {
  if (action.slot.quorum->id.counter == 0) world_.Reach("a read-only step is taken alone");
  serves_on_ = false;
  serving_.reset();
  votes_ = 0;
  program_.OnQuorum();
  peers_.Connect(action.slot);
  AwaitInQuorum([this]() -> std::optional<absl::Status> {
    if (!peers_.interruption().ok()) return peers_.interruption();
    const auto connected = [](const Inbox& inbox) { return inbox.connected; };
    const auto ended = peers_.Await(connected, &Inbox::votes_closed, deadline_);
    // Nothing says who is to blame for a connection that was never made.
    return ended.has_value() ? absl::Status(ended->code(), ended->message()) : ended;
  });
}

void Shard::Take(const action::Serve& /*action*/) {
  serving_ = peers_.quorum().id;
  After(0, [] { return result::Done(); });
}

void Shard::Take(const action::EndHealing& /*action*/) {
  if (!serves_on_) serving_.reset();
}

void Shard::Take(const action::BreakOff& /*action*/) {
  serves_on_ = true;
  peers_.CloseGroup();
}

void Shard::Take(const action::BeginFinish& /*action*/) { peers_.CloseGroup(); }

void Shard::Take(const action::Disconnect& /*action*/) {
  if (!serves_on_) serving_.reset();
  peers_.Close();
}

void Shard::Take(const action::HashState& action) {
  const auto& window = action.window;
  const bool seen = !window || (model_.damage - window->offset) % kStateBytes < window->size;
  if (!window.has_value()) damage_to_find_ = model_.damage;
  result::Digest digest = {.digest = seen ? model_.damage : 0,
                           .affordable_kib = static_cast<uint32_t>(world_.scheduler.Between(0, 9))};
  After(0, [digest] { return digest; });
}

std::optional<absl::Status> Shard::ReadFromSource(bool weights) {
  const std::vector<protocol::Member>& members = peers_.quorum().members;
  const protocol::Member* holder = nullptr;
  while (holder == nullptr || !holder->holds) {
    holder = &members[world_.scheduler.Nonce() % members.size()];
  }
  Replica& replica = *world_.replicas[IndexOf(*holder)];
  const Shard& source = replica.shard(index_);
  if (source.serving_ != peers_.quorum().id || replica.frozen()) {
    const auto ended = peers_.Await([](auto&) { return false; }, &Inbox::votes_closed, deadline_);
    return ended.has_value() ? absl::Status(ended->code(), ended->message()) : ended;
  }
  (weights ? first_half_ : incoming_) = source.model_;
  return absl::OkStatus();
}

std::optional<absl::Status> Shard::Pull() {
  if (incoming_.has_value()) return absl::OkStatus();
  const bool first = !first_half_.has_value();
  std::optional<absl::Status> read = ReadFromSource(first);
  if (!read.has_value() || !read->ok()) return read;
  if (first) {
    busy_until_ = world_.scheduler.now() + world_.scheduler.Between(1, 60);
    replica_.WakeAt(busy_until_);
    return std::nullopt;
  }
  incoming_->weights = first_half_->weights;
  incoming_->damage = std::max(incoming_->damage, first_half_->damage);
  if (!peers_.interruption().ok()) world_.Reach("a heal outlasts its quorum");
  return absl::OkStatus();
}

void Shard::Take(const action::OpenPeers& /*action*/) {
  After(world_.scheduler.Between(1, 30), nullptr);
  AwaitInQuorum([this] {
    const std::optional<absl::Status> opened = ReadFromSource(true);
    first_half_.reset();
    incoming_.reset();
    return opened;
  });
}

void Shard::Take(const action::OpenCheckpoint& action) {
  const bool from_memory = action.folder == protocol::Folder::kMemory;
  const Files& files =
      from_memory ? world_.MemoryOf(replica_.index())[index_] : world_.disk[index_];
  const auto file = files.find(action.version);
  if (from_memory && file != files.end()) world_.Reach("a snapshot is read from memory");
  if (file != files.end()) incoming_ = file->second;
  const absl::Status found(file != files.end() ? absl::StatusCode::kOk : kAborted, "it is missing");
  After(world_.scheduler.Between(0, 20), [found] { return result::Done{found}; });
}

void Shard::Take(const action::Restore& action) {
  if (action.stage == Stage::kCopy) world_.Reach("a heal is staged");
  if (action.stage == Stage::kOverwrite) model_.weights = world_.scheduler.Nonce();
  if (action.stage == Stage::kLoad) {
    model_ = *incoming_;
    damage_to_find_ = model_.damage;
  }
  AwaitInQuorum([this, stage = action.stage] {
    const std::optional<absl::Status> pulled = stage == Stage::kCheck ? absl::OkStatus() : Pull();
    if (pulled && !pulled->ok() && stage == Stage::kOverwrite) {
      world_.Reach("a heal leaves no version");
    }
    return pulled;
  });
}

void Shard::Take(const action::BeginSnapshot& action) {
  if (action.optional && world_.scheduler.Chance(5))
    return After(0, [] { return result::Snapshot(); });
  snapshot_ = {action, model_};
  snapshot_->action.to_memory &= world_.scenario.launchers > 0;
  // Members that have just committed together can audit each other before one of them saves.
  for (Replica* other : world_.replicas) {
    const QuorumId quorum = action.version.committed_by;
    if (!action.hashes && replica_.rules().IsIn(quorum) && other->rules().IsIn(quorum) &&
        other->rules().version() == action.version &&
        other->shard(index_).damage_to_find_ != damage_to_find_) {
      throw Violation("G10: a state that the members differ in is saved");
    }
  }
  // The slot that does not have the newest is overwritten.
  Files& memory = world_.MemoryOf(replica_.index())[index_];
  if (snapshot_->action.to_memory && memory.size() > 1) memory.erase(memory.begin());
  if (action.to_folder.has_value()) {
    if (action.to_folder == protocol::Folder::kAside) replica_.NoteUnsaved();
    write_ = std::make_shared<Write>(Write{*snapshot_});
    const bool hangs = world_.scheduler.Chance(world_.odds.hung_disk);
    AdvanceWrite(hangs ? world_.Lasting(world_.scheduler.Between(1000, 7000))
                       : world_.scheduler.Between(1, 100));
  }
  After(0, [this] { return result::Snapshot{{}, true, snapshot_->action.to_memory}; });
}

void Shard::Take(const action::AwaitSnapshot& /*action*/) {
  if (snapshot_->model.weights != model_.weights) {
    throw Violation("G1: the state has changed while a snapshot was taken");
  }
  if (snapshot_->action.hashes) damage_to_find_ = snapshot_->model.damage;
  After(world_.scheduler.Between(0, 1),
        [this] { return result::Digest{.digest = snapshot_->model.damage | 2}; });
}

void Shard::Take(const action::KeepSnapshot& /*action*/) {
  const auto [begun, model] = *std::exchange(snapshot_, std::nullopt);
  if (!begun.to_memory) return;
  world_.checkers[index_].OnVersion(begun.version, model);
  world_.MemoryOf(replica_.index())[index_].insert_or_assign(begun.version, model);
  if (!replica_.rules().slot() || !replica_.rules().slot()->leads()) {
    world_.Reach("a follower keeps a snapshot");
  }
}

void Shard::Take(const action::Release& /*action*/) {
  if (snapshot_.has_value()) world_.Reach("a snapshot is dropped");
  snapshot_.reset();
}

void Shard::AdvanceWrite(Millis span) {
  write_->moved_at = world_.scheduler.now();
  world_.scheduler.After(span, [this, write = write_] {
    replica_.Do([this, write] {
      if (write == write_) OnWriteStage(*write);
    });
  });
}

void Shard::OnWriteStage(Write& write) {
  const auto& [begun, model] = write.of;
  if (write.result.stage == WriteStage::kWriting) {
    if (world_.scheduler.Chance(world_.odds.full_disk)) {
      write.result.status = {kExhausted, "the disk is full"};
      return replica_.NoteUnsaved();
    }
    write.result.stage = WriteStage::kDrafted;
    if (write.publishes) AdvanceWrite(world_.scheduler.Between(0, 30));
    return;
  }
  write.result.stage = WriteStage::kVerified;
  if (begun.to_folder == protocol::Folder::kAside) return;
  world_.Publish(index_, begun.version, model);
  const Files& files = world_.disk[index_];
  for (auto older = std::reverse_iterator(files.find(begun.version));
       older != files.rend() && std::ssize(write.result.whole) < begun.older_kept; ++older) {
    write.result.whole.push_back(older->first);
  }
  if (world_.scheduler.Chance(world_.odds.crash_in_save)) replica_.Crash(false);
}

void Shard::Take(const action::AwaitWrite& action) {
  const auto millis = [](absl::Duration span) {
    return absl::ToInt64Milliseconds(std::min(span, absl::Hours(1)));
  };
  const Millis until = std::min(world_.scheduler.now() + millis(action.longest),
                                write_->moved_at + millis(action.patience));
  if (until > world_.scheduler.now()) replica_.WakeAt(until);
  After(0, [this, until, stage = action.stage]() -> std::optional<protocol::Report> {
    result::Write result = write_->result;
    if (result.stage >= stage || !result.status.ok()) return result;
    if (world_.scheduler.now() < until) return std::nullopt;
    result.idle = absl::Milliseconds(world_.scheduler.now() - write_->moved_at);
    return result;
  });
}

void Shard::Take(const action::PublishDraft& /*action*/) {
  write_->publishes = true;
  if (write_->result.stage == WriteStage::kDrafted) AdvanceWrite(world_.scheduler.Between(0, 30));
}

void Shard::Take(const action::RemoveBefore& action) {
  write_->result.stage = WriteStage::kOver;
  if (write_->of.action.to_folder == protocol::Folder::kAside) return;
  Files& files = world_.disk[index_];
  files.erase(files.begin(), files.lower_bound(action.oldest_kept));
  world_.CheckDisk();
}

void Shard::Take(const action::EndWrite& /*action*/) { write_ = nullptr; }

void Shard::Take(const action::ExchangeBallots& action) {
  const bool closed = peers_.From(peers_.slot().self()).votes_closed;
  for (const protocol::Member& member : peers_.quorum().members) {
    if (member.name != replica_.name() && world_.scheduler.Chance(world_.odds.lost_ballot)) {
      world_.Reach("a ballot reaches only some");
      peers_.Post(member, [](Inbox& inbox) { inbox.group_closed = inbox.votes_closed = true; });
      peers_.From(member).cut = true;
    }
    if (!closed) peers_.Post(member, [action](Inbox& to) { to.ballots.push_back(action.ballot); });
  }
  const Round vote = {peers_.quorum().id, votes_++};
  replica_.OnBallot(vote);
  After(0, [this, vote]() -> std::optional<protocol::Report> {
    const auto voted = [&](const Inbox& inbox) { return std::ssize(inbox.ballots) > vote.second; };
    const std::optional<absl::Status> ended = peers_.Await(voted, &Inbox::votes_closed, deadline_);
    if (!ended.has_value()) return std::nullopt;
    result::Ballots exchanged = {*ended};
    if (!ended->ok()) return exchanged;
    for (const protocol::Member& member : peers_.quorum().members) {
      exchanged.ballots.push_back(peers_.From(member).ballots[vote.second]);
    }
    replica_.OnBallots(vote, exchanged.ballots);
    return exchanged;
  });
}

void Shard::Take(const action::ListCheckpoints& /*action*/) {
  result::Checkpoints found;
  for (const auto& [version, model] : world_.disk[index_]) {
    found.in_job_folder.insert(found.in_job_folder.begin(), version);
  }
  for (const auto& [version, model] : world_.MemoryOf(replica_.index())[index_]) {
    found.in_memory.insert(found.in_memory.begin(), version);
  }
  After(0, [found] { return found; });
}

void Shard::Take(const action::DescribeSamples& action) {
  result::Samples samples = {.names = std::vector<std::string>(action.bad.size(), "a sample")};
  if (action.trial.has_value()) {
    world_.Reach("some samples are tried by themselves");
    const SampleRange share = {action.trial->shares, action.trial->share, 0, kSamples};
    samples.share_size = std::ssize(model_.assigner.IndicesOf(share, action.step));
  }
  After(0, [samples] { return samples; });
}

}  // namespace stayline::simulation
