// A program that names no lighthouse runs as one replica by itself. That is refused where it has
// been started as one of several, for the copies would each train a model of their own.

#ifndef STAYLINE_MANAGER_STANDALONE_H_
#define STAYLINE_MANAGER_STANDALONE_H_

#include <memory>

#include "absl/status/status.h"

#include "client/link.h"
#include "stayline/manager.h"

namespace stayline {

// Fails, with what to do instead, if the resolved options or the environment speak of other
// processes.
absl::Status CheckStandalone(const ManagerOptions& options);

// A link to a lighthouse that has no other replica, and ends with the link.
std::unique_ptr<client::Link> MakeStandaloneLink();

}  // namespace stayline

#endif  // STAYLINE_MANAGER_STANDALONE_H_
