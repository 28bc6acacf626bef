! Rank 1 reads what rank 0 has put in its window. Only with an argument does rank 0 flush first.
program halo
    use mpi
    implicit none
    integer :: rank, win, error
    integer(MPI_ADDRESS_KIND) :: bytes = 64, start = 0
    double precision, asynchronous :: cells(8), ones(8)
    double precision :: total

    cells = 0
    ones = 1
    total = 0
    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Win_create(cells, bytes, 8, MPI_INFO_NULL, MPI_COMM_WORLD, win, error)
    call MPI_Win_lock_all(0, win, error)
    if (rank == 0) call MPI_Put(ones, 8, MPI_DOUBLE_PRECISION, 1, start, 8, MPI_DOUBLE_PRECISION, win, error)
    if (command_argument_count() > 0) call MPI_Win_flush_all(win, error)
    call MPI_Barrier(MPI_COMM_WORLD, error)
    if (rank == 1) total = sum(cells)
    call MPI_Win_unlock_all(win, error)
    call MPI_Win_free(win, error)
    call MPI_Finalize(error)
    if (rank == 1) print '(f3.1)', total
end program
