// What is read off a state without a copy of it: marginals, sums of Pauli strings, and samples.
//
// A state is its `reals`, with each real part followed by its imaginary part. All sums are in
// double precision, and in an order that does not depend on the threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "passes.h"

namespace quantumdyn::circuits {

// A state is read in chunks of at most so many real numbers, which stay in the first cache.
constexpr Index kChunk = 2048;
// A sample is drawn this many qubits at a time, as in readout.py.
constexpr int kSampledAtOnce = 4;

// A smaller state is not worth a second thread.
inline Index shares_for(Index chunks) { return std::clamp<Index>(chunks / 16, 1, kShares); }

// The probabilities of the values of some `places` of the index, of which the first is the lowest.
template <class Real>
void write_marginal(std::span<const Real> reals, const std::vector<int>& places, double* marginal) {
  const Index chunk = std::min(kChunk, std::ssize(reals));
  const Index chunks = std::ssize(reals) / chunk;
  Bits kept = 0;
  for (const int place : places) kept |= bit(place);
  const auto outcome_of = [&](Index amplitude) {
    Index outcome = 0;
    for (Index i = 0; i < std::ssize(places); ++i) outcome |= (amplitude >> places[i] & 1) << i;
    return outcome;
  };
  std::vector<Index> within(chunk / 2);
  for (Index i = 1; i < chunk / 2; ++i) {
    within[i] = (i & (i - 1)) == 0 ? outcome_of(i) : within[i & (i - 1)] | within[i & -i];
  }
  // Chunks that agree in the kept bits are summed. If there are few such groups, each is cut up.
  const Bits kept_above = kept / (chunk / 2);
  const Index groups = bit(count_of(kept_above));
  const Index parts = std::max<Index>(1, shares_for(chunks) / groups);
  const Index outcomes = bit(count_of(kept));
  const Index each = chunks / groups / parts;
  std::vector<double> others((parts - 1) * outcomes);
  std::fill_n(marginal, outcomes, 0.0);
  in_parallel(groups * parts, [&](int, Index task) {
    const Index group = deposited(task / parts, kept_above);
    const Index part = task % parts;
    std::vector<double> squares(chunk);
    for (Index number = part * each; number < (part + 1) * each; ++number) {
      const Real* x = &reals[chunk * (group | deposited(number, ~kept_above))];
      for (Index i = 0; i < chunk; ++i) squares[i] += static_cast<double>(x[i]) * x[i];
    }
    double* own = part == 0 ? marginal : &others[(part - 1) * outcomes];
    own += outcome_of(group * chunk / 2);
    for (Index i = 0; i < chunk / 2; ++i) own[within[i]] += squares[2 * i] + squares[2 * i + 1];
  });
  for (Index i = 0; i < std::ssize(others); ++i) marginal[i % outcomes] += others[i];
}

// The expectation of a Pauli string is ±Σ_r x[r] x[r ^ flips] (−1)^(r · signs) over the reals x.
struct PauliString {
  Bits flips;
  Bits signs;
  double weight;
};

// Strings with the same flips should stand together, since they share their products.
template <class Real>
double pauli_sum(std::span<const Real> reals, const std::vector<PauliString>& strings) {
  const Index chunk = std::min(kChunk, std::ssize(reals));
  const Index chunks = std::ssize(reals) / chunk;
  const auto sign = [](Bits bits) { return __builtin_parityll(bits) != 0 ? -1.0 : 1.0; };
  std::vector<double> totals(shares_for(chunks));
  const Index each = chunks / std::ssize(totals);
  in_parallel(std::ssize(totals), [&](int, Index share) {
    std::vector<Lanes> products(chunk / kLanes);
    Lanes total{};
    for (Index start = share * each * chunk; start < (share + 1) * each * chunk; start += chunk) {
      Bits flips = -1;
      for (const PauliString& string : strings) {
        if (string.flips != flips) {
          flips = string.flips;
          const auto lane_flips = static_cast<int>(flips % kLanes);
          for (Index i = 0; i < chunk; i += kLanes) {
            const Real* x = &reals[start + i];
            const Real* y = &reals[(start + i) ^ (flips - lane_flips)];
            const auto at = [](const Real* z, int lanes) {
              return lanes_of([&](int l) { return static_cast<double>(z[l ^ lanes]); });
            };
            products[i / kLanes] = at(x, 0) * (lane_flips == 0 ? at(y, 0) : at(y, lane_flips));
          }
        }
        Lanes sum{};
        for (Index i = 0; i < chunk; i += kLanes) {
          sum += products[i / kLanes] * sign((start + i) & string.signs);
        }
        total += sum * string.weight * lanes_of([&](int l) { return sign(l & string.signs); });
      }
    }
    totals[share] = sum_of_lanes(total);
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

// Draws indices of amplitudes by descending a tree of sums, with one uniform number a level.
template <class Real>
class Sampler {
 public:
  Sampler(std::span<const Real> reals, int qubits) : reals_(reals), qubits_(qubits) {
    for (int below = kSampledAtOnce; below < qubits; below += kSampledAtOnce) {
      std::vector<double> sums(bit(qubits - below));
      const Index shares = shares_for(std::ssize(sums) / 64);
      const Index level = std::ssize(sums_);
      in_parallel(shares, [&](int, Index share) {
        const Index each = std::ssize(sums) / shares;
        for (Index i = share * each; i < (share + 1) * each; ++i) {
          for (Index k = 0; k < bit(kSampledAtOnce); ++k) {
            sums[i] += weight(level, i << kSampledAtOnce | k);
          }
        }
      });
      sums_.push_back(std::move(sums));
    }
  }

  Index levels() const { return std::ssize(sums_) + 1; }

  Index drawn(const double* draws) const {
    Index index = 0;
    for (Index level = levels() - 1; level >= 0; --level) {
      const int bits = std::min(kSampledAtOnce, qubits_ - kSampledAtOnce * static_cast<int>(level));
      std::array<double, bit(kSampledAtOnce)> edges{};
      double total = 0;
      for (Index k = 0; k < bit(bits); ++k) edges[k] = total += weight(level, index << bits | k);
      // An outcome of no weight gets no room.
      const double point = *draws++ * total;
      const auto is_passed = [&](double edge) { return edge <= point && edge < total; };
      index = index << bits | std::count_if(edges.begin(), edges.begin() + bit(bits), is_passed);
    }
    return index;
  }

 private:
  double weight(Index level, Index i) const {
    if (level > 0) return sums_[level - 1][i];
    const double re = reals_[2 * i];
    const double im = reals_[2 * i + 1];
    return re * re + im * im;
  }

  std::span<const Real> reals_;
  int qubits_;
  std::vector<std::vector<double>> sums_;
};

}  // namespace quantumdyn::circuits
