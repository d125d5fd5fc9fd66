#include "manager/regrouping.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace stayline {
namespace {

// What a member says. Its note comes last.
using Row = std::vector<int64_t>;
enum RowField : uint8_t { kFinished, kPartlyAveraged, kHasSamples, kNote };

size_t FinishedIn(const Row& row) { return static_cast<size_t>(row[kFinished]); }

absl::Status RunIn(ProcessGroup& group, Operation operation, absl::Duration timeout) {
  operation.timeout = timeout;
  RETURN_IF_ERROR(group.Submit(std::move(operation)).Wait());
  return group.status();  // It may be one that swallows errors.
}

absl::StatusOr<std::vector<Row>> GatherRows(ProcessGroup& group, Row own, absl::Duration timeout) {
  const int64_t size = std::ssize(own);
  std::vector<int64_t> sizes(group.size());
  RETURN_IF_ERROR(
      RunIn(group, Operation::AllGather(Buffer::Of(&size, 1), Buffer::Of(sizes)), timeout));
  own.resize(std::ranges::max(sizes));
  std::vector<int64_t> joined(own.size() * sizes.size());
  RETURN_IF_ERROR(RunIn(group, Operation::AllGather(Buffer::Of(own), Buffer::Of(joined)), timeout));
  std::vector<Row> rows;
  for (auto next = joined.begin(); rows.size() < sizes.size(); next += std::ssize(own)) {
    rows.emplace_back(next, next + sizes[rows.size()]);
  }
  return rows;
}

}  // namespace

absl::StatusOr<Survivors> Regroup(ProcessGroup& group, const Regrouping& own,
                                  Contributions& contributions) {
  Row row = {static_cast<int64_t>(contributions.finished()), own.partly_averaged ? 1 : 0,
             own.has_samples ? 1 : 0};
  row.insert(row.end(), own.note.begin(), own.note.end());
  ASSIGN_OR_RETURN(const std::vector<Row> rows, GatherRows(group, std::move(row), own.timeout));

  const auto [least, furthest] = std::ranges::minmax_element(rows, {}, FinishedIn);
  Survivors survivors = {.finished = FinishedIn(*furthest)};
  for (const Row& one : rows) {
    survivors.members.push_back({{}, one[kHasSamples] != 0, {one.begin() + kNote, one.end()}});
    survivors.partly_averaged |= one[kPartlyAveraged] != 0;
  }
  if (survivors.finished > contributions.size()) {
    return Error(kRanksDisagree, "another member has made more contributions");
  }
  // One at a time and in their order, as each may overwrite the inputs of those before it.
  for (size_t index = FinishedIn(*least); index < survivors.finished; ++index) {
    const Operation& average = contributions[index].operation;
    Operation broadcast =
        Operation::Broadcast(average.output, Rank(static_cast<int>(furthest - rows.begin())));
    broadcast.keep_alive = average.keep_alive;
    contributions.Overwrite();
    RETURN_IF_ERROR(RunIn(group, std::move(broadcast), own.timeout));
    if (contributions.finished() == index) contributions.Finish();
  }
  return survivors;
}

}  // namespace stayline
