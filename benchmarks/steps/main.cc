// Prints what an empty step costs, in seconds: stayline run --replicas 2 -- steps_benchmark

#include <iostream>

#include "absl/time/clock.h"

#include "benchmarks/figures.h"
#include "stayline/stayline.h"

int main() {
  using stayline::bench::Check;
  constexpr int kRounds = 31;
  constexpr int kSteps = 2000;
  const auto manager = Check(stayline::Manager::Create(
      Check(stayline::ProcessGroupWrapper::Create()), {.min_replicas = 2}));
  stayline::bench::Samples rounds;
  for (int round = 0; round < kRounds; ++round) {
    const absl::Time start = absl::Now();
    for (int step = 0; step < kSteps; ++step) {
      Check(manager->StartStep());
      Check(Check(manager->Commit()).reason);
    }
    rounds.push_back(absl::ToDoubleSeconds(absl::Now() - start) / kSteps);
  }
  Check(manager->Finish());
  std::cout << "seconds " << stayline::bench::Median(rounds) << "\n";
}
