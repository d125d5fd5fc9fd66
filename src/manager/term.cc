#include "manager/term.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

#include "backends/host/host_communicator.h"
#include "base/status.h"
#include "base/suspects.h"
#include "base/text.h"
#include "heal/restore.h"
#include "manager/gpu_link.h"

namespace stayline {
namespace {

using protocol::Choice;
using protocol::Member;
using protocol::MemberRules;
using protocol::Verdict;

// More sources than this would not fill a joiner's link any better.
constexpr size_t kMaxSources = 8;

// The holders that come after `joiner`, so that several joiners spread out over many holders.
std::vector<heal::PullOptions::Peer> SourcesFor(Rank joiner, int shard,
                                                const std::vector<Member>& members) {
  std::vector<heal::PullOptions::Peer> sources;
  for (size_t i = 1; i < members.size() && sources.size() < kMaxSources; ++i) {
    const Rank rank(static_cast<int>((joiner + i) % members.size()));
    const Member& member = members[rank];
    if (member.holds) sources.push_back({member.name, member.shards[shard].heal, rank});
  }
  return sources;
}

}  // namespace

Term::Term(Equipment& equipment, Council& council, protocol::QuorumSlot slot, int shard)
    : equipment_(equipment),
      council_(council),
      slot_(std::move(slot)),
      quorum_(*slot_.quorum),
      shard_(shard),
      interrupted_(council.shards().Watch(quorum_.id)) {
  for (const Member& member : quorum_.members) {
    if (!member.holds) healers_.push_back(member.name.text);
  }
}

Term::~Term() { equipment_.group->Abort("the quorum has ended"); }

absl::Status Term::Begin() {
  if (quorum_.lost_step > quorum_.version.step) {
    equipment_.events.Tell(EventOf(
        Event::Kind::kRollback,
        absl::StrCat("the job goes back from step ", quorum_.lost_step.value(), " to step ",
                     quorum_.version.step.value(), ", as the replicas that held it are gone")));
  }
  WatchLiveness();
  RETURN_IF_ERROR(council_.Together("connect", quorum_.id, [this] { return Connect(); }));
  const std::optional<QuorumId>& assigned_by = quorum_.intent.assigned_by;
  equipment_.events.Record(
      EventOf(Event::Kind::kQuorum,
              assigned_by.has_value() ? "keeps the step of " + ToString(*assigned_by) : ""));
  if (healed()) return Annotate(Heal(), "healing in quorum ", ToString(quorum_.id));
  if (!healing()) return absl::OkStatus();
  return council_.Together("serve joiners", quorum_.id, [this] { return Serve(); });
}

// The members on one host form a ring, in which each watches the next.
void Term::WatchLiveness() {
  const int size = static_cast<int>(quorum_.members.size());
  for (int i = 1; i < size && equipment_.liveness.has_value(); ++i) {
    const Rank peer((slot_.rank + i) % size);
    std::optional<LivenessFutex> liveness =
        LivenessFutex::Find(quorum_.members[peer].shards[shard_].liveness);
    if (!liveness.has_value()) continue;
    liveness_watch_.emplace(*equipment_.liveness, *std::move(liveness), [this, peer] {
      const absl::Status error = Error(kPeerLost, quorum_.members[peer].name.text, " has died");
      council_.shards().Interrupt(quorum_.id, WithSuspects(error, Suspicion::kDead, {peer}));
    });
    return;
  }
}

absl::Status Term::Connect() {
  const auto on_down = [this](Rank peer) {
    const absl::Status error =
        Error(kPeerLost, "the link to ", quorum_.members[peer].name.text, " is down");
    council_.shards().Interrupt(quorum_.id, WithSuspects(error, Suspicion::kUnreachable, {peer}));
  };
  const auto open = [&](host::Connections made) -> absl::StatusOr<std::unique_ptr<Communicator>> {
    // Longer than it takes to miss a machine's heartbeats, which is the surer sign.
    RETURN_IF_ERROR(link_watch_.Start(made.lanes[0], 2 * council_.heartbeat_timeout(), on_down));
    auto communicator = host::HostCommunicator::Open(std::move(made));
    if (!communicator.ok()) link_watch_.Stop();
    return communicator;
  };
  ASSIGN_OR_RETURN(votes_, equipment_.votes.Connect(OptionsFor(&protocol::Handles::vote), open));
  ProcessGroup& group = *equipment_.group;
  RETURN_IF_ERROR(group.Configure(OptionsFor(&protocol::Handles::group)));
  if (group.size() != votes_->roster().size()) {
    return Error(kUnsupported, "the process group cannot connect to the quorum's ",
                 votes_->roster().size(),
                 " members; a ProcessGroupDummy serves a single replica only");
  }
  abort_on_interruption_.emplace(interrupted_, [this] {
    const std::string reason(council_.shards().interruption(quorum_.id).message());
    equipment_.group->Abort(reason);
    votes_->comm_state().Abort(reason);
  });
  return absl::OkStatus();
}

absl::Status Term::Serve() {
  ASSIGN_OR_RETURN(heal::Snapshot snapshot,
                   equipment_.registry.Capture(quorum_.version, equipment_.timeout, interrupted_));
  source_ = std::make_unique<heal::Source>(
      equipment_.heal_listener, quorum_.id, std::move(snapshot), GpuLinkOver(*equipment_.group),
      [&shards = council_.shards(), id = id()](const auto& error) { shards.Interrupt(id, error); });
  return absl::OkStatus();
}

absl::Status Term::Heal() {
  const std::optional<Version> old_version =
      council_.With([](MemberRules& rules) { return rules.version(); });
  // The holders serve until they vote, whatever becomes of the quorum, so the rest may do.
  const auto grace = [this] {
    const absl::Status cause = council_.shards().interruption(quorum_.id);
    const bool hope = council_.shards().loss().ok() &&
                      (cause.code() == kAborted || !Suspects(cause, Suspicion::kDead).empty());
    return hope ? council_.heartbeat_timeout() : absl::ZeroDuration();
  };
  const heal::PullOptions from = {.sources = SourcesFor(slot_.rank, shard_, quorum_.members),
                                  .quorum = quorum_.id,
                                  .version = quorum_.version,
                                  .transport = equipment_.heal_listener.transport(),
                                  .gpu_link = GpuLinkOver(*equipment_.group),
                                  .timeout = equipment_.timeout,
                                  .stop = interrupted_,
                                  .on_progress = [this] { council_.shards().NoteProgress(); },
                                  .grace = grace};
  const heal::RestoreOptions how = {
      .stage = council_.Whether("heal", std::mem_fn(&MemberRules::MustStage)),
      .before_overwrite = [this] { council_.With(std::mem_fn(&MemberRules::BeginOverwrite)); },
      .together =
          [this](const auto& stage) { return council_.Together("heal", quorum_.id, stage); }};
  const absl::Time start = SteadyNow();
  ASSIGN_OR_RETURN(const size_t bytes, heal::Restore(equipment_.registry, from, how));
  council_.With(std::mem_fn(&MemberRules::Healed));

  const Step step = quorum_.version.step;
  if (old_version.has_value() && old_version->step == step &&
      old_version->committed_by.counter > 0) {
    equipment_.events.Tell(
        EventOf(Event::Kind::kRollback, "this replica's last step gave way to another history"));
  }
  std::vector<std::string> names;
  for (const heal::PullOptions::Peer& source : from.sources) names.push_back(source.name.text);
  const double megabytes = static_cast<double>(bytes) / 1e6;
  const double seconds = absl::ToDoubleSeconds(SteadyNow() - start);
  equipment_.events.Tell(EventOf(
      Event::Kind::kHeal,
      absl::StrFormat("healed to step %d from %s: %.3f MB in %.1f ms, %.0f MB/s", step.value(),
                      JoinNames(names), megabytes, seconds * 1e3, megabytes / seconds)));
  return absl::OkStatus();
}

std::unique_ptr<heal::Source> Term::TakeSource() {
  // An interruption of this quorum must not come after one of the next.
  if (source_ != nullptr) source_->Mute();
  return std::move(source_);
}

absl::Duration Term::timeout() const {
  return healing() ? absl::InfiniteDuration() : equipment_.patience();
}

void Term::Oversee(std::function<bool()> waiting) {
  patience_.emplace(council_.shards(), quorum_.id, equipment_.patience(), JoinNames(healers_),
                    std::move(waiting));
}

Verdict Term::Vote(const protocol::Intent& intent, OpenStep::Result own) {
  if (own.evidence.choice == Choice::kFailed) own.error = council_.Explain(quorum_.id, own.error);
  Verdict verdict = council_.Vote(
      intent, own, [this](const protocol::Ballot& ballot) { return Exchange(ballot); });
  source_.reset();
  patience_.reset();
  healers_.clear();
  return verdict;
}

Verdict Term::AuditAndVote(const protocol::Intent& intent, OpenStep::Result own, Auditor& auditor) {
  const protocol::AuditWindow window =
      council_.With([&](MemberRules& rules) { return rules.audit_window(intent); });
  own.evidence.digest = auditor.HashValues();
  // A shard's hooks may run collectives, so all shards call them or none.
  if (window.size > 0 && council_.shards().Agree("end its step", own.error).ok()) {
    Audit(own, [&] { return auditor.HashWindow(window); });
  }
  if (intent.kind == protocol::StepKind::kTrain)
    own.evidence.affordable_kib = auditor.AffordableKib();
  Verdict verdict = Vote(intent, own);
  if (verdict.finding != Verdict::Finding::kNeedsAudit) return verdict;

  own.evidence.scope = protocol::AuditScope::kWhole;
  Audit(own, [&] { return auditor.HashWhole(); });
  verdict = Vote(intent, own);
  if (verdict.states_differ()) {
    const absl::Status difference =
        council_.shards().Agree("compare state", auditor.Compare(*votes_));
    absl::Status& reason = verdict.outcome.reason;
    if (difference.code() == kRanksDisagree) {
      reason = Reword(reason, absl::StrCat(reason.message(), ": ", difference.message()));
    }
  }
  return verdict;
}

void Term::Audit(OpenStep::Result& own, absl::FunctionRef<absl::StatusOr<uint64_t>()> hash) {
  own.error = council_.Together("audit its state", quorum_.id, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(own.evidence.digest, hash());
    return absl::OkStatus();
  });
  if (!own.error.ok()) own.evidence.choice = IsMisuse(own.error) ? Choice::kVeto : Choice::kFailed;
}

