// How a replica hands its state over and departs, as step_loop_ending.cc has it.

#include "stayline/errors.h"
#include "tests/simulation/replica.h"

namespace stayline::simulation {

void Replica::HandOver(Ending ending) {
  ending_ = ending;
  const bool saves = ending == Ending::kFinishes
                         ? world_.scenario.checkpoints && rules_.dismissal().ok()
                         : rules_.must_save();
  if (!saves) return End();
  Tell(rules_.HandOver(ending == Ending::kFinishes));
  heard_at_ = scheduler_.now();
  Enter(Phase::kHandingOver);
}

void Replica::AwaitTurn() {
  const bool answered = !rules_.awaits_handover();
  if (!answered && stream_ != nullptr && scheduler_.now() < heard_at_ + kHeartbeatTimeout) return;
  if (rules_.released_by().has_value()) {
    world_.Reach(rules_.released_by()->text.empty() ? "a quorum carries a leaver's state on"
                                                    : "another replica has saved for a leaver");
  }
  if (rules_.released_by().has_value() || !rules_.dismissal().ok()) return End();
  if (!rules_.chosen()) world_.Reach("a replica saves with no word from a lighthouse");
  if (!intent_.read_only()) return Enter(Phase::kSaving, scheduler_.Between(1, 150));
  world_.Reach("a read-only step is taken alone");
  Tell(rules_.OnSave(false));
  rules_.EnterAlone(intent_, scheduler_.Nonce());
  Enter(Phase::kAsking);
}

void Replica::Write() {
  const bool done = !scheduler_.Chance(world_.odds.full_disk);
  if (done) Save();
  Tell(rules_.OnSave(done));
  world_.Reach(done ? "a replica saves before it goes" : "a last save fails");
  done ? End() : HandOver(ending_);
}

void Replica::End() {
  if (ending_ == Ending::kWaitsOn) return Enter(Phase::kBetween, 1);
  if (ending_ == Ending::kFinishes) {
    if (world_.scenario.checkpoints) world_.checker.OnFinish(rules_.version()->step);
    world_.Reach("the job finishes");
    world_.finished = true;
  }
  Depart(ending_ == Ending::kFinishes);
}

void Replica::Save() {
  const Step step = rules_.version()->step;
  if (!world_.checkpoint || world_.checkpoint->first < step) world_.checkpoint = {step, model_};
  world_.checker.OnSaved(step);
}

void Replica::Depart(bool finished) {
  scheduler_.Trace(name_.text, " departs");
  rules_.ExitQuorum("");
  if (rules_.dismissal().ok()) {
    Tell(rules_.MakeHeartbeat());
    Tell(rules_.Depart(finished));
  }
  world_.finished |= rules_.dismissal().code() == kJobFinished;
  if (world_.scenario.checkpoints && !world_.finished && !in_doubt_ &&
      rules_.version().has_value()) {
    world_.checker.OnDeparture(this, rules_.version()->step);
  }
  phase_ = Phase::kEnded;
}

}  // namespace stayline::simulation
