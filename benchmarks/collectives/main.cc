// Runs Stayline, Gloo and Open MPI in turn on the same work, and prints tables of times and ratios
// in Markdown. docs/performance.md explains the method.

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "absl/strings/str_format.h"

#include "base/status.h"
#include "benchmarks/collectives/launch.h"

namespace stayline::bench {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
constexpr int kRounds = 5;

// A row of times.
struct Subject {
  std::string label;
  std::string library;
  std::string operation = "all_reduce";
};

// A row with one subject's time over another's.
struct Ratio {
  size_t over;
  size_t under;
};

struct Table {
  std::string title;
  int ranks;
  std::vector<size_t> sizes;
  std::vector<Subject> subjects;
  std::vector<Ratio> ratios;
};

std::vector<Table> Tables() {
  const std::vector<size_t> sizes = {8, kKiB, 64 * kKiB, kMiB, 4 * kMiB, 25 * kMiB, 256 * kMiB};
  return {
      {"float32 all_reduce, 2 ranks on one host",
       2,
       sizes,
       {{"Stayline", "stayline"}, {"Open MPI", "mpi"}, {"Gloo", "gloo"}, {"memcpy", "memcpy"}},
       {{1, 0}, {2, 0}}},
      {"float32 all_reduce, 2 ranks over TCP",
       2,
       sizes,
       {{"Stayline", "stayline_tcp"},
        {"Open MPI", "mpi_tcp"},
        {"Gloo", "gloo"},
        {"bare TCP", "loopback"}},
       {{1, 0}, {2, 0}}},
      {"float32 all_reduce, 4 ranks",
       4,
       sizes,
       {{"Stayline", "stayline"}, {"Stayline over TCP", "stayline_tcp"}, {"Gloo", "gloo"}},
       {{2, 0}, {2, 1}}},
      {"Stayline's other work, 2 ranks on one host",
       2,
       sizes,
       {{"all_reduce", "stayline"},
        {"bfloat16", "stayline", "all_reduce_bfloat16"},
        {"reduce_scatter", "stayline", "reduce_scatter"},
        {"all_gather", "stayline", "all_gather"}},
       {{1, 0}, {2, 0}, {3, 0}}},
  };
}

std::string SizeText(size_t bytes) {
  if (bytes >= kMiB) return absl::StrCat(bytes / kMiB, " MiB");
  return bytes >= kKiB ? absl::StrCat(bytes / kKiB, " KiB") : absl::StrCat(bytes, " B");
}

std::string TimeText(double microseconds) {
  return microseconds < 999.5 ? absl::StrFormat("%.3g µs", microseconds)
                              : absl::StrFormat("%.3g ms", microseconds / 1000);
}

template <typename Cell>
void PrintRow(const std::string& label, size_t columns, const Cell& cell) {
  std::cout << absl::StreamFormat("| %-27s |", label);
  for (size_t column = 0; column < columns; ++column) std::cout << " " << cell(column) << " |";
  std::cout << "\n";
}

absl::Status Print(const Table& table) {
  const size_t columns = table.sizes.size();
  // By subject and size. The subjects take turns, so that a change in the machine's mood hits all.
  std::vector<std::vector<std::vector<double>>> times(table.subjects.size(),
                                                      std::vector<std::vector<double>>(columns));
  for (int round = 0; round < kRounds; ++round) {
    for (size_t row = 0; row < table.subjects.size(); ++row) {
      const Subject& subject = table.subjects[row];
      std::vector<std::string> cases;
      for (const size_t size : table.sizes)
        cases.push_back(absl::StrCat(subject.operation, ":", size));
      ASSIGN_OR_RETURN(const Figures figures, Launch(subject.library, table.ranks, cases));
      for (size_t column = 0; column < columns; ++column)
        times[row][column].push_back(figures.at(cases[column]));
    }
  }
  const auto median = [&times](size_t row, size_t column) {
    std::ranges::sort(times[row][column]);
    return times[row][column][kRounds / 2];
  };

  std::cout << "\n### " << table.title << "\n\n";
  PrintRow("", columns, [&](size_t column) { return SizeText(table.sizes[column]); });
  PrintRow("---", columns, [](size_t) { return "---:"; });
  for (size_t row = 0; row < table.subjects.size(); ++row) {
    PrintRow(table.subjects[row].label, columns,
             [&](size_t column) { return TimeText(median(row, column)); });
  }
  for (const Ratio& ratio : table.ratios) {
    PrintRow(
        absl::StrCat(table.subjects[ratio.over].label, " / ", table.subjects[ratio.under].label),
        columns, [&](size_t column) {
          return absl::StrFormat("%.2f", median(ratio.over, column) / median(ratio.under, column));
        });
  }
  std::cout << std::flush;
  return absl::OkStatus();
}

absl::Status PrintFootprints() {
  std::cout << "\n### What a group costs\n\n"
               "| ranks | transport | message | memory added | processor time in an idle second |\n"
               "| ---: | --- | ---: | ---: | ---: |\n";
  for (const auto& [ranks, bytes] : {std::pair(2, 4 * kMiB), std::pair(2, 1024 * kMiB),
                                     std::pair(12, 64 * kMiB), std::pair(64, 32 * kMiB)}) {
    for (const bool tcp : {false, true}) {
      ASSIGN_OR_RETURN(const Figures figures, Launch(tcp ? "stayline_tcp" : "stayline", ranks,
                                                     {absl::StrCat("footprint:", bytes)}));
      std::cout << absl::StreamFormat("| %d | %s | %s | %.1f MiB | %s |\n", ranks,
                                      tcp ? "TCP" : "shared memory", SizeText(bytes),
                                      figures.at("scratch"), TimeText(figures.at("idle")));
    }
  }
  return absl::OkStatus();
}

// `only` picks tables by their digits, from 1.
absl::Status Main(const std::string& only) {
  char digit = '1';
  const auto wanted = [&] { return only.find(digit++) != std::string::npos || only.empty(); };
  for (const Table& table : Tables()) {
    if (wanted()) RETURN_IF_ERROR(Print(table));
  }
  return wanted() ? PrintFootprints() : absl::OkStatus();
}

}  // namespace
}  // namespace stayline::bench

int main(int argc, char** argv) {
  const std::string only = argc > 1 ? argv[1] : "";
  const bool valid = argc <= 2 && only.find_first_not_of("12345") == std::string::npos;
  const absl::Status status =
      valid ? stayline::bench::Main(only)
            : absl::InvalidArgumentError(
                  "usage: collectives_benchmark [TABLES], as in 13 for tables 1 and 3 of 5");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
