// Share the columns of a batch out among the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "kronecker.h"
#include "threads.h"

namespace quantumdyn {

// It depends on the sizes alone, so that a member takes the same steps in any batch.
inline bool is_small(const Problem& problem) {
  const bool fits = problem.dimension() <= (problem.is_matrix ? 256 : 96);
  return fits && products_in_an_action(problem) <= 8192;
}

// Calls `run(loop, first)` for each group of `width` columns. Each thread gets a loop of its own
// from `new_loop()` when it first has work.
template <class NewLoop, class Run>
void for_each_group(const Problem& problem, int width, const NewLoop& new_loop, const Run& run) {
  const Index groups = (problem.members * problem.columns + width - 1) / width;
  // Whole columns keep the threads busier than tiles do, but each thread then needs its own states.
  const Index size = problem.dimension();
  if (size >= (1 << 14) && (groups < thread_count() || size > (1 << 17))) {
    const auto loop = new_loop();
    for (Index group = 0; group < groups; ++group) run(*loop, group * width);
    return;
  }
  const Index in_a_task = std::clamp<Index>(groups / (Index{32} * thread_count()), 1, 64);
  std::vector<decltype(new_loop())> loops(thread_count());
  in_parallel((groups + in_a_task - 1) / in_a_task, [&](int thread, Index task) {
    if (!loops[thread]) loops[thread] = new_loop();
    for (Index group = task * in_a_task; group < std::min((task + 1) * in_a_task, groups);
         ++group) {
      run(*loops[thread], group * width);
    }
  });
}

}  // namespace quantumdyn
