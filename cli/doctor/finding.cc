#include "cli/doctor/finding.h"

#include <unistd.h>

#include <cstdlib>

#include "nlohmann/json.hpp"

#include "base/text.h"

namespace stayline::cli::doctor {

NLOHMANN_JSON_SERIALIZE_ENUM(Finding::Level, {{Finding::Level::kProblem, "problem"},
                                              {Finding::Level::kWarning, "warning"},
                                              {Finding::Level::kNote, "note"},
                                              {Finding::Level::kOk, "ok"}})

std::string Finding::ToLine() const {
  const nlohmann::json object = {{"level", level},
                                 {"topic", topic},
                                 {"text", Printable(text, kMaxReasonBytes)},
                                 {"fix", Printable(fix, kMaxReasonBytes)}};
  return object.dump() + "\n";
}

std::optional<Finding> Finding::FromLine(absl::string_view line) {
  try {
    const auto object = nlohmann::json::parse(line);
    return Finding{object.at("level"), object.at("topic"), object.at("text"), object.at("fix")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

void Findings::Add(Finding::Level level, absl::string_view text, absl::string_view fix) const {
  const std::string line = Finding{level, topic_, std::string(text), std::string(fix)}.ToLine();
  if (TEMP_FAILURE_RETRY(write(fd_, line.data(), line.size())) < 0) _exit(EXIT_FAILURE);
}

}  // namespace stayline::cli::doctor
