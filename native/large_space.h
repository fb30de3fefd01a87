// One large system, with vectors along its rows and its tiles shared among the threads.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "assembly.h"
#include "sharing.h"
#include "space.h"
#include "threads.h"

namespace quantumdyn {

// The numbers of one state. A shifted block may reach past either end, where it finds zeros.
class Storage {
 public:
  // They are allocated at the first use, since most solves need only a few of their states.
  double* data(Index size) {
    if (memory_ == nullptr) {
      memory_.reset(static_cast<double*>(std::calloc(size + 3 * kBlock, sizeof(double))));
      if (memory_ == nullptr) throw std::bad_alloc();
    }
    const auto misalignment = reinterpret_cast<std::uintptr_t>(memory_.get()) % 64;
    return memory_.get() + kBlock + (64 - misalignment) / sizeof(double);
  }

  void clear(Index size) {
    if (memory_ != nullptr) std::fill_n(data(size), size, 0.0);
  }

 private:
  struct Free {
    void operator()(double* memory) const { std::free(memory); }
  };
  std::unique_ptr<double, Free> memory_;
};

class LargeSpace {
 public:
  static constexpr int kWidth = 1;

  LargeSpace(const Problem& problem, const Layout& layout, const Monitor* monitor)
      : problem_(problem),
        layout_(layout),
        monitor_(monitor),
        size_(problem.is_matrix ? layout.length * layout.stride : 2 * layout.plane_size()),
        inputs_(problem.drives.size()),
        by_plane_{std::vector<Input>(2 * inputs_.size()), std::vector<Input>(2 * inputs_.size())},
        mixed_(problem.drives.size()),
        transposed_(problem.drives.size() + 1),
        rooms_(thread_count()) {
    const Index tiles_in_a_row = (layout.length + kTile - 1) / kTile;
    // Transposing a matrix reads the same cache lines for eight rows.
    const Index rows_in_a_task = tiles_in_a_row > 1 && !problem.is_matrix
                                     ? 1
                                     : std::max<Index>(kTile / layout.length / 8, 1) * 8;
    const Index width = layout.rows >= 64 ? layout.length : kTile;
    for (Index row = 0; row < layout.rows; row += rows_in_a_task) {
      for (Index first = 0; first < layout.length; first += width) {
        tasks_.push_back({row, std::min(row + rows_in_a_task, layout.rows), first,
                          std::min(first + width, layout.length)});
      }
    }
    squares_.resize(tasks_.size());
  }

  void assemble(const Members& members) {
    if (!operators_ || members[0] != member_) {
      member_ = members[0];
      operators_.emplace(problem_, layout_, member_);
    }
    // A member that failed may have left NaN where zeros are expected.
    for (Storage& storage : vectors_) storage.clear(size_);
    for (Storage& storage : history_) storage.clear(size_);
    for (Storage& storage : mixed_) storage.clear(size_);
    for (Storage& storage : transposed_) storage.clear(size_);
    sum_.clear(size_);
  }

  const std::vector<Scale>& scales() const { return operators().scales(); }

  // It borrows the memory of the sum, which is idle between two series.
  std::span<double> flat() {
    return {sum_.data(size_), static_cast<std::size_t>(problem_.dimension())};
  }

  std::span<double> read(Vector which, int /*lane*/) {
    copy(vectors_[which].data(size_), [](double& own, double& other) { other = own; });
    return flat();
  }

  void write(Vector which, int /*lane*/) {
    copy(vectors_[which].data(size_), [](double& own, double& other) { own = other; });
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
    copy(term, [](double& own, double& other) { other = own; }, target);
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
    copy(first_term_, [&](double& own, double& other) {
      own = other;
      squares += own * own;
    });
    return std::sqrt(squares);
  }

 private:
  // The most columns that are acted on before the result is used, so that it stays in the cache.
  static constexpr Index kTile = 1024;
  // The vector operations in an action from which it may pay to share it among the threads.
  static constexpr Index kLeastShared = 25000;
  // A state of this many numbers fits no core's own cache, so sharing it moves no more of them.
  static constexpr Index kAlwaysShared = 1 << 20;

  struct Task {
    Index first_row;
    Index end_row;
    Index first_column;
    Index end_column;
  };

  // A thread's own memory.
  struct Room {
    Storage spare_row;
    Storage spare_tile;
  };

  const Operators& operators() const { return *operators_; }  // NOLINT: `assemble` comes first.
  Index place(Index plane, Index row) const {
    return plane * layout_.plane_size() + row * layout_.stride;
  }

