// stayline/manager.h, state.h and step.h.

#include "python/bindings/manager.h"

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/status.h"
#include "device/checksum.h"
#include "heal/staging.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/tuple.h"
#include "nanobind/stl/vector.h"
#include "protocol/messages.h"
#include "python/bindings/group.h"
#include "python/bindings/operation.h"

namespace stayline::python {
namespace {

using nb::literals::operator""_a;
using Seconds = std::optional<absl::Duration>;

void MakeOptions(ManagerOptions* self, std::string lighthouse, std::string job, std::string replica,
                 int shard, int shard_count, int min_replicas, int max_replicas, bool init_sync,
                 Seconds timeout, Seconds connect_timeout, int64_t audit_steps,
                 std::string checkpoint_dir, Seconds checkpoint_every, int64_t checkpoint_steps,
                 std::optional<int> checkpoint_keep, std::optional<bool> resume_anyway,
                 std::optional<bool> drain_on_sigterm, Seconds watchdog,
                 std::optional<bool> keep_steps, std::optional<bool> auto_save,
                 int64_t max_skipped_samples) {
  new (self) ManagerOptions{
      .lighthouse = std::move(lighthouse),
      .job = std::move(job),
      .replica = std::move(replica),
      .shard = shard,
      .shard_count = shard_count,
      .min_replicas = min_replicas,
      .init_sync = init_sync,
      .max_replicas = max_replicas,
      .audit_steps = audit_steps,
      .checkpoints = {std::move(checkpoint_dir), checkpoint_every, checkpoint_steps,
                      checkpoint_keep.value_or(CheckpointOptions().keep), resume_anyway, auto_save},
      .drain_on_sigterm = drain_on_sigterm,
      .watchdog = watchdog,
      .keep_steps = keep_steps,
      .max_skipped_samples = max_skipped_samples};
  self->timeout = timeout.value_or(self->timeout);
  self->connect_timeout = connect_timeout.value_or(self->connect_timeout);
}

Replica Create(const Group& group, ManagerOptions options) {
  const std::stop_source cancel;
  const GiveUp give_up = [cancel] { cancel.request_stop(); };
  options.cancel = cancel.get_token();
  const auto create = [&, carrier = group.get()] { return Manager::Create(carrier, options); };
  return {"Manager", Check(Blocking(give_up, create)), give_up};
}

// `described` is the metadata, and for each buffer its name, itself and whether it is replicated.
State StateOf(const nb::object& described) {
  using Entries = std::vector<std::tuple<std::string, OwnedBuffer, bool>>;
  auto [metadata, entries] = nb::cast<std::pair<std::string, Entries>>(described);
  State state = {.metadata = std::move(metadata), .keep_alive = Hold(described)};
  for (auto& [name, buffer, replicated] : entries) {
    state.buffers.push_back(
        {std::move(name), buffer.view, replicated ? StateKind::kReplicated : StateKind::kCopied});
  }
  return state;
}

// The hooks run on the training thread, so an exception from one passes through the library.
void RegisterState(const Replica& self, const std::string& name, std::string signature,
                   nb::object piece, bool reshards) {
  const Held held = Hold(std::move(piece));
  const auto save = [held] {
    const nb::gil_scoped_acquire locked;
    return StateOf(nb::handle(held.get()).attr("save")());
  };
  const auto allocate = [held](const State& incoming) {
    const nb::gil_scoped_acquire locked;
    return StateOf(nb::handle(held.get()).attr("allocate")(incoming.metadata));
  };
  const auto load = [held](const std::string& metadata) {
    const nb::gil_scoped_acquire locked;
    nb::handle(held.get()).attr("load")(metadata);
    return absl::OkStatus();
  };
  const auto reshard = [held](std::vector<SavedState> shards) {
    const nb::gil_scoped_acquire locked;
    nb::handle(held.get()).attr("reshard")(std::move(shards));
    return absl::OkStatus();
  };
  StateHooks hooks = {std::move(signature), save, allocate, load};
  if (reshards) hooks.reshard = reshard;
  Check(self.get()->RegisterState(name, std::move(hooks)));
}

void RegisterSamples(const Replica& self, nb::object hooks, std::optional<int64_t> max_skipped) {
  const Held held = Hold(std::move(hooks));
  const auto call = [held]<typename Result>(const Result&, const char* name,
                                            const auto&... arguments) {
    const nb::gil_scoped_acquire locked;
    return nb::cast<Result>(nb::handle(held.get()).attr(name)(arguments...));
  };
  Check(self.get()->RegisterSamples(
      {.share_size = [call](const SampleRange& range,
                            Step) { return call(int64_t(), "share_size", range); },
       .name = [call](const SampleRange& range,
                      Step) { return call(std::string(), "name", range); },
       .skipped = [call] { return call(int64_t(), "skipped"); },
       .max_skipped = max_skipped}));
}

// An error of the program's, which is `lasting` unless waiting may cure it.
absl::Status ErrorOf(const std::string& reason, bool lasting) {
  return Error(lasting ? absl::StatusCode::kInternal : kAborted, reason);
}

uint64_t Digest(const OwnedBuffer& buffer) {
  const auto read = [&]() -> absl::StatusOr<uint64_t> {
    const nb::gil_scoped_release unlocked;
    RETURN_IF_ERROR(heal::AwaitStreams({{.buffer = buffer.view}}, kDefaultTimeout, {}));
    return Checksum(buffer.view);
  };
  return Check(read());
}

void BindStep(nb::module_& module) {
  nb::enum_<LossPolicy>(module, "LossPolicy")
      .value("RETRY", LossPolicy::kRetry)
      .value("HAND_BACK", LossPolicy::kHandBack)
      .value("MAKE_UP", LossPolicy::kMakeUp);

  nb::class_<SampleRange>(module, "SampleRange")
      .def_ro("shares", &SampleRange::shares)
      .def_ro("share", &SampleRange::share)
      .def_ro("begin", &SampleRange::begin)
      .def_ro("end", &SampleRange::end)
      .def_ro("control", &SampleRange::control);

  nb::class_<StepInfo>(module, "StepInfo")
      .def_prop_ro("number", [](const StepInfo& self) { return self.number.value(); })
      .def_prop_ro("rank", [](const StepInfo& self) { return self.rank.value(); })
      .def_prop_ro("members",
                   [](const StepInfo& self) {
                     std::vector<std::string> names;
                     for (const ReplicaName& member : self.members) names.push_back(member.text);
                     return names;
                   })
      .def_prop_ro("contributors",
                   [](const StepInfo& self) {
                     return std::vector<int>(self.contributors.begin(), self.contributors.end());
                   })
      .def_ro("contributes", &StepInfo::contributes)
      .def_ro("membership_changed", &StepInfo::membership_changed)
      .def_ro("healed", &StepInfo::healed)
      .def_ro("resumed", &StepInfo::resumed)
      .def_ro("is_leader", &StepInfo::is_leader)
      .def_ro("read_only", &StepInfo::read_only)
      .def_ro("keepable", &StepInfo::keepable)
      .def_ro("incomplete", &StepInfo::incomplete)
      .def_prop_ro("balanced", [](const StepInfo& self) { return !self.speeds.empty(); })
      .def_ro("trial", &StepInfo::trial)
      .def_ro("skipped", &StepInfo::skipped)
      .def_ro("shard", &StepInfo::shard)
      .def_ro("shard_count", &StepInfo::shard_count);
}

}  // namespace

void BindManager(nb::module_& module) {
  BindStep(module);
  module.attr("MAX_REPLICAS") = protocol::kMaxReplicas;
  module.def("digest", Digest);
  nb::class_<ManagerOptions>(module, "ManagerOptions")
      .def("__init__", MakeOptions, "lighthouse"_a, "job"_a, "replica"_a, "shard"_a,
           "shard_count"_a, "min_replicas"_a, "max_replicas"_a, "init_sync"_a, "timeout"_a.none(),
           "connect_timeout"_a.none(), "audit_steps"_a, "checkpoint_dir"_a,
           "checkpoint_every"_a.none(), "checkpoint_steps"_a, "checkpoint_keep"_a.none(),
           "resume_anyway"_a.none(), "drain_on_sigterm"_a.none(), "watchdog"_a.none(),
           "keep_steps"_a.none(), "auto_save"_a.none(), "max_skipped_samples"_a);

  nb::class_<Replica>(module, "Manager")
      .def_static("create", Create)
      .def("register_state", RegisterState)
      .def("register_samples", RegisterSamples, "hooks"_a, "max_skipped"_a.none())
      .def("register_setting",
           [](const Replica& self, const std::string& name, std::string value) {
             Check(self.get()->RegisterSetting(name, std::move(value)));
           })
      .def("extend_tally",
           [](const Replica& self, size_t count) { return Check(self.get()->ExtendTally(count)); })
      .def("add_to_tally",
           [](const Replica& self, size_t place, const std::vector<int64_t>& values) {
             self.get()->AddToTally(place, values);
           })
      .def("set_loss_policy",
           [](const Replica& self, LossPolicy policy) { self.get()->SetLossPolicy(policy); })
      .def("set_initial_step",
           [](const Replica& self, int64_t step) {
             self.Await([&](Manager& manager) { return manager.SetInitialStep(Step(step)); });
           })
      .def("start_step",
           [](const Replica& self) { return self.Await(std::mem_fn(&Manager::StartStep)); })
      .def("start_read_only_step",
           [](const Replica& self, const std::string& label) {
             return self.Await([&](Manager& manager) { return manager.StartReadOnlyStep(label); });
           })
      .def("submit",
           [](const Replica& self, Operation& operation) {
             return Submit(operation, self.give_up(), [manager = self.get()](Operation taken) {
               return manager->Submit(std::move(taken));
             });
           })
      .def("contribute",
           [](const Replica& self, Operation& operation) {
             return Submit(operation, self.give_up(), [manager = self.get()](Operation taken) {
               return manager->Contribute(std::move(taken));
             });
           })
      .def("await_contributions",
           [](const Replica& self) {
             return Blocking(self.give_up(), [manager = self.get()] {
               absl::StatusOr<StepInfo> step = manager->AwaitContributions();
               return step.ok() ? std::optional(*std::move(step)) : std::nullopt;
             });
           })
      .def("veto", [](const Replica& self, const std::string& reason,
                      bool lasting) { self.get()->ReportError(ErrorOf(reason, lasting)); })
      .def("abandon",
           [](const Replica& self, const std::string& reason, bool lasting, bool whole) {
             self.Await([&](Manager& manager) {
               return manager.Abandon(ErrorOf(reason, lasting), whole);
             });
           })
      .def("stop_job",
           [](const Replica& self, const std::string& reason) {
             self.get()->StopJob(Error(kAborted, reason));
           })
      .def("report_non_finite",
           [](const Replica& self, bool own) { self.get()->ReportNonFinite(own); })
      .def("require_equal",
           [](const Replica& self, const std::string& name, std::string value) {
             self.get()->RequireEqual(name, std::move(value));
           })
      .def("error", [](const Replica& self) { return ExceptionOf(self.get()->step_status()); })
      .def("flight_record", [](const Replica& self) { return self.get()->FlightRecord(); })
      .def("step", [](const Replica& self) { return self.get()->step(); })
      .def("commit",
           [](const Replica& self) {
             const StepOutcome outcome = self.Await(std::mem_fn(&Manager::Commit));
             return std::tuple(ExceptionOf(outcome.reason), outcome.vetoed,
                               outcome.contributors.size(), outcome.tally);
           })
      .def("await_change",
           [](const Replica& self, absl::Duration timeout) {
             self.Await([&](Manager& manager) { return manager.AwaitChange(timeout); });
           })
      .def("leave", [](const Replica& self) { self.get()->Leave(); })
      .def("expect_steps",
           [](const Replica& self, int64_t total) { self.get()->ExpectSteps(total); })
      .def("set_slack",
           [](const Replica& self, absl::Duration slack) { self.get()->SetSlack(slack); })
      .def("set_shrink_only", [](const Replica& self, bool on) { self.get()->SetShrinkOnly(on); })
      .def("finish",
           [](const Replica& self, bool audit) {
             self.Await([&](Manager& manager) { return manager.Finish(audit); });
           })
      .def("close", &Replica::Close);
}

}  // namespace stayline::python
