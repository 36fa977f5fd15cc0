// The GEMM kernels. A lane sums one output element in order of K, a block at a time, so a row's
// bits do not depend on the rows beside it or on whether the weights were decoded beforehand.
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/layout.h"

#if defined(QMM_CPU_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_GEMM_INL_H
#undef QMM_CPU_GEMM_INL_H
#else
#define QMM_CPU_GEMM_INL_H
#endif

#include "kernels/cpu/arithmetic-inl.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

inline constexpr int kStripVectors = 4;
inline constexpr int kStripCols = kStripVectors * kLanes;
// A tile's sums, a broadcast for each of its rows and a vector of weights fill the registers.
inline constexpr KernelShape kShape = {
    .strip_cols = kStripCols, .tile_rows = QMM_AVX512 ? 6 : 3, .packed_rows = QMM_AVX512 ? 4 : 2};
static_assert(kStripCols <= kMaxStripCols && kStripCols % kSharedCols == 0);

// A source of weights gives, at each step along K, kWords vectors for each vector of columns.
// PackedSource decodes a packed chunk, and PanelSource reads a chunk that is decoded already.
template <class Arithmetic, Encoding kEncoding>
struct PackedSource {
  static constexpr ChunkLayout kLayout = {kEncoding, kStripCols};
  using Decoder =
      std::conditional_t<kLayout.fp4(), typename Arithmetic::Fp4, typename Arithmetic::Fp8>;
  static constexpr int kWords = Decoder::kWords;
  // Four FP4 words share their table lookups. With 16 registers they must be used straight away.
  static constexpr int kWordsTogether = kLayout.fp4() && !QMM_AVX512 ? 4 : 1;
  static constexpr int kBlock = kLayout.block();
  static constexpr float kGain = Decoder::kGain * (kEncoding == Encoding::kNvFp4 ? kE4M3Gain : 1);

  static void Pack(const uint8_t (*columns)[kChunk], int depth, uint8_t* codes) {
    const int steps = depth / (kWords * Arithmetic::kOperandsPerWord);
    for (int step = 0; step < steps; ++step) {
      for (int v = 0; v < kStripVectors; ++v, codes += kVectorBytes) {
        uint32_t words[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          std::memcpy(&words[lane], &columns[v * kLanes + lane][4 * step], 4);
        }
        for (int lane = 0; lane < kLanes; ++lane) Decoder::Place(words[lane], lane, codes);
      }
    }
  }

  // Prefetches scales and codes strictly in order, since a jump upsets the hardware prefetcher.
  template <int kRows>
  HWY_INLINE void FetchAhead(int64_t step, const Tile& /*tile*/) const {
    constexpr int kReadAhead = 2048;
    constexpr int kStepBytes = kLayout.bytes() * kWords * Arithmetic::kOperandsPerWord / kChunk;
    Prefetch<kStepBytes>(chunk + kReadAhead + step * kStepBytes);
  }

  HWY_INLINE const uint8_t* CodesAt(int64_t step, int v) const {
    return chunk + kLayout.scale_bytes() + (step * kStripVectors + v) * kVectorBytes;
  }
  HWY_INLINE Bytes Codes(int64_t step, int v) const { return hn::Load(kU8, CodesAt(step, v)); }
  HWY_INLINE Floats Word(int64_t step, int v, int i) const {
    return Decoder::Word(Codes(step, v), i);
  }

  HWY_INLINE Floats Scale(int64_t block, int v) const {
    const uint8_t* scales = chunk + block * kLayout.block_scale_bytes();
    if constexpr (kLayout.shared_scales()) {
      float scale;
      std::memcpy(&scale, scales + v * kLanes / kSharedCols * sizeof scale, sizeof scale);
      return hn::Set(kF32, scale);
    } else if constexpr (kLayout.mx()) {
      return LoadE8M0(scales + v * kLanes);
    } else {
      const auto codes = hn::LoadU(kNarrow<uint8_t>, scales + v * kLanes);  // never negative
      return FromF16(hn::ShiftLeft<7>(hn::PromoteTo(kNarrow<uint16_t>, codes)));
    }
  }

  const uint8_t* chunk;
};

