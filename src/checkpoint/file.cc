#include "checkpoint/file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/status.h"
#include "base/text.h"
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
  uint32_t format = kFormat;
  uint32_t complement = ~kFormat;
};

// Of that many bytes of a buffer, from its start.
uint64_t StoredSize(uint64_t bytes) {
  return bytes + (sizeof(ChunkHeader) * ((bytes + heal::kChunkBytes - 1) / heal::kChunkBytes));
}

absl::Status Put(std::FILE* file, Bytes bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size()) return absl::OkStatus();
  return ErrnoError("cannot write", errno);
}

absl::Status PutChunk(std::FILE* file, Bytes bytes, const Request& request = {}) {
  RETURN_IF_ERROR(Put(file, BytesOf(ChunkHeader::Of(bytes, request))));
  return Put(file, bytes);
}

absl::Status Get(std::FILE* file, MutableBytes bytes) {
  if (std::fread(bytes.data(), 1, bytes.size(), file) == bytes.size()) return absl::OkStatus();
  if (std::ferror(file) == 0) return Error(kCorrupt, "it is cut short");
  return Error(kCorrupt, "it cannot be read: ", std::generic_category().message(errno));
}

absl::StatusOr<wire::CheckpointHeader> GetHeader(std::FILE* file) {
  Preamble preamble;
  RETURN_IF_ERROR(Get(file, MutableBytesOf(preamble)));
  if (preamble.magic != kMagic || preamble.complement != ~preamble.format) {
    return Error(kCorrupt, "it is not a Stayline checkpoint");
  }
  if (preamble.format != kFormat) {
    return Error(kUnsupported, "it has format ", preamble.format, ", and this release reads ",
                 kFormat);
  }
  ChunkHeader chunk_header;
  RETURN_IF_ERROR(Get(file, MutableBytesOf(chunk_header)));
  if (chunk_header.size > heal::kMaxManifestBytes) return Error(kCorrupt, "its header is damaged");
  std::string bytes(chunk_header.size, '\0');
  RETURN_IF_ERROR(Get(file, MutableBytesOf(bytes)));
  wire::CheckpointHeader header;
  if (chunk_header != ChunkHeader::Of(BytesOf(bytes)) || !header.ParseFromString(bytes)) {
    return Error(kCorrupt, "its header is damaged");
  }
  return header;
}

}  // namespace

absl::Status Write(const std::string& path, const Owner& owner, const heal::Snapshot& snapshot,
                   const OnProgress& on_progress) {
  wire::CheckpointHeader header;
  header.set_job(owner.job);
  header.set_shard(owner.shard);
  header.set_shard_count(owner.shard_count);
  header.set_manifest(heal::EncodeManifest(snapshot));
  if (header.ByteSizeLong() > heal::kMaxManifestBytes) {
    return Error(kBadArgument, "the state's description exceeds the limit of ",
                 heal::kMaxManifestBytes, " bytes");
  }

  const File file(std::fopen(path.c_str(), "wxe"), std::fclose);
  if (file == nullptr) return ErrnoError("cannot create it", errno);
  RETURN_IF_ERROR(Put(file.get(), BytesOf(Preamble())));
  RETURN_IF_ERROR(PutChunk(file.get(), BytesOf(header.SerializeAsString())));
  heal::Staging staging;
  const std::vector<StateBuffer> buffers = snapshot.Buffers();
  RETURN_IF_ERROR(heal::ForEachChunk(buffers, [&](const Request& request, const Buffer& chunk) {
    const Buffer next = Stretch(AsBytes(buffers[request.buffer].buffer),
                                request.offset + request.size, heal::kChunkBytes);
    ASSIGN_OR_RETURN(const Bytes bytes, staging.Read(chunk, next));
    on_progress();
    return PutChunk(file.get(), bytes, request);
  }));
  if (std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0) {
    return ErrnoError("cannot write", errno);
  }
  return absl::OkStatus();
}

absl::StatusOr<Reader> Reader::Open(const std::string& path) {
  Reader reader(File(std::fopen(path.c_str(), "re"), std::fclose));
  if (reader.file_ == nullptr) return ErrnoError("cannot open it", errno);
  ASSIGN_OR_RETURN(const wire::CheckpointHeader header, GetHeader(reader.file_.get()));
  reader.owner_ = {header.job(), header.shard(), header.shard_count()};
  if (header.shard() < 0 || header.shard() >= header.shard_count()) {
    return Error(kCorrupt, "it holds shard ", header.shard(), " of ", header.shard_count());
  }
  ASSIGN_OR_RETURN(reader.manifest_, heal::DecodeManifest(header.manifest()));
  reader.buffers_ = reader.manifest_.Buffers();
  reader.offsets_ = {static_cast<uint64_t>(ftello(reader.file_.get()))};
  for (const StateBuffer& entry : reader.buffers_) {
    reader.offsets_.push_back(reader.offsets_.back() + StoredSize(entry.buffer.bytes()));
  }
  return reader;
}

absl::StatusOr<Reader> Reader::Open(const std::string& path, const Owner& owner) {
  ASSIGN_OR_RETURN(Reader reader, Open(path));
  const Owner& found = reader.owner();
  if (found.job != owner.job) {
    return Error(kRanksDisagree, "it belongs to job '", Printable(found.job, kMaxNameBytes),
                 "', not '", owner.job, "'; use that name, or another folder");
  }
  if (found.shard != owner.shard || found.shard_count != owner.shard_count) {
    return Error(kRanksDisagree, "it holds shard ", found.shard, " of ", found.shard_count,
                 ", and this is shard ", owner.shard, " of ", owner.shard_count);
  }
  return reader;
}

absl::Status Reader::CheckSize() const {
  struct stat facts = {};
  if (fstat(fileno(file_.get()), &facts) != 0) return ErrnoError("cannot measure it", errno);
  if (std::cmp_equal(facts.st_size, offsets_.back())) return absl::OkStatus();
  return Error(
      kCorrupt,
      std::cmp_less(facts.st_size, offsets_.back()) ? "it is cut short" : "it goes on past its end",
      ": it has ", facts.st_size, " bytes, and its header says ", offsets_.back());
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
  fseeko(file_.get(), static_cast<off_t>(offset), SEEK_SET);
  ChunkHeader chunk_header;
  RETURN_IF_ERROR(Get(file_.get(), MutableBytesOf(chunk_header)));
  RETURN_IF_ERROR(Get(file_.get(), target));
  if (chunk_header == ChunkHeader::Of(target, request)) return absl::OkStatus();
  return Error(kCorrupt, "'", Printable(buffers_[request.buffer].name),
               "' fails its checksum at byte ", request.offset);
}

}  // namespace stayline::checkpoint
