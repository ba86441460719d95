# The planner's search, as the extension module `_solver`. Only module.cpp knows of Python.
file(GLOB solver_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/solver/*.cpp)
nanobind_add_module(_solver NB_DOMAIN restride NOMINSIZE NB_SUPPRESS_WARNINGS ${solver_sources})
target_include_directories(_solver PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_compile_options(_solver PRIVATE ${warnings})
# One compilation takes a fraction of the time of ten.
set_target_properties(_solver PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _solver LIBRARY DESTINATION restride/_core)
