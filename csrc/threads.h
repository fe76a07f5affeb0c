// Runs the parts of a call at once: on PyTorch's OpenMP threads if Python lends them, else on threads of our own.
// PyTorch's threads spin for a while after each of its ops, so a second set would compete with them for the cores.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "system.h"

// The parts of a call, as one C function. Member `member` of a team of `size` takes every `size`-th.
struct Job {
  Index parts;
  void (*run)(void* task, Index part);
  void* task;

  void share(Index member, Index size) const {
    [[maybe_unused]] FlushSubnormals flush;
    for (Index part = member; part < parts; part += size) run(task, part);
  }
};

// Three functions that GCC's, LLVM's and Intel's runtimes all export. We link against none of them.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);  // GOMP_parallel
  int (*thread_num)();
  int (*num_threads)();
};
inline OpenMp lent_openmp = {};

// The helpers of one calling thread. Between jobs they stay awake briefly, since a kernel's phases follow each other closely.
class Pool {
 public:
  // A forked child has none of the helpers, so it abandons the pool without joining them.
  static Pool& of_this_thread() {
    static thread_local std::unique_ptr<Pool> pool;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { (void)pool.release(); });
    if (!pool) pool = std::make_unique<Pool>();
    return *pool;
  }

  ~Pool() {
    announce(nullptr);
    for (std::thread& helper : helpers_) helper.join();
  }

  void run(const Job& job) {
    while (Index(helpers_.size()) + 1 < job.parts) helpers_.emplace_back(&Pool::serve, this, helpers_.size() + 1, round_.load());
    busy_ = helpers_.size();
    announce(&job);
    job.share(0, job.parts);
    await([&] { return busy_ == 0; });
  }

 private:
  void serve(Index member, Index seen) {
    for (;; ++seen) {
      await([&] { return round_ != seen; });
      if (!job_) return;
      job_->share(member, job_->parts);
      if (--busy_ == 0) wake();
    }
  }

  void announce(const Job* job) { job_ = job, ++round_, wake(); }

  void wake() {
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

  template <class Ready>
  void await(Ready ready) {
    const auto bedtime = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (!ready() && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
    if (ready()) return;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, ready);
  }

  std::vector<std::thread> helpers_;
  const Job* job_ = nullptr;  // null ends the helpers
  std::atomic<Index> round_ = 0, busy_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

inline void run_job(Job job) {
  if (job.parts == 1) return job.share(0, 1);
  if (!lent_openmp.parallel) return Pool::of_this_thread().run(job);
  auto body = [](void* job) { static_cast<Job*>(job)->share(lent_openmp.thread_num(), lent_openmp.num_threads()); };
  lent_openmp.parallel(body, &job, 0, 0);  // the whole team: asking for a smaller one would end the other threads
}

// Runs task(0) to task(parts - 1). Tasks must not throw, nor wait for each other.
template <class Task>
void in_parallel(Index parts, Task task) {
  run_job({parts, [](void* task, Index part) { (*static_cast<Task*>(task))(part); }, &task});
}

// Sets the mode of this thread and of PyTorch's team until the next call, and returns this thread's earlier one.
inline bool flush_on_every_thread([[maybe_unused]] bool flush) {
#if defined(__SSE__)
  const bool before = _mm_getcsr() & kFlushBits;
  auto set = [](void* flush) { _mm_setcsr(*static_cast<bool*>(flush) ? _mm_getcsr() | kFlushBits : _mm_getcsr() & ~kFlushBits); };
  lent_openmp.parallel ? lent_openmp.parallel(set, &flush, 0, 0) : set(&flush);
  return before;
#else
  return false;
#endif
}
