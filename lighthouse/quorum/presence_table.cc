#include "lighthouse/quorum/presence_table.h"

#include <algorithm>

namespace stayline::lighthouse {

void PresenceTable::Add(const Context& context, SessionId stream, const protocol::Hello& hello) {
  if (streams_.empty()) since_ = context.now;
  streams_[stream] = {KeyOf(hello), Run::Of(hello),
                      context.now + context.settings.heartbeat_timeout};
  ++processes_[KeyOf(hello)].streams;
  context.Send(stream, protocol::Welcome{context.settings.heartbeat_interval()});
}

void PresenceTable::OnBeat(const Context& context, SessionId stream, const protocol::Presence& beat,
                           uint64_t id) {
  Stream& from = streams_.at(stream);
  from.expires_at = context.now + context.settings.heartbeat_timeout;
  Process& process = processes_.at(from.key);
  Use use = beat.uses == id ? Use::kThis : Use::kAnother;
  if (beat.uses == 0) use = Use::kUndecided;
  if (std::exchange(process.use, use) != use) process.awaited_until = from.expires_at;
  const bool finished = context.finished_runs.Find(from.run, context.now).has_value();
  const bool knows = context.now >= doubtful_until_;
  context.Send(stream,
               protocol::PresenceReply{id, knows ? heard_ : 0, knows ? users_ : 0, finished});
}

void PresenceTable::Remove(SessionId stream) {
  const Key key = streams_.extract(stream).mapped().key;
  if (--processes_.at(key).streams == 0) processes_.erase(key);
}

void PresenceTable::OnTick(const Context& context) {
  std::vector<SessionId> silent;
  for (const auto& [id, stream] : streams_) {
    if (context.now >= stream.expires_at) silent.push_back(id);
  }
  for (const SessionId id : silent) {
    Remove(id);
    context.effects.closures.push_back(id);
  }
}

void PresenceTable::ExtendDeadlines(absl::Time until) {
  for (auto& [id, stream] : streams_) stream.expires_at = until;
  doubtful_until_ = until;
}

void PresenceTable::StopAwaiting(const protocol::Hello& hello) {
  const auto found = processes_.find(KeyOf(hello));
  if (found != processes_.end()) found->second.awaited_until = absl::InfinitePast();
}

std::vector<std::string> PresenceTable::Count(const ReplicaTable& sessions, absl::Time now) {
  // A replica with a single address has only its session.
  users_ = 0;
  for (const Replica& replica : sessions.all()) {
    const auto found = processes_.find(KeyOf(replica.hello));
    if (found == processes_.end()) ++users_;
    if (found != processes_.end()) found->second.has_session = !replica.detached;
  }
  heard_ = users_ + static_cast<int>(processes_.size());
  std::vector<std::string> awaited;
  for (auto& [key, process] : processes_) {
    const bool has_session = std::exchange(process.has_session, false);
    const bool is_coming = process.use == Use::kThis && !has_session && now < process.awaited_until;
    if (process.use == Use::kThis) ++users_;
    if (process.use == Use::kAnother || is_coming) awaited.push_back(key.first.text);
  }
  return awaited;
}

bool PresenceTable::UsesAnother(const protocol::Hello& hello) const {
  return Has(hello) && processes_.at(KeyOf(hello)).use == Use::kAnother;
}

bool PresenceTable::AnyUsesAnother() const {
  return std::ranges::any_of(processes_,
                             [](const auto& one) { return one.second.use == Use::kAnother; });
}

bool PresenceTable::Misses(const ReplicaName& name, const Context& context) const {
  if (streams_.empty() || context.now < since_ + context.settings.heartbeat_timeout) return false;
  const auto first = processes_.lower_bound({name, 0});
  return first == processes_.end() || first->first.first != name;
}

}  // namespace stayline::lighthouse
