// The messages of lighthouse.proto as plain values, which is all that the rules see. The fields are
// explained there.

#ifndef STAYLINE_PROTOCOL_MESSAGES_H_
#define STAYLINE_PROTOCOL_MESSAGES_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "stayline/ids.h"

namespace stayline::protocol {

inline constexpr int kMaxMessageBytes = 16 << 20;
inline constexpr int kMaxReplicas = 4096;

enum class StepKind : uint8_t { kTrain = 0, kReadOnly = 1, kFinish = 2 };

struct Intent {
  StepKind kind = StepKind::kTrain;
  std::string label;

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
};

struct Exit {
  std::optional<QuorumId> settled;
  std::string reason;
};

struct Member {
  ReplicaName name;
  std::vector<Handles> shards;
  bool holds = false;
  bool contributes = false;
};

struct Quorum {
  QuorumId id;
  Version version;
  Intent intent;
  std::vector<Member> members;
  bool one_step = false;
  Step lost_step;
};

struct Heartbeat {
  std::optional<Version> version;
  std::optional<QuorumId> quorum;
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
};

struct Layout {
  std::map<std::string, std::string> signatures;
};

struct Ready {
  uint64_t sequence = 0;
  std::optional<Version> version;
  Intent intent;
  Handles handles;
  Exit exit;
};

struct Withdraw {
  std::string reason;
};

struct Leaving {};

struct Leave {
  Exit exit;
  std::optional<Version> finished;
};

using Upward = std::variant<Hello, Layout, Heartbeat, Ready, Withdraw, Leaving, Leave>;

struct Welcome {
  absl::Duration heartbeat_interval;
};

struct Offer {
  uint64_t sequence = 0;
  std::shared_ptr<const Quorum> quorum;
};

struct Waiting {
  std::string reason;
};

struct ChangeWanted {
  QuorumId quorum;
  bool only_before_finish = false;
};

struct Revoked {
  QuorumId quorum;
  std::string reason;
};

struct Finished {
  Version version;
};

struct Refused {
  absl::Status reason;
};

using Downward = std::variant<Welcome, Offer, Waiting, ChangeWanted, Revoked, Finished, Refused>;

struct ReplicaStatus {
  ReplicaName name;
  std::string state;
  std::optional<Step> step;
  absl::Duration silent;
};

struct JobStatus {
  std::string name;
  std::string state;
  Step step;
  std::optional<QuorumId> quorum;
  std::string waiting;
  std::vector<ReplicaStatus> replicas;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_MESSAGES_H_
