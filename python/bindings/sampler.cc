// stayline/sampler.h.

#include "stayline/sampler.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/bindings/manager.h"

namespace stayline::python {
namespace {

struct BoundSampler {
  // Raises once the Manager is gone.
  Sampler& get() const {
    replica.get();
    return *sampler;
  }

  const Replica& replica;
  std::shared_ptr<Sampler> sampler;
};

void Make(BoundSampler* self, const Replica& replica, std::string name, int64_t size,
          int64_t global_batch, int64_t replica_batch, bool shuffle, uint64_t seed,
          int64_t fixed_batch, std::optional<int64_t> max_skipped,
          std::optional<nb::callable> name_of) {
  SamplerOptions options = {size, global_batch,    replica_batch, shuffle,
                            seed, std::move(name), fixed_batch,   max_skipped};
  if (name_of.has_value()) {
    options.name_of = [held = Hold(*std::move(name_of))](int64_t index) {
      const nb::gil_scoped_acquire locked;
      return nb::cast<std::string>(nb::handle(held.get())(index));
    };
  }
  new (self) BoundSampler{replica, Check(Sampler::Create(*replica.get(), options))};
}

}  // namespace

void BindSampler(nb::module_& module) {
  nb::class_<SampleShare>(module, "SampleShare")
      .def_ro("indices", &SampleShare::indices)
      .def_ro("batches", &SampleShare::batches)
      .def_ro("finished", &SampleShare::finished)
      .def_ro("seed", &SampleShare::seed)
      .def_ro("epoch", &SampleShare::epoch);

  nb::class_<BoundSampler>(module, "Sampler")
      .def("__init__", Make, nb::keep_alive<1, 2>())
      .def("share",
           [](const BoundSampler& self, const StepInfo& step) { return self.get().Share(step); })
      .def("make_up",
           [](const BoundSampler& self, bool may_replay, bool whole) {
             // A last survivor runs the state's hooks in here, so the Manager has to stay.
             return Blocking(self.replica.give_up(), [&, manager = self.replica.get()] {
               absl::StatusOr<SampleShare> share = self.sampler->MakeUp(may_replay, whole);
               return std::move(share).value_or(SampleShare());
             });
           })
      .def("limit_batches", [](const BoundSampler& self, int64_t least,
                               int64_t most) { self.get().LimitBatches({least, most}); })
      .def("forecast", [](const BoundSampler& self, const StepInfo& step,
                          int ahead) { return self.get().ForecastShare(step, ahead); })
      .def("epoch", [](const BoundSampler& self) { return self.sampler->epoch(); })
      .def("skipped", [](const BoundSampler& self) { return self.sampler->skipped(); })
      .def("save",
           [](const BoundSampler& self) {
             const std::string saved = self.sampler->Save();
             return nb::bytes(saved.data(), saved.size());
           })
      .def("restore", [](const BoundSampler& self, const nb::bytes& saved) {
        Check(self.get().Restore({saved.c_str(), saved.size()}));
      });

  module.def("split_evenly", [](int64_t count, const StepInfo& step) {
    const IndexRange part = SplitEvenly(count, step);
    return std::pair(part.begin, part.end);
  });
}

}  // namespace stayline::python
