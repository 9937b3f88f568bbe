// Tasks on torch's own thread pool, and scratch memory for each thread.
#pragma once

#include <atomic>
#include <chrono>
#include <new>
#include <thread>

#include "arch/cpu_features.h"
#include "common.h"

namespace nt {

// Two functions of torch's stable C ABI, handed over by nt_init: we never link to libtorch.
inline int32_t (*torch_parallel_for)(i64, i64, i64, void (*)(i64, i64, void*), void*);
inline int32_t (*torch_get_num_threads)(uint32_t*);

// While one lives, its thread does whole ops by itself.
struct Alone {
  static inline thread_local bool is_on = false;

  Alone() { is_on = true; }
  ~Alone() { is_on = false; }
};

// Threads that stay in one of torch's parallel regions for a whole list of ops. The first goes through the list, and
// the others join each job that it opens. It never waits for a thread that has not joined.
class Team {
 public:
  struct Job {
    i64 threads;
    void (*work)(i64, i64, void*);
    void* context;
  };
  static inline thread_local Team* led = nullptr;
  const i64 threads;

  explicit Team(i64 count) : threads(count) {}

  // Returns whether torch failed. lead must not throw.
  template <class Lead>
  bool run(Lead lead) {
    auto member = [&](i64 thread) {
      if (thread) return follow(thread);
      led = this;
      lead();
      led = nullptr;
      opened_ = kOver;
    };
    auto start = [](i64 thread, i64, void* erased) { (*static_cast<decltype(member)*>(erased))(thread); };
    return torch_parallel_for(0, threads, 1, start, &member);
  }

  void share(const Job& job) {
    job_ = &job;
    opened_++;
    job.work(0, 1, job.context);
    job_ = nullptr;
    wait_until([&] { return inside_ == 0; });
  }

 private:
  static constexpr i64 kOver = -1;

  template <class Condition>
  static void wait_until(Condition holds) {
    for (i64 turn = 0; !holds(); turn++) {
      if (turn < 1000) spin_hint();
      else std::this_thread::yield();  // there may be fewer cores than threads
    }
  }

  void follow(i64 thread) {
    for (i64 seen = 0;;) {
      wait_until([&] { return opened_ != seen; });
      if ((seen = opened_) == kOver) return;
      inside_++;
      if (const Job* job = job_; job && thread < job->threads) job->work(thread, thread + 1, job->context);
      inside_--;
    }
  }

  alignas(kLineBytes) std::atomic<i64> opened_{0};  // jobs so far
  std::atomic<const Job*> job_{nullptr};
  alignas(kLineBytes) std::atomic<i64> inside_{0};
};

// For bench/many_cores.py: work is divided for that many threads, and done by one.
inline struct Rehearsal {
  i64 threads, regions;
  double seconds, shared_seconds;  // of the regions; and each divided by the threads that it has work for
} rehearsal;

inline i64 thread_count() {
  if (Alone::is_on) return 1;
  if (rehearsal.threads) return rehearsal.threads;
  uint32_t count = 1;
  if (!Team::led) torch_get_num_threads(&count);
  return Team::led ? Team::led->threads : count;
}

// Each thread starts on its own run of tasks, so that from op to op it meets the same rows, which
// are in its cache. Then it helps with the others' runs.
inline void run_tasks(i64 count, void (*task)(const void*, i64), const void* context) {
  struct alignas(kLineBytes) Run {
    std::atomic<i64> next;
    i64 end;
  } runs[256];
  i64 threads = count > 1 ? std::min(count, thread_count()) : 1;
  i64 run_count = std::min<i64>(threads, std::size(runs));
  for (i64 i = 0; i < run_count; i++) {
    runs[i].next.store(count * i / run_count, std::memory_order_relaxed);
    runs[i].end = count * (i + 1) / run_count;
  }
  auto work = [&](i64 thread) {
    for (i64 turn = 0; turn < run_count; turn++) {
      Run& run = runs[(thread + turn) % run_count];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        i64 i = run.next.fetch_add(1, std::memory_order_relaxed);
        if (i < run.end) task(context, i);
      }
    }
  };
  if (threads == 1) return work(0);
  if (rehearsal.threads) {
    auto started = std::chrono::steady_clock::now();
    work(0);
    double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    rehearsal.regions++, rehearsal.seconds += seconds, rehearsal.shared_seconds += seconds / threads;
    return;
  }
  // No exception may pass through torch, which can have another C++ runtime. Tasks throw only bad_alloc.
  std::atomic<bool> has_failed{false};
  auto guarded_work = [&](i64 thread) {
    try {
      work(thread);
    } catch (const std::bad_alloc&) {
      has_failed = true;
    }
  };
  auto start = [](i64 thread, i64, void* erased) { (*static_cast<decltype(guarded_work)*>(erased))(thread); };
  if (Team::led) Team::led->share({threads, start, &guarded_work});
  else if (torch_parallel_for(0, threads, 1, start, &guarded_work)) has_failed = true;
  if (has_failed) throw std::bad_alloc();
}

