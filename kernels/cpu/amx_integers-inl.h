// Sums a block of a lone row with FP4 weights in integers, where that gives the bits that
// amx_row-inl.h describes.
#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/kernels.h"

#if defined(QMM_CPU_AMX_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QMM_CPU_AMX_INTEGERS_INL_H
#undef QMM_CPU_AMX_INTEGERS_INL_H
#else
#define QMM_CPU_AMX_INTEGERS_INL_H
#endif

#include "kernels/cpu/amx_span-inl.h"

#if QMM_AVX512
HWY_BEFORE_NAMESPACE();
namespace qmm::cpu::HWY_NAMESPACE {

// Twice an E2M1 value is an integer of at most this magnitude.
inline constexpr int kLargestDoubledFp4 = 12;

// A chain never rounds if its values are multiples of a power of two, the unit, and the greatest
// sum that any weights could give is under 2^24 units. That holds in most blocks of real
// activations. Their sums with FP4 codes can then be taken in integers, in half the instructions.
template <Encoding kEncoding>
struct IntegerSums {
  using Weights = WeightsStep<kEncoding>;
  static constexpr int kChains = 2 / Weights::kBlocks;  // in a block
  // An E4M3 scale multiplies a code by an integer of up to 15, and by a power of two.
  static constexpr int kLargestWeight = kLargestDoubledFp4 * (Weights::kLayout.mx() ? 1 : 15);
  static constexpr int kDigits = Weights::kLayout.mx() ? 3 : 2;

  // Where each digit is in the two chains' integers, in the order of the codes: for each load,
  // those in the low nibbles and then those in the high ones.
  alignas(64) static constexpr std::array<uint8_t, 2 * kVectorBytes> kOrder = [] {
    std::array<uint8_t, 2 * kVectorBytes> order = {};
    for (int i = 0; i < kDigits * kDepthStep; ++i) {
      const int byte = i % 4;
      const int high = i / 4 % 2;
      const auto [half, word] = Weights::PlaceOf(i % kDepthStep / 8, 2 * byte + high);
      order[i] = half * kVectorBytes + 4 * word + i / kDepthStep;
    }
    return order;
  }();

  // A code's doubled value, made unsigned. The table repeats, so a code needs no mask.
  alignas(64) static constexpr std::array<uint8_t, kVectorBytes> kValues = [] {
    std::array<uint8_t, kVectorBytes> table;
    for (int i = 0; i < kVectorBytes; ++i) table[i] = 2 * E2M1::Decode(i) + kLargestDoubledFp4;
    return table;
  }();

  // The least unit for which a block's sums stay under 2^24, and its values fit their digits.
  static HWY_INLINE Floats UnitOf(const AmxRow::Step& row, int block) {
    // A value times this must be under 2^24 units too. Signed digits reach a little less than half
    // of their range, hence the extra 1/128.
    constexpr float kDigitsReach = (0x1p25f + 0x1p18f) / (1 << 8 * kDigits);
    Floats reach = hn::Set(kF32, 0x1p-102f);  // keeps half a unit normal
    for (int chain = block * kChains; chain < (block + 1) * kChains; ++chain) {
      const Floats x = hn::Abs(hn::Load(kF32, row.values[chain]));
      reach = hn::Max(reach, hn::Mul(hn::SumOfLanes(kF32, x), hn::Set(kF32, kLargestWeight)));
      if (kDigitsReach < kLargestWeight) continue;
      reach = hn::Max(reach, hn::Mul(hn::MaxOfLanes(kF32, x), hn::Set(kF32, kDigitsReach)));
    }
    return hn::Mul(hn::And(reach, AsFloats(Splat(kF32InfinityBits))), hn::Set(kF32, 0x1p-23f));
  }

  // Fills in the rest of a step from its values.
  static HWY_INLINE void Prepare(AmxRow::Step& row) {
    Bytes digits[2];
    for (int block = 0; block < Weights::kBlocks; ++block) {
      const Floats unit = UnitOf(row, block);
      const Floats per_unit = AsFloats(hn::Sub(Splat(2 * ToBits(1.0f)), AsInts(unit)));
      bool exact = true;
      Ints total = Splat(0);
      for (int chain = block * kChains; chain < (block + 1) * kChains; ++chain) {
        const Floats x = hn::Load(kF32, row.values[chain]);
        const Ints units = hn::ConvertTo(kI32, hn::Mul(x, per_unit));
        exact &= hn::AllTrue(kF32, hn::Eq(hn::Mul(hn::ConvertTo(kF32, units), unit), x));
        total = hn::Add(total, units);
        // Adding 128 to a byte and flipping its top bit makes it signed, and carries as needed.
        digits[chain] = hn::BitCast(kU8, hn::Xor(hn::Add(units, Splat(0x8080)), Splat(0x8080)));
      }
      row.offsets[block] =
          hn::GetLane(hn::SumOfLanes(kI32, hn::Mul(total, Splat(-kLargestDoubledFp4))));
      row.units[block] = exact ? hn::GetLane(unit) / 2 : 0.0f;
    }
    alignas(64) uint8_t ordered[kOrder.size()];
    for (size_t i = 0; i < kOrder.size(); i += kVectorBytes) {
      hn::Store(LookUp128(digits[0], digits[1], hn::Load(kU8, &kOrder[i])), kU8, &ordered[i]);
    }
    std::memcpy(row.digits, ordered, kDigits * kDepthStep);
  }

  // A block's sums, times its scales. If it has two chains, their addition may round, and
  // converting their exact total rounds alike. The assembly is of AVX512_VBMI and AVX512_VNNI,
  // which come with AMX and for which Highway 1.0.3 has no target.
  static HWY_INLINE void Sum(const Weights weights, const AmxRow::Step& row, int block,
                             Floats (&sums)[kStripVectors]) {
    const Bytes table = hn::Load(kU8, kValues.data());
    Ints places[kStripVectors][kDigits];
    for (auto& of_vector : places) {
      for (int place = 0; place < kDigits; ++place)
        of_vector[place] = Splat(place == 0 ? row.offsets[block] : 0);
    }
    HWY_UNROLL(4)
    for (int load = block * Weights::kBlockLoads; load < (block + 1) * Weights::kBlockLoads;
         ++load) {
      weights.ReadAhead(load);
      HWY_UNROLL(4)
      for (int v = 0; v < kStripVectors; ++v) {
        const Bytes codes = hn::Load(kU8, weights.Codes(load, v));
        HWY_UNROLL(2)
        for (int nibble = 0; nibble < 2; ++nibble) {
          Bytes values;
          asm("vpermb %2, %1, %0"
              : "=v"(values.raw)
              : "v"(SkipNibbles(codes, nibble)), "v"(table.raw));
          HWY_UNROLL(3)
          for (int place = 0; place < kDigits; ++place) {
            uint32_t digits;
            std::memcpy(&digits, &row.digits[place][8 * load + 4 * nibble], sizeof digits);
            asm volatile("vpdpbusd %2, %1, %0"
                         : "+v"(places[v][place].raw)
                         : "v"(values.raw), "v"(Splat(digits).raw));
          }
        }
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      Ints total = places[v][kDigits - 1];
      for (int place = kDigits - 2; place >= 0; --place)
        total = hn::Add(hn::ShiftLeft<8>(total), places[v][place]);
      const Floats sum = hn::Mul(hn::ConvertTo(kF32, total), hn::Set(kF32, row.units[block]));
      sums[v] = hn::Mul(sum, weights.Scale(block, v));
    }
  }
};

}  // namespace qmm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
