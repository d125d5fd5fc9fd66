// The lighthouse's flags, which `stayline-lighthouse` and `stayline run` share.

#ifndef STAYLINE_LIGHTHOUSE_FLAGS_H_
#define STAYLINE_LIGHTHOUSE_FLAGS_H_

#include <string>
#include <vector>

#include "CLI/App.hpp"
#include "CLI/Validators.hpp"
#include "absl/time/time.h"

#include "lighthouse/quorum/settings.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// Adds the flags for `settings` to a command line. Both programs that run a lighthouse take them.
inline void AddSettingsFlags(CLI::App& app, Settings& settings) {
  app.add_option("--min_replicas,--min-replicas", settings.min_replicas,
                 "Train only with at least this many replicas")
      ->check(CLI::Range(1, protocol::kMaxReplicas).description(""))
      ->capture_default_str();
  const auto add_timeout = [&app](const char* name, absl::Duration& timeout, int least,
                                  const char* help) {
    constexpr int kOneDay = 24 * 60 * 60 * 1000;
    app.add_option_function<int>(
           name, [&timeout](int value) { timeout = absl::Milliseconds(value); }, help)
        ->check(CLI::Range(least, kOneDay).description(""))
        ->default_str(std::to_string(absl::ToInt64Milliseconds(timeout)));
  };
  add_timeout("--join_timeout_ms,--join-timeout-ms", settings.join_timeout, 0,
              "How long ready replicas wait for a live one that is not");
  add_timeout("--heartbeat_timeout_ms,--heartbeat-timeout-ms", settings.heartbeat_timeout, 50,
              "A replica that is silent for this long is dead");
  add_timeout("--least_patience_ms,--least-patience-ms", settings.least_patience, 50,
              "The shortest wait after which members go on without a late one");
}

inline void AddHttpFlags(CLI::App& app, std::string& http_bind,
                         std::vector<std::string>& http_hosts) {
  CLI::Option* bind =
      app.add_option("--http_bind,--http-bind", http_bind,
                     "Serve the dashboard, metrics and health checks on this host:port");
  app.add_option("--http_host,--http-host", http_hosts,
                 "A further name under which a dashboard with no token may be read")
      ->type_name("NAME")
      ->allow_extra_args(false)
      ->needs(bind);
}

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_FLAGS_H_