template <class Arithmetic, int kBlockDepth>
struct PanelSource {
  static constexpr int kWords = 4;
  static constexpr int kWordsTogether = 1;
  static constexpr int kBlock = kBlockDepth;

  // The panel is in cache already. The next tile's rows are not, and they follow this tile's.
  template <int kRows>
  HWY_INLINE void FetchAhead(int64_t step, const Tile& tile) const {
    const float* next = tile.words + kRows * kChunk / Arithmetic::kOperandsPerWord;
    Prefetch<kRows * kWords * sizeof(float)>(next + step * kRows * kWords);
  }

  HWY_INLINE Floats Word(int64_t step, int v, int i) const {
    return hn::Load(kF32, panel.words + (step * kWords + i) * kStripCols + v * kLanes);
  }
  HWY_INLINE Floats Scale(int64_t block, int v) const {
    return hn::Load(kF32, panel.scales + block * kStripCols + v * kLanes);
  }

  const Panel& panel;
};

template <class Arithmetic, int kRows, class Source>
HWY_INLINE void Multiply(const Source weights, const Tile tile) {
  constexpr int kRowWords = kChunk / Arithmetic::kOperandsPerWord;
  constexpr int kStepDepth = Source::kWords * Arithmetic::kOperandsPerWord;
  const int block_steps = (Source::kBlock == kChunk ? tile.depth : Source::kBlock) / kStepDepth;

  for (int64_t block = 0, step = 0; block * Source::kBlock < tile.depth; ++block) {
    Floats partial[kRows][kStripVectors];
    for (auto& row : partial) {
      for (Floats& sum : row) sum = hn::Zero(kF32);
    }
    const int64_t end = step + block_steps;
    do {
      const float* a = tile.words + step * Source::kWords;
      weights.template FetchAhead<kRows>(step, tile);
      HWY_UNROLL(8)
      for (int first = 0; first < Source::kWords; first += Source::kWordsTogether) {
        HWY_UNROLL(4)
        for (int v = 0; v < kStripVectors; ++v) {
          HWY_UNROLL(4)
          for (int i = 0; i < Source::kWordsTogether; ++i) {
            const Floats b = weights.Word(step, v, first + i);
            HWY_UNROLL(6)
            for (int r = 0; r < kRows; ++r) {
              const Floats operand = hn::Set(kF32, a[r * kRowWords + first + i]);
              partial[r][v] = Arithmetic::MulAdd(operand, b, partial[r][v]);
            }
          }
        }
      }
    } while (++step < end);

    HWY_UNROLL(4)
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats scale = weights.Scale(block, v);
      HWY_UNROLL(6)
      for (int r = 0; r < kRows; ++r) {
        Floats sum = partial[r][v];
        if (Source::kBlock == kChunk) sum = hn::Mul(sum, hn::Set(kF32, tile.a_scales[r]));
        float* at = tile.sums + r * kStripCols + v * kLanes;
        hn::Store(hn::MulAdd(sum, scale, hn::Load(kF32, at)), kF32, at);
      }
    }
  }
}

template <class Arithmetic, Encoding kEncoding, int kRows>
void MultiplyPacked(const uint8_t* chunk, const Tile& tile) {
  Multiply<Arithmetic, kRows>(PackedSource<Arithmetic, kEncoding>{chunk}, tile);
}

template <class Arithmetic, int kBlock, int kRows>
void MultiplyPanel(const Panel& panel, const Tile& tile) {
  Multiply<Arithmetic, kRows>(PanelSource<Arithmetic, kBlock>{panel}, tile);
}

template <class Arithmetic, Encoding kEncoding>
void DecodePanel(const uint8_t* chunk, int depth, Panel& panel) {
  using Source = PackedSource<Arithmetic, kEncoding>;
  const Source weights = {chunk};
  for (int64_t step = 0; step * Source::kWords * Arithmetic::kOperandsPerWord < depth; ++step) {
    weights.template FetchAhead<0>(step, {});
    for (int v = 0; v < kStripVectors; ++v) {
      Floats b[Source::kWords];
      for (int i = 0; i < Source::kWords; ++i) b[i] = weights.Word(step, v, i);
      float* to = panel.words + step * Source::kWords * kStripCols + v * kLanes;
      for (int i = 0; i < Source::kWords; ++i) hn::Store(b[i], kF32, to + i * kStripCols);
    }
  }
  for (int block = 0; block * Source::kBlock < depth; ++block) {
    for (int v = 0; v < kStripVectors; ++v) {
      hn::Store(weights.Scale(block, v), kF32, panel.scales + block * kStripCols + v * kLanes);
    }
  }
}

