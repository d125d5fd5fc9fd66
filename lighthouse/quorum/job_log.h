// What a job says to those who watch it: its lines in the lighthouse's log, and its history.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_JOB_LOG_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_JOB_LOG_H_

#include <string>
#include <utility>
#include <vector>

#include "lighthouse/quorum/context.h"
#include "lighthouse/quorum/job_history.h"

namespace stayline::lighthouse {

class JobLog {
 public:
  explicit JobLog(std::string job) : job_(std::move(job)) {}

  const std::string& job() const { return job_; }
  JobHistory& history() { return history_; }
  const JobHistory& history() const { return history_; }

  void Add(const Context& context, const std::string& line);
  // The same, and keeps it as a reason for the next quorum.
  void AddCause(const Context& context, const std::string& line);
  bool HasCause(const std::string& line) const;
  // Those reasons, as one text. It forgets them.
  std::string TakeCauses();

 private:
  std::string job_;
  JobHistory history_;
  std::vector<std::string> causes_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_JOB_LOG_H_
