// The ProcessGroup that most programs use, with a Manager or without. Thread-safe.

#ifndef STAYLINE_PROCESS_GROUP_WRAPPER_H_
#define STAYLINE_PROCESS_GROUP_WRAPPER_H_

#include <memory>

#include "absl/status/statusor.h"

#include "stayline/backend_options.h"
#include "stayline/process_group.h"

namespace stayline {

// The ordinary group: it runs a backend in this process, and builds a new communicator on each
// Configure. It needs no lighthouse; any way of passing the handles around will do.
class ProcessGroupWrapper : public ProcessGroup {
 public:
  // Opens the group's listener. Fails if the options name an interface or a GPU that is not there,
  // and with kUnsupported if they ask for NCCL where it cannot run.
  static absl::StatusOr<std::shared_ptr<ProcessGroupWrapper>> Create(
      const BackendOptions& options = {});
};

}  // namespace stayline

#endif  // STAYLINE_PROCESS_GROUP_WRAPPER_H_