template <class Arithmetic>
bool StoreOperands(const Piece<float>& x, int count, float gain, int64_t stride, float* to) {
  auto unsafe = hn::FirstN(kF32, 0);
  for (int i = 0; i < count; i += 2 * kLanes) {
    Floats operands[2];
    for (int half = 0; half < 2; ++half) {
      const Floats value = hn::Load(kF32, &x[i + half * kLanes]);
      const Floats magnitude = hn::Abs(value);  // before rounding, which takes the least to zero
      const auto tiny = hn::And(hn::Gt(magnitude, hn::Zero(kF32)),
                                hn::Lt(magnitude, hn::Set(kF32, kSmallestSafe)));
      unsafe = hn::Or(unsafe, hn::Or(tiny, hn::Gt(magnitude, hn::Set(kF32, kLargestSafe))));
      operands[half] = hn::Mul(RoundToBF16(value), hn::Set(kF32, gain));
    }
    float* at = to + i / kChunk * stride + i % kChunk / Arithmetic::kOperandsPerWord;
    if constexpr (Arithmetic::kOperandsPerWord == 1) {
      hn::Store(operands[0], kF32, at);
      hn::Store(operands[1], kF32, at + kLanes);
    } else {
      const auto pairs =
          hn::ConcatOdd(kU16, hn::BitCast(kU16, operands[1]), hn::BitCast(kU16, operands[0]));
      hn::Store(AsFloats(pairs), kF32, at);
    }
  }
  return hn::AllFalse(kF32, unsafe);
}

inline void Carry(const float* sums, int count, float* totals) {
  for (int i = 0; i < count; i += kLanes) {
    hn::Store(hn::Add(hn::Load(kF32, totals + i), hn::Load(kF32, sums + i)), kF32, totals + i);
  }
}

inline void Scale(const float* totals, float a_scale, const float* b_scales, const float* bias,
                  float* products) {
  for (int i = 0; i < kStripCols; i += kLanes) {
    Floats x = hn::Mul(hn::Load(kF32, totals + i), hn::Set(kF32, a_scale));
    x = hn::Mul(x, hn::LoadU(kF32, b_scales + i));
    hn::Store(hn::Add(x, hn::LoadU(kF32, bias + i)), kF32, products + i);
  }
}

template <class Arithmetic, Encoding kEncoding, int... kPacked, int... kPanel>
constexpr EncodingKernels MakeEncodingKernels(std::integer_sequence<int, kPacked...> /*rows*/,
                                              std::integer_sequence<int, kPanel...> /*rows*/) {
  using Source = PackedSource<Arithmetic, kEncoding>;
  return {.gain = Source::kGain,
          .store_operands = StoreOperands<Arithmetic>,
          .pack = Source::Pack,
          .decode = DecodePanel<Arithmetic, kEncoding>,
          .multiply_packed = {MultiplyPacked<Arithmetic, kEncoding, kPacked + 1>...},
          .multiply_panel = {MultiplyPanel<Arithmetic, Source::kBlock, kPanel + 1>...}};
}

template <class Arithmetic, size_t... kIndex>
constexpr GemmKernels MakeGemmKernels(std::index_sequence<kIndex...> /*encodings*/) {
  return {.shape = kShape,
          .operands_per_word = Arithmetic::kOperandsPerWord,
          .encodings = {MakeEncodingKernels<Arithmetic, kEncodings[kIndex]>(
              std::make_integer_sequence<int, kShape.packed_rows>(),
              std::make_integer_sequence<int, kShape.tile_rows>())...},
          .carry = Carry,
          .scale = Scale};
}

template <class Arithmetic>
inline constexpr GemmKernels kGemmKernels =
    MakeGemmKernels<Arithmetic>(std::make_index_sequence<kEncodings.size()>());

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
