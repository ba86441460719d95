// Private memory, straight from the system.
#pragma once

#include <cstddef>

namespace restride::pages {

constexpr std::size_t kHuge = 2 << 20;
std::size_t size() noexcept;

// Zeroed, and on huge pages from kHuge where there are any. `bytes` is a multiple of `size()`.
// Null on failure.
char* map(std::size_t bytes) noexcept;
void unmap(char* data, std::size_t bytes) noexcept;
// Gives the whole pages in the range back to the system. They stay mapped, but lose their contents.
void drop(char* data, std::size_t bytes) noexcept;
// Takes the page faults of a first write to the range now, all in one, where the system can.
// `data` starts a page.
void populate(char* data, std::size_t bytes) noexcept;
// Zeroes memory that came from `map`.
void clear(char* data, std::size_t bytes) noexcept;

// Maps blocks of middling size end to end, so that they share huge pages. Alone, each would end in
// hundreds of small pages, whose faults take longer than the copy. It does not lock.
class Carver {
 public:
  // As `pages::map`. Each block is unmapped by itself.
  char* map(std::size_t bytes) noexcept;
  // Unmaps what has not been handed out.
  void trim() noexcept;

 private:
  char* next_ = nullptr;
  std::size_t left_ = 0;
};

}  // namespace restride::pages
