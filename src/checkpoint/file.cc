#include "checkpoint/file.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "checkpoint/layout.h"
#include "heal/staging.h"
#include "heal/transfer.h"
#include "stayline/wire/state.pb.h"

namespace stayline::checkpoint {
namespace {

using heal::ChunkHeader;
using heal::Request;

constexpr std::array kMagic = {'S', 'T', 'A', 'Y', 'C', 'K', 'P', 'T'};

// The same in every format, so that a later one is told from a damaged one.
struct Preamble {
  std::array<char, 8> magic = kMagic;
  uint32_t format = 0;
  uint32_t complement = ~format;
};

constexpr uint64_t kHeaderOffset = sizeof(Preamble) + sizeof(ChunkHeader);

// Also gives the offset of what comes after it.
absl::StatusOr<wire::CheckpointHeader> GetHeader(const Extent& file, uint64_t& end) {
  Preamble preamble;
  RETURN_IF_ERROR(file.Read(0, MutableBytesOf(preamble)));
  if (preamble.magic != kMagic || preamble.complement != ~preamble.format) {
    return Error(kCorrupt, "it is not a Stayline checkpoint");
  }
  if (preamble.format < 1 || preamble.format > kFormat) {
    return Error(kUnsupported, "it has format ", preamble.format, ", and this release reads up to ",
                 kFormat, "; upgrade Stayline");
  }
  ChunkHeader chunk_header;
  RETURN_IF_ERROR(file.Read(sizeof(preamble), MutableBytesOf(chunk_header)));
  if (chunk_header.size > heal::kMaxManifestBytes) return Error(kCorrupt, "its header is damaged");
  std::string bytes(chunk_header.size, '\0');
  RETURN_IF_ERROR(file.Read(kHeaderOffset, MutableBytesOf(bytes)));
  end = kHeaderOffset + bytes.size();
  wire::CheckpointHeader header;
  if (chunk_header != ChunkHeader::Of(BytesOf(bytes)) || !header.ParseFromString(bytes)) {
    return Error(kCorrupt, "its header is damaged");
  }
  if (header.parts() < 0 || header.parts() > kMostParts ||
      (header.parts() > 0) != (preamble.format == 2)) {
    return Error(kCorrupt, "it has format ", preamble.format, ", and ", header.parts(), " parts");
  }
  return header;
}

}  // namespace

absl::StatusOr<std::string> EncodeHeader(const Owner& owner, const heal::Snapshot& snapshot,
                                         int parts) {
  wire::CheckpointHeader header;
  header.set_job(owner.job);
  header.set_shard(owner.shard);
  header.set_shard_count(owner.shard_count);
  header.set_parts(parts);
  header.set_manifest(heal::EncodeManifest(snapshot));
  if (header.ByteSizeLong() > heal::kMaxManifestBytes) {
    return Error(kBadArgument, "the state's description exceeds the limit of ",
                 heal::kMaxManifestBytes, " bytes");
  }
  const std::string bytes = header.SerializeAsString();
  std::string start(kHeaderOffset, '\0');
  const auto rest = std::ranges::copy(BytesOf(Preamble{.format = parts > 0 ? 2U : 1U}),
                                      MutableBytesOf(start).begin())
                        .out;
  std::ranges::copy(BytesOf(ChunkHeader::Of(BytesOf(bytes))), rest);
  return start + bytes;
}

absl::StatusOr<Encoder> Encoder::For(const Owner& owner, const heal::Snapshot& snapshot) {
  ASSIGN_OR_RETURN(std::string header, EncodeHeader(owner, snapshot, 0));
  return Encoder(std::move(header), snapshot.Buffers());
}

uint64_t Encoder::size() const {
  uint64_t size = header_.size();
  for (const StateBuffer& entry : buffers_) size += StoredSize(entry.buffer.bytes());
  return size;
}

absl::Status Encoder::Encode(Sink put, ChunkVisitor on_chunk) const {
  // Each call of `put` may be one of the kernel, so small pieces are gathered.
  constexpr size_t kSmall = 32 << 10;
  std::string gathered;
  const auto gather = [&](Bytes bytes) {
    gathered.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  const auto put_chunk = [&](Bytes bytes, const Request& request) {
    gather(BytesOf(ChunkHeader::Of(bytes, request)));
    const bool small = bytes.size() < kSmall;
    if (small) gather(bytes);
    if (small && gathered.size() < kSmall) return absl::OkStatus();
    RETURN_IF_ERROR(put(BytesOf(gathered)));
    gathered.clear();
    return small ? absl::OkStatus() : put(bytes);
  };
  RETURN_IF_ERROR(put(BytesOf(header_)));
  heal::Staging staging;
  const auto read = [&](const Request& request, const Buffer& chunk) {
    const Buffer next = Stretch(AsBytes(buffers_[request.buffer].buffer),
                                request.offset + request.size, heal::kChunkBytes);
    ASSIGN_OR_RETURN(const Bytes bytes, staging.Read(chunk, next));
    RETURN_IF_ERROR(put_chunk(bytes, request));
    on_chunk(request, bytes);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(heal::ForEachChunk(buffers_, read));
  return put(BytesOf(gathered));
}

absl::StatusOr<Reader> Reader::Open(const Extent& file, const std::string& path) {
  Reader reader;
  uint64_t end = 0;
  ASSIGN_OR_RETURN(const wire::CheckpointHeader header, GetHeader(file, end));
  reader.owner_ = {header.job(), header.shard(), header.shard_count()};
  if (header.shard() < 0 || header.shard() >= header.shard_count()) {
    return Error(kCorrupt, "it holds shard ", header.shard(), " of ", header.shard_count());
  }
  ASSIGN_OR_RETURN(reader.manifest_, heal::DecodeManifest(header.manifest()));
  reader.buffers_ = reader.manifest_.Buffers();
  for (const StateBuffer& entry : reader.buffers_) {
    reader.offsets_.push_back(reader.offsets_.back() + StoredSize(entry.buffer.bytes()));
  }
  reader.complete_ = reader.OpenBody(file.Slice(end, file.size - end), path, header.parts());
  return reader;
}

absl::Status Reader::OpenBody(const Extent& rest, const std::string& path, int parts) {
  const std::vector<Segment> segments = SegmentsOf(buffers_, parts);
  const auto check_size = [&](const Extent& file, std::optional<int> part) {
    uint64_t size = 0;
    for (const Segment& segment : segments) size += segment.part == part ? segment.size : 0;
    if (file.size == size) return absl::OkStatus();
    return Error(kCorrupt, file.size < size ? "it is cut short" : "it goes on past its end",
                 ": it has ", file.offset + file.size, " bytes, and its header says ",
                 file.offset + size);
  };
  RETURN_IF_ERROR(check_size(rest, std::nullopt));
  std::map<std::optional<int>, Extent> unread = {{std::nullopt, rest}};
  for (int part = 0; part < parts; ++part) {
    const std::string name = path + PartSuffix(buffers_, part, parts);
    const absl::StatusOr<Extent> file = Extent::OfFile(name);
    const absl::Status whole = file.ok() ? check_size(*file, part) : file.status();
    if (!whole.ok()) return Error(kCorrupt, "its part ", name, ": ", whole.message());
    unread[part] = *file;
  }
  for (const auto& [part, size] : segments) {
    body_.Append(unread[part].Slice(0, size));
    unread[part].offset += size;
  }
  return absl::OkStatus();
}

absl::StatusOr<Reader> Reader::Open(const std::string& path) {
  ASSIGN_OR_RETURN(const Extent file, Extent::OfFile(path));
  return Open(file, path);
}

absl::StatusOr<Reader> Reader::Open(const std::string& path, const Owner& owner) {
  ASSIGN_OR_RETURN(Reader reader, Open(path));
  RETURN_IF_ERROR(reader.CheckOwner(owner));
  return reader;
}

absl::Status Reader::CheckOwner(const Owner& owner) const {
  const Owner& found = owner_;
  if (found.job != owner.job) {
    return Error(kRanksDisagree, "it belongs to job '", Printable(found.job, kMaxNameBytes),
                 "', not '", owner.job, "'; use that name, or another folder");
  }
  if (found.shard != owner.shard || found.shard_count != owner.shard_count) {
    return Error(kRanksDisagree, "it holds shard ", found.shard, " of ", found.shard_count,
                 ", and this is shard ", owner.shard, " of ", owner.shard_count);
  }
  return absl::OkStatus();
}

absl::Status Reader::Verify(const OnProgress& on_progress) const {
  return Into(manifest_.Buffers(), on_progress);
}

absl::Status Reader::Into(const std::vector<StateBuffer>& targets,
                          const OnProgress& on_progress) const {
  RETURN_IF_ERROR(CheckSize());
  heal::Staging staging;
  std::vector<std::byte> scratch;  // For targets without memory.
  const auto read = [&](const Request& request, Buffer chunk) -> absl::Status {
    if (chunk.data == nullptr) {
      scratch.resize(request.size);
      chunk = Buffer::Of(scratch);
    }
    ASSIGN_OR_RETURN(const MutableBytes bytes, staging.RoomFor(chunk));
    RETURN_IF_ERROR(ReadChunk(request, bytes));
    on_progress();
    return staging.Write(chunk);
  };
  RETURN_IF_ERROR(heal::ForEachChunk(targets, read));
  return staging.Flush();
}

absl::Status Reader::Read(size_t index, MutableBytes target) const {
  if (index >= buffers_.size() || target.size() != buffers_[index].buffer.bytes()) {
    return Error(kBadArgument, "it has no buffer ", index, " of ", target.size(), " bytes");
  }
  for (uint64_t offset = 0; offset < target.size(); offset += heal::kChunkBytes) {
    const uint64_t size = std::min(heal::kChunkBytes, target.size() - offset);
    RETURN_IF_ERROR(ReadChunk({index, offset, size}, target.subspan(offset, size)));
  }
  return absl::OkStatus();
}

absl::Status Reader::ReadChunk(const Request& request, MutableBytes target) const {
  const uint64_t offset = offsets_[request.buffer] + StoredSize(request.offset);
  ChunkHeader chunk_header;
  RETURN_IF_ERROR(body_.Read(offset, MutableBytesOf(chunk_header)));
  RETURN_IF_ERROR(body_.Read(offset + sizeof(chunk_header), target));
  if (chunk_header == ChunkHeader::Of(target, request)) return absl::OkStatus();
  return Error(kCorrupt, "'", Printable(buffers_[request.buffer].name),
               "' fails its checksum at byte ", request.offset);
}

}  // namespace stayline::checkpoint
