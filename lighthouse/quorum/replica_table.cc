#include "lighthouse/quorum/replica_table.h"

#include <tuple>
#include <utility>

namespace stayline::lighthouse {

Replica& ReplicaTable::Add(Replica replica) {
  const SessionId session = replica.session;
  return replicas_[session] = std::move(replica);
}

void ReplicaTable::GiveName(Replica& replica) {
  replica.has_name = true;
  owners_[replica.hello.replica] = replica.session;
}

Replica ReplicaTable::Remove(SessionId session) {
  Replica gone = std::move(replicas_.extract(session).mapped());
  if (gone.has_name) owners_.erase(gone.hello.replica);
  return gone;
}

std::vector<Replica*> ReplicaTable::Named() {
  std::vector<Replica*> named;
  named.reserve(owners_.size());
  for (const auto& [name, session] : owners_) named.push_back(Find(session));
  return named;
}

Replica* ReplicaTable::Find(SessionId session) {
  const auto found = replicas_.find(session);
  return found == replicas_.end() ? nullptr : &found->second;
}

Replica* ReplicaTable::OwnerOf(const ReplicaName& name) {
  const auto found = owners_.find(name);
  return found == owners_.end() ? nullptr : Find(found->second);
}

Replica* ReplicaTable::NextFor(const ReplicaName& name) {
  if (owners_.size() == replicas_.size()) return nullptr;
  for (Replica& replica : all()) {
    if (replica.hello.replica == name) return &replica;
  }
  return nullptr;
}

const Replica* ReplicaTable::Reference() const {
  const auto standing = [](const Replica& replica) {
    return std::tuple(replica.member, replica.step());
  };
  const Replica* best = nullptr;
  for (const Replica& replica : all()) {  // The earliest wins a tie.
    if (!replica.has_name || !replica.layout.has_value()) continue;
    if (best == nullptr || standing(replica) > standing(*best)) best = &replica;
  }
  return best;
}

}  // namespace stayline::lighthouse
