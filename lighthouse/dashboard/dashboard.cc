// Another site's page cannot act here. The token is in no cookie, so a browser does not add it by
// itself, and no reply allows another origin to send that header or to read anything. With no
// token, HostNames keeps out a page that has made itself the same origin.

#include "lighthouse/dashboard/dashboard.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "codec/operator.h"
#include "lighthouse/report/json.h"
#include "lighthouse/report/prometheus.h"
#include "page.h"

namespace stayline::lighthouse {
namespace {

// How far the rules may have fallen behind. Past the second, a restart is the cure.
constexpr absl::Duration kMostLagWhenReady = absl::Seconds(2);
constexpr absl::Duration kMostLagWhenAlive = absl::Seconds(30);

constexpr const char* kJson = "application/json";
constexpr const char* kText = "text/plain; charset=utf-8";

HttpReply Reply(std::string body, const char* type, unsigned code = 200) {
  return {code,
          std::move(body),
          {{"Content-Type", type},
           {"Cache-Control", "no-store"},
           {"X-Content-Type-Options", "nosniff"},
           {"Content-Security-Policy",
            "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'"}}};
}

template <typename... Pieces>
HttpReply Refusal(unsigned code, const Pieces&... why) {
  return Reply(Printable(absl::StrCat(why...), 2 * kMaxReasonBytes) + "\n", kText, code);
}

std::string Argument(const HttpRequest& request, const char* name, const char* fallback = "") {
  const auto found = request.query.find(name);
  if (found == request.query.end()) return fallback;
  return std::string(absl::StripAsciiWhitespace(found->second));
}

HttpReply Health(const Monitor& monitor, absl::Duration most_lag) {
  const absl::Duration lag = monitor.lag();
  if (lag <= most_lag) return Reply("ok\n", kText);
  return Refusal(503, "the rules have not run for ", absl::FormatDuration(lag));
}

HttpReply ServeTimeline(Monitor& monitor, const HttpRequest& request) {
  const absl::StatusOr<absl::Duration> span =
      ParseDuration("span", Argument(request, "span", "10m"));
  if (!span.ok()) return Refusal(400, span.status().message());
  const std::string job = Argument(request, "job", "default");
  const std::optional<Timeline> history = monitor.TimelineOf(job, SteadyNow() - *span);
  if (!history.has_value()) return Refusal(404, "there is no job '", job, "'");
  return Reply(HistoryAsJson(*history, SteadyNow()), kJson);
}

HttpReply Dismiss(Monitor& monitor, const HttpRequest& request) {
  protocol::DismissRequest wish = {.job = Argument(request, "job", "default"),
                                   .kill = request.path == "/kill"};
  if (!absl::SimpleAtob(Argument(request, "force", "0"), &wish.force)) {
    return Refusal(400, "force must be 1 or 0");
  }
  for (const auto& [name, value] : request.query) {
    if (name == "replica")
      wish.replicas.push_back({std::string(absl::StripAsciiWhitespace(value))});
  }
  // To the rules, none means all.
  if (wish.replicas.empty()) return Refusal(400, "name a replica, as in ?job=NAME&replica=NAME");
  const absl::StatusOr<std::vector<ReplicaName>> told = monitor.Dismiss(wish);
  if (!told.ok()) return Refusal(409, told.status().message());
  return Reply("ok\n", kText);
}

struct Route {
  enum class Kind : uint8_t { kOpen, kReads, kActs };

  const char* path;
  Kind kind;
  HttpReply (*answer)(Monitor&, const HttpRequest&);
};
using enum Route::Kind;

constexpr auto kRoutes = std::to_array<Route>({
    {"/", kOpen, [](auto&, auto&) { return Reply(k_index_html, "text/html; charset=utf-8"); }},
    {"/app.js", kOpen, [](auto&, auto&) { return Reply(k_app_js, "text/javascript"); }},
    {"/style.css", kOpen, [](auto&, auto&) { return Reply(k_style_css, "text/css"); }},
    {"/healthz", kOpen, [](auto& monitor, auto&) { return Health(monitor, kMostLagWhenAlive); }},
    {"/readyz", kOpen, [](auto& monitor, auto&) { return Health(monitor, kMostLagWhenReady); }},
    {"/status", kReads,
     [](auto& monitor, auto&) {
       return Reply(StatusAsJson(codec::Encode(monitor.Status())), kJson);
     }},
    {"/metrics", kReads,
     [](auto& monitor, auto&) {
       return Reply(StatusAsMetrics(monitor.Status()), "text/plain; version=0.0.4; charset=utf-8");
     }},
    {"/timeline", kReads, ServeTimeline},
    {"/drain", kActs, Dismiss},
    {"/kill", kActs, Dismiss},
});

HttpReply With(HttpReply reply, const char* header, const char* value) {
  reply.headers[header] = value;
  return reply;
}

// Each returns the refusal, if there is one.
std::optional<HttpReply> CheckWithoutToken(const HttpRequest& request, Route::Kind kind,
                                           const HostNames& names) {
  if (kind == kActs) {
    return Refusal(403, "drain and kill need a token; start the lighthouse with ", kTokenVariable);
  }
  if (request.over_tls || names.Has(request.host)) return std::nullopt;
  return Refusal(403, "another site may own the name '", Printable(request.host, kMaxNameBytes),
                 "'; if it is this lighthouse's, allow it with --http_host");
}

std::optional<HttpReply> CheckWithToken(const HttpRequest& request, Route::Kind kind,
                                        const net::Token& token) {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view header = request.authorization;
  const absl::string_view given = absl::StartsWithIgnoreCase(header, kScheme)
                                      ? absl::StripAsciiWhitespace(header.substr(kScheme.size()))
                                      : "";
  if (token.HasReadOnlyKey(given)) {
    if (kind == kReads) return std::nullopt;
    return Refusal(403, "the key is read-only; use `stayline drain` or `stayline kill`, or the ",
                   "token over HTTPS or on the lighthouse's own host");
  }
  const bool is_private = request.over_tls || request.from_this_host;
  if (is_private && token.Is(given)) return std::nullopt;
  return With(Refusal(401, "send the key that `stayline key` prints, as Authorization: Bearer KEY",
                      is_private ? ", or the lighthouse's token"
                                 : ". Never send the token over plain HTTP, where others can read "
                                   "it; if you have, change it"),
              "WWW-Authenticate", "Bearer");
}

}  // namespace

HttpServer::Handler MakeDashboard(Monitor& monitor, const net::Token& token,
                                  const HostNames& names) {
  return [&monitor, token, names](const HttpRequest& request) {
    const auto* route = std::ranges::find(kRoutes, request.path, &Route::path);
    if (route == kRoutes.end()) return Refusal(404, "there is no such page");
    const char* method = route->kind == kActs ? "POST" : "GET";
    if ((request.method == "HEAD" ? "GET" : request.method) != method) {
      return With(Refusal(405, route->path, " takes ", method), "Allow", method);
    }
    if (route->kind == kOpen) return route->answer(monitor, request);
    const std::optional<HttpReply> refusal = token.empty()
                                                 ? CheckWithoutToken(request, route->kind, names)
                                                 : CheckWithToken(request, route->kind, token);
    return refusal.has_value() ? *refusal : route->answer(monitor, request);
  };
}

}  // namespace stayline::lighthouse
