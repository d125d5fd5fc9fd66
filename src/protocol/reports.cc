#include "protocol/reports.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/overloaded.h"
#include "base/status.h"

namespace stayline::protocol {
namespace {

// The error that says the most, with its shard's number. An abort is mostly another's effect.
template <typename Part>
absl::Status MostTelling(const std::vector<Part>& parts, absl::Status Part::* field) {
  const auto telling = std::ranges::max_element(parts, {}, [field](const Part& part) {
    return std::pair(!(part.*field).ok(), (part.*field).code() != kAborted);
  });
  return Annotate((*telling).*field, "shard ", telling - parts.begin());
}

// Each of these puts what the others add into the first of `parts`. By default that is nothing.
void Merge(auto& /*parts*/) {}

void Merge(std::vector<call::Introduce>& parts) {
  call::Introduce& whole = parts[0];
  for (size_t shard = 1; shard < parts.size(); ++shard) {
    const std::string suffix = absl::StrCat(" (shard ", shard, ")");
    for (auto& [name, signature] : parts[shard].layout.signatures) {
      whole.layout.signatures[name + suffix] = std::move(signature);
    }
    for (auto& [name, value] : parts[shard].layout.settings) {
      whole.layout.settings[name + suffix] = std::move(value);
    }
    whole.shards.push_back(std::move(parts[shard].shards.at(0)));
    if (parts[shard].store == 0) whole.store = 0;
  }
}

void Merge(std::vector<call::Start>& parts) {
  parts[0].stop = MostTelling(parts, &call::Start::stop);
  parts[0].whole = std::ranges::all_of(parts, &call::Start::whole);
}

void Merge(std::vector<call::SettleContributions>& parts) {
  parts[0].failure = MostTelling(parts, &call::SettleContributions::failure);
  parts[0].keepable = std::ranges::all_of(parts, &call::SettleContributions::keepable);
  parts[0].partly_averaged =
      std::ranges::any_of(parts, &call::SettleContributions::partly_averaged);
  parts[0].makes_up = std::ranges::all_of(parts, &call::SettleContributions::makes_up);
  parts[0].whole = std::ranges::all_of(parts, &call::SettleContributions::whole);
}

void Merge(std::vector<call::Commit>& parts) {
  auto& [error, whole] = parts[0];
  error = MostTelling(parts, &call::Commit::error);
  for (size_t shard = 1; shard < parts.size(); ++shard) {
    const Evidence& part = parts[shard].evidence;
    if (part.choice == Choice::kVeto && whole.choice != Choice::kVeto) {
      error = Annotate(parts[shard].error, "shard ", shard);
    }
    whole.Merge(part);
    if (error.ok() && part.samples != whole.samples) {
      whole.choice = Choice::kVeto;
      error = Error(kBadArgument, "shard 0 has reported ", whole.samples, " samples and shard ",
                    shard, " ", part.samples, "; all must report those of the whole replica");
    }
  }
}

void Merge(std::vector<call::Abandon>& parts) {
  parts[0].whole = std::ranges::min(parts, {}, &call::Abandon::whole).whole;
}

void Merge(std::vector<result::Done>& parts) {
  parts[0].status = MostTelling(parts, &result::Done::status);
}

void Merge(std::vector<result::Digest>& parts) {
  result::Digest& whole = parts[0];
  whole.status = MostTelling(parts, &result::Digest::status);
  for (const result::Digest& part : std::span(parts).subspan(1)) {
    whole.digest = Hash(BytesOf(part.digest), whole.digest);
    whole.affordable_kib = std::min(whole.affordable_kib, part.affordable_kib);
  }
}

void Merge(std::vector<result::Snapshot>& parts) {
  parts[0].status = MostTelling(parts, &result::Snapshot::status);
  parts[0].begun = std::ranges::all_of(parts, &result::Snapshot::begun);
  parts[0].in_memory = std::ranges::all_of(parts, &result::Snapshot::in_memory);
}

void Merge(std::vector<result::Write>& parts) {
  result::Write& all = parts[0];
  all.status = MostTelling(parts, &result::Write::status);
  for (const result::Write& part : std::span(parts).subspan(1)) {
    all.stage = std::min(all.stage, part.stage);
    all.idle = std::max(all.idle, part.idle);
    std::erase_if(all.whole,
                  [&](const Version& one) { return std::ranges::count(part.whole, one) == 0; });
  }
}

absl::Status CheckSameCall(const Report& first, const Report& other, size_t shard) {
  if (first.index() != other.index() || Describe(first) != Describe(other)) {
    return Error(kRanksDisagree, "shard 0 is about to ", Describe(first), ", and shard ", shard,
                 " to ", Describe(other));
  }
  const auto* open = std::get_if<call::Open>(&first);
  if (open == nullptr || open->settings == std::get<call::Open>(other).settings) {
    return absl::OkStatus();
  }
  return Error(kBadArgument, "shard 0 has ", open->settings, ", but shard ", shard, " has ",
               std::get<call::Open>(other).settings);
}

}  // namespace

std::string Describe(const Report& report) {
  using Text = std::string;
  return std::visit(
      Overloaded{
          [](const call::Open&) -> Text { return "start"; },
          [](const call::SetInitialStep& call) {
            return absl::StrCat("go on from step ", call.step.value());
          },
          [](const call::Introduce&) -> Text { return "take its first step"; },
          [](const call::Start& call) -> Text {
            if (call.intent.read_only())
              return "take the read-only step '" + call.intent.label + "'";
            return call.intent.kind == StepKind::kTrain ? "train" : "finish";
          },
          [](const call::SettleContributions&) -> Text { return "await contributions"; },
          [](const call::Commit&) -> Text { return "commit"; },
          [](const call::AwaitChange&) -> Text { return "await a change"; },
          [](const call::Abandon&) -> Text { return "give up"; },
          [](const auto&) -> Text { return "go on with its call"; },
      },
      report);
}

absl::StatusOr<Report> Combine(std::span<Report> reports) {
  if (reports.size() == 1) return std::move(reports[0]);
  for (size_t shard = 1; shard < reports.size(); ++shard) {
    RETURN_IF_ERROR(CheckSameCall(reports[0], reports[shard], shard));
  }
  const auto merge = [&]<typename Part>(const Part& /*first*/) -> Report {
    std::vector<Part> parts;
    for (Report& report : reports) parts.push_back(std::get<Part>(std::move(report)));
    Merge(parts);
    return std::move(parts[0]);
  };
  return std::visit(merge, reports[0]);
}

}  // namespace stayline::protocol
