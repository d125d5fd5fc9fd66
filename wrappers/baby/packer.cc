#include "wrappers/baby/packer.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/status.h"
#include "device/memory.h"
#include "group/slices.h"

namespace stayline::baby {
namespace {

// Up to here, copying ahead on the caller's thread is cheaper than being asked for it.
constexpr size_t kSmallBytes = size_t{128} << 10;

void DescribeOptions(const Task& task, wire::baby::Run& run) {
  const Operation& operation = task.operation;
  run.set_kind(static_cast<uint32_t>(operation.kind));
  run.set_reduce_op(static_cast<uint32_t>(operation.reduce_op));
  run.set_root(operation.root);
  run.set_tag(operation.tag);
  run.set_scale(operation.scale);
  run.set_weight(operation.weight);
  run.set_quantized(operation.quantized);
  run.set_dtype(static_cast<uint32_t>(task.operands.any().dtype));
  run.set_raw_size(task.operands.any().raw_size);
}

// `regions` hold all of `operands`; or, if they are `far`, none.
void DescribeMemory(const Operands& operands,
                    const std::vector<std::shared_ptr<const Region>>& regions, bool far,
                    wire::baby::Run& run) {
  const auto describe = [&](const Buffer& buffer, wire::baby::Operand& operand) {
    operand.set_count(buffer.count);
    const auto address = reinterpret_cast<uintptr_t>(buffer.data);
    if (far) return operand.set_offset(address);
    for (uint32_t index = 0; index < regions.size(); ++index) {
      const uintptr_t offset = address - reinterpret_cast<uintptr_t>(regions[index]->memory.get());
      if (offset >= regions[index]->bytes) continue;
      operand.set_region(index);
      operand.set_offset(offset);
    }
  };
  for (const Buffer& input : operands.inputs) describe(input, *run.add_inputs());
  for (const Buffer& output : operands.outputs) describe(output, *run.add_outputs());
  for (const std::shared_ptr<const Region>& region : regions) {
    wire::baby::Region& out = *run.add_regions();
    out.set_id(region->id);
    out.set_bytes(region->bytes);
    if (region->gpu != nullptr) {
      out.set_ipc_handle(region->ipc_handle.data(), sizeof(Gpu::IpcHandle));
    }
  }
}

bool Holds(uintptr_t start, size_t size, uintptr_t part, size_t part_size) {
  return part - start <= size && part_size <= size - (part - start);
}

}  // namespace

absl::StatusOr<PackedOperands> Packer::Pack(const Task& task, bool first_in_line,
                                            wire::baby::Run& run) {
  DescribeOptions(task, run);
  run.set_gpu(ForNccl(task) ? task.gpu->index() : -1);
  run.set_window(-1);

  PackedOperands packed;
  size_t unshared_bytes = 0;
  task.operands.ForEach([&](const Buffer& buffer) {
    if (buffer.count == 0) return;
    std::shared_ptr<const Region> region;
    if (task.gpu == nullptr || ForNccl(task)) region = arena_.Find(buffer);
    if (region == nullptr) {
      unshared_bytes += buffer.bytes();
    } else if (std::ranges::count(packed.regions, region) == 0) {
      packed.regions.push_back(std::move(region));
    }
  });
  if (unshared_bytes == 0) {
    DescribeMemory(task.operands, packed.regions, false, run);
    return packed;
  }

  // The outputs of one that is copied ahead are delivered after the child has gone on, so they must
  // not be memory in which it could find the next one's inputs.
  const bool ahead = first_in_line && task.gpu == nullptr && unshared_bytes <= kSmallBytes &&
                     packed.regions.empty();
  ASSIGN_OR_RETURN(packed.window, WindowFor(task));
  packed.regions.insert(packed.regions.begin(), packed.window->region);
  if (!ahead) {
    run.set_window(packed.window->number);
    DescribeMemory(task.operands, {packed.window->region}, true, run);
    return packed;
  }
  StagedOperands staged(task.operands, packed.window->bounce.window().data());
  RETURN_IF_ERROR(packed.window->bounce.Copy(staged.fetches));
  packed.deliveries = std::move(staged.deliveries);
  DescribeMemory(staged.near, packed.regions, false, run);
  return packed;
}

absl::StatusOr<const Window*> Packer::WindowFor(const Task& task) {
  const int number = (2 * StagingSlotOf(task.operation)) + (task.gpu != nullptr ? 1 : 0);
  if (const auto known = windows_.find(number); known != windows_.end()) return &known->second;

  const size_t bytes = WindowBytes(task.operation.kind, ForNccl(task));
  ASSIGN_OR_RETURN(const auto region,
                   arena_.Allocate(bytes, ForNccl(task) ? task.gpu : nullptr, true));
  Window window = {
      .number = number, .region = region, .bounce = BounceBuffer(region->memory, bytes)};
  if (task.gpu != nullptr && !ForNccl(task)) {
    ASSIGN_OR_RETURN(window.pinning, task.gpu->Pin(window.bounce.window()));
  }
  if (task.gpu != nullptr) {
    ASSIGN_OR_RETURN(window.bounce, BounceBuffer::Open(*task.gpu, bytes, region->memory));
  }
  return &windows_.emplace(number, std::move(window)).first->second;
}

absl::Status RunCopies(const wire::baby::CopyRequest& copy_request, const Operands& operands,
                       const PackedOperands& packed) {
  std::vector<CopyOp> copies;
  for (const wire::baby::CopyRequest::CopyOp& copy : copy_request.copies()) {
    const auto holds = [&copy](const Buffer& buffer) {
      return Holds(reinterpret_cast<uintptr_t>(buffer.data), buffer.bytes(), copy.far(),
                   copy.bytes());
    };
    if (packed.window == nullptr ||
        !Holds(0, packed.window->bounce.window().size(), copy.offset(), copy.bytes()) ||
        std::ranges::none_of(copy.deliver() ? operands.outputs : operands.inputs, holds)) {
      return Error(kCorrupt, "the group's child asked for memory that is not the operation's");
    }
    copies.push_back({copy.deliver() ? CopyOp::Way::kDeliver : CopyOp::Way::kFetch,
                      std::bit_cast<std::byte*>(copy.far()), copy.offset(), copy.bytes()});
  }
  return copies.empty() ? absl::OkStatus() : packed.window->bounce.Copy(copies);
}

}  // namespace stayline::baby
