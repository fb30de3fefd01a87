// What the engine is given: dy/dt = Σ_j c_j(t) A_j y, for each member of a batch.
//
// Each A_j is a sum of Kronecker products of sparse matrices, and each c_j is a node of a scalar
// program. quantumdyn/engines/native/encoding.py writes the description that `decode` reads.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdint>
#include <exception>
#include <limits>
#include <span>
#include <vector>

#include "program.h"

namespace quantumdyn {

using Index = std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// The largest relative error of one rounding.
constexpr double kRounding = 0x1p-53;
constexpr double kSingleRounding = 0x1p-24;

// The codes of `quantumdyn.Status` that the engine gives by itself.
enum Status : std::int32_t {
  kOk = 0,
  kInaccurate = 1,
  kStepLimit = 2,
  kNotFinite = 3,
  kBadTimes = 8,
  kBadOption = 9,
  kBadRate = 10,
  kTruncated = 14,
};

// Unlike std::complex, its product has no slow path for infinities.
struct Complex {
  double re = 0;
  double im = 0;

  Complex operator*(Complex z) const { return {re * z.re - im * z.im, re * z.im + im * z.re}; }
  Complex operator*(double x) const { return {re * x, im * x}; }
  Complex conjugate() const { return {re, -im}; }
  void operator+=(Complex z) { *this = {re + z.re, im + z.im}; }
  double magnitude() const { return re == 0 || im == 0 ? std::abs(re + im) : std::hypot(re, im); }
};

enum class Type : std::uint8_t { kDouble, kSingle, kInteger };

// The caller's memory: `size` numbers for each member, or once for all. A complex one counts twice.
struct Buffer {
  void* data;
  Index members;
  Index size;
  Type type;

  double get(Index member, Index i) const {
    const Index place = (members == 1 ? 0 : member) * size + i;
    if (type == Type::kDouble) return static_cast<const double*>(data)[place];
    if (type == Type::kSingle) return static_cast<const float*>(data)[place];
    return static_cast<const std::int32_t*>(data)[place];
  }

  void set(Index member, Index i, double value) const {
    const Index place = member * size + i;
    if (type == Type::kDouble) {
      static_cast<double*>(data)[place] = value;
    } else if (type == Type::kSingle) {
      static_cast<float*>(data)[place] = static_cast<float>(value);
    } else {
      static_cast<std::int32_t*>(data)[place] = static_cast<std::int32_t>(value);
    }
  }
};

inline void fill(const Buffer& buffer, Index member, double value) {
  for (Index i = 0; i < buffer.size; ++i) buffer.set(member, i, value);
}

// Real numbers in a buffer. Without `data` they are all zero.
struct Array {
  const void* data = nullptr;
  Index length = 0;
  Index stride = 1;
  Index member_stride = 0;
  bool is_single = false;
  std::int32_t status_if_not_finite = kOk;
  int buffer = -1;  // which of the inputs it lies in, and where
  Index start = 0;

  double at(Index member, Index i = 0) const {
    if (data == nullptr) return 0;
    const Index place = member * member_stride + i * stride;
    return is_single ? static_cast<const float*>(data)[place]
                     : static_cast<const double*>(data)[place];
  }
  // At an index that was computed, and so may lie outside.
  double or_zero(Index member, double i) const {
    return i >= 0 && i < static_cast<double>(length) ? at(member, static_cast<Index>(i)) : 0;
  }
  bool is_shared() const { return member_stride == 0; }
};

struct ComplexArray {
  Array re;
  Array im;
  double sign_of_im = 1;  // -1 for the complex conjugate

  Complex at(Index member, Index i = 0) const {
    return {re.at(member, i), sign_of_im * im.at(member, i)};
  }
  bool is_shared() const { return re.is_shared() && im.is_shared(); }
};

// A sparse matrix on the middle axis of a vector shaped (before, levels, -1).
struct Factor {
  Index before = 1;
  Index levels = 1;
  std::span<const std::int32_t> rows;
  std::span<const std::int32_t> columns;
  ComplexArray values;
};

// Some numbers times a Kronecker product, with the identity on the axes that have no factor.
struct Term {
  std::vector<ComplexArray> coefficients;
  std::vector<Factor> factors;
};

// One c_j(t) A_j.
struct Drive {
  int node = 0;
  bool is_rate = false;  // whether c_j must not be negative
  std::vector<Term> terms;
};

struct Observable {
  bool is_amplitude = false;  // the sum of the elements of Ay, in place of ⟨y|A|y⟩ or tr(Ay)
  bool is_real = false;
  std::vector<Term> terms;
  Buffer values{};  // (times, columns)
};

// A way to jump, y → Σ_j c_j(t) A_j y. Or a current, whose mean is Σ_j c_j(t) Re⟨A_j⟩.
struct Channel {
  int rate = 0;                // the node that multiplies the chance of a jump
  bool is_continuous = false;  // whether the mean of a current is known not to jump
  std::vector<Drive> parts;
};

// What makes each column a random trajectory. Its *weight*, which is the squared norm of a vector
// or the trace of a matrix, starts at one and is brought back to one after every step.
struct Trajectories {
  enum Kind : std::uint8_t { kNone, kJumps, kDrawnCurrents, kGivenCurrents };
  // The times, spread evenly over the span, at which jump trajectories note their gauges.
  static constexpr Index kLooks = 32;

