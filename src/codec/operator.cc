#include "codec/operator.h"

#include <optional>

#include "codec/fields.h"

namespace stayline::codec {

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

wire::ScaleReply Encode(const absl::StatusOr<wire::ScaleReply>& reply) {
  wire::ScaleReply out = reply.value_or(wire::ScaleReply());
  if (!reply.ok()) Encode(reply.status(), out.mutable_refused());
  return out;
}

absl::StatusOr<wire::ScaleReply> Decode(const wire::ScaleReply& reply) {
  if (reply.has_refused()) return Decode(reply.refused());
  return reply;
}

wire::StatusReply Encode(const std::vector<protocol::JobStatus>& jobs) {
  wire::StatusReply reply;
  for (const protocol::JobStatus& job : jobs) {
    wire::JobStatus* out = reply.add_jobs();
    out->set_name(job.name);
    out->set_state(job.state);
    out->set_step(job.step);
    if (job.quorum.has_value()) out->set_quorum(ToString(*job.quorum));
    if (job.leader.has_value()) out->set_leader(job.leader->text);
    if (!job.waiting.empty()) out->set_waiting(Text(job.waiting));
    out->set_steps_per_second(job.figures.steps_per_second);
    if (const std::optional<double> goodput = job.figures.goodput()) out->set_goodput(*goodput);
    out->set_quorums(job.figures.quorums);
    out->set_failures(job.figures.failures);
    for (const protocol::ReplicaStatus& replica : job.replicas) {
      wire::ReplicaStatus* added = out->add_replicas();
      added->set_name(replica.name.text);
      added->set_state(replica.state);
      if (replica.step.has_value()) added->set_step(*replica.step);
      added->set_silent_ms(absl::ToInt64Milliseconds(replica.silent));
      added->set_healing(replica.healing);
      if (!replica.reason.empty()) added->set_reason(Text(replica.reason));
      if (replica.slowdown.has_value()) added->set_slowdown(*replica.slowdown);
    }
  }
  return reply;
}

}  // namespace stayline::codec
