#include "memory/pages.h"

#include <cstdint>
#include <cstring>
#include <utility>

#include "platform/system.h"

namespace restride::pages {
namespace {

using std::size_t;

size_t distance_to_multiple(const char* data, size_t multiple) {
  return -reinterpret_cast<std::uintptr_t>(data) % multiple;
}

}  // namespace

size_t size() noexcept {
  static const size_t bytes = os::page_size();
  return bytes;
}

char* map(size_t bytes) noexcept {
  if (bytes < kHuge || !os::has_huge_pages()) return os::map(bytes);
  char* data = os::map(bytes + kHuge);
  if (!data) return nullptr;
  // Huge pages need their own alignment: cut the spare off on both sides.
  const size_t before = distance_to_multiple(data, kHuge);
  if (before) os::unmap(data, before);
  data += before;
  os::unmap(data + bytes, kHuge - before);
  os::prefer_huge_pages(data, bytes);
  return data;
}

void unmap(char* data, size_t bytes) noexcept { os::unmap(data, bytes); }

void drop(char* data, size_t bytes) noexcept {
  const size_t head = distance_to_multiple(data, size());
  if (bytes >= head + size()) os::discard(data + head, (bytes - head) / size() * size());
}

void populate(char* data, size_t bytes) noexcept { os::populate(data, bytes); }

void clear(char* data, size_t bytes) noexcept {
  // A vast array of zeros may be used sparsely, and then calloc would never have touched it.
  constexpr size_t kVast = 256 << 20;
  if (bytes >= kVast) {
    const size_t head = distance_to_multiple(data, size());
    const size_t body = (bytes - head) / size() * size();
    if (os::discard(data + head, body)) {
      std::memset(data, 0, head);
      data += head + body;
      bytes -= head + body;
    }
  }
  std::memset(data, 0, bytes);
}

char* Carver::map(size_t bytes) noexcept {
  // A smaller block is not worth clearing a huge page for, and a larger one's end hardly counts.
  constexpr size_t kSmallest = kHuge / 4, kLargest = 16 * kHuge, kRegion = 2 * kLargest;
  if (bytes < kSmallest || bytes > kLargest || bytes % kHuge == 0 || !os::has_huge_pages())
    return pages::map(bytes);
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
  if (left_) unmap(next_, std::exchange(left_, 0));
}

}  // namespace restride::pages
