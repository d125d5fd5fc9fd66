#include "base/log.h"

#include <atomic>
#include <memory>
#include <string>

#include "absl/strings/ascii.h"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

#include "base/environment.h"
#include "base/text.h"

namespace stayline {
namespace {

std::atomic<LogSink> custom_sink = nullptr;
std::atomic<LogSink> log_relay = nullptr;

// Not in spdlog's registry, which belongs to the host program. Never destroyed, so that threads may
// log during exit.
spdlog::logger& Logger() {
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger("stayline", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%H:%M:%S.%e %n %l: %v");
    const std::string level = absl::AsciiStrToLower(Environment(kLogVariable));
    if (level == "warn" || level == "warning") {
      made->set_level(spdlog::level::warn);
    } else if (level == "off") {
      made->set_level(spdlog::level::off);
    } else if (!level.empty() && level != "info") {
      made->warn("{} is '{}'; expected info, warn or off", kLogVariable, Printable(level));
    }
    return made;
  }();
  return *logger;
}

}  // namespace

void SetLogSink(LogSink sink) { custom_sink = sink; }

void SetLogRelay(LogSink relay) { log_relay = relay; }

bool HasLogRelay() { return log_relay != nullptr; }

void LogLine(LogLevel level, absl::string_view message) {
  const auto severity = level == LogLevel::kInfo ? spdlog::level::info : spdlog::level::warn;
  if (!Logger().should_log(severity)) return;
  const std::string line = Printable(message);
  const LogSink relay = log_relay;
  if (relay != nullptr) relay(level, line);
  if (const LogSink sink = custom_sink) return sink(level, line);
  if (relay == nullptr) Logger().log(severity, line);
}

}  // namespace stayline
