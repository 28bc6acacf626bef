/* Windows with no MPI_Init. With an argument, rank 0 is that many seconds late for the first. */
#include "check.h"

int main(int argc, char **argv) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm all;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "windows", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &all), use(all);
    if (argc > 1 && me == 0) sleep(atoi(argv[1]));
    EACH_KIND(kind) {
        window w = open_window(kind, sizeof me);
        MPI_Win_fence(0, w.win), MPI_Put(&me, 1, MPI_INT, next, w.start[next], 1, MPI_INT, w.win), MPI_Win_fence(0, w.win);
        CHECK(*(int *)w.memory == previous);
        close_window(w);
    }
    MPI_Comm_free(&all), MPI_Group_free(&group), MPI_Session_finalize(&session);
    if (me == 0) puts("passed");
}
