// Runs the copies that tests/support/engines.py sends to its standard input.
#include <vector>

#include "requests.h"

using namespace restride;

namespace {

std::vector<char> read_buffer() {
  std::vector<char> buffer(read_number());
  read_bytes(buffer.data(), buffer.size());
  return buffer;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings = settings_for(argc, argv);
  for (;;) {
    read_settings(settings);
    const ElementType from = read_type(), to = read_type();
    const CastOptions options{read_number() != 0, read_number() != 0, read_number()};
    SmallVector<Axis> axes;
    for (Size rank = read_number(); rank; --rank) {
      axes.push_back({read_number(), read_number(), read_number(), read_number(), read_number()});
    }
    const Size src_offset = read_number(), dst_offset = read_number();
    const std::vector<char> src = read_buffer();
    std::vector<char> dst = read_buffer();
    const std::vector<char> scale = read_buffer(), shift = read_buffer();
    Copy(axes, from, to, options, settings)
        .run(dst.data() + dst_offset, src.data() + src_offset, scale.data(), shift.data());
    std::fwrite(dst.data(), 1, dst.size(), stdout);
    std::fflush(stdout);
  }
}
