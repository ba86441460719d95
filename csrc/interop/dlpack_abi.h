// The structures of DLPack 1.3, as far as Restride uses them.
#pragma once

#include <cstdint>

namespace restride::dlpack {

constexpr std::uint32_t kMajor = 1, kMinor = 3;

enum DeviceType : std::int32_t {
  kCpu = 1,
  kCuda = 2,
  kCudaHost = 3,
  kRocmHost = 11,
  kCudaManaged = 13,
};

enum Flag : std::uint64_t { kReadOnly = 1, kIsCopied = 2, kIsPadded = 4 };

constexpr bool is_host(std::int32_t type) {
  return type == kCpu || type == kCudaHost || type == kRocmHost;
}

struct Description {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;  // in elements
  std::uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";

  Description tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";

  std::uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;  // another major version may differ from here on
  Description tensor;
};

// The table behind `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  static constexpr const char* kName = "dlpack_exchange_api";

  std::uint32_t major, minor;
  const ExchangeApi* previous;
  void* allocate;  // another major version may differ from here on
  int (*export_object)(void* object, Versioned** out);
  int (*import_object)(Versioned* managed, void** out);
  int (*describe_object)(void* object, Description* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

static_assert(sizeof(Description) == 48 && sizeof(Legacy) == 64 && sizeof(Versioned) == 80);

}  // namespace restride::dlpack
