// The structures of Arrow's C data interface and C stream interface, which never change.
#pragma once

#include <cstdint>

namespace restride::arrow {

// In all three, `release` is null once the structure has been released or moved.

struct Schema {
  const char *format, *name, *metadata;
  std::int64_t flags, child_count;
  Schema** children;
  Schema* dictionary;
  void (*release)(Schema*);
  void* context;
};

struct Array {
  std::int64_t length;
  std::int64_t null_count;  // -1 if they have not been counted
  std::int64_t offset;      // in elements
  std::int64_t buffer_count, child_count;
  const void** buffers;  // for numbers: a bit for each that is present, or null; then the values
  Array** children;
  Array* dictionary;
  void (*release)(Array*);
  void* context;
};

struct Stream {
  static constexpr const char* kName = "arrow_array_stream";

  int (*get_schema)(Stream*, Schema* out);
  int (*get_next)(Stream*, Array* out);  // a released array marks the end
  const char* (*get_last_error)(Stream*);
  void (*release)(Stream*);
  void* context;
};

static_assert(sizeof(Schema) == 72 && sizeof(Array) == 80 && sizeof(Stream) == 40);

}  // namespace restride::arrow
