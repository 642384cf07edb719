// SIMD values for the rules, as wide as this object's compiler flags allow. Everything here has
// internal linkage, or the linker could hand the AVX-512 copy to every caller.
#pragma once

#include <cstdint>
#include <cstring>

#include "ops/common/rule.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(TORCHOPS_NEON)
#include <arm_neon.h>
#endif

namespace torchops::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes = kVectorBytes>
struct Vector {
  typedef T Raw __attribute__((vector_size(kBytes)));
  static constexpr int kLanes = kBytes / sizeof(T);

  struct Mask {
    decltype(Raw{} < Raw{}) raw;
  };

  Raw raw;

  Vector() = default;
  TORCHOPS_INLINE explicit Vector(T value) : raw(value - Raw{}) {}

  TORCHOPS_INLINE static Vector of(Raw raw) {
    Vector vector;
    vector.raw = raw;
    return vector;
  }

  // 0, 1, 2, ...
  TORCHOPS_INLINE static Vector lane_numbers() {
    Raw raw{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) raw[lane] = lane;
    return of(raw);
  }

  TORCHOPS_INLINE static Vector load(const void* address) {
    Raw raw;
    memcpy(&raw, address, sizeof raw);
    return of(raw);
  }

  // Reads no more than `count` values. The other lanes get 1.
  TORCHOPS_INLINE static Vector load_at_most(const T* address, int64_t count) {
    if (count >= kLanes) [[likely]]
      return load(address);
    Vector vector(1);
    for (int lane = 0; lane < count; ++lane) vector.raw[lane] = address[lane];
    return vector;
  }

  TORCHOPS_INLINE void store(void* address) const { memcpy(address, &raw, sizeof raw); }

  TORCHOPS_INLINE Vector operator+(Vector other) const { return of(raw + other.raw); }
  TORCHOPS_INLINE Vector operator-(Vector other) const { return of(raw - other.raw); }
  TORCHOPS_INLINE Vector operator*(Vector other) const { return of(raw * other.raw); }
  TORCHOPS_INLINE Vector operator/(Vector other) const { return of(raw / other.raw); }
  TORCHOPS_INLINE Vector operator&(Vector other) const { return of(raw & other.raw); }
  TORCHOPS_INLINE Vector operator^(Vector other) const { return of(raw ^ other.raw); }
  TORCHOPS_INLINE Vector operator>>(int bits) const { return of(raw >> bits); }
  TORCHOPS_INLINE Mask operator<(Vector other) const { return {raw < other.raw}; }
  TORCHOPS_INLINE Mask operator==(Vector other) const { return {raw == other.raw}; }

  TORCHOPS_INLINE friend Vector select(Mask mask, Vector if_true, Vector if_false) {
    return of(mask.raw ? if_true.raw : if_false.raw);
  }
};

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<uint32_t>;

TORCHOPS_INLINE Words to_bits(Floats x) { return Words::of(reinterpret_cast<Words::Raw>(x.raw)); }
TORCHOPS_INLINE Floats from_bits(Words x) {
  return Floats::of(reinterpret_cast<Floats::Raw>(x.raw));
}

#if defined(__AVX512F__)
// The all-lanes mask avoids the plain intrinsic's undefined source, of which GCC 12 warns.
TORCHOPS_INLINE Floats sqrt(Floats x) { return Floats::of(_mm512_maskz_sqrt_ps(-1, x.raw)); }
TORCHOPS_INLINE Doubles sqrt(Doubles x) { return Doubles::of(_mm512_maskz_sqrt_pd(-1, x.raw)); }
#elif defined(__AVX2__)
TORCHOPS_INLINE Floats sqrt(Floats x) { return Floats::of(_mm256_sqrt_ps(x.raw)); }
TORCHOPS_INLINE Doubles sqrt(Doubles x) { return Doubles::of(_mm256_sqrt_pd(x.raw)); }
#elif defined(TORCHOPS_NEON)
TORCHOPS_INLINE Floats sqrt(Floats x) { return Floats::of(vsqrtq_f32(x.raw)); }
TORCHOPS_INLINE Doubles sqrt(Doubles x) { return Doubles::of(vsqrtq_f64(x.raw)); }
#else
template <class T>
TORCHOPS_INLINE Vector<T> sqrt(Vector<T> x) {
#pragma GCC unroll 4
  for (int lane = 0; lane < Vector<T>::kLanes; ++lane) x.raw[lane] = torchops::sqrt(x.raw[lane]);
  return x;
}
#endif

// Stores past the cache, so that the line is not read first. The address is aligned to a vector,
// and finish_streaming must follow before another thread may read it.
TORCHOPS_INLINE void stream(Floats x, void* address) {
#if defined(__AVX512F__)
  _mm512_stream_ps(static_cast<float*>(address), x.raw);
#elif defined(__AVX2__)
  _mm256_stream_ps(static_cast<float*>(address), x.raw);
#else
  x.store(address);
#endif
}

TORCHOPS_INLINE void finish_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

}  // namespace
}  // namespace torchops::cpu
