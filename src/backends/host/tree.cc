#include "backends/host/tree.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/clock.h"
#include "base/status.h"

namespace stayline::host {
namespace {

constexpr size_t kMostBodyBytes = 64 << 20;
constexpr size_t kMostAbsent = 64;
constexpr absl::Duration kMostBeforeAsking = absl::Seconds(10);

// Ranks in a row that have one descriptor.
struct DescriptorRun {
  Descriptor descriptor;
  uint64_t ranks = 1;
};
using DescriptorRuns = std::vector<DescriptorRun>;

template <typename T>
std::vector<T> CopyOf(Bytes bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes.first(values.size() * sizeof(T)),
                    std::as_writable_bytes(std::span(values)).begin());
  return values;
}

void Extend(DescriptorRuns& runs, const DescriptorRuns& more) {
  for (const DescriptorRun& run : more) {
    if (std::ranges::equal(BytesOf(runs.back().descriptor), BytesOf(run.descriptor))) {
      runs.back().ranks += run.ranks;
    } else {
      runs.push_back(run);
    }
  }
}

// Returns whether they all match.
absl::StatusOr<bool> Expand(const DescriptorRuns& runs, std::span<Descriptor> descriptors) {
  bool match = true;
  for (const auto& [descriptor, ranks] : runs) {
    if (ranks > descriptors.size()) return Error(kCorrupt, "there are too many descriptors");
    std::ranges::fill(descriptors.first(ranks), descriptor);
    descriptors = descriptors.subspan(ranks);
    match = match && !Compare(runs[0].descriptor, descriptor).has_value();
  }
  if (!descriptors.empty()) return Error(kCorrupt, "there are too few descriptors");
  return match;
}

}  // namespace

Tree::Tree(Mesh& mesh, const Topology& topology) : mesh_(mesh) {
  for (const Rank rank : topology.neighbors) neighbors_.push_back({rank});
  children_ = std::span(neighbors_).first(topology.children.size());
  if (topology.parent.has_value()) parent_ = &neighbors_.back();
}

absl::StatusOr<Bytes> Tree::Round(std::span<Descriptor> descriptors, Bytes own, AtRoot at_root) {
  const auto runs_of = [](const Neighbor& from) {
    return CopyOf<DescriptorRun>(Bytes(from.body).first(from.body.size() - from.header.bytes));
  };
  const auto bytes_of = [](const Neighbor& from) {
    return Bytes(from.body).last(from.header.bytes);
  };

  begun_ = true;
  ask_at_ = std::min(ask_at_, SteadyNow() + std::min(mesh_.timeout() / 2, kMostBeforeAsking));
  RETURN_IF_ERROR(Await(children_));
  DescriptorRuns runs = {{descriptors[mesh_.roster().rank()]}};
  result_.assign(own.begin(), own.end());
  for (const Neighbor& child : children_) {
    Extend(runs, runs_of(child));
    result_.insert(result_.end(), bytes_of(child).begin(), bytes_of(child).end());
  }
  if (parent_ != nullptr) {
    const int64_t ask_in = absl::ToInt64Microseconds(ask_at_ - SteadyNow());
    Send(parent_->rank, {runs.size(), result_.size(), ask_in}, std::as_bytes(std::span(runs)),
         result_);
    sent_up_ = true;
    RETURN_IF_ERROR(Await({parent_, 1}));
    runs = runs_of(*parent_);
    result_.assign(bytes_of(*parent_).begin(), bytes_of(*parent_).end());
  }

  mesh_.MarkArrived();
  const absl::StatusOr<bool> match = Expand(runs, descriptors);
  if (!match.ok()) return mesh_.Fail(match.status());
  if (parent_ == nullptr) {
    absl::StatusOr<std::vector<std::byte>> made =
        *match ? at_root(result_) : std::vector<std::byte>();
    if (!made.ok()) return mesh_.Fail(made.status());
    result_ = *std::move(made);
  }
  const Header header = {runs.size(), result_.size()};
  for (const Neighbor& child : children_) {
    mesh_.CancelReceives(child.rank);
    for (const Bytes piece : {BytesOf(header), std::as_bytes(std::span(runs)), Bytes(result_)}) {
      mesh_.Send(child.rank, piece);
    }
  }
  RETURN_IF_ERROR(mesh_.Flush());

  for (Neighbor& one : neighbors_) one = {.rank = one.rank, .body = std::move(one.body)};
  begun_ = sent_up_ = false;
  ask_at_ = absl::InfiniteFuture();
  sending_.clear();
  return result_;
}

