// The random numbers of one trajectory. quantumdyn/trajectories/draws.py draws the same ones.
//
// Each is a hash of the seed, the trajectory's number and its own, by Threefry-2x32 (Salmon,
// Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", SC 2011).
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "problem.h"

namespace quantumdyn {

class Draws {
 public:
  Draws() = default;
  Draws(const Array& seed, Index member, Index trajectory) {
    const auto part = [&](Index i) {
      const double x = seed.at(member, i);
      return x >= 0 && x < 65536 ? static_cast<std::uint32_t>(x) : 0;
    };
    key_ = hash({part(0) << 16U | part(1), part(2) << 16U | part(3)}, trajectory);
  }

  // Strictly between 0 and 1.
  double uniform(Index number) const {
    const auto [high, low] = hash(key_, number);
    return (high + ((low >> 12U) + 0.5) * 0x1p-20) * 0x1p-32;
  }

  // By Box and Muller's transform, from the uniform numbers 2n + 1 and 2n + 2.
  double normal(Index n) const {
    const double radius = std::sqrt(-2 * std::log(uniform(2 * n + 1)));
    return radius * std::cos(2 * std::numbers::pi * uniform(2 * n + 2));
  }

  // Which initial state, from the uniform number 0.
  Index start(const Problem& problem, Index member) const {
    const double share = uniform(0);
    Index i = 0;
    while (i + 1 < problem.starts && problem.trajectories.start_shares.at(member, i) < share) ++i;
    return i;
  }

 private:
  using Words = std::array<std::uint32_t, 2>;

  static Words hash(Words key, Index counter) {
    constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
    const std::array schedule{key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDAU};
    std::uint32_t a = key[0];
    std::uint32_t b = key[1] + static_cast<std::uint32_t>(counter);
#pragma GCC unroll 20
    for (std::uint32_t round = 0; round < 20; ++round) {
      a += b;
      b = std::rotl(b, kRotations[round % 8]) ^ a;
      if (round % 4 != 3) continue;
      const std::uint32_t injection = round / 4 + 1;
      a += schedule[injection % 3];
      b += schedule[(injection + 1) % 3] + injection;
    }
    return {a, b};
  }

  Words key_{};
};

}  // namespace quantumdyn
