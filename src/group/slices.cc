#include "group/slices.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "base/status.h"
#include "device/memory.h"

namespace stayline {

// On the host a slice stays in cache between its copy and its use. On a GPU it has to be worth a
// launch.
size_t SliceBytes(OpKind kind, bool over_nccl) {
  const size_t bytes = over_nccl ? size_t{32} << 20 : size_t{1} << 20;
  return IsPointToPoint(kind) ? bytes / 4 : bytes;
}

size_t WindowBytes(OpKind kind, bool over_nccl) {
  return SliceBytes(kind, over_nccl) * (IsPointToPoint(kind) ? 1 : 2);
}

StagedOperands::StagedOperands(const Operands& far, std::byte* window) : near(far) {
  size_t offset = 0;
  const auto stow = [&](Buffers& side, CopyOp::Way way, std::vector<CopyOp>& copies) {
    for (Buffer& buffer : side) {
      if (buffer.count > 0)
        copies.push_back({way, MemoryOf(buffer).data(), offset, buffer.bytes()});
      buffer.data = window + std::exchange(offset, offset + buffer.bytes());
    }
    bytes = std::max(bytes, offset);
  };
  stow(near.inputs, CopyOp::Way::kFetch, fetches);
  // One input and one output can always work in place.
  constexpr size_t kAlignment = 256;
  const bool in_place = far.inputs.size() == 1 && far.outputs.size() == 1;
  offset = in_place ? 0 : (offset + kAlignment - 1) / kAlignment * kAlignment;
  stow(near.outputs, CopyOp::Way::kDeliver, deliveries);
}

Slices::Slices(const Task& task, int ranks, bool over_nccl) : task_(task) {
  const OpKind kind = task.operation.kind;
  const bool per_rank =
      IsExchange(kind) || kind == OpKind::kAllGather || kind == OpKind::kReduceScatter;
  stretch_ = std::bit_floor(SliceBytes(kind, over_nccl) / (per_rank ? ranks : 1));
  task.operands.ForEach([this](const Buffer& one) { longest_ = std::max(longest_, one.bytes()); });
  needed_ = several() && (task.stager != nullptr || (over_nccl && SwapsInPlace(task.operands)));
}

bool Slices::Wanted(std::span<const Descriptor> descriptors) const {
  return several() && std::ranges::any_of(descriptors, &Descriptor::wants_slices);
}

absl::Status Slices::Run(bool cut, absl::Time deadline, Runner run) const {
  if (task_.stager != nullptr) return RunStaged(cut, deadline, run);
  if (!cut) return run(task_.operands);
  for (size_t offset = 0; offset == 0 || offset < longest_; offset += stretch_) {
    RETURN_IF_ERROR(run(From(offset)));
  }
  return absl::OkStatus();
}

// One copy request takes a slice's outputs away and brings another's inputs. Slices that fit into
// half of the window take turns in its halves, so that one is worked on while the other crosses.
absl::Status Slices::RunStaged(bool cut, absl::Time deadline, Runner run) const {
  Stager& stager = *task_.stager;
  std::byte* const window = stager.window().data();
  const size_t half = stager.window().size() / 2;
  const bool overlap = cut && StagedOperands(From(0), window).bytes <= half;
  const auto stow = [&](size_t offset) {
    const size_t start = overlap ? offset / stretch_ % 2 * half : 0;
    StagedOperands staged(cut ? From(offset) : task_.operands, window + start);
    for (CopyOp& copy : staged.fetches) copy.offset += start;
    for (CopyOp& copy : staged.deliveries) copy.offset += start;
    return staged;
  };

  std::vector<CopyOp> copies;
  for (size_t offset = 0; offset == 0 || (cut && offset < longest_); offset += stretch_) {
    StagedOperands staged = stow(offset);
    if (offset == 0 || !overlap) {
      std::ranges::copy(staged.fetches, std::back_inserter(copies));
      RETURN_IF_ERROR(stager.BeginCopy(std::exchange(copies, {}), deadline));
    }
    if (overlap) std::ranges::copy(stow(offset + stretch_).fetches, std::back_inserter(copies));
    RETURN_IF_ERROR(stager.BeginCopy(copies, deadline));
    RETURN_IF_ERROR(run(staged.near));
    copies = std::move(staged.deliveries);
  }
  return stager.Copy(copies, deadline);
}

Operands Slices::From(size_t offset) const {
  Operands slice = task_.operands;
  for (Buffers* side : {&slice.inputs, &slice.outputs}) {
    for (Buffer& buffer : *side) {
      // A raw element may be longer than a stretch. Those of a reduction divide it.
      if (!IsReduction(task_.operation.kind)) buffer = AsBytes(buffer);
      buffer = Stretch(buffer, offset, stretch_);
    }
  }
  return slice;
}

}  // namespace stayline
