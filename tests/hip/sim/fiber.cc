#include "tests/hip/sim/fiber.h"

#include <algorithm>

namespace qmm::sim {

#ifdef __x86_64__

// Pushes the callee-saved registers, exchanges the stack pointer, and pops them.
extern "C" void QmmSwitchStack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl QmmSwitchStack
  .hidden QmmSwitchStack
  .type QmmSwitchStack, @function
QmmSwitchStack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

void Fiber::Reset(std::span<std::byte> stack, void (*entry)()) {
  // Six registers, the address to return to, and a null caller that also aligns the stack.
  void** frame = reinterpret_cast<void**>(stack.data() + stack.size()) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(frame);
}

void Fiber::SwitchTo(Fiber& next) { QmmSwitchStack(&stack_pointer_, next.stack_pointer_); }

#else

void Fiber::Reset(std::span<std::byte> stack, void (*entry)()) {
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack.data();
  context_.uc_stack.ss_size = stack.size();
  makecontext(&context_, entry, 0);
}

void Fiber::SwitchTo(Fiber& next) { swapcontext(&context_, &next.context_); }

#endif

}  // namespace qmm::sim
