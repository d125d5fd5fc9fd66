#include "backends/nccl/signals.h"

#include <vector>

#include "base/status.h"
#include "group/promise.h"

namespace stayline::nccl {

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

absl::StatusOr<std::vector<uint64_t>> Signals::Swap(std::span<const Rank> peers, Topic topic,
                                                    uint64_t own, absl::Time deadline) {
  std::vector<uint64_t> theirs(peers.size());
  std::vector<Work> works;
  for (size_t i = 0; i < peers.size(); ++i) {
    works.push_back(All(
        {Tell(peers[i], topic, BytesOf(own)), Expect(peers[i], topic, MutableBytesOf(theirs[i]))}));
  }
  RETURN_IF_ERROR(Await(peers, works, deadline, "finish connecting"));
  return theirs;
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
  p2p_->Post(std::move(transfer));
  return promise.work();
}

}  // namespace stayline::nccl
