#include "events/event.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "nlohmann/json.hpp"

#include "base/text.h"

namespace stayline {
namespace {

constexpr std::array kKindNames = {"quorum",     "commit",     "abort",  "heal",  "rollback",
                                   "checkpoint", "non_finite", "damage", "stop",  "skip",
                                   "unused",     "run",        "start",  "death", "exit",
                                   "end",        "info",       "warning"};
// With the reason, and all quotes escaped, a line stays within PIPE_BUF.
constexpr size_t kLongestPlace = 768;

}  // namespace

std::string Event::ToLine() const {
  nlohmann::ordered_json object = {{"time", static_cast<double>(absl::ToUnixMicros(time)) / 1e6},
                                   {"event", kKindNames.at(static_cast<size_t>(kind))},
                                   {"replica", replica.text},
                                   {"step", step.value()},
                                   {"quorum", ToString(quorum)},
                                   {"participants", participants}};
  if (!reason.empty()) object["reason"] = Printable(reason, kMaxReasonBytes);
  if (!file.empty()) object["file"] = Printable(file, kLongestPlace);
  if (!peers.empty()) object["peers"] = Printable(peers, kLongestPlace);
  return object.dump() + "\n";
}

std::optional<Event> Event::FromLine(absl::string_view line) {
  try {
    const auto object = nlohmann::json::parse(line);
    const auto* const name = std::ranges::find(kKindNames, object.at("event").get<std::string>());
    const std::pair<std::string, std::string> id =
        absl::StrSplit(object.at("quorum").get<std::string>(), '-');
    Event event = {.kind = static_cast<Kind>(name - kKindNames.begin()),
                   .time = absl::UnixEpoch() + absl::Seconds(object.at("time").get<double>()),
                   .replica = {object.at("replica")},
                   .step = Step(object.at("step").get<int64_t>()),
                   .participants = object.at("participants"),
                   .reason = object.value("reason", ""),
                   .file = object.value("file", ""),
                   .peers = object.value("peers", "")};
    if (name != kKindNames.end() && absl::SimpleAtoi(id.first, &event.quorum.counter) &&
        absl::SimpleHexAtoi(id.second, &event.quorum.nonce)) {
      return event;
    }
    return std::nullopt;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace stayline
