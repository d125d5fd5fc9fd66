// From options to a connected Manager.

#ifndef STAYLINE_MANAGER_CREATE_H_
#define STAYLINE_MANAGER_CREATE_H_

#include <memory>

#include "absl/status/statusor.h"

#include "client/failover_link.h"
#include "stayline/manager.h"

namespace stayline {

// Manager::Create, with a choice of how the lighthouse is reached.
absl::StatusOr<std::unique_ptr<Manager>> CreateManager(std::shared_ptr<ProcessGroup> group,
                                                       const ManagerOptions& given,
                                                       const client::LinkFactory& make_link);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CREATE_H_
