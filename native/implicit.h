// Implicit steps for a stiff generator, whose cost does not grow with ‖hA‖.
//
// The loops plan such a step like any other. This file writes the generator out as sparse matrices,
// and hands the step to the methods behind implicit_call.h.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "fit.h"
#include "implicit_call.h"
#include "kronecker.h"

namespace quantumdyn {

// Below this ‖hA‖ a series costs less than one sparse factorisation.
constexpr double kLeastImplicitSize = 1000;

// These turn the costs of the explicit methods into seconds, which only choose between methods. A
// series counts scalar products, and a large system does several at once.
constexpr double kSecondsInACycle = 3e-10;
inline double seconds_in_a_cycle_of_a_series(bool is_large) { return is_large ? 1e-10 : 5e-10; }

inline bool may_be_implicit(const Problem& problem) {
  // The matrices then take up to about a gigabyte.
  constexpr double kMostElements = 3e7;
  return implicit_service != nullptr && problem.trajectories.kind == Trajectories::kNone &&
         products_in_an_action(problem) <= kMostElements;
}

// Real sparse matrices on flat states. Each is sorted by row and by column.
class SparseMatrices {
 public:
  // That of a drive's A - i·shift.
  void add(const Problem& problem, const Drive& drive, Index member, double shift) {
    std::vector<Element> elements;
    const auto note = [&](Index row, Index column, double value) {
      elements.push_back(
          {static_cast<std::int32_t>(row), static_cast<std::int32_t>(column), value});
    };
    for (const Term& term : drive.terms) for_each_real_element(problem, term, member, note);
    for (Index row = 0; shift != 0 && row < problem.dimension(); ++row) {
      note(row, row ^ 1, row % 2 == 0 ? shift : -shift);
    }
    std::ranges::stable_sort(elements, {}, &Element::place);
    for (auto first = elements.begin(); first != elements.end();) {
      const auto end = std::find_if(first, elements.end(),
                                    [&](const Element& x) { return x.place() != first->place(); });
      rows.push_back(first->row);
      columns.push_back(first->column);
      values.push_back(compensated_sum({first, end}));
      first = end;
    }
    starts.push_back(std::ssize(values));
  }

  Index count() const { return std::ssize(starts) - 1; }

  // The number of an element that a matrix has.
  Index find(Index matrix, Index row, Index column) const {
    const auto own = std::span(rows).first(starts[matrix + 1]).subspan(starts[matrix]);
    const auto [first, end] = std::ranges::equal_range(own, row);
    const auto in_the_row = std::span(columns).subspan(&*first - rows.data(), end - first);
    return &*std::ranges::lower_bound(in_the_row, column) - columns.data();
  }

  std::vector<Index> starts{0};
  std::vector<std::int32_t> rows;
  std::vector<std::int32_t> columns;
  std::vector<double> values;

 private:
  struct Element {
    std::int32_t row;
    std::int32_t column;
    double value;

    std::tuple<std::int32_t, std::int32_t> place() const { return {row, column}; }
  };

  // By Knuth's two-sum. A level's energy enters its population twice and cancels, and must not
  // round a slow decay on the way.
  static double compensated_sum(std::span<const Element> elements) {
    double sum = 0;
    double lost = 0;
    for (const Element& x : elements) {
      const double next = sum + x.value;
      const double kept = next - sum;
      lost += (sum - (next - kept)) + (x.value - kept);
      sum = next;
    }
    return sum + lost;
  }
};

// The implicit steps of one column. The methods keep their factorisations for as long as it lives.
class ImplicitSession {
 public:
  using Looker = std::function<double(std::span<const double>)>;

  ImplicitSession(const Problem& problem, SparseMatrices matrices)
      : matrices_(std::move(matrices)),
        powers_(matrices_.count() * kSamples),
        dimension_(problem.dimension()) {
    ImplicitCall call{.operation = ImplicitCall::kOpen,
                      .dimension = dimension_,
                      .levels = problem.is_matrix ? problem.levels : 0,
                      .matrices = matrices_.count(),
                      .starts = matrices_.starts.data(),
                      .rows = matrices_.rows.data(),
                      .columns = matrices_.columns.data(),
                      .values = matrices_.values.data()};
    send(call);
    session_ = call.session;
  }
  ImplicitSession(const ImplicitSession&) = delete;
  ImplicitSession& operator=(const ImplicitSession&) = delete;
  ~ImplicitSession() {
    ImplicitCall call{.operation = ImplicitCall::kClose, .session = session_};
    implicit_service.load()(&call);
  }

  // The matrices of the drives, with the shifts that a space has chosen for this lane.
  static SparseMatrices matrices_of(const Problem& problem, Index member,
                                    const std::vector<Scale>& scales, int lane) {
    SparseMatrices matrices;
    for (std::size_t d = 0; d < problem.drives.size(); ++d) {
      matrices.add(problem, problem.drives[d], member, scales[d].shift[lane]);
    }
    return matrices;
  }

  const SparseMatrices& matrices() const { return matrices_; }

  // Takes a lane's step under its `fit`, and leaves the results in the `call`.
  void step(ImplicitCall& call, const Fit& fit, int lane, Looker looker) {
    for (std::size_t d = 0; d < fit.polynomials.size(); ++d) {
      for (int j = 0; j < kSamples; ++j) {
        powers_[d * kSamples + j] = j <= fit.degrees[d] ? fit.polynomials[d][j][lane] : 0;
      }
    }
    looker_ = std::move(looker);
    call.session = session_;
    call.powers = powers_.data();
    call.context = this;
    call.look = [](void* context, const double* state) {
      const auto& self = *static_cast<ImplicitSession*>(context);
      return self.looker_({state, static_cast<std::size_t>(self.dimension_)});
    };
    send(call);
  }

 private:
  static void send(ImplicitCall& call) {
    implicit_service.load()(&call);
    if (call.message[0] != 0) throw std::runtime_error(call.message.data());
  }

  SparseMatrices matrices_;
  std::vector<double> powers_;
  Looker looker_;
  Index dimension_;
  Index session_ = 0;
};

}  // namespace quantumdyn
