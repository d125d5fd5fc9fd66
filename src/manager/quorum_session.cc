#include "manager/quorum_session.h"

#include <cstring>
#include <utility>

#include "absl/strings/match.h"

#include "backends/host/host_communicator.h"
#include "base/status.h"
#include "base/suspects.h"
#include "base/text.h"
#include "manager/gpu_link.h"

namespace stayline {

QuorumSession::QuorumSession(Endpoints& endpoints, shards::ShardGroup& shards,
                             protocol::QuorumSlot slot, const Options& options)
    : endpoints_(endpoints),
      shards_(shards),
      slot_(std::move(slot)),
      quorum_(*slot_.quorum),
      options_(options),
      interrupted_(shards.Watch(quorum_.id)) {
  for (const protocol::Member& member : quorum_.members) {
    if (!member.holds) healers_.push_back(member.name.text);
  }
}

QuorumSession::~QuorumSession() { endpoints_.group->Abort("the replicas regroup"); }

absl::Status QuorumSession::Explain(const absl::Status& error) const {
  if (error.code() != kAborted) return error;
  const absl::Status cause = shards_.interruption(id());
  if (cause.ok()) return error;
  return absl::StrContains(error.message(), cause.message()) ? Reword(cause, error.message())
                                                             : cause;
}

// The members on one host form a ring, in which each watches the next.
void QuorumSession::WatchLiveness() {
  const int size = static_cast<int>(quorum_.members.size());
  for (int i = 1; i < size && endpoints_.liveness.has_value(); ++i) {
    const Rank peer((slot_.rank + i) % size);
    std::optional<LivenessFutex> theirs =
        LivenessFutex::Find(quorum_.members[peer].shards[options_.shard].liveness);
    if (!theirs.has_value()) continue;
    liveness_watch_.emplace(*endpoints_.liveness, *std::move(theirs), [this, peer] {
      const absl::Status error = Error(kPeerLost, quorum_.members[peer].name.text, " has died");
      shards_.Interrupt(id(), WithSuspects(error, Suspicion::kDead, {peer}));
    });
    return;
  }
}

absl::Status QuorumSession::Connect() {
  WatchLiveness();
  const auto on_down = [this](Rank peer) {
    const absl::Status error =
        Error(kPeerLost, "the link to ", quorum_.members[peer].name.text, " is down");
    shards_.Interrupt(id(), WithSuspects(error, Suspicion::kUnreachable, {peer}));
  };
  const auto open =
      [&](host::Configuration checked) -> absl::StatusOr<std::unique_ptr<Communicator>> {
    ASSIGN_OR_RETURN(
        host::Connections connections,
        host::Connections::Join(*endpoints_.votes, std::move(checked), host::kCollectiveLane));
    ASSIGN_OR_RETURN(auto communicator, host::HostCommunicator::Open(std::move(connections)));
    // Longer than it takes to miss a machine's heartbeats, which is the surer sign.
    RETURN_IF_ERROR(
        link_watch_.Start(communicator->neighbors(), 2 * options_.heartbeat_timeout, on_down));
    return communicator;
  };
  ASSIGN_OR_RETURN(votes_, host::Connect(OptionsFor(&protocol::Handles::vote),
                                         endpoints_.votes->handle(), open));
  ProcessGroup& group = *endpoints_.group;
  RETURN_IF_ERROR(group.Configure(OptionsFor(&protocol::Handles::group)));
  if (group.size() != votes_->roster().size()) {
    return Error(kUnsupported, "the process group cannot connect to the quorum's ",
                 votes_->roster().size(),
                 " members; a ProcessGroupDummy serves a single replica only");
  }
  abort_on_interruption_.emplace(interrupted_, [this] {
    const std::string reason(shards_.interruption(id()).message());
    endpoints_.group->Abort(reason);
    votes_->comm_state().Abort(reason);
  });
  return absl::OkStatus();
}

protocol::result::Ballots QuorumSession::Exchange(const protocol::action::ExchangeBallots& own,
                                                  absl::Duration timeout) {
  // Each member's row is its ballot, and then its tally.
  constexpr size_t kBallotWords = sizeof(protocol::Ballot) / sizeof(int64_t);
  const size_t row = kBallotWords + own.tally.size();
  std::vector<int64_t> words(row * (1 + quorum_.members.size()));
  std::memcpy(words.data(), &own.ballot, sizeof(own.ballot));
  std::ranges::copy(own.tally, words.begin() + kBallotWords);

  const Buffer all = Buffer::Of(words);
  Operation gather = Operation::AllGather(all.Slice(0, row), all.Slice(row, words.size() - row));
  gather.blocking = true;
  gather.timeout = timeout;
  protocol::result::Ballots result = {
      Annotate(Explain(votes_->Submit(std::move(gather)).Wait()), "the vote failed")};
  if (!result.status.ok()) return result;
  result.ballots.resize(quorum_.members.size());
  for (std::span<const int64_t> next = words; protocol::Ballot & ballot : result.ballots) {
    next = next.subspan(row);
    std::memcpy(static_cast<void*>(&ballot), next.data(), sizeof(ballot));
    protocol::AddTally(next.subspan(kBallotWords, own.tally.size()), result.tally);
  }
  return result;
}

void QuorumSession::WatchHealing(absl::Duration timeout, std::function<bool()> waiting) {
  if (!healing()) return;
  heal_watchdog_.emplace(shards_, id(), timeout, JoinNames(healers_), std::move(waiting));
}

void QuorumSession::Serve(heal::Snapshot snapshot) {
  source_ = std::make_unique<heal::Source>(
      endpoints_.heal, id(), std::move(snapshot), GpuLinkOver(*endpoints_.group),
      [&shards = shards_, id = id()](const auto& error) { shards.Interrupt(id, error); });
}

heal::PullOptions QuorumSession::PullFrom(const std::vector<Rank>& sources) const {
  // The holders serve until they vote, whatever becomes of the quorum, so the rest may do.
  const auto grace = [this] {
    const absl::Status cause = shards_.interruption(id());
    const bool hope = shards_.loss().ok() &&
                      (cause.code() == kAborted || !Suspects(cause, Suspicion::kDead).empty());
    return hope ? options_.heartbeat_timeout : absl::ZeroDuration();
  };
  heal::PullOptions options = {.quorum = id(),
                               .version = quorum_.version,
                               .call = endpoints_.heal.options(),
                               .gpu_link = GpuLinkOver(*endpoints_.group),
                               .timeout = options_.timeout,
                               .stop = interrupted_,
                               .on_progress = [this] { shards_.NoteProgress(); },
                               .grace = grace};
  for (const Rank rank : sources) {
    const protocol::Member& member = quorum_.members[rank];
    options.sources.push_back({member.name, member.shards[options_.shard].heal, rank});
  }
  return options;
}

std::unique_ptr<heal::Source> QuorumSession::TakeSource() {
  // An interruption of this quorum must not come after one of the next.
  if (source_ != nullptr) source_->Mute();
  return std::move(source_);
}

void QuorumSession::EndHealing() {
  source_.reset();
  heal_watchdog_.reset();
  healers_.clear();
}

ConfigureOptions QuorumSession::OptionsFor(std::string protocol::Handles::* handle) const {
  ConfigureOptions options = {.id = "quorum " + ToString(id()),
                              .timeout = options_.timeout,
                              .cancel = interrupted_,
                              .expect_losses = true};
  for (const protocol::Member& member : quorum_.members) {
    options.handles.push_back(member.shards[options_.shard].*handle);
    options.names.push_back(member.name.text);
  }
  return options;
}

}  // namespace stayline
