// A pool of threads that runs a whole list of commands, barriers included, with no lock between
// them.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace greta {

// The tasks of all the commands in a list are numbered in one sequence.
struct Command {
  void (*kernel)(void* arguments, uint32_t task);
  void* arguments;
  uint64_t end;    // one past this command's last task
  uint64_t after;  // the barrier: the tasks below this number must be done first
};

// While it lasts, this thread rounds to nearest and keeps denormals, whatever other libraries set.
class DefaultFloats {
 public:
  DefaultFloats() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// Spins for the short gaps between kernels, then lets other threads have the core.
class Backoff {
 public:
  void pause() {
    if (++spins_ > 2000) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

 private:
  uint64_t spins_ = 0;
};

class ThreadPool {
 public:
  static constexpr std::chrono::microseconds kPatience{300};

  // The thread that calls run() counts as one.
  explicit ThreadPool(size_t threads) {
    try {
      while (workers_.size() + 1 < threads) workers_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {
      // A limit on threads leaves a smaller pool, which gives the same results.
    }
  }

  ~ThreadPool() {
    publish(nullptr);
    for (auto& worker : workers_) worker.join();
  }

  // Afterwards the workers stay awake for `patience`, as the next decode step usually comes sooner
  // than a sleeping thread could wake.
  void run(const Command* commands, size_t count, std::chrono::microseconds patience = kPatience) {
    if (count == 0) return;
    auto job = std::make_shared<Job>(commands, commands[count - 1].end);
    job->patience = patience;
    if (job->tasks == 1) return work(*job);
    std::lock_guard turn(turn_);
    publish(job);
    work(*job);
    job->await(job->tasks);
  }

  // On the calling thread alone.
  void run_here(const Command* commands, size_t count) {
    Job job(commands, count ? commands[count - 1].end : 0);
    work(job);
  }

  // From now on tasks are skipped, so that queues drain at once.
  void abandon() { abandoned_ = true; }

 private:
  // A barrier counts finished tasks, not threads, so a worker that the OS has descheduled holds
  // nobody up unless it is inside a task.
  struct Job {
    Job(const Command* commands, uint64_t tasks) : commands(commands), tasks(tasks) {}

    void await(uint64_t count) const {
      for (Backoff backoff; done.load(std::memory_order_acquire) < count;) backoff.pause();
    }

    const Command* const commands;
    const uint64_t tasks;
    std::chrono::microseconds patience = kPatience;
    alignas(64) std::atomic<uint64_t> next{0};
    alignas(64) std::atomic<uint64_t> done{0};
  };

  void work(Job& job) {
    const Command* command = job.commands;
    uint64_t first = 0;
    for (uint64_t task; (task = job.next.fetch_add(1, std::memory_order_relaxed)) < job.tasks;) {
      while (task >= command->end) first = command++->end;
      job.await(command->after);
      if (!abandoned_) command->kernel(command->arguments, static_cast<uint32_t>(task - first));
      job.done.fetch_add(1, std::memory_order_release);
    }
  }

  // A null job tells the workers to leave.
  void publish(std::shared_ptr<Job> job) {
    std::lock_guard lock(mutex_);
    job_ = std::move(job);
    ++generation_;
    published_.notify_all();
  }

  void serve() {
    using Clock = std::chrono::steady_clock;
    const DefaultFloats floats;
    auto patience = kPatience;
    for (uint64_t seen = 0;;) {
      const auto bedtime = Clock::now() + patience;
      while (generation_ == seen && Clock::now() < bedtime) std::this_thread::yield();

      // All workers come here at once, and one that blocked on the mutex would sleep after all.
      std::unique_lock lock(mutex_, std::defer_lock);
      for (Backoff backoff; !lock.try_lock();) backoff.pause();
      published_.wait(lock, [&] { return generation_ != seen; });
      seen = generation_;
      const auto job = job_;
      lock.unlock();
      if (!job) return;
      patience = job->patience;
      work(*job);
    }
  }

  std::mutex turn_;   // Queues take turns at the pool.
  std::mutex mutex_;  // guards job_
  std::condition_variable published_;
  std::shared_ptr<Job> job_;
  std::atomic<uint64_t> generation_{0};
  std::atomic<bool> abandoned_{false};
  std::vector<std::thread> workers_;
};

}  // namespace greta
