// The messages of lighthouse.proto as plain values, which is all that the rules see. The fields are
// explained there.

#ifndef STAYLINE_PROTOCOL_MESSAGES_H_
#define STAYLINE_PROTOCOL_MESSAGES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/wire_version.h"
#include "stayline/ids.h"
#include "stayline/step.h"

namespace stayline::protocol {

inline constexpr int kMaxMessageBytes = 16 << 20;
// A stream's first offer has the handles of all shards of all members, some 300 bytes for each.
inline constexpr int kMaxOfferBytes = 512 << 20;
inline constexpr int kMaxReplicas = 4096;
inline constexpr int kMaxShards = 1024;
inline constexpr size_t kMaxHandleBytes = 4096;
// A replica sends this many heartbeats within one heartbeat timeout.
inline constexpr int kHeartbeatsPerTimeout = 8;

// kAudit is a vote between two steps, before a save. No quorum is formed for it.
enum class StepKind : uint8_t { kTrain = 0, kReadOnly = 1, kFinish = 2, kAudit = 3 };

struct Intent {
  StepKind kind = StepKind::kTrain;
  std::string label;
  std::optional<QuorumId> assigned_by;
  bool underway = false;

  // Whether two replicas can enter a quorum together. A replica that asks to train may find, once
  // it has healed, that it is time to finish; so those two go together.
  bool GoesWith(const Intent& other) const {
    return read_only() == other.read_only() && label == other.label;
  }
  bool read_only() const { return kind == StepKind::kReadOnly; }
};

struct Handles {
  std::string group;
  std::string vote;
  std::string heal;
  std::string liveness;
};

struct FailureReport {
  QuorumId quorum;
  std::vector<ReplicaName> unreachable;
  std::vector<ReplicaName> late;
  std::vector<ReplicaName> dead;
};

struct Attempt {
  enum class Outcome : uint8_t { kPassed, kSpoilt, kAtFault, kStopped };

  QuorumId quorum;
  Step step;
  Outcome outcome = Outcome::kPassed;
  bool may_pass = false;
  std::string reason = {};
  int64_t share_size = 0;
};

struct Exit {
  std::optional<QuorumId> settled;
  std::string reason;
  std::optional<FailureReport> failure;
  std::optional<Attempt> attempt = {};
};

struct CheckpointPolicy {
  std::string folder = {};
  std::optional<absl::Duration> every = {};
  int64_t steps = 0;
  int keep = 1;

  bool has_schedule() const { return every.has_value() || steps > 0; }
  // Takes from `other` what is not set here.
  void FillFrom(const CheckpointPolicy& other) {
    if (folder.empty()) folder = other.folder;
    if (!has_schedule()) std::tie(every, steps) = std::tie(other.every, other.steps);
    keep = std::max(keep, other.keep);
  }
};

struct BadSample {
  SampleRange sample;
  std::string reason;
};

struct Member {
  ReplicaName name;
  std::vector<Handles> shards;
  bool holds = false;
  bool contributes = false;
};

struct Quorum {
  bool has_sole_holder() const { return std::ranges::count_if(members, &Member::holds) == 1; }

