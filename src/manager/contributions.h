// The all-reduces of an open step that can be done again in another quorum, and how far they are.
//
// An output may lie where the inputs of earlier contributions do, so that a program needs no second
// copy of its gradients. It is written only once those have finished here. So at any failure each
// contribution has either its result or its input, and the results are a prefix. The member with
// the longest can give the others what they lack, and all have the inputs of the rest.

#ifndef STAYLINE_MANAGER_CONTRIBUTIONS_H_
#define STAYLINE_MANAGER_CONTRIBUTIONS_H_

#include <optional>
#include <vector>

#include "stayline/operation.h"
#include "stayline/work.h"

namespace stayline {

// What an operation is to its step.
struct OperationRole {
  bool weigh_by_samples = false;
  bool gradient = false;  // It is an all-reduce whose result must be finite.
};

// For OpenStep, under its lock.
class Contributions {
 public:
  struct Entry {
    Operation operation;
    OperationRole role;
    size_t after = 0;  // How many must have finished before it is sent.
    std::optional<Work> work = {};
  };

  void Add(Operation operation, OperationRole role);
  size_t size() const { return entries_.size(); }
  const Entry& operator[](size_t index) const { return entries_[index]; }

  bool all_sent() const { return sent_ >= entries_.size(); }
  // If the next has to wait: the Work that it waits for first. Once that has succeeded, Finish.
  std::optional<Work> Obstacle() const;
  void Finish() { ++finished_; }
  // Counts the next as sent, and returns its index.
  size_t Send();
  void SetWork(size_t index, const Work& work) { entries_[index].work = work; }
  std::vector<Work> Works() const;

  // Those that are known to have their results. There may be more.
  size_t finished() const { return finished_; }
  // An input of one of those is gone.
  bool overwritten() const { return overwritten_; }
  // So is one whose result has not come.
  bool spoilt() const { return spoilt_; }
  // The result of the next that has not finished is about to come from another member.
  void Overwrite() { overwritten_ = true; }

  // For a new quorum: all are to be sent again.
  void Rewind();
  // The program is going to make all again, of which the first `finished` need not be sent.
  Contributions Restart(size_t finished);

 private:
  std::vector<Entry> entries_;
  size_t sent_ = 0;
  size_t finished_ = 0;
  bool overwritten_ = false;
  bool spoilt_ = false;
};

// Whether two buffers have memory in common.
bool Overlap(const Buffer& one, const Buffer& other);

}  // namespace stayline

#endif  // STAYLINE_MANAGER_CONTRIBUTIONS_H_
