// The stacks of all threads, for the log of a process that is about to be ended because it hangs.
// Any thread may call these functions, though not from a signal handler.

#ifndef STAYLINE_BASE_STACKS_H_
#define STAYLINE_BASE_STACKS_H_

#include <optional>

namespace stayline {

// Writes each thread's id, name and native stack straight to standard error, whatever the log's
// level or sink. It returns within 2 s, even if a thread does not answer or nobody reads the
// output.
//
// It interrupts each thread with an unused real-time signal, so a `sleep` or `poll` of the
// program's may return early. That signal and a little memory are never given back.
void LogAllStacks();

// Has LogAllStacks begin by calling `hook`, with which an interpreter writes its own stacks. It
// runs on a new thread, and must not wait for any other.
void SetInterpreterStacksHook(void (*hook)());

// The highest real-time signal that is neither handled nor ignored.
std::optional<int> FindUnusedSignal();

}  // namespace stayline

#endif  // STAYLINE_BASE_STACKS_H_
