// Compiles the kernels for each SIMD target, and finds those that this processor can run.
#include "kernels/cpu/kernels.h"

#include <span>
#include <vector>

// Three targets span x86-64, and any other architecture gets its baseline. The kernels keep vectors
// in arrays, which rules out the sizeless ones.
#ifdef __x86_64__
#define HWY_WANT_SSSE3 1
#define HWY_DISABLED_TARGETS (~(HWY_SSSE3 | HWY_AVX2 | HWY_AVX3))
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_BROKEN_EMU128 0
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernels.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/gemm-inl.h"

namespace qmm::cpu::HWY_NAMESPACE {

// Puts this target ahead of the slower ones, if the processor can run it.
void AddKernels(std::vector<Kernels>& all) {
  if (HWY_ARCH_X86 && (hwy::SupportedTargets() & HWY_TARGET) == 0) return;
  constexpr std::string_view kName = HWY_TARGET == HWY_AVX3    ? "avx512"
                                     : HWY_TARGET == HWY_AVX2  ? "avx2"
                                     : HWY_TARGET == HWY_SSSE3 ? "ssse3"
                                                               : "baseline";
  all.insert(all.begin(), {kName, kConvertKernels, kGemmKernels<Float32Arithmetic>});
#if QMM_AVX512
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
    // Intel's cores run the dot product no faster than two multiply-adds.
    all.insert(all.begin() + (__builtin_cpu_is("amd") ? 0 : 1),
               {"avx512_bf16", kConvertKernels, kGemmKernels<BF16Arithmetic>});
  }
#endif
}

}  // namespace qmm::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace qmm::cpu {

std::span<const Kernels> SupportedKernels() {
  static const std::vector<Kernels> kSupported = [] {
    std::vector<Kernels> all;
    HWY_STATIC_DISPATCH(AddKernels)(all);
#if (HWY_TARGETS & ~HWY_STATIC_TARGET) & HWY_AVX2
    N_AVX2::AddKernels(all);
#endif
#if (HWY_TARGETS & ~HWY_STATIC_TARGET) & HWY_AVX3
    N_AVX3::AddKernels(all);
#endif
    return all;
  }();
  return kSupported;
}

}  // namespace qmm::cpu
#endif
