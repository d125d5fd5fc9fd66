// The subjects take turns in short batches, so that a change in the machine's speed hits them all.

#include "benchmarks/collectives/table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "hwy/aligned_allocator.h"

#include "base/clock.h"

namespace stayline::bench {
namespace {

constexpr double kBatchMicroseconds = 10'000;

std::vector<Samples> Measure(const World& world, const Table& table, size_t bytes) {
  // Aligned to a cache line, as PyTorch's tensors are.
  const size_t count = 2 * bytes / sizeof(float);
  const std::shared_ptr<float[]> memory = table.allocator != nullptr
                                              ? Check(table.allocator->Allocate<float>(count))
                                              : hwy::AllocateAligned<float>(count);
  const std::span<float> data(memory.get(), bytes / sizeof(float));
  const std::span<float> spare(data.end(), data.size());
  // The slowest rank's time counts.
  const auto time = [&](const Call& call, int calls) {
    World::Max(0);
    const absl::Time start = SteadyNow();
    for (int i = 0; i < calls; ++i) call(data, spare);
    return World::Max(absl::ToDoubleMicroseconds(SteadyNow() - start)) / calls;
  };

  std::vector<int> calls;
  for (const Table::Subject& subject : table.subjects) {
    std::ranges::fill(data, 1);
    subject.call(data, spare);
    if (subject.sums &&
        std::ranges::count(data, static_cast<float>(world.size())) != std::ssize(data)) {
      Check(absl::InternalError(subject.label + " gave a wrong sum"));
    }
    std::ranges::fill(data, 0);  // Any number of further sums keeps these.
    std::ranges::fill(spare, 0);
    int& batch = calls.emplace_back(1);
    while (time(subject.call, batch) * batch < kBatchMicroseconds) batch *= 2;
  }

  std::vector<Samples> samples(table.subjects.size());
  for (int round = 0; round < table.rounds; ++round) {
    for (size_t i = 0; i < samples.size(); ++i) {
      samples[i].push_back(time(table.subjects[i].call, calls[i]));
    }
  }
  return samples;
}

std::string SizeText(size_t bytes) {
  if (bytes >= kMiB) return absl::StrCat(bytes / kMiB, " MiB");
  return bytes >= kKiB ? absl::StrCat(bytes / kKiB, " KiB") : absl::StrCat(bytes, " B");
}

void PrintRow(const Table& table, const std::string& label,
              const std::function<std::string(size_t column)>& cell) {
  std::cout << "| " << label << " |";
  for (size_t column = 0; column < table.sizes.size(); ++column) {
    std::cout << " " << cell(column) << " |";
  }
  std::cout << "\n";
}

}  // namespace

void PrintTimes(const World& world, const Table& table) {
  std::vector<std::vector<Samples>> columns;
  for (const size_t bytes : table.sizes) columns.push_back(Measure(world, table, bytes));
  if (world.rank() != 0) return;

  std::cout << "\n### " << table.title << "\n\n";
  PrintRow(table, "", [&](size_t column) { return SizeText(table.sizes[column]); });
  PrintRow(table, "---", [](size_t) { return "---:"; });
  for (size_t row = 0; row < table.subjects.size(); ++row) {
    PrintRow(table, table.subjects[row].label,
             [&](size_t column) { return TimeText(Median(columns[column][row])); });
  }
  for (const Table::Ratio& ratio : table.ratios) {
    const std::string label =
        table.subjects[ratio.over].label + " / " + table.subjects[ratio.under].label;
    PrintRow(table, label, [&](size_t column) {
      const std::vector<Samples>& times = columns[column];
      return absl::StrFormat("%.2f", MedianRatio(times[ratio.over], times[ratio.under]));
    });
  }
}

}  // namespace stayline::bench
