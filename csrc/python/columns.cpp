// A table of numbers, as its library hands it over: in NumPy arrays, or through Arrow's streams.
#include "copy/columns.h"

#include <cstring>
#include <deque>
#include <string_view>

#include "interop/arrow_abi.h"
#include "python/arguments.h"
#include "python/pytorch.h"

namespace restride::python {
namespace {

// Arrow's letter for each Scalar that it has.
constexpr std::string_view kFormats = "bcCsSiIlLfge";
static_assert(kFormats.size() == size_t(Scalar::Float16) + 1);

template <class Structure>
struct Owned : Structure {
  Owned() : Structure{} {}
  Owned(const Owned&) = delete;
  ~Owned() {
    if (this->release) this->release(this);
  }
};

Scalar scalar_of(const arrow::Schema& field) {
  const size_t found = field.format[0] && !field.format[1] && !field.dictionary
                           ? kFormats.find(field.format[0])
                           : kFormats.npos;
  return found == kFormats.npos ? Scalar::Bytes : Scalar(found);
}

bool is_integer(Scalar scalar) {
  return (scalar > Scalar::Bool && scalar < Scalar::Float32) || scalar == Scalar::Int4 ||
         scalar == Scalar::Uint4;
}

// It never changes once it has been read.
class Columns {
 public:
  // False if some column holds anything but numbers.
  bool read(Size rows, Size count, nb::list parts) {
    rows_ = rows, count_ = count;
    chunks_.reserve(count);
    for (nb::handle part : parts) {
      const nb::object source = part[0], place = part[1];
      if (!(PyArray_Check(source.ptr()) ? read_block(source, place) : read_stream(source, place))) {
        return false;
      }
    }
    sort_and_check();
    return true;
  }

  nb::tuple dtypes() const {
    nb::list found;
    for (int i = 0; i < kScalars; ++i) {
      if (scalars_ >> i & 1) found.append(nb::handle(interop::as_object(dtype_of(Scalar(i)))));
    }
    return nb::tuple(found);
  }

  // The first column that has one, or -1.
  Size first_null() const {
    const auto has_null = [](const Chunk& chunk) { return chunk.present; };
    const auto found = std::find_if(chunks_.begin(), chunks_.end(), has_null);
    return found == chunks_.end() ? -1 : found->column;
  }

  // See `fill_from_columns` in _native.pyi.
  bool fill(PyObject* const* args, Call& call) const {
    Operand dst, common;
    CastOptions options;
    if (!read_operand(args[0], dst, call) || !dst.is_writable || dst.type.scalar == Scalar::Bytes ||
        dst.ndim < 1 || dst.ndim > 2 || !read_dtype(args[2], common) ||
        !read_options(args[5], args[6], options)) {
      return false;
    }
    // Integers that stand beside floats are clamped as those are, and do not wrap.
    options.saturate |= common.type.scalar >= Scalar::Float32 && is_integer(dst.type.scalar);
    SmallVector<Axis> axes;
    start_axes(dst, axes);
    const Span written = dst.count() ? span_of(dst) : Span{};
    Scaling scaling;
    if (!scaling.read(args[3], args[4], dst, common, written, axes, options, call)) return false;
    if (dst.ndim == 1) axes.push_back({1, 0, 0, 0, 0});
    if (args[1] == Py_True) std::swap(axes[0], axes[1]);
    if (axes[0].extent != rows_ || axes[1].extent != count_) return false;
    if (!dst.count()) return true;
    const auto is_overwritten = [&](const Span& span) { return span.meets(written); };
    if (!has_distinct_destination(simplify(axes, dst.type.size, dst.type.size, true, false)) ||
        std::any_of(spans_.begin(), spans_.end(), is_overwritten)) {
      return false;
    }
    const Matrix matrix{dst.data, dst.type, axes[0], axes[1], scaling.scale(), scaling.shift()};
    const Settings chosen = settings;
    run_without_gil_if_long(2 * dst.nbytes(), [&] {
      fault_in(dst.data, dst.nbytes(), chosen);
      copy_columns(matrix, chunks_, common.type, options, chosen);
    });
    if (dst.is_torch) pytorch::note_writes(args, 1, call);
    return true;
  }

 private:
  // A row of the array for each column, or one column. `places` has their positions in the table.
  bool read_block(nb::handle array, nb::handle places) {
    Operand block, positions;
    read_ndarray(array.ptr(), block);
    if (block.type.scalar >= Scalar::Complex64) return false;
    const bool has_places = PyArray_Check(places.ptr());
    if (has_places) read_ndarray(places.ptr(), positions);
    const Size count = block.ndim == 2 ? block.shape[0] : 1;
    if (block.ndim < 1 || block.ndim > 2 || !has_places || positions.ndim != 1 ||
        positions.shape[0] != count || !is_same(positions.type, {Scalar::Int64, 8, false})) {
      throw nb::value_error("expected one or two axes, and an int64 position for each column");
    }
    owners_.push_back(nb::borrow(array));
    scalars_ |= 1u << int(block.type.scalar);
    if (!block.count()) return true;
    spans_.push_back(span_of(block));
    for (Size i = 0, last = block.ndim - 1; i < count; ++i) {
      std::int64_t column;
      std::memcpy(&column, positions.data + i * positions.strides[0], sizeof column);
      chunks_.push_back({column,
                         0,
                         block.shape[last],
                         block.type,
                         block.data + i * block.strides[0],
                         block.strides[last],
                         {},
                         0,
                         false});
    }
    return true;
  }

