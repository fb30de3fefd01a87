// The series of one large system.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "large_system.h"
#include "space.h"

namespace quantumdyn {

class LargeSpace : public LargeSystem {
 public:
  static constexpr int kWidth = 1;

  LargeSpace(const Problem& problem, const Layout& layout, const Monitor* monitor)
      : LargeSystem(problem, layout, monitor),
        inputs_(problem.drives.size()),
        mixed_(problem.drives.size()) {}

  void assemble(const Members& members) {
    if (!operators_ || members[0] != member_) {
      member_ = members[0];
      operators_.emplace(problem_, layout_, member_);
      set_cost(operators().action());
    }
    // A member that failed may have left NaN where zeros are expected.
    for (Storage& storage : vectors_) storage.clear(size_);
    for (Storage& storage : history_) storage.clear(size_);
    for (Storage& storage : mixed_) storage.clear(size_);
    clear_transposes();
    sum_.clear(size_);
  }

  const std::vector<Scale>& scales() const { return operators().scales(); }

  // It borrows the memory of the sum, which is idle between two series.
  std::span<double> flat() {
    return {sum_.data(size_), static_cast<std::size_t>(problem_.dimension())};
  }

  std::span<double> read(Vector which, int /*lane*/) {
    copy(vectors_[which].data(size_), flat().data(),
         [](double& own, double& other) { other = own; });
    return flat();
  }

  void write(Vector which, int /*lane*/) {
    copy(vectors_[which].data(size_), flat().data(),
         [](double& own, double& other) { own = other; });
  }

  Lanes start_series(Vector which) {
    first_term_ = vectors_[which].data(size_);
    return filled(norm_after([&](Room&, Index row, Index first, Index end) {
      Lanes squares{};
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        const double* y = first_term_ + place(plane, row);
        for (Index i = first; i < end; i += kLanes) squares += load(y + i) * load(y + i);
      }
      return squares;
    }));
  }

  template <int kDegree>
  Lanes add_term(const Fit& fit, int m, double weight, Mask /*summed*/) {
    sharing_.start_term();
    const int ring = std::max(fit.degree + 1, 2);
    const auto term = [&](int i) {
      return i == 0 ? first_term_ : history_[(i - 1) % ring].data(size_);
    };
    std::array<const double*, kSamples> earlier{};
    for (int j = 0; j <= std::min(fit.degree, m); ++j) earlier[j] = term(m - j);
    for (std::size_t d = 0; d < inputs_.size(); ++d) {
      const Polynomial& polynomial = fit.polynomials[d];
      const int degree = std::min(fit.degrees[d], m);
      inputs_[d] = {earlier[0], weight * polynomial[0][0]};
      if (degree == 0) continue;
      double* mixed = mixed_[d].data(size_);
      convolve(polynomial, std::span(earlier).first(degree + 1), mixed);
      inputs_[d] = {mixed, weight};
    }
    double* sum = sum_.data(size_);
    return filled(
        act(earlier[0], {term(m + 1), nullptr, 0, sum, m == 0 ? first_term_ : sum, 1, 1}));
  }

  // Copies the latest term y_m, with m > 0, in the order of `flat`.
  void copy_term(const Fit& fit, int m, double* target) {
    double* term = history_[(m - 1) % std::max(fit.degree + 1, 2)].data(size_);
    copy(term, target, [](double& own, double& other) { other = own; });
  }

  void finish_series(Vector which, Mask accepted) {
    if (accepted[0] != 0) std::swap(vectors_[which], sum_);
  }

  // For a constant generator A, a recurrence y_{m+1} = factor · A y_m + keep · y_{m-1} from the
  // start of a series. The sum begins as `first_weight` · y_0 and gains `weight` · y_{m+1}.
  struct Recurrence {
    double factor;
    double keep;
    double first_weight;
    double weight;
  };

  // Returns the norm of y_{m+1}.
  double recur(const Fit& fit, int m, Recurrence rule) {
    sharing_.start_term();
    const auto term = [&](int i) { return i == 0 ? first_term_ : history_[i % 2].data(size_); };
    for (std::size_t d = 0; d < inputs_.size(); ++d) {
      inputs_[d] = {term(m), rule.factor * fit.polynomials[d][0][0]};
    }
    double* sum = sum_.data(size_);
    if (m == 0)
      return act(term(0), {term(1), nullptr, 0, sum, term(0), rule.first_weight, rule.weight});
    return act(term(m), {term(m + 1), term(m - 1), rule.keep, sum, sum, 1, rule.weight});
  }

  // Start a series from the numbers in `flat`, and leave the state as it is.
  double start_series_from_flat() {
    first_term_ = history_[0].data(size_);
    double squares = 0;
    copy(first_term_, flat().data(), [&](double& own, double& other) {
      own = other;
      squares += own * own;
    });
    return std::sqrt(squares);
  }

 private:
  const Operators& operators() const { return *operators_; }  // NOLINT: `assemble` comes first.

  // Acts on the `inputs_`, and returns the norm.
  double act(const double* latest, Update update) {
    return LargeSystem::act(operators().action(), inputs_, latest, update);
  }

  // mixed = Σ_j c_j y_{m-j}.
  void convolve(const Polynomial& polynomial, std::span<const double* const> earlier,
                double* mixed) {
    for_each_tile([&](Index, Room&, Index row, Index first, Index end) {
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        const Index start = place(plane, row);
        for_each_block(start + first, start + end, [&]<int kCount>(Index i) {
          Sums<kCount> sums;
          for (std::size_t j = 0; j < earlier.size(); ++j)
            sums.add(polynomial[j][0], earlier[j] + i);
          sums.store_at(mixed + i);
        });
      }
    });
  }

  Index member_ = 0;
  std::optional<Operators> operators_;
  std::vector<Input> inputs_;

  std::array<Storage, 2> vectors_;
  Storage sum_;
  std::array<Storage, kSamples> history_;  // a ring of the terms that the next one needs
  std::vector<Storage> mixed_;             // for each drive that varies, what it acts on
  double* first_term_ = nullptr;
};

static_assert(Space<LargeSpace>);

}  // namespace quantumdyn
