// Making and passing on errors.

#ifndef STAYLINE_BASE_STATUS_H_
#define STAYLINE_BASE_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#include "stayline/errors.h"

namespace stayline {

// An error with a code from stayline/errors.h and a message joined as by absl::StrCat.
template <typename... Pieces>
absl::Status Error(absl::StatusCode code, const Pieces&... pieces) {
  return {code, absl::StrCat(pieces...)};
}

// An error with the code and the payloads of `error`.
absl::Status Reword(const absl::Status& error, absl::string_view message);

// `status` with "context: " before its message. OK stays OK.
template <typename... Pieces>
absl::Status Annotate(const absl::Status& status, const Pieces&... context) {
  return status.ok() ? status : Reword(status, absl::StrCat(context..., ": ", status.message()));
}

// `error` with `pieces` after its message.
template <typename... Pieces>
absl::Status WithSuffix(const absl::Status& error, const Pieces&... pieces) {
  return Reword(error, absl::StrCat(error.message(), pieces...));
}

// Whether the caller is at fault, so that trying again cannot help.
inline bool IsMisuse(const absl::Status& status) {
  return status.code() == kBadArgument || status.code() == kUnsupported;
}

// Translates errno, as left by the call that `what` describes.
absl::Status ErrnoError(absl::string_view what, int number);

}  // namespace stayline

#define RETURN_IF_ERROR(expression)                                                        \
  do {                                                                                     \
    if (absl::Status macro_status = (expression); !macro_status.ok()) return macro_status; \
  } while (false)

#define STAYLINE_PASTE_INNER(a, b) a##b
#define STAYLINE_PASTE(a, b) STAYLINE_PASTE_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` is a declaration.
#define STAYLINE_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSIGN_OR_RETURN(target, ...) \
  STAYLINE_ASSIGN_OR_RETURN(STAYLINE_PASTE(macro_result_, __LINE__), target, __VA_ARGS__)

#endif  // STAYLINE_BASE_STATUS_H_