  // Of one column with that position, or of the whole table if there is none.
  bool read_stream(nb::handle capsule, nb::handle place) {
    auto* const stream =
        static_cast<arrow::Stream*>(PyCapsule_GetPointer(capsule.ptr(), arrow::Stream::kName));
    if (!stream) throw nb::python_error();
    const bool is_table = place.is_none();
    const Size first_column = is_table ? 0 : nb::cast<Size>(place);
    Owned<arrow::Schema> schema;
    if (!stream->release || stream->get_schema(stream, &schema) ||
        (is_table && std::string_view(schema.format) != "+s")) {
      return false;
    }
    std::vector<Scalar> scalars(is_table ? schema.child_count : 1);
    for (size_t i = 0; i < scalars.size(); ++i) {
      scalars[i] = scalar_of(is_table ? *schema.children[i] : schema);
      if (scalars[i] == Scalar::Bytes) return false;
      scalars_ |= 1u << int(scalars[i]);
    }
    for (Size row = 0;; row += batches_.back().length) {
      arrow::Array& batch = batches_.emplace_back();
      if (stream->get_next(stream, &batch)) return false;
      if (!batch.release) return true;
      if (is_table && batch.child_count != Size(scalars.size())) return false;
      for (size_t i = 0; i < scalars.size() && batch.length; ++i) {
        const arrow::Array& array = is_table ? *batch.children[i] : batch;
        const Size offset = array.offset + (is_table ? batch.offset : 0);
        if (array.buffer_count != 2) return false;
        add_chunk(array, scalars[i], first_column + i, row, batch.length, offset);
      }
    }
  }

  void add_chunk(const arrow::Array& array, Scalar scalar, Size column, Size first_row, Size rows,
                 Size offset) {
    const auto* present = static_cast<const char*>(array.null_count ? array.buffers[0] : nullptr);
    Size full = 0;
    while (present && full < rows && bit_at(present, offset + full)) ++full;
    const bool is_packed = scalar == Scalar::Bool;
    const ElementType type = element_type_of(dtype_of(scalar));
    const Size stride = is_packed ? 0 : type.size;
    const char* const data = static_cast<const char*>(array.buffers[1]) + offset * stride;
    chunks_.push_back({column, first_row, rows, type, data, stride, full < rows ? present : nullptr,
                       offset, is_packed});
    const auto start = reinterpret_cast<std::uintptr_t>(data);
    spans_.push_back({start, start + (is_packed ? (offset + rows + 7) / 8 : rows * stride)});
  }

  // A counting sort, which keeps each column's chunks in their order.
  void sort_and_check() {
    std::vector<Size> ends(count_), starts(count_ + 1);
    for (const Chunk& chunk : chunks_) {
      if (chunk.column < 0 || chunk.column >= count_ || chunk.first_row != ends[chunk.column]) {
        throw nb::value_error("the parts of the table overlap, or lie outside it");
      }
      ends[chunk.column] += chunk.rows, ++starts[chunk.column + 1];
    }
    for (Size i = 0; i < count_; ++i) {
      if (ends[i] != rows_) throw nb::value_error("the parts of the table do not fill it");
      starts[i + 1] += starts[i];
    }
    std::vector<Chunk> sorted(chunks_.size());
    for (const Chunk& chunk : chunks_) sorted[starts[chunk.column]++] = chunk;
    chunks_.swap(sorted);
  }

  Size rows_ = 0, count_ = 0;
  std::uint32_t scalars_ = 0;  // a bit for each one that a column has
  std::vector<Chunk> chunks_;
  std::vector<Span> spans_;
  std::vector<nb::object> owners_;
  std::deque<Owned<arrow::Array>> batches_;
};

bool fill_from_columns(PyObject* const* args, Call& call) {
  if (!nb::isinstance<Columns>(args[0])) throw nb::type_error("expected Columns");
  return nb::inst_ptr<Columns>(args[0])->fill(args + 1, call);
}

}  // namespace
}  // namespace restride::python

// Its deque only claims to be copyable.
template <>
struct nanobind::detail::is_copy_constructible<restride::python::Columns> : std::false_type {};

void restride::python::bind_columns(nb::module_& module) {
  nb::class_<Columns>(module, "Columns");
  module.def("read_columns", [](Size rows, Size count, nb::list parts) -> nb::object {
    if (rows < 0 || count < 0) throw nb::value_error("expected lengths of 0 or more");
    Columns columns;
    if (!columns.read(rows, count, parts)) return nb::none();
    const nb::tuple dtypes = columns.dtypes();
    const Size first_null = columns.first_null();
    return nb::make_tuple(std::move(columns), dtypes, first_null);
  });
  add_function<fill_from_columns, 8>(module, "fill_from_columns");
}
