// stayline/process_group.h and its variants.

#include "python/bindings/group.h"

#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/bindings/operation.h"
#include "stayline/stayline.h"

namespace stayline::python {
namespace {

Group Own(const std::shared_ptr<ProcessGroup>& group) {
  return {"process group", group, [weak = std::weak_ptr(group)] {
            if (const auto live = weak.lock()) live->Abort("interrupted");
          }};
}

// With a helper program, the group is a Baby.
Group Open(bool nccl, const std::string& route_to, const std::string& helper) {
  const BackendOptions options = {.kind = nccl ? BackendKind::kNccl : BackendKind::kHost,
                                  .network = {.route_to = route_to}};
  return Own(Check(Unlocked([&]() -> absl::StatusOr<std::shared_ptr<ProcessGroup>> {
    if (helper.empty()) return ProcessGroupWrapper::Create(options);
    return ProcessGroupBaby::Create(options, {.program = helper});
  })));
}

void Configure(const Group& self, std::string id, std::vector<std::string> handles,
               absl::Duration timeout) {
  const std::stop_source cancel;  // An Abort that came just before Configure would be lost.
  const ConfigureOptions options = {.id = std::move(id),
                                    .handles = std::move(handles),
                                    .timeout = timeout,
                                    .cancel = cancel.get_token()};
  Check(Blocking([cancel] { cancel.request_stop(); },
                 [&, group = self.get()] { return group->Configure(options); }));
}

}  // namespace

void BindGroup(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_static("open", Open)
      .def_static("dummy", [] { return Own(ProcessGroupDummy::Create()); })
      .def("swallowing_errors",
           [](const Group& self) { return Own(ErrorSwallowingProcessGroup::Create(self.get())); })
      .def("handle", [](const Group& self) { return self.get()->handle(); })
      .def("configure", Configure)
      .def("use_gpu",
           [](const Group& self, int index) {
             Check(Unlocked([&, group = self.get()] { return group->UseGpu(index); }));
           })
      .def("submit",
           [](const Group& self, Operation& operation) {
             return Submit(operation, self.give_up(), [group = self.get()](Operation taken) {
               return group->Submit(std::move(taken));
             });
           })
      .def("abort", [](const Group& self, const std::string& why) { self.get()->Abort(why); })
      .def("error", [](const Group& self) { return ExceptionOf(self.get()->status()); })
      .def("flight_record", [](const Group& self) { return self.get()->FlightRecord(); })
      .def("rank", [](const Group& self) { return self.get()->rank().value(); })
      .def("size", [](const Group& self) { return self.get()->size(); })
      .def("close", &Group::Close);
}

}  // namespace stayline::python
