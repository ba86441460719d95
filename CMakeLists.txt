cmake_minimum_required(VERSION 3.20...3.31)
project(restride LANGUAGES CXX)

option(RESTRIDE_WERROR "Treat compiler warnings as errors" OFF)
include(csrc/engine.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB module_sources CONFIGURE_DEPENDS csrc/python/*.cpp csrc/interop/*.cpp)
nanobind_add_module(_native NB_DOMAIN restride FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS ${module_sources})
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE engine Python::NumPy)
install(TARGETS _native LIBRARY DESTINATION restride/_core)

include(csrc/solver.cmake)
