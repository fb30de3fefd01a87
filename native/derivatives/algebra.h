// The linear algebra of a derivative, on small systems side by side or on one large system.
#pragma once

#include <span>
#include <vector>

#include "../fit.h"
#include "../kronecker.h"
#include "setting.h"

namespace quantumdyn {

struct Weighted {
  Lanes weight{};
  const double* state = nullptr;
};

// A state is a pointer to memory that the algebra owns. It holds a column in each lane.
class Algebra {
 public:
  virtual ~Algebra() = default;

  // How many of the lanes hold a system.
  virtual int width() const = 0;
  virtual Index bytes_in_a_state() const = 0;

  // Build the operators of these members, and clear the slopes by their elements.
  virtual void assemble(const Members& members) = 0;
  // Of one of the setting's generators.
  virtual const std::vector<Scale>& scales(int generator) const = 0;

  // Copy one lane from and to a flat state.
  virtual void read(const double* state, int lane, std::span<double> flat) = 0;
  virtual void write(double* state, int lane, std::span<const double> flat) = 0;

  // The weighted sum of states, among which the `result` may be.
  virtual void combine(std::span<const Weighted> parts, double* result) = 0;
  // The real inner product.
  virtual Lanes overlap(const double* x, const double* y) = 0;
  // result = Σ_d A_d inputs_d + added + more. Only `added` may be the result, and it or `more` may
  // have no state. A large system returns the norm of the result.
  virtual double act(int generator, std::span<const Weighted> inputs, const Weighted& added,
                     const Weighted& more, double* result) = 0;

  // Adds the slopes of ⟨x|A y⟩ by the elements of one of the setting's moving operators A.
  virtual void add_slopes(int moving, const Weighted& x, const double* y) = 0;
  // Passes one lane's slopes on to the numbers that the elements are made of.
  virtual void pull_back_slopes(int lane, Index member, const Gradient& gradient) = 0;

  // A state of any values, which is the caller's until it is given back.
  double* take() {
    if (spare_.empty()) return new_state();
    double* state = spare_.back();
    spare_.pop_back();
    return state;
  }
  void give_back(double* state) { spare_.push_back(state); }

  void copy(const double* state, double* result) {
    const Weighted part{filled(1), state};
    combine({&part, 1}, result);
  }

  // Of the first lane.
  double norm(const double* x) { return std::sqrt(overlap(x, x)[0]); }

 private:
  virtual double* new_state() = 0;

  std::vector<double*> spare_;
};

// States that are borrowed for a while. The one at a place is taken when it is first asked for.
class States {
 public:
  explicit States(Algebra& algebra) : algebra_(algebra) {}
  States(const States&) = delete;
  States& operator=(const States&) = delete;
  ~States() {
    for (double* state : states_) {
      if (state != nullptr) algebra_.give_back(state);
    }
  }

  double*& operator[](Index place) {
    if (place >= std::ssize(states_)) states_.resize(place + 1);
    if (states_[place] == nullptr) states_[place] = algebra_.take();
    return states_[place];
  }

 private:
  Algebra& algebra_;
  std::vector<double*> states_;
};

// Passes the slopes `slope(row, column)` by the elements of a real matrix on flat states on to a
// term's numbers. It is the reverse of `for_each_real_element`.
template <class Slope>
void pull_back_real_elements(const Problem& problem, const Term& term, Index member,
                             const Gradient& gradient, const Slope& slope) {
  const Parts parts(term);
  const Index n = problem.levels;
  const auto slope_of_run = [&](Index first_row, Index first_column, Index length) {
    Complex sum;
    for (Index i = first_row, j = first_column; i < first_row + length; ++i, ++j) {
      if (problem.is_matrix) {
        if (parts.re) sum.re += slope(i, j);
        if (parts.im) sum.im -= slope(i % n * n + i / n, j);
      } else {
        if (parts.re) sum.re += slope(2 * i, 2 * j) + slope(2 * i + 1, 2 * j + 1);
        if (parts.im) sum.im += slope(2 * i + 1, 2 * j) - slope(2 * i, 2 * j + 1);
      }
    }
    return sum;
  };
  gradient.add_coefficients(term, member,
                            gradient.add_runs(term.factors, 1, problem.elements(), member,
                                              coefficient_of(term, member), slope_of_run));
}

}  // namespace quantumdyn
