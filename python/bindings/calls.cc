#include "python/bindings/calls.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "stayline/errors.h"

namespace stayline::python {

nb::object ExceptionOf(const absl::Status& status) {
  constexpr std::array<std::pair<absl::StatusCode, const char*>, 14> kClasses = {
      {{kPeerLost, "PeerLostError"},
       {kDeadline, "DeadlineError"},
       {kAborted, "AbortedError"},
       {kRanksDisagree, "RanksDisagreeError"},
       {kUnsupported, "UnsupportedError"},
       {kBadArgument, "BadArgumentError"},
       {kCorrupt, "CorruptError"},
       {kNotFinite, "NonFiniteError"},
       {kBadSample, "BadSampleError"},
       {kExhausted, "ExhaustedError"},
       {kGpuFailed, "GpuError"},
       {kNameTaken, "NameTakenError"},
       {kJobFinished, "JobFinished"},
       {kLeft, "LeftJob"}}};
  if (status.ok()) return nb::none();
  const auto* known =
      std::ranges::find(kClasses, status.code(), [](auto entry) { return entry.first; });
  return nb::module_::import_("stayline.errors")
      .attr(known == kClasses.end() ? "StaylineError"
                                    : known->second)(Printable(status.message()).c_str());
}

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object exception = ExceptionOf(status);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

}  // namespace stayline::python
