#include "net/link_error.h"

#include <cerrno>

#include "base/status.h"

namespace stayline::net {
namespace {

constexpr const char* kLinkPayload = "stayline/link";

}  // namespace

bool IsLinkError(int number) {
  return number == ETIMEDOUT || number == EHOSTUNREACH || number == ENETUNREACH;
}

absl::Status TransferError(int number) {
  absl::Status error = ErrnoError("connection failed", number);
  if (IsLinkError(number)) error.SetPayload(kLinkPayload, {});
  return error;
}

bool IsLinkError(const absl::Status& status) { return status.GetPayload(kLinkPayload).has_value(); }

}  // namespace stayline::net
