// What the simulated processes of one seed share.

#ifndef STAYLINE_TESTS_SIMULATION_WORLD_H_
#define STAYLINE_TESTS_SIMULATION_WORLD_H_

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "lighthouse/quorum/settings.h"
#include "tests/simulation/checker.h"
#include "tests/simulation/scheduler.h"

namespace stayline::simulation {

class Lighthouse;
class Replica;
class Shard;

// How often each rare branch was taken.
using Tally = std::map<std::string, int64_t, std::less<>>;

inline constexpr Millis kHeartbeatTimeout = 400;
inline constexpr Millis kLinkTimeout = 2 * kHeartbeatTimeout;
inline constexpr Millis kBeat = 100;  // Between heartbeats, ticks and reconnections.

// The cluster, the program that it runs, and the scheduler's bias.
struct Scenario {
  static Scenario Draw(uint64_t seed, Scheduler& scheduler);

  bool IsOverAt(Step step) const { return last_step > 0 && step >= last_step; }

  int replicas = 0;
  int shards = 1;
  int listed = 0;  // The lighthouses on the replicas' lists; 0 if each has a single address.
  int min_replicas = 0;
  int max_replicas = 0;
  bool init_sync = false;
  bool checkpoints = false;
  int launchers = 0;  // That keep snapshots. The replicas are dealt to them in turn.
  LossPolicy on_loss = LossPolicy::kRetry;
  bool await_first = false;  // The replicas know which of them is replica 0.
  // What the sample kBadSample does to whoever takes it.
  enum class Poison : uint8_t { kNone, kVeto, kNan, kCrash } poison = Poison::kNone;
  int validate_every = 0;  // 0 for never.
  int last_step = 0;       // 0 for a job without end.
  SamplerOptions sampler;
  Millis timeout = 0;
  lighthouse::Settings settings;

  int longest_step = 0;
  int longest_hop = 0;
  int straggler = 0;  // The replica whose messages take several times as long.
  int slow = -1;      // The one whose computing does.
};

// The faults that strike single messages and steps, in percent.
struct Odds {
  int veto = 0;
  int hand_back = 0;
  int lost_ballot = 0;
  int late_ready = 0;
  int wrong_offer = 0;
  int long_step = 0;
  int nan = 0;
  int full_disk = 0;
  int crash_in_save = 0;
  int hung_disk = 0;
};

using Files = std::map<Version, Model>;

inline int IndexOf(const protocol::Member& member) { return member.name.text[0] - 'a'; }

struct World {
  World(uint64_t seed, bool trace, Tally& branches);
  ~World();

  void Reach(const char* branch) {
    ++tally[branch];
    scheduler.Trace("(", branch, ")");
  }
  // A fault that has begun lasts for `span`, which this returns.
  Millis Lasting(Millis span) {
    faults_end_at = std::max(faults_end_at, scheduler.now() + span + kLinkTimeout);
    return span;
  }
  // The time for a message to or from a replica.
  Millis Hop(int replica) {
    return scheduler.Between(0, scenario.longest_hop * (replica == scenario.straggler ? 4 : 1));
  }

  // As in SnapshotVote.
  uint32_t StoreOf(int replica) const {
    return scenario.launchers == 0 ? 0 : 1 + (replica % scenario.launchers);
  }
  std::vector<Files>& MemoryOf(int replica) { return memory[StoreOf(replica)]; }
  void Publish(int shard, const Version& version, const Model& model);
  // The furthest step of which the disk has the files of all shards.
  Step SavedStep() const;
  // After files have been removed.
  void CheckDisk() const { checkers[0].OnPruned(SavedStep()); }

  Scheduler scheduler;
  const Scenario scenario;
  Tally& tally;
  std::vector<Checker> checkers;  // One for each shard. The first also follows the replicas.
  Odds odds;

  // All that have ever run, so that an event may refer to one that has ended.
  std::list<Lighthouse> past_lighthouses;
  std::list<Replica> past_replicas;
  std::vector<Replica*> replicas;   // The latest life of each.
  std::vector<Lighthouse*> homes;   // The one that each replica calls.
  std::vector<Lighthouse*> listed;  // With lists: the latest at each address.

  // Until when a replica's messages to another are lost.
  std::map<std::pair<int, int>, Millis> cut_until;
  std::vector<Files> disk;                 // By shard.
  std::vector<std::vector<Files>> memory;  // By launcher and shard.
  std::set<uint64_t> first_weights;        // With which the lives of replica 0 have begun.

  Millis faults_end_at = 0;
  int64_t commits = 0;
  bool hands_back = false;  // Some program has reported no samples for its share.
  bool finished = false;
  bool cured = false;    // The bad sample does no more harm.
  bool skipped = false;  // A step that leaves it out has committed.
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_WORLD_H_
