// stayline._core, the private half of the Python package. python/stayline/_core.pyi lists it.

#include "python/bindings/checkpoint.h"
#include "python/bindings/group.h"
#include "python/bindings/inbox.h"
#include "python/bindings/manager.h"
#include "python/bindings/operation.h"
#include "python/bindings/process.h"
#include "python/bindings/torchft.h"
#include "stayline/errors.h"
#include "stayline/process_group.h"

NB_MODULE(_core, module) {  // NOLINT
  // Objects that the library dropped while the interpreter was exiting are never released.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = STAYLINE_VERSION;
  module.attr("DEFAULT_TIMEOUT") = absl::ToDoubleSeconds(stayline::kDefaultTimeout);
  module.attr("EXIT_DRAINED") = stayline::kExitDrained;
  module.attr("HAS_NCCL") = STAYLINE_HAS_NCCL != 0;
  stayline::python::BindInbox(module);
  stayline::python::BindOperation(module);
  stayline::python::BindGroup(module);
  stayline::python::BindManager(module);
  stayline::python::BindSampler(module);
  stayline::python::BindCheckpoint(module);
  stayline::python::BindProcess(module);
  stayline::python::BindTorchft(module);
}
