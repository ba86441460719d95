// Which idle block serves a request, and how many to keep: the policy of every pool, whether its
// memory is the host's, pinned or a device's. It neither allocates that memory nor locks.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <iterator>
#include <list>
#include <map>
#include <optional>

namespace restride {

template <class Memory>
class BlockCache {
 public:
  using Seconds = std::chrono::duration<double>;
  static constexpr Seconds kPeriod{10};

  struct Block {
    Memory memory;
    std::size_t bytes;
    std::size_t used;  // by the request that it serves
  };

  // "Recent" is this period and the last one in which the pool was used.
  explicit BlockCache(Seconds period = kPeriod) : period_(period) {}

  // The tightest idle block, and of equals the warmest. One of up to four times the size will do,
  // unless memory is scarce, or arrays that stay alive would hold much more than they use.
  std::optional<Block> take(std::size_t bytes, bool is_scarce = false) {
    auto found = by_size_.lower_bound(bytes);
    if (found == by_size_.end()) return std::nullopt;
    const std::size_t size = found->first;
    const bool may_waste = !is_scarce && lent_ - used_ <= 2 * size + used_ / 8;
    if (size - bytes > (may_waste ? 3 * bytes : bytes / 8)) return std::nullopt;
    Block block = remove_idle(std::prev(by_size_.upper_bound(size)));
    block.used = bytes;
    lend(block);
    return block;
  }

  // After a miss: an idle block that the new one will stand in for, so that arrays which grow
  // leave no trail of smaller blocks.
  std::optional<Block> take_outgrown(std::size_t bytes) {
    const auto next = by_size_.lower_bound(bytes);
    if (next == by_size_.begin() || std::prev(next)->first <= bytes / 2) return std::nullopt;
    return remove_idle(std::prev(next));
  }

  // The longest idle block, while they add up to more than `limit`, or to more than twice the
  // memory that has recently come and gone. What stays in use throughout earns no cache.
  std::optional<Block> take_surplus(std::size_t limit) {
    const std::size_t swing =
        std::max(now_.most, before_.most) - std::min(now_.least, before_.least);
    if (idle_ <= std::min(limit, 2 * swing)) return std::nullopt;
    return remove_idle(by_size_.lower_bound(by_age_.front().bytes));
  }

  // Counts a block as in use, and as no longer so.
  void lend(const Block& block) { note_use(lent_ + block.bytes, used_ + block.used); }
  void recall(const Block& block) { note_use(lent_ - block.bytes, used_ - block.used); }

  // For a block that has been recalled. After std::bad_alloc it is still the caller's.
  void keep(const Block& block) {
    std::list<Block> entry{block};
    by_size_.emplace(block.bytes, entry.begin());
    by_age_.splice(by_age_.end(), entry);
    idle_ += block.bytes;
  }

  std::size_t allocated() const { return used_; }
  std::size_t reserved() const { return lent_ + idle_; }

 private:
  using Clock = std::chrono::steady_clock;
  using BySize = std::multimap<std::size_t, typename std::list<Block>::iterator>;
  struct Range {
    std::size_t least = 0, most = 0;
  };

  Block remove_idle(typename BySize::iterator entry) {
    Block block = std::move(*entry->second);
    by_age_.erase(entry->second);
    by_size_.erase(entry);
    idle_ -= block.bytes;
    return block;
  }

  void note_use(std::size_t lent, std::size_t used) {
    if (const auto time = Clock::now(); time - start_ > period_) {
      start_ = time;
      before_ = now_;
      now_ = {lent_, lent_};
    }
    lent_ = lent;
    used_ = used;
    now_ = {std::min(now_.least, lent), std::max(now_.most, lent)};
  }

  std::list<Block> by_age_;  // longest idle first
  BySize by_size_;           // and so among equal sizes
  std::size_t lent_ = 0, used_ = 0, idle_ = 0;
  Seconds period_;
  Clock::time_point start_ = Clock::now();
  Range now_, before_;  // of the bytes lent
};

}  // namespace restride
