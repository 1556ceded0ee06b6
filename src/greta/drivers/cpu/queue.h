// A stream: a thread that runs submissions in order, and a timeline that others can wait on.
#pragma once

#include <deque>
#include <functional>

#include "thread_pool.h"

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
    push([this, commands, count, ticket] {
      pool_.run(commands, count);
      std::lock_guard lock(mutex_);
      completed_ = ticket;
      advanced_.notify_all();
    });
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
  void push(std::function<void()> step) {
    std::lock_guard lock(mutex_);
    steps_.push_back(std::move(step));
    pushed_.notify_one();
  }

  void serve() {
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
  std::thread thread_;  // last, so that it starts with the rest in place
};

}  // namespace greta
