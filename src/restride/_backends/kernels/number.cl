// The host's rules for values, on bit patterns. Devices differ in doubles, halves and subnormals,
// so float operations serve only where none of that matters, or where dialect.cl vouches for them.
// The kernels pass constant formats, which leaves one short path after inlining.

enum { BOOL, SIGNED, UNSIGNED, FLOAT };

enum {
  IEEE,           // infinities and NaNs in the top exponent
  FINITE,         // no infinities; all ones is NaN
  UNSIGNED_ZERO,  // no infinities; negative zero is NaN
  NO_SPECIALS,    // overflow clamps, and NaN gives negative zero
  POWER_OF_TWO,   // an exponent alone, so no sign and no zero; all ones is NaN
};

// As `Format` in formats.py. The width is that of one part of a complex number.
typedef struct {
  int kind, width, fraction, bias, specials, is_complex, is_swapped, padding;
} Format;

typedef struct {
  u64 real, imaginary;
} Value;

#define SIGN32 0x80000000u
#define INFINITY32 0x7F800000u
#define NAN32 0x7FC00000u
#define SIGN64 ((u64)1 << 63)
#define INFINITY64 ((u64)0x7FF << 52)

// Shifts right, to nearest even. The top bit of `x` is clear, and `count` is not zero.
INLINE u32 shift_to_nearest32(u32 x, int count) {
  return (x + (1u << (count - 1)) - 1 + ((x >> count) & 1)) >> count;
}

INLINE u64 shift_to_nearest64(u64 x, int count) {
  return (x + ((u64)1 << (count - 1)) - 1 + ((x >> count) & 1)) >> count;
}

// Sets the last bit if any was lost, so that rounding the result is like rounding `x` itself.
INLINE u64 shift_to_odd64(u64 x, int count) {
  return (x >> count) | (u64)((x << (64 - count)) != 0);
}

INLINE i64 sign_extend(u64 bits, int width) { return (i64)(bits << (64 - width)) >> (64 - width); }

INLINE u64 highest_integer(Format format) {
  return ~(u64)0 >> (64 - format.width + (format.kind == SIGNED));
}

// The first magnitude past the finite ones, in a float of at most 32 bits.
INLINE u32 overflow_code(Format format) {
  const u32 sign = 1u << (format.width - 1);
  if (format.specials == IEEE) return sign - (1u << format.fraction);
  return format.specials == FINITE ? sign - 1 : sign;
}

// From a float of at most 32 bits. Exact.
INLINE u32 decode_float32(u32 code, Format from) {
  if (from.specials == POWER_OF_TWO) return code << 23 | (code == 0 || code == 255 ? 1u << 22 : 0);
  if (from.bias == 127) return code << (32 - from.width);
  const u32 sign = 1u << (from.width - 1), magnitude = code & (sign - 1);
  // The hardware drops the sign of a NaN.
#ifdef CONVERTS_HALVES
  if (from.specials == IEEE) {
    return bits_of(half_to_float(code << (16 - from.width))) | (code << (32 - from.width) & SIGN32);
  }
#endif
#ifdef CONVERTS_FLOAT8
  if (from.specials == FINITE) {
    return bits_of(half_to_float(e4m3_to_half(code))) | (code << 24 & SIGN32);
  }
#endif
  const float last_place = float_of((u32)(128 - from.bias - from.fraction) << 23);
  const u32 subnormal = bits_of((float)(int)magnitude * last_place);
  const u32 normal = (magnitude << (23 - from.fraction)) + ((u32)(127 - from.bias) << 23);
  u32 bits = magnitude < (1u << from.fraction) ? subnormal : normal;
  if (from.specials == UNSIGNED_ZERO) {
    bits = code == sign ? NAN32 : bits;
  } else {
    bits |= magnitude >= overflow_code(from) ? INFINITY32 : 0;
  }
  return bits | ((code & sign) << (32 - from.width));
}

// A tie goes up.
INLINE u32 encode_power_of_two(u32 bits, int saturate) {
  if ((bits & ~SIGN32) > INFINITY32 || (!saturate && (int)bits <= 0)) return 255;
  return (int)bits < 0x600000 ? 0 : LESSER((bits + (1u << 22)) >> 23, saturate ? 254u : 255u);
}

