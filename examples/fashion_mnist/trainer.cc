#include "examples/fashion_mnist/trainer.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <memory>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

#include "examples/fashion_mnist/network.h"
#include "stayline/stayline.h"

namespace fashion_mnist {
namespace {

using stayline::Buffer;
using stayline::StepInfo;
using stayline::StepOutcome;

constexpr int64_t kGlobalBatch = 256;
constexpr int64_t kPrintEvery = 100;
constexpr int64_t kValidateEvery = 500;

// A function of the step's number, so that a replica which has healed is on schedule.
double LearningRate(int64_t step) { return 0.08 / (1 + (static_cast<double>(step) / 400)); }

template <typename Real>
class Trainer {
 public:
  Trainer(stayline::Manager& manager, const Dataset& data, const Options& options)
      : manager_(manager),
        data_(data),
        options_(options),
        faults_(options.faults),
        network_(options.seed),
        gradient_(network_.weights().size()) {}

  absl::StatusOr<Report> Run() {
    absl::StatusOr<Report> report = TakeAllSteps();
    // While the registered memory is still there. After a drain or a stop this does nothing.
    if (!report.ok()) manager_.Abandon(report.status()).IgnoreError();
    return report;
  }

 private:
  absl::StatusOr<Report> TakeAllSteps() {
    if (absl::Status status = RegisterState(); !status.ok()) return status;
    manager_.ExpectSteps(options_.steps);
    for (;;) {
      const absl::StatusOr<StepInfo> step = manager_.StartStep();
      if (!step.ok()) return step.status();
      if (step->number >= options_.steps) break;
      if (absl::Status status = TakeStep(*step); !status.ok()) return status;
    }
    absl::StatusOr<Report> report = Validate();
    if (!report.ok()) return report;
    if (absl::Status status = manager_.Finish(); !status.ok()) return status;
    const Buffer weights = Buffer::Of(network_.weights());
    report->weights_hash = absl::StrFormat("%016x", XXH3_64bits(weights.data, weights.bytes()));
    return report;
  }

  // All that a step changes: the weights, their momentum, and the position in the data.
  absl::Status RegisterState() {
    auto sampler = stayline::Sampler::Create(
        manager_,
        {.size = data_.train.size(), .global_batch = kGlobalBatch, .seed = options_.seed});
    if (!sampler.ok()) return sampler.status();
    sampler_ = *std::move(sampler);
    absl::Status status = manager_.RegisterBuffer("weights", Buffer::Of(network_.weights()));
    status.Update(manager_.RegisterBuffer("momentum", Buffer::Of(network_.momentum())));
    // So that a run with another rate neither joins this job nor resumes from its checkpoints.
    status.Update(manager_.RegisterSetting("the learning rate", absl::StrCat(LearningRate(0))));
    return status;
  }

  absl::Status TakeStep(const StepInfo& step) {
    const absl::Time earliest_end = absl::Now() + options_.min_step;
    std::ranges::fill(sums_, Real(0));
    double loss_sum = 0;
    double loss = 0;
    const auto compute = [&](std::span<const int64_t> indices) {
      loss_sum += network_.AddGradients(data_.train, indices, sums_).loss;
      faults_.MaybeSpoilGradient(step, sums_);
      PadUntil(earliest_end);
    };
    // Both are sums over this replica's samples, and come back as means over the whole batch.
    const auto contribute = [&] {
      manager_.Contribute(Buffer::Of(sums_), Buffer::Of(gradient_));
      manager_.Contribute(Buffer::Of(&loss_sum, 1), Buffer::Of(&loss, 1));
    };
    // If a replica dies, this goes on with a part of its samples. Commit tells of any failure.
    sampler_->ForEachBatch(step, compute, contribute).IgnoreError();
    const absl::StatusOr<StepOutcome> outcome = manager_.Commit();
    if (!outcome.ok() || !outcome->committed) return outcome.status();
    network_.Update(gradient_, LearningRate(step.number));
    faults_.MaybeFlipBit(step, network_.weights());

    const int64_t done = step.number + 1;
    if (step.is_leader && done % kPrintEvery == 0) {
      std::cout << absl::StreamFormat("step %d of %d  epoch %d  loss %.3f  replicas %d\n", done,
                                      options_.steps, sampler_->epoch(), loss, step.members.size())
                << std::flush;
    }
    return done % kValidateEvery == 0 && done < options_.steps ? Validate().status()
                                                               : absl::OkStatus();
  }

  // Like a heavy model between its micro-batches, the padding gives up on a step that has failed.
  void PadUntil(absl::Time end) const {
    while (absl::Now() < end && manager_.step_status().ok()) {
      absl::SleepFor(std::min(end - absl::Now(), absl::Milliseconds(10)));
    }
  }

  // Each replica scores its part of the test set. If one dies, the rest split the set anew.
  absl::StatusOr<Report> Validate() {
    for (;;) {
      const absl::StatusOr<StepInfo> step = manager_.StartReadOnlyStep();
      if (!step.ok()) return step.status();
      const stayline::IndexRange part = stayline::SplitEvenly(data_.test.size(), *step);
      std::array<double, 2> sums = {};
      for (int64_t begin = part.begin; begin < part.end; begin += kGlobalBatch) {
        std::vector<int64_t> indices(std::min(kGlobalBatch, part.end - begin));
        std::iota(indices.begin(), indices.end(), begin);
        const Score score = network_.Evaluate(data_.test, indices);
        sums = {sums[0] + score.loss, sums[1] + score.correct};
      }
      manager_.ReportSamples(part.size());
      manager_.AllReduce(Buffer::Of(sums));
      const absl::StatusOr<StepOutcome> outcome = manager_.Commit();
      if (!outcome.ok()) return outcome.status();
      if (!outcome->committed) continue;

      const auto [loss, accuracy] = sums;
      if (step->is_leader) {
        std::cout << absl::StreamFormat("step %d  test loss %.4f  test accuracy %.2f%%\n",
                                        step->number.value(), loss, 100 * accuracy)
                  << std::flush;
      }
      return Report{.step = step->number, .test_loss = loss, .test_accuracy = accuracy};
    }
  }

  stayline::Manager& manager_;
  const Dataset& data_;
  const Options& options_;
  Faults faults_;
  Network<Real> network_;
  std::vector<Real> gradient_;
  std::vector<Real> sums_ = gradient_;
  std::unique_ptr<stayline::Sampler> sampler_;
};

}  // namespace

absl::StatusOr<Report> Train(stayline::Manager& manager, const Dataset& data,
                             const Options& options) {
  return options.float64 ? Trainer<double>(manager, data, options).Run()
                         : Trainer<float>(manager, data, options).Run();
}

}  // namespace fashion_mnist
