// What is asked of a job with a list of lighthouses, once it has got over the Nemesis's faults.

#ifndef STAYLINE_TESTS_SIMULATION_STANDBY_H_
#define STAYLINE_TESTS_SIMULATION_STANDBY_H_

#include "tests/simulation/world.h"

namespace stayline::simulation {

// Cuts some replicas off from some lighthouses for `span`, one way or both.
void Partition(World& world, Millis span);

// All replicas have to be at one lighthouse soon, now that nothing is in their way.
void CheckThatAllMeet(World& world);

// Each begins with a steady job, and throws Violation.
void CutOneOff(World& world);
void SplitTheJob(World& world);
void LoseTheLighthouse(World& world);

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_STANDBY_H_
