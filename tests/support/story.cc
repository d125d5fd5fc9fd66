#include "tests/support/story.h"

#include "absl/strings/ascii.h"

namespace stayline::test {
namespace {

std::vector<ReplicaName> Names(const std::string& letters) {
  std::vector<ReplicaName> names;
  for (const char letter : letters) names.push_back({{letter}});
  return names;
}

}  // namespace

void Story::StartLighthouse() {
  lighthouse_.emplace(settings_, [this] { return ++serial_; }, now_);
  for (auto& [letter, process] : processes_) {
    process.session.reset();
    process.rules->OnDisconnected();
  }
}

void Story::Wait(absl::Duration duration) {
  for (const absl::Time end = now_ + duration; now_ < end;) {
    now_ += lighthouse::Rules::kTick;
    for (auto& [letter, process] : processes_) {
      protocol::Heartbeat heartbeat = process.rules->MakeHeartbeat();
      if (process.pace.has_value()) process.pace->span += lighthouse::Rules::kTick;
      heartbeat.pace = process.pace;
      Send(letter, heartbeat);
    }
    Apply(lighthouse_->OnTick(now_));
  }
}

void Story::Start(const std::string& replicas, const protocol::Hello& hello,
                  const protocol::Layout& layout) {
  for (const char letter : replicas) {
    protocol::Hello own = hello;
    if (own.replica.text.empty()) own.replica.text = letter;
    own.incarnation = ++serial_;
    // Earlier letters draw greater nonces, so a job starts from the state of its first.
    own.standing.version = hello.standing.version.value_or(
        Version{.committed_by = {.nonce = static_cast<uint64_t>('z' - letter)}});
    processes_[letter] = {.rules = std::make_unique<protocol::MemberRules>(own)};
    Rules(letter).Describe(layout, std::vector<protocol::Handles>(own.shard_count));
    Connect({letter});
  }
}

void Story::Connect(const std::string& replicas) {
  for (const char letter : replicas) {
    const lighthouse::SessionId session(++serial_);
    processes_.at(letter).session = session;
    lighthouse_->OnConnect(session, now_);
    for (const protocol::Upward& message : Rules(letter).OnConnected()) Send(letter, message);
  }
}

void Story::Kill(const std::string& replicas) {
  for (const char letter : replicas) {
    const Process dead = std::move(processes_.extract(letter).mapped());
    if (dead.session.has_value()) Apply(lighthouse_->OnDisconnect(*dead.session, now_));
  }
}

void Story::Freeze(const std::string& replicas) {
  for (const char letter : replicas) processes_.at(letter).frozen = true;
}

void Story::Thaw(const std::string& replicas) {
  for (const char letter : replicas) {
    processes_.at(letter).frozen = false;
    if (!processes_.at(letter).session.has_value()) Connect({letter});
  }
}

void Story::SetPace(const std::string& replicas, const protocol::Pace& pace) {
  for (const char letter : replicas) processes_.at(letter).pace = pace;
}

void Story::Ask(const std::string& replicas, const protocol::Intent& intent) {
  for (const char letter : replicas) {
    Rules(letter).ExitQuorum("the story says so");
    Send(letter, Rules(letter).Ask(intent));
  }
}

void Story::Fail(char replica, const std::string& unreachable, const std::string& late) {
  Rules(replica).ExitQuorum("it failed", protocol::FailureReport{Rules(replica).slot()->quorum->id,
                                                                 Names(unreachable), Names(late)});
  Ask({replica});
}

absl::Status Story::Dismiss(const std::string& replicas, protocol::DismissRequest request) {
  request.job = "job";
  request.replicas = Names(replicas);
  const auto [told, effects] = lighthouse_->OnDismiss(request, now_);
  Apply(effects);
  return told.status();
}

void Story::Commit(const std::string& replicas, const std::optional<std::string>& reached,
                   const protocol::Intent& intent) {
  std::vector<protocol::Ballot> ballots;
  for (const char letter : replicas) {
    protocol::MemberRules& rules = Rules(letter);
    ASSERT_EQ(absl::AsciiStrToLower(QuorumOf(letter)), replicas) << log_;
    if (!rules.slot()->self().holds && rules.version() < rules.slot()->quorum->version) {
      rules.Healed();
    }
    ballots.push_back(rules.Vote(intent, {.samples = 1, .scope = protocol::AuditScope::kWhole}));
  }
  for (const char letter : reached.value_or(replicas)) {
    const protocol::Verdict verdict = Rules(letter).OnBallots(ballots);
    ASSERT_TRUE(verdict.outcome.committed) << verdict.outcome.reason;
    if (verdict.quorum_ends) Rules(letter).ExitQuorum("");
  }
}

void Story::Depart(char replica, bool finished) {
  Rules(replica).ExitQuorum("");
  Send(replica, Rules(replica).Depart(finished));
}

void Story::Send(char replica, const protocol::Upward& message) {
  const Process& process = processes_.at(replica);
  if (process.frozen || !process.session.has_value()) return;
  Apply(lighthouse_->OnMessage(*process.session, message, now_));
}

void Story::Train(const std::string& replicas, int steps, const protocol::Hello& hello) {
  Start(replicas, hello);
  Ask(replicas);
  Wait(settings_.heartbeat_timeout);
  for (int i = 0; i < steps; ++i) Commit(replicas);
  Wait(settings_.heartbeat_interval());
}

std::string Story::QuorumOf(char replica) {
  const protocol::MemberRules& rules = Rules(replica);
  std::string letters;
  if (!rules.slot().has_value() || !rules.revocation().ok()) return letters;
  for (const protocol::Member& member : rules.slot()->quorum->members) {
    letters += member.holds ? member.name.text : absl::AsciiStrToUpper(member.name.text);
  }
  return letters;
}

void Story::Apply(const lighthouse::Effects& effects) {
  for (const std::string& line : effects.log) log_ += line + "\n";
  for (auto& [letter, process] : processes_) {
    for (const auto& [to, message] : effects.deliveries) {
      if (process.session != to || process.frozen) continue;
      for (const protocol::Upward& reply : process.rules->OnMessage(message)) {
        EXPECT_FALSE(std::holds_alternative<protocol::Ready>(reply))
            << letter << " turned down an offer";
      }
    }
    for (const lighthouse::SessionId session : effects.closures) {
      if (process.session == session) process.session.reset();
    }
  }
}

}  // namespace stayline::test
