#include "memory/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <utility>

namespace restride::pages {
namespace {

using std::size_t;

size_t distance_to_multiple(const char* data, size_t multiple) {
  return -reinterpret_cast<std::uintptr_t>(data) % multiple;
}

}  // namespace

size_t size() noexcept {
  static const size_t bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

char* map(size_t bytes) noexcept {
  const size_t spare = bytes >= kHuge ? kHuge : 0;
  void* start =
      mmap(nullptr, bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  char* data = static_cast<char*>(start);
  if (!spare) return data;
  // Huge pages need their own alignment: cut the spare off on both sides.
  const size_t before = distance_to_multiple(data, kHuge);
  if (before) munmap(data, before);
  data += before;
  munmap(data + bytes, spare - before);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void drop(char* data, size_t bytes) noexcept {
  const size_t head = distance_to_multiple(data, size());
  if (bytes >= head + size()) madvise(data + head, (bytes - head) / size() * size(), MADV_DONTNEED);
}

void populate([[maybe_unused]] char* data, [[maybe_unused]] size_t bytes) noexcept {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // older headers lack it, and kernels before 5.14 refuse it
  madvise(data, bytes, kPopulateWrite);
#endif
}

void clear(char* data, size_t bytes) noexcept {
#ifdef __linux__
  // A vast array of zeros may be used sparsely, and then calloc would never have touched it.
  constexpr size_t kVast = 256 << 20;
  if (bytes >= kVast) {
    const size_t head = distance_to_multiple(data, size());
    const size_t body = (bytes - head) / size() * size();
    if (madvise(data + head, body, MADV_DONTNEED) == 0) {
      std::memset(data, 0, head);
      data += head + body;
      bytes -= head + body;
    }
  }
#endif
  std::memset(data, 0, bytes);
}

char* Carver::map(size_t bytes) noexcept {
  // A smaller block is not worth clearing a huge page for, and a larger one's end hardly counts.
  constexpr size_t kSmallest = kHuge / 4, kLargest = 16 * kHuge, kRegion = 2 * kLargest;
  if (bytes < kSmallest || bytes > kLargest || bytes % kHuge == 0) return pages::map(bytes);
  if (bytes > left_) {
    trim();
    next_ = pages::map(kRegion);
    if (!next_) return pages::map(bytes);
    left_ = kRegion;
  }
  left_ -= bytes;
  return std::exchange(next_, next_ + bytes);
}

void Carver::trim() noexcept {
  if (left_) munmap(next_, std::exchange(left_, 0));
}

}  // namespace restride::pages
