// Runs the calls that tests/support/quantizing.py sends to its standard input.
#include <sys/mman.h>
#include <unistd.h>

#include "quantize/quantize.h"
#include "requests.h"

using namespace restride;

namespace {

// An array's bytes, against a page that faults when touched.
class GuardedPart {
 public:
  GuardedPart() : type_(read_type()), offset_(read_number()), bytes_(read_number()) {
    const Size page = sysconf(_SC_PAGESIZE), inner = round_up(bytes_, page);
    mapped_ = inner + 2 * page;
    memory_ = static_cast<char*>(mmap(0, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(memory_ + page, inner, PROT_READ | PROT_WRITE);
    start_ = memory_ + page + (read_number() ? inner - bytes_ : 0);
    read_bytes(start_, bytes_);
  }
  ~GuardedPart() { munmap(memory_, mapped_); }

  quantize::Part part() const { return {bytes_ ? start_ + offset_ : nullptr, type_}; }
  void send() const { std::fwrite(start_, 1, bytes_, stdout); }

 private:
  const ElementType type_;
  const Size offset_, bytes_;
  Size mapped_;
  char *memory_, *start_;
};

float read_float() {
  float value;
  read_bytes(&value, sizeof value);
  return value;
}

}  // namespace

int main(int argc, char** argv) {
  enum Call { kLargest, kEncode, kDecode };
  Settings settings = settings_for(argc, argv);
  for (;;) {
    read_settings(settings);
    const Size call = read_number();
    quantize::BlockedArray array{};
    array.codes = quantize::Codes(read_number());
    const auto rule = quantize::Rule(read_number());
    for (Size rank = read_number(); rank; --rank) {
      array.axes.push_back({read_number(), read_number(), read_number(), read_number(),
                            read_number(), read_number()});
    }
    array.global_scale = read_float();
    const float largest = read_float();
    const GuardedPart values, data, scales, zeros;
    array.values = values.part(), array.data = data.part().first;
    array.scales = scales.part(), array.zeros = zeros.part();

    float result = 0;
    if (call == kLargest) result = quantize::largest_magnitude(array, settings);
    if (call == kDecode) quantize::dequantize(array, settings), values.send();
    if (call == kEncode) {
      const quantize::Encoder& encoder = *quantize::find_encoder(array.codes, rule, settings);
      result = float(quantize::quantize(array, encoder, largest, settings));
      data.send(), scales.send();
    }
    std::fwrite(&result, sizeof result, 1, stdout);
    std::fflush(stdout);
  }
}
