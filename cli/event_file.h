// events.jsonl in the run's folder: what the launcher has heard from its replicas and seen itself,
// for `stayline report`. docs/reference/event-log.md has the format.
//
// A run of weeks has too many commits to keep. Each replica's first and last of an unbroken stretch
// are kept, from which all between them follow, and of the rest fewer as the run gets older.

#ifndef STAYLINE_CLI_EVENT_FILE_H_
#define STAYLINE_CLI_EVENT_FILE_H_

#include <filesystem>
#include <map>
#include <optional>

#include "absl/time/time.h"
#include "cli/line_queue.h"

#include "events/event.h"

namespace stayline::cli {

// For one thread, which never waits for the disk.
class EventFile {
 public:
  explicit EventFile(const std::filesystem::path& path);

  void Add(const Event& event);
  // Waits for all to be written, unless the disk does not move for `patience`.
  void Flush(absl::Duration patience);

 private:
  // A replica's commits since its last event of another kind.
  struct Stretch {
    absl::Time keep_at = absl::InfinitePast();
    std::optional<Event> held;
  };

  void EndStretch(Stretch& stretch);

  LineQueue queue_;
  std::optional<absl::Time> begun_at_;
  std::map<ReplicaName, Stretch> stretches_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_EVENT_FILE_H_