absl::Status Tree::Listen() {
  RETURN_IF_ERROR(Hear());
  return Sleep(absl::InfiniteFuture());
}

absl::Status Tree::Await(std::span<const Neighbor> awaited) {
  for (;;) {
    RETURN_IF_ERROR(Hear());
    const auto silent = std::ranges::find(awaited, false, &Neighbor::delivered);
    if (silent == awaited.end()) return absl::OkStatus();
    if (SteadyNow() >= mesh_.deadline()) {
      const std::vector<Rank> absent = Absent(nullptr);
      if (absent.empty()) mesh_.MarkArrived();
      return mesh_.TimeOut(absent.empty() ? std::vector{silent->rank} : absent);
    }
    RETURN_IF_ERROR(Sleep(mesh_.deadline()));
  }
}

absl::Status Tree::Hear() {
  for (Neighbor& neighbor : neighbors_) {
    while (!mesh_.receiving(neighbor.rank) && !(neighbor.delivered && &neighbor == parent_)) {
      const absl::Status status = Hear(neighbor);
      if (!status.ok()) return mesh_.Fail(Annotate(status, mesh_.roster().Describe(neighbor.rank)));
    }
  }
  return absl::OkStatus();
}

absl::Status Tree::Sleep(absl::Time until) {
  if (SteadyNow() < ask_at_) return mesh_.AwaitAnyReceive(std::min(until, ask_at_));
  TellOfAbsent();
  return mesh_.AwaitAnyReceive(until);
}

absl::Status Tree::Hear(Neighbor& neighbor) {
  const Header& header = neighbor.header;
  if (neighbor.delivered) return Error(kCorrupt, "it has sent out of turn");
  if (!std::exchange(neighbor.listening, true)) {
    mesh_.Receive(neighbor.rank, MutableBytesOf(neighbor.header));
  } else if (!std::exchange(neighbor.in_body, true)) {
    if (header.runs > Roster::kMaxRanks || header.bytes > kMostBodyBytes) {
      return Error(kCorrupt, "it sent garbage");
    }
    neighbor.body.resize((header.runs * sizeof(DescriptorRun)) + header.bytes);
    mesh_.Receive(neighbor.rank, neighbor.body);
  } else if (header.runs > 0) {
    neighbor.delivered = true;
    if (&neighbor == parent_) return absl::OkStatus();
    ask_at_ = std::min(ask_at_, SteadyNow() + absl::Microseconds(header.ask_in_micros));
    mesh_.Receive(neighbor.rank, MutableBytesOf(neighbor.after));
  } else {
    neighbor.absent = CopyOf<Rank>(neighbor.body);
    std::erase_if(*neighbor.absent,
                  [this](Rank rank) { return rank < 0 || rank >= mesh_.roster().size(); });
    neighbor.listening = neighbor.in_body = false;
    ask_at_ = absl::InfinitePast();
  }
  return absl::OkStatus();
}

std::vector<Rank> Tree::Absent(const Neighbor* except) const {
  std::vector<Rank> absent;
  if (!begun_) absent.push_back(mesh_.roster().rank());
  for (const Neighbor& neighbor : neighbors_) {
    if (&neighbor == except || neighbor.delivered) continue;
    const std::vector<Rank> theirs = neighbor.absent.value_or(std::vector{neighbor.rank});
    absent.insert(absent.end(), theirs.begin(), theirs.end());
  }
  std::ranges::sort(absent);
  absent.resize(std::min(absent.size(), kMostAbsent));
  return absent;
}

void Tree::TellOfAbsent() {
  for (Neighbor& neighbor : neighbors_) {
    if (&neighbor == parent_ && sent_up_) continue;
    std::vector<Rank> absent = Absent(&neighbor);
    if (absent == neighbor.told) continue;
    const Bytes list = std::as_bytes(std::span(absent));
    Send(neighbor.rank, {.bytes = list.size()}, {}, list);
    neighbor.told = std::move(absent);
  }
}

void Tree::Send(Rank to, const Header& header, Bytes runs, Bytes bytes) {
  std::vector<std::byte>& message = sending_.emplace_back();
  for (const Bytes piece : {BytesOf(header), runs, bytes}) {
    message.insert(message.end(), piece.begin(), piece.end());
  }
  mesh_.Send(to, message);
}

}  // namespace stayline::host
