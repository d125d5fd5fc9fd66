#include "base/suspects.h"

#include <array>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace stayline {
namespace {

const char* PayloadOf(Suspicion suspicion) {
  constexpr std::array kPayloads = {"stayline/unreachable", "stayline/late", "stayline/dead"};
  return kPayloads[static_cast<size_t>(suspicion)];
}

}  // namespace

absl::Status WithSuspects(absl::Status error, Suspicion suspicion, const std::vector<Rank>& ranks) {
  // Clang 19 cannot link the constructor from an rvalue string in an Abseil that g++ has built.
  const std::string list = absl::StrJoin(std::vector<int>(ranks.begin(), ranks.end()), ",");
  error.SetPayload(PayloadOf(suspicion), absl::Cord(list));
  return error;
}

std::vector<Rank> Suspects(const absl::Status& error, Suspicion suspicion) {
  const std::string list(error.GetPayload(PayloadOf(suspicion)).value_or(absl::Cord()));
  std::vector<Rank> ranks;
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    if (int rank = 0; absl::SimpleAtoi(item, &rank)) ranks.emplace_back(rank);
  }
  return ranks;
}

}  // namespace stayline
