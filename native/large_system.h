// One large system, with vectors along its rows and its tiles shared among the threads.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include "assembly.h"
#include "sharing.h"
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

class LargeSystem {
 protected:
  LargeSystem(const Problem& problem, const Layout& layout, const Monitor* monitor)
      : problem_(problem),
        layout_(layout),
        size_(problem.is_matrix ? layout.length * layout.stride : 2 * layout.plane_size()),
        monitor_(monitor),
        by_plane_{std::vector<Input>(2 * problem.drives.size()),
                  std::vector<Input>(2 * problem.drives.size())},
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

  // A thread's own memory.
  struct Room {
    Storage spare_row;
    Storage spare_tile;
  };

  // That of the whole generator, by which all work on a state is shared out or not.
  void set_cost(const Action& action) { cost_ = layout_.planes * action.cost(); }

  bool may_share_actions() const { return size_ >= kAlwaysShared || cost_ >= kLeastShared; }

  void clear_transposes() {
    for (Storage& storage : transposed_) storage.clear(size_);
  }

  Index place(Index plane, Index row) const {
    return plane * layout_.plane_size() + row * layout_.stride;
  }

  // Calls `task(thread, i)` for each i below `count`, on all threads if that pays.
  template <class F>
  void run_tasks(Index count, const F& task) {
    if (size_ >= kAlwaysShared || (cost_ >= kLeastShared && sharing_.is_on())) {
      in_parallel(count, std::ref(task));
    } else {
      for (Index number = 0; number < count; ++number) task(0, number);
    }
  }

  Index task_count() const { return std::ssize(tasks_); }

  // Calls `f(task, room, row, first column, end column)` on every tile.
  template <class F>
  void for_each_tile(const F& f) {
    if (monitor_ != nullptr) monitor_->throw_if_stopped();
    run_tasks(task_count(), [&](int thread, Index number) {
      const Task& task = tasks_[number];
      for (Index row = task.first_row; row < task.end_row; ++row) {
        for (Index first = task.first_column; first < task.end_column; first += kTile) {
          f(number, rooms_[thread], row, first, std::min(first + kTile, task.end_column));
        }
      }
    });
  }

  // Calls `f(room, row, first column, end column)` on every tile, and returns the root of the sum
  // of its results. That is added up task by task, and so does not depend on the threads.
  template <class F>
  double norm_after(const F& f) {
    for_each_tile([&](Index task, Room& room, Index row, Index first, Index end) {
      squares_[task] += f(room, row, first, end);
    });
    double total = 0;
    for (Lanes& squares : squares_) total += sum_of_lanes(std::exchange(squares, Lanes{}));
    return std::sqrt(total);
  }

  // Calls `assign(own, other)` on each number of a state and its place in a flat one.
  template <class Own, class Other, class F>
  void copy(Own* state, Other* flat, F assign) const {
    for (Index row = 0; row < layout_.rows; ++row) {
      for (Index plane = 0; plane < layout_.planes; ++plane) {
        Own* own = state + place(plane, row);
        Other* first = flat + row * layout_.columns * layout_.planes + plane;
        for (Index i = 0; i < layout_.columns; ++i) assign(own[i], first[i * layout_.planes]);
      }
    }
  }

  // The matrix has whole vectors' worth of rows, so it is transposed in squares of that size.
  void transpose(const double* y, double* result) {
    const Index stride = layout_.stride;
    for_each_tile([&](Index, Room&, Index row, Index first, Index end) {
      for (Index column = first; row % kLanes == 0 && column < end; column += kLanes) {
        transpose_square(y + column * stride + row, result + row * stride + column, stride);
      }
    });
  }

  // Acts on one input for each drive, of which several may be the `latest` term. Returns the norm.
  double act(const Action& action, std::span<const Input> inputs, const double* latest,
             Update update) {
    bool has_transposed_latest = false;
    for (std::size_t d = 0; d < inputs.size(); ++d) {
      const auto [state, factor] = inputs[d];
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
    if (update.sum != nullptr) updates[1].sum += second;
    if (update.so_far != nullptr) updates[1].so_far += second;
    if (update.before != nullptr) updates[1].before += second;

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
  Index size_;
  Sharing sharing_;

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

  const Monitor* monitor_;
  Index cost_ = 0;
  std::vector<Task> tasks_;
  std::vector<Lanes> squares_;
  std::array<std::vector<Input>, 2> by_plane_;  // the action's inputs, for each plane of its result
  std::vector<Storage> transposed_;             // each input of a matrix, and last the latest term
  std::vector<Room> rooms_;
};

}  // namespace quantumdyn
