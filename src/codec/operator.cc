#include "codec/operator.h"

#include <optional>

#include "codec/fields.h"
#include "codec/version.h"

namespace stayline::codec {
namespace {

void Put(const protocol::Figures& in, wire::Figures* out) {
  out->set_steps_per_second(in.steps_per_second);
  out->set_useful_seconds(absl::ToDoubleSeconds(in.useful));
  out->set_lost_seconds(absl::ToDoubleSeconds(in.lost));
  out->set_quorums(in.quorums);
  out->set_failures(in.failures);
}
protocol::Figures Get(const wire::Figures& in) {
  return {in.steps_per_second(), absl::Seconds(in.useful_seconds()),
          absl::Seconds(in.lost_seconds()), in.quorums(), in.failures()};
}

}  // namespace

wire::DismissRequest Encode(const protocol::DismissRequest& request) {
  wire::DismissRequest out;
  out.set_job(Text(request.job));
  Encode(request.replicas, out.mutable_replicas());
  out.set_kill(request.kill);
  out.set_force(request.force);
  return out;
}

protocol::DismissRequest Decode(const wire::DismissRequest& request) {
  return {Text(request.job()), Decode(request.replicas()), request.kill(), request.force()};
}

wire::DismissReply Encode(const absl::StatusOr<std::vector<ReplicaName>>& told) {
  wire::DismissReply reply;
  if (told.ok()) Encode(*told, reply.mutable_replicas());
  if (!told.ok()) Encode(told.status(), reply.mutable_refused());
  return reply;
}

absl::StatusOr<std::vector<ReplicaName>> Decode(const wire::DismissReply& reply) {
  if (reply.has_refused()) return Decode(reply.refused());
  return Decode(reply.replicas());
}

wire::StatusReply Encode(const std::vector<protocol::JobStatus>& jobs) {
  wire::StatusReply reply;
  for (const protocol::JobStatus& job : jobs) {
    wire::JobStatus* out = reply.add_jobs();
    out->set_name(job.name);
    out->set_state(job.state);
    out->set_step(job.step);
    if (job.quorum.has_value()) Encode(*job.quorum, out->mutable_quorum());
    out->set_waiting(Text(job.waiting));
    Put(job.figures, out->mutable_figures());
    for (const protocol::ReplicaStatus& replica : job.replicas) {
      wire::ReplicaStatus* added = out->add_replicas();
      added->set_name(replica.name.text);
      added->set_state(replica.state);
      if (replica.step.has_value()) added->set_step(*replica.step);
      added->set_silent_ms(absl::ToInt64Milliseconds(replica.silent));
      added->set_healing(replica.healing);
      added->set_reason(Text(replica.reason));
    }
  }
  return reply;
}

std::vector<protocol::JobStatus> Decode(const wire::StatusReply& reply) {
  std::vector<protocol::JobStatus> jobs;
  for (const wire::JobStatus& in : reply.jobs()) {
    jobs.push_back({.name = Text(in.name()),
                    .state = Text(in.state()),
                    .step = Step(in.step()),
                    .quorum = DecodeIf(in.has_quorum(), in.quorum()),
                    .waiting = Text(in.waiting()),
                    .figures = Get(in.figures())});
    for (const wire::ReplicaStatus& replica : in.replicas()) {
      jobs.back().replicas.push_back(
          {.name = {Text(replica.name())},
           .state = Text(replica.state()),
           .step = replica.has_step() ? std::optional(Step(replica.step())) : std::nullopt,
           .silent = absl::Milliseconds(replica.silent_ms()),
           .healing = replica.healing(),
           .reason = Text(replica.reason())});
    }
  }
  return jobs;
}

}  // namespace stayline::codec
