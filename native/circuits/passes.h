// One pass over a state, in place: forward, or backward for the adjoint method.
//
// Each thread copies a tile into a buffer of its own, takes the steps there, and copies it back.
// In the state itself a tile's parts lie a power of two apart, and would evict each other.
#pragma once

#include <algorithm>
#include <vector>

#include "../threads.h"
#include "phases.h"

namespace quantumdyn::circuits {

// The tiles that a thread holds take 2^this bytes, which is half of a common second-level cache.
constexpr int kTileByteBits = 19;
// Memory is read in runs of at least 2^this bytes.
constexpr int kRunByteBits = 10;
// Sums are taken in this many parts on any number of threads, so that their rounding is the same.
constexpr Index kShares = 64;

// For a thread that holds `states` tiles at once.
template <class Real>
Tiling tiling_for(int states) {
  const int amplitude_bits = lowest_of(2 * sizeof(Real));
  return {Amplitudes<Real>::kLaneBits, kRunByteBits - amplitude_bits,
          kTileByteBits - amplitude_bits - lowest_of(states)};
}

// The lowest bits of `number`, moved to the places of the bits in `mask`.
inline Index deposited(Index number, Bits mask) {
  Index result = 0;
  for (; number != 0; number >>= 1, mask &= mask - 1) result |= (number & 1) * (mask & -mask);
  return result;
}

// A pass reads one and writes the other, which may be the same.
template <class Real>
struct State {
  const Real* source;
  Real* target;
};

template <class Real>
class PassRunner {
  using A = Amplitudes<Real>;

 public:
  PassRunner(const Schedule& schedule, const Pass& pass, const Values& values,
             const Monitor* monitor)
      : pass_(pass),
        values_(values),
        monitor_(monitor),
        outside_((bit(schedule.qubits) - 1) & ~pass.tile),
        vectors_(bit(schedule.tile_bits - A::kLaneBits)),
        offsets_(vectors_),
        exits_(vectors_),
        numbers_(pass.numbers) {
    Bits places = pass.tile & ~Bits{A::kWidth - 1};
    for (int slot = A::kLaneBits; places != 0; ++slot, places &= places - 1) {
      for (Index i = 0, half = bit(slot - A::kLaneBits); i < half; ++i) {
        offsets_[half + i] = offsets_[i] | (places & -places);
        exits_[half + i] = exits_[i] | bit(pass.exits[slot] - A::kLaneBits);
      }
    }
    for (const Step& step : pass.steps) {
      Complex* own = numbers_.data() + step.first_number;
      if (step.kind == Step::kMatrix) write_matrix(*step.gate, values, own);
      for (const Phase& phase : step.phases) values.write_matrix(*phase.element, own++);
    }
    entries_ = rounded(false, false);
  }

  void forward(State<Real> state) const {
    const Bits visited = pass_.fills ? outside_ : outside_ & ~pass_.blank;
    for_each_tile(visited, 1, [&](Index, Index start, Tile<Real> tile, PhaseKernel<Real>& phases) {
      for (Index i = 0; i < vectors_; ++i) {
        const Index place = start | offsets_[i];
        tile[i] = (place & pass_.blank) != 0 ? A{} : A::read(state.source + 2 * place);
      }
      if ((start & pass_.blank) == 0) {
        for (const Step& step : pass_.steps) take(step, entries_, start, tile, phases);
      }
      for (Index i = 0; i < vectors_; ++i) {
        tile[exits_[i]].write(state.target + 2 * (start | offsets_[i]));
      }
    });
  }

