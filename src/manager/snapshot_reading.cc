#include "manager/snapshot_reading.h"

#include <algorithm>
#include <ctime>
#include <span>
#include <utility>

#include "base/hash.h"
#include "base/status.h"
#include "device/checksum.h"
#include "device/memory.h"

namespace stayline {
namespace {

absl::Duration ThreadTime() {
  timespec time = {};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

// It lies within the buffer's last chunk.
size_t SampleSize(size_t bytes) {
  constexpr size_t kSampleBytes = 256;
  return std::min(kSampleBytes, ((bytes - 1) % heal::kChunkBytes) + 1);
}

}  // namespace

SnapshotReading::SnapshotReading(Work work, bool in_background) : work_(std::move(work)) {
  const bool sampled = in_background && work_.encoder.has_value();
  const auto run = [this, in_background, begun = sampled ? TakeSamples() : absl::OkStatus()] {
    Result result;
    result.status = begun.ok() ? Read(result) : begun;
    if (in_background) result.processor_time = ThreadTime();
    return result;
  };
  result_ = std::async(in_background ? std::launch::async : std::launch::deferred, run);
  if (!in_background) result_.wait();
}

const SnapshotReading::Result* SnapshotReading::Await(absl::Duration longest) const {
  const bool over =
      result_.wait_for(absl::ToChronoNanoseconds(longest)) == std::future_status::ready;
  return over ? &result_.get() : nullptr;
}

// A program may swap other weights in during a step, or perturb them, and put all back before its
// vote. No audit sees that, but a copy would have it.
absl::Status SnapshotReading::TakeSamples() {
  constexpr size_t kMostSamples = 256;
  const std::vector<StateBuffer> buffers = work_.snapshot.Buffers();
  std::vector<uint64_t> indices;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].kind == StateKind::kReplicated && buffers[i].buffer.count > 0) {
      indices.push_back(i);
    }
  }
  const size_t stride = (indices.size() / kMostSamples) + 1;
  std::vector<Buffer> ends;
  for (size_t i = 0; i < indices.size(); i += stride) {
    const Buffer whole = AsBytes(buffers[indices[i]].buffer);
    ends.push_back(whole.Slice(whole.count - SampleSize(whole.count), SampleSize(whole.count)));
  }
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, Checksums(ends));
  for (size_t i = 0; i < checksums.size(); ++i) samples_[indices[i * stride]] = checksums[i];
  return absl::OkStatus();
}

absl::Status SnapshotReading::Read(Result& result) {
  std::map<uint64_t, std::vector<std::byte>> ends;
  const auto put = [this](Bytes bytes) {
    return stop_ ? Error(kAborted, "it was dropped") : work_.spool->Append(bytes);
  };
  const auto on_chunk = [&](const heal::Request& request, Bytes bytes) {
    bytes_read_ += bytes.size();
    if (!samples_.contains(request.buffer)) return;
    const Bytes end = bytes.last(SampleSize(bytes.size()));
    ends[request.buffer].assign(end.begin(), end.end());
  };
  if (work_.encoder.has_value()) RETURN_IF_ERROR(work_.encoder->Encode(put, on_chunk));
  for (auto& [index, end] : ends) {
    ASSIGN_OR_RETURN(const uint64_t checksum, Checksum(Buffer::Of(end)));
    if (checksum != samples_.at(index))
      return Error(kAborted, "the state has changed inside the step");
  }
  // After the copy, so that it shows any damage which that has.
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, Checksums(work_.to_hash));
  result.digest = Hash(std::as_bytes(std::span(checksums))) | 1;
  return absl::OkStatus();
}

}  // namespace stayline
