// A lighthouse and workers as real processes. A replica is named by a letter, and lists of them are
// strings.

#ifndef STAYLINE_TESTS_RECOVERY_CLUSTER_H_
#define STAYLINE_TESTS_RECOVERY_CLUSTER_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"

#include "tests/support/event_file.h"
#include "tests/support/process.h"

namespace stayline::test {

// The digest of a Model after `steps` steps in one process, with no Manager and no Sampler.
std::string ReferenceResult(size_t words, int64_t steps);

// Flags for a lighthouse. On a busy machine any replica may be late by the usual rule.
inline constexpr const char* kNobodyIsLate = "--least_patience_ms=600000";
inline constexpr const char* kUsualPatience = "--least_patience_ms=1500";

class Cluster : public testing::Test {
 protected:
  // On the same address as the one before, if there was one. Nobody is late unless `flags` give a
  // patience.
  void StartLighthouse(const std::vector<std::string>& flags = {});
  void Start(const std::string& replicas);
  // Starts a lighthouse with `flags` and the replicas, and waits until they train.
  void Begin(const std::string& replicas, const std::vector<std::string>& flags = {});
  // A worker that the cluster does not keep track of.
  std::unique_ptr<Process> Worker(const std::string& name, size_t words, Variables variables = {});
  void Kill(char replica);
  Process& Replica(char replica) { return *replicas_.at(replica); }

  // Waits for each of `replicas` to commit a step to which all of them contributed, and nobody
  // else. Returns the last such event.
  Event AwaitTraining(const std::string& replicas);

  // Ends the job, and checks that each of `replicas` has the state of an undisturbed run.
  void FinishAndCheck(const std::string& replicas);

  size_t words_ = 1000;
  Variables variables_;
  EventFile events_;
  std::string address_ = PrivateLoopback() + ":0";
  std::optional<Process> lighthouse_;

 private:
  std::map<char, std::unique_ptr<Process>> replicas_;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_RECOVERY_CLUSTER_H_
