# The replay core without Python, for sanitizers: cmake -DSANITIZE=thread, or address,undefined.
cmake_minimum_required(VERSION 3.20...3.31)
project(replay_stress LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(SANITIZE "" CACHE STRING "What to pass to -fsanitize=")
find_package(Threads REQUIRED)

set(csrc ${CMAKE_CURRENT_LIST_DIR}/../../csrc)
file(GLOB memory_sources CONFIGURE_DEPENDS ${csrc}/memory/*.cpp)
add_executable(replay_stress replay_stress.cpp ${memory_sources} ${csrc}/platform/posix.cpp)
target_include_directories(replay_stress PRIVATE ${csrc})
target_compile_options(replay_stress PRIVATE -O1 -g -Wall -Wextra -Werror)
target_link_libraries(replay_stress PRIVATE Threads::Threads)
if(SANITIZE)
  target_compile_options(replay_stress PRIVATE -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  target_link_options(replay_stress PRIVATE -fsanitize=${SANITIZE})
  target_compile_definitions(replay_stress PRIVATE RESTRIDE_SANITIZED)
endif()
