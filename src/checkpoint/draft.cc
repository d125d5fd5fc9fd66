#include "checkpoint/draft.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <optional>

#include "absl/time/clock.h"

#include "base/clock.h"
#include "base/status.h"
#include "checkpoint/layout.h"
#include "protocol/writing.h"

namespace stayline::checkpoint {

absl::StatusOr<Extent> CreateDraft(const std::string& path) {
  Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.valid()) return ErrnoError("cannot create it", errno);
  return Extent{std::make_shared<Fd>(std::move(file))};
}

absl::Status FillDraft(const Extent& draft, uint64_t size,
                       absl::FunctionRef<absl::Status(std::vector<std::byte>&)> next,
                       const Proceed& proceed) {
  constexpr uint64_t kWriteBackBytes = uint64_t{8} << 20;
  std::vector<std::byte> bytes;
  for (uint64_t written = 0, sent = 0; written < size; written += bytes.size()) {
    RETURN_IF_ERROR(next(bytes));
    RETURN_IF_ERROR(draft.Write(written, bytes));
    // So the disk works all along, and the last sync is short. That also reports any error here.
    if (written - sent >= kWriteBackBytes) {
      sync_file_range(draft.file->get(), static_cast<off_t>(sent), kWriteBackBytes,
                      SYNC_FILE_RANGE_WRITE);
      sent += kWriteBackBytes;
      // What is on the disk by now would only push the data set out of the cache.
      if (sent % (4 * kWriteBackBytes) == 0)
        posix_fadvise(draft.file->get(), 0, 0, POSIX_FADV_DONTNEED);
    }
    RETURN_IF_ERROR(proceed());
  }
  return fsync(draft.file->get()) == 0 ? absl::OkStatus() : ErrnoError("cannot write", errno);
}

absl::StatusOr<DividedDraft> DividedDraft::Of(Folder folder, const Extent& copy, int parts,
                                              Proceed proceed) {
  ASSIGN_OR_RETURN(const Reader reader, Reader::Open(copy, ""));
  const std::vector<StateBuffer> buffers = reader.manifest().Buffers();
  DividedDraft draft(std::move(folder), std::move(proceed));
  draft.path_ = draft.folder_.PathOf(reader.manifest().version);
  ASSIGN_OR_RETURN(draft.header_, EncodeHeader(reader.owner(), reader.manifest(), parts));
  for (int part = 0; part < parts; ++part) {
    draft.parts_.push_back({draft.path_ + PartSuffix(buffers, part, parts)});
  }
  uint64_t at = copy.size;
  for (const StateBuffer& entry : buffers) at -= StoredSize(entry.buffer.bytes());
  for (const auto& [part, size] : SegmentsOf(buffers, parts)) {
    (part.has_value() ? draft.parts_[*part].bytes : draft.copied_).Append(copy.Slice(at, size));
    at += size;
  }
  return draft;
}

absl::Status DividedDraft::Lead(const Extent& draft) const {
  // The others have heard of the vote at the same time.
  const absl::Time begins_by = SteadyNow() + absl::Seconds(1);
  RETURN_IF_ERROR(Fill(draft, header_, copied_));
  RETURN_IF_ERROR(WritePart(0));
  for (int part = 1; part < std::ssize(parts_); ++part) {
    ASSIGN_OR_RETURN(const bool published, AwaitPart(part, begins_by));
    if (!published) RETURN_IF_ERROR(WritePart(part));
  }
  return absl::OkStatus();
}

absl::Status DividedDraft::Help(int part) const {
  for (const absl::Time until = SteadyNow() + absl::Seconds(1); SteadyNow() < until;) {
    if (folder_.DraftSize(path_).has_value()) return WritePart(part);
    RETURN_IF_ERROR(proceed_());
    absl::SleepFor(absl::Milliseconds(100));
  }
  return absl::OkStatus();
}

absl::Status DividedDraft::Fill(const Extent& draft, const std::string& start,
                                const Extents& rest) const {
  constexpr uint64_t kAtOnce = uint64_t{1} << 20;
  RETURN_IF_ERROR(draft.Write(0, BytesOf(start)));
  uint64_t read = 0;
  const auto next = [&](std::vector<std::byte>& bytes) {
    bytes.resize(std::min(kAtOnce, rest.size() - read));
    return rest.Read(std::exchange(read, read + bytes.size()), bytes);
  };
  return FillDraft(draft.Slice(start.size(), 0), rest.size(), next, proceed_);
}

absl::Status DividedDraft::WritePart(int part) const {
  const auto& [path, bytes] = parts_[part];
  const std::string name = Folder::DraftOf(path);
  ASSIGN_OR_RETURN(const Extent draft, CreateDraft(name));
  absl::Status status = Fill(draft, "", bytes);
  if (status.ok()) status = folder_.Publish(name, path);
  if (!status.ok()) unlink(name.c_str());
  return status;
}

absl::StatusOr<bool> DividedDraft::AwaitPart(int part, absl::Time begins_by) const {
  const std::string& path = parts_[part].path;
  std::optional<uint64_t> size;
  for (absl::Time until = begins_by;; absl::SleepFor(absl::Milliseconds(20))) {
    RETURN_IF_ERROR(proceed_());
    const std::optional<uint64_t> before = std::exchange(size, folder_.DraftSize(path));
    if (access(path.c_str(), F_OK) == 0) return true;
    if (size > before) until = SteadyNow() + protocol::Writing::kStalledAfter;
    if (SteadyNow() >= until) return false;
  }
}

}  // namespace stayline::checkpoint
