// The algebra of one large system, which takes the first lane.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "../large_system.h"
#include "algebra.h"
#include "product_slopes.h"

namespace quantumdyn {

class LargeAlgebra final : public Algebra, LargeSystem {
 public:
  LargeAlgebra(const Setting& setting, const Layout& layout)
      : LargeSystem(setting.problem, layout, nullptr), setting_(setting) {}

  // One with the same operators and scratch memory of its own, for a second thread.
  LargeAlgebra& twin() {
    if (!twin_) twin_ = std::make_unique<LargeAlgebra>(setting_, layout_);
    return *twin_;
  }

  using LargeSystem::may_share_actions;

  int width() const override { return 1; }
  Index bytes_in_a_state() const override { return size_ * Index{sizeof(double)}; }

  void assemble(const Members& members) override {
    if (!generators_ || members[0] != member_) {
      member_ = members[0];
      generators_.reset();
      if (twin_) twin_->generators_.reset();
      generators_ = std::make_shared<std::deque<Operators>>();
      for (const Problem& generator : setting_.generators) {
        generators_->emplace_back(generator, layout_, member_);
      }
    }
    start_with(generators_);
    if (twin_) twin_->start_with(generators_);
    slopes_.clear();
    for (std::size_t i = 0; setting_.variation.is_reverse && i < setting_.moving_operators.size();
         ++i) {
      slopes_.push_back(new_slopes(problem_.drives[setting_.moving_operators[i]]));
    }
  }

  const std::vector<Scale>& scales(int generator) const override {
    return (*generators_)[generator].scales();
  }

  void read(const double* state, int /*lane*/, std::span<double> flat) override {
    LargeSystem::copy(state, flat.data(), [](double own, double& other) { other = own; });
  }

  void write(double* state, int /*lane*/, std::span<const double> flat) override {
    LargeSystem::copy(state, flat.data(), [](double& own, double other) { own = other; });
  }

  void combine(std::span<const Weighted> parts, double* result) override {
    for_each_run_of_a_state([&](Index, Index first, Index end) {
      for_each_block(first, end, [&]<int kCount>(Index i) {
        Sums<kCount> sums;
        for (const Weighted& part : parts) sums.add(part.weight[0], part.state + i);
        sums.store_at(result + i);
      });
    });
  }

  // The values Σ_m terms[m] · xᵐ of a series at these points. They may take the place of its terms.
  void evaluate(std::span<const double* const> terms, std::span<const double> points,
                std::span<double* const> values) {
    powers_.clear();
    for (const double x : points) {
      for (std::size_t m = 0; m < terms.size(); ++m)
        powers_.push_back(m == 0 ? 1 : x * powers_.back());
    }
    // A block of the terms stays in the fastest cache while it serves all points.
    for_each_run_of_a_state([&](Index, Index first, Index end) {
      thread_local std::vector<double> blocks;
      blocks.resize(points.size() * kBlock);
      for_each_block(first, end, [&]<int kCount>(Index i) {
        for (std::size_t point = 0; point < points.size(); ++point) {
          const double* powers = &powers_[point * terms.size()];
          // The smallest terms come first, so that a small change is rounded only once.
          Sums<kCount> sums;
          for (Index m = std::ssize(terms) - 1; m >= 0; --m) sums.add(powers[m], terms[m] + i);
          sums.store_at(&blocks[point * kBlock]);
        }
        for (std::size_t point = 0; point < points.size(); ++point)
          std::copy_n(&blocks[point * kBlock], kCount * kLanes, values[point] + i);
      });
    });
  }

  Lanes overlap(const double* x, const double* y) override {
    overlaps_.assign(task_count(), Lanes{});
    for_each_run_of_a_state([&](Index task, Index first, Index end) {
      std::array<Lanes, 2> halves{};
      for_each_block(first, end, [&]<int kCount>(Index i) {
        Sums<kCount> products;
        products.add(1, x + i, y + i);
        products.each([&](Lanes product, Index k) { halves[k % 2] += product; });
      });
      overlaps_[task] += halves[0] + halves[1];
    });
    double sum = 0;
    for (const Lanes& of_a_task : overlaps_) sum += sum_of_lanes(of_a_task);
    return filled(sum);
  }

  double act(int generator, std::span<const Weighted> inputs, const Weighted& added,
             const Weighted& more, double* result) override {
    sharing_.start_term();
    inputs_.clear();
    for (const auto& [weight, state] : inputs) inputs_.push_back({state, weight[0]});
    // Only one input that several drives share is spared its further transpositions.
    const auto repeated = std::ranges::find_if(inputs_, [&](const Input& x) {
      return !problem_.is_matrix || std::ranges::count(inputs_, x.state, &Input::state) > 1;
    });
    return LargeSystem::act(
        (*generators_)[generator].action(), inputs_,
        repeated == inputs_.end() ? nullptr : repeated->state,
        {result, added.state, added.weight[0], nullptr, more.state, more.weight[0], 0});
  }

