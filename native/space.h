// What the time loop asks of a space: it holds the states, and acts on them.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

#include "fit.h"
#include "simd.h"

namespace quantumdyn {

// The most terms that the series of one step may have.
constexpr int kMostTerms = 64;

// Beside the state, a motion with gain carries a stand-in for its error. See gain.h.
enum Vector : std::uint8_t { kState, kShadow };

template <class S>
concept Space = requires(S space, Members members, Vector which, Fit fit, Mask mask) {
  // How many of the lanes hold a system.
  { S::kWidth } -> std::convertible_to<int>;
  // Build the operators of these members, and clear the vectors.
  space.assemble(members);
  { space.scales() } -> std::convertible_to<const std::vector<Scale>&>;
  // Copy one lane's vector to and from `flat`, which keeps it until the next series starts.
  { space.flat() } -> std::same_as<std::span<double>>;
  { space.read(which, 0) } -> std::same_as<std::span<double>>;
  space.write(which, 0);
  // Take the vector as y_0, and return its norm.
  { space.start_series(which) } -> std::same_as<Lanes>;
  // Find y_{m+1} = weight · Σ_d A_d Σ_j c_dj y_{m-j}, add it to the sum in these lanes, and
  // return its norm. The degree is at least that of the fit.
  { space.template add_term<0>(fit, 0, 1.0, mask) } -> std::same_as<Lanes>;
  // Replace the vector by the sum of the terms, in these lanes.
  space.finish_series(which, mask);
};

}  // namespace quantumdyn
