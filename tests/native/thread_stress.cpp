// Several callers share the thread pool, the host pool and the plan cache: first with bare jobs,
// then with real copies in tiny tiles. It checks the results, and ThreadSanitizer checks the rest.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "copy/copy.h"
#include "memory/host_pool.h"
#include "platform/thread_pool.h"

using namespace restride;

namespace {

using Random = std::mt19937;
constexpr int kCallers = 4, kMostThreads = 5;

std::atomic<int> shares_of_helpers{0};

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "thread_stress: expected that %s\n", what);
  std::_Exit(1);
}

// The counts are plain, so only the pool orders a helper's writes with its caller's reads.
void share_out_a_job(Random& random) {
  const int threads = 2 + random() % (kMostThreads - 1), shares = random() % 64;
  std::vector<int> counts(threads);
  std::atomic<int> next{0};
  run_with_helpers(threads, [&](int thread) {
    while (next.fetch_add(1, std::memory_order_relaxed) < shares) {
      ++counts[thread];
      std::this_thread::yield();
    }
  });
  require(std::accumulate(counts.begin(), counts.end(), 0) == shares, "each share is done once");
  shares_of_helpers.fetch_add(shares - counts[0], std::memory_order_relaxed);
}

Settings random_settings(Random& random) {
  Settings settings;
  settings.kernels = supported_kernels()[random() % supported_kernels().size()];
  settings.threads = 2 + random() % (kMostThreads - 1);
  settings.follows_affinity = false;
  Tuning& tuning = settings.tuning;
  tuning.cached_copy = 0;
  if (random() % 4) tuning.small_copy = 0;
  tuning.piece = 1024;
  tuning.thread_share = 64;
  tuning.smallest_tile = tuning.largest_tile = 1024 << random() % 3;
  if (random() % 2) tuning.streamed_copy = 0;
  return settings;
}

template <class To>
void transpose_into_pooled_memory(Random& random, Scalar to) {
  const Size rows = 2 + random() % 400, columns = 2 + random() % (random() % 2 ? 4 : 200);
  const Size size = sizeof(To);
  std::vector<std::uint16_t> src(rows * columns);
  std::iota(src.begin(), src.end(), 0);
  const host_pool::Block block(static_cast<char*>(host_pool::allocate(src.size() * size)));
  SmallVector<Axis> axes;
  axes.push_back({columns, 2, rows * size, 0, 0});
  axes.push_back({rows, columns * 2, size, 0, 0});
  Copy(axes, {Scalar::Uint16, 2, false}, {to, size, false}, {}, random_settings(random))
      .run(block.get(), reinterpret_cast<const char*>(src.data()));
  const To* dst = reinterpret_cast<const To*>(block.get());
  for (Size i = 0; i < rows * columns; ++i) {
    require(dst[i % columns * rows + i / columns] == src[i], "each element is in its place");
  }
}

void call(int seed) {
  Random random(seed);
  for (int i = 0; i < 300; ++i) share_out_a_job(random);
  for (int i = 0; i < 30; ++i) {
    transpose_into_pooled_memory<std::uint16_t>(random, Scalar::Uint16);
    transpose_into_pooled_memory<float>(random, Scalar::Float32);
    if (random() % 8 == 0) host_pool::trim();
  }
  // The callers now repeat one another's copies, so plans are shared while they are evicted.
  for (int i = 0; i < 150; ++i) {
    Random repeated(random() % 100);
    transpose_into_pooled_memory<std::uint16_t>(repeated, Scalar::Uint16);
  }
}

}  // namespace

int main() {
  std::vector<std::thread> callers;
  for (int seed = 0; seed < kCallers; ++seed) callers.emplace_back(call, seed);
  for (std::thread& caller : callers) caller.join();
  require(shares_of_helpers > 0, "the helpers took part");
  require(host_pool::stats().allocated == 0, "every block has gone back");
  std::printf("%d shares done by helpers\n", shares_of_helpers.load());
}
