// The replicas that are connected to one job, by session and by name. A name has one owner at a
// time; a second replica under it waits, without the name, to see whether the first still lives.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_REPLICA_TABLE_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_REPLICA_TABLE_H_

#include <map>
#include <ranges>
#include <vector>

#include "lighthouse/quorum/effects.h"
#include "lighthouse/quorum/replica.h"

namespace stayline::lighthouse {

class ReplicaTable {
 public:
  Replica& Add(Replica replica);
  void GiveName(Replica& replica);
  // Its name, if it had one, is then free.
  Replica Remove(SessionId session);

  bool empty() const { return replicas_.empty(); }
  int size() const { return static_cast<int>(replicas_.size()); }
  // In the order in which they came.
  auto all() { return std::views::values(replicas_); }
  auto all() const { return std::views::values(replicas_); }
  // Those that have their names, in the order of those.
  std::vector<Replica*> Named();

  // Each of these is null if there is none.
  Replica* Find(SessionId session);
  Replica* OwnerOf(const ReplicaName& name);
  // The first that waits for `name`, which is free.
  Replica* NextFor(const ReplicaName& name);
  // The one whose layout and limits are the job's.
  const Replica* Reference() const;

 private:
  std::map<SessionId, Replica> replicas_;
  std::map<ReplicaName, SessionId> owners_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_REPLICA_TABLE_H_
