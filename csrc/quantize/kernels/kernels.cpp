// Compiled once for each instruction set, which the build names in RESTRIDE_ISA.
#include "quantize/kernels/census.h"
#include "quantize/kernels/decode.h"
#include "quantize/kernels/encode.h"
#include "quantize/kernels/ggml.h"
#include "quantize/kernels/measure.h"
#include "quantize/kernels/packing.h"

namespace restride::quantize {
namespace {

// kBlock is 0 for any.
template <class Method, Size kBlock>
constexpr Encoder encoder(decltype(Encoder::find_scales) find_scales, Size scale_size,
                          decltype(Encoder::pack) pack = nullptr) {
  return {{measure<float, kBlock>, measure<Float16, kBlock>, measure<Bfloat16, kBlock>},
          find_scales,
          {encode<Method, float>, encode<Method, Float16>, encode<Method, Bfloat16>},
          pack,
          scale_size,
          kBlock};
}

template <class Carrier, Offset kOffset>
constexpr Decoder decoder(decltype(Decoder::unpack) unpack, int shift = 0) {
  return {unpack,
          {decode<float, Carrier, kOffset>, decode<Float16, Carrier, kOffset>,
           decode<Bfloat16, Carrier, kOffset>},
          sizeof(Carrier),
          shift,
          kOffset == Offset::Minimum};
}

constexpr void add_encoders(BlockKernels& kernels) {
  const auto of = [&](Codes codes, Rule rule) -> Encoder& {
    return kernels.encoders[int(codes)][int(rule)];
  };
  of(Codes::E4m3, Rule::Ratio) = encoder<ToE4m3<true>, 0>(find_ratios<2 * 448>, 4);
  of(Codes::Int8, Rule::Ratio) = encoder<DivideToInteger, 0>(find_ratios<255>, 4);
  of(Codes::Int4, Rule::Ratio) =
      encoder<DivideToInteger, 0>(find_ratios<15>, 4, pack_nibbles<true>);
  of(Codes::OffsetInt4, Rule::Ratio) =
      encoder<DivideToInteger, 0>(find_ratios<15>, 4, pack_nibbles<true, 0x88>);
  of(Codes::E4m3, Rule::PowerOfTwo) = encoder<ToE4m3<false>, 32>(find_powers_of_two<8>, 1);
  of(Codes::E2m1, Rule::PowerOfTwo) =
      encoder<ToE2m1, 32>(find_powers_of_two<2>, 1, pack_nibbles<false>);
  of(Codes::E2m1, Rule::TwoLevel) =
      encoder<ToE2m1, 16>(find_two_level_scales, 1, pack_nibbles<false>);
  of(Codes::Q8_0, Rule::Ggml) = encoder<ToQ8, 32>(find_ggml_scales<127>, 2, pack_q8_0);
  of(Codes::Q4_0, Rule::Ggml) = {
      {measure_with_signs<float>, measure_with_signs<Float16>, measure_with_signs<Bfloat16>},
      find_ggml_scales<-8>,
      {encode<ToQ4, float>, encode<ToQ4, Float16>, encode<ToQ4, Bfloat16>},
      pack_q4_0,
      2,
      32};
}

constexpr void add_decoders(BlockKernels& kernels) {
  const auto of = [&](Codes codes) -> Decoder& { return kernels.decoders[int(codes)]; };
  of(Codes::Int8) = decoder<i8, Offset::ZeroPoint>(nullptr);
  of(Codes::Int4) = decoder<i8, Offset::ZeroPoint>(unpack_int4<0>);
  of(Codes::OffsetInt4) = decoder<i8, Offset::ZeroPoint>(unpack_int4<0x88>);
  of(Codes::E4m3) = decoder<Bfloat16, Offset::ZeroPoint>(unpack_e4m3);
  of(Codes::E2m1) = decoder<Bfloat16, Offset::ZeroPoint>(unpack_e2m1);
  of(Codes::Q8_0) = decoder<i8, Offset::None>(unpack_q8_0, 5);
  of(Codes::Q4_0) = decoder<i8, Offset::None>(unpack_small<4, false>, 5);
  of(Codes::Q4_1) = decoder<i8, Offset::Minimum>(unpack_small<4, true>, 5);
  of(Codes::Q5_0) = decoder<i8, Offset::None>(unpack_small<5, false>, 5);
  of(Codes::Q5_1) = decoder<i8, Offset::Minimum>(unpack_small<5, true>, 5);
  of(Codes::Q2_K) = decoder<i8, Offset::Minimum>(unpack_k<Q2K>, 4);
  of(Codes::Q3_K) = decoder<i8, Offset::None>(unpack_k<Q3K>, 4);
  of(Codes::Q4_K) = decoder<i8, Offset::Minimum>(unpack_k<Q45K<4>>, 5);
  of(Codes::Q5_K) = decoder<i8, Offset::Minimum>(unpack_k<Q45K<5>>, 5);
  of(Codes::Q6_K) = decoder<i8, Offset::None>(unpack_k<Q6K>, 4);
}

void fence() { fence_streamed_stores(); }

constexpr BlockKernels all_kernels() {
  BlockKernels kernels{};
  add_encoders(kernels);
  add_decoders(kernels);
  kernels.prepare_factors = prepare_factors;
  kernels.take_census[0] = take_census<std::int8_t>;
  kernels.take_census[1] = take_census<std::int16_t>;
  kernels.take_census[2] = take_census<std::int32_t>;
  kernels.take_census[3] = take_census<std::int64_t>;
  kernels.fence = fence;
  return kernels;
}

}  // namespace

// A constant, so that loading the library runs none of this instruction set's code.
namespace RESTRIDE_ISA {
extern const BlockKernels kKernels;
constexpr BlockKernels kKernels = all_kernels();
}  // namespace RESTRIDE_ISA

}  // namespace restride::quantize
