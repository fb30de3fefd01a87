// One term of a series, for a trajectory in each lane. Most of their time is spent here.
#pragma once

#include <array>
#include <utility>

#include "strips.h"

namespace quantumdyn {

// term = shift · latest + Σ_d factor_d · A_d state_d in the `running` lanes, and else zero.
struct TermRequest {
  struct Input {
    const double* state;
    Lanes factor;
  };

  const Input* inputs;  // for each drive
  Lanes shift_re;
  Lanes shift_im;  // zero for a matrix
  Mask running;
  const double* latest;
  double* term;
  double* sum;  // unless it is null, it gains both `latest` and `term`
};

// A `Value` is a double if the lanes share their operators, and else has one for each lane.
template <bool kIsMatrix, class Value>
class StripAction {
 public:
  // Returns the squares of the term. Those on the diagonal of a matrix count twice.
  [[gnu::noinline, gnu::flatten]] static Lanes apply(const Strips& strips, const Value* values,
                                                     Index levels, const TermRequest& request) {
    StripAction action(strips, values, levels, request);
    for (const Strips::Block& block : strips.blocks) action.work_out<Strips::kWidest>(block);
    return action.squares_re_ + action.squares_im_;
  }

 private:
  using Shape = Strips::Shape;
  using Values = Strips::Values;

  template <int kWidth>
  struct Sums {
    std::array<Lanes, kWidth> re{};
    std::array<Lanes, kWidth> im{};
  };

  StripAction(const Strips& strips, const Value* values, Index levels, const TermRequest& request)
      : request_(request),
        section_(strips.sections.data()),
        strip_(strips.strips.data()),
        source_(strips.scattered_sources.data()),
        value_(values),
        row_length_(levels * kLanes) {}

  // A loop that is always unrolled, so that its sums stay in registers.
  template <int kCount, class F>
  static void for_each_number(const F& f) {
    [&]<Index... i>(std::integer_sequence<Index, i...>) {
      (f(i), ...);
    }(std::make_integer_sequence<Index, kCount>());
  }

  // Loads limit the speed, and GCC would load a number anew for each of its uses.
  static Lanes load_once(const double* source) {
    Lanes x = load(source);
#ifdef __AVX2__
    asm("" : "+v"(x));
#endif
    return x;
  }

  // Hides a counter's value from the compiler. It would otherwise work out every address that
  // follows from it in advance, and run out of registers.
  static void hide(Index& counter) { asm volatile("" : "+r"(counter)); }

  // From the parts of a complex number to those of its i-th neighbour.
  Index to_re(Index i) const { return i * (kIsMatrix ? row_length_ : Index{2} * kLanes); }
  static Index to_im(Index i) { return i * (kIsMatrix ? 1 : 2) * kLanes; }

  template <int kWidth>
  void work_out(const Strips::Block& block) {
    if constexpr (kWidth > 1) {
      if (block.width < kWidth) return work_out<kWidth / 2>(block);
    }
    Sums<kWidth> sums;
    for (const auto* end = section_ + block.sections; section_ < end; ++section_) {
      using enum Strips::Shape;
      using enum Strips::Values;
      switch (section_->kind) {
        case Strips::kind(kUniform, kReal): add<kUniform, kReal>(sums); break;
        case Strips::kind(kUniform, kImaginary): add<kUniform, kImaginary>(sums); break;
        case Strips::kind(kUniform, kComplex): add<kUniform, kComplex>(sums); break;
        case Strips::kind(kBanded, kReal): add<kBanded, kReal>(sums); break;
        case Strips::kind(kBanded, kImaginary): add<kBanded, kImaginary>(sums); break;
        case Strips::kind(kBanded, kComplex): add<kBanded, kComplex>(sums); break;
        case Strips::kind(kScattered, kReal): add<kScattered, kReal>(sums); break;
        default: add<kScattered, kImaginary>(sums);
      }
    }
    if (request_.sum == nullptr) {
      finish<false>(block.place, sums);
    } else {
      finish<true>(block.place, sums);
    }
  }

  // The strips of the present section.
  template <Shape kShape, Values kValues, int kWidth>
  void add(Sums<kWidth>& sums) {
    constexpr Index kParts = kValues == Values::kComplex ? 2 : 1;
    constexpr Index kStep = kShape == Shape::kUniform ? 0 : kParts;
    constexpr bool kIsScattered = kShape == Shape::kScattered;
    const auto get = [](const double* x) { return kParts == 2 ? load_once(x) : load(x); };
    Index left = section_->strips;
    do {
      const auto [state, factor_of_re] = request_.inputs[strip_->drive_of_re];
      const Lanes factor_of_im =
          kParts == 1 ? factor_of_re : request_.inputs[strip_->drive_of_im].factor;
      const double* first_re = state + strip_->source.re;
      const double* first_im = kIsMatrix ? state + strip_->source.im : first_re + kLanes;
      for_each_number<kWidth>([&, y = state, factor = factor_of_re](Index i) {
        const Lanes re = get(kIsScattered ? y + source_[i].re : first_re + to_re(i));
        const Lanes im = get(kIsScattered ? y + source_[i].im : first_im + to_im(i));
        if constexpr (kValues != Values::kImaginary) {
          const Lanes weight = factor * value_[i * kStep];
          sums.re[i] += weight * re;
          sums.im[i] += weight * im;
        }
        if constexpr (kValues != Values::kReal) {
          const Lanes weight = factor_of_im * value_[i * kStep + kParts - 1];
          sums.re[i] -= weight * im;
          sums.im[i] += weight * re;
        }
      });
      value_ += (kWidth - 1) * kStep + kParts;
      if constexpr (kIsScattered) source_ += kWidth;
      ++strip_;
      hide(left);
    } while (--left > 0);
  }

  template <bool kIsSummed, int kWidth>
  void finish(Strips::Place place, const Sums<kWidth>& sums) {
    const double* latest = request_.latest;
    double* term = request_.term;
    double* sum = request_.sum;
    Index at_re = place.re;
    Index at_im = place.im;
    for_each_number<kWidth>([&](Index i) {
      hide(at_re);
      hide(at_im);
      const Lanes latest_re = load_once(latest + at_re);
      const Lanes latest_im = load_once(latest + at_im);
      Lanes re = sums.re[i] + request_.shift_re * latest_re;
      Lanes im = sums.im[i] + request_.shift_re * latest_im;
      if constexpr (!kIsMatrix) {
        re -= request_.shift_im * latest_im;
        im += request_.shift_im * latest_re;
      }
      re = request_.running ? re : Lanes{};
      im = request_.running ? im : Lanes{};
      squares_re_ += re * re;
      squares_im_ += im * im;
      if constexpr (kIsSummed) {
        // Both are read before either is written, since on a diagonal they are the same number.
        const Lanes sum_re = load(sum + at_re) + (latest_re + re);
        const Lanes sum_im = load(sum + at_im) + (latest_im + im);
        store(sum + at_re, sum_re);
        store(sum + at_im, sum_im);
      }
      store(term + at_re, re);
      store(term + at_im, im);
      at_re += to_re(1);
      at_im += to_im(1);
    });
  }

  TermRequest request_;
  Lanes squares_re_{};
  Lanes squares_im_{};
  // How far the action has got.
  const Strips::Section* section_;
  const Strips::Strip* strip_;
  const Strips::Place* source_;
  const Value* value_;
  Index row_length_;
};

}  // namespace quantumdyn
