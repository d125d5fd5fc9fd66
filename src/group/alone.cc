#include "group/alone.h"

#include "base/status.h"
#include "device/memory.h"
#include "group/shape.h"

namespace stayline {

absl::Status RunAlone(const Operation& operation) {
  RETURN_IF_ERROR(Validate(operation, Rank(0), 1));
  if (operation.kind != OpKind::kBarrier) Copy(operation.inputs[0], operation.outputs[0]);
  return absl::OkStatus();
}

}  // namespace stayline
