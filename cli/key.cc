#include "cli/key.h"

#include "base/environment.h"
#include "base/status.h"
#include "net/credentials.h"

namespace stayline::cli {

absl::StatusOr<std::string> ReadOnlyKey() {
  ASSIGN_OR_RETURN(const net::Token token, net::Token::FromEnvironment());
  if (token.empty()) {
    return Error(kBadArgument, "the key is made from the lighthouse's token; set ", kTokenVariable);
  }
  return token.ReadOnlyKey() + "\n";
}

}  // namespace stayline::cli
