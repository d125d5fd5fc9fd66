// Lines on standard error. $STAYLINE_LOG sets the level: info (the default), warn or off.

#ifndef STAYLINE_BASE_LOG_H_
#define STAYLINE_BASE_LOG_H_

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

#include "stayline/logging.h"

namespace stayline {

// From now on `relay` gets the lines in place of standard error. A sink of the program's still gets
// them too.
void SetLogRelay(LogSink relay);
bool HasLogRelay();

// Writes one line, whatever `message` holds.
void LogLine(LogLevel level, absl::string_view message);

template <typename... Pieces>
void LogInfo(const Pieces&... pieces) {
  LogLine(LogLevel::kInfo, absl::StrCat(pieces...));
}

template <typename... Pieces>
void LogWarning(const Pieces&... pieces) {
  LogLine(LogLevel::kWarning, absl::StrCat(pieces...));
}

}  // namespace stayline

#endif  // STAYLINE_BASE_LOG_H_
