#include "shards/shard_group.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "codec/version.h"
#include "stayline/wire/shards.pb.h"

namespace stayline::shards {
namespace {

using Message = wire::ShardMessage;

void Encode(const absl::Status& status, Message::Status* out) {
  out->set_code(status.raw_code());
  out->set_message(std::string(status.message()));
  status.ForEachPayload([out](absl::string_view type, const absl::Cord& payload) {
    (*out->mutable_payloads())[std::string(type)] = std::string(payload);
  });
}

absl::Status Decode(const Message::Status& in) {
  absl::Status status(static_cast<absl::StatusCode>(in.code()), in.message());
  for (const auto& [type, payload] : in.payloads()) status.SetPayload(type, absl::Cord(payload));
  return status;
}

}  // namespace

absl::Status MostTelling(std::span<const Note> notes) {
  // An abort is mostly the effect of some other error.
  const auto telling = std::ranges::max_element(notes, {}, [](const Note& note) {
    return std::pair(!note.status.ok(), note.status.code() != kAborted);
  });
  if (notes.size() == 1) return telling->status;
  return Annotate(telling->status, "shard ", telling - notes.begin());
}

ShardGroup::ShardGroup(ReplicaName replica, int shard, Connections connections,
                       absl::Duration patience)
    : replica_(std::move(replica)),
      shard_(shard),
      // Shard 0 knows which shard is late, so it is to give up first.
      patience_(shard == 0 ? patience : patience + absl::Seconds(1)),
      notes_(connections.sockets.size()),
      transport_(std::move(connections)) {}

void ShardGroup::Start(Observer& observer) {
  observer_ = &observer;
  transport_.Start(*this);
}

absl::Status ShardGroup::loss() const {
  const MutexLock lock(mutex_);
  return loss_;
}

Note ShardGroup::Settle(absl::string_view topic, Note own, Decider decide) {
  if (alone()) return decide({&own, 1});
  if (!leads()) Send(topic, own);
  absl::StatusOr<std::vector<Note>> notes = Receive(topic);
  if (!notes.ok()) {
    Lose(notes.status());
    const MutexLock lock(mutex_);
    return {end_};
  }
  if (!leads()) return std::move(notes->front());

  notes->insert(notes->begin(), std::move(own));
  Note decision = decide(*notes);
  {
    const MutexLock lock(mutex_);
    deciding_ = false;
    if (decision.last) end_.Update(decision.status);
  }
  Send(topic, decision);
  return decision;
}

absl::Status ShardGroup::Agree(absl::string_view topic, absl::Status own) {
  return Settle(topic, {std::move(own)}, [](auto notes) { return Note{MostTelling(notes)}; })
      .status;
}

absl::StatusOr<std::vector<Note>> ShardGroup::Receive(absl::string_view topic) {
  const absl::Time begun = SteadyNow();
  const MutexLock lock(mutex_);
  deciding_ = leads();
  std::vector<Note> notes;
  for (size_t line = 0; line < notes_.size(); ++line) {
    // A decision that came before the loss stands, for other shards may have acted on it.
    while (notes_[line].empty() || (leads() && !end_.ok())) {
      RETURN_IF_ERROR(end_);
      const absl::Time since = std::max({begun, last_progress_, last_excuse_});
      if (received_.Wait(mutex_, computing_ ? absl::InfiniteFuture() : since + patience_)) continue;
      return Error(kPeerLost, "shard ", shard_, " is about to ", topic, ", and shard ",
                   ShardAt(line), " has kept it waiting for ", absl::FormatDuration(patience_));
    }
    Received received = std::move(notes_[line].front());
    notes_[line].pop_front();
    if (received.topic != topic) {
      return Error(kRanksDisagree, "shard ", shard_, " is about to ", topic, ", and shard ",
                   ShardAt(line), " to ", received.topic);
    }
    notes.push_back(std::move(received.note));
  }
  return notes;
}

void ShardGroup::Send(absl::string_view topic, const Note& note) {
  Message message;
  message.mutable_note()->set_topic(std::string(topic));
  Encode(note.status, message.mutable_note()->mutable_status());
  message.mutable_note()->set_data(note.data);
  message.mutable_note()->set_last(note.last);
  transport_.SendToAll(message.SerializeAsString());
}

void ShardGroup::SetComputing(bool computes) {
  const MutexLock lock(mutex_);
  if (!std::exchange(computing_, computes)) return;
  last_excuse_ = SteadyNow();
  received_.NotifyAll();
}

void ShardGroup::Forward(Request request) {
  Message message;
  message.set_request(static_cast<Message::Request>(request));
  transport_.SendToAll(message.SerializeAsString());
}

void ShardGroup::Interrupt(QuorumId quorum, const absl::Status& reason) {
  Halt(quorum, reason, true);
}

void ShardGroup::Halt(QuorumId quorum, const absl::Status& reason, bool tell) {
  std::stop_source interrupt(std::nostopstate);
  {
    const MutexLock lock(mutex_);
    Turn(quorum);
    if (!interruption_.ok()) return;
    interruption_ = reason;
    interrupt = interrupt_;
    // Under the lock, so that it goes out before any decision that follows from it.
    if (tell && !alone()) {
      Message message;
      codec::Encode(quorum, message.mutable_interruption()->mutable_quorum());
      Encode(reason, message.mutable_interruption()->mutable_reason());
      transport_.SendToAll(message.SerializeAsString());
    }
  }
  interrupt.request_stop();  // Runs callbacks, so not under the lock.
}

std::stop_token ShardGroup::Watch(QuorumId quorum) {
  const MutexLock lock(mutex_);
  Turn(quorum);
  return interrupt_.get_token();
}

void ShardGroup::Turn(QuorumId quorum) {
  if (!loss_.ok() || std::exchange(quorum_, quorum) == quorum) return;
  interrupt_ = {};
  interruption_ = absl::OkStatus();
}

absl::Status ShardGroup::interruption(QuorumId quorum) const {
  const MutexLock lock(mutex_);
  return loss_.ok() && quorum == quorum_ ? interruption_ : loss_;
}

void ShardGroup::NoteProgress() {
  HearProgress();
  if (leads()) observer_->OnShardProgress();
}

void ShardGroup::HearProgress() {
  const MutexLock lock(mutex_);
  last_progress_ = SteadyNow();
  progress_to_tell_ = true;
}

absl::Time ShardGroup::last_progress() const {
  const MutexLock lock(mutex_);
  return last_progress_;
}

void ShardGroup::OnMessage(size_t line, const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) return OnLost(line, Error(kCorrupt, "it sent garbage"));
  if (message.has_request()) return observer_->OnRequest(static_cast<Request>(message.request()));
  if (message.has_loss()) return Lose(Decode(message.loss()));
  if (message.has_interruption()) {
    return Halt(codec::Decode(message.interruption().quorum()),
                Decode(message.interruption().reason()), leads());
  }
  if (leads() && message.heartbeat().progress()) return NoteProgress();

