// Joins the replicas' streams to the lighthouse's rules. It is called under the server's lock.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_SESSIONS_H_
#define STAYLINE_LIGHTHOUSE_SERVER_SESSIONS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lighthouse/quorum/rules.h"
#include "lighthouse/server/launcher_table.h"
#include "lighthouse/server/service.h"
#include "lighthouse/server/session_call.h"

namespace stayline::lighthouse {

// The service of Stayline's own replicas: their streams, and the rules.
class Sessions final : public Service, SessionCall::Owner {
 public:
  explicit Sessions(const Settings& settings);

  LighthouseService& service() override { return service_; }
  std::string service_name() const override { return wire::Lighthouse::service_full_name(); }

  void Open(Calls& calls) override;
  void OnTick(absl::Time now) override { Apply(rules_.OnTick(now)); }
  void Close() override { closed_ = true; }

  std::vector<protocol::JobStatus> Status(absl::Time now) const override {
    return rules_.Status(now);
  }
  const JobHistory* HistoryOf(const std::string& job) const override {
    return rules_.HistoryOf(job);
  }
  absl::StatusOr<std::vector<ReplicaName>> Dismiss(
      const protocol::DismissRequest& request) override;

  absl::StatusOr<wire::ScaleReply> Scale(const wire::ScaleRequest& request);
  wire::LauncherReply Report(const wire::LauncherReport& report);

 private:
  struct Stream {
    SessionCall* call = nullptr;
    std::shared_ptr<const protocol::Quorum> offered = {};  // The base of its next offer.
  };

  void OnOpened(SessionId id, SessionCall& call) override;
  void OnMessage(SessionId id, const protocol::Upward& message) override;
  void OnEnded(SessionId id) override;

  void ExpectSession();
  void Apply(const Effects& effects);

  LighthouseService service_;
  Rules rules_;
  LauncherTable launchers_;
  Calls* calls_ = nullptr;
  bool closed_ = false;
  uint64_t last_id_ = 0;
  std::map<SessionId, Stream> open_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_SESSIONS_H_
