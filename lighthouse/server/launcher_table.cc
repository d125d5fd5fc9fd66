#include "lighthouse/server/launcher_table.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "codec/operator.h"

namespace stayline::lighthouse {
namespace {

constexpr absl::Duration kLauncherTimeout = absl::Seconds(10);
constexpr absl::Duration kStatusLifePerReplica = absl::Microseconds(250);

// One launcher's part of a job.
struct Portion {
  const wire::LauncherReport* launcher;
  int replicas;

  bool has_room() const { return replicas < launcher->most_replicas(); }
};

// "node" for "node-12". A launcher's new replica may be here before its next report is.
std::string LauncherNameIn(const std::string& name) {
  const size_t dash = name.find_last_not_of("0123456789");
  return dash < name.size() - 1 && name[dash] == '-' ? name.substr(0, dash) : "";
}

absl::Status CheckTotal(int replicas, const protocol::JobStatus& job) {
  if (replicas < 1 || replicas > protocol::kMaxReplicas) {
    return Error(kBadArgument, "a job has 1 to ", protocol::kMaxReplicas,
                 " replicas; to save this one and stop it, run `stayline drain --all`");
  }
  if (replicas >= job.min_replicas) return absl::OkStatus();
  return Error(kBadArgument, "job '", job.name, "' trains only with ", job.min_replicas,
               " replicas or more; to go lower, run `stayline drain --all`, and resume with ",
               "another --min_replicas");
}

// Changes the portions, one replica at a time, until they add up to `change` more than they did.
absl::Status Redivide(std::vector<Portion>& portions, int change, int total) {
  for (; change > 0; --change) {
    Portion& least = *std::ranges::min_element(
        portions, {}, [](const Portion& one) { return std::pair(!one.has_room(), one.replicas); });
    if (!least.has_room()) {
      return Error(kExhausted, "this job's launchers have room for ", total - change,
                   " replicas: ", Printable(least.launcher->limit(), kMaxReasonBytes));
    }
    ++least.replicas;
  }
  for (; change < 0; ++change) {
    // From the last, since a job starts from the state of a first replica.
    Portion& most =
        *std::ranges::max_element(std::views::reverse(portions), {}, &Portion::replicas);
    if (most.replicas <= 1) {
      return Error(kBadArgument, "this job cannot be scaled below ", total - change,
                   ", as each launcher keeps a replica, and those with no launcher stay; take ",
                   "others out by name, with `stayline drain NAME`");
    }
    --most.replicas;
  }
  return absl::OkStatus();
}

}  // namespace

wire::LauncherReply LauncherTable::OnReport(const wire::LauncherReport& report, absl::Time now) {
  if (now >= forget_at_) ForgetSilent(now);
  auto& [launchers, status] = jobs_[report.job()];
  Launcher& launcher = launchers[report.name()];
  if (report.incarnation() != launcher.report.incarnation() ||
      report.last_order() == launcher.order.id()) {
    launcher.order.Clear();
  }
  launcher.report = report;
  launcher.heard_at = now;

  if (now >= status.expires_at) status = Share(status_of_(report.job(), now), now);
  const std::vector<wire::ReplicaStatus>& its_own = status.replicas[report.name()];
  wire::LauncherReply reply;
  *reply.mutable_job() = status.job;
  reply.mutable_job()->mutable_replicas()->Add(its_own.begin(), its_own.end());
  reply.set_other_replicas(status.replica_count - reply.job().replicas_size());
  if (launcher.order.id() != 0) *reply.mutable_order() = launcher.order;
  return reply;
}

absl::StatusOr<wire::ScaleReply> LauncherTable::Scale(const std::string& job_name, int replicas,
                                                      absl::Time now) {
  const protocol::JobStatus job = status_of_(job_name, now);
  RETURN_IF_ERROR(CheckTotal(replicas, job));
  ForgetSilent(now);
  Launchers& launchers = jobs_[job.name].launchers;
  std::vector<Portion> portions;
  const auto is_on_its_own = [&](const protocol::ReplicaStatus& replica) {
    return !launchers.contains(LauncherNameIn(replica.name.text));
  };
  int before = static_cast<int>(std::ranges::count_if(job.replicas, is_on_its_own));
  const bool all_are_on_their_own = before > 0 && before == std::ssize(job.replicas);
  for (const auto& [name, launcher] : launchers) {
    if (launcher.report.replicas() <= 0) continue;
    // They may be its replicas, under names that their program has chosen, and would count twice.
    if (all_are_on_their_own) {
      return Error(kBadArgument, "none of the job's replicas is known to the launcher '", name,
                   "'; ",
                   "wait until its own have started, or have their program leave the name unset");
    }
    const int ordered = launcher.order.id() != 0 ? launcher.order.replicas() : 0;
    portions.push_back(
        {&launcher.report,
         ordered > 0 ? ordered : std::min(launcher.report.replicas(), protocol::kMaxReplicas)});
    before += portions.back().replicas;
  }
  if (portions.empty()) {
    return Error(kBadArgument, "job '", job.name, "' has no `stayline run` that could start or ",
                 "stop replicas. To grow it, start more of them with the same STAYLINE_LIGHTHOUSE ",
                 "and STAYLINE_JOB, as with `kubectl scale`; to shrink it, run ",
                 "`stayline drain NAME`");
  }
  RETURN_IF_ERROR(Redivide(portions, replicas - before, replicas));

  for (const auto& [report, count] : portions) {
    wire::ScaleOrder& order = launchers.at(report->name()).order;
    order.set_id(RandomNonce() | 1U);
    order.set_replicas(count);
  }
  wire::ScaleReply reply;
  reply.set_before(before);
  reply.set_max_replicas(job.max_replicas);
  return reply;
}

LauncherTable::SharedStatus LauncherTable::Share(const protocol::JobStatus& job, absl::Time now) {
  SharedStatus status = {.job = codec::Encode(std::vector{job}).jobs(0),
                         .replica_count = static_cast<int>(job.replicas.size()),
                         .expires_at = now + job.replicas.size() * kStatusLifePerReplica};
  for (const wire::ReplicaStatus& replica : status.job.replicas()) {
    status.replicas[LauncherNameIn(replica.name())].push_back(replica);
  }
  status.job.clear_replicas();
  return status;
}

void LauncherTable::ForgetSilent(absl::Time now) {
  forget_at_ = now + kLauncherTimeout;
  for (auto& [name, job] : jobs_) {
    std::erase_if(job.launchers, [now](const auto& entry) {
      return now > entry.second.heard_at + kLauncherTimeout;
    });
  }
  std::erase_if(jobs_, [](const auto& entry) { return entry.second.launchers.empty(); });
}

}  // namespace stayline::lighthouse
