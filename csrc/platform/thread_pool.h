// Worker threads shared by all callers. They start on first use, and afresh in a forked child.
#pragma once

#include <functional>

namespace restride {

// Calls work(0) here, and work(1) to work(threads - 1) on whichever workers come free before
// work(0) returns. So the calls must share their work out among themselves. They must not throw.
void run_with_helpers(int threads, const std::function<void(int)>& work);

}  // namespace restride
