#include "backends/nccl/signals.h"

#include <vector>

#include "base/status.h"
#include "group/promise.h"

namespace stayline::nccl {

Neighbors Neighbors::Of(const host::Topology& topology) {
  if (topology.flat) return {topology.neighbors};
  return {.children = topology.children, .parent = topology.parent, .subtree = topology.subtree};
}

Work Signals::Tell(Rank peer, Topic topic, Bytes note) {
  const auto copy = std::make_shared<std::vector<std::byte>>(note.begin(), note.end());
  return Post(OpKind::kSend, peer, topic, {.bytes = *copy}, copy);
}

Work Signals::Expect(Rank peer, Topic topic, MutableBytes note,
                     const CommunicatorState::Entry* entry) {
  host::Transfer transfer = {.bytes = note};
  if (entry != nullptr) {
    transfer.deadline = entry->deadline();
    transfer.timeout = entry->timeout;
  }
  return Post(OpKind::kRecv, peer, topic, std::move(transfer), nullptr);
}

absl::Status Signals::Await(std::span<const Rank> peers, std::span<const Work> works,
                            absl::Time deadline, const std::string& did_not) {
  std::vector<Rank> late;
  for (size_t i = 0; i < works.size(); ++i) {
    works[i].WaitFor(deadline - SteadyNow()).IgnoreError();
    if (!works[i].done()) late.push_back(peers[i]);
  }
  absl::Status result;
  if (!late.empty()) {
    result =
        Error(kDeadline, "timed out: ", comm_state_.roster().Describe(late), " did not ", did_not);
    comm_state_.Fail(result);
  }
  for (const Work& work : works) result.Update(work.Wait());
  return result.ok() ? result : comm_state_.status();
}

Signals::Round::Round(Signals& signals, const Neighbors& neighbors, Topic topic,
                      std::optional<uint64_t> own)
    : signals_(signals),
      neighbors_(neighbors),
      topic_(topic),
      numbers_(std::make_shared<std::vector<uint64_t>>(
          own.has_value() ? 2 * signals.comm_state_.roster().size() : 0, own.value_or(0))),
      others_(neighbors.peers) {
  for (const host::RankRun& child : neighbors.children) {
    children_.push_back(child.head);
    from_children_.push_back(Expect(child.head, NumbersOf(child)));
  }
  for (const Rank peer : others_) from_others_.push_back(Expect(peer, NumbersOf({peer})));
  if (!neighbors.parent.has_value()) return;
  const int size = signals.comm_state_.roster().size();
  others_.push_back(*neighbors.parent);
  from_others_.push_back(Expect(*neighbors.parent, NumbersOf({Rank(size), size})));
}

absl::StatusOr<std::vector<uint64_t>> Signals::Round::Finish(absl::Time deadline,
                                                             const std::string& did_not) {
  const Roster& roster = signals_.comm_state_.roster();
  RETURN_IF_ERROR(signals_.Await(children_, from_children_, deadline, did_not));
  const Bytes up = NumbersOf({roster.rank(), neighbors_.subtree.size});
  for (size_t i = 0; i < others_.size(); ++i) {
    from_others_[i] = All({from_others_[i], signals_.Tell(others_[i], topic_, up)});
  }
  RETURN_IF_ERROR(signals_.Await(others_, from_others_, deadline, did_not));

  const host::RankRun all = {Rank(neighbors_.parent.has_value() ? roster.size() : 0),
                             roster.size()};
  std::vector<Work> told;
  for (const Rank child : children_) told.push_back(signals_.Tell(child, topic_, NumbersOf(all)));
  RETURN_IF_ERROR(signals_.Await(children_, told, deadline, did_not));
  if (numbers_->empty()) return *numbers_;
  return std::vector(numbers_->begin() + all.head, numbers_->begin() + all.head + all.size);
}

MutableBytes Signals::Round::NumbersOf(const host::RankRun& run) const {
  if (numbers_->empty()) return {};
  return std::as_writable_bytes(std::span(*numbers_).subspan(run.head, run.size));
}

Work Signals::Round::Expect(Rank peer, MutableBytes note) {
  return signals_.Post(OpKind::kRecv, peer, topic_, {.bytes = note}, numbers_);
}

Work Signals::Post(OpKind kind, Rank peer, Topic topic, host::Transfer transfer,
                   std::shared_ptr<void> keep_alive) {
  const Promise promise;
  transfer.descriptor = {.sequence = topic.tag,
                         .count = transfer.bytes.size(),
                         .root = peer,
                         .element_size = 1,
                         .kind = kind,
                         .dtype = DType::kUint8,
                         .topic = topic.kind};
  transfer.done = [this, promise, kept = std::move(keep_alive)](const absl::Status& result) {
    if (!result.ok()) comm_state_.Fail(result);
    promise.Complete(result);
  };
  p2p_.Post(std::move(transfer));
  return promise.work();
}

}  // namespace stayline::nccl
