// The replicas of one job that have this lighthouse on their list and can reach it, whether or not
// they use it. protocol/failover.h is their side. The table answers them, and tells its Job whom a
// quorum has to wait for: one without them would give the job a second history.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_PRESENCE_TABLE_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_PRESENCE_TABLE_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"

#include "lighthouse/quorum/context.h"
#include "lighthouse/quorum/replica_table.h"

namespace stayline::lighthouse {

class PresenceTable {
 public:
  // A stream's events. `id` is this lighthouse's.
  void Add(const Context& context, SessionId stream, const protocol::Hello& hello);
  void OnBeat(const Context& context, SessionId stream, const protocol::Presence& beat,
              uint64_t id);
  void Remove(SessionId stream);
  // Ends the streams that have been silent for the heartbeat timeout.
  void OnTick(const Context& context);
  // The lighthouse was paused. Until then it may count the dead, so it claims to hear nobody.
  void ExtendDeadlines(absl::Time until);
  // The replica's session has ended by its death or its leaving, so no other is to come.
  void StopAwaiting(const protocol::Hello& hello);

  // Renews the figures in the answers. Returns the replicas that are present, and have yet to bring
  // their sessions here.
  std::vector<std::string> Count(const ReplicaTable& sessions, absl::Time now);

  int size() const { return static_cast<int>(streams_.size()); }
  bool Has(SessionId stream) const { return streams_.contains(stream); }
  // These two are about that very process.
  bool Has(const protocol::Hello& hello) const { return processes_.contains(KeyOf(hello)); }
  bool UsesAnother(const protocol::Hello& hello) const;
  bool AnyUsesAnother() const;
  // Whether no process of that name is present, although the job's replicas have been for long
  // enough that it would be.
  bool Misses(const ReplicaName& name, const Context& context) const;

 private:
  using Key = std::pair<ReplicaName, uint64_t>;  // With the incarnation.
  enum class Use : uint8_t { kUndecided, kThis, kAnother };

  struct Process {
    int streams = 0;  // Several, if its list has several names for this lighthouse.
    Use use = Use::kUndecided;
    // For its session, once it has chosen this lighthouse. The bound is for a process that hangs.
    absl::Time awaited_until = absl::InfinitePast();
    bool has_session = false;
  };

  struct Stream {
    Key key;
    Run run;
    absl::Time expires_at;
  };

  static Key KeyOf(const protocol::Hello& hello) { return {hello.replica, hello.incarnation}; }

  std::map<SessionId, Stream> streams_;
  std::map<Key, Process> processes_;
  absl::Time since_;  // When the table was last empty.
  absl::Time doubtful_until_ = absl::InfinitePast();
  int heard_ = 0;
  int users_ = 0;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_PRESENCE_TABLE_H_
