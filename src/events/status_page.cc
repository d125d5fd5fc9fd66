#include "events/status_page.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "base/status.h"

namespace stayline {
namespace {

// Each shard locks the byte of its number. The kernel then knows the process for as long as that
// lives, and its forks do not count.
struct flock LockOf(off_t first, off_t count) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = first, .l_len = count};
}

void FindHolders(int fd, off_t begin, off_t end, std::vector<pid_t>& holders) {
  struct flock lock = LockOf(begin, end - begin);
  if (begin >= end || fcntl(fd, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return;
  if (lock.l_pid > 0) holders.push_back(lock.l_pid);
  FindHolders(fd, begin, lock.l_start, holders);
  if (lock.l_len > 0) FindHolders(fd, lock.l_start + lock.l_len, end, holders);
}

}  // namespace

StatusPage::StatusPage(Fd file, SharedMemory memory) : file_(std::move(file)) {
  auto* facts = reinterpret_cast<Facts*>(memory.bytes().data());
  facts_ = {std::make_shared<SharedMemory>(std::move(memory)), facts};
}

absl::StatusOr<StatusPage> StatusPage::Create() {
  ASSIGN_OR_RETURN(Fd file, SharedMemory::Allocate(sizeof(Facts), "stayline-status"));
  ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Map(file, sizeof(Facts)));
  return StatusPage(std::move(file), std::move(memory));
}

absl::StatusOr<StatusPage> StatusPage::Attach(const std::string& path, int shard) {
  // Never closed, for that would release the lock while the program goes on after its Manager.
  static const Fd* const file = new Fd(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file->valid()) return Error(kPeerLost, "cannot open ", path);
  struct flock lock = LockOf(shard, 1);
  fcntl(file->get(), F_SETLK, &lock);
  ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Map(*file, sizeof(Facts)));
  return StatusPage(Fd(), std::move(memory));
}

void StatusPage::SetSaved(int64_t step, const std::string& folder) const {
  Facts& facts = *operator->();
  facts.saved_in.at(folder.copy(facts.saved_in.data(), facts.saved_in.size() - 1)) = '\0';
  facts.saved_step = step;
}

std::string StatusPage::saved_in() const {
  const auto& folder = (*this)->saved_in;
  return {folder.data(), strnlen(folder.data(), folder.size())};
}

// A path, unlike an inherited descriptor, survives a wrapper script that closes those.
std::string StatusPage::path() const {
  return absl::StrCat("/proc/", getpid(), "/fd/", file_.get());
}

std::vector<pid_t> StatusPage::Processes() const {
  std::vector<pid_t> holders;
  FindHolders(file_.get(), 0, INT_MAX, holders);
  return holders;
}

}  // namespace stayline
