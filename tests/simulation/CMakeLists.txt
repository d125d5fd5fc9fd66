add_library(simulation OBJECT
  checker.cc failover_link.cc lighthouse.cc main.cc nemesis.cc peers.cc program.cc replica.cc
  shard.cc standby.cc world.cc)
target_compile_options(simulation PRIVATE -O2)
target_link_libraries(simulation PUBLIC stayline_quorum stayline_sampler absl::flags_parse)

add_executable(simulate)
target_link_libraries(simulate PRIVATE simulation)
add_test(NAME Simulation.KeepsTheGuarantees COMMAND simulate)

# mutant(NAME [FILE OLD NEW]...) builds the simulator with copies of production files in which a
# safeguard is taken out, and requires that it then finds a violation.
function(mutant name)
  add_executable(simulate_without_${name})
  while(ARGN)
    list(POP_FRONT ARGN file old new)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
    file(READ ${PROJECT_SOURCE_DIR}/${file} original)
    string(REPLACE "${old}" "${new}" mutated "${original}")
    if(mutated STREQUAL original)
      message(FATAL_ERROR "${file} no longer has '${old}', which the mutant '${name}' removes")
    endif()
    set(copy ${CMAKE_CURRENT_BINARY_DIR}/${name}/${file})
    file(CONFIGURE OUTPUT ${copy} CONTENT "@mutated@" @ONLY)
    target_sources(simulate_without_${name} PRIVATE ${copy})
  endwhile()
  target_compile_options(simulate_without_${name} PRIVATE -w -O1)
  target_link_libraries(simulate_without_${name} PRIVATE simulation)
  add_test(NAME Simulation.CatchesTheLossOf/${name} COMMAND simulate_without_${name})
  set_tests_properties(Simulation.CatchesTheLossOf/${name}
    PROPERTIES PASS_REGULAR_EXPRESSION "violation of G([123479]|1[01]):")
endfunction()

mutant(nonce
  lighthouse/quorum/quorum_tracker.cc "context.draw_nonce()" "0")
mutant(version_check
  src/protocol/member_rules.cc "self->holds != (version_ == quorum.version)" "false"
  src/protocol/vote.cc "ballots[rank].version != ballots[0].version" "false")
mutant(assigned_ranks
  src/protocol/member_rules.cc "if (keeping()) {" "if (false) {")
mutant(making_up
  src/sampler/step_plan.cc "DealFinely(lost, cutter, takers)" "void()")
mutant(joiner_audit
  src/protocol/member_rules.cc "audit_.is_new()" "false")
mutant(finite_check
  src/protocol/vote.cc "if (!finite) CountNonFinite" "if (false) CountNonFinite")
mutant(handover
  lighthouse/quorum/handover.cc "job.quorum_runs && " "true || ")
mutant(confirmed_save
  lighthouse/quorum/handover.cc "if (done && " "if (")
mutant(audit_before_saving
  src/protocol/saving.cc "(rules_.audited() || sole_holder)" "true"
  src/protocol/member_rules.cc "std::ranges::any_of(ballots, &Ballot::saves_next)" "false")
mutant(comparing_snapshots
  src/protocol/vote.cc "vote.digest != 0 && vote.digest != digest" "false")
mutant(last_holder
  src/protocol/ending.cc "if (!whole_) return" "if (true) return")
mutant(other_shards
  src/protocol/reports.cc "whole.Merge(part)" "void()")
mutant(lost_version
  src/protocol/restoring.cc "stage == Stage::kOverwrite) rules_" "false) rules_")
mutant(sequence
  lighthouse/quorum/job.cc "ready.sequence <= replica.sequence" "false"
  src/protocol/member_rules.cc "offer.sequence != sequence_" "false")
mutant(waiting_for_the_present
  lighthouse/quorum/presence_table.cc "process.use == Use::kAnother || is_coming" "false")
mutant(moving_to_a_better_lighthouse
  src/protocol/failover.cc "times_outranked_ >= kTimesOutrankedToMove" "false")
set_tests_properties(Simulation.CatchesTheLossOf/waiting_for_the_present
  Simulation.CatchesTheLossOf/moving_to_a_better_lighthouse
  PROPERTIES PASS_REGULAR_EXPRESSION "violation of G6:")
