// G9 in the rules: who saves when replicas go. And who leads, with which checkpoint settings.

#include "tests/support/matchers.h"
#include "tests/support/story.h"

namespace stayline::test {
namespace {

const protocol::Hello kSaves = {.job = "job", .auto_saves = true};

class Handover : public Story {
 protected:
  void Leave(const std::string& replicas) {
    for (const char letter : replicas) Send(letter, Rules(letter).RequestLeave());
    for (const char letter : replicas) {
      Rules(letter).ExitQuorum("it leaves");
      ASSERT_TRUE(Rules(letter).must_save());
      Send(letter, Rules(letter).HandOver(false));
    }
  }

  // A letter for each: 'S' if it is to save, 'r' if it is released, '.' if it waits.
  std::string Answers(const std::string& replicas) {
    std::string answers;
    for (const char letter : replicas) {
      const protocol::MemberRules& rules = Rules(letter);
      const char answered = rules.chosen() ? 'S' : 'r';
      answers += rules.awaits_handover() ? '.' : answered;
    }
    return answers;
  }

  char Leader(char as_seen_by) {
    const protocol::Quorum& quorum = *Rules(as_seen_by).slot()->quorum;
    return quorum.members[quorum.leader].name.text[0];
  }
};

TEST_F(Handover, IsNeedlessIfTheLastVoteShowedThatEnoughStay) {
  Train("abc", 3, {.job = "job", .min_replicas = 2, .auto_saves = true});
  ASSERT_OK(Dismiss("a"));
  Commit("abc");
  EXPECT_FALSE(Rules('a').must_save());
  Depart('a', false);
  Ask("bc");
  ASSERT_OK(Dismiss("c"));
  Commit("bc");
  Commit("bc", {}, {.kind = protocol::StepKind::kAudit});
  EXPECT_TRUE(Rules('c').must_save()) << "b alone cannot train";
}

TEST_F(Handover, HasOneSaveAtATimeAndKeepsTheRestUntilOneSucceeds) {
  Train("abcd", 3, kSaves);
  Leave("abcd");
  EXPECT_EQ(Answers("abcd"), "S...");
  Kill("a");
  EXPECT_EQ(Answers("bcd"), "S..");
  Send('b', Rules('b').OnSave(false));
  Send('b', Rules('b').HandOver(false));
  EXPECT_EQ(Answers("bcd"), ".S.");
  Send('c', Rules('c').OnSave(true));
  EXPECT_EQ(Answers("bd"), "rr");
}

TEST_F(Handover, PassesOverASaverThatWritesNothing) {
  Train("ab", 3, kSaves);
  Leave("ab");
  Rules('a').NoteProgress();
  Wait(settings_.join_timeout / 2);
  Rules('a').NoteProgress();
  Wait(settings_.join_timeout * 3 / 4);
  EXPECT_EQ(Answers("ab"), "S.");
  Wait(settings_.join_timeout / 2);
  EXPECT_EQ(Answers("b"), "S");
}

TEST_F(Handover, ReleasesOnlyOnceAQuorumHasGoneOn) {
  Train("ab", 3, kSaves);
  Leave("a");
  EXPECT_EQ(Answers("a"), ".");
  Ask("b");
  EXPECT_EQ(Answers("a"), "r");
}

TEST_F(Handover, DoesNotTrustAPeerThatHasFrozen) {
  Train("ab", 3, kSaves);
  Freeze("b");
  Leave("a");
  Wait(settings_.heartbeat_timeout);
  EXPECT_EQ(Answers("a"), "S");
}

TEST_F(Handover, DoesNotCountOnAnEarlierRunsSave) {
  Train("a", 9, kSaves);
  Leave("a");
  Send('a', Rules('a').OnSave(true));
  Depart('a', false);
  Train("b", 3, kSaves);
  Leave("b");
  EXPECT_EQ(Answers("b"), "S");
}

TEST_F(Handover, IsLeftToEachHolderByALighthouseThatRefusesThem) {
  Train("a", 3, kSaves);
  Rules('a').OnMessage(protocol::Welcome{.protocol_version = 1});
  EXPECT_FALSE(Rules('a').dismissal().ok());
  EXPECT_TRUE(Rules('a').must_save());
}

TEST_F(Handover, AtTheFinishGoesToTheLeaderFirstWhoeverAsksFirst) {
  Train("abc", 3, kSaves);
  for (const char letter : {'c', 'b', 'a'}) Send(letter, Rules(letter).HandOver(true));
  EXPECT_EQ(Answers("abc"), "S..");
}

TEST_F(Handover, TheLeaderStaysSoThroughJoinsAndANewLighthouse) {
  Train("ab", 3);
  Kill("a");
  Ask("b");
  Commit("b");
  Start("a");
  Ask("ab");
  Commit("ab");
  Ask("ab");
  EXPECT_EQ(QuorumOf('a'), "ab");
  EXPECT_EQ(Leader('a'), 'b');
  StartLighthouse();
  Connect("ab");
  Ask("ab");
  Wait(settings_.heartbeat_timeout);
  EXPECT_EQ(Leader('a'), 'b');
}

TEST_F(Handover, CheckpointSettingsSpreadToThoseThatHaveNoneAndOutliveTheirSource) {
  Start("abc");
  Rules('b').SetCheckpoints({.folder = "/saved", .steps = 7, .keep = 5});
  Rules('c').SetCheckpoints({.folder = "/mounted/elsewhere"});
  Ask("abc");
  Wait(settings_.heartbeat_timeout);
  Commit("abc");
  EXPECT_EQ(Rules('c').checkpoints().folder, "/mounted/elsewhere");
  Kill("bc");
  Start("d");
  Ask("da");
  EXPECT_EQ(Rules('d').checkpoints().folder, "/saved");
  EXPECT_EQ(Rules('d').checkpoints().steps, 7);
  EXPECT_EQ(Rules('d').checkpoints().keep, 5);
}

}  // namespace
}  // namespace stayline::test
