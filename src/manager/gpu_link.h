// Joins heal/transfer.h, which knows of no group, to the Manager's.

#ifndef STAYLINE_MANAGER_GPU_LINK_H_
#define STAYLINE_MANAGER_GPU_LINK_H_

#include <optional>

#include "heal/transfer.h"
#include "stayline/process_group.h"

namespace stayline {

// Lets healing use the step's own group, as it is configured now, if that runs over NCCL.
std::optional<heal::GpuLink> GpuLinkOver(ProcessGroup& group);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_GPU_LINK_H_
