// ChecksumKernel defines the two sums. Highway compiles the first part of this file once for each
// instruction set.

#include "device/checksum.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "base/hash.h"
#include "base/status.h"
#include "device/gpu.h"
#include "device/memory.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/checksum.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace stayline::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void AddWords(const std::byte* data, size_t size, uint64_t* sums) {
  size_t done = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<uint64_t> d;
  const hn::Repartition<uint32_t, decltype(d)> halves;
  const hn::Repartition<uint8_t, decltype(d)> bytes;
  std::array<uint64_t, hn::MaxLanes(d)> first = {};
  for (size_t i = 0; i < first.size(); ++i) first[i] = (i + 1) * kChecksumKey;
  auto keys = hn::LoadU(d, first.data());
  auto words = hn::Zero(d);
  auto products = hn::Zero(d);
  for (; done + hn::Lanes(bytes) <= size; done += hn::Lanes(bytes)) {
    const auto word =
        hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(data + done)));
    const auto keyed = hn::Xor(word, keys);
    words = hn::Add(words, word);
    products = hn::Add(products, hn::MulEven(hn::BitCast(halves, keyed),
                                             hn::BitCast(halves, hn::ShiftRight<32>(keyed))));
    keys = hn::Add(keys, hn::Set(d, hn::Lanes(d) * kChecksumKey));
  }
  sums[0] += hn::GetLane(hn::SumOfLanes(d, words));
  sums[1] += hn::GetLane(hn::SumOfLanes(d, products));
#endif
  for (; done < size; done += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, data + done, std::min(sizeof(word), size - done));
    const uint64_t keyed = word ^ (((done / sizeof(word)) + 1) * kChecksumKey);
    sums[0] += word;
    sums[1] += (keyed & 0xffff'ffff) * (keyed >> 32);
  }
}

}  // namespace
}  // namespace stayline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stayline {

HWY_EXPORT(AddWords);

namespace {

using Sums = std::array<uint64_t, 2>;

// Fills in `sums` at `places`, which are those of the buffers on `gpu`. It waits for the device
// once for many of them.
absl::Status SumOnGpu(Gpu& gpu, std::span<const Buffer> buffers, std::span<const size_t> places,
                      std::span<Sums> sums) {
  constexpr size_t kAtOnce = 1024;
  constexpr size_t kBytes = kAtOnce * sizeof(Sums);
  ASSIGN_OR_RETURN(const Gpu::Memory results, gpu.Borrow(Gpu::Place::kDevice, kBytes));
  ASSIGN_OR_RETURN(const Gpu::Memory copies, gpu.Borrow(Gpu::Place::kPinnedHost, kBytes));
  ASSIGN_OR_RETURN(const Gpu::Stream stream, gpu.NewStream());
  while (!places.empty()) {
    const size_t count = std::min(places.size(), kAtOnce);
    absl::Status status = gpu.Launch(
        FillKernel{.output = results.get(), .count = 2 * count, .element_size = 8}, stream.get());
    for (size_t i = 0; i < count; ++i) {
      const Buffer& buffer = buffers[places[i]];
      const ChecksumKernel kernel = {results.get() + (i * sizeof(Sums)), buffer.data,
                                     buffer.bytes()};
      status.Update(gpu.Launch(kernel, stream.get()));
    }
    status.Update(gpu.Copy(copies.get(), results.get(), count * sizeof(Sums), stream.get()));
    // Also after an error, so that no kernel outlasts this call.
    status.Update(gpu.Synchronize(stream.get()));
    RETURN_IF_ERROR(status);
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(sums[places[i]].data(), copies.get() + (i * sizeof(Sums)), sizeof(Sums));
    }
    places = places.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> Checksums(std::span<const Buffer> buffers) {
  std::vector<Sums> sums(buffers.size());
  std::map<int, std::vector<size_t>> places_by_gpu;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (OnGpu(buffers[i])) {
      places_by_gpu[buffers[i].device.index].push_back(i);
    } else {
      const MutableBytes bytes = MemoryOf(buffers[i]);
      HWY_DYNAMIC_DISPATCH(AddWords)(bytes.data(), bytes.size(), sums[i].data());
    }
  }
  for (const auto& [index, places] : places_by_gpu) {
    ASSIGN_OR_RETURN(Gpu* const gpu, Gpu::Open(index));
    RETURN_IF_ERROR(SumOnGpu(*gpu, buffers, places, sums));
  }
  std::vector<uint64_t> checksums;
  for (size_t i = 0; i < buffers.size(); ++i) {
    checksums.push_back(Hash(std::as_bytes(std::span(sums[i])), buffers[i].bytes()));
  }
  return checksums;
}

absl::StatusOr<uint64_t> Checksum(const Buffer& buffer) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, Checksums({&buffer, 1}));
  return checksums[0];
}

}  // namespace stayline
#endif
