#include "memory/replay.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>

#include "memory/host_pool.h"
#include "memory/pages.h"
#include "platform/system.h"

namespace restride::replay {

using std::size_t;

namespace {

// Unlike the system's ids, these are never used twice.
std::uint64_t this_thread() {
  static std::atomic<std::uint64_t> threads{0};
  thread_local const std::uint64_t id = ++threads;
  return id;
}

void add(Tally& tally, size_t bytes) {
  ++tally.count;
  tally.bytes += bytes;
}

Tally& tally_of_pooled(Counts& counts, const Slot* slot) {
  if (slot && slot->offset == kNoPlace) return counts.results;
  return slot && slot->offset == kBorrowed ? counts.hits : counts.misses;
}

// The step has run on the heap so far, which would keep that memory beside the arena.
void trim_heap_for(size_t arena_bytes) {
  if (arena_bytes >= pages::kHuge) os::trim_heap();
}

// These let the hooks pass without the lock while there is nothing to do.
std::atomic<size_t> replaying{0}, watching{0}, served{0};

}  // namespace

// The running sessions and the blocks that they have served. Its mutex guards the sessions too.
class Registry {
 public:
  // Never destroyed: blocks may be freed during exit. It is made after the host pool, so a fork
  // takes the two locks in the order that `serve` does.
  static Registry& get() {
    static Registry* const registry = new Registry;
    return *registry;
  }

  bool begin(Session& session) {
    const std::lock_guard lock(mutex);
    if (session.thread_) return false;
    sessions_.push_back(&session);
    session.thread_ = this_thread();
    ++counter_of(session);
    return true;
  }

  void end(Session& session) {
    std::shared_ptr<Arena> arena;  // dropped after the lock, which its destructor takes
    const std::lock_guard lock(mutex);
    const auto found = std::find(sessions_.begin(), sessions_.end(), &session);
    if (found == sessions_.end()) return;
    sessions_.erase(found);
    --counter_of(session);
    session.unfreed_.clear();
    arena = std::move(session.arena_);
  }

  Session* session_of_this_thread() const {
    const std::uint64_t thread = this_thread();
    for (auto session = sessions_.rbegin(); session != sessions_.rend(); ++session) {
      if ((*session)->thread_ == thread) return *session;
    }
    return nullptr;
  }

  char* serve(Request request, bool is_zeroed) {
    std::unique_lock lock(mutex);
    Session* const session = session_of_this_thread();
    if (session && !session->cursor_) return nullptr;
    const Slot* const slot = session ? session->cursor_->advance(request) : nullptr;
    if (char* const block = slot ? take_place(*session->arena_, *slot) : nullptr) {
      add(session->counts_.hits, request.bytes);
      session->note_request(request, block);
      lock.unlock();
      if (is_zeroed) pages::clear(block, request.bytes);
      return block;
    }

    char* const block = take_from_pool(request.bytes, is_zeroed);
    if (!block) return nullptr;
    if (session) {
      add(tally_of_pooled(session->counts_, slot), request.bytes);
      session->note_request(request, block);
    } else {
      for (Session* other : sessions_) add(other->counts_.elsewhere, request.bytes);
    }
    return block;
  }

  bool watch(Request request, void* block) {
    const std::lock_guard lock(mutex);
    Session* const session = session_of_this_thread();
    if (!session || session->cursor_) return false;
    session->note_request(request, block);
    return true;
  }

  bool release(char* block) {
    std::unique_lock lock(mutex);
    for (Session* session : sessions_) session->note_free(block);
    const auto entry = blocks_.extract(block);
    if (!entry) return false;
    --served;
    lock.unlock();
    if (!entry.mapped().arena_memory) host_pool::release(block);
    return true;
  }

  size_t served_size(char* block) {
    const std::lock_guard lock(mutex);
    const auto found = blocks_.find(block);
    return found == blocks_.end() ? 0 : found->second.bytes;
  }

  // Live blocks are disjoint, so only the last that starts before the end can reach in.
  bool is_free(char* begin, char* end) const {
    auto block = blocks_.lower_bound(end);
    if (block == blocks_.begin()) return true;
    --block;
    return block->first + block->second.bytes <= begin;
  }

  void drop_free_pages(char* begin, char* end) const {
    for (auto block = blocks_.lower_bound(begin); block != blocks_.lower_bound(end); ++block) {
      pages::drop(begin, block->first - begin);
      begin = block->first + block->second.bytes;
    }
    pages::drop(begin, end - begin);
  }

  os::Mutex mutex;

 private:
  struct Block {
    size_t bytes;
    std::shared_ptr<char> arena_memory;  // null for a block of the pool
  };

  Registry() {
    os::at_fork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                [] { get().resume_in_child(); });
  }

