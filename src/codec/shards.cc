#include "codec/shards.h"

#include <memory>
#include <string>

#include "base/overloaded.h"
#include "codec/lighthouse.h"
#include "codec/version.h"

namespace stayline::codec {
namespace {

namespace action = protocol::action;
namespace call = protocol::call;
namespace result = protocol::result;
using protocol::Folder;
using WireAction = wire::shards::Action;
using WireReport = wire::shards::Report;

void EncodeEvidence(const protocol::Evidence& in, WireReport::Evidence* out) {
  out->set_samples(in.samples);
  out->set_digest(in.digest);
  out->set_affordable_kib(in.affordable_kib);
  out->set_choice(static_cast<uint32_t>(in.choice));
  out->set_gradient(static_cast<uint32_t>(in.gradient));
  out->set_scope(static_cast<uint32_t>(in.scope));
  out->set_compute_us(in.compute_us);
  out->set_snapshot_wish(static_cast<uint32_t>(in.snapshot.wish));
  out->mutable_tally()->Add(in.tally.begin(), in.tally.end());
}
protocol::Evidence DecodeEvidence(const WireReport::Evidence& in) {
  return {.samples = in.samples(),
          .digest = in.digest(),
          .affordable_kib = in.affordable_kib(),
          .choice = static_cast<protocol::Choice>(in.choice()),
          .gradient = static_cast<protocol::GradientState>(in.gradient()),
          .scope = static_cast<protocol::AuditScope>(in.scope()),
          .compute_us = in.compute_us(),
          .tally = {in.tally().begin(), in.tally().end()},
          .snapshot = {.wish = static_cast<protocol::SnapshotWish>(in.snapshot_wish())}};
}

void EncodeWrite(const result::Write& in, WireReport::Write* out) {
  out->set_stage(static_cast<uint32_t>(in.stage));
  out->set_idle_ns(absl::ToInt64Nanoseconds(in.idle));
  for (const Version& version : in.whole) Encode(version, out->add_whole());
}
result::Write DecodeWrite(const absl::Status& status, const WireReport::Write& in) {
  result::Write out = {status, static_cast<protocol::WriteStage>(in.stage()),
                       absl::Nanoseconds(in.idle_ns())};
  for (const wire::Version& version : in.whole()) out.whole.push_back(Decode(version));
  return out;
}

void EncodeStep(const StepInfo& in, wire::shards::StepInfo* out) {
  out->set_number(in.number);
  Encode(in.quorum, out->mutable_quorum());
  for (const ReplicaName& member : in.members) out->add_members(member.text);
  out->set_rank(in.rank);
  for (const Rank rank : in.contributors) out->add_contributors(rank);
  out->set_contributes(in.contributes);
  out->set_membership_changed(in.membership_changed);
  out->set_healed(in.healed);
  out->set_is_leader(in.is_leader);
  out->set_read_only(in.read_only);
  out->set_shard_count(in.shard_count);
  out->set_resumed(in.resumed);
  out->set_keepable(in.keepable);
  if (in.trial.has_value()) Put(*in.trial, out->mutable_trial());
  for (const SampleRange& sample : in.skipped) Put(sample, out->add_skipped());
  out->mutable_speeds()->Add(in.speeds.begin(), in.speeds.end());
}
StepInfo DecodeStep(const wire::shards::StepInfo& in) {
  StepInfo out = {.number = Step(in.number()),
                  .quorum = Decode(in.quorum()),
                  .rank = Rank(in.rank()),
                  .contributes = in.contributes(),
                  .membership_changed = in.membership_changed(),
                  .healed = in.healed(),
                  .is_leader = in.is_leader(),
                  .read_only = in.read_only(),
                  .shard_count = in.shard_count(),
                  .resumed = in.resumed(),
                  .keepable = in.keepable(),
                  .speeds = {in.speeds().begin(), in.speeds().end()}};
  for (const std::string& member : in.members()) out.members.push_back({member});
  for (const int rank : in.contributors()) out.contributors.emplace_back(rank);
  if (in.has_trial()) out.trial = Get(in.trial());
  for (const wire::SampleRange& sample : in.skipped()) out.skipped.push_back(Get(sample));
  return out;
}

void EncodeReturn(const action::Return& in, WireAction::Return* out) {
  Encode(in.status, out->mutable_status());
  if (in.step.has_value()) EncodeStep(*in.step, out->mutable_step());
  out->set_moved(in.moved);
  out->set_audits_window(in.audits_window);
  out->set_retries_non_finite(in.retries_non_finite);
  Encode(in.dismissal, out->mutable_dismissal());
  out->set_holds_final_state(in.holds_final_state);
  out->set_partly_averaged(in.partly_averaged);
  out->set_makes_up(in.makes_up);
  wire::shards::StepOutcome& outcome = *out->mutable_outcome();
  outcome.set_committed(in.outcome.committed);
  Encode(in.outcome.reason, outcome.mutable_reason());
  outcome.set_vetoed(in.outcome.vetoed);
  outcome.set_samples(in.outcome.samples);
  outcome.mutable_tally()->Add(in.outcome.tally.begin(), in.outcome.tally.end());
  for (const Contribution& contribution : in.outcome.contributors) {
    auto& added = *outcome.add_contributors();
    added.set_rank(contribution.rank);
    added.set_samples(contribution.samples);
  }
}
action::Return DecodeReturn(const WireAction::Return& in) {
  action::Return out = {.status = Decode(in.status()),
                        .moved = in.moved(),
                        .audits_window = in.audits_window(),
                        .retries_non_finite = in.retries_non_finite(),
                        .outcome = {.committed = in.outcome().committed(),
                                    .reason = Decode(in.outcome().reason()),
                                    .vetoed = in.outcome().vetoed(),
                                    .samples = in.outcome().samples()},
                        .dismissal = Decode(in.dismissal()),
                        .holds_final_state = in.holds_final_state(),
                        .partly_averaged = in.partly_averaged(),
                        .makes_up = in.makes_up()};
  out.outcome.tally.assign(in.outcome().tally().begin(), in.outcome().tally().end());
  if (in.has_step()) out.step = DecodeStep(in.step());
  for (const auto& contribution : in.outcome().contributors()) {
    out.outcome.contributors.push_back({Rank(contribution.rank()), contribution.samples()});
  }
  return out;
}

void EncodeFile(Folder folder, const Version& version, WireAction::File* out) {
  out->set_folder(static_cast<uint32_t>(folder));
  Encode(version, out->mutable_version());
}
action::OpenCheckpoint DecodeFile(const WireAction::File& in) {
  return {static_cast<Folder>(in.folder()), Decode(in.version())};
}

void EncodeSnapshot(const action::BeginSnapshot& in, WireAction::BeginSnapshot* out) {
  EncodeFile(in.to_folder.value_or(Folder()), in.version, out->mutable_file());
  out->set_to_folder(in.to_folder.has_value());
  out->set_hashes(in.hashes);
  out->set_to_memory(in.to_memory);
  out->set_older_kept(in.older_kept);
  out->set_streams(in.streams);
  out->set_part(in.part);
  out->set_parts(in.parts);
  out->set_at_once(in.at_once);
  out->set_optional(in.optional);
}
action::BeginSnapshot DecodeSnapshot(const WireAction::BeginSnapshot& in) {
  const auto [folder, version] = DecodeFile(in.file());
  return {.version = version,
          .hashes = in.hashes(),
          .to_memory = in.to_memory(),
          .to_folder = in.to_folder() ? std::optional(folder) : std::nullopt,
          .older_kept = in.older_kept(),
          .streams = in.streams(),
          .part = in.part(),
          .parts = in.parts(),
          .at_once = in.at_once(),
          .optional = in.optional()};
}

}  // namespace

void Encode(const absl::Status& in, wire::shards::Status* out) {
  out->set_code(in.raw_code());
  out->set_message(std::string(in.message()));
  in.ForEachPayload([out](absl::string_view type, const absl::Cord& payload) {
    (*out->mutable_payloads())[std::string(type)] = std::string(payload);
  });
}

absl::Status Decode(const wire::shards::Status& in) {
  absl::Status status(static_cast<absl::StatusCode>(in.code()), in.message());
  for (const auto& [type, payload] : in.payloads()) status.SetPayload(type, absl::Cord(payload));
  return status;
}

void Encode(const protocol::Report& in, WireReport* out) {
  const auto put = [out](const absl::Status& status) { Encode(status, out->mutable_status()); };
  std::visit(Overloaded{
                 [&](const call::Open& call) { out->set_open(call.settings); },
                 [&](const call::SetInitialStep& call) { out->set_set_initial_step(call.step); },
                 [&](const call::Introduce& call) {
                   Put(call.layout, out->mutable_introduce()->mutable_layout());
                   Put(call.shards.at(0), out->mutable_introduce()->mutable_handles());
                   out->mutable_introduce()->set_store(call.store);
                 },
                 [&](const call::Start& call) {
                   put(call.stop);
                   Put(call.intent, out->mutable_start()->mutable_intent());
                   out->mutable_start()->set_whole(call.whole);
                 },
                 [&](const call::SettleContributions& call) {
                   put(call.failure);
                   auto& settle = *out->mutable_settle_contributions();
                   settle.set_keepable(call.keepable);
                   settle.set_partly_averaged(call.partly_averaged);
                   settle.set_makes_up(call.makes_up);
                   settle.set_whole(call.whole);
                 },
                 [&](const call::Commit& call) {
                   put(call.error);
                   EncodeEvidence(call.evidence, out->mutable_commit());
                 },
                 [&](const call::AwaitChange&) { out->mutable_await_change(); },
                 [&](const call::Abandon& call) {
                   put(call.reason);
                   out->set_abandon(static_cast<uint32_t>(call.whole));
                 },
                 [&](const result::Done& done) {
                   put(done.status);
                   out->mutable_done();
                 },
                 [&](const result::Digest& hashed) {
                   put(hashed.status);
                   EncodeEvidence(
                       {.digest = hashed.digest, .affordable_kib = hashed.affordable_kib},
                       out->mutable_digest());
                 },
                 [&](const result::Snapshot& snapshot) {
                   put(snapshot.status);
                   out->mutable_snapshot()->set_begun(snapshot.begun);
                   out->mutable_snapshot()->set_in_memory(snapshot.in_memory);
                 },
                 [&](const result::Write& write) {
                   put(write.status);
                   EncodeWrite(write, out->mutable_write());
                 },
                 [](const auto& /*of_shard_zero*/) {},
             },
             in);
}

std::optional<protocol::Report> Decode(const WireReport& in) {
  const absl::Status status = Decode(in.status());
  switch (in.kind_case()) {
    case WireReport::kOpen:
      return call::Open{in.open()};
    case WireReport::kSetInitialStep:
      return call::SetInitialStep{Step(in.set_initial_step())};
    case WireReport::kIntroduce:
      return call::Introduce{.layout = Get(in.introduce().layout()),
                             .shards = {Get(in.introduce().handles())},
                             .store = in.introduce().store()};
    case WireReport::kStart:
      return call::Start{Get(in.start().intent()), status, in.start().whole()};
    case WireReport::kSettleContributions: {
      const auto& settle = in.settle_contributions();
      return call::SettleContributions{status, settle.keepable(), settle.partly_averaged(),
                                       settle.makes_up(), settle.whole()};
    }
    case WireReport::kCommit:
      return call::Commit{status, DecodeEvidence(in.commit())};
    case WireReport::kAwaitChange:
      return call::AwaitChange{};
    case WireReport::kAbandon:
      return call::Abandon{status, static_cast<call::Abandon::Whole>(in.abandon())};
    case WireReport::kDone:
      return result::Done{status};
    case WireReport::kDigest:
      return result::Digest{status, in.digest().digest(), in.digest().affordable_kib()};
    case WireReport::kSnapshot:
      return result::Snapshot{status, in.snapshot().begun(), in.snapshot().in_memory()};
    case WireReport::kWrite:
      return DecodeWrite(status, in.write());
    case WireReport::KIND_NOT_SET:
      break;
  }
  return std::nullopt;
}

void Encode(const protocol::SharedAction& in, WireAction* out) {
  std::visit(
      Overloaded{
          [&](const action::Return& answer) { EncodeReturn(answer, out->mutable_answer()); },
          [&](const action::Connect& connect) {
            Put(*connect.slot.quorum, out->mutable_connect()->mutable_quorum());
            out->mutable_connect()->set_rank(connect.slot.rank);
            out->mutable_connect()->set_heartbeat_timeout_ms(
                absl::ToInt64Milliseconds(connect.heartbeat_timeout));
          },
          [&](const action::Serve&) { out->mutable_serve(); },
          [&](const action::EndHealing&) { out->mutable_end_healing(); },
          [&](const action::BreakOff& broken) { out->set_break_off(broken.reason); },
          [&](const action::BeginFinish&) { out->mutable_begin_finish(); },
          [&](const action::Disconnect&) { out->mutable_disconnect(); },
          [&](const action::HashState& hash) {
            const protocol::AuditWindow window = hash.window.value_or(protocol::AuditWindow());
            out->mutable_hash_state()->set_offset(window.offset);
            out->mutable_hash_state()->set_size(window.size);
          },
          [&](const action::CompareState&) { out->mutable_compare_state(); },
          [&](const action::OpenPeers& open) {
            for (const Rank rank : open.sources) out->mutable_open_peers()->add_ranks(rank);
          },
          [&](const action::OpenCheckpoint& open) {
            EncodeFile(open.folder, open.version, out->mutable_open_checkpoint());
          },
          [&](const action::Restore& next) { out->set_restore(static_cast<uint32_t>(next.stage)); },
          [&](const action::UseJobFolder& folder) { out->set_use_job_folder(folder.path); },
          [&](const action::BeginSnapshot& begin) {
            EncodeSnapshot(begin, out->mutable_begin_snapshot());
          },
          [&](const action::AwaitSnapshot& await) {
            out->set_await_snapshot(absl::ToInt64Nanoseconds(await.patience));
          },
          [&](const action::KeepSnapshot&) { out->mutable_keep_snapshot(); },
          [&](const action::AwaitWrite& await) {
            out->mutable_await_write()->set_stage(static_cast<uint32_t>(await.stage));
            out->mutable_await_write()->set_longest_ns(absl::ToInt64Nanoseconds(await.longest));
            out->mutable_await_write()->set_patience_ns(absl::ToInt64Nanoseconds(await.patience));
          },
          [&](const action::PublishDraft&) { out->mutable_publish_draft(); },
          [&](const action::RemoveBefore& remove) {
            Encode(remove.oldest_kept, out->mutable_remove_before());
          },
          [&](const action::EndWrite&) { out->mutable_end_write(); },
          [&](const action::Release&) { out->mutable_release(); },
      },
      in);
}

std::optional<protocol::SharedAction> Decode(const WireAction& in) {
  switch (in.kind_case()) {
    case WireAction::kAnswer:
      return DecodeReturn(in.answer());
    case WireAction::kConnect:
      return action::Connect{{std::make_shared<protocol::Quorum>(Get(in.connect().quorum())),
                              Rank(in.connect().rank())},
                             absl::Milliseconds(in.connect().heartbeat_timeout_ms())};
    case WireAction::kServe:
      return action::Serve{};
    case WireAction::kEndHealing:
      return action::EndHealing{};
    case WireAction::kBreakOff:
      return action::BreakOff{in.break_off()};
    case WireAction::kBeginFinish:
      return action::BeginFinish{};
    case WireAction::kDisconnect:
      return action::Disconnect{};
    case WireAction::kHashState:
      if (in.hash_state().size() == 0) return action::HashState{};
      return action::HashState{{{in.hash_state().offset(), in.hash_state().size()}}};
    case WireAction::kCompareState:
      return action::CompareState{};
    case WireAction::kOpenPeers:
      return action::OpenPeers{
          std::vector<Rank>(in.open_peers().ranks().begin(), in.open_peers().ranks().end())};
    case WireAction::kOpenCheckpoint:
      return DecodeFile(in.open_checkpoint());
    case WireAction::kRestore:
      return action::Restore{static_cast<action::Restore::Stage>(in.restore())};
    case WireAction::kUseJobFolder:
      return action::UseJobFolder{in.use_job_folder()};
    case WireAction::kBeginSnapshot:
      return DecodeSnapshot(in.begin_snapshot());
    case WireAction::kAwaitSnapshot:
      return action::AwaitSnapshot{absl::Nanoseconds(in.await_snapshot())};
    case WireAction::kKeepSnapshot:
      return action::KeepSnapshot{};
    case WireAction::kAwaitWrite:
      return action::AwaitWrite{static_cast<protocol::WriteStage>(in.await_write().stage()),
                                absl::Nanoseconds(in.await_write().longest_ns()),
                                absl::Nanoseconds(in.await_write().patience_ns())};
    case WireAction::kPublishDraft:
      return action::PublishDraft{};
    case WireAction::kRemoveBefore:
      return action::RemoveBefore{Decode(in.remove_before())};
    case WireAction::kEndWrite:
      return action::EndWrite{};
    case WireAction::kRelease:
      return action::Release{};
    case WireAction::KIND_NOT_SET:
      break;
  }
  return std::nullopt;
}

}  // namespace stayline::codec
