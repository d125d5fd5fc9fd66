#include "checkpoint/resharding.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "device/memory.h"

namespace stayline::checkpoint {
namespace {

const StateHooks* Resharder(const heal::Registry& registry, const std::string& name) {
  const auto found = registry.hooks().find(name);
  return found != registry.hooks().end() && found->second.reshard ? &found->second : nullptr;
}

}  // namespace

bool WantsResharding(const heal::Registry& registry, const heal::Snapshot& saved) {
  return std::ranges::any_of(saved.pieces, [&](const heal::Piece& piece) {
    const StateHooks* hooks = Resharder(registry, piece.name);
    return hooks != nullptr && hooks->signature != piece.signature;
  });
}

Resharding::Resharding(const heal::Registry& registry, std::vector<ShardFile> files,
                       OnProgress on_progress)
    : registry_(registry),
      files_(std::make_shared<std::vector<ShardFile>>(std::move(files))),
      on_progress_(std::move(on_progress)) {}

absl::StatusOr<heal::Snapshot> Resharding::Manifest() const {
  heal::Snapshot manifest = files_->front().reader.manifest();
  for (heal::Piece& piece : manifest.pieces) {
    const std::vector<SavedState> shards = ShardsOf(piece.name);
    const StateHooks* hooks = Resharder(registry_, piece.name);
    const auto is_plain = [&piece](const SavedState& shard) {
      return shard.state.buffers.empty() && shard.state.metadata == piece.state.metadata;
    };
    if (hooks == nullptr && !std::ranges::all_of(shards, is_plain)) {
      return Error(kRanksDisagree, "it was saved by ", files_->size(),
                   " shard(s), and nothing says ", "how to divide '", piece.name,
                   "' otherwise; resume with that many, or in C++ ",
                   "give that state a reshard hook");
    }
    if (hooks != nullptr) piece.signature = hooks->signature;
    piece.state.buffers.clear();
  }
  for (const ShardFile& file : *files_) {
    if (!std::ranges::equal(file.reader.manifest().pieces, manifest.pieces, {}, &heal::Piece::name,
                            &heal::Piece::name)) {
      return Error(kRanksDisagree, "its ", files_->size(), " shards have registered different ",
                   "names, so it resumes only with that many");
    }
  }
  return manifest;
}

absl::Status Resharding::Load() const {
  for (const auto& [name, hooks] : registry_.hooks()) {
    RETURN_IF_ERROR(registry_.Reshard(name, ShardsOf(name)));
  }
  return absl::OkStatus();
}

std::vector<SavedState> Resharding::ShardsOf(const std::string& name) const {
  std::vector<SavedState> shards;
  for (const ShardFile& file : *files_) {
    size_t first = 0;
    for (const heal::Piece& piece : file.reader.manifest().pieces) {
      const size_t count = piece.state.buffers.size();
      const auto read = [files = files_, &file, first, count, on_progress = on_progress_](
                            size_t index, const Buffer& target) {
        if (index >= count || OnGpu(target)) {
          return Error(kBadArgument, "read needs one of ", count, " buffers, and host memory");
        }
        on_progress();
        return Annotate(file.reader.Read(first + index, MemoryOf(target)), file.path);
      };
      if (piece.name == name) shards.push_back({piece.signature, piece.state, read});
      first += count;
    }
  }
  return shards;
}

}  // namespace stayline::checkpoint
