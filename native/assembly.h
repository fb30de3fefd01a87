// From the Kronecker products of a problem to the real action of a large space.
//
// Each drive has two inputs: one for the real part of its operator, and one for the imaginary part.
// For a vector those are its two planes. If a complex map turns a packed matrix Y into Z, the
// packed result is Re Z - (Im Z)ᵀ, so there the second input is Yᵀ and the two sides change places.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "action.h"
#include "fit.h"
#include "kronecker.h"

namespace quantumdyn {

// How a large state is held as a matrix. A vector has one plane for each of its two parts.
struct Layout {
  Index rows = 1;
  Index columns = 0;
  Index length = 0;  // `columns`, filled up with zeros to whole vectors
  Index stride = 0;
  Index planes = 0;

  explicit Layout(const Problem& problem) : planes(problem.is_matrix ? 1 : 2) {
    rows = problem.is_matrix ? problem.levels : best_cut(problem);
    columns = problem.elements() / rows;
    length = (columns + kLanes - 1) / kLanes * kLanes;
    // Rows that lie a power of two apart would compete for the same few sets of the cache.
    stride = length % 64 == 0 ? length + 8 : length;
  }

  Index plane_size() const { return rows * stride; }

  // Side 0 is the row index, and side 1 the column index. These are a term's factors on each.
  std::array<std::span<const Factor>, 2> sides_of(const Term& term) const {
    const std::span<const Factor> factors = term.factors;
    const auto in_front =
        std::ranges::count_if(factors, [&](const Factor& x) { return x.before < rows; });
    return {factors.first(in_front), factors.subspan(in_front)};
  }

  // The levels in front of a side, and those up to its end.
  std::array<Index, 2> span_of_side(int side) const {
    return side == 0 ? std::array{Index{1}, rows} : std::array{rows, rows * columns};
  }

  // The elements of `coefficient` times the product of these factors, as a matrix on one side.
  std::vector<Triplet> triplets(std::span<const Factor> factors, int side, Index member,
                                Complex coefficient) const {
    std::vector<Triplet> found;
    const auto [covered, end] = span_of_side(side);
    for_each_run(factors, covered, end, member, coefficient,
                 [&](Index row, Index column, Complex value, Index count) {
                   for (Index i = 0; i < count; ++i) found.push_back({row + i, column + i, value});
                 });
    return found;
  }

 private:
  // Between two tensor factors, with rows that are long enough to fill several blocks.
  static Index best_cut(const Problem& problem) {
    std::vector<std::array<Index, 2>> axes;
    for (const Drive& drive : problem.drives) {
      for (const Term& term : drive.terms) {
        for (const Factor& x : term.factors) axes.push_back({x.before, x.before * x.levels});
      }
    }
    std::ranges::sort(axes);
    axes.erase(std::unique(axes.begin(), axes.end()), axes.end());

    const Index n = problem.levels;
    const double aim = std::max(256.0, std::sqrt(static_cast<double>(n)));
    const auto distance = [&](Index cut) {
      return std::abs(std::log(static_cast<double>(n) / static_cast<double>(cut) / aim));
    };
    Index best = 1;
    for (const auto& axis : axes) {
      for (const Index cut : axis) {
        const auto is_spared = [&](const auto& x) { return x[0] % cut == 0 || cut % x[1] == 0; };
        const bool is_better = n / cut >= 32 && distance(cut) < distance(best);
        if (is_better && std::ranges::all_of(axes, is_spared)) best = cut;
      }
    }
    return best;
  }
};

// Those of one member.
class Operators {
 public:
  Operators(const Problem& problem, const Layout& layout, Index member)
      : problem_(problem),
        layout_(layout),
        member_(member),
        action_(layout.rows, layout.length, layout.stride),
        scales_(problem.drives.size()) {
    for (int drive = 0; drive < std::ssize(scales_); ++drive) add_drive(drive);
  }

  const Action& action() const { return action_; }
  const std::vector<Scale>& scales() const { return scales_; }