  // Calls `f(room, row, first column, end column)` on every tile, and returns the root of the sum
  // of its results. That is added up task by task, and so does not depend on the threads.
  template <class F>
  double norm_after(const F& f) {
    if (monitor_ != nullptr) monitor_->throw_if_stopped();
    const auto run = [&](int thread, Index number) {
      const Task& task = tasks_[number];
      Lanes squares{};
      for (Index row = task.first_row; row < task.end_row; ++row) {
        for (Index first = task.first_column; first < task.end_column; first += kTile) {
          squares += f(rooms_[thread], row, first, std::min(first + kTile, task.end_column));
        }
      }
      squares_[number] = sum_of_lanes(squares);
    };
    const Index cost = layout_.planes * operators().action().cost();
    if (size_ >= kAlwaysShared || (cost >= kLeastShared && sharing_.is_on())) {
      in_parallel(std::ssize(tasks_), std::ref(run));
    } else {
      for (Index number = 0; number < std::ssize(tasks_); ++number) run(0, number);
    }
    return std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
  }

  template <class F>
  void copy(double* state, F assign, double* other = nullptr) {
    if (other == nullptr) other = flat().data();
    for (Index row = 0; row < layout_.rows; ++row) {
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        double* own = state + place(plane, row);
        double* first = other + row * layout_.columns * layout_.planes + plane;
        for (Index i = 0; i < layout_.columns; ++i) assign(own[i], first[i * layout_.planes]);
      }
    }
  }

  // mixed = Σ_j c_j y_{m-j}.
  void convolve(const Polynomial& polynomial, std::span<const double* const> earlier,
                double* mixed) {
    norm_after([&](Room&, Index row, Index first, Index end) {
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        const Index start = place(plane, row);
        for_each_block(start + first, start + end, [&]<int kCount>(Index i) {
          Sums<kCount> sums;
          for (std::size_t j = 0; j < earlier.size(); ++j)
            sums.add(polynomial[j][0], earlier[j] + i);
          sums.store_at(mixed + i);
        });
      }
      return Lanes{};
    });
  }

  // The matrix has whole vectors' worth of rows, so it is transposed in squares of that size.
  void transpose(const double* y, double* result) {
    const Index stride = layout_.stride;
    norm_after([&](Room&, Index row, Index first, Index end) {
      for (Index column = first; row % kLanes == 0 && column < end; column += kLanes) {
        transpose_square(y + column * stride + row, result + row * stride + column, stride);
      }
      return Lanes{};
    });
  }

  // Acts on the `inputs_`, of which those that do not vary are the `latest` term. Returns the norm.
  double act(const double* latest, Update update) {
    bool has_transposed_latest = false;
    for (std::size_t d = 0; d < inputs_.size(); ++d) {
      const auto [state, factor] = inputs_[d];
      const double* other = state + layout_.plane_size();
      if (problem_.is_matrix) {
        const bool is_latest = state == latest;
        double* transposed = (is_latest ? transposed_.back() : transposed_[d]).data(size_);
        if (!is_latest || !std::exchange(has_transposed_latest, true)) transpose(state, transposed);
        other = transposed;
      }
      // Re Ay = Re A · Re y - Im A · Im y, and Im Ay = Re A · Im y + Im A · Re y.
      by_plane_[0][2 * d] = by_plane_[1][2 * d + 1] = {state, factor};
      by_plane_[0][2 * d + 1] = {other, -factor};
      by_plane_[1][2 * d] = {other, factor};
    }
    std::array<Update, 2> updates{update, update};
    const Index second = place(layout_.planes - 1, 0);
    updates[1].term += second;
    updates[1].sum += second;
    updates[1].so_far += second;
    if (update.before != nullptr) updates[1].before += second;

    const Action& action = operators().action();
    const double norm = norm_after([&](Room& room, Index row, Index first, Index end) {
      const Tile tile{row, first, end, room.spare_row.data(layout_.length),
                      room.spare_tile.data(kTile)};
      Lanes squares{};
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        squares += action.apply(tile, by_plane_[plane].data(), updates[plane]);
      }
      return squares;
    });
    sharing_.end_term();
    return norm;
  }

  const Problem& problem_;
  const Layout& layout_;
  const Monitor* monitor_;
  Index size_;
  Index member_ = 0;
  std::optional<Operators> operators_;
  Sharing sharing_;
  std::vector<Task> tasks_;
  std::vector<double> squares_;
  std::vector<Input> inputs_;
  std::array<std::vector<Input>, 2> by_plane_;  // the action's inputs, for each plane of its result

  std::array<Storage, 2> vectors_;
  Storage sum_;
  std::array<Storage, kSamples> history_;  // a ring of the terms that the next one needs
  std::vector<Storage> mixed_;             // for each drive that varies, what it acts on
  std::vector<Storage> transposed_;        // those of a matrix, and last that of the latest term
  std::vector<Room> rooms_;
  double* first_term_ = nullptr;
};

static_assert(Space<LargeSpace>);

}  // namespace quantumdyn
