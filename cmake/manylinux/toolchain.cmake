# The toolchain file for the manylinux wheel. scripts/manylinux-sdk prepares the folder that it reads.

set(STAYLINE_SDK $ENV{STAYLINE_SDK})
set(sdk ${STAYLINE_SDK})
set(CMAKE_C_COMPILER ${sdk}/tools/bin/x86_64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${sdk}/tools/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CXX_FLAGS_INIT "-include ${CMAKE_CURRENT_LIST_DIR}/newer_glibc.h")

# The SDK's libraries, and none of this machine's, which need its newer glibc.
set(CMAKE_PREFIX_PATH ${sdk}/usr ${sdk}/shared)
set(CMAKE_LIBRARY_ARCHITECTURE x86_64-linux-gnu)
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
set(ENV{PKG_CONFIG_LIBDIR} ${sdk}/usr/lib/pkgconfig:${sdk}/usr/lib/x86_64-linux-gnu/pkgconfig)

foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
    "-L${sdk}/runtime -L${sdk}/usr/lib -L${sdk}/shared/lib -Wl,-rpath-link,${sdk}/shared/lib -Wl,--gc-sections")
endforeach()
# These became part of libc only in glibc 2.34.
set(CMAKE_CXX_STANDARD_LIBRARIES_INIT "-lpthread -ldl -lrt")
