/* The number formats that the example back end needs, written for brevity. */
#ifndef EXAMPLE_NUMBERS_H_
#define EXAMPLE_NUMBERS_H_

#include <float.h>
#include <math.h>
#include <qmm/plugin.h>

typedef struct Minifloat {
  int bits;
  int mantissa_bits;
  int min_exponent; /* of a normal number */
  uint32_t largest; /* the largest finite code */
  uint32_t nan;
} Minifloat;

static const Minifloat kE4M3 = {8, 3, -6, 0x7E, 0x7F};
static const Minifloat kF16 = {16, 10, -14, 0x7BFF, 0x7E00};
static const Minifloat kBF16 = {16, 7, -126, 0x7F7F, 0x7FC0};

static inline float Decode(Minifloat type, uint32_t code) {
  const uint32_t sign = 1u << (type.bits - 1);
  const uint32_t magnitude = code & (sign - 1);
  float value = magnitude == type.largest + 1 && magnitude != type.nan ? INFINITY : NAN;
  if (magnitude <= type.largest) {
    const uint32_t field = magnitude >> type.mantissa_bits;
    const uint32_t binade = field > 0 ? field - 1 : 0;
    value = ldexpf((float)(magnitude - (binade << type.mantissa_bits)),
                   (int)binade + type.min_exponent - type.mantissa_bits);
  }
  return code & sign ? -value : value;
}

/* Rounds to nearest even, or stochastically by `random_word`. Overflow gives infinity. */
static inline uint32_t Encode(Minifloat type, float x, const uint32_t* random_word) {
  if (isnan(x)) return type.nan;
  const uint32_t sign = signbit(x) ? 1u << (type.bits - 1) : 0;
  if (isinf(x)) return sign | (type.largest + 1);
  const int exponent = ilogbf(fmaxf(fabsf(x), ldexpf(1, type.min_exponent)));
  const float steps = ldexpf(fabsf(x), type.mantissa_bits - exponent);
  float rounded = nearbyintf(steps);
  if (random_word) {
    rounded =
        floorf(steps) + (float)((float)(*random_word >> 8) * 0x1p-24f < steps - floorf(steps));
  }
  const uint32_t code =
      ((uint32_t)(exponent - type.min_exponent) << type.mantissa_bits) + (uint32_t)rounded;
  return sign | (code > type.largest ? type.largest + 1 : code);
}

static inline float Clamp(float x, float limit) {
  return fabsf(x) > limit ? copysignf(limit, x) : x;
}

/* Buffers have any alignment, hence memcpy. */
static inline float LoadFloat(const void* data, int64_t index) {
  float x;
  memcpy(&x, (const char*)data + 4 * index, 4);
  return x;
}

static inline float Load(const QmmMatrix* dense, int64_t index) {
  if (dense->dtype == QMM_DTYPE_F32) return LoadFloat(dense->values.data, index);
  uint16_t code;
  memcpy(&code, (const char*)dense->values.data + 2 * index, 2);
  return Decode(dense->dtype == QMM_DTYPE_F16 ? kF16 : kBF16, code);
}

static inline void Store(const QmmMatrix* dense, int64_t index, float x) {
  if (dense->dtype == QMM_DTYPE_F32) {
    memcpy((char*)dense->values.data + 4 * index, &x, 4);
  } else {
    const uint16_t code = (uint16_t)Encode(dense->dtype == QMM_DTYPE_F16 ? kF16 : kBF16, x, NULL);
    memcpy((char*)dense->values.data + 2 * index, &code, 2);
  }
}

static inline void StoreSaturated(const QmmMatrix* dense, int64_t index, float x) {
  const Minifloat type = dense->dtype == QMM_DTYPE_F16 ? kF16 : kBF16;
  Store(dense, index,
        Clamp(x, dense->dtype == QMM_DTYPE_F32 ? FLT_MAX : Decode(type, type.largest)));
}

/* The word of Philox4x32-10 that element `index` rounds by. */
static inline uint32_t RandomWord(uint64_t seed, uint64_t index) {
  uint32_t words[4] = {(uint32_t)(index / 4), (uint32_t)(index / 4 >> 32), 0, 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t p = (uint64_t)words[0] * 0xD2511F53u;
    const uint64_t q = (uint64_t)words[2] * 0xCD9E8D57u;
    words[0] = (uint32_t)(q >> 32) ^ words[1] ^ ((uint32_t)seed + round * 0x9E3779B9u);
    words[1] = (uint32_t)q;
    words[2] = (uint32_t)(p >> 32) ^ words[3] ^ ((uint32_t)(seed >> 32) + round * 0xBB67AE85u);
    words[3] = (uint32_t)p;
  }
  return words[index % 4];
}

#endif /* EXAMPLE_NUMBERS_H_ */
