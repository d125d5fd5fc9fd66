#include "python/bindings/process.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "manager/stop_signals.h"
#include "python/bindings/interrupt.h"

namespace stayline::python {
namespace {

// With Interruptible's handler in between, which a second Ctrl-C has to reach.
bool RenewWatch() {
  const Interruptible in_front_of_python([] {});
  return RenewStopSignalWatch();
}

// Python's exit handlers have no say in the status.
void ReplaceSuccess(int status) {
  static int replacement = 0;
  replacement = status;
  on_exit(
      [](int given, void*) {
        if (given != 0) return;
        std::fflush(nullptr);
        _exit(replacement);
      },
      nullptr);
}

}  // namespace

void BindProcess(nanobind::module_& module) {
  module.def("renew_signal_watch", RenewWatch);
  module.def("is_draining_for_signal", IsDrainingForSignal);
  module.def("leave_stop_signals_to", LeaveStopSignalsTo);
  module.def("replace_success", ReplaceSuccess);
}

}  // namespace stayline::python
