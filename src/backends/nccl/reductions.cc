// Reductions. Most are NCCL's own. An average is its sum and then our division, since ncclAvg would
// count the ranks that do not contribute, and round 1/n to the type.
//
// The rest are those that NCCL lacks, or in which its answer is not the host's: its minimum and
// maximum drop NaN, and a sum of float16 overflows where the average would not. They are folded:
// each part of the result has an owner, which receives that part from all contributors into scratch
// memory and combines them with our kernel, in rank order. It moves as many bytes as a ring would,
// but through more launches.

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

#include "backends/nccl/algorithms.h"
#include "base/status.h"
#include "device/gpu_reduce.h"
#include "device/memory.h"
#include "group/quantized.h"

namespace stayline::nccl {
namespace {

// The operator of NCCL's that does the task, if there is one.
std::optional<ReduceOp> NativeOperator(ReduceOp op, DType dtype) {
  if (dtype == DType::kBool && op != ReduceOp::kBitXor) {
    return AsLogic(op) == ReduceOp::kBitOr ? ReduceOp::kMax : ReduceOp::kMin;
  }
  if (IsBitwise(op) || dtype == DType::kInt16 || dtype == DType::kUint16) return std::nullopt;
  if (IsFloat(dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) return std::nullopt;
  if (dtype == DType::kFloat16 && op == ReduceOp::kAvg) return std::nullopt;
  return op == ReduceOp::kAvg ? ReduceOp::kSum : op;
}

// Where NCCL finds all of this rank's input, which is the identity if it has no weight.
absl::StatusOr<const void*> WholeInput(const Launch& launch, const Buffer& output) {
  Queue& queue = launch.queue;
  const Operation& operation = launch.operation;
  const Buffers& inputs = launch.operands.inputs;
  if (operation.weight > 0 && (!launch.contiguous || IsOneRun(inputs))) return inputs[0].data;
  Buffer whole = output;
  if (operation.kind != OpKind::kAllReduce) {
    whole.count = inputs.size() * inputs[0].count;
    ASSIGN_OR_RETURN(whole.data, queue.Spare(whole.bytes()));
  }
  if (operation.weight == 0) {
    RETURN_IF_ERROR(ReduceOnGpu(queue.gpu(), {}, operation.reduce_op, whole, queue.stream()));
    return whole.data;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Buffer part = whole.Slice(i * inputs[i].count, inputs[i].count);
    RETURN_IF_ERROR(queue.gpu().Copy(part.data, inputs[i].data, part.bytes(), queue.stream()));
  }
  return whole.data;
}

// Issues `calls`, which are sums, and divides. Without descriptors the ranks' weights are added up
// on the device too.
absl::Status Average(const Launch& launch, std::vector<Call> calls, const Buffer& output) {
  Queue& queue = launch.queue;
  if (!launch.descriptors.empty()) {
    int64_t total_weight = 0;
    for (const Descriptor& one : launch.descriptors) total_weight += one.weight;
    RETURN_IF_ERROR(queue.Issue(calls));
    return DivideOnGpu(queue.gpu(), output, total_weight, queue.stream());
  }
  int64_t* const total = queue.counter();
  const auto own = static_cast<uint64_t>(launch.operation.weight);
  RETURN_IF_ERROR(queue.gpu().Launch(FillKernel{total, 1, own, sizeof(own)}, queue.stream()));
  calls.push_back({OpKind::kAllReduce, total, total, 1, 0, DType::kInt64});
  RETURN_IF_ERROR(queue.Issue(calls));
  return DivideOnGpu(queue.gpu(), output, total, queue.stream());
}

absl::Status ReduceNatively(const Launch& launch, ReduceOp native) {
  const Operation& operation = launch.operation;
  const auto& [inputs, outputs] = launch.operands;
  const Buffer output = outputs.empty() ? inputs[0].Slice(0, 0) : outputs[0];
  ASSIGN_OR_RETURN(const void* const input, WholeInput(launch, output));
  const Call call = {.kind = operation.kind,
                     .input = input,
                     .output = outputs.empty() ? nullptr : output.data,
                     .count = inputs[0].count,
                     .root = operation.root,
                     .dtype = output.dtype,
                     .op = native,
                     .scale = operation.weight > 0 ? operation.scale : 1};
  std::vector<Call> calls = {call};
  if (operation.kind == OpKind::kReduceScatter && !launch.contiguous) {
    calls.clear();
    for (int root = 0; root < std::ssize(inputs); ++root) {
      calls.push_back({OpKind::kReduce, inputs[root].data,
                       root == launch.queue.rank() ? output.data : nullptr, inputs[root].count,
                       root, call.dtype, call.op, call.scale});
    }
  }
  if (operation.reduce_op == ReduceOp::kAvg) return Average(launch, std::move(calls), output);
  return launch.queue.Issue(calls);
}

// `parts` has this rank's input for each owner. One of them from each rank fits into a `slot`.
absl::Status FoldRound(const Launch& launch, const Buffers& parts, const Buffer& output,
                       std::byte* scratch, size_t slot) {
  Queue& queue = launch.queue;
  std::vector<Call> calls;
  std::vector<Addend> addends;
  for (int peer = 0; peer < std::ssize(parts); ++peer) {
    const Descriptor& theirs = launch.descriptors[peer];
    std::byte* const room = scratch + (addends.size() * slot);
    if (theirs.weight > 0) {
      addends.push_back({room, theirs.weight, std::bit_cast<double>(theirs.scale_bits)});
    }
    const size_t sent = launch.operation.weight > 0 ? parts[peer].bytes() : 0;
    if (peer == queue.rank()) {
      RETURN_IF_ERROR(queue.gpu().Copy(room, parts[peer].data, sent, queue.stream()));
      continue;
    }
    calls.push_back({OpKind::kSend, parts[peer].data, nullptr, sent, peer});
    calls.push_back({OpKind::kRecv, nullptr, room, theirs.weight > 0 ? output.bytes() : 0, peer});
  }
  RETURN_IF_ERROR(queue.Issue(calls));
  return ReduceOnGpu(queue.gpu(), addends, launch.operation.reduce_op, output, queue.stream());
}

absl::Status FoldAtOwners(const Launch& launch, const Buffers& parts, const Buffer& output) {
  ASSIGN_OR_RETURN(const MutableBytes scratch, launch.queue.Scratch());
  const size_t slot = std::bit_floor(scratch.size() / parts.size());
  const size_t longest = std::ranges::max(parts, {}, &Buffer::count).bytes();
  for (size_t offset = 0; offset < longest; offset += slot) {
    Buffers round;
    for (const Buffer& part : parts) round.push_back(Stretch(part, offset, slot));
    RETURN_IF_ERROR(FoldRound(launch, round, Stretch(output, offset, slot), scratch.data(), slot));
  }
  return absl::OkStatus();
}

Buffers EvenParts(const Buffer& whole, size_t count) {
  Buffers parts;
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = whole.count * i / count;
    parts.push_back(whole.Slice(begin, (whole.count * (i + 1) / count) - begin));
  }
  return parts;
}

absl::Status Fold(const Launch& launch) {
  const auto& [inputs, outputs] = launch.operands;
  const size_t size = launch.descriptors.size();
  if (launch.operation.kind == OpKind::kReduceScatter) {
    return FoldAtOwners(launch, inputs, outputs[0]);
  }
  if (launch.operation.kind == OpKind::kReduce) {
    const Buffer nothing = inputs[0].Slice(0, 0);
    Buffers parts(size, nothing);
    parts[launch.operation.root] = inputs[0];
    return FoldAtOwners(launch, parts, outputs.empty() ? nothing : outputs[0]);
  }
  const Buffers results = EvenParts(outputs[0], size);
  const Buffer& own = results[launch.queue.rank()];
  RETURN_IF_ERROR(FoldAtOwners(launch, EvenParts(inputs[0], size), own));
  return ShareParts(launch.queue, own, results);
}

class QueueMedium final : public Medium {
 public:
  explicit QueueMedium(Queue& queue) : queue_(queue) {}

