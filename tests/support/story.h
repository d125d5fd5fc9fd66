// Plays a failure story on the real rules of the lighthouse and of its replicas, with a clock that
// moves only when told. Messages arrive at once. A replica is named by a letter, and lists of them
// are strings: Ask("ab").

#ifndef STAYLINE_TESTS_SUPPORT_STORY_H_
#define STAYLINE_TESTS_SUPPORT_STORY_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"

#include "lighthouse/quorum/rules.h"
#include "protocol/member_rules.h"

namespace stayline::test {

class Story : public testing::Test {
 protected:
  Story() { StartLighthouse(); }

  // Replaces the lighthouse by a new one with `settings_`. Nobody is connected to it.
  void StartLighthouse();
  // Lets time pass. Replicas that are connected and not frozen send heartbeats.
  void Wait(absl::Duration duration);

  // Starts new processes, fresh unless `hello` has a version. By default the letter is the name.
  void Start(const std::string& replicas, const protocol::Hello& hello = {.job = "job"},
             const protocol::Layout& layout = {});
  void Connect(const std::string& replicas);
  void Kill(const std::string& replicas);
  // A frozen replica neither sends nor hears.
  void Freeze(const std::string& replicas);
  void Thaw(const std::string& replicas);

  // What their heartbeats say from now on. The span counts from here.
  void SetPace(const std::string& replicas, const protocol::Pace& pace);

  // Gives up any slot, and asks for a quorum.
  void Ask(const std::string& replicas, const protocol::Intent& intent = {});
  // Gives up the slot for a lost connection or a timeout, and asks for a quorum.
  void Fail(char replica, const std::string& unreachable = "", const std::string& late = "");
  absl::Status Dismiss(const std::string& replicas, protocol::DismissRequest request = {});
  // Heals those that are behind, and votes. The ballots reach `reached`, by default all.
  void Commit(const std::string& replicas, const std::optional<std::string>& reached = {},
              const protocol::Intent& intent = {});
  void Depart(char replica, bool finished);
  void Send(char replica, const protocol::Upward& message);

  // Starts `replicas`, and trains them together for `steps` steps.
  void Train(const std::string& replicas, int steps, const protocol::Hello& hello = {.job = "job"});

  protocol::MemberRules& Rules(char replica) { return *processes_.at(replica).rules; }
  // The members of the replica's quorum, in upper case those that must heal; "" without a good
  // slot.
  std::string QuorumOf(char replica);
  int64_t StepOf(char replica) { return Rules(replica).version()->step; }
  protocol::JobStatus Status() const { return lighthouse_->Status(now_).at(0); }

  lighthouse::Settings settings_;
  std::string log_;
  std::optional<lighthouse::Rules> lighthouse_;
  absl::Time now_ = absl::UnixEpoch();

 private:
  struct Process {
    std::unique_ptr<protocol::MemberRules> rules;
    std::optional<lighthouse::SessionId> session;
    bool frozen = false;
    std::optional<protocol::Pace> pace;
  };

  void Apply(const lighthouse::Effects& effects);

  std::map<char, Process> processes_;
  uint64_t serial_ = 0;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_STORY_H_
