// Short notes between the ranks of an NCCL group, on a host lane of their own.

#ifndef STAYLINE_BACKENDS_NCCL_SIGNALS_H_
#define STAYLINE_BACKENDS_NCCL_SIGNALS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "backends/host/p2p_engine.h"
#include "backends/host/topology.h"
#include "group/communicator_state.h"
#include "stayline/work.h"

namespace stayline::nccl {

// Notes with the same topic arrive in order. The numbers are part of the wire format.
struct Topic {
  enum Kind : uint8_t {
    kTraits = 1,     // What the rank knows of itself when it is configured.
    kGpu = 2,        // Which GPU it is on.
    kId = 3,         // NCCL's unique id.
    kConnected = 4,  // No bytes: NCCL is set up.
    kBid = 5,        // From a message's receiver, once it is matched: see Sequencer.
    kPlace = 6,      // The sender's answer.
    kCompleted = 7,  // No bytes: an operation has ended on the rank's GPU, and was not aborted.
  };

  Kind kind;
  int64_t tag = 0;
};

// The ranks that a rank hears from in a Round, by way of which it hears of all.
struct Neighbors {
  static Neighbors Of(const host::Topology& topology);

  std::vector<Rank> peers;  // Each speaks for itself.
  // In a tree.
  std::vector<host::RankRun> children = {};
  std::optional<Rank> parent = {};
  host::RankRun subtree = {};
};

// A note that fails, fails the communicator. So expecting one is also how a peer's death is
// noticed. Thread-safe.
class Signals {
 public:
  Signals(CommunicatorState& comm_state, std::unique_ptr<host::Links> links)
      : comm_state_(comm_state), p2p_(comm_state, std::move(links)) {}

  Work Tell(Rank peer, Topic topic, Bytes note = {});
  // `note` is in use until the Work is done. It has a deadline only if it is for an operation.
  Work Expect(Rank peer, Topic topic, MutableBytes note = {},
              const CommunicatorState::Entry* entry = nullptr);

  // Returns when `works`, one for each of `peers`, are done. At `deadline` it fails the
  // communicator with kDeadline, the names of those that are late, and what they `did_not` do.
  absl::Status Await(std::span<const Rank> peers, std::span<const Work> works, absl::Time deadline,
                     const std::string& did_not);

  // Every member tells all that it has come to some point, and perhaps a number.
  class Round {
   public:
    // From here on a neighbour's death fails the communicator. `neighbors` outlives it.
    Round(Signals& signals, const Neighbors& neighbors, Topic topic,
          std::optional<uint64_t> own = {});

    // Returns when all have called it, with their numbers by rank. Otherwise as Await.
    absl::StatusOr<std::vector<uint64_t>> Finish(absl::Time deadline, const std::string& did_not);

   private:
    MutableBytes NumbersOf(const host::RankRun& run) const;
    Work Expect(Rank peer, MutableBytes note);

    Signals& signals_;
    const Neighbors& neighbors_;
    const Topic topic_;
    // Those that were gathered here, and then as many from the parent.
    const std::shared_ptr<std::vector<uint64_t>> numbers_;
    std::vector<Rank> children_;
    std::vector<Work> from_children_;
    std::vector<Rank> others_;
    std::vector<Work> from_others_;
  };

 private:
  Work Post(OpKind kind, Rank peer, Topic topic, host::Transfer transfer,
            std::shared_ptr<void> keep_alive);

  CommunicatorState& comm_state_;
  host::P2pEngine p2p_;
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_SIGNALS_H_
