// Takes the place of library.cc in a build without NCCL's header.

#include "backends/nccl/library.h"
#include "base/status.h"

namespace stayline::nccl {

absl::StatusOr<const Library*> Library::Load(const std::string& /*path*/) {
  return Error(kUnsupported, "NCCL cannot be used: Stayline was built without it; ",
               "install the manylinux wheel, or set STAYLINE_BACKEND=host");
}

}  // namespace stayline::nccl