// To a float of at most 32 bits.
INLINE u32 encode_float32(u32 bits, Format to, int saturate) {
  if (to.specials == POWER_OF_TWO) return encode_power_of_two(bits, saturate);
  const u32 magnitude = bits & ~SIGN32, overflow = overflow_code(to);
  const u32 sign = (bits & SIGN32) >> (32 - to.width);
  const u32 limit = saturate || to.specials == NO_SPECIALS ? overflow - 1 : overflow;
  if (to.width == 32) return saturate && magnitude == INFINITY32 ? sign | limit : bits;
#ifdef CONVERTS_HALVES
  if (to.width == 16) {
    const u32 code = float_to_half(float_of(bits), to.bias == 127);
    return (saturate && (code & 0x7FFF) == overflow ? limit : code) | sign;
  }
#endif
#ifdef CONVERTS_FLOAT8
  if (to.specials == IEEE || to.specials == FINITE) {
    const int is_e5m2 = to.specials == IEEE;
    // Each bound is the tie above the largest value, which rounds to the even code.
    const int overflows = is_e5m2 ? absolute(bits) >= 61440.0f : absolute(bits) > 464.0f;
    const u32 code = float_to_float8(float_of(bits), is_e5m2);
    return (overflows && !saturate ? overflow : code) | sign;
  }
#endif

  // Below the smallest normal, each binade loses one more bit.
  const int smallest_normal = 128 - to.bias;
  const int exponent = LESSER(GREATER((int)(magnitude >> 23), 1), smallest_normal);
  const int dropped = LESSER(23 - to.fraction + smallest_normal - exponent, 31);
  const u32 rounded = shift_to_nearest32(magnitude - ((u32)(exponent - 1) << 23), dropped);
  const u32 quiet_nan = to.specials == IEEE ? overflow | (1u << (to.fraction - 1)) : overflow;
  const u32 code = magnitude > INFINITY32 ? quiet_nan : LESSER(rounded, limit);
  return to.specials == UNSIGNED_ZERO && code == 0 ? 0 : code | sign;
}

INLINE u64 float32_to_float64(u32 bits) {
  const u32 magnitude = bits & ~SIGN32;
  // A subnormal is its own bits, read as an integer, times 2**-149.
  const int is_subnormal = magnitude < (1u << 23);
  const u32 normal = is_subnormal ? bits_of((float)(int)magnitude) : magnitude;
  const u32 rebias = magnitude >= INFINITY32 ? 2047 - 255 : 1023 - 127 - (is_subnormal ? 149 : 0);
  const u32 high = (normal >> 3) + (magnitude == 0 ? 0 : rebias << 20);
  return ((u64)(high | (bits & SIGN32)) << 32) | (normal << 29);
}

INLINE u32 float64_to_float32(u64 bits, int to_odd) {
  const u64 magnitude = bits & ~SIGN64;
  const int smallest_normal = 1024 - 127;
  const int exponent = LESSER(GREATER((int)(magnitude >> 52), 1), smallest_normal);
  const int dropped = LESSER(29 + smallest_normal - exponent, 63);
  const u64 rebiased = magnitude - ((u64)(exponent - 1) << 52);
  const u64 rounded =
      to_odd ? shift_to_odd64(rebiased, dropped) : shift_to_nearest64(rebiased, dropped);
  const u32 code = magnitude > INFINITY64 ? NAN32 : (u32)LESSER(rounded, (u64)INFINITY32);
  return code | ((u32)(bits >> 32) & SIGN32);
}

INLINE u64 integer_to_float64(u64 bits, Format from, int to_odd) {
  const int is_negative = from.kind == SIGNED && sign_extend(bits, from.width) < 0;
  const u64 magnitude = is_negative ? 0 - (u64)sign_extend(bits, from.width) : bits;
  const int zeros = leading_zeros64(magnitude | 1);
  const u64 aligned = shift_to_odd64(magnitude << zeros, 1);
  const u64 significand = to_odd ? shift_to_odd64(aligned, 10) : shift_to_nearest64(aligned, 10);
  // The significand's leading one carries into the exponent.
  const u64 code = significand + ((u64)(1023 + 62 - zeros) << 52);
  return magnitude == 0 ? 0 : code | (is_negative ? SIGN64 : 0);
}

// A float32 that rounds to `to` just as the source would.
INLINE u32 to_float32(u64 bits, Format from, Format to) {
  if (from.kind == FLOAT) {
    if (from.width == 64) return float64_to_float32(bits, to.width < 32);
    return decode_float32((u32)bits, from);
  }
  if (from.width == 64 || (from.width == 32 && to.width < 32)) {
    return float64_to_float32(integer_to_float64(bits, from, 1), to.width < 32);
  }
  if (from.kind == SIGNED) return bits_of((float)(int)sign_extend(bits, from.width));
  return bits_of((float)(u32)bits);
}

INLINE u64 to_float64(u64 bits, Format from, Format to) {
  if (from.kind == FLOAT && from.width == 64) return bits;
  if (from.kind != FLOAT && from.width >= 32) return integer_to_float64(bits, from, 0);
  return float32_to_float64(to_float32(bits, from, to));
}

