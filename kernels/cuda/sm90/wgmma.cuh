// Hopper's warpgroup matrix instructions.
//
// A warpgroup adds a 64 x N product to `d`, N / 2 floats a thread. In warp w, lane l holds rows
// 16 w + l / 4 (d[4 j], d[4 j + 1]) and 8 below it (d[4 j + 2], d[4 j + 3]), at columns
// 8 j + 2 (l % 4) and the next.
#pragma once

#include <cstdint>

#include "kernels/cuda/sm90/ptx.cuh"

namespace qmm::cuda {

// One instruction multiplies this many bytes of each row.
inline constexpr int kWgmmaBytes = 32;

// The matrix descriptor of an operand in shared memory: rows of 128 bytes with the 128-byte
// swizzle, starting at a multiple of 1024 bytes.
class MatrixDescriptor {
 public:
  QMM_DEVICE explicit MatrixDescriptor(const void* rows)
      : address_(SharedAddress(rows) >> 4 & 0x3FFF) {}

  // Describes the operand `bytes` further on, by a single addition.
  QMM_DEVICE uint64_t At(uint32_t bytes) const {
    constexpr uint64_t kEightRowStride = 1024 >> 4;
    constexpr uint64_t kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRowStride << 32 | (address_ + bytes / 16);
  }

  QMM_DEVICE MatrixDescriptor Skip(uint32_t count, uint32_t bytes_each) const {
    MatrixDescriptor moved = *this;
    moved.address_ += count * (bytes_each / 16);
    return moved;
  }

