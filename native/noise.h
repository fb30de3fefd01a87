// Fixed numbers that no physical symmetry is likely to share.
#pragma once

#include <cstdint>

namespace quantumdyn {

// Evenly spread from -1 to 1, by the SplitMix64 hash (Steele, Lea and Flood, OOPSLA 2014).
inline double noise(std::int64_t index) {
  std::uint64_t bits = (static_cast<std::uint64_t>(index) + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return static_cast<double>(bits >> 11U) * 0x1p-52 - 1;
}

}  // namespace quantumdyn
