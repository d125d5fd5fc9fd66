#include "backends/host/context.h"

#include <cstring>
#include <utility>

#include "base/status.h"

namespace stayline::host {

Context::Context(const Roster& roster, Topology topology, std::unique_ptr<Links> links)
    : topology_(std::move(topology)), mesh_(roster, std::move(links)), descriptors_(roster.size()) {
  if (!topology_.flat) tree_.emplace(mesh_, topology_);
}

const ButterflyPlan& Context::butterfly() {
  if (!butterfly_.has_value()) butterfly_ = ButterflyPlan::Of(roster().rank(), topology_.hosts);
  return *butterfly_;
}

void Context::Begin(const Descriptor& descriptor, absl::Time now, absl::Duration timeout) {
  Descriptor& own = descriptors_[roster().rank()] = descriptor;
  agreed_ = false;
  mesh_.Begin(now, timeout, descriptor.shape().bytes() <= kChunkBytes);
  if (!topology_.flat) return;
  own.round_trip_us = mesh_.round_trip_us();
  for (const Rank peer : roster().peers()) mesh_.Send(peer, BytesOf(own));
}

absl::Status Context::Agree() {
  if (agreed_) return absl::OkStatus();
  if (!topology_.flat)
    return ThroughRoot({}, [](Bytes) { return std::vector<std::byte>(); }).status();
  RETURN_IF_ERROR(mesh_.Collect(roster().peers(), sizeof(Descriptor)));
  for (const Rank peer : roster().peers()) {
    std::memcpy(&descriptors_[peer], mesh_.part(peer), sizeof(Descriptor));
  }
  mesh_.Release();
  mesh_.MarkArrived();
  return CheckDescriptors();
}

absl::StatusOr<Bytes> Context::ThroughRoot(Bytes own, Tree::AtRoot at_root) {
  ASSIGN_OR_RETURN(const Bytes result, tree_->Round(descriptors_, own, at_root));
  RETURN_IF_ERROR(CheckDescriptors());
  return result;
}

absl::Status Context::CheckDescriptors() {
  const Rank self = roster().rank();
  for (const Rank peer : roster().peers()) {
    const std::optional<Difference> difference = Compare(descriptors_[self], descriptors_[peer]);
    if (!difference.has_value()) continue;
    return mesh_.Fail(Error(kRanksDisagree, "ranks disagree on ", difference->subject, ": ",
                            roster().Describe(self), " has ", difference->ours, " and ",
                            roster().Describe(peer), " has ", difference->theirs));
  }
  agreed_ = true;
  return absl::OkStatus();
}

}  // namespace stayline::host
