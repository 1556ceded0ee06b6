// A stream: a thread that runs submissions in order, and a timeline that others can wait on.
#pragma once

#include <deque>
#include <functional>

#include "relocatable.h"

namespace greta {

class Queue {
 public:
  explicit Queue(ThreadPool& pool) : pool_(pool), thread_([this] { serve(); }) {}
  ~Queue() { stop(); }

  // Holds later submissions back until `other` has reached the ticket.
  void follow(Queue& other, uint64_t ticket) {
    push([&other, ticket] {
      while (!other.wait(ticket, 3600)) continue;
    });
  }

  // The commands must stay alive until the ticket is reached.
  void submit(const Command* commands, size_t count, uint64_t ticket) {
    submitted_ = ticket;
    push([this, commands, count, ticket] {
      pool_.run(commands, count);
      reach(ticket);
    });
  }

  // Submits for a caller that is about to wait. If the queue is idle, the caller takes the place
  // of its thread, so neither has to be woken. Such work alternates with a GPU's, so the workers
  // stay awake for longer.
  void run(const Command* commands, size_t count, uint64_t ticket) {
    if (completed_ != submitted_) return submit(commands, count, ticket);
    submitted_ = ticket;
    const DefaultFloats floats;
    pool_.run(commands, count, 10 * ThreadPool::kPatience);
    reach(ticket);
  }

  // Brief commands run at once if the queue is idle, in which case this returns true.
  bool replay(const Relocatable& relocatable, const uint64_t* addresses, uint64_t ticket) {
    const bool at_once = relocatable.brief && completed_ == submitted_;
    submitted_ = ticket;
    if (at_once) {
      const Relocated moved(relocatable, addresses);
      const DefaultFloats floats;
      pool_.run_here(moved.commands.data(), moved.commands.size());
      reach(ticket);
    } else {
      push([this, moved = std::make_shared<Relocated>(relocatable, addresses), ticket] {
        pool_.run(moved->commands.data(), moved->commands.size());
        reach(ticket);
      });
    }
    return at_once;
  }

  uint64_t completed() const { return completed_; }

  bool wait(uint64_t ticket, double seconds) {
    std::unique_lock lock(mutex_);
    return advanced_.wait_for(lock, std::chrono::duration<double>(seconds),
                              [&] { return completed_ >= ticket; });
  }

  // Runs what is queued, then ends the thread.
  void stop() {
    if (!thread_.joinable()) return;
    push(nullptr);
    thread_.join();
  }

 private:
  void reach(uint64_t ticket) {
    std::lock_guard lock(mutex_);
    completed_ = ticket;
    advanced_.notify_all();
  }

  void push(std::function<void()> step) {
    std::lock_guard lock(mutex_);
    steps_.push_back(std::move(step));
    pushed_.notify_one();
  }

  void serve() {
    const DefaultFloats floats;
    for (;;) {
      std::unique_lock lock(mutex_);
      pushed_.wait(lock, [&] { return !steps_.empty(); });
      const auto step = std::move(steps_.front());
      steps_.pop_front();
      lock.unlock();
      if (!step) return;
      step();
    }
  }

  ThreadPool& pool_;
  std::mutex mutex_;
  std::condition_variable pushed_, advanced_;
  std::deque<std::function<void()>> steps_;
  std::atomic<uint64_t> completed_{0};
  uint64_t submitted_ = 0;
  std::thread thread_;  // last, so that it starts with the rest in place
};

}  // namespace greta
