#include "copy/columns.h"

#include <array>
#include <atomic>
#include <cstring>
#include <limits>
#include <new>
#include <optional>

#include "memory/host_pool.h"
#include "platform/thread_pool.h"

namespace restride {
namespace {

// A tile's columns are cast into a strip that stays in the cache, which is then transposed.
constexpr Size kStripBytes = 256 << 10, kWidestTile = 64;
constexpr Size kDirectRows = 32 << 10;  // in a tile whose columns are cast straight into the matrix
constexpr Size kUnpacked = 1024;        // bits at a time

constexpr auto kBytesOfBits = [] {
  std::array<std::array<char, 8>, 256> table{};
  for (int i = 0; i < 256 * 8; ++i) table[i / 8][i % 8] = i / 8 >> i % 8 & 1;
  return table;
}();

// Casts rows of chunks into dense runs of one type. Each thread has its own.
class Caster {
 public:
  Caster(ElementType to, CastOptions options, const Settings& settings)
      : to_(to), options_(options), settings_(settings) {}

  void cast(char* dst, const Chunk& chunk, Size first, Size count) {
    if (chunk.is_packed) {
      cast_bits(dst, chunk, chunk.first_bit + first, count);
    } else if (chunk.stride == chunk.type.size && !chunk.type.is_swapped) {
      cast_dense(dst, chunk.data + first * chunk.stride, chunk.type, count);
    } else {
      SmallVector<Axis> axes;
      axes.push_back({count, chunk.stride, to_.size, 0, 0});
      Copy(axes, chunk.type, to_, options_, settings_).run(dst, chunk.data + first * chunk.stride);
    }
    if (chunk.present) mark_missing(dst, chunk.present, chunk.first_bit + first, count);
  }

 private:
  void cast_dense(char* dst, const char* src, ElementType from, Size count) {
    std::optional<CastChain>& chain = chains_[int(from.scalar)];
    if (!chain) chain.emplace(from, to_, options_, *settings_.kernels->casts);
    chain->empty() ? void(std::memcpy(dst, src, count * to_.size)) : chain->run(dst, src, count);
  }

  void cast_bits(char* dst, const Chunk& chunk, Size bit, Size count) {
    char bytes[kUnpacked + 8];
    for (Size done = 0; done < count; done += kUnpacked) {
      const Size now = std::min(kUnpacked, count - done), skipped = bit % 8;
      const auto* const bits = reinterpret_cast<const std::uint8_t*>(chunk.data) + (bit + done) / 8;
      for (Size i = 0; 8 * i < skipped + now; ++i) {
        std::memcpy(bytes + 8 * i, &kBytesOfBits[bits[i]], 8);
      }
      cast_dense(dst + done * to_.size, bytes + skipped, chunk.type, now);
    }
  }

  void mark_missing(char* dst, const char* present, Size bit, Size count) {
    const double missing = std::numeric_limits<double>::quiet_NaN();
    alignas(16) char nan[16];
    cast_dense(nan, reinterpret_cast<const char*>(&missing), {Scalar::Float64, 8, false}, 1);
    for (Size i = 0; i < count; ++i) {
      if (!bit_at(present, bit + i)) std::memcpy(dst + i * to_.size, nan, to_.size);
    }
  }

  const ElementType to_;
  const CastOptions options_;
  const Settings& settings_;
  std::optional<CastChain> chains_[kScalars];
};

// Rows from `top` of columns from `left`, into runs that are `pitch` bytes apart.
void cast_tile(char* dst, Size pitch, Size size, const std::vector<Chunk>& chunks, Size top,
               Size height, Size left, Size width, Caster& caster) {
  auto chunk = chunks.begin();
  for (Size column = left; column < left + width; ++column, dst += pitch) {
    const auto is_before = [&](const Chunk& each) {
      return each.column < column || (each.column == column && each.first_row + each.rows <= top);
    };
    if (is_before(*chunk)) chunk = std::partition_point(chunk, chunks.end(), is_before);
    for (Size row = top; row < top + height; ++chunk) {
      const Size count = std::min(top + height, chunk->first_row + chunk->rows) - row;
      caster.cast(dst + (row - top) * size, *chunk, row - chunk->first_row, count);
      row += count;
    }
  }
}

}  // namespace

void copy_columns(const Matrix& matrix, const std::vector<Chunk>& chunks, ElementType common,
                  CastOptions options, const Settings& settings) {
  const Size rows = matrix.rows.extent, columns = matrix.columns.extent;
  const bool is_scaled = options.factor_size;
  const bool is_direct = !is_scaled && matrix.rows.dst == matrix.type.size;
  const ElementType type = is_scaled ? common : matrix.type;

  Size width, height;
  if (is_direct) {
    height = std::min(rows, kDirectRows), width = std::min(columns, kDirectRows / height);
  } else {
    width = std::min(columns, kWidestTile);
    height = std::min(rows, kStripBytes / (width * type.size) / 64 * 64);
    if (height == rows) width = std::min(columns, kStripBytes / (rows * type.size) / 16 * 16 + 16);
  }
  // An odd number of lines, so that the strip's columns fall into different sets of the cache.
  const Size pitch = ((height * type.size + kLine - 1) / kLine | 1) * kLine;
  const Size across = (columns + width - 1) / width, tiles = (rows + height - 1) / height * across;

  const Size traffic = rows * columns * (common.size + matrix.type.size);
  const Size shares = std::min(tiles, traffic / std::max<Size>(1, settings.tuning.thread_share));
  const int threads = shares > 1 ? int(std::min<Size>(shares, usable_threads(settings))) : 1;
  const host_pool::Block strips(
      is_direct ? nullptr : static_cast<char*>(host_pool::allocate(threads * width * pitch)));
  if (!is_direct && !strips) throw std::bad_alloc();

  Settings alone = settings;
  alone.threads = 1;
  const Size step = std::max<Size>(1, tiles / (32 * threads));
  std::atomic<Size> next{0};
  std::atomic<bool> is_out_of_memory{false};
  const auto copy_tile = [&](Size tile, int thread, Caster& caster) {
    const Size top = tile / across * height, left = tile % across * width;
    const Size down = std::min(height, rows - top), along = std::min(width, columns - left);
    Offsets at{};
    at.move(matrix.rows, top), at.move(matrix.columns, left);
    char* const runs = is_direct ? matrix.data + at.dst : strips.get() + thread * width * pitch;
    cast_tile(runs, is_direct ? matrix.columns.dst : pitch, type.size, chunks, top, down, left,
              along, caster);
    if (is_direct) return;
    SmallVector<Axis> axes;
    axes.push_back(matrix.rows), axes.push_back(matrix.columns);
    axes[0].extent = down, axes[0].src = type.size, axes[1].extent = along, axes[1].src = pitch;
    Copy(axes, type, matrix.type, is_scaled ? options : CastOptions{}, alone)
        .run(matrix.data + at.dst, runs, matrix.scale + at.scale, matrix.shift + at.shift);
  };
  const auto work = [&](int thread) {
    const DefaultFloatMode mode;
    Caster caster(type, is_scaled ? CastOptions{} : options, alone);
    try {
      for (Size first; (first = next.fetch_add(step)) < tiles;) {
        for (Size i = first; i < std::min(first + step, tiles); ++i) copy_tile(i, thread, caster);
      }
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  };
  threads > 1 ? run_with_helpers(threads, work) : work(0);
  if (is_out_of_memory) throw std::bad_alloc();
}

}  // namespace restride
