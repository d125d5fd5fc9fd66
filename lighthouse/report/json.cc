#include "lighthouse/report/json.h"

#include <array>

#include "nlohmann/json.hpp"

namespace stayline::lighthouse {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kPhaseNames = {"waiting", "standby", "healing", "training", "failed", "left"};

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

// Protobuf's own JSON has large numbers as strings, and leaves out the fields that are absent.
Json AsJson(const google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& fields = *message.GetReflection();
  Json object;
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const Field* field = message.GetDescriptor()->field(i);
    Json& value = object[std::string(field->name())];
    if (field->is_repeated()) {
      value = Json::array();
      for (int k = 0; k < fields.FieldSize(message, field); ++k) {
        value.push_back(AsJson(fields.GetRepeatedMessage(message, field, k)));
      }
    }
    if (field->has_presence() && !fields.HasField(message, field)) continue;
    if (field->type() == Field::TYPE_STRING) value = fields.GetString(message, field);
    if (field->type() == Field::TYPE_INT64) value = fields.GetInt64(message, field);
    if (field->type() == Field::TYPE_DOUBLE) value = fields.GetDouble(message, field);
    if (field->type() == Field::TYPE_BOOL) value = fields.GetBool(message, field);
  }
  return object;
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string StatusAsJson(const wire::StatusReply& status) { return Dump(AsJson(status), 2); }

std::string StatusAsJson(const wire::StatusReply& status, const Sources& sources) {
  Json json = AsJson(status);
  for (size_t i = 0; i < sources.of_jobs.size(); ++i) {
    json["jobs"][i]["lighthouse"] = sources.lighthouses[sources.of_jobs[i]].address;
  }
  for (const auto& [address, error] : sources.lighthouses) {
    json["lighthouses"].push_back({{"address", address}, {"error", TextOrNull(error)}});
  }
  return Dump(json, 2);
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
