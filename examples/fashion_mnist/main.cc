// One replica of a job that learns Fashion-MNIST:
//
//   stayline run --replicas 3 --kill_every 2s -- fashion_mnist --min_step_ms 10

#include <cstdlib>
#include <iostream>
#include <limits>
#include <string>

#include "CLI/CLI.hpp"
#include "nlohmann/json.hpp"

#include "examples/fashion_mnist/trainer.h"
#include "stayline/stayline.h"

namespace fashion_mnist {
namespace {

absl::StatusOr<Report> Run(const std::string& folder, const Options& options) {
  if (absl::Status status = CheckFolder(folder); !status.ok()) return status;
  const auto group = stayline::ProcessGroupWrapper::Create();
  if (!group.ok()) return group.status();
  // Connecting before the slow part tells the job that this replica is on its way.
  const auto manager = stayline::Manager::Create(*group);
  if (!manager.ok()) return manager.status();
  const absl::StatusOr<Dataset> data = LoadDataset(folder);
  if (!data.ok()) return data.status();
  return Train(**manager, *data, options);
}

int Main(int argc, char** argv) {
  Options options;
  std::string folder = kDefaultFolder;
  int min_step_ms = 0;
  const auto not_negative = CLI::Range(0, std::numeric_limits<int>::max()).description("");
  CLI::App app("Trains a small network as one replica of a Stayline job.", "fashion_mnist");
  app.option_defaults()->always_capture_default();
  app.add_option("--steps", options.steps, "Steps of 256 samples to train for")
      ->check(not_negative);
  app.add_option("--seed", options.seed, "For the first weights and the order of the samples");
  app.add_option("--data", folder, "The folder with the four IDX files");
  app.add_flag("--float64", options.float64, "Compute in float64 instead of float32");
  app.add_option("--min_step_ms,--min-step-ms", min_step_ms,
                 "Pad each step to this long, like a heavier model")
      ->check(not_negative);
  app.add_option("--nan_at,--nan-at", options.faults.nan_at,
                 "Put a NaN into the leader's gradient in this step");
  app.add_option("--flip_at,--flip-at", options.faults.flip_at,
                 "Flip a bit of the leader's weights after this step");
  CLI11_PARSE(app, argc, argv);
  options.min_step = absl::Milliseconds(min_step_ms);

  const absl::StatusOr<Report> report = Run(folder, options);
  if (!report.ok()) {
    std::cerr << "fashion_mnist: " << report.status().message() << "\n";
    // A replica that came too late, or was drained, has no final model and has not failed.
    return stayline::ExitCode(report.status());
  }
  std::cout << nlohmann::ordered_json{{"step", report->step},
                                      {"test_loss", report->test_loss},
                                      {"test_accuracy", report->test_accuracy},
                                      {"weights_hash", report->weights_hash}}
            << "\n";
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace fashion_mnist

int main(int argc, char** argv) { return fashion_mnist::Main(argc, argv); }
