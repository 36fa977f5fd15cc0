// Stacks that one thread switches between. A lane is a fiber, and there is a switch for every lane
// of every wave-wide instruction, so on x86-64 it is a dozen instructions. Elsewhere it is
// swapcontext, which is correct but makes a system call.
#pragma once

#include <cstddef>
#include <span>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace qmm::sim {

// A default one stands for the thread's own stack.
class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which must never return. Whatever the fiber was
  // running is dropped without unwinding.
  void Reset(std::span<std::byte> stack, void (*entry)());

  // Suspends this fiber, which must be the running one, until something switches back.
  void SwitchTo(Fiber& next);

 private:
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace qmm::sim
