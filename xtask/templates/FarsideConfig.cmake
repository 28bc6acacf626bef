# Defines the targets Farside::shmem, Farside::shmem_static and Farside::oshrun.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET Farside::shmem)
  get_filename_component(_farside "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(Farside::shmem SHARED IMPORTED)
  set_target_properties(Farside::shmem PROPERTIES
    IMPORTED_LOCATION "${_farside}/lib/libshmem.so.1"
    IMPORTED_SONAME libshmem.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_farside}/include"
    INTERFACE_LINK_LIBRARIES Threads::Threads)

  add_library(Farside::shmem_static STATIC IMPORTED)
  set_target_properties(Farside::shmem_static PROPERTIES
    IMPORTED_LOCATION "${_farside}/lib/libshmem.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_farside}/include"
    INTERFACE_LINK_LIBRARIES "Threads::Threads;m;${CMAKE_DL_LIBS}")

  add_executable(Farside::oshrun IMPORTED)
  set_target_properties(Farside::oshrun PROPERTIES IMPORTED_LOCATION "${_farside}/bin/oshrun")

  unset(_farside)
endif()