absl::StatusOr<std::vector<protocol::Ballot>> Term::Exchange(const protocol::Ballot& ballot) {
  std::vector<protocol::Ballot> ballots(quorum_.members.size());
  Operation gather = Operation::AllGather(Buffer::Of(&ballot, 1), Buffer::Of(ballots));
  gather.blocking = true;
  gather.timeout = timeout();
  const absl::Status gathered = votes_->Submit(std::move(gather)).Wait();
  RETURN_IF_ERROR(Annotate(council_.Explain(quorum_.id, gathered), "the vote failed"));
  return ballots;
}

ConfigureOptions Term::OptionsFor(std::string protocol::Handles::* handle) const {
  ConfigureOptions options = {.id = "quorum " + ToString(quorum_.id),
                              .timeout = equipment_.timeout,
                              .cancel = interrupted_,
                              .expect_losses = true};
  for (const Member& member : quorum_.members) {
    options.handles.push_back(member.shards[shard_].*handle);
    options.names.push_back(member.name.text);
  }
  return options;
}

Event Term::EventOf(Event::Kind kind, std::string reason) const {
  const auto contributors = std::ranges::count_if(quorum_.members, &Member::contributes);
  return {.kind = kind,
          .step = quorum_.version.step,
          .quorum = quorum_.id,
          .participants = static_cast<int>(contributors),
          .reason = std::move(reason)};
}

}  // namespace stayline
