#include "base/text.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/types/span.h"
#include "nlohmann/json.hpp"

#include "base/status.h"

namespace stayline {

std::string Printable(absl::string_view text, size_t limit) {
  if (text.size() <= limit && std::ranges::all_of(text, absl::ascii_isprint))
    return std::string(text);
  std::string line;
  for (const char& byte : text) {
    if (line.size() >= limit) {
      line += "...";
      break;
    }
    if (absl::ascii_iscntrl(static_cast<unsigned char>(byte))) {
      line += absl::CHexEscape({&byte, 1});
    } else {
      line += byte;
    }
  }
  // The JSON library knows how to repair UTF-8.
  using nlohmann::json;
  return json::parse(json(line).dump(-1, ' ', false, json::error_handler_t::replace));
}

absl::Status CheckName(absl::string_view what, absl::string_view name) {
  if (name.empty()) return Error(kBadArgument, "the ", what, " is empty");
  if (name.size() > kMaxNameBytes) {
    return Error(kBadArgument, "the ", what, " has ", name.size(), " bytes; the limit is ",
                 kMaxNameBytes);
  }
  if (const std::string printable = Printable(name); printable != name) {
    return Error(kBadArgument, "the ", what, " '", printable, "' is not printable UTF-8");
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Duration> ParseDuration(absl::string_view what, absl::string_view text) {
  const std::string compact =
      absl::StrReplaceAll(absl::AsciiStrToLower(text), {{" ", ""}, {"min", "m"}});
  absl::Duration span;
  if ((absl::ParseDuration(compact, &span) || absl::ParseDuration(compact + "s", &span)) &&
      span > absl::ZeroDuration()) {
    return span;
  }
  return Error(kBadArgument, what, " is '", Printable(text, kMaxNameBytes),
               "'; expected a positive duration such as 2s, 500ms or 1m");
}

std::string JoinNames(const std::vector<std::string>& names) {
  constexpr size_t kMostShown = 8;
  if (names.size() <= 1) return names.empty() ? "nobody" : names.front();
  const size_t leading = std::min(names.size() - 1, kMostShown);
  const size_t rest = names.size() - leading;
  return absl::StrCat(absl::StrJoin(absl::MakeSpan(names).first(leading), ", "), " and ",
                      rest == 1 ? names.back() : absl::StrCat(rest, " more"));
}

}  // namespace stayline