  void add_slopes(int moving, const Weighted& x, const double* y) override {
    std::vector<ProductSlopes>& products = slopes_[moving].products;
    const Index second = place(layout_.planes - 1, 0);
    ProductSlopes::Planes planes{x.state, x.state + second, y, y + second, x.weight[0]};
    if (problem_.is_matrix) {
      planes.second_y = nullptr;
      if (std::ranges::any_of(products, &ProductSlopes::needs_second_x)) {
        transpose(x.state, transposed_x_.data(size_));
        planes.second_x = transposed_x_.data(size_);
      }
    }
    const Index chunks = std::ranges::max_element(products, {}, &ProductSlopes::chunks)->chunks();
    run_tasks(chunks, [&](int, Index chunk) {
      for (ProductSlopes& product : products) {
        if (chunk < product.chunks()) product.add(chunk, planes);
      }
    });
  }

  void pull_back_slopes(int /*lane*/, Index member, const Gradient& gradient) override {
    for (const Slopes& slopes : slopes_) {
      for (const auto& [term, number] : slopes.terms) {
        const ProductSlopes& product = slopes.products[number];
        const auto pull_back = [&](std::span<const Factor> factors, int side, Complex value) {
          const auto slope_of_run = [&](Index row, Index column, Index length) {
            Complex sum;
            for (Index i = 0; i < length; ++i) {
              sum +=
                  side == 0 ? product.by_a(row + i, column + i) : product.by_b(row + i, column + i);
            }
            return sum;
          };
          const auto [covered, end] = layout_.span_of_side(side);
          return gradient.add_runs(factors, covered, end, member, value, slope_of_run);
        };
        const auto [front, back] = layout_.sides_of(*term);
        const Complex coefficient = coefficient_of(*term, member);
        const bool is_behind = front.empty();
        gradient.add_coefficients(
            *term, member, pull_back(is_behind ? back : front, is_behind ? 1 : 0, coefficient));
        if (!is_behind && moves(back)) pull_back(back, 1, {1, 0});
      }
    }
  }

 private:
  // Those of one drive. The terms that act on the row index alone share a product, as do those on
  // the column index alone.
  struct Slopes {
    std::vector<ProductSlopes> products;
    std::vector<std::pair<const Term*, std::size_t>> terms;  // with the number of their product
  };

  void start_with(const std::shared_ptr<std::deque<Operators>>& generators) {
    generators_ = generators;
    set_cost((*generators_)[Setting::kWhole].action());
    // A member that failed may have left NaN where zeros are expected.
    for (Storage& state : states_) state.clear(size_);
    transposed_x_.clear(size_);
    clear_transposes();
  }

  Slopes new_slopes(const Drive& drive) const {
    Slopes slopes;
    std::array<std::vector<const Term*>, 2> one_sided;
    for (const Term& term : drive.terms) {
      if (!setting_.variation.moves(term)) continue;
      const auto [front, back] = layout_.sides_of(term);
      if (front.empty() || back.empty()) {
        one_sided[front.empty() ? 1 : 0].push_back(&term);
        continue;
      }
      const Parts parts(term);
      slopes.terms.emplace_back(&term, slopes.products.size());
      slopes.products.emplace_back(layout_, triplets(front, 0, coefficient_of(term, member_)),
                                   triplets(back, 1, {1, 0}),
                                   ProductSlopes::Wanted{true, moves(back), parts.re, parts.im});
    }
    for (int side = 0; side < 2; ++side) {
      if (one_sided[side].empty()) continue;
      std::array sides{triplets({}, 0, {1, 0}), triplets({}, 1, {1, 0})};
      sides[side].clear();
      ProductSlopes::Wanted wanted{.a = side == 0, .b = side == 1};
      for (const Term* term : one_sided[side]) {
        const std::vector<Triplet> own = triplets(term->factors, side, {1, 0});
        sides[side].insert(sides[side].end(), own.begin(), own.end());
        wanted.re |= Parts(*term).re;
        wanted.im |= Parts(*term).im;
        slopes.terms.emplace_back(term, slopes.products.size());
      }
      slopes.products.emplace_back(layout_, std::move(sides[0]), sides[1], wanted);
    }
    return slopes;
  }

  bool moves(std::span<const Factor> factors) const {
    return std::ranges::any_of(factors,
                               [&](const Factor& x) { return setting_.variation.moves(x.values); });
  }

  std::vector<Triplet> triplets(std::span<const Factor> factors, int side, Complex value) const {
    return layout_.triplets(factors, side, member_, value);
  }

  // Calls `f(task, first, end)` on stretches that together cover the numbers of a state.
  template <class F>
  void for_each_run_of_a_state(const F& f) {
    for_each_tile([&](Index task, Room&, Index row, Index first, Index end) {
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        f(task, place(plane, row) + first, place(plane, row) + end);
      }
    });
  }

  double* new_state() override { return states_.emplace_back().data(size_); }

  const Setting& setting_;
  Index member_ = 0;
  std::shared_ptr<std::deque<Operators>> generators_;
  std::unique_ptr<LargeAlgebra> twin_;
  std::vector<Slopes> slopes_;
  std::vector<Storage> states_;
  Storage transposed_x_;
  std::vector<Input> inputs_;
  std::vector<Lanes> overlaps_;
  std::vector<double> powers_;
};

}  // namespace quantumdyn