  Kind kind = kNone;
  std::vector<Channel> channels;
  Array seed;          // 64 bits, in four parts from the highest down
  Array start_shares;  // the chance of each of the initial states, or of an earlier one

  // See jumps.h.
  Index max_jumps = 0;
  Buffer jump_times{};     // (columns, max_jumps)
  Buffer jump_channels{};  // (columns, max_jumps)
  Buffer jump_counts{};    // (columns)
  Buffer drawn_starts{};   // (columns)
  Buffer looks{};          // (columns, kLooks + 1, gauges)
  Buffer kicks{};          // (columns, observables)
  Buffer tallies{};        // (times, channels, 2)

  // See currents.h.
  Index bins_in_interval = 1;  // from one save time to the next
  Array given_currents;        // (bins, channels)
  Index twins = 0;             // how many of the first columns have one
  Array tol_of_twin;
  Buffer drawn_currents{};  // (columns, bins, channels), or empty
  Buffer bin_readings{};    // (columns, bins, gauges)
  Buffer at_saves{};        // (columns, times): the distance to the twin, or the log of the weight

  Index currents() const { return kind >= kDrawnCurrents ? std::ssize(channels) : 0; }
};

// With no array that is out of bounds, whatever the description said.
struct Problem {
  // A state is a complex vector of `levels` elements, or else a Hermitian matrix of that many rows,
  // packed as the real matrix Re y + Im y. Each column is a state of its own.
  bool is_matrix = false;
  Index levels = 0;
  Index columns = 0;
  Index members = 0;
  Index starts = 0;  // initial states: one for each column, unless trajectories draw theirs

  bool contracts = false;     // whether the motion is known to have no gain
  bool rounds_time = false;   // whether the rounding of t reaches a signal
  bool rounds_edges = false;  // whether some are sums, and so inexact
  // Whether some inputs were rounded to single precision, and some that time a signal.
  bool has_single_inputs = false;
  bool has_single_timing = false;

  std::vector<Array> arrays;
  Program program;
  std::vector<Array> edge_sets;
  std::vector<Drive> drives;
  std::vector<Observable> observables;

  Trajectories trajectories;

  ComplexArray initial;  // (elements, starts)
  Array times;
  Array tol;
  Array share_of_tol;  // what the steps aim to spend
  Array max_steps;
  Array initial_error;
  Array input_status;

  // A gauge is a weighted sum of the populations, such as the share in an oscillator's top level.
  // The watch keeps the peak of each.
  Index gauges = 0;
  Array gauge_weights;   // (levels, gauges)
  Array column_weights;  // how much each column counts
  Array gauge_limit;

  Buffer final{};   // (elements, columns)
  Buffer states{};  // (times, elements, columns), or empty
  Buffer error{};
  Buffer status{};
  Buffer steps{};
  Buffer rejected{};
  Buffer readings{};

  // The size of the matrices A_j, and the real numbers in a state.
  Index elements() const { return is_matrix ? levels * levels : levels; }
  Index dimension() const { return is_matrix ? levels * levels : 2 * levels; }
};

// Throws std::invalid_argument unless the description fits the buffers.
Problem decode(std::span<const std::int32_t> description, std::span<const Buffer> inputs,
               std::span<const Buffer> outputs);

struct Stopped : std::exception {};

// Shared with the thread that waits for a plain call.
struct Monitor {
  std::atomic<Index> stop{0};
  std::atomic<Index> progress{0};  // in millionths of a column's span of time

  // For the performance model, which extrapolates from the start of a solve. Sums over columns.
  double until = 0;                // if above 0, it counts, and stops past this share of the span
  std::atomic<double> covered{0};  // in spans of time
  std::atomic<double> clock{0};    // the seconds on a steady clock when that last grew
  std::atomic<Index> steps{0};
  std::atomic<Index> actions{0};

  void throw_if_stopped() const {
    if (stop.load(std::memory_order_relaxed) != 0) throw Stopped();
  }
};

// Fills the problem's output buffers. It is compiled once for each instruction set.
void solve(const Problem& problem, Monitor* monitor);

}  // namespace quantumdyn