  // Undoes each gate U on the state, and applies its transpose to the cotangent. Between the two,
  // their overlaps are the gradient by U.
  void backward(State<Real> state, State<Real> cotangent, Gradient& gradient) const {
    const std::vector<Real> inverses = rounded(true, true);
    const std::vector<Real> transposes = rounded(true, false);
    const Bits visited = outside_ & ~pass_.blank;
    std::vector<std::vector<Complex>> overlaps(shares_of(visited));
    for_each_tile(visited, 2, [&](Index share, Index start, Tile<Real> both, auto& phases) {
      const Tile<Real> x = both.first(vectors_);
      const Tile<Real> y = both.last(vectors_);
      overlaps[share].resize(pass_.numbers);
      for (Index i = 0; i < vectors_; ++i) {
        x[exits_[i]] = A::read(state.source + 2 * (start | offsets_[i]));
        y[exits_[i]] = A::read(cotangent.source + 2 * (start | offsets_[i]));
      }
      for (auto step = pass_.steps.rbegin(); step != pass_.steps.rend(); ++step) {
        Complex* own = overlaps[share].data() + step->first_number;
        const auto turns = [](const Phase& phase) { return phase.element->turns; };
        if (std::ranges::any_of(step->phases, turns)) {
          phases.add_overlaps(y, x, start, step->phases, own);
        }
        take(*step, inverses, start, x, phases);
        if (step->gate != nullptr && step->controls.admits(start) && step->gate->has_gradient()) {
          with_kernel<Real>(step->slots, step->controls,
                            [&](const auto& kernel) { kernel.add_overlaps(y, x, own); });
        }
        take(*step, transposes, start, y, phases);
      }
      for (Index i = 0; i < vectors_; ++i) {
        x[i].write(state.target + 2 * (start | offsets_[i]));
        y[i].write(cotangent.target + 2 * (start | offsets_[i]));
      }
    });
    add_to(gradient, overlaps);
  }

 private:
  std::vector<Real> rounded(bool is_transposed, bool is_conjugated) const {
    std::vector<Real> parts;
    parts.reserve(2 * numbers_.size());
    const auto add = [&](Complex z) {
      parts.push_back(static_cast<Real>(z.re));
      parts.push_back(static_cast<Real>(is_conjugated ? -z.im : z.im));
    };
    for (const Step& step : pass_.steps) {
      const Complex* own = numbers_.data() + step.first_number;
      const Index size = step.kind == Step::kMatrix ? step.gate->size() : 0;
      for (Index i = 0; i < size; ++i) {
        for (Index j = 0; j < size; ++j) add(own[is_transposed ? j * size + i : i * size + j]);
      }
      std::for_each_n(own, step.phases.size(), add);
    }
    return parts;
  }

  static Index shares_of(Bits visited) { return std::min(kShares, bit(count_of(visited))); }

  template <class F>
  void for_each_tile(Bits visited, int states, F f) const {
    const Index each = bit(count_of(visited)) / shares_of(visited);
    in_parallel(shares_of(visited), [&](int, Index share) {
      thread_local std::vector<A> buffer;
      if (std::ssize(buffer) < states * vectors_) buffer.resize(states * vectors_);
      PhaseKernel<Real> phases(vectors_);
      for (Index number = share * each; number < (share + 1) * each; ++number) {
        if (monitor_ != nullptr) monitor_->throw_if_stopped();
        f(share, deposited(number, visited), Tile<Real>(buffer).first(states * vectors_), phases);
      }
    });
  }

  [[gnu::noinline]] static void take(const Step& step, const std::vector<Real>& numbers,
                                     Index start, Tile<Real> tile, PhaseKernel<Real>& phases) {
    const Real* own = numbers.data() + 2 * step.first_number;
    if (step.kind == Step::kLaneSwap) {
      swap_lanes<Real>(tile, step.slots[0], step.slots[1]);
    } else if (step.kind == Step::kPhases) {
      phases.multiply(tile, start, step.phases, own);
    } else if (step.controls.admits(start)) {
      with_kernel<Real>(step.slots, step.controls,
                        [&](const auto& kernel) { kernel.multiply(tile, own); });
    }
  }

  void add_to(Gradient& gradient, std::vector<std::vector<Complex>>& overlaps) const {
    std::vector<Complex>& totals = overlaps.front();
    for (Index share = 1; share < std::ssize(overlaps); ++share) {
      for (Index i = 0; i < pass_.numbers; ++i) totals[i] += overlaps[share][i];
    }
    for (const Step& step : pass_.steps) {
      Complex* own = totals.data() + step.first_number;
      if (step.gate != nullptr && step.gate->has_gradient()) gradient.add(*step.gate, values_, own);
      for (const Phase& phase : step.phases) {
        const Element& element = *phase.element;
        if (element.turns && values_.holds(element)) gradient.angles[element.angle] -= own->im;
        ++own;
      }
    }
  }

  const Pass& pass_;
  const Values& values_;
  const Monitor* monitor_;
  Bits outside_;
  Index vectors_;
  // For each vector of a tile, in the order of memory: where it lies, and which is stored there.
  std::vector<Index> offsets_;
  std::vector<Index> exits_;
  std::vector<Complex> numbers_;
  std::vector<Real> entries_;  // the same in the working precision
};

}  // namespace quantumdyn::circuits
