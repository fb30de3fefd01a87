// The engine's threads, one for each core.
//
// They are its own and not XLA's: a large system shares out every action, and must wait for each.
// Waiting for XLA's pool from inside it can deadlock, and a plain call does not pass through XLA.
#pragma once

#include <cstdint>
#include <functional>

namespace quantumdyn {

int thread_count();

// Calls `task(thread, i)` for each i below `count`, and throws again what a task throws. The caller
// takes part, as thread 0. If the others are busy, as inside another task, it does all the work.
void in_parallel(std::int64_t count, const std::function<void(int, std::int64_t)>& task);

// While one lives, its thread flushes subnormal numbers to zero, as XLA's threads do. They arise in
// the tails of pulses and of states, and are a hundred times slower on some processors.
class WithoutSubnormals {
 public:
  WithoutSubnormals();
  ~WithoutSubnormals();
  WithoutSubnormals(const WithoutSubnormals&) = delete;
  WithoutSubnormals& operator=(const WithoutSubnormals&) = delete;

 private:
  std::uint64_t earlier_;
};

}  // namespace quantumdyn
