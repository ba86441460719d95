# The copy engine, the host pool and replay, as the library `engine`. It knows nothing of Python, so
# the tests can build it for another architecture.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# The kernels are written in GCC's vector extensions, and the options below are in its spelling.
if(MSVC OR (WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, Restride needs clang++ and Ninja: install LLVM, and set "
                      "CXX=clang++ and CMAKE_GENERATOR=Ninja")
endif()
if(WIN32)
  add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
endif()

set(csrc ${CMAKE_CURRENT_LIST_DIR})
set(warnings -Wall -Wextra)
if(RESTRIDE_WERROR)
  list(APPEND warnings -Werror)
endif()

file(GLOB engine_sources CONFIGURE_DEPENDS ${csrc}/copy/*.cpp ${csrc}/platform/*.cpp)
file(GLOB quantize_sources CONFIGURE_DEPENDS ${csrc}/quantize/*.cpp)
file(GLOB memory_sources CONFIGURE_DEPENDS ${csrc}/memory/*.cpp)
add_library(engine STATIC ${engine_sources} ${quantize_sources} ${memory_sources})
target_include_directories(engine PUBLIC ${csrc})
target_compile_options(engine PRIVATE ${warnings})
target_link_libraries(engine PUBLIC Threads::Threads)

function(add_kernels isa)
  add_library(kernels_${isa} OBJECT ${csrc}/copy/kernels/kernels.cpp ${csrc}/copy/kernels/casts.cpp)
  target_sources(kernels_${isa} PRIVATE ${csrc}/quantize/kernels/kernels.cpp)
  target_include_directories(kernels_${isa} PRIVATE ${csrc})
  target_compile_definitions(kernels_${isa} PRIVATE RESTRIDE_ISA=${isa})
  # Casts vectorise only without traps, and give the same bits everywhere only without fusing.
  target_compile_options(
    kernels_${isa} PRIVATE ${warnings} $<$<NOT:$<CONFIG:Debug>>:-O3> -fno-trapping-math
    -ffp-contract=off ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

# One Mac builds for either processor, but for one at a time.
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernels(baseline)
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
else()
  message(FATAL_ERROR "Restride supports x86-64 and aarch64, not ${processor}")
endif()
