#include "protocol/checks.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::protocol {
namespace {

// The first line in which two values of a setting differ, from each.
std::pair<std::string, std::string> FirstDifference(const std::string& own,
                                                    const std::string& theirs) {
  const std::vector<absl::string_view> left = absl::StrSplit(own, '\n');
  const std::vector<absl::string_view> right = absl::StrSplit(theirs, '\n');
  const auto [here, there] = std::ranges::mismatch(left, right);
  const auto quote = [](auto line, auto end) -> std::string {
    if (line == end) return "nothing more";
    return absl::StrCat("'", Printable(*line, 2 * kMaxNameBytes), "'");
  };
  return {quote(here, left.end()), quote(there, right.end())};
}

}  // namespace

absl::Status CheckHello(const Hello& hello) {
  RETURN_IF_ERROR(CheckWireVersion("the replica", hello.protocol_version));
  RETURN_IF_ERROR(CheckName("job's name", hello.job));
  RETURN_IF_ERROR(CheckName("replica's name", hello.replica.text));
  if (!hello.run_id.empty()) RETURN_IF_ERROR(CheckName("run id", hello.run_id));
  if (hello.min_replicas < 1 || hello.min_replicas > kMaxReplicas) {
    return Error(kBadArgument, "min_replicas is ", hello.min_replicas, "; it must be from 1 to ",
                 kMaxReplicas);
  }
  if (hello.max_replicas != 0 &&
      (hello.max_replicas < hello.min_replicas || hello.max_replicas > kMaxReplicas)) {
    return Error(kBadArgument, "max_replicas is ", hello.max_replicas,
                 "; it must be from min_replicas, which is ", hello.min_replicas, ", to ",
                 kMaxReplicas);
  }
  if (hello.shard_count > kMaxShards) {
    return Error(kBadArgument, "the replica has ", hello.shard_count, " shards; the limit is ",
                 kMaxShards);
  }
  if (hello.shard < 0 || hello.shard >= hello.shard_count) {
    return Error(kBadArgument, "there is no shard ", hello.shard, " of ", hello.shard_count);
  }
  if (std::ssize(hello.members) > kMaxReplicas ||
      hello.rendezvous.value_or("").size() > kMaxHandleBytes) {
    return Error(kBadArgument, "the hello is larger than any that a replica sends");
  }
  return absl::OkStatus();
}

absl::Status CheckSize(const Layout& layout) {
  constexpr size_t kFraming = 16;
  size_t bytes = kFraming;
  for (const auto* part : {&layout.signatures, &layout.settings}) {
    for (const auto& [name, text] : *part) bytes += kFraming + name.size() + text.size();
  }
  if (bytes <= kMaxMessageBytes) return absl::OkStatus();
  return Error(kBadArgument, "the settings, and the names and signatures of the state, take ",
               bytes, " bytes; the limit is ", kMaxMessageBytes);
}

absl::Status CheckReady(const Ready& ready, const Hello& hello) {
  if (std::ssize(ready.shards) != hello.shard_count) {
    return Error(kBadArgument, "it has ", hello.shard_count, " shards, and sent the handles of ",
                 ready.shards.size());
  }
  for (const auto& [group, vote, heal, liveness] : ready.shards) {
    if (std::max({group.size(), vote.size(), heal.size(), liveness.size()}) > kMaxHandleBytes) {
      return Error(kBadArgument, "a handle exceeds the limit of ", kMaxHandleBytes, " bytes");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckShardCount(const Hello& own, const Hello& theirs) {
  if (own.shard_count == theirs.shard_count) return absl::OkStatus();
  return Error(kRanksDisagree, "the number of shards is ", own.shard_count, " on ",
               own.replica.text, ", and ", theirs.shard_count, " on ", theirs.replica.text);
}

absl::Status CheckLayout(const Layout& own, const Layout& theirs, const ReplicaName& peer) {
  // First, for they say more than signatures do.
  for (const auto& [name, value] : theirs.settings) {
    const auto found = own.settings.find(name);
    if (found == own.settings.end() || found->second == value) continue;
    const auto [here, there] = FirstDifference(found->second, value);
    return Error(kRanksDisagree, "this replica's settings differ from the job's: ", Printable(name),
                 " has ", here, " here, and ", there, " on ", peer.text);
  }
  const auto differs = [](const auto&... pieces) {
    return Error(kRanksDisagree, "this replica's state differs from the job's: ", pieces...);
  };
  for (const auto& [name, signature] : theirs.signatures) {
    const auto found = own.signatures.find(name);
    if (found == own.signatures.end()) {
      return differs(peer.text, " has '", name, "', which is not registered here");
    }
    if (found->second != signature) {
      return differs("'", name, "' is ", found->second, " here, and ", signature, " on ",
                     peer.text);
    }
  }
  for (const auto& [name, signature] : own.signatures) {
    if (!theirs.signatures.contains(name)) {
      return differs("'", name, "' is registered here, but not on ", peer.text);
    }
  }
  return absl::OkStatus();
}

}  // namespace stayline::protocol
