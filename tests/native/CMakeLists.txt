# The engine without Python, for emulators and sanitizers.
cmake_minimum_required(VERSION 3.20...3.31)
project(native_tests LANGUAGES CXX)

set(RESTRIDE_WERROR ON)
include(../../csrc/engine.cmake)
foreach(program engine_server quantize_server thread_stress)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE engine)
endforeach()
