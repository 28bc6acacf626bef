/* Farside's extensions of MPI's windows. Link with -lfarside_mpi, ahead of the MPI library.
 * An error goes to the window's error handler. */
#ifndef FARSIDE_MPI_H
#define FARSIDE_MPI_H

#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a second window over the parent's memory, with its own locks and its own context, so that a
 * flush on one does not wait for transfers on the other. Neither this call nor freeing the new
 * window is collective. */
int MPIX_Win_dup_with_info(MPI_Win parent, MPI_Info info, MPI_Win *win);

/* A memory handle describes one buffer. Its owner sends the handle as bytes to a rank of `parent`,
 * and that rank makes a window from it to reach the buffer. None of these calls is collective. */
#define MPIX_MAX_MEMHANDLE_SIZE 128
int MPIX_Memhandle_create(void *base, MPI_Aint size, MPI_Info info, MPI_Win parent, void *handle, int *handle_size);
int MPIX_Win_from_memhandle(const void *handle, MPI_Aint size, int disp_unit, MPI_Info info, int target,
                            MPI_Win parent, MPI_Win *win);
int MPIX_Memhandle_release(const void *handle, MPI_Win parent);

/* A put or a get that adds 1 to the target's counter `notification_idx`, once the transfer has
 * finished writing or reading the target's buffer. */
int MPIX_Put_notify(const void *origin_addr, int origin_count, MPI_Datatype origin_datatype, int target_rank,
                    MPI_Aint target_disp, int target_count, MPI_Datatype target_datatype, int notification_idx,
                    MPI_Win win);
int MPIX_Get_notify(void *origin_addr, int origin_count, MPI_Datatype origin_datatype, int target_rank,
                    MPI_Aint target_disp, int target_count, MPI_Datatype target_datatype, int notification_idx,
                    MPI_Win win);
/* Gives this rank `num_notifications` counters, all set to 0. Collective. */
int MPIX_Win_set_num_notify(MPI_Win win, MPI_Info info, int num_notifications);
int MPIX_Win_get_num_notify(MPI_Win win, int rank, int *num_notifications);
int MPIX_Win_get_notify_value(MPI_Win win, int notification_idx, MPI_Count *value);
/* Atomically reads a counter and sets it to 0. */
int MPIX_Win_reset_notify_value(MPI_Win win, int notification_idx, MPI_Count *value);
/* Waits until a counter is at least `threshold`. */
int MPIX_Win_wait_notify(MPI_Win win, int notification_idx, MPI_Count threshold);

/* Gives a local pointer to the memory that `rank` has attached at `address`, and the size from there
 * to the end of the attached region. The size is 0 if loads and stores cannot reach that memory. */
int MPIX_Win_shared_query_at(MPI_Win win, int rank, MPI_Aint address, MPI_Aint *size, void *baseptr);

/* Completes this rank's transfers, and waits until all ranks have completed theirs. Epochs stay
 * open. Collective. */
int MPIX_Win_barrier(MPI_Win win);

/* MPIX_Win_query_progress tells what carries out an operation whose target is `rank`. `op` is
 * ignored unless the operation is an accumulate. */
enum { MPIX_SYNC_FENCE = 1, MPIX_SYNC_PSCW = 2, MPIX_SYNC_LOCK = 3 };
enum { MPIX_RMA_PUT = 1, MPIX_RMA_GET = 2, MPIX_RMA_ACCUMULATE = 3, MPIX_RMA_COMPARE_AND_SWAP = 4 };
enum {
    MPIX_PROGRESS_HARDWARE = 1, /* The origin's CPU. The target may be stopped. */
    MPIX_PROGRESS_AGENT = 2,    /* A background thread of the target, which need not call MPI. */
    MPIX_PROGRESS_HOST = 3      /* The MPI library, since Farside does not manage this window. */
};
int MPIX_Win_query_progress(MPI_Win win, int rank, int sync, int operation, MPI_Datatype datatype, MPI_Op op,
                            int *progress);

#ifdef __cplusplus
}
#endif

#endif
