// From options to a connected Manager.

#ifndef STAYLINE_MANAGER_CREATE_H_
#define STAYLINE_MANAGER_CREATE_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"

#include "client/endpoint.h"
#include "client/link.h"
#include "stayline/manager.h"

namespace stayline {

using LinkFactory =
    std::function<std::unique_ptr<client::Link>(const client::Endpoint& lighthouse)>;

// Manager::Create, with a choice of how the lighthouse is reached.
absl::StatusOr<std::unique_ptr<Manager>> CreateManager(std::shared_ptr<ProcessGroup> group,
                                                       const ManagerOptions& given,
                                                       const LinkFactory& make_link);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CREATE_H_