// Runs task(0) ... task(count - 1). No result may depend on which thread runs which.
template <class Task>
void parallel(i64 count, const Task& task) {
  run_tasks(count, [](const void* erased, i64 i) { (*static_cast<const Task*>(erased))(i); }, &task);
}

struct Range {
  i64 first, count;

  i64 end() const { return first + count; }
};

// One of several nearly equal parts, which begin at multiples of unit.
inline Range share(i64 size, i64 unit, i64 part, i64 parts) {
  i64 units = ceil_div(size, unit);
  i64 first = units * part / parts * unit;
  i64 end = units * (part + 1) / parts * unit;
  return {first, std::min(size, end) - first};
}

// Rows to a task, so that each has enough elements to be worth handing out.
inline i64 rows_per_task(i64 width, i64 elements = 8192) { return ceil_div(elements, std::max<i64>(width, 1)); }

template <class Body>
void parallel_rows(i64 rows, i64 width, Body body) {
  i64 step = std::clamp(rows / thread_count(), rows_per_task(width, 2048), rows_per_task(width));  // less, for many
  parallel(ceil_div(rows, step), [&](i64 task) {
    for (i64 row = task * step; row < std::min(rows, (task + 1) * step); row++) body(row);
  });
}

// One vector from each task's partial result, added in a fixed order.
NT_INLINE Vec sum_parts(const float* first, i64 parts, i64 stride) {
  Vec sum{};
  for (i64 part = 0; part < parts; part++) sum += load(first + part * stride);
  return sum;
}

// Memory that only grows, so that a steady step takes no page faults.
class Scratch {
 public:
  ~Scratch() { release(); }

  float* floats(i64 count) {
    if (count > capacity_) {
      release();
      memory_ = static_cast<float*>(::operator new(round_up(count * sizeof(float), kLineBytes), kAlignment));
      capacity_ = count;
    }
    return memory_;
  }

  // Points each of the arguments at its own cache-aligned part.
  struct Part {
    float*& pointer;
    i64 count;
  };
  void divide(std::initializer_list<Part> parts) {
    i64 total = 0;
    for (const Part& part : parts) total += round_up(part.count, kLineFloats);
    float* next = floats(total);
    for (const Part& part : parts) {
      part.pointer = next;
      next += round_up(part.count, kLineFloats);
    }
  }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};

  void release() {
    ::operator delete(memory_, kAlignment);
    memory_ = nullptr;
    capacity_ = 0;
  }

  float* memory_ = nullptr;
  i64 capacity_ = 0;
};

inline thread_local Scratch task_scratch;    // private to the running task
inline thread_local Scratch shared_scratch;  // taken by an op's caller, seen by all of its tasks

}  // namespace nt