 private:
  uint32_t address_;
};

// Keeps the compiler from moving uses of these registers across the asynchronous instructions.
template <int kCount>
QMM_DEVICE void FenceRegisters(float (&registers)[kCount]) {
  QMM_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int kCount>
QMM_DEVICE void FenceRegisters(uint32_t (&registers)[kCount]) {
  QMM_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}
template <typename T, int kRows, int kCols>
QMM_DEVICE void FenceRegisters(T (&registers)[kRows][kCols]) {
  QMM_UNROLL
  for (auto& row : registers) FenceRegisters(row);
}

QMM_DEVICE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QMM_DEVICE void WgmmaCommitGroup() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
// Waits until at most `pending` committed groups are unfinished. Once loops are unrolled, `pending`
// must be a constant below four.
QMM_DEVICE void WgmmaWaitGroup(int pending) {
  if (pending == 0) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  if (pending == 1) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  if (pending == 2) asm volatile("wgmma.wait_group.sync.aligned 2;" ::: "memory");
  if (pending == 3) asm volatile("wgmma.wait_group.sync.aligned 3;" ::: "memory");
}

// Inline PTX has to name every register. QMM_D<n> is the text for n of them, QMM_F<n> the operands.
// clang-format off
#define QMM_D8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define QMM_D16 QMM_D8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define QMM_D24 QMM_D16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define QMM_D32 QMM_D24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define QMM_D40 QMM_D32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define QMM_D48 QMM_D40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define QMM_D56 QMM_D48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define QMM_D64 QMM_D56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define QMM_D72 QMM_D64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define QMM_D80 QMM_D72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define QMM_D88 QMM_D80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define QMM_D96 QMM_D88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define QMM_D104 QMM_D96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define QMM_D112 QMM_D104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define QMM_D120 QMM_D112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define QMM_D128 QMM_D120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define QMM_EIGHT(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                     "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define QMM_F8 QMM_EIGHT(0)
#define QMM_F16 QMM_F8, QMM_EIGHT(8)
#define QMM_F24 QMM_F16, QMM_EIGHT(16)
#define QMM_F32 QMM_F24, QMM_EIGHT(24)
#define QMM_F40 QMM_F32, QMM_EIGHT(32)
#define QMM_F48 QMM_F40, QMM_EIGHT(40)
#define QMM_F56 QMM_F48, QMM_EIGHT(48)
#define QMM_F64 QMM_F56, QMM_EIGHT(56)
#define QMM_F72 QMM_F64, QMM_EIGHT(64)
#define QMM_F80 QMM_F72, QMM_EIGHT(72)
#define QMM_F88 QMM_F80, QMM_EIGHT(80)
#define QMM_F96 QMM_F88, QMM_EIGHT(88)
#define QMM_F104 QMM_F96, QMM_EIGHT(96)
#define QMM_F112 QMM_F104, QMM_EIGHT(104)
#define QMM_F120 QMM_F112, QMM_EIGHT(112)
#define QMM_F128 QMM_F120, QMM_EIGHT(120)

// E4M3, 32 deep, both operands in shared memory. Overwrites `d` unless `accumulate`.
#define QMM_WGMMA_E4M3(n, count, operands, flag)                                             \
  QMM_DEVICE void WgmmaE4M3(float (&d)[count], uint64_t a, uint64_t b, bool accumulate) {    \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;\n"                               \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 "                   \
                 "{" QMM_D##count "}, " operands ", p, 1, 1; }"                                \
                 : QMM_F##count : "l"(a), "l"(b), "r"(int{accumulate}));                       \
  }
QMM_WGMMA_E4M3(32, 16, "%16, %17", "%18")
QMM_WGMMA_E4M3(48, 24, "%24, %25", "%26")
QMM_WGMMA_E4M3(64, 32, "%32, %33", "%34")
QMM_WGMMA_E4M3(80, 40, "%40, %41", "%42")
QMM_WGMMA_E4M3(96, 48, "%48, %49", "%50")
QMM_WGMMA_E4M3(112, 56, "%56, %57", "%58")
QMM_WGMMA_E4M3(128, 64, "%64, %65", "%66")
QMM_WGMMA_E4M3(160, 80, "%80, %81", "%82")
QMM_WGMMA_E4M3(192, 96, "%96, %97", "%98")

// These take `a` in registers. A lane holds four bytes of each of its two rows, from byte
// 4 (l % 4), and then both again 16 bytes on.
#define QMM_WGMMA_FROM_REGISTERS(name, shape, suffix, count, operands, flag)                   \
  QMM_DEVICE void name(float (&d)[count], const uint32_t (&a)[4], uint64_t b,                  \
                       bool accumulate) {                                                      \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;\n"                               \
                 "wgmma.mma_async.sync.aligned." shape " "                                     \
                 "{" QMM_D##count "}, " operands ", p, 1, 1" suffix "; }"                      \
                 : QMM_F##count                                                                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));  \
  }
#define QMM_WGMMA_MIXED(n, ...)                                                                \
  QMM_WGMMA_FROM_REGISTERS(WgmmaBF16, "m64n" #n "k16.f32.bf16.bf16", ", 0", __VA_ARGS__)       \
  QMM_WGMMA_FROM_REGISTERS(WgmmaE4M3, "m64n" #n "k32.f32.e4m3.e4m3", "", __VA_ARGS__)
QMM_WGMMA_MIXED(16, 8, "{%8,%9,%10,%11}, %12", "%13")
QMM_WGMMA_MIXED(32, 16, "{%16,%17,%18,%19}, %20", "%21")
QMM_WGMMA_MIXED(48, 24, "{%24,%25,%26,%27}, %28", "%29")
QMM_WGMMA_MIXED(64, 32, "{%32,%33,%34,%35}, %36", "%37")
QMM_WGMMA_MIXED(80, 40, "{%40,%41,%42,%43}, %44", "%45")
QMM_WGMMA_MIXED(96, 48, "{%48,%49,%50,%51}, %52", "%53")
QMM_WGMMA_MIXED(112, 56, "{%56,%57,%58,%59}, %60", "%61")
QMM_WGMMA_MIXED(128, 64, "{%64,%65,%66,%67}, %68", "%69")
QMM_WGMMA_MIXED(144, 72, "{%72,%73,%74,%75}, %76", "%77")
QMM_WGMMA_MIXED(160, 80, "{%80,%81,%82,%83}, %84", "%85")
QMM_WGMMA_MIXED(192, 96, "{%96,%97,%98,%99}, %100", "%101")
QMM_WGMMA_MIXED(224, 112, "{%112,%113,%114,%115}, %116", "%117")
QMM_WGMMA_MIXED(256, 128, "{%128,%129,%130,%131}, %132", "%133")
// clang-format on

}  // namespace qmm::cuda
