#include "heal/snapshot.h"

#include <algorithm>
#include <cstdint>

#include "base/status.h"
#include "codec/version.h"
#include "device/memory.h"
#include "stayline/wire/state.pb.h"

namespace stayline::heal {

std::vector<StateBuffer> Snapshot::Buffers() const {
  std::vector<StateBuffer> all;
  for (const Piece& piece : pieces) {
    all.insert(all.end(), piece.state.buffers.begin(), piece.state.buffers.end());
  }
  return all;
}

size_t Snapshot::bytes() const {
  size_t total = 0;
  for (const Piece& piece : pieces) {
    for (const StateBuffer& entry : piece.state.buffers) total += entry.buffer.bytes();
  }
  return total;
}

std::string EncodeManifest(const Snapshot& snapshot) {
  wire::Manifest manifest;
  manifest.mutable_settings()->insert(snapshot.settings.begin(), snapshot.settings.end());
  codec::Encode(snapshot.version, manifest.mutable_version());
  for (const Piece& piece : snapshot.pieces) {
    wire::Manifest::Piece* out = manifest.add_pieces();
    out->set_name(piece.name);
    out->set_signature(piece.signature);
    out->set_metadata(piece.state.metadata);
    for (const StateBuffer& entry : piece.state.buffers) {
      wire::Manifest::Buffer* buffer = out->add_buffers();
      buffer->set_name(entry.name);
      buffer->set_dtype(static_cast<uint32_t>(entry.buffer.dtype));
      buffer->set_element_size(static_cast<uint32_t>(entry.buffer.element_size()));
      buffer->set_count(entry.buffer.count);
      buffer->set_copied(entry.kind == StateKind::kCopied);
    }
  }
  return manifest.SerializeAsString();
}

absl::StatusOr<Snapshot> DecodeManifest(const std::string& manifest) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 48;
  wire::Manifest in;
  if (!in.ParseFromString(manifest)) return Error(kCorrupt, "the manifest does not parse");
  uint64_t room = kMaxBytes;
  Snapshot snapshot = {.version = codec::Decode(in.version())};
  snapshot.settings.insert(in.settings().begin(), in.settings().end());
  for (const wire::Manifest::Piece& piece : in.pieces()) {
    State state = {.metadata = piece.metadata()};
    for (const wire::Manifest::Buffer& buffer : piece.buffers()) {
      const Buffer shape = {.count = buffer.count(),
                            .dtype = static_cast<DType>(std::min(buffer.dtype(), 255U)),
                            .raw_size = buffer.element_size()};
      if (shape.element_size() == 0 || shape.count > room / shape.element_size()) {
        return Error(kCorrupt, "the manifest has an impossible buffer in '", piece.name(), "'");
      }
      room -= shape.bytes();
      state.buffers.push_back(
          {.name = buffer.name(),
           .buffer = shape,
           .kind = buffer.copied() ? StateKind::kCopied : StateKind::kReplicated});
    }
    snapshot.pieces.push_back({piece.name(), piece.signature(), std::move(state)});
  }
  return snapshot;
}

absl::Status CheckSameBuffers(const std::vector<StateBuffer>& own,
                              const std::vector<StateBuffer>& theirs) {
  const auto describe = [](const std::vector<StateBuffer>& buffers, size_t index) {
    if (index >= buffers.size()) return std::string("missing");
    return absl::StrCat("'", buffers[index].name, "', ", ShapeOf(buffers[index].buffer), ",");
  };
  for (size_t i = 0; i < std::max(own.size(), theirs.size()); ++i) {
    if (describe(own, i) != describe(theirs, i)) {
      return Error(kRanksDisagree, "buffer ", i, " is ", describe(own, i), " here and ",
                   describe(theirs, i), " on the peer");
    }
  }
  return absl::OkStatus();
}

}  // namespace stayline::heal
