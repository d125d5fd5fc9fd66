// Where a replica stands, in memory that it shares with its launcher. Events may be dropped or come
// late. This is exact at the moment of any death, and outlives the process.

#ifndef STAYLINE_EVENTS_STATUS_PAGE_H_
#define STAYLINE_EVENTS_STATUS_PAGE_H_

#include <sys/types.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "base/fd.h"
#include "base/hash.h"
#include "base/shared_memory.h"

namespace stayline {

class StatusPage {
 public:
  enum class Stage : uint8_t {
    kNoManager,
    kJoined,     // It has made a Manager.
    kFinishing,  // It has called Finish.
    kDrained,
    kFinished,  // It holds the job's last state.
    kTooLate,   // The job has finished without it.
  };

  // Shard 0 writes these. They begin as zeros, and last from one process to the next.
  struct Facts {
    std::atomic<Stage> stage;
    std::atomic<uint64_t> job;     // A hash of the name of the job that the next few are about.
    std::atomic<int64_t> held;     // The steps that its state has behind it.
    std::atomic<int64_t> begun;    // The last training step that it began,
    std::atomic<bool> open;        // which has not committed,
    std::atomic<bool> searchable;  // has a sampler,
    std::atomic<bool> trial;       // and is a trial.
    std::atomic<int64_t> commits;  // In all of its incarnations.
    // As of Manager::ExpectSteps.
    std::atomic<int64_t> expected_steps;
    // The last checkpoint that it wrote or loaded.
    std::atomic<int64_t> saved_step;
    std::array<char, PATH_MAX> saved_in;
  };

  // One that nobody else sees, for a replica with no launcher.
  StatusPage() : facts_(std::make_shared<Facts>()) {}
  // For the launcher.
  static absl::StatusOr<StatusPage> Create();
  // For a shard, with the launcher's `path`. From now on this process is among the `Processes`.
  static absl::StatusOr<StatusPage> Attach(const std::string& path, int shard);

  // As Facts::job has it.
  static uint64_t IdOfJob(const std::string& name) { return Hash(BytesOf(name)); }

  Facts* operator->() const { return facts_.get(); }
  void SetSaved(int64_t step, const std::string& folder) const;
  std::string saved_in() const;

  // For the launcher.
  std::string path() const;
  // The live processes that have attached, also behind a wrapper script.
  std::vector<pid_t> Processes() const;

 private:
  StatusPage(Fd file, SharedMemory memory);

  Fd file_;
  std::shared_ptr<Facts> facts_;
};

}  // namespace stayline

#endif  // STAYLINE_EVENTS_STATUS_PAGE_H_