 private:
  // The terms that act only on the row index are summed, as are those on the column index, and all
  // that lies on the diagonal. So a chain needs one product for each term that spans the cut.
  void add_drive(int drive) {
    std::array<std::vector<Triplet>, 2> one_sided;
    std::array<std::vector<Complex>, 2> energies = {std::vector<Complex>(layout_.rows),
                                                    std::vector<Complex>(layout_.columns)};
    const Diagonal zero(layout_.rows, layout_.columns, layout_.stride);
    std::array diagonal{zero, zero};
    for (const Term& term : problem_.drives[drive].terms) {
      const std::span<const Factor> factors = term.factors;
      const auto [front, back] = layout_.sides_of(term);
      const Complex coefficient = coefficient_of(term, member_);
      if (front.empty() || back.empty()) {
        const int side = front.empty() ? 1 : 0;
        for (const Triplet& x : layout_.triplets(factors, side, member_, coefficient)) {
          if (x.row == x.column) {
            energies[side][x.row] += x.value;
          } else {
            one_sided[side].push_back(x);
          }
        }
        continue;
      }
      const Sparse a(layout_.rows, layout_.triplets(front, 0, member_, coefficient));
      const Sparse b(layout_.columns, layout_.triplets(back, 1, member_, {1, 0}));
      const auto is_diagonal = [](const Factor& x) {
        return std::ranges::equal(x.rows, x.columns);
      };
      if (std::ranges::all_of(factors, is_diagonal)) {
        add_outer_product(diagonal_of(a), diagonal_of(b), diagonal);
      } else {
        add_product(drive, &a, &b);
      }
    }
    const Sparse on_rows(layout_.rows, one_sided[0]);
    add_product(drive, &on_rows, nullptr);
    const Sparse on_columns(layout_.columns, std::exchange(one_sided[1], {}));
    add_product(drive, nullptr, &on_columns);
    for (int part = 0; part < 2; ++part) {
      std::array sides{parts_of(energies[0], part == 1, 1), parts_of(energies[1], part == 1, 1)};
      if (is_transposed(part)) std::swap(sides[0], sides[1]);
      diagonal[part].add_sum(sides[0], sides[1]);
    }
    add_diagonal(drive, std::move(diagonal));
  }

  bool is_transposed(int part) const { return problem_.is_matrix && part == 1; }

  static std::vector<Complex> diagonal_of(const Sparse& matrix) {
    std::vector<Complex> diagonal(matrix.size());
    for (Index i = 0; i < matrix.size(); ++i) {
      for (const auto& element : matrix.row(i)) diagonal[i] += element.value;
    }
    return diagonal;
  }

  void add_outer_product(const std::vector<Complex>& a, const std::vector<Complex>& b,
                         std::array<Diagonal, 2>& diagonal) const {
    for_each_pair_of_parts([&](bool imaginary_a, bool imaginary_b, int part, double sign) {
      std::array sides{parts_of(a, imaginary_a, sign), parts_of(b, imaginary_b, 1)};
      if (is_transposed(part)) std::swap(sides[0], sides[1]);
      diagonal[part].add_product(sides[0], sides[1]);
    });
  }

  static std::vector<double> parts_of(const std::vector<Complex>& values, bool imaginary,
                                      double sign) {
    std::vector<double> parts;
    parts.reserve(values.size());
    for (const Complex z : values) parts.push_back(sign * part_of(z, imaginary));
    return parts;
  }

  void add_product(int drive, const Sparse* a, const Sparse* b) {
    const auto has = [](const Sparse* x, bool imaginary) {
      return x == nullptr ? !imaginary : x->has(imaginary);
    };
    for_each_pair_of_parts([&](bool imaginary_a, bool imaginary_b, int part, double sign) {
      if (!has(a, imaginary_a) || !has(b, imaginary_b)) return;
      if (is_transposed(part)) {
        action_.add_product(2 * drive + part, sign, b, imaginary_b, a, imaginary_a);
      } else {
        action_.add_product(2 * drive + part, sign, a, imaginary_a, b, imaginary_b);
      }
    });
    scales_[drive].bound += (a == nullptr ? 1 : a->bound()) * (b == nullptr ? 1 : b->bound());
  }

  // The four real products in a complex one, with the part that each goes into, and its sign.
  template <class Visit>
  static void for_each_pair_of_parts(const Visit& visit) {
    visit(false, false, 0, 1);
    visit(true, true, 0, -1);
    visit(false, true, 1, 1);
    visit(true, false, 1, 1);
  }

  void add_diagonal(int drive, std::array<Diagonal, 2> diagonal) {
    std::array<double, 2> largest{};
    for (int part = 0; part < 2; ++part) {
      if (diagonal[part].is_zero()) continue;
      const auto [lowest, highest] = diagonal[part].range();
      // The middle of a vector's imaginary diagonal only turns the phase.
      const double middle = part == 1 && !problem_.is_matrix ? lowest / 2 + highest / 2 : 0;
      diagonal[part].lower_by(middle);
      scales_[drive].shift += middle;
      largest[part] = std::max(highest - middle, middle - lowest);
      action_.add_diagonal(2 * drive + part, std::move(diagonal[part]));
    }
    scales_[drive].decay = filled(largest[0]);
    scales_[drive].bound += std::hypot(largest[0], largest[1]);
  }

  const Problem& problem_;
  const Layout& layout_;
  Index member_;
  Action action_;
  std::vector<Scale> scales_;
};

}  // namespace quantumdyn
