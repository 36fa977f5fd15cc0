// Loading, decoding and storing a run: 16 consecutive elements of a row, held by one thread.
//
// QMM_DEVICE_HEADER names the architecture's wrappers; kernels/cuda/device.cuh documents them.
#pragma once

#include <cstdint>
#include <type_traits>

#include QMM_DEVICE_HEADER
#include "kernels/formats/codec.h"
#include "kernels/gpu/tiling.h"

namespace qmm::gpu {

template <int kCount>
struct alignas(kCount >= 4 ? 16 : 8) Words {
  uint32_t word[kCount];
};

struct RunValues {
  float value[kRunLength];
};

// Where a run lies in a row-major matrix of kBits-wide elements.
template <int kBits>
struct RunSpan {
  static constexpr int kWords = kRunLength * kBits / 32;
  static constexpr int kVectorWords = kWords < 4 ? kWords : 4;
  // Runs that are not whole and aligned move in pieces of this type.
  using Piece =
      std::conditional_t<kBits == 32, uint32_t, std::conditional_t<kBits == 16, uint16_t, uint8_t>>;
  static constexpr int kPiecesPerWord = 4 / sizeof(Piece);

  static QMM_DEVICE int64_t Bytes(int elements) { return (int64_t{elements} * kBits + 7) / 8; }

  QMM_DEVICE RunSpan(Position at, int cols)
      : offset(at.row * Bytes(cols) + Bytes(at.col)),
        length(cols - at.col),
        whole(cols % kRunLength == 0 && length > 0) {}

  QMM_DEVICE bool HasPiece(int piece) const { return piece * (kBits == 4 ? 2 : 1) < length; }

  int64_t offset;  // in bytes
  int length;      // elements from the run's start to the row's end
  bool whole;
};

// Elements past the end of the row read as zero.
template <int kBits>
QMM_DEVICE Words<RunSpan<kBits>::kWords> LoadRun(const void* matrix, Position at, int cols) {
  using Span = RunSpan<kBits>;
  using Vector = Words<Span::kVectorWords>;
  const Span span(at, cols);
  const char* start = static_cast<const char*>(matrix) + span.offset;
  Words<Span::kWords> run = {};
  if (span.whole) {
    QMM_UNROLL
    for (int i = 0; i < Span::kWords; i += Span::kVectorWords) {
      const Vector vector = device::Load(reinterpret_cast<const Vector*>(start + 4 * i));
      QMM_UNROLL
      for (int j = 0; j < Span::kVectorWords; ++j) run.word[i + j] = vector.word[j];
    }
  } else if (span.length > 0) {
    QMM_UNROLL
    for (int i = 0; i < Span::kWords * Span::kPiecesPerWord; ++i) {
      if (!span.HasPiece(i)) continue;
      uint32_t piece = device::Load(reinterpret_cast<const typename Span::Piece*>(start) + i);
      if (kBits == 4 && 2 * i + 1 == span.length) piece &= 0xF;
      run.word[i / Span::kPiecesPerWord] |=
          piece << (i % Span::kPiecesPerWord * 32 / Span::kPiecesPerWord);
    }
  }
  return run;
}

// Elements past the end of the row are dropped.
template <int kBits>
QMM_DEVICE void StoreRun(void* matrix, Position at, int cols,
                         const Words<RunSpan<kBits>::kWords>& run) {
  using Span = RunSpan<kBits>;
  using Vector = Words<Span::kVectorWords>;
  using Piece = typename Span::Piece;
  const Span span(at, cols);
  char* start = static_cast<char*>(matrix) + span.offset;
  if (span.whole) {
    QMM_UNROLL
    for (int i = 0; i < Span::kWords; i += Span::kVectorWords) {
      Vector vector;
      QMM_UNROLL
      for (int j = 0; j < Span::kVectorWords; ++j) vector.word[j] = run.word[i + j];
      device::Store(reinterpret_cast<Vector*>(start + 4 * i), vector);
    }
    return;
  }
  QMM_UNROLL
  for (int i = 0; i < Span::kWords * Span::kPiecesPerWord; ++i) {
    const uint32_t piece = run.word[i / Span::kPiecesPerWord] >>
                           (i % Span::kPiecesPerWord * 32 / Span::kPiecesPerWord);
    if (span.HasPiece(i))
      device::Store(reinterpret_cast<Piece*>(start) + i, static_cast<Piece>(piece));
  }
}

QMM_DEVICE RunValues Unpack(const Words<16>& run, bool /*is_f16*/ = false) {
  RunValues x;
  QMM_UNROLL
  for (int i = 0; i < kRunLength; ++i) x.value[i] = FromBits(run.word[i]);
  return x;
}

QMM_DEVICE RunValues Unpack(const Words<8>& run, bool is_f16) {
  RunValues x;
  if (is_f16) {
    QMM_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      x.value[i] = device::UnpackF16(run.word[i / 2] >> (i % 2 * 16));
    }
  } else {
    QMM_UNROLL
    for (int i = 0; i < kRunLength; ++i) {
      x.value[i] = FromBits(i % 2 ? run.word[i / 2] & 0xFFFF0000 : run.word[i / 2] << 16);
    }
  }
  return x;
}

QMM_DEVICE RunValues LoadValues(const void* matrix, DType dtype, Position at, int cols) {
  if (dtype == DType::kF32) return Unpack(LoadRun<32>(matrix, at, cols));
  return Unpack(LoadRun<16>(matrix, at, cols), dtype == DType::kF16);
}

QMM_DEVICE void StoreValues(void* matrix, DType dtype, Position at, int cols, const RunValues& x) {
  if (dtype == DType::kF32) {
    Words<16> run;
    QMM_UNROLL
    for (int i = 0; i < kRunLength; ++i) run.word[i] = ToBits(x.value[i]);
    return StoreRun<32>(matrix, at, cols, run);
  }
  Words<8> run;
  QMM_UNROLL
  for (int i = 0; i < kRunLength / 2; ++i) {
    const float even = x.value[2 * i];
    const float odd = x.value[2 * i + 1];
    run.word[i] = dtype == DType::kF16 ? device::PackF16(even, odd) : device::PackBF16(even, odd);
  }
  StoreRun<16>(matrix, at, cols, run);
}

// A run's codes, each times `multiplier`. A code's bits, put at the bottom of a float32's exponent,
// are its value times a power of two, subnormals included.
template <int kWords>
QMM_DEVICE RunValues Decode(const Words<kWords>& codes, float multiplier) {
  using Element = std::conditional_t<kWords == 2, E2M1, E4M3>;
  constexpr int kBits = Element::kSignShift + 1;
  RunValues x;
  QMM_UNROLL
  for (int i = 0; i < kRunLength; ++i) {
    const uint32_t code = codes.word[i * kBits / 32] >> (i * kBits % 32);
    const uint32_t magnitude = code & ((1 << Element::kSignShift) - 1);
    const float tiny = FromBits(code >> Element::kSignShift << 31 | magnitude << Element::kDropped);
    const bool is_nan = kBits == 8 && magnitude == kE4M3Nan;
    x.value[i] = (is_nan ? FromBits(kF32NanBits) : tiny * Pow2(127 - Element::kBias)) * multiplier;
  }
  return x;
}

QMM_DEVICE RunValues Saturated(RunValues x, DType dtype) {
  QMM_UNROLL
  for (float& value : x.value) value = Saturate(value, dtype);
  return x;
}

}  // namespace qmm::gpu