  const MutexLock lock(mutex_);
  if (message.heartbeat().progress()) last_progress_ = SteadyNow();
  if (message.heartbeat().deciding()) last_excuse_ = SteadyNow();
  if (!message.has_note()) return;
  const Message::Note& note = message.note();
  notes_[line].push_back({note.topic(), {Decode(note.status()), note.data(), note.last()}});
  if (note.last()) end_.Update(Decode(note.status()));
  received_.NotifyAll();
}

void ShardGroup::OnHeartbeatDue() {
  Message message;
  {
    const MutexLock lock(mutex_);
    message.mutable_heartbeat()->set_deciding(deciding_);
    message.mutable_heartbeat()->set_progress(std::exchange(progress_to_tell_, false));
  }
  transport_.SendToAll(message.SerializeAsString());
}

void ShardGroup::OnLost(size_t line, const absl::Status& cause) {
  Lose(Annotate(cause, "lost shard ", ShardAt(line)));
}

void ShardGroup::Lose(const absl::Status& cause) {
  const absl::Status loss = Annotate(cause, "replica ", replica_.text, " is over");
  std::stop_source interrupt(std::nostopstate);
  {
    const MutexLock lock(mutex_);
    if (!end_.ok()) return;
    end_ = loss_ = loss;
    interrupt = interrupt_;
    received_.NotifyAll();
  }
  Message message;
  Encode(cause, message.mutable_loss());
  transport_.SendToAll(message.SerializeAsString());
  observer_->OnLoss(loss);
  interrupt.request_stop();
}

}  // namespace stayline::shards
