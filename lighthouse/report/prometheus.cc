#include "lighthouse/report/prometheus.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace stayline::lighthouse {
namespace {

using protocol::JobStatus;
using protocol::ReplicaStatus;

constexpr std::array kJobStates = {"training", "waiting", "finished", "idle"};
constexpr std::array kReplicaStates = {"starting", "waiting", "standby",  "healing",
                                       "training", "idle",    "duplicate"};

std::string Label(const char* name, absl::string_view value) {
  return absl::StrCat(name, "=\"",
                      absl::StrReplaceAll(value, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}}),
                      "\"");
}

class Exposition {
 public:
  explicit Exposition(const std::vector<JobStatus>& jobs) : jobs_(jobs) {}

  // describe(job) calls Add for each of the job's samples.
  template <typename Describe>
  void Family(absl::string_view name, const char* help, Describe describe) {
    name_ = absl::StrCat("stayline_", name);
    absl::StrAppend(&text_, "# HELP ", name_, " ", help, "\n# TYPE ", name_,
                    absl::EndsWith(name, "_total") ? " counter\n" : " gauge\n");
    for (const JobStatus& job : jobs_) {
      // Prometheus uses "job" for what it scrapes.
      job_ = Label("training_job", job.name);
      describe(job);
    }
  }

  template <typename Number>
  void Add(Number value, const std::string& label = "") {
    absl::StrAppendFormat(&text_, "%s{%s%s%s} %.15g\n", name_, job_, label.empty() ? "" : ",",
                          label, static_cast<double>(value));
  }

  const std::string& text() const { return text_; }

 private:
  const std::vector<JobStatus>& jobs_;
  std::string name_;
  std::string job_;
  std::string text_;
};

}  // namespace

std::string StatusAsMetrics(const std::vector<JobStatus>& jobs) {
  Exposition out(jobs);
  out.Family("job_state", "1 for the state that the job is in.", [&](auto& job) {
    for (const char* state : kJobStates) out.Add(job.state == state, Label("state", state));
  });
  out.Family("job_step", "Steps committed.", [&](auto& job) { out.Add(job.step.value()); });
  out.Family("job_held_up", "1 while some replica waits for a quorum.",
             [&](auto& job) { out.Add(!job.waiting.empty()); });
  out.Family("job_replicas", "Connected replicas, by state.", [&](auto& job) {
    for (const char* state : kReplicaStates) {
      const auto in_it = [state](auto& r) { return (r.healing ? "healing" : r.state) == state; };
      out.Add(std::ranges::count_if(job.replicas, in_it), Label("state", state));
    }
  });
  out.Family("job_quorums_total", "Quorums formed.",
             [&](auto& job) { out.Add(job.figures.quorums); });
  out.Family("job_failures_total", "Replicas that went without being drained or finished.",
             [&](auto& job) { out.Add(job.figures.failures); });
  out.Family("job_useful_seconds_total", "Members' time that led to committed steps.",
             [&](auto& job) { out.Add(absl::ToDoubleSeconds(job.figures.useful)); });
  out.Family("job_lost_seconds_total", "Members' time that did not.",
             [&](auto& job) { out.Add(absl::ToDoubleSeconds(job.figures.lost)); });
  out.Family("replica_silent_seconds", "The age of the replica's last heartbeat.", [&](auto& job) {
    for (const ReplicaStatus& replica : job.replicas) {
      if (replica.state == "duplicate") continue;
      out.Add(absl::ToDoubleSeconds(replica.silent), Label("replica", replica.name.text));
    }
  });
  return out.text();
}

}  // namespace stayline::lighthouse
