// Where the library's log lines go. By default that is standard error. Under `stayline run` it is
// the launcher, which gets them also if there is a sink.

#ifndef STAYLINE_LOGGING_H_
#define STAYLINE_LOGGING_H_

#include <cstdint>
#include <string>

namespace stayline {

enum class LogLevel : uint8_t { kInfo, kWarning };

// Gets one line of printable text. It runs on any thread, perhaps under a lock of the library's, so
// it must neither wait nor call the library.
using LogSink = void (*)(LogLevel level, const std::string& line);

// Sends later lines to `sink`, or with null to standard error again. $STAYLINE_LOG still applies.
void SetLogSink(LogSink sink);

}  // namespace stayline

#endif  // STAYLINE_LOGGING_H_
