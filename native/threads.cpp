#include "threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace quantumdyn {
namespace {

using Task = std::function<void(int, std::int64_t)>;

// The actions on a large state follow each other within microseconds, and waking a thread takes
// tens of those. So an idle thread polls for this long before it sleeps.
constexpr auto kPollingTime = std::chrono::microseconds(200);

#if defined(__x86_64__)
constexpr std::uint64_t kFlushToZero = 0x8040;
std::uint64_t floating_point_mode() { return _mm_getcsr(); }
void set_floating_point_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void pause() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushToZero = 1U << 24U;
std::uint64_t floating_point_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_floating_point_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void pause() { asm volatile("yield"); }
#else
constexpr std::uint64_t kFlushToZero = 0;
std::uint64_t floating_point_mode() { return 0; }
void set_floating_point_mode(std::uint64_t /*mode*/) {}
void pause() {}
#endif

// Every so often a waiting thread gives way, in case the one that it waits for needs its core.
void wait_a_moment(int round) {
  if (round % 64 == 63) {
    std::this_thread::yield();
  } else {
    pause();
  }
}

// Each thread starts on a share of its own, so that it finds the same rows in its cache from one
// action to the next. Then it takes what is left of the others', so none waits for a late thread.
class Pool {
 public:
  Pool() : shares_(thread_count()) {
    try {
      for (int thread = 1; thread < thread_count(); ++thread) {
        std::thread([this, thread] { serve(thread); }).detach();
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  // False, with nothing done, if it is busy.
  bool run(std::int64_t count, const Task& task) {
    if (is_taken_.exchange(true)) return false;
    const auto threads = std::ssize(shares_);
    for (std::int64_t i = 0; i < threads; ++i) {
      shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads;
    }
    task_ = &task;
    is_open_ = true;
    ++round_;
    if (sleeping_ > 0) {
      const std::scoped_lock lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    is_open_ = false;
    for (int round = 0; working_ > 0; ++round) wait_a_moment(round % 64);
    const std::exception_ptr failure = failure_;
    failure_ = nullptr;
    is_taken_ = false;
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  struct alignas(64) Share {
    std::atomic<std::int64_t> next{0};
    std::int64_t end = 0;
  };

  void work(int thread) {
    try {
      for (std::size_t turn = 0; turn < shares_.size(); ++turn) {
        Share& share = shares_[(thread + turn) % shares_.size()];
        for (auto i = share.next++; i < share.end; i = share.next++) (*task_)(thread, i);
      }
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      failure_ = std::current_exception();
      for (Share& share : shares_) share.next = share.end;
    }
  }

  void serve(int thread) {
    const WithoutSubnormals mode;
    for (std::uint64_t seen = 0;;) {
      await_round_after(seen);
      seen = round_;
      ++working_;
      if (is_open_) work(thread);
      --working_;
    }
  }

  void await_round_after(std::uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kPollingTime;
    for (int round = 0; round_ == seen; ++round) {
      wait_a_moment(round);
      if (round % 64 == 63 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        ++sleeping_;
        wake_.wait(lock, [&] { return round_ != seen; });
        --sleeping_;
      }
    }
  }

  std::vector<Share> shares_;
  const Task* task_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> is_taken_{false};
  std::atomic<bool> is_open_{false};
  std::atomic<std::uint64_t> round_{0};
  std::atomic<int> working_{0};
  std::atomic<int> sleeping_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace

int thread_count() {
  static const int count = [] {
#ifdef __linux__
    // A batch job may use only some of the machine's cores.
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return std::max(CPU_COUNT(&cores), 1);
#endif
    return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
  }();
  return count;
}

void in_parallel(std::int64_t count, const Task& task) {
  if (count > 1 && thread_count() > 1) {
    // It is never destroyed, since its threads outlive the interpreter.
    static Pool* const pool = new Pool();
    if (pool->run(count, task)) return;
  }
  for (std::int64_t i = 0; i < count; ++i) task(0, i);
}

WithoutSubnormals::WithoutSubnormals() : earlier_(floating_point_mode()) {
  set_floating_point_mode(earlier_ | kFlushToZero);
}

WithoutSubnormals::~WithoutSubnormals() { set_floating_point_mode(earlier_); }

}  // namespace quantumdyn
