// The algebra of small systems, one in each lane of a vector.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "../slice_kernel.h"
#include "../small_systems.h"
#include "algebra.h"

namespace quantumdyn {

// A vector of doubles may be read as doubles.
inline Lanes* as_rows(double* state) { return reinterpret_cast<Lanes*>(state); }
inline const Lanes* as_rows(const double* state) { return reinterpret_cast<const Lanes*>(state); }
inline const double* as_state(const Lanes* rows) { return reinterpret_cast<const double*>(rows); }

class SmallAlgebra final : public Algebra {
 public:
  // There is a pattern for each of the setting's generators.
  SmallAlgebra(const Setting& setting, const std::vector<Pattern>& patterns)
      : setting_(setting), rows_(patterns[0].rows) {
    for (std::size_t i = 0; i < patterns.size(); ++i) {
      generators_.emplace_back(setting.generators[i], patterns[i]);
    }
    if (!setting.variation.is_reverse) return;
    for (const int drive : setting.moving_operators) {
      std::vector<Place> places;
      for (const Term& term : setting.problem.drives[drive].terms) {
        if (!setting.variation.moves(term)) continue;
        for_each_real_element(setting.problem, term, 0, [&](Index row, Index column, double) {
          places.push_back({row, column});
        });
      }
      std::ranges::sort(places);
      places.erase(std::unique(places.begin(), places.end()), places.end());
      slopes_.push_back({places, std::vector<Lanes>(places.size())});
    }
  }

  Index rows() const { return rows_; }

  template <int kLongest>
  SliceKernel<kLongest> kernel(int generator) const {
    return {generators_[generator].pattern_, generators_[generator].values_.data()};
  }

  int width() const override { return kLanes; }
  Index bytes_in_a_state() const override { return rows_ * Index{sizeof(Lanes)}; }

  void assemble(const Members& members) override {
    for (Generator& generator : generators_) generator.build(members);
    for (Slopes& slopes : slopes_) std::ranges::fill(slopes.sums, Lanes{});
    // A member that failed may have left NaN where zeros are expected.
    for (std::vector<Lanes>& state : states_) std::ranges::fill(state, Lanes{});
  }

  const std::vector<Scale>& scales(int generator) const override {
    return generators_[generator].scales();
  }

  void read(const double* state, int lane, std::span<double> flat) override {
    for (std::size_t i = 0; i < flat.size(); ++i) flat[i] = state[i * kLanes + lane];
  }

  void write(double* state, int lane, std::span<const double> flat) override {
    for (std::size_t i = 0; i < flat.size(); ++i) state[i * kLanes + lane] = flat[i];
  }

  void combine(std::span<const Weighted> parts, double* result) override {
    for (Index row = 0; row < rows_; row += kSlice) {
      Slice sum;
      for (const auto& [weight, state] : parts) sum.add(weight, slice_at(state, row));
      sum.store_at(as_rows(result) + row);
    }
  }

  Lanes overlap(const double* x, const double* y) override {
    Lanes sum{};
    for (Index row = 0; row < rows_; row += kSlice) sum += slice_at(x, row).dot(slice_at(y, row));
    return sum;
  }

  double act(int generator, std::span<const Weighted> inputs, const Weighted& added,
             const Weighted& more, double* result) override {
    const Generator& own = generators_[generator];
    const Lanes* value = own.values_.data();
    const int* column = own.pattern_.columns.data();
    const Pattern::Section* section = own.pattern_.sections.data();
    for (Index row = 0; const int count : own.pattern_.sections_in_slice) {
      Slice sum;
      if (added.state != nullptr) sum.add(added.weight, slice_at(added.state, row));
      if (more.state != nullptr) sum.add(more.weight, slice_at(more.state, row));
      for (const auto* end = section + count; section < end; ++section) {
        const auto& [weight, y] = inputs[section->drive];
        sum.add(weight, act_with_section(value, column, section->length, as_rows(y)));
      }
      sum.store_at(as_rows(result) + row);
      row += kSlice;
    }
    return 0;
  }

  void add_slopes(int moving, const Weighted& x, const double* y) override {
    Lanes* sum = slopes_[moving].sums.data();
    const auto [weight, state] = x;
    for (const auto& [row, column] : slopes_[moving].places) {
      *sum++ += weight * as_rows(state)[row] * as_rows(y)[column];
    }
  }

  void pull_back_slopes(int lane, Index member, const Gradient& gradient) override {
    for (std::size_t i = 0; i < slopes_.size(); ++i) {
      const Slopes& own = slopes_[i];
      const auto slope = [&](Index row, Index column) {
        const auto found = std::ranges::lower_bound(own.places, Place{row, column});
        return own.sums[found - own.places.begin()][lane];
      };
      for (const Term& term : setting_.problem.drives[setting_.moving_operators[i]].terms) {
        if (!setting_.variation.moves(term)) continue;
        pull_back_real_elements(setting_.problem, term, member, gradient, slope);
      }
    }
  }

 private:
  struct Generator : SmallSystems {
    Generator(const Problem& problem, const Pattern& pattern) : SmallSystems(problem, pattern) {}
    using SmallSystems::build;
    using SmallSystems::pattern_;
    using SmallSystems::values_;
  };

  using Place = std::array<Index, 2>;  // a row and a column
  struct Slopes {
    std::vector<Place> places;
    std::vector<Lanes> sums;
  };

  static Slice slice_at(const double* state, Index row) { return Slice::at(as_rows(state) + row); }

  double* new_state() override {
    return reinterpret_cast<double*>(states_.emplace_back(rows_).data());
  }

  const Setting& setting_;
  Index rows_;
  std::deque<Generator> generators_;
  std::vector<Slopes> slopes_;
  std::vector<std::vector<Lanes>> states_;
};

}  // namespace quantumdyn
