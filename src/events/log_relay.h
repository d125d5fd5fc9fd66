// Under `stayline run` the library's log lines go to the launcher, on its pipe for events. It keeps
// them all in its log, and shows the user a warning once and not once for each replica.

#ifndef STAYLINE_EVENTS_LOG_RELAY_H_
#define STAYLINE_EVENTS_LOG_RELAY_H_

#include <string>

namespace stayline {

// For the rest of this process's life, unless the pipe cannot be opened. Only the first call
// counts. `speaker` is the replica's name, and for a shard NAME/NUMBER.
void RelayLogToLauncher(const std::string& speaker, const std::string& launcher_pipe);

}  // namespace stayline

#endif  // STAYLINE_EVENTS_LOG_RELAY_H_
