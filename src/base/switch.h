// A setting that is on or off, from a program's option or else from the environment.

#ifndef STAYLINE_BASE_SWITCH_H_
#define STAYLINE_BASE_SWITCH_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"

#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"

namespace stayline {

// `given`, else what `variable` says, else nothing.
inline absl::StatusOr<std::optional<bool>> ReadSwitch(std::optional<bool> given,
                                                      const char* variable) {
  const std::string text = Environment(variable);
  if (given.has_value() || text.empty() || absl::SimpleAtob(text, &given.emplace())) return given;
  return Error(kBadArgument, variable, " is '", Printable(text, kMaxNameBytes),
               "'; expected 1 or 0");
}

}  // namespace stayline

#endif  // STAYLINE_BASE_SWITCH_H_
