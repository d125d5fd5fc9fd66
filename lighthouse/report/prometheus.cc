#include "lighthouse/report/prometheus.h"

#include <algorithm>
#include <array>
#include <utility>

#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"

namespace stayline::lighthouse {
namespace {

using protocol::JobStatus;

constexpr std::array kJobStates = {"training", "waiting", "finished", "idle", "standby"};
constexpr std::array kReplicaStates = {"starting", "waiting", "standby", "healing",  "training",
                                       "late",     "saving",  "idle",    "duplicate"};

struct Sample {
  double value = 0;
  std::vector<prometheus::ClientMetric::Label> labels = {};
};

std::vector<Sample> One(auto value) { return {{static_cast<double>(value)}}; }

std::vector<Sample> StatesOf(const JobStatus& job) {
  std::vector<Sample> samples;
  for (const char* state : kJobStates) {
    samples.push_back({job.state == state ? 1.0 : 0.0, {{"state", state}}});
  }
  return samples;
}

std::vector<Sample> ReplicasOf(const JobStatus& job) {
  std::vector<Sample> samples;
  for (const char* state : kReplicaStates) {
    const auto in_it = [state](auto& r) { return (r.healing ? "healing" : r.state) == state; };
    const auto count = static_cast<double>(std::ranges::count_if(job.replicas, in_it));
    samples.push_back({count, {{"state", state}}});
  }
  return samples;
}

std::vector<Sample> SilencesOf(const JobStatus& job) {
  std::vector<Sample> samples;
  for (const protocol::ReplicaStatus& replica : job.replicas) {
    if (replica.state == "duplicate") continue;
    samples.push_back({absl::ToDoubleSeconds(replica.silent), {{"replica", replica.name.text}}});
  }
  return samples;
}

}  // namespace

std::string StatusAsMetrics(const std::vector<JobStatus>& jobs) {
  using enum prometheus::MetricType;
  std::vector<prometheus::MetricFamily> families;
  const auto add = [&](const std::string& name, const char* help, const auto& samples_of) {
    families.push_back({"stayline_" + name, help, name.ends_with("_total") ? Counter : Gauge});
    for (const JobStatus& job : jobs) {
      for (auto& [value, labels] : samples_of(job)) {
        // Prometheus uses "job" for what it scrapes.
        labels.insert(labels.begin(), {"training_job", job.name});
        families.back().metric.push_back(
            {.label = std::move(labels), .counter = {value}, .gauge = {value}});
      }
    }
  };
  add("job_state", "1 for the state that the job is in.", StatesOf);
  add("job_step", "Steps committed.", [](auto& job) { return One(job.step.value()); });
  add("job_held_up", "1 while some replica waits for a quorum.",
      [](auto& job) { return One(!job.waiting.empty()); });
  add("job_replicas", "Connected replicas, by state.", ReplicasOf);
  add("job_quorums_total", "Quorums formed.", [](auto& job) { return One(job.figures.quorums); });
  add("job_failures_total", "Replicas that went without being drained or finished.",
      [](auto& job) { return One(job.figures.failures); });
  add("job_useful_seconds_total", "Members' time that led to committed steps.",
      [](auto& job) { return One(absl::ToDoubleSeconds(job.figures.useful)); });
  add("job_lost_seconds_total", "Members' time that did not.",
      [](auto& job) { return One(absl::ToDoubleSeconds(job.figures.lost)); });
  add("replica_silent_seconds", "The age of the replica's last heartbeat.", SilencesOf);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace stayline::lighthouse
