// What the lighthouse and its callers know each other by. No error here quotes a secret.

#ifndef STAYLINE_NET_CREDENTIALS_H_
#define STAYLINE_NET_CREDENTIALS_H_

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace stayline::net {

// The secret that a lighthouse and all who may use it share.
class Token {
 public:
  // No token, which admits everybody.
  Token() = default;
  static absl::StatusOr<Token> FromEnvironment();

  bool empty() const { return text_.empty(); }
  // The value of the header "authorization".
  std::string Header() const { return "Bearer " + text_; }
  // kUnauthenticated, unless that header of a caller's has this token.
  absl::Status Check(absl::string_view header) const;

 private:
  explicit Token(std::string text) : text_(std::move(text)) {}

  std::string text_;
};

// One side's certificates, as the text of PEM files. Each may be empty.
struct Tls {
  // A file, and the flag or variable that named it.
  struct Source {
    const char* name;
    std::string path;
  };
  static absl::StatusOr<Tls> Read(const Source& ca, const Source& cert, const Source& key);

  std::string ca;  // Whose signature the other side must have.
  std::string cert;
  std::string key;
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_CREDENTIALS_H_
