// A space that keeps the terms of its last series, and so knows the state all through the step.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "kronecker.h"
#include "space.h"

namespace quantumdyn {

// Flat states in whole vectors: one of each small system in its lane, or one large system along
// them, filled up with zeros. A number that belongs to a large system is the same in every lane.
using Flat = std::vector<Lanes>;

template <Space Base>
class Taped : public Base {
 public:
  static constexpr bool kIsLarge = Base::kWidth == 1;

  template <class... Arguments>
  explicit Taped(const Problem& problem, const Arguments&... arguments)
      : Base(problem, arguments...),
        levels_(problem.levels),
        dimension_(problem.dimension()),
        length_(kIsLarge ? (dimension_ + kLanes - 1) / kLanes : dimension_),
        is_matrix_(problem.is_matrix) {}

  Lanes start_series(Vector which) {
    count_ = 0;
    load_state(next_on_tape());
    return Base::start_series(which);
  }

  template <int kDegree>
  Lanes add_term(const Fit& fit, int m, double weight, Mask summed) {
    const Lanes norm = Base::template add_term<kDegree>(fit, m, weight, summed);
    Flat& kept = next_on_tape();
    if constexpr (kIsLarge) {
      Base::copy_term(fit, m + 1, numbers(kept));
    } else {
      const Lanes* term = Base::term(m + 1).data();
      for (Index i = 0; i < length_; ++i) kept[i] = summed ? term[i] : Lanes{};
    }
    return norm;
  }

  Flat new_flat() const { return Flat(length_); }

  void load_state(Flat& y) {
    if constexpr (kIsLarge) {
      std::ranges::copy(Base::read(kState, 0), numbers(y));
    } else {
      std::copy_n(Base::vectors_[kState].begin(), length_, y.begin());
    }
  }

  void store_state(const Flat& y) {
    if constexpr (kIsLarge) {
      std::memcpy(Base::flat().data(), y.data(), dimension_ * sizeof(double));
      Base::write(kState, 0);
    } else {
      std::ranges::copy(y, Base::vectors_[kState].begin());
    }
  }

  // The state at the fraction `s` of the last step and its derivative by that, by Horner's rule.
  void interpolate(Lanes s, Flat& y, Flat& slope) const {
    const auto rows = [&]<int kCount>(Index first) {
      std::array<Lanes, kCount> values{};
      std::array<Lanes, kCount> slopes{};
      for (int m = count_ - 1; m >= 0; --m) {
        const Lanes* term = &tape_[m][first];
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i) {
          slopes[i] = slopes[i] * s + values[i];
          values[i] = values[i] * s + term[i];
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        y[first + i] = values[i];
        slope[first + i] = slopes[i];
      }
    };
    Index first = 0;
    for (; first + 4 <= length_; first += 4) rows.template operator()<4>(first);
    for (; first < length_; ++first) rows.template operator()<1>(first);
  }

  // Re⟨a|b⟩.
  Lanes dot(const Flat& a, const Flat& b) const {
    Lanes even{};
    Lanes odd = length_ % 2 == 1 ? a.back() * b.back() : Lanes{};
    for (Index i = 0; i + 1 < length_; i += 2) {
      even += a[i] * b[i];
      odd += a[i + 1] * b[i + 1];
    }
    return kIsLarge ? filled(sum_of_lanes(even + odd)) : even + odd;
  }

  // |⟨a|b⟩|².
  Lanes squared_overlap(const Flat& a, const Flat& b) const {
    Lanes im{};
    for (Index i = 0; !is_matrix_ && i < dimension_; i += 2) {
      im += element(a, i) * element(b, i + 1) - element(a, i + 1) * element(b, i);
    }
    const Lanes re = dot(a, b);
    return re * re + im * im;
  }

  // The squared norm of a vector, or the trace of a matrix. And its derivative along a `slope`.
  Lanes weight(const Flat& y) const { return is_matrix_ ? trace(y) : dot(y, y); }
  Lanes slope_of_weight(const Flat& y, const Flat& slope) const {
    return is_matrix_ ? trace(slope) : 2 * dot(y, slope);
  }
  // The factor that takes a state of this weight to one.
  Lanes normaliser(Lanes weight) const { return 1 / (is_matrix_ ? weight : sqrt(weight)); }

  // One system's state, until `flat` is next used.
  std::span<const double> in_lane(const Flat& y, int lane) {
    const std::span<double> flat = Base::flat();
    for (Index i = 0; i < dimension_; ++i) flat[i] = kIsLarge ? numbers(y)[i] : y[i][lane];
    return flat;
  }

  // GCC and Clang let a vector be read as its elements.
  static double* numbers(Flat& y) { return reinterpret_cast<double*>(y.data()); }
  static const double* numbers(const Flat& y) { return reinterpret_cast<const double*>(y.data()); }

 private:
  static Lanes element(const Flat& y, Index i) { return kIsLarge ? filled(numbers(y)[i]) : y[i]; }

  Lanes trace(const Flat& y) const {
    Lanes sum{};
    for (Index i = 0; i < levels_; ++i) sum += element(y, i * (levels_ + 1));
    return sum;
  }

  Flat& next_on_tape() {
    if (count_ == std::ssize(tape_)) tape_.push_back(new_flat());
    return tape_[count_++];
  }

  Index levels_;
  Index dimension_;
  Index length_;
  bool is_matrix_;
  std::vector<Flat> tape_;
  int count_ = 0;
};

// The action of a sum of terms on flat states. Small systems list its elements, and a large one
// walks over its Kronecker products each time, which needs no memory.
template <class S>
class FlatAction {
 public:
  FlatAction(const Problem& problem, const std::vector<Term>& terms)
      : problem_(&problem), terms_(&terms) {}

  void assemble(const Members& members) {
    members_ = members;
    elements_.clear();
    for (int lane = 0; !S::kIsLarge && lane < kLanes; ++lane) {
      std::size_t place = 0;
      for_each_element(members[lane], [&](Index row, Index column, double value) {
        if (lane == 0) elements_.push_back({row, column, Lanes{}});
        elements_[place++].value[lane] = value;
      });
    }
  }

  // result += factor · A y
  void add(Lanes factor, const Flat& y, Flat& result) const {
    if constexpr (S::kIsLarge) {
      const double* source = S::numbers(y);
      double* target = S::numbers(result);
      for_each_element(members_[0], [&, own = factor[0]](Index row, Index column, double value) {
        target[row] += own * value * source[column];
      });
    } else {
      for (const Element& x : elements_) result[x.row] += factor * x.value * y[x.column];
    }
  }

 private:
  struct Element {
    Index row;
    Index column;
    Lanes value;
  };

  template <class Visit>
  void for_each_element(Index member, const Visit& visit) const {
    for (const Term& term : *terms_) for_each_real_element(*problem_, term, member, visit);
  }

  const Problem* problem_;
  const std::vector<Term>* terms_;
  Members members_{};
  std::vector<Element> elements_;
};

}  // namespace quantumdyn
