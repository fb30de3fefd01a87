// One vector register of doubles, through the compilers' vector extensions.
//
// Its lanes hold the same number of several small systems, or neighbouring numbers of a large one.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace quantumdyn {

#if defined(__AVX512F__)
constexpr int kLanes = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 4;
#else
constexpr int kLanes = 2;
#endif

using Lanes = double __attribute__((vector_size(8 * kLanes)));
// What a comparison gives: all bits set in the lanes where it holds.
using Mask = decltype(Lanes{} < Lanes{});

// The lanes `f(0)`, `f(1)`, ...
template <class F>
inline Lanes lanes_of(F f) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return Lanes{f(i)...};
  }(std::make_integer_sequence<int, kLanes>());
}

inline Lanes filled(double x) {
  return lanes_of([x](int) { return x; });
}

inline Lanes load(const double* source) {
  Lanes x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

inline void store(double* target, Lanes x) { std::memcpy(target, &x, sizeof x); }

inline bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi64_mask(std::bit_cast<__m512i>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_pd(std::bit_cast<__m256d>(mask)) != 0;
#else
  return (mask[0] | mask[1]) != 0;
#endif
}

inline double sum_of_lanes(Lanes x) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

inline Lanes max(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes min(Lanes a, Lanes b) { return a < b ? a : b; }
inline Lanes abs(Lanes x) { return std::bit_cast<Lanes>(std::bit_cast<Mask>(x) & INT64_MAX); }

inline Lanes sqrt(Lanes x) {
#if defined(__AVX512F__)
  // With every lane in the mask, since GCC 12 warns of the plain form.
  return _mm512_maskz_sqrt_pd(0xFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(x);
#else
  return lanes_of([x](int i) { return std::sqrt(x[i]); });
#endif
}

// Transposes `kLanes` by `kLanes` numbers, whose rows lie `stride` apart on both sides.
inline void transpose_square(const double* source, double* target, std::int64_t stride) {
#if defined(__AVX512F__)
  // Loading halves of vectors swaps the squares of four. Two rounds of shuffles transpose those.
  for (std::int64_t j = 0; j < kLanes; j += 4) {
    const auto halves = [&](std::int64_t i) -> Lanes {
      const double* x = source + i * stride + j;
      return _mm512_mask_broadcast_f64x4(_mm512_maskz_loadu_pd(0x0F, x), 0xF0,
                                         _mm256_loadu_pd(x + 4 * stride));
    };
    const auto pair_up = [&](std::int64_t row, Lanes upper, Lanes lower) {
      double* first = target + row * stride;
      store(first, _mm512_permutex2var_pd(upper, __m512i{0, 1, 8, 9, 4, 5, 12, 13}, lower));
      store(first + 2 * stride,
            _mm512_permutex2var_pd(upper, __m512i{2, 3, 10, 11, 6, 7, 14, 15}, lower));
    };
    const auto even = [](Lanes a, Lanes b) -> Lanes {
      return _mm512_permutex2var_pd(a, __m512i{0, 8, 2, 10, 4, 12, 6, 14}, b);
    };
    const auto odd = [](Lanes a, Lanes b) -> Lanes {
      return _mm512_permutex2var_pd(a, __m512i{1, 9, 3, 11, 5, 13, 7, 15}, b);
    };
    const Lanes a = halves(0), b = halves(1), c = halves(2), d = halves(3);
    pair_up(j, even(a, b), even(c, d));
    pair_up(j + 1, odd(a, b), odd(c, d));
  }
#elif defined(__AVX2__)
  // In squares of four, from halves of vectors, which spares the slow shuffles across halves.
  for (std::int64_t i = 0; i < kLanes; i += 4) {
    for (std::int64_t j = 0; j < kLanes; j += 2) {
      const double* x = source + i * stride + j;
      const __m256d even = _mm256_loadu2_m128d(x + 2 * stride, x);
      const __m256d odd = _mm256_loadu2_m128d(x + 3 * stride, x + stride);
      _mm256_storeu_pd(target + j * stride + i, _mm256_unpacklo_pd(even, odd));
      _mm256_storeu_pd(target + (j + 1) * stride + i, _mm256_unpackhi_pd(even, odd));
    }
  }
#else
  for (std::int64_t j = 0; j < kLanes; ++j) {
    store(target + j * stride, lanes_of([&](int i) { return source[i * stride + j]; }));
  }
#endif
}

// Adding this rounds a number to an integer, which then stands in the lowest bits.
constexpr double kIntegerMaker = 0x1.8p52;

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }

// Σ_k x^k / (kFirst + k kStep)! for k up to kCount - 1, by Horner's rule.
template <int kFirst, int kStep, int kCount>
inline Lanes factorial_series(Lanes x) {
  constexpr double kCoefficient = inverse_factorial(kFirst);
  if constexpr (kCount == 1) {
    return filled(kCoefficient);
  } else {
    return kCoefficient + x * factorial_series<kFirst + kStep, kStep, kCount - 1>(x);
  }
}

// As 2^k exp(r) with |r| <= log(2) / 2. The head of log(2) has few bits, so its multiples are exact
// (Cody and Waite, Software Manual for the Elementary Functions).
inline Lanes exp(Lanes x) {
  const Lanes shifted = x * 1.4426950408889634 + kIntegerMaker;
  const Lanes k = shifted - kIntegerMaker;
  const Lanes r = (x - k * 0.693145751953125) - k * 1.4286068203094173e-06;
  const Mask exponent = (std::bit_cast<Mask>(shifted) & 2047) + 1023;
  const Lanes power = std::bit_cast<Lanes>((exponent & 2047) << 52);
  const Lanes value = factorial_series<0, 1, 14>(r) * power;
  return x < -708.0 ? Lanes{} : (x > 709.0 ? filled(INFINITY) : value);
}

// sin(x + quarter_turns · π/2), reduced in the same way to |r| <= π/4.
inline Lanes sine(Lanes x, int quarter_turns) {
  const Lanes shifted = x * 0.6366197723675814 + kIntegerMaker;
  const Lanes k = shifted - kIntegerMaker;
  const Lanes r =
      ((x - k * 1.5707963267341256) - k * 6.077100506303966e-11) - k * 2.0222662487959506e-21;
  const Mask quadrant = (std::bit_cast<Mask>(shifted) & 3) + quarter_turns;
  Lanes value = (quadrant & 1) == 0 ? r * factorial_series<1, 2, 9>(-r * r)
                                    : factorial_series<0, 2, 9>(-r * r);
  value = (quadrant & 2) == 0 ? value : -value;
  // Beyond this, the multiples of the head of π/2 are no longer exact.
  const Mask is_large = abs(x) > 1e6;
  if (!any(is_large)) return value;
  const auto plain = [&](int i) { return quarter_turns == 0 ? std::sin(x[i]) : std::cos(x[i]); };
  return is_large ? lanes_of(plain) : value;
}

}  // namespace quantumdyn
