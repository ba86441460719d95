#include "platform/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/system.h"

namespace restride {
namespace {

// Sleeping and waking take tens of microseconds, so a thread first waits that long awake.
template <class Condition>
void spin_briefly_until(Condition is_met) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!is_met() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

struct Job {
  const std::function<void(int)>& work;
  const int threads;
  int joined = 1;
  std::atomic<int> running{0};  // helpers only
};

class ThreadPool {
 public:
  void run(Job& job) {
    {
      const std::lock_guard lock(mutex_);
      start_workers(job.threads - 1);
      open_jobs_.push_back(&job);
      has_jobs_ = true;
    }
    for (int i = 1; i < job.threads; ++i) job_opened_.notify_one();
    job.work(0);
    {
      const std::lock_guard lock(mutex_);
      close(job);
    }
    const auto is_done = [&] { return job.running == 0; };
    spin_briefly_until(is_done);
    std::unique_lock lock(mutex_);
    while (!is_done()) helper_left_.wait(lock);
  }

 private:
  void close(Job& job) {
    open_jobs_.erase(std::remove(open_jobs_.begin(), open_jobs_.end(), &job), open_jobs_.end());
    has_jobs_ = !open_jobs_.empty();
  }

  void start_workers(int wanted) {
    const auto serve = [](void* pool) { static_cast<ThreadPool*>(pool)->serve(); };
    // If the system has no more threads to give, those that exist do all the work.
    while (workers_ < wanted && os::start_worker(serve, this)) ++workers_;
  }

  void serve() {
    for (;;) {
      spin_briefly_until([&] { return has_jobs_.load(); });
      std::unique_lock lock(mutex_);
      while (!has_jobs_) job_opened_.wait(lock);
      Job& job = *open_jobs_.front();
      const int index = job.joined++;
      ++job.running;
      if (job.joined == job.threads) close(job);
      lock.unlock();
      job.work(index);
      lock.lock();
      if (--job.running == 0) helper_left_.notify_all();
    }
  }

  os::Mutex mutex_;
  os::Condition job_opened_, helper_left_;
  std::vector<Job*> open_jobs_;
  std::atomic<bool> has_jobs_{false};
  int workers_ = 0;
};

// Never destroyed: workers outlive main(). A forked child has none of them, and perhaps a locked
// mutex, so it abandons its parent's pool.
ThreadPool* pool = [] {
  os::at_fork(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

void run_with_helpers(int threads, const std::function<void(int)>& work) {
  Job job{work, threads};
  pool->run(job);
}

}  // namespace restride
