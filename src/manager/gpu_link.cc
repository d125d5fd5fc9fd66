#include "manager/gpu_link.h"

#include <cstdint>
#include <functional>
#include <limits>

#include "base/status.h"
#include "device/gpu.h"

namespace stayline {
namespace {

// Apart from the program's own messages.
constexpr int64_t kHealTag = std::numeric_limits<int64_t>::max();

absl::Status RunMessage(ProcessGroup& group, OpKind kind, Buffer buffer, Rank peer,
                        const std::stop_token& stop) {
  // The buffer is ready, and its own stream may be busy with the step.
  ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(buffer.device.index));
  ASSIGN_OR_RETURN(const Gpu::Stream idle, gpu->NewStream());
  buffer.stream = idle.get();
  const Work work = group.Submit(kind == OpKind::kSend ? Operation::Send(buffer, peer, kHealTag)
                                                       : Operation::Recv(buffer, peer, kHealTag));
  const std::stop_callback on_stop(stop, [&] {
    if (!work.done()) group.Abort("healing was broken off");
  });
  RETURN_IF_ERROR(work.Wait());
  return group.status();  // It may swallow errors.
}

}  // namespace

std::optional<heal::GpuLink> GpuLinkOver(ProcessGroup& group) {
  const std::optional<int> gpu = group.nccl_gpu();
  if (!gpu.has_value()) return std::nullopt;
  return heal::GpuLink{.gpu = *gpu,
                       .rank = group.rank(),
                       .send = std::bind_front(RunMessage, std::ref(group), OpKind::kSend),
                       .receive = std::bind_front(RunMessage, std::ref(group), OpKind::kRecv)};
}

}  // namespace stayline
