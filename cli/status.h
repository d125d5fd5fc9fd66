// stayline status

#ifndef STAYLINE_CLI_STATUS_H_
#define STAYLINE_CLI_STATUS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::cli {

inline constexpr absl::Duration kLighthousePatience = absl::Seconds(5);

struct StatusFlags {
  std::string lighthouse;
  std::string job;
  bool json = false;
};

// Returns the text to print.
absl::StatusOr<std::string> Status(const StatusFlags& flags);

// The jobs of the lighthouse at `address`, as the user typed it.
absl::StatusOr<wire::StatusReply> AskLighthouse(const std::string& address,
                                                absl::Duration timeout = kLighthousePatience);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_STATUS_H_
