#include "group/alone.h"

#include <array>

#include "base/status.h"
#include "device/memory.h"
#include "device/reduce.h"
#include "group/shape.h"

namespace stayline {

absl::Status RunAlone(const Operation& operation) {
  RETURN_IF_ERROR(Validate(operation, Rank(0), 1));
  for (const Operation& member : operation.batch) RETURN_IF_ERROR(RunAlone(member));
  const auto [inputs, outputs] = Operands(operation, Rank(0), 1);
  if (IsReduction(operation.kind)) {
    const Addend own = {MemoryOf(inputs[0]).data(), operation.weight, operation.scale};
    Reduce(std::array{own}, operation.reduce_op, outputs[0]);
  } else if (!outputs.empty()) {
    Copy(inputs[0], outputs[0]);
  }
  return absl::OkStatus();
}

}  // namespace stayline
