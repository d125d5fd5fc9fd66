#include "lighthouse/report/json.h"

#include <array>

#include "nlohmann/json.hpp"

namespace stayline::lighthouse {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kPhaseNames = {"waiting", "standby", "healing", "training", "failed", "left"};

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json AsJson(const protocol::JobStatus& job) {
  Json replicas = Json::array();
  for (const protocol::ReplicaStatus& replica : job.replicas) {
    replicas.push_back({{"name", replica.name.text},
                        {"state", replica.state},
                        {"healing", replica.healing},
                        {"reason", TextOrNull(replica.reason)},
                        {"step", replica.step.has_value() ? Json(replica.step->value()) : Json()},
                        {"silent_ms", absl::ToInt64Milliseconds(replica.silent)}});
  }
  const std::optional<double> goodput = job.figures.goodput();
  return {{"name", job.name},
          {"state", job.state},
          {"step", job.step.value()},
          {"quorum", job.quorum.has_value() ? Json(ToString(*job.quorum)) : Json()},
          {"waiting", TextOrNull(job.waiting)},
          {"steps_per_second", job.figures.steps_per_second},
          {"goodput", goodput.has_value() ? Json(*goodput) : Json()},
          {"quorums", job.figures.quorums},
          {"failures", job.figures.failures},
          {"replicas", std::move(replicas)}};
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string StatusAsJson(const std::vector<protocol::JobStatus>& jobs) {
  Json all = Json::array();
  for (const protocol::JobStatus& job : jobs) all.push_back(AsJson(job));
  return Dump({{"jobs", std::move(all)}}, 2);
}

std::string HistoryAsJson(const Timeline& history, absl::Time now) {
  const auto age = [now](absl::Time at) { return absl::ToInt64Milliseconds(now - at); };
  Json replicas = Json::array();
  for (const auto& [name, changes] : history.replicas) {
    Json listed = Json::array();
    for (const auto& [at, phase, reason] : changes) {
      listed.push_back({{"ago_ms", age(at)},
                        {"phase", kPhaseNames.at(static_cast<size_t>(phase))},
                        {"reason", TextOrNull(reason)}});
    }
    replicas.push_back({{"name", name}, {"changes", std::move(listed)}});
  }
  Json log = Json::array();
  for (const auto& [at, text] : history.log) log.push_back({{"ago_ms", age(at)}, {"text", text}});
  return Dump({{"replicas", std::move(replicas)}, {"log", std::move(log)}}, -1);
}

}  // namespace stayline::lighthouse
