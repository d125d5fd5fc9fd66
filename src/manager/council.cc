#include "manager/council.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <functional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/suspects.h"
#include "codec/lighthouse.h"
#include "manager/settings.h"

namespace stayline {
namespace {

using protocol::Ballot;
using protocol::Choice;
using protocol::Evidence;
using protocol::Intent;
using protocol::MemberRules;
using shards::Note;
using shards::Pack;
using shards::Unpack;
using Notes = std::span<const Note>;

std::string TopicOf(const Intent& intent) {
  if (intent.read_only()) return "take the read-only step '" + intent.label + "'";
  return intent.kind == protocol::StepKind::kTrain ? "train" : "finish";
}

std::optional<protocol::FailureReport> FailureIn(const protocol::Quorum& quorum,
                                                 const absl::Status& error,
                                                 const absl::Status& interruption) {
  const auto names = [&](const absl::Status& report, Suspicion suspicion) {
    std::vector<ReplicaName> suspects;
    for (const Rank rank : Suspects(report, suspicion)) {
      if (rank >= 0 && rank < std::ssize(quorum.members)) {
        suspects.push_back(quorum.members[rank].name);
      }
    }
    return suspects;
  };
  protocol::FailureReport failure = {quorum.id, names(error, Suspicion::kUnreachable),
                                     names(error, Suspicion::kLate),
                                     names(interruption, Suspicion::kDead)};
  const absl::StatusCode code = error.code();
  if (code != kPeerLost && code != kDeadline && code != kCorrupt && failure.dead.empty()) return {};
  return failure;
}

}  // namespace

// A sibling may be waiting for a peer for the whole timeout, so it gets longer than that.
Council::Council(const ManagerOptions& options, protocol::Hello identity,
                 shards::Connections connections, std::unique_ptr<client::Link> link)
    : name_(options.replica),
      drains_on_signals_(options.drain_on_sigterm != false),
      heartbeat_timeout_(protocol::kHeartbeatsPerTimeout * connections.heartbeat_interval),
      shards_({name_}, options.shard, std::move(connections), 2 * options.timeout),
      membership_(std::move(identity), options.max_vetoes, options.timeout, std::move(link)),
      watchdog_(name_, *options.watchdog, [this] { return shards_.last_progress(); }) {
  With([&](MemberRules& rules) {
    rules.SetKeepSteps(*options.keep_steps);
    const CheckpointOptions& own = options.checkpoints;
    rules.SetCheckpoints({own.folder, own.every, own.steps, own.keep});
  });
  gpu_watch_.emplace(options.timeout, [this](const absl::Status& error) { OnGpuHang(error); });
  shards_.Start(*this);
  membership_.Start(*this);
  on_cancel_.emplace(options.cancel, [this] { shards_.Lose(Error(kAborted, "it was cancelled")); });
}

Council::~Council() {
  on_cancel_.reset();
  signals_.reset();
  shards_.Stop();
  membership_.Stop();
  gpu_watch_.reset();
}

absl::Status Council::Convene(const ManagerOptions& options) {
  if (options.drain_on_sigterm == true) WatchSignals();
  const auto decide = [&](Notes notes) -> absl::Status {
    RETURN_IF_ERROR(shards::MostTelling(notes));
    for (size_t shard = 1; shard < notes.size(); ++shard) {
      if (notes[shard].data == notes[0].data) continue;
      return Error(kBadArgument, "shard 0 has ", notes[0].data, ", but shard ", shard, " has ",
                   notes[shard].data);
    }
    ASSIGN_OR_RETURN(const absl::Duration beat, membership_.AwaitWelcome(options.connect_timeout));
    heartbeat_timeout_ = protocol::kHeartbeatsPerTimeout * beat;
    return absl::OkStatus();
  };
  return shards_
      .Settle("start", {.data = SharedSettings(options)},
              [&](Notes notes) {
                absl::Status status = decide(notes);
                return Note{.status = status, .last = !status.ok()};
              })
      .status;
}

absl::Status Council::Describe(const protocol::Layout& layout, const protocol::Handles& handles) {
  const auto merge = [this](Notes notes) -> absl::Status {
    protocol::Layout whole;
    std::vector<protocol::Handles> shards;
    for (const Note& note : notes) {
      const std::string suffix = shards.empty() ? "" : absl::StrCat(" (shard ", shards.size(), ")");
      ASSIGN_OR_RETURN(auto description, codec::UnpackShard(note.data));
      for (auto& [name, signature] : description.first.signatures) {
        whole.signatures[name + suffix] = std::move(signature);
      }
      for (auto& [name, value] : description.first.settings) {
        whole.settings[name + suffix] = std::move(value);
      }
      shards.push_back(std::move(description.second));
    }
    return membership_.Describe(std::move(whole), std::move(shards));
  };
  return shards_
      .Settle("take its first step", {.data = codec::PackShard(layout, handles)},
              [&](Notes notes) { return Note{merge(notes)}; })
      .status;
}

absl::Status Council::CheckSlot(const Intent& intent) {
  return shards_
      .Settle(TopicOf(intent), {},
              [&](Notes) {
                const auto [quorum, fit] = With([&](MemberRules& rules) {
                  return std::pair(rules.slot()->quorum->id, rules.CheckSlot(intent));
                });
                return Note{fit.ok() ? shards_.interruption(quorum) : fit};
              })
      .status;
}

absl::StatusOr<protocol::QuorumSlot> Council::AwaitQuorum(const Intent& intent,
                                                          const absl::Status& failure,
                                                          absl::Time& deadline) {
  return ShareSlot(
      "ask for a quorum to " + TopicOf(intent), [&]() -> absl::StatusOr<protocol::QuorumSlot> {
        if (!failure.ok() && SteadyNow() >= deadline && !With(std::mem_fn(&MemberRules::leaving))) {
          return Error(kDeadline, "no quorum worked in time: ", failure.message());
        }
        return membership_.AwaitQuorum(intent, deadline);
      });
}

absl::StatusOr<protocol::QuorumSlot> Council::EnterAlone(const Intent& intent) {
  return ShareSlot("go on alone", [&] {
    return With([&](MemberRules& rules) -> absl::StatusOr<protocol::QuorumSlot> {
      if (!rules.must_save()) RETURN_IF_ERROR(rules.dismissal());
      rules.EnterAlone(intent, RandomNonce());
      return *rules.slot();
    });
  });
}

// Shard 0 calls `take`, and its siblings follow.
absl::StatusOr<protocol::QuorumSlot> Council::ShareSlot(
    absl::string_view topic, absl::FunctionRef<absl::StatusOr<protocol::QuorumSlot>()> take) {
  const Note answer = shards_.Settle(topic, {}, [&](Notes) {
    const absl::StatusOr<protocol::QuorumSlot> slot = take();
    return Note{slot.status(), slot.ok() && !shards_.alone() ? codec::Pack(slot->quorum) : ""};
  });
  RETURN_IF_ERROR(answer.status);
  if (!shards_.leads()) {
    ASSIGN_OR_RETURN(const auto quorum, codec::UnpackQuorum(answer.data));
    With([&](MemberRules& rules) { rules.Follow(quorum); });
  }
  return With([](MemberRules& rules) { return *rules.slot(); });
}

absl::Status Council::AwaitChange(absl::Duration timeout) {
  const absl::Status status =
      shards_
          .Settle("await a change", {},
                  [&](Notes) { return Note{membership_.AwaitChange(timeout)}; })
          .status;
  // The end of the replica is a change too, of which StartStep tells.
  return status.code() == kDeadline ? status : absl::OkStatus();
}

void Council::ExitQuorum(const absl::Status& reason) {
  const auto slot = With([](MemberRules& rules) { return rules.slot(); });
  if (!slot.has_value()) return;
  membership_.ExitQuorum(std::string(reason.message()),
                         FailureIn(*slot->quorum, reason, shards_.interruption(slot->quorum->id)));
}

absl::Status Council::Together(absl::string_view topic, std::optional<QuorumId> quorum,
                               absl::FunctionRef<absl::Status()> stage) {
  const auto agree = [&](const absl::Status& own) {
    if (!own.ok() && quorum.has_value()) shards_.Interrupt(*quorum, own);
    return shards_.Agree(topic, own);
  };
  absl::Cleanup on_exception = [&] {
    agree(Error(kBadArgument, "a state hook threw an exception")).IgnoreError();
  };
  const absl::Status own = stage();
  std::move(on_exception).Cancel();
  return agree(quorum.has_value() ? Explain(*quorum, own) : own);
}

absl::Status Council::Explain(QuorumId quorum, const absl::Status& error) const {
  if (error.code() != kAborted) return error;
  const absl::Status cause = shards_.interruption(quorum);
  if (cause.ok()) return error;
  return absl::StrContains(error.message(), cause.message()) ? Reword(cause, error.message())
                                                             : cause;
}

absl::Status Council::LossToMend(const absl::Status& own, bool keepable) {
  const Note answer =
      shards_.Settle("await contributions", {own, keepable ? "y" : ""}, [](Notes notes) {
        if (std::ranges::count(notes, "", &Note::data) > 0) return Note();
        return Note{shards::MostTelling(notes), "y"};
      });
  // Without data, the status may be the end of the replica.
  return answer.data.empty() ? absl::OkStatus() : answer.status;
}

protocol::Verdict Council::Vote(const Intent& intent, const OpenStep::Result& own,
                                Exchange exchange) {
  // Shard 0 fills in the rest when all have come, for the wish to end the quorum may come till
  // then.
  const Note result =
      shards_.Settle("commit", {own.error, Pack<Evidence>({&own.evidence, 1})},
                     [&](Notes notes) { return CastBallot(intent, notes, exchange); });
  protocol::Verdict verdict;
  if (const std::vector<Ballot> ballots = Unpack<Ballot>(result.data); !ballots.empty()) {
    verdict = With([&](MemberRules& rules) { return rules.OnBallots(ballots); });
  }
  if (!result.status.ok()) verdict.outcome.reason = result.status;
  return verdict;
}

// Returns all members' ballots if they came; and a reason for a no, if there is a better one than
// they give.
Note Council::CastBallot(const Intent& intent, Notes notes, Exchange exchange) {
  Evidence whole = Unpack<Evidence>(notes[0].data).at(0);
  absl::Status error = shards::MostTelling(notes);
  for (size_t shard = 1; shard < notes.size(); ++shard) {
    const Evidence part = Unpack<Evidence>(notes[shard].data).at(0);
    if (part.choice == Choice::kVeto && whole.choice != Choice::kVeto) {
      error = Annotate(notes[shard].status, "shard ", shard);
    }
    whole.Merge(part);
    if (error.ok() && part.samples != whole.samples) {
      whole.choice = Choice::kVeto;
      error = Error(kBadArgument, "shard 0 has reported ", whole.samples, " samples and shard ",
                    shard, " ", part.samples, "; all must report those of the whole replica");
    }
  }
  const bool own_fault =
      whole.choice == Choice::kVeto || error.code() == kGpuFailed || error.code() == kExhausted;
  const Ballot ballot = With([&](MemberRules& rules) {
    if (own_fault) rules.CountVeto(intent, error);
    return rules.Vote(intent, whole);
  });

  // A member that failed still votes, so that all learn why. After a timeout, though, the vote
  // would only wait for the same peer again.
  if (error.code() == kDeadline) return {error};
  const absl::StatusOr<std::vector<Ballot>> ballots = exchange(ballot);
  if (!ballots.ok()) {
    // A timeout names the late, and says that this is no loss which another quorum would mend.
    const bool telling =
        error.ok() || (ballots.status().code() == kDeadline && !own_fault && !IsMisuse(error));
    return {telling ? ballots.status() : error};
  }
  // This replica's own error says the most, unless all it saw was the effect of another's veto.
  const bool vetoed = std::ranges::count(*ballots, Choice::kVeto, &Ballot::choice) > 0;
  return {vetoed && !own_fault && !IsMisuse(error) ? absl::OkStatus() : error,
          Pack<Ballot>(*ballots)};
}

bool Council::Whether(absl::string_view topic, absl::FunctionRef<bool(MemberRules&)> question) {
  return !shards_.Settle(topic, {}, [&](Notes) { return Note{.data = With(question) ? "y" : ""}; })
              .data.empty();
}

bool Council::AwaitTurnToSave(bool finishing) {
  const auto decide = [&](Notes) {
    return Note{.data = membership_.AwaitTurnToSave(finishing) ? "y" : ""};
  };
  return !shards_.Settle("hand its state over", {}, decide).data.empty();
}

void Council::WatchSignals() {
  if (signals_.has_value()) signals_->Renew();
  if (signals_.has_value() || !drains_on_signals_) return;
  const auto on_first = [this](int signal) {
    LogInfo(name_, " has got SIG", sigabbrev_np(signal), ", and leaves at the next step boundary",
            signal == SIGINT ? "; press Ctrl-C again to end it at once" : "");
    Request(shards::Request::kLeave);
  };
  const auto on_second = [this] { shards_.Lose(Error(kAborted, "it was interrupted")); };
  signals_.emplace(StopSignalWatch::Callbacks{on_first, on_second});
}

void Council::Stop(const absl::Status& error) {
  With([&](MemberRules& rules) { rules.Resign(error); });
  if (shards_.leads()) membership_.RequestLeave();
}

absl::Status Council::Depart(bool finished) {
  return shards_
      .Settle("leave the job", {},
              [&](Notes) { return Note{.status = membership_.Depart(finished), .last = true}; })
      .status;
}

void Council::Request(shards::Request request) {
  if (shards_.leads()) return OnRequest(request);
  shards_.Forward(request);
}

void Council::OnRequest(shards::Request request) {
  switch (request) {
    case shards::Request::kLeave:
      return membership_.RequestLeave();
    case shards::Request::kShrinkOnly:
    case shards::Request::kAllowJoiners:
      return membership_.SetShrinkOnly(request == shards::Request::kShrinkOnly);
    case shards::Request::kGpuFailed:
      return Stop(
          Error(kGpuFailed, name_, " has stopped, as the GPU of one of its shards has failed"));
    case shards::Request::kKill:
      LogWarning(name_, " is killed, as an operator has asked");
      if (shards_.leads()) shards_.Forward(request);
      kill(getpid(), SIGKILL);
      // The first process of a container is immune to that.
      _exit(128 + SIGKILL);
  }
}

void Council::OnShardProgress() {
  With([](MemberRules& rules) { rules.NoteProgress(); });
}

void Council::OnLoss(const absl::Status& loss) {
  LogWarning(loss.message());
  membership_.Resign(loss);
  if (!shards_.alone()) watchdog_.Arm("the replica's end", Watchdog::Until::kDestroyed);
}

// The replica leaves like any other, so the last holder still saves if its GPU lets it.
void Council::OnGpuHang(const absl::Status& error) {
  LogWarning(name_, " leaves the job: ", error.message());
  watchdog_.Arm("its GPU failed", Watchdog::Until::kExit);
  Stop(Annotate(error, name_, " has stopped"));
  if (!shards_.leads()) shards_.Forward(shards::Request::kGpuFailed);
  const auto slot = With([](MemberRules& rules) { return rules.slot(); });
  if (slot.has_value()) shards_.Interrupt(slot->quorum->id, Error(kAborted, error.message()));
}

void Council::OnRevoked(QuorumId quorum, const absl::Status& reason) {
  shards_.Interrupt(quorum, Error(kAborted, reason.message()));
  gpu_watch_->Probe();
}

}  // namespace stayline
