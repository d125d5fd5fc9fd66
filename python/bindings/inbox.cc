#include "python/bindings/inbox.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/mutex.h"
#include "python/bindings/per_process.h"
#include "stayline/logging.h"

namespace stayline::python {
namespace {

// Every call into the library releases what was dropped. This is for a program that makes no more.
constexpr absl::Duration kReleaseEvery = absl::Seconds(1);

class Inbox {
 public:
  using Errands = std::vector<std::function<void()>>;

  void Drop(PyObject* object) {
    const MutexLock lock(mutex_);
    dropped_.push_back(object);
  }

  std::vector<PyObject*> TakeDropped() {
    const MutexLock lock(mutex_);
    return std::exchange(dropped_, {});
  }

  void Post(std::function<void()> errand) {
    const MutexLock lock(mutex_);
    errands_.push_back(std::move(errand));
    changed_.NotifyAll();
  }

  // Returns nothing once it is closed and empty.
  std::optional<Errands> AwaitErrands() {
    const MutexLock lock(mutex_);
    if (errands_.empty() && closed_) return std::nullopt;
    if (errands_.empty()) changed_.Wait(mutex_, SteadyNow() + kReleaseEvery);
    return std::exchange(errands_, {});
  }

  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    changed_.NotifyAll();
  }

 private:
  Mutex mutex_;
  CondVar changed_;
  std::vector<PyObject*> dropped_ ABSL_GUARDED_BY(mutex_);
  Errands errands_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

void Serve() {
  for (auto& inbox = PerProcess<Inbox>();; ReleaseDropped()) {
    const std::optional<Inbox::Errands> errands = [&] {
      const nb::gil_scoped_release unlocked;
      return inbox.AwaitErrands();
    }();
    if (!errands.has_value()) return;
    for (const auto& errand : *errands) {
      try {
        errand();
      } catch (nb::python_error& error) {
        error.discard_as_unraisable("a callback of stayline");
      }
    }
  }
}

void Log(LogLevel level, const std::string& line) {
  Post([level, line, relayed = HasLogRelay()] {
    const nb::object logger = nb::module_::import_("logging").attr("getLogger")("stayline");
    // With no handler Python would print a warning, which the launcher has done.
    if (relayed && !nb::cast<bool>(logger.attr("hasHandlers")())) return;
    logger.attr(level == LogLevel::kInfo ? "info" : "warning")("%s", line.c_str());
  });
}

}  // namespace

Held Hold(nb::object object) {
  return {object.release().ptr(), [](PyObject* held) { PerProcess<Inbox>().Drop(held); }};
}

void ReleaseDropped() {
  for (PyObject* object : PerProcess<Inbox>().TakeDropped()) Py_DECREF(object);
}

void Post(std::function<void()> errand) { PerProcess<Inbox>().Post(std::move(errand)); }

void BindInbox(nb::module_& module) {
  SetLogSink(Log);
  module.def("serve_inbox", Serve);
  module.def("close_inbox", [] { PerProcess<Inbox>().Close(); });
}

}  // namespace stayline::python
