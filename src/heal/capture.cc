#include "heal/capture.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "base/status.h"
#include "device/memory.h"
#include "heal/staging.h"

namespace stayline::heal {
namespace {

absl::Status CheckMetadataSize(const Snapshot& snapshot) {
  size_t bytes = 0;
  for (const Piece& piece : snapshot.pieces) {
    bytes += piece.state.metadata.size();
    if (bytes > kMaxMetadataBytes) {
      return Error(kBadArgument, "with state '", piece.name, "' the metadata exceeds the limit of ",
                   kMaxMetadataBytes, " bytes; put large values in buffers");
    }
  }
  return absl::OkStatus();
}

// Makes the buffers that may change during a step point to copies on the host.
absl::Status CopyChanging(State& state, Staging& staging) {
  struct Owner {
    std::shared_ptr<void> original;
    std::vector<std::vector<std::byte>> copies;
  };
  auto owner = std::make_shared<Owner>(Owner{.original = std::move(state.keep_alive)});
  for (StateBuffer& entry : state.buffers) {
    if (entry.kind != StateKind::kCopied) continue;
    const Buffer original = entry.buffer;
    entry.buffer.data = owner->copies.emplace_back(original.bytes()).data();
    entry.buffer.device = {};
    RETURN_IF_ERROR(staging.Copy(original, entry.buffer));
  }
  state.keep_alive = std::move(owner);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Snapshot> StateCapture::Whole(const Version& version, const std::stop_token& stop) {
  if (!whole_.has_value()) {
    RETURN_IF_ERROR(RunHooksOnce());
    Snapshot snapshot = **views_;
    RETURN_IF_ERROR(CheckMetadataSize(snapshot));
    RETURN_IF_ERROR(AwaitStreams(snapshot.Buffers(), timeout_, stop));
    Staging staging;
    for (Piece& piece : snapshot.pieces) RETURN_IF_ERROR(CopyChanging(piece.state, staging));
    whole_ = std::move(snapshot);
  }
  whole_->version = version;
  return *whole_;
}

absl::StatusOr<std::vector<StateCapture::Entry>> StateCapture::Replicated() {
  RETURN_IF_ERROR(RunHooksOnce());
  std::vector<Entry> entries;
  std::vector<StateBuffer> on_gpus;
  for (const Piece& piece : (*views_)->pieces) {
    const auto first = std::ssize(entries);
    for (const StateBuffer& buffer : piece.state.buffers) {
      if (buffer.kind != StateKind::kReplicated) continue;
      entries.push_back({&piece, &buffer});
      if (OnGpu(buffer.buffer)) on_gpus.push_back(buffer);
    }
    std::stable_sort(entries.begin() + first, entries.end(), [](const Entry& a, const Entry& b) {
      return a.buffer->name < b.buffer->name;
    });
  }
  RETURN_IF_ERROR(AwaitStreams(on_gpus, timeout_, {}));
  return entries;
}

void StateCapture::Reset() {
  views_.reset();
  whole_.reset();
}

absl::Status StateCapture::RunHooksOnce() {
  if (!views_.has_value()) {
    views_ = Error(kBadArgument, "a state hook threw an exception");  // Unless View returns.
    views_ = registry_.View();
  }
  return views_->status();
}

}  // namespace stayline::heal
