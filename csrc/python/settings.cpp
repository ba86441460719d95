#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace restride::python {

Settings settings;

void bind_settings(nb::module_& module) {
  module.def("isa", [] { return settings.kernels->name; });
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("set_isa", [](const std::string& name) {
    const Kernels* kernels = find_kernels(name);
    if (!kernels) throw nb::value_error("this processor lacks that instruction set");
    settings.kernels = kernels;
  });

  module.def("threads", [] { return usable_threads(settings); });
  module.def("set_threads", [](int threads, bool follows_affinity) {
    settings.threads = std::max(threads, 1);
    settings.follows_affinity = follows_affinity;
  });

  module.def("make_immortal", make_immortal);

  module.def("tuning", [] {
    nb::dict values;
    for (const TuningField& field : kTuningFields)
      values[field.name] = settings.tuning.*field.value;
    return values;
  });
  module.def("set_tuning", [](const std::map<std::string, Size>& values) {
    Tuning tuning;
    for (const TuningField& field : kTuningFields) tuning.*field.value = values.at(field.name);
    settings.tuning = tuning;
  });
}

}  // namespace restride::python
