// Runs kernel calls that arrive on standard input, for builds that Python cannot load: see other_builds.py.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

using i64 = int64_t;

uint32_t threads;

int32_t count_threads(uint32_t* count) { return *count = threads, 0; }

int32_t run_threads(i64 first, i64 end, i64, void (*body)(i64, i64, void*), void* context) {
  std::vector<std::thread> pool;
  for (i64 i = first; i < end; i++) pool.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : pool) thread.join();
  return 0;
}

template <class T>
std::vector<T> receive() {
  i64 count;
  if (std::fread(&count, sizeof count, 1, stdin) != 1) std::exit(0);
  std::vector<T> items(count);
  if (count && std::fread(items.data(), sizeof(T), count, stdin) != size_t(count)) std::exit(1);
  return items;
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  using Init = void (*)(decltype(&run_threads), decltype(&count_threads));
  reinterpret_cast<Init>(dlsym(library, "nt_init"))(run_threads, count_threads);
  auto run = reinterpret_cast<i64 (*)(const i64*, i64)>(dlsym(library, "nt_run"));
  for (;;) {
    std::vector<i64> sizes = receive<i64>(), integers = receive<i64>(), buffer_of = receive<i64>();
    std::vector<std::vector<char>> buffers(sizes[1]);
    threads = sizes[0];
    for (auto& buffer : buffers) buffer = receive<char>();
    for (size_t i = 0; i < integers.size(); i++) {
      if (buffer_of[i] >= 0) integers[i] += reinterpret_cast<i64>(buffers[buffer_of[i]].data());
    }
    integers.resize(32);
    std::putchar(run(integers.data(), 1) != 1);
    for (auto& buffer : buffers) {
      if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    }
    std::fflush(stdout);
  }
}
