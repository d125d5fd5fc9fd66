#include "group/shape.h"

#include "base/status.h"
#include "device/memory.h"

namespace stayline {
namespace {

absl::Status CheckBuffers(const Operation& operation) {
  const Buffer* first = nullptr;
  for (const std::vector<Buffer>* buffers : {&operation.inputs, &operation.outputs}) {
    for (const Buffer& buffer : *buffers) {
      RETURN_IF_ERROR(CheckHostBuffer(buffer));
      if (first == nullptr) first = &buffer;
      if (buffer.dtype != first->dtype) {
        return Error(kBadArgument, "its buffers mix ", Name(first->dtype), " and ",
                     Name(buffer.dtype));
      }
    }
  }
  return absl::OkStatus();
}

// `output` receives a function of `input`, element by element.
absl::Status CheckPair(const Buffer& input, const Buffer& output) {
  if (input.count != output.count) {
    return Error(kBadArgument, "the input has ", input.count, " elements, and its output has ",
                 output.count);
  }
  if (input.data != output.data && Overlap(input, output)) {
    return Error(kBadArgument, "the input and the output overlap in part");
  }
  return absl::OkStatus();
}

absl::Status CheckOneToOne(const Operation& operation) {
  if (operation.inputs.size() != 1 || operation.outputs.size() != 1) {
    return Error(kBadArgument, "it takes one input and one output");
  }
  return CheckPair(operation.inputs[0], operation.outputs[0]);
}

absl::Status CheckAllGather(const Operation& operation, Rank rank, int size) {
  const std::vector<Buffer>& outputs = operation.outputs;
  if (operation.inputs.size() != 1 || (outputs.size() != 1 && std::ssize(outputs) != size)) {
    return Error(kBadArgument, "it takes one input, and either one output or one for each of the ",
                 size, " ranks");
  }
  const Buffer& input = operation.inputs[0];
  if (outputs.size() == 1 && outputs[0].count != input.count * size) {
    return Error(kBadArgument, "the output has ", outputs[0].count, " elements, and ", size,
                 " ranks bring ", input.count, " each");
  }
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank && Overlap(input, PartOf(outputs, Rank(peer), size))) {
      return Error(kBadArgument, "the input overlaps the output for rank ", peer);
    }
  }
  return CheckPair(input, PartOf(outputs, rank, size));
}

absl::Status Check(const Operation& operation, Rank rank, int size) {
  RETURN_IF_ERROR(CheckBuffers(operation));
  if (operation.timeout.has_value() && *operation.timeout <= absl::ZeroDuration()) {
    return Error(kBadArgument, "its timeout must be positive");
  }
  switch (operation.kind) {
    case OpKind::kBarrier:
      return absl::OkStatus();
    case OpKind::kAllReduce:
      if (operation.reduce_op > ReduceOp::kMax) return Error(kUnsupported, "unknown operator");
      return CheckOneToOne(operation);
    case OpKind::kBroadcast:
      if (operation.root < 0 || operation.root >= size) {
        return Error(kBadArgument, "the root is ", operation.root.value(), ", and the group has ",
                     size, " ranks");
      }
      return CheckOneToOne(operation);
    case OpKind::kAllGather:
      return CheckAllGather(operation, rank, size);
  }
  return Error(kUnsupported, "this build does not have it");
}

}  // namespace

absl::Status Validate(const Operation& operation, Rank rank, int size) {
  return Annotate(Check(operation, rank, size), Name(operation.kind));
}

Buffer PartOf(const std::vector<Buffer>& buffers, Rank rank, int size) {
  if (buffers.size() > 1) return buffers[rank];
  const size_t count = buffers[0].count / size;
  return buffers[0].Slice(count * rank, count);
}

}  // namespace stayline
