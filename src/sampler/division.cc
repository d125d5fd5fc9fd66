#include "sampler/division.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "sampler/position.h"

namespace stayline {
namespace {

// If there is too little for all to get `least`, only the fastest get any.
std::vector<int64_t> ApportionAmong(int64_t count, std::span<const Taker> takers, int64_t least) {
  std::vector<size_t> chosen(takers.size());
  std::iota(chosen.begin(), chosen.end(), 0);
  std::ranges::stable_sort(chosen, std::greater(), [&](size_t i) { return takers[i].speed; });
  chosen.resize(std::clamp<int64_t>(count / least, 1, std::ssize(takers)));
  std::vector<int> speeds(chosen.size());
  std::ranges::transform(chosen, speeds.begin(), [&](size_t i) { return takers[i].speed; });
  const std::vector<int64_t> parts = Apportion(count, speeds, least);
  std::vector<int64_t> counts(takers.size());
  for (size_t i = 0; i < chosen.size(); ++i) counts[chosen[i]] = parts[i];
  return counts;
}

}  // namespace

std::vector<int64_t> Apportion(int64_t count, std::span<const int> speeds, int64_t least) {
  least = std::min(least, count / std::ssize(speeds));
  const double total = std::accumulate(speeds.begin(), speeds.end(), 0.0);
  std::vector<int64_t> parts;
  for (const int speed : speeds) {
    const double exact = static_cast<double>(count - (least * std::ssize(speeds))) * speed / total;
    parts.push_back(std::max(static_cast<int64_t>(exact), least));
  }
  const auto time_with_one_more = [&](size_t i) {
    return static_cast<double>(parts[i] + 1) / speeds[i];
  };
  for (int64_t left = count - std::reduce(parts.begin(), parts.end()); left > 0; --left) {
    ++parts[std::ranges::min(std::views::iota(size_t{0}, parts.size()), {}, time_with_one_more)];
  }
  return parts;
}

std::vector<IndexRange> Cutter::Cut(IndexRange items) const {
  const int64_t size = items.size();
  const int64_t longest = fixed > 0 ? fixed : most;
  const int64_t count = longest > 0 ? (size + longest - 1) / longest : std::min<int64_t>(size, 1);
  const auto offset = [&](int64_t batch) {
    return fixed > 0 ? std::min(batch * fixed, size)
                     : (batch * (size / count)) + (batch * (size % count) / count);
  };
  std::vector<IndexRange> batches;
  for (int64_t i = 0; i < count; ++i) {
    batches.push_back({items.begin + offset(i), items.begin + offset(i + 1)});
  }
  return batches;
}

void DealWhole(std::span<const IndexRange> batches, std::span<Taker> takers) {
  const std::vector<int64_t> counts = ApportionAmong(std::ssize(batches), takers, 1);
  for (size_t i = 0; i < takers.size(); ++i) {
    std::ranges::copy(batches.first(counts[i]), std::back_inserter(takers[i].batches));
    batches = batches.subspan(counts[i]);
  }
}

void DealFinely(std::span<const IndexRange> ranges, const Cutter& cutter, std::span<Taker> takers) {
  int64_t total = 0;
  for (const IndexRange& range : ranges) total += range.size();
  std::vector<int64_t> wanted = ApportionAmong(total, takers, cutter.least);
  size_t next = 0;
  for (IndexRange rest : ranges) {
    while (rest.size() > 0) {
      while (wanted[next] == 0) ++next;
      const IndexRange part = {rest.begin, std::min(rest.end, rest.begin + wanted[next])};
      std::ranges::copy(cutter.Cut(part), std::back_inserter(takers[next].batches));
      wanted[next] -= part.size();
      rest.begin = part.end;
    }
  }
}

std::vector<IndexRange> Complement(int64_t count, std::vector<IndexRange> taken) {
  std::ranges::sort(taken, {}, &IndexRange::begin);
  taken.push_back({count, count});
  std::vector<IndexRange> left;
  int64_t from = 0;
  for (const IndexRange& range : taken) {
    if (range.begin > from) left.push_back({from, range.begin});
    from = range.end;
  }
  return left;
}

}  // namespace stayline
