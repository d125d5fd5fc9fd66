#include "manager/auditor.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "device/checksum.h"
#include "device/memory.h"

namespace stayline {
namespace {

// Less than this says nothing of the rate, and is not worth finding the buffers for.
constexpr uint64_t kLeastWindow = 64 << 10;

using Replicated = std::vector<heal::StateCapture::Entry>;

uint64_t BytesIn(const Replicated& state) {
  uint64_t bytes = 0;
  for (const auto& [piece, entry] : state) bytes += entry->buffer.bytes();
  return bytes;
}

absl::StatusOr<std::vector<uint64_t>> Gather(Communicator& members, std::vector<uint64_t> own) {
  std::vector<uint64_t> all(own.size() * members.roster().size());
  RETURN_IF_ERROR(members.Submit(Operation::AllGather(Buffer::Of(own), Buffer::Of(all))).Wait());
  return all;
}

// Who has which value at `index` of each member's part of `all`. Empty if all agree.
std::string WhoHoldsWhat(const std::vector<std::string>& members, const std::vector<uint64_t>& all,
                         size_t index) {
  std::map<uint64_t, std::vector<std::string>> holders;
  for (size_t rank = 0; rank < members.size(); ++rank) {
    holders[all[(rank * (all.size() / members.size())) + index]].push_back(members[rank]);
  }
  if (holders.size() == 1) return "";
  std::vector<std::string> groups;
  for (const auto& [hash, names] : holders) groups.push_back(JoinNames(names));
  std::ranges::sort(groups);
  return absl::StrCat("one value on ", absl::StrJoin(groups, ", another on "));
}

uint64_t HashValue(const std::string& name, const std::string& value) {
  return Hash(BytesOf(value), Hash(BytesOf(name)));
}

}  // namespace

uint64_t AuditBudget::Earn(absl::Duration step_time) {
  const double income = kShare * absl::ToDoubleSeconds(step_time);
  // What goes unused, as while another member cannot afford it, is not saved up for a long stall.
  credit_ = std::min(credit_ + income, 2 * income);
  if (first_steps_left_ > 0) --first_steps_left_;
  if (first_steps_left_ > 0 && state_bytes_ <= kSmallStateBytes) {
    credit_ = 0;
    return kSmallStateBytes;
  }
  if (credit_ <= 0) return 0;
  // Where finding the buffers is dear, windows are larger and rarer.
  const double seconds = std::max(credit_ - overhead_, overhead_);
  return std::max(static_cast<uint64_t>(seconds * bytes_per_second_), kLeastWindow);
}

void AuditBudget::Spend(absl::Duration overhead, absl::Duration hashing, uint64_t bytes) {
  overhead_ = absl::ToDoubleSeconds(overhead);
  const double seconds = absl::ToDoubleSeconds(hashing);
  credit_ -= overhead_ + seconds;
  if (bytes >= kLeastWindow && seconds > 0) {
    bytes_per_second_ = static_cast<double>(bytes) / seconds;
  }
}

uint32_t Auditor::AffordableKib() {
  const uint64_t bytes = budget_.Earn(SteadyNow() - begun_at_);
  return static_cast<uint32_t>(std::min<uint64_t>(bytes >> 10, UINT32_MAX));
}

uint64_t Auditor::HashValues() const {
  uint64_t digest = 0;
  for (const auto& [name, value] : values_) digest ^= HashValue(name, value);
  return digest;
}

absl::StatusOr<uint64_t> Auditor::HashWindow(const protocol::AuditWindow& window) {
  uint64_t digest = HashValues();
  const absl::Time start = SteadyNow();
  absl::Duration hashing;
  uint64_t size = 0;
  {
    // Letting go of the buffers is part of the overhead.
    const absl::Cleanup let_go = [this] { capture_.Reset(); };
    ASSIGN_OR_RETURN(const Replicated state, capture_.Replicated());
    const uint64_t state_bytes = BytesIn(state);
    budget_.set_state_bytes(state_bytes);
    const absl::Time found = SteadyNow();
    size = std::min<uint64_t>(window.size, state_bytes);
    uint64_t skip = size == 0 ? 0 : window.offset % state_bytes;
    std::vector<Buffer> parts;
    for (uint64_t left = size, i = 0; left > 0; ++i) {
      const Buffer whole = AsBytes(state[i % state.size()].buffer->buffer);
      const Buffer part = Stretch(whole, skip, left);
      if (part.count > 0) parts.push_back(part);
      skip -= std::min<uint64_t>(skip, whole.count);
      left -= part.count;
    }
    ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, Checksums(parts));
    digest = Hash(std::as_bytes(std::span(checksums)), digest);
    hashing = SteadyNow() - found;
  }
  budget_.Spend(SteadyNow() - start - hashing, hashing, size);
  return digest;
}

absl::StatusOr<uint64_t> Auditor::HashWhole() {
  entries_.clear();
  for (const auto& [name, value] : values_) {
    entries_.push_back({absl::StrCat("'", Printable(name), "'"), HashValue(name, value),
                        absl::StrCat(" (here ", Printable(value, kMaxNameBytes), ")")});
  }
  ASSIGN_OR_RETURN(const Replicated state, capture_.Replicated());
  budget_.set_state_bytes(BytesIn(state));
  std::vector<Buffer> buffers;
  for (const auto& [piece, entry] : state) buffers.push_back(entry->buffer);
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, Checksums(buffers));
  auto checksum = checksums.begin();
  for (const auto& [piece, entry] : state) {
    const std::string of_piece = entry->name == piece->name ? "" : " of '" + piece->name + "'";
    const uint64_t hash = Hash(BytesOf(entry->name), *checksum++);
    entries_.push_back({absl::StrCat("'", Printable(entry->name), "'", of_piece), hash});
  }
  uint64_t digest = 0;
  for (const Entry& entry : entries_) digest = Hash(BytesOf(entry.hash), digest);
  return digest;
}

absl::Status Auditor::Compare(Communicator& members) const {
  const std::vector<std::string>& names = members.roster().names();
  ASSIGN_OR_RETURN(const std::vector<uint64_t> counts, Gather(members, {entries_.size()}));
  // If some have more buffers than others, the first that is out of place shows as a difference.
  std::vector<uint64_t> own(std::ranges::max(counts));
  std::ranges::transform(entries_, own.begin(), &Entry::hash);
  ASSIGN_OR_RETURN(const std::vector<uint64_t> hashes, Gather(members, own));
  std::string first;
  int others = 0;
  for (size_t i = 0; i < own.size(); ++i) {
    const std::string holders = WhoHoldsWhat(names, hashes, i);
    if (holders.empty()) continue;
    if (!first.empty()) {
      ++others;
    } else if (i < entries_.size()) {
      first = absl::StrCat(entries_[i].name, " has ", holders, entries_[i].remark);
    } else {
      first = "a buffer that is missing here has " + holders;
    }
  }
  if (first.empty()) return absl::OkStatus();
  return Error(kRanksDisagree, first,
               others > 0 ? absl::StrCat(", and ", others, " more differ after it") : "");
}

}  // namespace stayline
