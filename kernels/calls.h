// Lists of calls, which run with no Python between them. nanotrain/ops/cpu/recording.py makes the long ones.
#pragma once

#include "threads.h"

namespace nt {

struct Call {  // CALL_WIDTH in nanotrain/ops/cpu/library.py
  i64 op, arguments[22];
};

struct Op {
  const char *name, *signature;  // p is a pointer, i an int64, d a double
  int (*run)(const i64* arguments);
};

template <class T>
T unpacked(i64 bits) {
  static_assert(sizeof(T) == sizeof bits);
  T value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <auto kFunction, class... T, size_t... I>
Op described(const char* name, int (*)(T...), std::index_sequence<I...>) {
  static_assert(sizeof...(T) <= std::size(Call{}.arguments));
  static constexpr char kSignature[] = {(std::is_pointer_v<T> ? 'p' : std::is_same_v<T, double> ? 'd' : 'i')..., 0};
  return {name, kSignature, [](const i64* arguments) { return kFunction(unpacked<T>(arguments[I])...); }};
}

template <class... T>
constexpr auto indices_of(int (*)(T...)) { return std::index_sequence_for<T...>(); }

template <auto kFunction>
Op op(const char* name) { return described<kFunction>(name, kFunction, indices_of(kFunction)); }

// Returns how many are done, or -1 if memory ran out. It comes back now and then, so that Python sees signals.
inline i64 run_in_order(const Op* ops, const Call* calls, i64 count) {
  auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
  i64 done = 0;
  bool has_failed = false;
  has_failed |= Team(thread_count()).run([&] {
    do has_failed = ops[calls[done].op].run(calls[done].arguments);
    while (++done < count && !has_failed && std::chrono::steady_clock::now() < end);
  });
  return has_failed ? -1 : done;
}

// For many small calls that do not depend on each other. Each thread takes whole ones.
inline i64 run_apart(const Op* ops, const Call* calls, i64 count) {
  try {
    parallel(count, [&](i64 i) {
      Alone alone;
      if (ops[calls[i].op].run(calls[i].arguments)) throw std::bad_alloc();
    });
    return count;
  } catch (const std::bad_alloc&) {
    return -1;
  }
}

}  // namespace nt
