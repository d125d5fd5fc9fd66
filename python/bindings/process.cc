#include "python/bindings/process.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "base/stacks.h"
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

// faulthandler's signal handler is the one public way to get Python's stacks without the GIL. It is
// registered for a signal that nobody uses, and then called as a function. So it still works if the
// program takes that signal later, and no handler of the program's ever runs.
void AddPythonStacks() {
  static const std::optional<int> signal = FindUnusedSignal();
  if (!signal.has_value()) return;
  nanobind::module_::import_("faulthandler").attr("register")(*signal, STDERR_FILENO);
  static struct sigaction registered = {};
  sigaction(*signal, nullptr, &registered);
  SetInterpreterStacksHook([] {
    if (Py_IsInitialized() != 0) registered.sa_handler(*signal);
  });
}

}  // namespace

void BindProcess(nanobind::module_& module) {
  module.def("renew_signal_watch", RenewWatch);
  module.def("is_draining_for_signal", IsDrainingForSignal);
  module.def("leave_stop_signals_to", LeaveStopSignalsTo);
  module.def("replace_success", ReplaceSuccess);
  module.def("log_all_stacks", LogAllStacks);  // It keeps the GIL, as a hung thread may.
  AddPythonStacks();
}

}  // namespace stayline::python
