# Builds for 64-bit Windows with Clang, against MinGW's headers and libraries. MinGW's own compiler
# misaligns AVX registers on the stack.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER clang++)
set(CMAKE_CXX_COMPILER_TARGET x86_64-w64-mingw32)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

execute_process(
  COMMAND x86_64-w64-mingw32-g++-posix -print-libgcc-file-name
  OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET libgcc PARENT_PATH mingw)
set(headers ${mingw}/include/c++)
set(CMAKE_CXX_FLAGS_INIT "-isystem ${headers} -isystem ${headers}/x86_64-w64-mingw32")
# The modules need no DLL but Python's and the system's.
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-L${mingw} -static -pthread -s")