  absl::Status Run(const QuantizeKernel& kernel) override {
    return queue_.gpu().Launch(kernel, queue_.stream());
  }

  absl::Status Swap(std::span<const Exchange> exchanges) override {
    std::vector<Call> calls;
    for (int peer = 0; peer < std::ssize(exchanges); ++peer) {
      if (peer == queue_.rank()) continue;
      const auto& [sent, received] = exchanges[peer];
      calls.push_back({OpKind::kSend, sent.data(), nullptr, sent.size(), peer});
      calls.push_back({OpKind::kRecv, nullptr, received.data(), received.size(), peer});
    }
    RETURN_IF_ERROR(queue_.Issue(calls));
    const auto& [sent, received] = exchanges[queue_.rank()];
    return queue_.gpu().Copy(received.data(), sent.data(), sent.size(), queue_.stream());
  }

 private:
  Queue& queue_;
};

}  // namespace

absl::Status LaunchReduction(const Launch& launch) {
  if (launch.operation.quantized) {
    ASSIGN_OR_RETURN(const MutableBytes scratch, launch.queue.Scratch());
    QueueMedium medium(launch.queue);
    return ReduceQuantized(medium, Rank(launch.queue.rank()), launch.descriptors, launch.operands,
                           scratch);
  }
  if (!launch.descriptors.empty() && !IsOneCall(launch.descriptors)) return Fold(launch);
  return ReduceNatively(launch,
                        *NativeOperator(launch.operation.reduce_op, launch.operands.any().dtype));
}

bool IsOneCall(std::span<const Descriptor> descriptors) {
  const Descriptor& any = descriptors[0];
  if (!IsReduction(any.kind)) return !IsExchange(any.kind);
  // A rank that does not contribute needs memory for the identity, and only in an all-reduce is its
  // output sure to be large enough.
  const bool fits =
      any.kind == OpKind::kAllReduce || std::ranges::all_of(descriptors, &Descriptor::weight);
  return fits && !any.quantized && NativeOperator(any.reduce_op, any.dtype).has_value();
}

}  // namespace stayline::nccl
