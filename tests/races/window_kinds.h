/* The checker waits for an accumulate that fetches, and so takes its write to be complete. */
#line 1 FILE_NAME
KIND(put, WRITES | PENDING, MPI_Put(ones, WORDS, MPI_LONG, AT(data), WORDS, MPI_LONG, win))
KIND(strided_put, WRITES | PENDING, MPI_Put(ones, 2, MPI_LONG, AT(data), 1, every_other, win))
KIND(get, PENDING, MPI_Get(fresh(), WORDS, MPI_LONG, AT(data), WORDS, MPI_LONG, win))
KIND(accumulate, WRITES | ATOMIC | PENDING, MPI_Accumulate(ones, WORDS, MPI_LONG, AT(data), WORDS, MPI_LONG, MPI_SUM, win))
KIND(fetch, ATOMIC | PENDING, MPI_Fetch_and_op(ones, fresh(), MPI_LONG, AT(data), MPI_NO_OP, win))
KIND(compare_and_swap, WRITES | ATOMIC, MPI_Compare_and_swap(ones, &(long){0}, fresh(), MPI_LONG, AT(data), win))
KIND(accumulate_doubles, WRITES | OTHER_ATOMIC | PENDING, MPI_Accumulate(ones, WORDS, MPI_DOUBLE, AT(data), WORDS, MPI_DOUBLE, MPI_SUM, win))
KIND(load, OWN | PLAIN, *fresh() = *data)
KIND(store, OWN | PLAIN | WRITES, *data = 1)
KIND(source, OWN | SOURCE | PENDING, MPI_Put(data, WORDS, MPI_LONG, 2, TARGETS + (fresh() - buffers), WORDS, MPI_LONG, win))
KIND(dest, OWN | WRITES | PENDING, MPI_Get(data, WORDS, MPI_LONG, 0, 0, WORDS, MPI_LONG, win))
