! A profiler of the one Fortran routine that Farside replaces.
subroutine MPI_Win_get_attr(win, key, value, is_set, error)
  implicit none
  integer :: win, key, error
  integer(8) :: value
  logical :: is_set
  print "(a)", "profiled"
  call PMPI_Win_get_attr(win, key, value, is_set, error)
end subroutine
