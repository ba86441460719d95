// Preloaded, this makes Linux look like a Mac with Apple's processor: it reports 128-byte cache
// lines and 16 KiB pages, maps whole such pages, and aborts on a range that does not start at one.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr size_t kPage = 16384;

size_t whole_pages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

// Calls one of the system's functions that take a range.
int on_range(long call, void* start, size_t bytes, int option) {
  if (reinterpret_cast<std::uintptr_t>(start) % kPage) {
    std::fprintf(stderr, "system call %ld got %p, which starts no 16 KiB page\n", call, start);
    std::abort();
  }
  return syscall(call, start, whole_pages(bytes), option);
}

}  // namespace

extern "C" {

long sysconf(int name) noexcept {
  if (name == _SC_PAGESIZE) return kPage;
  if (name == _SC_LEVEL1_DCACHE_LINESIZE) return 128;
  const auto real = reinterpret_cast<long (*)(int)>(dlsym(RTLD_NEXT, "sysconf"));
  return name == _SC_PHYS_PAGES ? real(name) * real(_SC_PAGESIZE) / kPage : real(name);
}

int getpagesize() noexcept { return kPage; }

void* mmap(void* start, size_t bytes, int access, int flags, int fd, off_t offset) noexcept {
  bytes = whole_pages(bytes);
  if (!(flags & MAP_FIXED)) {
    const long room = syscall(SYS_mmap, nullptr, bytes + kPage, PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0L);
    if (room == -1) return MAP_FAILED;
    const size_t before = whole_pages(room) - room;
    if (before) syscall(SYS_munmap, room, before);
    syscall(SYS_munmap, room + before + bytes, kPage - before);
    start = reinterpret_cast<void*>(room + before);
  }
  return reinterpret_cast<void*>(
      syscall(SYS_mmap, start, bytes, access, flags | MAP_FIXED, fd, offset));
}

void* mmap64(void* start, size_t bytes, int access, int flags, int fd, off_t offset) noexcept {
  return mmap(start, bytes, access, flags, fd, offset);
}

int munmap(void* start, size_t bytes) noexcept { return on_range(SYS_munmap, start, bytes, 0); }

int mprotect(void* start, size_t bytes, int access) noexcept {
  return on_range(SYS_mprotect, start, bytes, access);
}

int madvise(void* start, size_t bytes, int advice) noexcept {
  return on_range(SYS_madvise, start, bytes, advice);
}

}  // extern "C"
