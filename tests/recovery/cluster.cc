#include "tests/recovery/cluster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "sampler/permutation.h"
#include "tests/recovery/model.h"
#include "tests/recovery/worker.h"

namespace stayline::test {

std::string ReferenceResult(size_t words, int64_t steps) {
  constexpr int64_t kStepsPerEpoch = (Model::kSamples + Model::kBatch - 1) / Model::kBatch;
  Model model(words);
  for (int64_t step = 0; step < steps; ++step) {
    const Permutation order(Model::kSamples, 0, step / kStepsPerEpoch);
    const int64_t begin = step % kStepsPerEpoch * Model::kBatch;
    std::vector<int64_t> batch;
    for (int64_t i = begin; i < std::min(begin + Model::kBatch, Model::kSamples); ++i) {
      batch.push_back(order.At(i));
    }
    model.Apply(step, Model::Gradient(batch));
  }
  return absl::StrCat(steps, " ", model.Digest());
}

void Cluster::StartLighthouse(const std::vector<std::string>& flags) {
  std::vector<std::string> command = {"stayline-lighthouse", "--bind", address_};
  command.insert(command.end(), flags.begin(), flags.end());
  const auto is_patience = [](const std::string& flag) {
    return flag.starts_with("--least_patience_ms");
  };
  if (std::ranges::none_of(flags, is_patience)) command.emplace_back(kNobodyIsLate);
  address_ = lighthouse_.emplace(command, variables_).AwaitOutput("listening on ");
}

void Cluster::Start(const std::string& replicas) {
  for (const char letter : replicas) replicas_[letter] = Worker({letter}, words_);
}

void Cluster::Begin(const std::string& replicas, const std::vector<std::string>& flags) {
  StartLighthouse(flags);
  Start(replicas);
  AwaitTraining(replicas);
}

std::unique_ptr<Process> Cluster::Worker(const std::string& name, size_t words,
                                         Variables variables) {
  variables.insert(variables_.begin(), variables_.end());
  variables.insert({{"STAYLINE_LIGHTHOUSE", address_},
                    {"STAYLINE_REPLICA", name},
                    {"NCCL_HOSTID", name},
                    {"STAYLINE_EVENTS", events_.path()}});
  return std::make_unique<Process>(std::vector<std::string>{"recovery_worker", absl::StrCat(words)},
                                   variables);
}

void Cluster::Kill(char replica) {
  Replica(replica).Signal(SIGKILL);
  ASSERT_EQ(Replica(replica).Wait().signal, SIGKILL);
}

Event Cluster::AwaitTraining(const std::string& replicas) {
  Event last;
  for (const char letter : replicas) {
    last = events_.AwaitNext(replicas + " to train together", [&](const Event& event) {
      return event.kind == Event::Kind::kCommit && event.replica.text[0] == letter &&
             event.participants == std::ssize(replicas);
    });
  }
  return last;
}

void Cluster::FinishAndCheck(const std::string& replicas) {
  AwaitTraining(replicas);
  Replica(replicas[0]).Signal(kStopSignal);
  for (const char letter : replicas) ASSERT_TRUE(Replica(letter).Wait().ok());
  // Each replica's events are in order, but one that has left may have been the last to write.
  std::vector<Event> commits = events_.All(Event::Kind::kCommit);
  std::erase_if(commits, [&](const Event& event) { return event.replica.text[0] != replicas[0]; });
  const int64_t steps = commits.back().step + 1;
  for (const char letter : replicas) {
    EXPECT_EQ(Replica(letter).AwaitOutput("result "), ReferenceResult(words_, steps));
  }
}

}  // namespace stayline::test
