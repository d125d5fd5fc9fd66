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

absl::StatusOr<Parcel> Packer::Pack(const Task& task, bool first_in_line, wire::baby::Run& run) {
  DescribeOptions(task, run);
  run.set_gpu(ForNccl(task) ? task.gpu->index() : -1);
  run.set_window(-1);

  Parcel parcel;
  size_t unshared_bytes = 0;
  task.operands.ForEach([&](const Buffer& buffer) {
    if (buffer.count == 0) return;
    std::shared_ptr<const Region> region;
    if (task.gpu == nullptr || ForNccl(task)) region = arena_.Find(buffer);
    if (region == nullptr) {
      unshared_bytes += buffer.bytes();
    } else if (std::ranges::count(parcel.regions, region) == 0) {
      parcel.regions.push_back(std::move(region));
    }
  });
  if (unshared_bytes == 0) {
    DescribeMemory(task.operands, parcel.regions, false, run);
    return parcel;
  }

  // The outputs of one that is copied ahead are delivered after the child has gone on, so they must
  // not be memory in which it could find the next one's inputs.
  const bool ahead = first_in_line && task.gpu == nullptr && unshared_bytes <= kSmallBytes &&
                     parcel.regions.empty();
  ASSIGN_OR_RETURN(parcel.window, WindowFor(task));
  parcel.regions.insert(parcel.regions.begin(), parcel.window->region);
  if (!ahead) {
    run.set_window(parcel.window->number);
    DescribeMemory(task.operands, {parcel.window->region}, true, run);
    return parcel;
  }
  Cargo cargo(task.operands, parcel.window->dock.window().data());
  RETURN_IF_ERROR(parcel.window->dock.Carry(cargo.fetches));
  parcel.deliveries = std::move(cargo.deliveries);
  DescribeMemory(cargo.near, parcel.regions, false, run);
  return parcel;
}

absl::StatusOr<const Window*> Packer::WindowFor(const Task& task) {
  const int number = (2 * BerthOf(task.operation)) + (task.gpu != nullptr ? 1 : 0);
  if (const auto known = windows_.find(number); known != windows_.end()) return &known->second;

  const size_t bytes = WindowBytes(task.operation.kind, ForNccl(task));
  ASSIGN_OR_RETURN(const auto region,
                   arena_.Allocate(bytes, ForNccl(task) ? task.gpu : nullptr, true));
  Window window = {.number = number, .region = region, .dock = Dock(region->memory, bytes)};
  if (task.gpu != nullptr && !ForNccl(task)) {
    ASSIGN_OR_RETURN(window.pinning, task.gpu->Pin(window.dock.window()));
  }
  if (task.gpu != nullptr) {
    ASSIGN_OR_RETURN(window.dock, Dock::Open(*task.gpu, bytes, region->memory));
  }
  return &windows_.emplace(number, std::move(window)).first->second;
}

absl::Status MakeCrossing(const wire::baby::Crossing& crossing, const Operands& operands,
                          const Parcel& parcel) {
  std::vector<Trip> trips;
  for (const wire::baby::Crossing::Trip& trip : crossing.trips()) {
    const auto holds = [&trip](const Buffer& buffer) {
      return Holds(reinterpret_cast<uintptr_t>(buffer.data), buffer.bytes(), trip.far(),
                   trip.bytes());
    };
    if (parcel.window == nullptr ||
        !Holds(0, parcel.window->dock.window().size(), trip.offset(), trip.bytes()) ||
        std::ranges::none_of(trip.deliver() ? operands.outputs : operands.inputs, holds)) {
      return Error(kCorrupt, "the group's child asked for memory that is not the operation's");
    }
    trips.push_back({trip.deliver() ? Trip::Way::kDeliver : Trip::Way::kFetch,
                     std::bit_cast<std::byte*>(trip.far()), trip.offset(), trip.bytes()});
  }
  return trips.empty() ? absl::OkStatus() : parcel.window->dock.Carry(trips);
}

}  // namespace stayline::baby
