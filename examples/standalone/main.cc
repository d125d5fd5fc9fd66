// Fits a line to points on y = 3x + 2. Run it with: stayline run --replicas 2 -- build/fit_line

#include <cstdint>
#include <iostream>
#include <vector>

#include "stayline/stayline.h"

namespace {

constexpr int kPoints = 1000;
constexpr int kSteps = 500;
constexpr double kRate = 0.5;

absl::Status Fit(std::vector<double>& line) {
  using stayline::Buffer;
  const auto group = stayline::ProcessGroupBaby::Create();
  if (!group.ok()) return group.status();
  const auto created = stayline::Manager::Create(*group);
  if (!created.ok()) return created.status();
  stayline::Manager& manager = **created;
  const auto sampler = stayline::Sampler::Create(manager, {.size = kPoints, .global_batch = 50});
  if (!sampler.ok()) return sampler.status();
  if (absl::Status status = manager.RegisterBuffer("line", Buffer::Of(line)); !status.ok()) {
    return status;
  }

  for (;;) {
    const absl::StatusOr<stayline::StepInfo> step = manager.StartStep();
    if (!step.ok()) return step.status();
    if (step->number >= kSteps) return manager.Finish();
    std::vector<double> gradient(2);
    for (const int64_t point : (*sampler)->Share(*step).indices) {
      const double x = static_cast<double>(point) / kPoints;
      const double error = ((line[0] - 3) * x) + (line[1] - 2);
      gradient[0] += error * x;
      gradient[1] += error;
    }
    manager.AllReduce(Buffer::Of(gradient));
    const absl::StatusOr<stayline::StepOutcome> outcome = manager.Commit();
    if (!outcome.ok()) return outcome.status();
    if (!outcome->committed) continue;
    line[0] -= kRate * gradient[0];
    line[1] -= kRate * gradient[1];
  }
}

}  // namespace

int main() {
  std::vector<double> line(2);
  const absl::Status status = Fit(line);
  if (status.ok()) std::cout << "y = " << line[0] << "x + " << line[1] << "\n";
  if (!status.ok()) std::cerr << status.message() << "\n";
  return stayline::ExitCode(status);
}
