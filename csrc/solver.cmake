# The planner's search, as the extension module `_solver`. Only module.cpp knows of Python, so the
# rest is a library that ccache compiles once for all Pythons.
set(solver_module ${csrc}/solver/module.cpp)
file(GLOB solver_sources CONFIGURE_DEPENDS ${csrc}/solver/*.cpp)
list(REMOVE_ITEM solver_sources ${solver_module})
add_library(solver STATIC ${solver_sources})
target_include_directories(solver PUBLIC ${csrc})
target_compile_options(solver PRIVATE ${warnings})
# One compilation takes a fraction of the time of ten.
set_target_properties(solver PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

nanobind_add_module(_solver NB_DOMAIN restride FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS ${solver_module})
target_compile_options(_solver PRIVATE ${warnings})
target_link_libraries(_solver PRIVATE solver)
install(TARGETS _solver LIBRARY DESTINATION restride/_core)