  QuorumId id;
  Version version;
  Intent intent;
  std::vector<Member> members;
  bool one_step = false;
  Step lost_step;
  int min_replicas = 1;
  Rank leader = {};
  CheckpointPolicy checkpoints = {};
  std::optional<Step> save_step = {};
  bool ends_at_save_step = false;
  std::optional<SampleRange> trial = {};
  std::vector<BadSample> bad_samples = {};
  std::string stop = {};
  bool leader_away = false;
};

struct LastStep {
  Step held;
  Step begun;
  bool open = false;
};

struct Pace {
  bool waits = false;
  absl::Duration span = {};
  absl::Duration patience = {};
  absl::Duration timeout = {};
  int times_late = 0;
  bool between_steps = false;
  absl::Duration compute_time = {};
  double slowdown = 1;
  absl::Duration heal_time = {};
  Step healed_to = {};
};

struct Heartbeat {
  std::optional<Version> version;
  std::optional<QuorumId> quorum;
  uint64_t progress = 0;
  bool shrink_only = false;
  bool leader_away = false;
  std::optional<Pace> pace = {};
};

struct Hello {
  std::string job;
  ReplicaName replica;
  int shard = 0;
  int shard_count = 1;
  uint64_t incarnation = 0;
  std::string run_id;
  int min_replicas = 1;
  Heartbeat standing;
  std::vector<ReplicaName> members;
  uint64_t sequence = 0;
  int max_replicas = 0;
  bool keeps_checkpoints = false;
  bool auto_saves = false;
  std::optional<LastStep> predecessor = {};
  std::optional<std::string> rendezvous;
  uint32_t protocol_version = kWireVersion;
  bool presence = false;
};

struct Layout {
  std::map<std::string, std::string> signatures;
  std::map<std::string, std::string> settings = {};
};

struct Ready {
  uint64_t sequence = 0;
  std::optional<Version> version;
  Intent intent;
  std::vector<Handles> shards;
  Exit exit;
  bool shrink_only = false;
  absl::Duration slack = {};
  bool awaits_first = false;
  bool leads = false;
  bool assigns_samples = false;
  CheckpointPolicy checkpoints = {};
  bool makes_up = false;
  bool may_resume = false;
};

struct Withdraw {
  std::string reason;
};

struct Leaving {};

struct Handover {
  enum class Reason : uint8_t { kLeaving, kNoQuorum, kFinishing };

  Version version;
  Exit exit;
  Reason reason = Reason::kLeaving;
};

struct Saved {
  bool done = false;
};

struct Leave {
  Exit exit;
  std::optional<Version> finished;
  std::string reason;
};

struct Presence {
  uint64_t uses = 0;
};

using Upward = std::variant<Hello, Layout, Heartbeat, Ready, Withdraw, Leaving, Leave, Handover,
                            Saved, Presence>;

struct Welcome {
  absl::Duration heartbeat_interval;
  uint32_t protocol_version = kWireVersion;
};

struct Offer {
  uint64_t sequence = 0;
  std::shared_ptr<const Quorum> quorum;
};

struct Waiting {
  std::string reason;
  bool standby = false;

  friend bool operator==(const Waiting&, const Waiting&) = default;
};

struct ChangeWanted {
  QuorumId quorum;
  bool only_before_finish = false;
};

struct Revoked {
  QuorumId quorum;
  std::string reason;
  bool late = false;
};

struct Finished {
  Version version;
  bool late = false;
};

struct Refused {
  absl::Status reason;
};

struct Declined {
  uint64_t sequence = 0;
  std::string reason;
};

struct Progress {};

struct Save {};

struct Released {
  ReplicaName saver;
};

struct Drain {};

struct Kill {};

struct Overdue {
  std::string reason;
};

struct ShardsMet {
  std::string handle;
};

struct PresenceReply {
  uint64_t lighthouse = 0;
  int heard = 0;
  int users = 0;
  bool finished = false;
};

using Downward =
    std::variant<Welcome, Offer, Waiting, ChangeWanted, Revoked, Finished, Refused, Progress, Drain,
                 Kill, ShardsMet, Declined, Save, Released, Overdue, PresenceReply>;

struct DismissRequest {
  std::string job;
  std::vector<ReplicaName> replicas;
  bool kill = false;
  bool force = false;
};

struct ReplicaStatus {
  ReplicaName name;
  std::string state;
  std::optional<Step> step;
  absl::Duration silent;
  bool healing = false;
  std::string reason = {};
  std::optional<double> slowdown = {};
};

struct Figures {
  double steps_per_second = 0;
  absl::Duration useful;
  absl::Duration lost;
  int64_t quorums = 0;
  int64_t failures = 0;

  std::optional<double> goodput() const {
    if (useful + lost == absl::ZeroDuration()) return std::nullopt;
    return absl::FDivDuration(useful, useful + lost);
  }
};

// As JobStatus::waiting has it. A launcher that has given that replica up acts on this.
inline constexpr const char* kWaitingForReplicaZero =
    "waiting for replica 0, from whose state the job starts";

struct JobStatus {
  std::string name;
  std::string state;
  Step step;
  std::optional<QuorumId> quorum;
  std::string waiting;
  std::vector<ReplicaStatus> replicas;
  Figures figures;
  std::optional<ReplicaName> leader = {};
  int min_replicas = 1;
  int max_replicas = 0;  // 0 for any number.
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_MESSAGES_H_
