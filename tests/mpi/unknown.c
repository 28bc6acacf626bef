/* A mock MPI library with an unknown ABI, and with -DPROGRAM, a program that uses it. */
int MPI_Init(int *argc, char ***argv);
#ifdef PROGRAM
int main(void) { return MPI_Init(0, 0); }
#else
int MPI_Init(int *argc, char ***argv) { return argc || argv; }
int PMPI_Comm_rank(long comm, int *rank) { return *rank = !comm; }
#endif