  // Every session ends: a worker process never leaves the block that it was forked in. Blocks stay
  // occupied, and the arenas are the child's own copies.
  void resume_in_child() {
    sessions_.clear();
    replaying = watching = 0;
    mutex.unlock();
  }

  static std::atomic<size_t>& counter_of(const Session& session) {
    return session.cursor_ ? replaying : watching;
  }

  char* take_place(const Arena& arena, const Slot& slot) {
    const size_t bytes = slot.request.bytes;
    if (slot.offset % kAlignment || bytes > arena.size_ || slot.offset > arena.size_ - bytes) {
      return nullptr;
    }
    char* const block = arena.memory_.get() + slot.offset;
    return is_free(block, block + bytes) && enter(block, {bytes, arena.memory_}) ? block : nullptr;
  }

  char* take_from_pool(size_t bytes, bool is_zeroed) {
    char* const block = static_cast<char*>(is_zeroed ? host_pool::allocate_zeroed(bytes)
                                                     : host_pool::allocate(bytes));
    if (!block || enter(block, {bytes, nullptr})) return block;
    host_pool::release(block);
    return nullptr;
  }

  bool enter(char* address, Block block) try {
    blocks_.emplace(address, std::move(block));
    ++served;
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  std::vector<Session*> sessions_;  // in the order that they began
  std::map<char*, Block> blocks_;
};

Arena::Arena(size_t bytes) : size_(bytes) {
  trim_heap_for(bytes);
  char* const data = static_cast<char*>(host_pool::allocate_unpooled(bytes));
  if (!data) throw std::bad_alloc();
  memory_.reset(data, host_pool::release_unpooled);
}

// A block that somebody keeps should hold its own pages, and not the whole arena's.
Arena::~Arena() {
  if (!is_occupied()) return;
  const std::lock_guard lock(Registry::get().mutex);
  Registry::get().drop_free_pages(memory_.get(), memory_.get() + size_);
}

bool Arena::is_occupied() const noexcept {
  const std::lock_guard lock(Registry::get().mutex);
  return !Registry::get().is_free(memory_.get(), memory_.get() + size_);
}

Session::Session(size_t log_limit) : log_limit_(log_limit) {}

Session::Session(size_t log_limit, Schedules schedules, std::shared_ptr<Arena> arena)
    : cursor_(std::move(schedules)), arena_(std::move(arena)), log_limit_(log_limit) {
  // By now the results of the last run on the heap, such as gradients, have been freed too.
  if (++arena_->runs_ == 2) trim_heap_for(arena_->size());
}

bool Session::begin() { return Registry::get().begin(*this); }

void Session::end() noexcept { Registry::get().end(*this); }

Counts Session::counts() const noexcept {
  const std::lock_guard lock(Registry::get().mutex);
  return counts_;
}

size_t Session::request_count() const noexcept {
  const std::lock_guard lock(Registry::get().mutex);
  return request_count_;
}

size_t Session::followed() const noexcept {
  const std::lock_guard lock(Registry::get().mutex);
  return cursor_ ? cursor_->followed() : 0;
}

std::vector<Logged> Session::log() const {
  const std::lock_guard lock(Registry::get().mutex);
  return log_;
}

void Session::note_request(Request request, void* block) noexcept {
  if (request_count_++ >= log_limit_) return;
  try {
    log_.push_back({request, kNotFreed});
    unfreed_[block] = log_.size() - 1;
  } catch (const std::bad_alloc&) {
    log_limit_ = 0;  // a log with a hole in it would mislead
  }
}

void Session::note_free(void* block) noexcept {
  if (const auto entry = unfreed_.extract(block)) log_[entry.mapped()].freed_after = request_count_;
}

bool thread_has_session() noexcept {
  if (!replaying && !watching) return false;
  const std::lock_guard lock(Registry::get().mutex);
  return Registry::get().session_of_this_thread();
}

void* serve(Source source, size_t bytes, bool is_zeroed) noexcept {
  if (bytes < kSmallestPlanned || !replaying) return nullptr;
  return Registry::get().serve({source, bytes}, is_zeroed);
}

bool watch(Source source, size_t bytes, void* block) noexcept {
  if (bytes < kSmallestPlanned || !watching || !block) return false;
  return Registry::get().watch({source, bytes}, block);
}

bool release(void* block) noexcept {
  const bool may_be_served = served && reinterpret_cast<std::uintptr_t>(block) % kAlignment == 0;
  return (may_be_served || watching) && Registry::get().release(static_cast<char*>(block));
}

size_t served_size(void* block) noexcept {
  return served ? Registry::get().served_size(static_cast<char*>(block)) : 0;
}

}  // namespace restride::replay
