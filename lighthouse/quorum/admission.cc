#include "lighthouse/quorum/admission.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "protocol/checks.h"

namespace stayline::lighthouse {
namespace {

bool LosesState(const std::vector<Replica*>& named, Step step, const std::set<ReplicaName>& going) {
  bool at_stake = false;
  for (const Replica* replica : named) {
    if (!replica->member && (step == 0 || replica->step() < step)) continue;
    const bool goes = going.contains(replica->hello.replica);
    const bool saves = replica->hello.keeps_checkpoints || replica->hello.auto_saves;
    if (saves || (!goes && replica->CarriesOn(step))) return false;
    at_stake |= goes;
  }
  return at_stake;
}

}  // namespace

absl::Status NameTaken(const std::string& job, const Replica& replica) {
  return Error(
      kNameTaken, "job '", job, "' already has a live replica named '", replica.name(),
      "'; use another STAYLINE_REPLICA or STAYLINE_JOB (with stayline run, --name or --job)");
}

std::vector<Refusal> Duplicates(ReplicaTable& replicas, const std::string& job,
                                const Settings& settings) {
  std::vector<Refusal> refusals;
  for (const Replica& replica : replicas.all()) {
    // The margin allows for a dead owner's last heartbeat, which may have been on its way.
    if (!replica.has_name && replicas.OwnerOf(replica.hello.replica)->heard_at >
                                 replica.connected_at + settings.heartbeat_interval()) {
      refusals.push_back({replica.session, NameTaken(job, replica)});
    }
  }
  return refusals;
}

std::vector<Refusal> Misfits(const ReplicaTable& replicas) {
  std::vector<Refusal> refusals;
  const Replica* reference = replicas.Reference();
  for (const Replica& replica : replicas.all()) {
    if (!replica.has_name || !replica.layout.has_value() || replica.member) continue;
    absl::Status fit = protocol::CheckShardCount(replica.hello, reference->hello);
    fit.Update(
        protocol::CheckLayout(*replica.layout, *reference->layout, reference->hello.replica));
    if (fit.ok()) continue;
    refusals.push_back(
        {replica.session, WithSuffix(fit, "; run the same program on all replicas, and give ",
                                     "another experiment its own --job or STAYLINE_JOB; to change "
                                     "a setting on purpose, drain the job and ",
                                     "resume it from a checkpoint with --resume_anyway")});
  }
  return refusals;
}

std::vector<Refusal> Stateless(const ReplicaTable& replicas) {
  const auto holds = [](const Replica& replica) { return replica.version.has_value(); };
  const auto waits = [&](const Replica& r) { return !holds(r) || r.awaits_first(); };
  std::vector<Refusal> refusals;
  if (std::ranges::none_of(replicas.all(), holds) || !std::ranges::all_of(replicas.all(), waits)) {
    return refusals;
  }
  for (const Replica& replica : replicas.all()) {
    if (!replica.ready.has_value() || holds(replica) || replica.ready->may_resume) continue;
    refusals.push_back(
        {replica.session,
         Error(kAborted, "its state is half overwritten, and no replica is left to heal from")});
  }
  return refusals;
}

absl::StatusOr<std::vector<ReplicaName>> Dismissed(ReplicaTable& replicas, Step step,
                                                   const protocol::DismissRequest& request) {
  std::set<ReplicaName> names(request.replicas.begin(), request.replicas.end());
  std::vector<std::string> known;
  for (const Replica* replica : replicas.Named()) {
    known.push_back(replica->name());
    if (request.replicas.empty()) names.insert(replica->hello.replica);
  }
  if (known.empty()) return Error(kBadArgument, "job '", request.job, "' has no replicas");
  for (const ReplicaName& name : names) {
    const Replica* replica = replicas.OwnerOf(name);
    if (replica != nullptr && replica->detached) {
      return Error(kBadArgument, name.text, " is reconnecting, so nobody was told; try again");
    }
    if (replica != nullptr) continue;
    return Error(kBadArgument, "job '", request.job, "' has no replica '", name.text, "'; it has ",
                 JoinNames(known));
  }
  if (!request.kill && !request.force && LosesState(replicas.Named(), step, names)) {
    return Error(kBadArgument, "that would lose the state of job '", request.job,
                 "', which no other replica holds and no checkpoint would keep; to do it anyway, "
                 "add --force");
  }
  return std::vector(names.begin(), names.end());
}

}  // namespace stayline::lighthouse
