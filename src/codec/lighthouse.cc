#include "codec/lighthouse.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <memory>
#include <string>

#include "base/overloaded.h"
#include "codec/fields.h"
#include "codec/version.h"
#include "stayline/errors.h"

namespace stayline::codec {
namespace {

using codec::Get;
using codec::Put;

// The rules add to steps and subtract them, which must not overflow whatever a caller sends.
Step Bounded(int64_t step) { return Step(std::clamp<int64_t>(step, 0, int64_t{1} << 62)); }

std::optional<Version> VersionIf(bool present, const wire::Version& in) {
  std::optional<Version> version = DecodeIf(present, in);
  if (present) version->step = Bounded(version->step);
  return version;
}

absl::Duration Span(double seconds) { return absl::Seconds(seconds > 0 ? seconds : 0); }

void Put(const protocol::Pace& in, wire::Pace* out) {
  out->set_waits(in.waits);
  out->set_span(absl::ToDoubleSeconds(in.span));
  out->set_patience(absl::ToDoubleSeconds(in.patience));
  out->set_timeout(absl::ToDoubleSeconds(in.timeout));
  out->set_times_late(in.times_late);
  out->set_between_steps(in.between_steps);
  out->set_compute_time(absl::ToDoubleSeconds(in.compute_time));
  out->set_slowdown(in.slowdown);
  out->set_heal_time(absl::ToDoubleSeconds(in.heal_time));
  out->set_healed_to(in.healed_to);
}
protocol::Pace Get(const wire::Pace& in) {
  return {.waits = in.waits(),
          .span = Span(in.span()),
          .patience = Span(in.patience()),
          .timeout = Span(in.timeout()),
          .times_late = in.times_late(),
          .between_steps = in.between_steps(),
          .compute_time = Span(in.compute_time()),
          .slowdown = std::isfinite(in.slowdown()) ? in.slowdown() : 1,
          .heal_time = Span(in.heal_time()),
          .healed_to = Bounded(in.healed_to())};
}

void Put(const protocol::Heartbeat& in, wire::Heartbeat* out) {
  if (in.version.has_value()) Encode(*in.version, out->mutable_version());
  if (in.quorum.has_value()) Encode(*in.quorum, out->mutable_quorum());
  out->set_progress(in.progress);
  out->set_shrink_only(in.shrink_only);
  out->set_leader_away(in.leader_away);
  if (in.pace.has_value()) Put(*in.pace, out->mutable_pace());
}
protocol::Heartbeat Get(const wire::Heartbeat& in) {
  return {VersionIf(in.has_version(), in.version()),
          DecodeIf(in.has_quorum(), in.quorum()),
          in.progress(),
          in.shrink_only(),
          in.leader_away(),
          in.has_pace() ? std::optional(Get(in.pace())) : std::nullopt};
}

void Put(const protocol::Attempt& in, wire::Attempt* out) {
  Encode(in.quorum, out->mutable_quorum());
  out->set_step(in.step);
  out->set_outcome(static_cast<wire::Attempt::Outcome>(in.outcome));
  out->set_may_pass(in.may_pass);
  out->set_reason(Text(in.reason));
  out->set_share_size(in.share_size);
}
protocol::Attempt Get(const wire::Attempt& in) {
  return {.quorum = Decode(in.quorum()),
          .step = Bounded(in.step()),
          .outcome = static_cast<protocol::Attempt::Outcome>(in.outcome()),
          .may_pass = in.may_pass(),
          .reason = Text(in.reason()),
          .share_size = Bounded(in.share_size())};
}

void Put(const protocol::CheckpointPolicy& in, wire::CheckpointPolicy* out) {
  out->set_folder(in.folder);
  if (in.every.has_value()) out->set_every_seconds(absl::ToDoubleSeconds(*in.every));
  out->set_steps(in.steps);
  out->set_keep(in.keep);
}
protocol::CheckpointPolicy Get(const wire::CheckpointPolicy& in) {
  protocol::CheckpointPolicy out = {
      .folder = in.folder().substr(0, PATH_MAX), .steps = Bounded(in.steps()), .keep = in.keep()};
  if (in.every_seconds() > 0) out.every = absl::Seconds(in.every_seconds());
  return out;
}

void Put(const protocol::Exit& in, wire::Exit* out) {
  if (in.attempt.has_value()) Put(*in.attempt, out->mutable_attempt());
  if (in.settled.has_value()) Encode(*in.settled, out->mutable_settled());
  out->set_reason(Text(in.reason));
  if (!in.failure.has_value()) return;
  Encode(in.failure->quorum, out->mutable_failure()->mutable_quorum());
  Encode(in.failure->unreachable, out->mutable_failure()->mutable_unreachable());
  Encode(in.failure->late, out->mutable_failure()->mutable_late());
  Encode(in.failure->dead, out->mutable_failure()->mutable_dead());
}
protocol::Exit Get(const wire::Exit& in) {
  protocol::Exit out = {DecodeIf(in.has_settled(), in.settled()), Text(in.reason())};
  if (in.has_attempt()) out.attempt = Get(in.attempt());
  if (in.has_failure()) {
    const wire::FailureReport& failure = in.failure();
    out.failure = {Decode(failure.quorum()), Decode(failure.unreachable()), Decode(failure.late()),
                   Decode(failure.dead())};
  }
  return out;
}

void Put(const protocol::Hello& in, wire::Hello* out) {
  out->set_job(in.job);
  out->set_replica(in.replica.text);
  out->set_shard(in.shard);
  out->set_shard_count(in.shard_count);
  out->set_incarnation(in.incarnation);
  out->set_run_id(in.run_id);
  out->set_min_replicas(in.min_replicas);
  Put(in.standing, out->mutable_standing());
  Encode(in.members, out->mutable_members());
  out->set_sequence(in.sequence);
  out->set_max_replicas(in.max_replicas);
  out->set_keeps_checkpoints(in.keeps_checkpoints);
  out->set_auto_saves(in.auto_saves);
  if (in.predecessor.has_value()) {
    out->mutable_predecessor()->set_held(in.predecessor->held);
    out->mutable_predecessor()->set_begun(in.predecessor->begun);
    out->mutable_predecessor()->set_open(in.predecessor->open);
  }
  if (in.rendezvous.has_value()) out->set_rendezvous(*in.rendezvous);
  out->set_protocol_version(in.protocol_version);
  out->set_presence(in.presence);
}
protocol::Hello Get(const wire::Hello& in) {
  protocol::Hello out = {.job = in.job(),
                         .replica = {in.replica()},
                         .shard = in.shard(),
                         .shard_count = in.shard_count(),
                         .incarnation = in.incarnation(),
                         .run_id = in.run_id(),
                         .min_replicas = in.min_replicas(),
                         .standing = Get(in.standing()),
                         .members = Decode(in.members()),
                         .sequence = in.sequence(),
                         .max_replicas = in.max_replicas(),
                         .keeps_checkpoints = in.keeps_checkpoints(),
                         .auto_saves = in.auto_saves(),
                         .protocol_version = in.protocol_version(),
                         .presence = in.presence()};
  if (const wire::LastStep& last = in.predecessor(); in.has_predecessor()) {
    out.predecessor = {Bounded(last.held()), Bounded(last.begun()), last.open()};
  }
  if (in.has_rendezvous()) out.rendezvous = in.rendezvous();
  return out;
}

void Put(const protocol::Ready& in, wire::Ready* out) {
  out->set_sequence(in.sequence);
  if (in.version.has_value()) Encode(*in.version, out->mutable_version());
  Put(in.intent, out->mutable_intent());
  for (const protocol::Handles& shard : in.shards) {
    Put(shard, out->has_handles() ? out->add_siblings() : out->mutable_handles());
  }
  Put(in.exit, out->mutable_exit());
  out->set_shrink_only(in.shrink_only);
  out->set_slack_ms(absl::ToInt64Milliseconds(in.slack));
  out->set_awaits_first(in.awaits_first);
  out->set_leads(in.leads);
  out->set_assigns_samples(in.assigns_samples);
  out->set_makes_up(in.makes_up);
  out->set_may_resume(in.may_resume);
  Put(in.checkpoints, out->mutable_checkpoints());
}
protocol::Ready Get(const wire::Ready& in) {
  protocol::Ready out = {.sequence = in.sequence(),
                         .version = VersionIf(in.has_version(), in.version()),
                         .intent = Get(in.intent()),
                         .shards = {Get(in.handles())},
                         .exit = Get(in.exit()),
                         .shrink_only = in.shrink_only(),
                         .slack = absl::Milliseconds(static_cast<double>(in.slack_ms())),
                         .awaits_first = in.awaits_first(),
                         .leads = in.leads(),
                         .assigns_samples = in.assigns_samples(),
                         .checkpoints = Get(in.checkpoints()),
                         .makes_up = in.makes_up(),
                         .may_resume = in.may_resume()};
  for (const wire::Handles& shard : in.siblings()) out.shards.push_back(Get(shard));
  return out;
}

void Put(const protocol::Handover& in, wire::Handover* out) {
  Encode(in.version, out->mutable_version());
  Put(in.exit, out->mutable_exit());
  out->set_reason(static_cast<wire::Handover::Reason>(in.reason));
}
protocol::Handover Get(const wire::Handover& in) {
  return {*VersionIf(true, in.version()), Get(in.exit()),
          static_cast<protocol::Handover::Reason>(in.reason())};
}

void Put(const protocol::Leave& in, wire::Leave* out) {
  Put(in.exit, out->mutable_exit());
  if (in.finished.has_value()) Encode(*in.finished, out->mutable_finished());
  out->set_reason(Text(in.reason));
}
protocol::Leave Get(const wire::Leave& in) {
  return {Get(in.exit()), VersionIf(in.has_finished(), in.finished()), Text(in.reason())};
}

void Put(const protocol::PresenceReply& in, wire::PresenceReply* out) {
  out->set_lighthouse(in.lighthouse);
  out->set_heard(in.heard);
  out->set_users(in.users);
  out->set_finished(in.finished);
}
protocol::PresenceReply Get(const wire::PresenceReply& in) {
  return {in.lighthouse(), in.heard(), in.users(), in.finished()};
}

}  // namespace

void Put(const protocol::Intent& in, wire::Intent* out) {
  out->set_kind(static_cast<wire::Intent::Kind>(in.kind));
  out->set_label(in.label);
  if (in.assigned_by.has_value()) Encode(*in.assigned_by, out->mutable_assigned_by());
  out->set_underway(in.underway);
}
protocol::Intent Get(const wire::Intent& in) {
  return {static_cast<protocol::StepKind>(in.kind()), Text(in.label()),
          DecodeIf(in.has_assigned_by(), in.assigned_by()), in.underway() && in.has_assigned_by()};
}

void Put(const protocol::Handles& in, wire::Handles* out) {
  out->set_group(in.group);
  out->set_vote(in.vote);
  out->set_heal(in.heal);
  out->set_liveness(in.liveness);
}
protocol::Handles Get(const wire::Handles& in) {
  return {in.group(), in.vote(), in.heal(), in.liveness()};
}

void Put(const SampleRange& in, wire::SampleRange* out) {
  out->set_shares(in.shares);
  out->set_share(in.share);
  out->set_begin(in.begin);
  out->set_end(in.end);
  out->set_control(in.control);
}
SampleRange Get(const wire::SampleRange& in) {
  return {in.shares(), in.share(), Bounded(in.begin()), Bounded(in.end()), in.control()};
}

void Put(const protocol::Layout& in, wire::Layout* out) {
  out->mutable_signatures()->insert(in.signatures.begin(), in.signatures.end());
  out->mutable_settings()->insert(in.settings.begin(), in.settings.end());
}
protocol::Layout Get(const wire::Layout& in) {
  return {{in.signatures().begin(), in.signatures().end()},
          {in.settings().begin(), in.settings().end()}};
}

void Put(const protocol::Member& in, wire::Member* out) {
  out->set_name(in.name.text);
  for (const protocol::Handles& shard : in.shards) Put(shard, out->add_shards());
  out->set_holds(in.holds);
  out->set_contributes(in.contributes);
}

void Put(const protocol::Quorum& in, wire::Quorum* out) {
  PutAllButMembers(in, out);
  for (const protocol::Member& member : in.members) Put(member, out->add_members());
}

void PutAllButMembers(const protocol::Quorum& in, wire::Quorum* out) {
  Encode(in.id, out->mutable_id());
  Encode(in.version, out->mutable_version());
  Put(in.intent, out->mutable_intent());
  out->set_one_step(in.one_step);
  out->set_lost_step(in.lost_step);
  out->set_min_replicas(in.min_replicas);
  out->set_leader(in.leader);
  Put(in.checkpoints, out->mutable_checkpoints());
  if (in.save_step.has_value()) out->set_save_step(*in.save_step);
  out->set_ends_at_save_step(in.ends_at_save_step);
  if (in.trial.has_value()) Put(*in.trial, out->mutable_trial());
  for (const protocol::BadSample& bad : in.bad_samples) {
    wire::BadSample* added = out->add_bad_samples();
    Put(bad.sample, added->mutable_sample());
    added->set_reason(Text(bad.reason));
  }
  out->set_stop(Text(in.stop));
  out->set_leader_away(in.leader_away);
}
protocol::Quorum Get(const wire::Quorum& in) {
  protocol::Quorum out = {.id = Decode(in.id()),
                          .version = Decode(in.version()),
                          .intent = Get(in.intent()),
                          .one_step = in.one_step(),
                          .lost_step = Step(in.lost_step()),
                          .min_replicas = in.min_replicas(),
                          .leader = Rank(in.leader()),
                          .checkpoints = Get(in.checkpoints()),
                          .ends_at_save_step = in.ends_at_save_step(),
                          .stop = Text(in.stop()),
                          .leader_away = in.leader_away()};
  if (in.has_save_step()) out.save_step = Bounded(in.save_step());
  if (in.has_trial()) out.trial = Get(in.trial());
  for (const wire::BadSample& bad : in.bad_samples()) {
    out.bad_samples.push_back({Get(bad.sample()), Text(bad.reason())});
  }
  for (const wire::Member& member : in.members()) {
    out.members.push_back(
        {.name = {member.name()}, .holds = member.holds(), .contributes = member.contributes()});
    for (const wire::Handles& shard : member.shards()) {
      out.members.back().shards.push_back(Get(shard));
    }
  }
  return out;
}

wire::Upward Encode(const protocol::Upward& message) {
  wire::Upward out;
  std::visit(Overloaded{
                 [&](const protocol::Hello& in) { Put(in, out.mutable_hello()); },
                 [&](const protocol::Layout& in) { Put(in, out.mutable_layout()); },
                 [&](const protocol::Heartbeat& in) { Put(in, out.mutable_heartbeat()); },
                 [&](const protocol::Ready& in) { Put(in, out.mutable_ready()); },
                 [&](const protocol::Withdraw& in) {
                   out.mutable_withdraw()->set_reason(Text(in.reason));
                 },
                 [&](const protocol::Leaving&) { out.mutable_leaving(); },
                 [&](const protocol::Leave& in) { Put(in, out.mutable_leave()); },
                 [&](const protocol::Handover& in) { Put(in, out.mutable_handover()); },
                 [&](const protocol::Saved& in) { out.mutable_saved()->set_done(in.done); },
                 [&](const protocol::Presence& in) { out.mutable_presence()->set_uses(in.uses); },
             },
             message);
  return out;
}

std::optional<protocol::Upward> Decode(const wire::Upward& message) {
  switch (message.kind_case()) {
    case wire::Upward::kHello:
      return Get(message.hello());
    case wire::Upward::kLayout:
      return Get(message.layout());
    case wire::Upward::kHeartbeat:
      return Get(message.heartbeat());
    case wire::Upward::kReady:
      return Get(message.ready());
    case wire::Upward::kWithdraw:
      return protocol::Withdraw{Text(message.withdraw().reason())};
    case wire::Upward::kLeaving:
      return protocol::Leaving{};
    case wire::Upward::kLeave:
      return Get(message.leave());
    case wire::Upward::kHandover:
      return Get(message.handover());
    case wire::Upward::kSaved:
      return protocol::Saved{message.saved().done()};
    case wire::Upward::kPresence:
      return protocol::Presence{message.presence().uses()};
    case wire::Upward::KIND_NOT_SET:
      break;
  }
  return std::nullopt;
}

wire::Downward Encode(const protocol::Downward& message) {
  wire::Downward out;
  std::visit(
      Overloaded{
          [&](const protocol::Welcome& in) {
            out.mutable_welcome()->set_heartbeat_interval_ms(
                absl::ToInt64Milliseconds(in.heartbeat_interval));
            out.mutable_welcome()->set_protocol_version(in.protocol_version);
          },
          [&](const protocol::Offer& in) {
            out.mutable_offer()->set_sequence(in.sequence);
            Put(*in.quorum, out.mutable_offer()->mutable_quorum());
          },
          [&](const protocol::Waiting& in) {
            out.mutable_waiting()->set_reason(Text(in.reason));
            out.mutable_waiting()->set_standby(in.standby);
          },
          [&](const protocol::ChangeWanted& in) {
            Encode(in.quorum, out.mutable_change_wanted()->mutable_quorum());
            out.mutable_change_wanted()->set_only_before_finish(in.only_before_finish);
          },
          [&](const protocol::Revoked& in) {
            Encode(in.quorum, out.mutable_revoked()->mutable_quorum());
            out.mutable_revoked()->set_reason(Text(in.reason));
            out.mutable_revoked()->set_late(in.late);
          },
          [&](const protocol::Finished& in) {
            Encode(in.version, out.mutable_finished()->mutable_version());
            out.mutable_finished()->set_late(in.late);
          },
          [&](const protocol::Refused& in) { Encode(in.reason, out.mutable_refused()); },
          [&](const protocol::Progress&) { out.mutable_progress(); },
          [&](const protocol::Save&) { out.mutable_save(); },
          [&](const protocol::Released& in) { out.mutable_released()->set_saver(in.saver.text); },
          [&](const protocol::Drain&) { out.mutable_drain(); },
          [&](const protocol::Kill&) { out.mutable_kill(); },
          [&](const protocol::Overdue& in) { out.mutable_overdue()->set_reason(Text(in.reason)); },
          [&](const protocol::ShardsMet& in) { out.mutable_shards_met()->set_handle(in.handle); },
          [&](const protocol::PresenceReply& in) { Put(in, out.mutable_presence_reply()); },
          [&](const protocol::Declined& in) {
            out.mutable_declined()->set_sequence(in.sequence);
            out.mutable_declined()->set_reason(Text(in.reason));
          },
      },
      message);
  return out;
}

std::optional<protocol::Downward> Decode(const wire::Downward& message) {
  switch (message.kind_case()) {
    case wire::Downward::kWelcome:
      return protocol::Welcome{absl::Milliseconds(message.welcome().heartbeat_interval_ms()),
                               message.welcome().protocol_version()};
    case wire::Downward::kOffer:
      return protocol::Offer{message.offer().sequence(),
                             std::make_shared<protocol::Quorum>(Get(message.offer().quorum()))};
    case wire::Downward::kWaiting:
      return protocol::Waiting{Text(message.waiting().reason()), message.waiting().standby()};
    case wire::Downward::kChangeWanted:
      return protocol::ChangeWanted{Decode(message.change_wanted().quorum()),
                                    message.change_wanted().only_before_finish()};
    case wire::Downward::kRevoked:
      return protocol::Revoked{Decode(message.revoked().quorum()), Text(message.revoked().reason()),
                               message.revoked().late()};
    case wire::Downward::kFinished:
      return protocol::Finished{Decode(message.finished().version()), message.finished().late()};
    case wire::Downward::kRefused:
      return protocol::Refused{Decode(message.refused())};
    case wire::Downward::kProgress:
      return protocol::Progress{};
    case wire::Downward::kSave:
      return protocol::Save{};
    case wire::Downward::kReleased:
      return protocol::Released{{Text(message.released().saver())}};
    case wire::Downward::kDrain:
      return protocol::Drain{};
    case wire::Downward::kKill:
      return protocol::Kill{};
    case wire::Downward::kOverdue:
      return protocol::Overdue{Text(message.overdue().reason())};
    case wire::Downward::kShardsMet:
      return protocol::ShardsMet{message.shards_met().handle()};
    case wire::Downward::kDeclined:
      return protocol::Declined{message.declined().sequence(), Text(message.declined().reason())};
    case wire::Downward::kPresenceReply:
      return Get(message.presence_reply());
    case wire::Downward::KIND_NOT_SET:
      break;
  }
  return std::nullopt;
}

}  // namespace stayline::codec
