// What the lighthouse and its callers know each other by. No error here quotes a secret.

#ifndef STAYLINE_NET_CREDENTIALS_H_
#define STAYLINE_NET_CREDENTIALS_H_

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace stayline::net {

using Key = std::array<uint8_t, 32>;

// The dashboard's page knows it too.
inline constexpr absl::string_view kReadOnlyKeyPrefix = "stayline-read-";

// The secret that a lighthouse and all who may use it share.
class Token {
 public:
  // No token, which admits everybody.
  Token() = default;
  static absl::StatusOr<Token> FromEnvironment();

  bool empty() const { return text_.empty(); }
  // A key that tells nothing of the token, nor of the key for another `purpose`.
  Key Derive(absl::string_view purpose) const;
  // What lets its holder see the dashboard and the metrics, and do nothing else.
  std::string ReadOnlyKey() const;

  // Each takes the same time wherever `text` differs.
  bool Is(absl::string_view text) const;
  bool HasReadOnlyKey(absl::string_view text) const;

  // Whether it is too short to be random enough.
  bool is_short() const { return !empty() && text_.size() < 20; }

 private:
  Token(std::string text, const Key& root) : text_(std::move(text)), root_(root) {}

  std::string text_;
  Key root_ = {};
};

// One side's certificates, as the text of PEM files. Each may be empty.
struct Tls {
  // A file, and the flag or variable that named it.
  struct Source {
    const char* name;
    std::string path;
  };
  // Checks that each can be parsed, and that the key is the certificate's.
  static absl::StatusOr<Tls> Read(const Source& ca, const Source& cert, const Source& key);

  std::string ca;  // Whose signature the other side must have.
  std::string cert;
  std::string key;
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_CREDENTIALS_H_
