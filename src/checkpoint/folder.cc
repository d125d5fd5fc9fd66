#include "checkpoint/folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "base/fd.h"
#include "base/random.h"
#include "base/status.h"
#include "checkpoint/layout.h"
#include "protocol/messages.h"

namespace stayline::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDraft = ".draft-";

// From "step-STEP-COUNTER-NONCE.anything".
std::optional<Version> VersionIn(const std::string& name) {
  const std::vector<absl::string_view> parts = absl::StrSplit(name, absl::ByAnyChar("-."));
  int64_t step = 0;
  QuorumId id;
  if (parts.size() > 4 && absl::SimpleAtoi(parts[1], &step) &&
      absl::SimpleAtoi(parts[2], &id.counter) && absl::SimpleHexAtoi(parts[3], &id.nonce)) {
    return Version{Step(step), id};
  }
  return std::nullopt;
}

}  // namespace

absl::Status Folder::Prepare() const {
  std::error_code error;
  fs::create_directories(path_, error);
  if (!error && access(path_.c_str(), R_OK | W_OK | X_OK) == 0) return absl::OkStatus();
  return Error(kBadArgument, "cannot keep checkpoints in ", path_.native(), ": ",
               std::generic_category().message(error ? error.value() : errno),
               "; name a folder that can be written to");
}

std::string Folder::PathOf(const Version& version) const {
  return path_ / absl::StrFormat("step-%010d-%s.shard-%d.ckpt", version.step.value(),
                                 ToString(version.committed_by), owner_.shard);
}

std::string Folder::DraftOf(const std::string& path) { return path + kDraft + RandomHex(4); }

std::optional<uint64_t> Folder::DraftSize(const std::string& path) const {
  std::optional<uint64_t> size;
  for (const Entry& entry : Scan().value_or(std::vector<Entry>())) {
    if (!absl::StartsWith(entry.path.native(), path + kDraft)) continue;
    std::error_code error;
    const uint64_t bytes = fs::file_size(entry.path, error);
    size = size.value_or(0) + (error ? 0 : bytes);
  }
  return size;
}

absl::StatusOr<std::vector<Folder::Entry>> Folder::Scan() const {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(path_, error), end; file != end; file.increment(error)) {
    const std::optional<Version> version = VersionIn(file->path().filename());
    if (!version.has_value()) continue;
    absl::string_view rest = file->path().native();
    if (!absl::ConsumePrefix(&rest, PathOf(*version))) continue;
    if (rest.empty()) {
      entries.push_back({*version, *file, Entry::Kind::kFile});
    } else if (absl::StartsWith(rest, kDraft) || absl::StartsWith(rest, kPart)) {
      const bool draft = absl::StrContains(rest, kDraft);
      entries.push_back({*version, *file, draft ? Entry::Kind::kDraft : Entry::Kind::kPart});
    }
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR) {
    return ErrnoError("cannot list " + path_.native(), error.value());
  }
  std::ranges::sort(entries, std::greater(), &Entry::version);
  return entries;
}

absl::StatusOr<std::vector<Version>> Folder::List() const {
  ASSIGN_OR_RETURN(const std::vector<Entry> entries, Scan());
  std::vector<Version> versions;
  for (const Entry& entry : entries) {
    if (entry.kind == Entry::Kind::kFile) versions.push_back(entry.version);
  }
  return versions;
}

absl::Status Folder::Publish(const std::string& draft, const std::string& path) const {
  const Fd folder(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid() || rename(draft.c_str(), path.c_str()) != 0) {
    return ErrnoError("cannot rename it", errno);
  }
  // Some file systems have no need of this, and refuse it.
  if (fsync(folder.get()) != 0 && errno != EINVAL) return ErrnoError("cannot write", errno);
  return absl::OkStatus();
}

// The drafts go first, or a writer that is only slow could still publish a file that lacks a part.
void Folder::RemoveDrafts(const Version& latest) const {
  const std::vector<Entry> entries = Scan().value_or(std::vector<Entry>());
  for (const Entry& entry : entries) {
    if (entry.version < latest && entry.kind == Entry::Kind::kDraft) unlink(entry.path.c_str());
  }
  for (const Entry& entry : entries) {
    if (entry.version < latest && entry.kind == Entry::Kind::kPart) RemoveIfOrphan(entry);
  }
}

void Folder::RemoveParts(const Version& version) const {
  for (const Entry& entry : Scan().value_or(std::vector<Entry>())) {
    if (entry.version == version && entry.kind == Entry::Kind::kPart) RemoveIfOrphan(entry);
  }
}

void Folder::RemoveIfOrphan(const Entry& part) const {
  if (access(PathOf(part.version).c_str(), F_OK) != 0 && errno == ENOENT) unlink(part.path.c_str());
}

void Folder::RemoveBefore(const Version& oldest) const {
  const int shards = RemoveOwnBefore(oldest);
  for (int shard = owner_.shard_count; owner_.shard == 0 && shard < shards; ++shard) {
    Folder(path_, {owner_.job, shard}).RemoveOwnBefore(oldest);
  }
}

int Folder::RemoveOwnBefore(const Version& oldest) const {
  int shards = 0;
  for (const Version& version : List().value_or(std::vector<Version>())) {
    if (version >= oldest) continue;
    const absl::StatusOr<Reader> file = Reader::Open(PathOf(version));
    if (!file.ok() || file->owner().job != owner_.job) continue;
    shards = std::max(shards, std::min(file->owner().shard_count, protocol::kMaxShards));
    unlink(PathOf(version).c_str());
  }
  RemoveDrafts(oldest);
  return shards;
}

bool IsSameFolder(const fs::path& one, const fs::path& other) {
  std::error_code error;
  return fs::equivalent(one, other, error);
}

void RemoveFolder(const fs::path& path) {
  std::error_code error;
  for (fs::directory_iterator file(path, error), end; file != end; file.increment(error)) {
    const std::string name = file->path().filename();
    if (VersionIn(name).has_value() && absl::StrContains(name, ".ckpt"))
      unlink(file->path().c_str());
  }
  rmdir(path.c_str());
}

}  // namespace stayline::checkpoint
