#include "copy/cast_chain.h"

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace restride {
namespace {

constexpr Size kWidestElement = 16;
constexpr Size kBetween = 4096;  // bytes between two steps: they stay in the first-level cache
constexpr double kPastShorts = 1 << 17;  // a clamp that changes no 8- or 16-bit integer

int index_of(Scalar scalar) { return static_cast<int>(scalar); }
bool is_complex(Scalar s) { return s == Scalar::Complex64 || s == Scalar::Complex128; }
bool is_small_float(Scalar s) { return s >= Scalar::Float16 && s <= Scalar::E5m2fnuz; }
bool is_float(Scalar s) { return s >= Scalar::Float32 && s <= Scalar::E8m0fnu; }
bool is_narrow(Scalar s) { return s >= Scalar::E2m1fn && s <= Scalar::Uint4; }
int narrow_index_of(Scalar s) { return index_of(s) - index_of(Scalar::E2m1fn); }
Scalar byte_for(Scalar nibble) { return nibble == Scalar::Int4 ? Scalar::Int8 : Scalar::Uint8; }

Scalar real_type_of(Scalar scalar) {
  if (scalar == Scalar::Complex64) return Scalar::Float32;
  return scalar == Scalar::Complex128 ? Scalar::Float64 : scalar;
}

double largest_finite(Scalar scalar) {
  // From Float32 to E5m2fnuz.
  constexpr double kLargest[] = {FLT_MAX, DBL_MAX, 65504, 0x1.FEp127, 448, 240, 57344, 57344};
  return kLargest[index_of(scalar) - index_of(Scalar::Float32)];
}

Factors skip(Factors factors, Size values) {
  return {factors.values + values * factors.step, factors.step};
}

#if defined(__x86_64__)
constexpr std::uint64_t kDefaultMode = 0x1F80, kStatusBits = 0x3F;
std::uint64_t read_float_mode() { return _mm_getcsr(); }
void write_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
constexpr std::uint64_t kDefaultMode = 0, kStatusBits = 0;
std::uint64_t read_float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

bool is_default(std::uint64_t mode) { return (mode & ~kStatusBits) == kDefaultMode; }

}  // namespace

DefaultFloatMode::DefaultFloatMode() : saved_(read_float_mode()) {
  if (!is_default(saved_)) write_float_mode(kDefaultMode);
}

DefaultFloatMode::~DefaultFloatMode() {
  if (!is_default(saved_)) write_float_mode(saved_);
}

CastChain::CastChain(ElementType from, ElementType to, CastOptions options,
                     const CastKernels& kernels)
    : src_size_(from.size),
      dst_size_(to.size),
      widest_(std::max({from.size, to.size, options.factor_size, Size{4}})) {
  const Scalar real_from = real_type_of(from.scalar), real_to = real_type_of(to.scalar);
  if (from.scalar == to.scalar && !options.factor_size &&
      !(options.saturate && is_float(real_to))) {
    if (from.is_swapped != to.is_swapped) add_swap(from, kernels);
    return;
  }
  if (from.is_swapped) add_swap(from, kernels);
  const bool from_complex = is_complex(from.scalar), to_complex = is_complex(to.scalar);
  if (from_complex && to.scalar == Scalar::Bool) {
    add(kernels.complex_to_bool[real_from == Scalar::Float64], 1);
    return;
  }
  if (from_complex && !to_complex) add(kernels.real_part[real_from == Scalar::Float64], 1);
  add_real_cast(real_from, real_to, from_complex && to_complex ? 2 : 1, options, kernels);
  if (to_complex && !from_complex) add(kernels.add_imaginary[real_to == Scalar::Float64], 1);
  if (to.is_swapped) add_swap(to, kernels);
}

void CastChain::add(CastKernel kernel, Size parts, double limit, bool rounds, bool scales) {
  steps_[length_++] = {kernel, parts, limit, rounds, scales};
}

void CastChain::add_swap(ElementType type, const CastKernels& kernels) {
  const Size parts = is_complex(type.scalar) ? 2 : 1, size = type.size / parts;
  if (size > 1) add(kernels.swap_bytes[size / 4], parts);
}

void CastChain::add_real_cast(Scalar from, Scalar to, Size parts, CastOptions options,
                              const CastKernels& kernels) {
  if (is_narrow(from)) {
    add(kernels.widen[narrow_index_of(from)], parts);
    from = is_float(from) ? Scalar::Bfloat16 : byte_for(from);
  }
  if (!is_narrow(to)) return add_common_cast(from, to, parts, options, kernels);
  if (!is_float(to)) {
    add_common_cast(from, byte_for(to), parts, options, kernels);
    const bool clamps = options.saturate || options.factor_size || is_float(from);
    return add(kernels.narrow[clamps][narrow_index_of(to)], parts);
  }
  const bool is_wide = options.factor_size == 8 ||
                       (from >= Scalar::Int32 && from <= Scalar::Uint64) || from == Scalar::Float64;
  if (options.factor_size || !is_wide) {
    const Scalar work = is_wide ? Scalar::Float64 : Scalar::Float32;
    add_common_cast(std::exchange(from, work), work, parts, {false, false, options.factor_size},
                    kernels);
  }
  if (from == Scalar::Float64 && to == Scalar::E8m0fnu)
    return add(kernels.float64_to_e8m0[options.saturate], parts);
  if (is_wide) add(kernels.to_odd_float32[index_of(from)], parts);
  add(kernels.narrow[options.saturate][narrow_index_of(to)], parts);
}

// Adds nothing if there is nothing to do.
void CastChain::add_common_cast(Scalar from, Scalar to, Size parts, CastOptions options,
                                const CastKernels& kernels) {
  if (from == to && !options.factor_size && !(options.saturate && is_float(to))) return;
  constexpr Scalar kSingle = Scalar::Float32;
  const auto is_small = [&](Scalar s) {
    return kernels.small[index_of(s)][index_of(s)] != nullptr;
  };
  const bool rounds = options.round_to_nearest && !is_float(to) && to != Scalar::Bool;
  const double limit = options.saturate && is_float(to) ? largest_finite(to) : 0;
  bool scales = options.factor_size == 4;
  const auto add_small = [&](Scalar target) {
    const CastKernel kernel = kernels.small[index_of(from)][index_of(target)];
    const bool is_last = target == to;
    add(kernel, parts, is_last ? (rounds ? kPastShorts : limit) : 0, is_last && rounds,
        std::exchange(scales, false));
    from = target;
  };

  if (from == Scalar::Bool && scales) {
    add(kernels.between[0][index_of(from)][index_of(Scalar::Uint8)], parts);
    from = Scalar::Uint8;
  }
  if (options.factor_size == 8) {
    if (is_small_float(from)) {
      add(kernels.small[index_of(from)][index_of(kSingle)], parts);
      from = kSingle;
    }
    add(kernels.scale_as_float64[index_of(from)], parts, 0, false, true);
    from = Scalar::Float64;
  }
  if (is_small_float(to) && !is_small(from)) {
    add(kernels.to_odd_float32[index_of(from)], parts);
    from = kSingle;
  }
  if (is_small(from) && is_small(to) && (scales || is_float(from) || is_small_float(to)))
    return add_small(to);
  if (scales || is_small_float(from)) add_small(kSingle);

  if (rounds && is_float(from)) add(kernels.round_to_nearest[from == Scalar::Float64], parts);
  if (from != to) add(kernels.between[options.saturate][index_of(from)][index_of(to)], parts);
  if (limit) add(kernels.clamp[to == Scalar::Float64], parts, limit);
}

inline void CastChain::run_blocks(char* dst, const char* src, Size count, Leads leads,
                                  Factors scale, Factors shift) const {
  if (length_ > 1)
    return run_steps(dst, src, count, {leads.src, leads.dst, leads.streams}, scale, shift);
  const Step& step = steps_[0];
  step.kernel(dst, src, count * step.parts, {leads.src, leads.dst, leads.streams},
              {step.scales ? scale : Factors{}, shift, step.limit, step.rounds});
}

void CastChain::run_steps(char* dst, const char* src, Size count, Leads leads, Factors scale,
                          Factors shift) const {
  const auto run_step = [&](const Step& step, char* out, const char* in, Size first, Size length,
                            Leads own) {
    const Operands operands{step.scales ? skip(scale, first) : Factors{}, skip(shift, first),
                            step.limit, step.rounds};
    step.kernel(out, in, length * step.parts, own, operands);
  };
  alignas(kLine) char between[2][kBetween];
  const Size chunk = kBetween / widest_;
  for (Size done = 0; done < count; done += chunk) {
    const char* in = src + done * src_size_;
    for (int i = 0; i < length_; ++i) {
      const bool is_last = i == length_ - 1;
      char* out = is_last ? dst + done * dst_size_ : between[i % 2];
      run_step(steps_[i], out, in, done, std::min(chunk, count - done),
               {i == 0 ? leads.src : 0, is_last ? leads.dst : 0, is_last && leads.streams});
      in = out;
    }
  }
}

// Fewer than kCastBlock elements, by way of a whole block.
void CastChain::run_part(char* dst, const char* src, Size count, Factors scale,
                         Factors shift) const {
  alignas(kLine) char blocks[4][kCastBlock * kWidestElement];
  const auto pad = [&](char* block, const char* values, Size size) {
    std::memset(block, 0, kCastBlock * size);
    return static_cast<char*>(std::memcpy(block, values, count * size));
  };
  if (scale.step) scale.values = pad(blocks[2], scale.values, scale.step);
  if (shift.step) shift.values = pad(blocks[3], shift.values, shift.step);
  run_blocks(blocks[0], pad(blocks[1], src, src_size_), kCastBlock, {}, scale, shift);
  std::memcpy(dst, blocks[0], count * dst_size_);
}

void CastChain::run(char* dst, const char* src, Size count, Leads leads, Factors scale,
                    Factors shift) const {
  if (count < kCastBlock) return run_part(dst, src, count, scale, shift);
  const Size whole = count & -kCastBlock;
  const bool streams =
      leads.streams && whole == count && reinterpret_cast<std::uintptr_t>(dst) % kLine == 0;
  run_blocks(dst, src, whole, {leads.src, leads.dst, streams}, scale, shift);
  if (whole == count) return;
  // The last block overlaps the one before it, unless that would cast its values twice.
  const Size last = dst == src ? whole : count - kCastBlock;
  scale = skip(scale, last), shift = skip(shift, last);
  if (dst == src)
    return run_part(dst + last * dst_size_, src + last * src_size_, count - last, scale, shift);
  run_blocks(dst + last * dst_size_, src + last * src_size_, kCastBlock, {leads.src, leads.dst},
             scale, shift);
}

}  // namespace restride