// To an integer of at most 32 bits.
INLINE u32 float32_to_integer(u32 bits, Format to, int nearest) {
  if (to.width <= 16) {
    const float x = float_of(bits), top = (float)(int)highest_integer(to);
    const float bottom = to.kind == SIGNED ? -1 - top : 0;
    const float clamped = x >= top ? top : x > bottom ? x : x <= bottom ? bottom : 0;
    // Beside 1.5 * 2**23 a float's last place is 1, so the sum rounds to nearest even.
    return nearest ? bits_of(clamped + 12582912.0f) - 0x4B400000 : (u32)(int)clamped;
  }
  const u32 magnitude = bits & ~SIGN32, significand = (bits & 0x7FFFFF) | 0x800000;
  const int power = (int)(magnitude >> 23) - (127 + 23);
  const int dropped = LESSER(GREATER(-power, 1), 31);
  const u32 small = nearest ? shift_to_nearest32(significand, dropped) : significand >> dropped;
  const u32 large = power > 8 ? ~0u : significand << (power & 31);
  const u32 whole = magnitude > INFINITY32 ? 0 : power < 0 ? small : large;
  const u32 highest = (u32)highest_integer(to), deepest = to.kind == SIGNED ? highest + 1 : 0;
  return bits & SIGN32 ? 0 - LESSER(whole, deepest) : LESSER(whole, highest);
}

INLINE u64 float64_to_integer(u64 bits, Format to, int nearest) {
  const u64 one = (u64)1 << 52;
  const u64 magnitude = bits & ~SIGN64, significand = (bits & (one - 1)) | one;
  const int power = (int)(magnitude >> 52) - (1023 + 52);
  const int dropped = LESSER(GREATER(-power, 1), 63);
  const u64 small = nearest ? shift_to_nearest64(significand, dropped) : significand >> dropped;
  const u64 large = power > 11 ? ~(u64)0 : significand << (power & 63);
  const u64 whole = magnitude > INFINITY64 ? 0 : power < 0 ? small : large;
  const u64 highest = highest_integer(to), deepest = to.kind == SIGNED ? highest + 1 : 0;
  return bits & SIGN64 ? 0 - LESSER(whole, deepest) : LESSER(whole, highest);
}

INLINE u64 integer_to_integer(u64 bits, Format from, Format to, int saturate) {
  const u64 highest = highest_integer(to);
  if (from.kind != SIGNED) return saturate ? LESSER(bits, highest) : bits;
  const i64 value = sign_extend(bits, from.width);
  const i64 lowest = to.kind == SIGNED ? (i64)~highest : 0;
  const i64 clamped = LESSER(GREATER(value, lowest), (i64)(highest & ~SIGN64));
  return (u64)(saturate ? clamped : value);
}

INLINE int is_nonzero(u64 bits, Format format) {
  if (format.specials == POWER_OF_TWO) return 1;
  const int has_negative_zero = format.kind == FLOAT && format.specials != UNSIGNED_ZERO;
  return (has_negative_zero ? bits & ~((u64)1 << (format.width - 1)) : bits) != 0;
}

// `bits` has nothing above the source's width. The result may have, above the target's.
INLINE u64 cast_bits(u64 bits, Format from, Format to, int saturate, int nearest) {
  if (from.kind == BOOL) bits = bits != 0;
  if (to.kind == BOOL) return (u64)is_nonzero(bits, from);
  if (to.kind == FLOAT && to.width == 64) {
    const u64 wide = to_float64(bits, from, to);
    return saturate && (wide & ~SIGN64) == INFINITY64 ? wide - 1 : wide;
  }
  if (to.kind == FLOAT) return encode_float32(to_float32(bits, from, to), to, saturate);
  if (from.kind != FLOAT) return integer_to_integer(bits, from, to, saturate);
  if (from.width == 64 || to.width == 64) {
    return float64_to_integer(to_float64(bits, from, to), to, nearest);
  }
  return float32_to_integer(decode_float32((u32)bits, from), to, nearest);
}

// A four-bit type has the low half of a byte. As in ml_dtypes, a float's high half is its sign too.
INLINE u64 cast_part(u64 bits, Format from, Format to, int saturate, int nearest) {
  if (from.padding) bits = (bits & 15) | (from.kind == FLOAT && bits > 15 ? 8 : 0);
  from.width -= from.padding;
  to.width -= to.padding;
  const u64 result = cast_bits(bits, from, to, saturate, nearest);
  return to.padding ? result & 15 : result;
}

INLINE u32 swap32(u32 x) {
  return (x << 24) | ((x & 0xFF00) << 8) | ((x >> 8) & 0xFF00) | (x >> 24);
}

INLINE u64 swap_if_needed(u64 bits, Format format) {
  if (!format.is_swapped) return bits;
  if (format.width <= 32) return swap32((u32)bits) >> (32 - format.width);
  return ((u64)swap32((u32)bits) << 32) | swap32((u32)(bits >> 32));
}

// A real number has an imaginary part of zero.
INLINE Value cast_value(Value value, Format from, Format to, int saturate, int nearest) {
  u64 real = cast_part(swap_if_needed(value.real, from), from, to, saturate, nearest);
  u64 imaginary = 0;
  if (from.is_complex) {
    imaginary = cast_part(swap_if_needed(value.imaginary, from), from, to, saturate, nearest);
  }
  if (to.kind == BOOL) real |= imaginary;
  const Value result = {swap_if_needed(real, to), swap_if_needed(imaginary, to)};
  return result;
}
