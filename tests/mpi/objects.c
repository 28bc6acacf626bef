/* Attributes, info, shared memory, attached regions, and the errors that a handler gets. */
#define _GNU_SOURCE
#include "check.h"
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>

static int handled, deleted;

static void on_error(MPI_Win *win, int *code, ...) {
    (void)win;
    MPI_Error_class(*code, &handled);
}

#define FAILS(class, call) do { handled = 0; CHECK((call) == (class) && handled == (class)); } while (0)

static void catch_errors(MPI_Win win) {
    MPI_Errhandler handler;
    MPI_Win_create_errhandler(on_error, &handler), MPI_Win_set_errhandler(win, handler), MPI_Errhandler_free(&handler);
}

static void *attribute(MPI_Win win, int key) {
    void *value;
    int is_set;
    MPI_Win_get_attr(win, key, &value, &is_set);
    CHECK(is_set);
    return value;
}

static int on_delete(MPI_Win win, int key, void *value, void *state) {
    (void)key, (void)state;
    deleted += attribute(win, MPI_WIN_BASE) == value;
    return MPI_SUCCESS;
}

static void it_describes_itself(int kind) {
    const int flavours[] = {MPI_WIN_FLAVOR_ALLOCATE, MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_DYNAMIC, MPI_WIN_FLAVOR_CREATE,
                            MPI_WIN_FLAVOR_DYNAMIC, MPI_WIN_FLAVOR_SHARED};
    window w = open_window(kind, 100 + me);
    void *base = is_dynamic(kind) ? MPI_BOTTOM : w.memory;
    char text[MPI_MAX_OBJECT_NAME];
    int key, found;
    MPI_Group mine, all;
    MPI_Info info;
    CHECK(attribute(w.win, MPI_WIN_BASE) == base && *(int *)attribute(w.win, MPI_WIN_DISP_UNIT) == 1);
    CHECK(*(MPI_Aint *)attribute(w.win, MPI_WIN_SIZE) == (is_dynamic(kind) ? 0 : 100 + me));
    CHECK(*(int *)attribute(w.win, MPI_WIN_CREATE_FLAVOR) == flavours[kind] && *(int *)attribute(w.win, MPI_WIN_MODEL) == MPI_WIN_UNIFIED);
    MPI_Win_get_group(w.win, &mine), MPI_Comm_group(comm, &all), MPI_Group_compare(mine, all, &found);
    CHECK(found == MPI_IDENT);
    MPI_Group_free(&mine), MPI_Group_free(&all);
    MPI_Win_set_name(w.win, "halo"), MPI_Win_get_name(w.win, text, &found);
    CHECK(!strcmp(text, "halo"));
    MPI_Info_create(&info), MPI_Info_set(info, "accumulate_ordering", " None"), MPI_Win_set_info(w.win, info), MPI_Info_free(&info);
    MPI_Win_get_info(w.win, &info), MPI_Info_get(info, "accumulate_ordering", 20, text, &found), MPI_Info_free(&info);
    CHECK(found && !strcmp(text, "none"));
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, on_delete, &key, NULL), MPI_Win_set_attr(w.win, key, base);
    CHECK(attribute(w.win, key) == base);
    deleted = 0, close_window(w), MPI_Win_free_keyval(&key);
    CHECK(deleted == 1);
}

static int has_hint(MPI_Win win, const char *key, const char *expected) {
    char value[32];
    int is_set;
    MPI_Info info;
    MPI_Win_get_info(win, &info), MPI_Info_get(info, key, sizeof value - 1, value, &is_set), MPI_Info_free(&info);
    return is_set && !strcmp(value, expected);
}

static void hints_are_kept(void) {
    enum { KEY, DEFAULT, OTHER, CHANGEABLE = 6, HINTS = 8 };
    static const char *hints[HINTS][3] = {
        {"no_locks", "false", "true"}, {"accumulate_ordering", "rar,raw,war,waw", "rar,waw"},
        {"accumulate_ops", "same_op_no_op", "same_op"}, {"mpi_accumulate_granularity", "0", "8"},
        {"same_size", "false", "true"}, {"same_disp_unit", "false", "true"},
        {"alloc_shared_noncontig", "false", "true"}, {"mpi_minimum_memory_alignment", "16", "4096"}};
    void *base;
    MPI_Info info;
    MPI_Win early, late;
    for (int i = 0; i < HINTS; i++) {
        MPI_Info_create(&info), MPI_Info_set(info, hints[i][KEY], hints[i][OTHER]);
        MPI_Win_allocate(8, 1, info, comm, &base, &early), MPI_Win_allocate(8, 1, MPI_INFO_NULL, comm, &base, &late);
        MPI_Win_set_info(late, info);
        MPI_Info_set(info, hints[i][KEY], "nonsense"), MPI_Win_set_info(early, info);
        for (int j = 0; j < HINTS; j++) {
            CHECK(has_hint(early, hints[j][KEY], hints[j][j == i ? OTHER : DEFAULT]));
            CHECK(has_hint(late, hints[j][KEY], hints[j][j == i && i < CHANGEABLE ? OTHER : DEFAULT]));
        }
        MPI_Win_free(&early), MPI_Win_free(&late), MPI_Info_free(&info);
    }
}

static void mistakes_write_nothing(int kind) {
    window w = open_window(kind, 64);
    const long ones[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1}, zeros[8] = {0};
    long got[9] = {0};
    const MPI_Aint at = w.start[next];
    MPI_Datatype column;
    MPI_Type_vector(5, 1, 2, MPI_LONG, &column), MPI_Type_commit(&column);
    catch_errors(w.win);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Put(ones, 1, MPI_LONG, next, at, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_unlock(next, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_complete(w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_wait(w.win));
    FAILS(MPI_ERR_LOCKTYPE, MPI_Win_lock(77, next, 0, w.win));
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, w.win);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_lock_all(0, w.win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_free(&w.win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(ones, 9, MPI_LONG, next, at, 9, MPI_LONG, w.win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(ones, 1, MPI_LONG, next, at + 57, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(ones, 2, MPI_LONG, next, at - 8, 2, MPI_LONG, w.win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(ones, 1, MPI_LONG, next, INTPTR_MAX, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Accumulate(ones, 5, MPI_LONG, next, at, 1, column, MPI_SUM, w.win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Fetch_and_op(ones, got, MPI_LONG, next, at + 64, MPI_SUM, w.win));
    FAILS(MPI_ERR_TRUNCATE, MPI_Put(ones, 3, MPI_LONG, next, at, 2, MPI_LONG, w.win));
    FAILS(MPI_ERR_TRUNCATE, MPI_Get(got, 2, MPI_LONG, next, at, 3, MPI_LONG, w.win));
    FAILS(MPI_ERR_RANK, MPI_Put(ones, 1, MPI_LONG, ranks, at, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_COUNT, MPI_Put(ones, -1, MPI_LONG, next, at, -1, MPI_LONG, w.win));
    FAILS(MPI_ERR_TYPE, MPI_Put(ones, 1, MPI_DATATYPE_NULL, next, at, 1, MPI_LONG, w.win));
    FAILS(MPI_ERR_TYPE, MPI_Accumulate(ones, 1, MPI_LONG, next, at, 1, MPI_DOUBLE, MPI_SUM, w.win));
    FAILS(MPI_ERR_OP, MPI_Accumulate(ones, 1, MPI_DOUBLE, next, at, 1, MPI_DOUBLE, MPI_BOR, w.win));
    FAILS(MPI_ERR_OP, MPI_Accumulate(ones, 1, MPI_LONG, next, at, 1, MPI_LONG, MPI_OP_NULL, w.win));
    FAILS(is_dynamic(kind) ? MPI_ERR_RMA_ATTACH : MPI_ERR_RMA_FLAVOR, MPI_Win_attach(w.win, (char *)w.memory + 8, 8));
    FAILS(is_dynamic(kind) ? MPI_ERR_RMA_ATTACH : MPI_ERR_RMA_FLAVOR, MPI_Win_detach(w.win, got));
    CHECK(MPI_Put(ones, 0, MPI_LONG, next, at + 64, 0, MPI_LONG, w.win) == MPI_SUCCESS);
    CHECK(MPI_Win_unlock(next, w.win) == MPI_SUCCESS);
    MPI_Barrier(comm);
    CHECK(!memcmp(w.memory, zeros, 64));
    MPI_Type_free(&column), close_window(w);
}

static void one_bad_argument_fails_every_rank(void) {
    MPI_Win win;
    void *base;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_allocate(me ? 8 : -1, 1, MPI_INFO_NULL, comm, &base, &win) == (me ? MPI_ERR_OTHER : MPI_ERR_SIZE));
    CHECK(MPI_Win_allocate(me ? 8 : 1l << 40, 1, MPI_INFO_NULL, comm, &base, &win) == (me ? MPI_ERR_OTHER : MPI_ERR_NO_MEM));
    CHECK(MPI_Alloc_mem(1l << 50, MPI_INFO_NULL, &base) == MPI_ERR_NO_MEM);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_ARE_FATAL);
}

static void shared_memory_is_adjacent(void) {
    int *mine, *theirs, *first = NULL, unit, count = 0;
    MPI_Aint size;
    MPI_Win win;
    MPI_Win_allocate_shared(me * sizeof(int), sizeof(int), MPI_INFO_NULL, comm, &mine, &win);
    for (int i = 0; i < me; i++) mine[i] = me;
    MPI_Win_fence(0, win);
    if (ranks > 1) MPI_Win_shared_query(win, MPI_PROC_NULL, &size, &unit, &first);
    for (int rank = 1; rank < ranks; count += rank++) {
        MPI_Win_shared_query(win, rank, &size, &unit, &theirs);
        CHECK(theirs == first + count && size == rank * 4 && unit == 4 && theirs[rank - 1] == rank && (rank != me || theirs == mine));
    }
    MPI_Win_free(&win);
}

/* Bit `rank` of `givers` says whether that rank gives memory. */
static void an_empty_share_has_its_place(int givers, MPI_Aint bytes) {
    char *mine, *theirs, *expected = NULL, *first = NULL;
    int unit;
    MPI_Aint size;
    MPI_Win win;
    MPI_Win_allocate_shared(givers >> me & 1 ? bytes : 0, 1, MPI_INFO_NULL, comm, &mine, &win);
    CHECK(mine && attribute(win, MPI_WIN_BASE) == mine);
    for (int rank = 0; rank < ranks; rank++) {
        MPI_Win_shared_query(win, rank, &size, &unit, &theirs);
        CHECK(size == (givers >> rank & 1 ? bytes : 0) && (rank == 0 || theirs == expected) && (rank != me || theirs == mine));
        expected = theirs + size;
        if (size && !first) first = theirs;
    }
    MPI_Win_shared_query(win, MPI_PROC_NULL, &size, &unit, &theirs);
    CHECK(first ? theirs == first && size == bytes : size == 0);
    MPI_Win_free(&win);
}

static void any_flavour_may_be_queried(int kind) {
    window w = open_window(kind, 8);
    const int is_mapped = !is_dynamic(kind) && (next == me || kind != CREATE);
    long *theirs;
    int unit;
    MPI_Aint size;
    *(long *)w.memory = me + 1;
    MPI_Win_fence(0, w.win);
    MPI_Win_shared_query(w.win, next, &size, &unit, &theirs);
    CHECK(size == 0 ? !is_mapped || has_nodes() : is_mapped && size == 8 && *theirs == next + 1);
    close_window(w);
}

static void many_regions(void) {
    enum { REGIONS = 100000 };
    static long words[2 * REGIONS];
    const long three[3] = {1, 2, 3};
    MPI_Aint own, start;
    MPI_Datatype three_regions;
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &win), catch_errors(win);
    for (int i = REGIONS; i-- > 0;) CHECK(!MPI_Win_attach(win, words + 2 * i, 8));
    MPI_Get_address(words, &own);
    MPI_Sendrecv(&own, 1, MPI_AINT, previous, 0, &start, 1, MPI_AINT, next, 0, comm, MPI_STATUS_IGNORE);
    MPI_Type_vector(3, 1, 2, MPI_LONG, &three_regions), MPI_Type_commit(&three_regions);
    MPI_Win_lock_all(0, win);
    for (int i = 100; i < REGIONS; i += 997) MPI_Put(three, 1, MPI_LONG, next, start + 16 * i, 1, MPI_LONG, win);
    CHECK(!MPI_Accumulate(three, 3, MPI_LONG, next, start, 1, three_regions, MPI_SUM, win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(three, 3, MPI_LONG, next, start, 3, MPI_LONG, win));
    MPI_Win_flush_all(win), MPI_Barrier(comm), MPI_Win_sync(win);
    for (int i = 0; i < 2 * REGIONS; i++) CHECK(words[i] == (i % 2 ? 0 : i < 6 ? i / 2 + 1 : i / 2 % 997 == 100));

    /* The same address, with another length; and then not at all. */
    for (int i = 0; i < REGIONS; i++) CHECK(!MPI_Win_detach(win, words + 2 * i));
    MPI_Win_attach(win, words, 24), MPI_Barrier(comm);
    CHECK(!MPI_Put(three, 3, MPI_LONG, next, start, 3, MPI_LONG, win) && !MPI_Win_flush_all(win));
    MPI_Barrier(comm), MPI_Win_detach(win, words), MPI_Barrier(comm);
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(three + 2, 1, MPI_LONG, next, start, 1, MPI_LONG, win) | MPI_Win_flush_all(win));
    MPI_Win_unlock_all(win), MPI_Win_free(&win), MPI_Type_free(&three_regions);
    CHECK(words[0] == 1 && words[1] == 2);
}

/* An origin on another node remembers a region that has since become two, and then a short one. */
static void regions_change_under_a_peer(void) {
    enum { WORDS = 16384 };
    static long words[WORDS], ones[WORDS];
    MPI_Aint own, start;
    MPI_Datatype two;
    MPI_Win win;
    for (int i = 0; i < WORDS; i++) ones[i] = 1;
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &win), catch_errors(win), MPI_Win_attach(win, words, sizeof words);
    MPI_Get_address(words, &own), MPI_Sendrecv(&own, 1, MPI_AINT, previous, 0, &start, 1, MPI_AINT, next, 0, comm, MPI_STATUS_IGNORE);
    MPI_Type_vector(2, 1, 9, MPI_LONG, &two), MPI_Type_commit(&two);
    MPI_Win_fence(0, win), MPI_Put(ones, 1, MPI_LONG, next, start + 8, 1, MPI_LONG, win), MPI_Win_fence(0, win);
    MPI_Win_detach(win, words), MPI_Win_attach(win, words, 16), MPI_Win_attach(win, words + 9, 40000), MPI_Barrier(comm);
    CHECK(!MPI_Put(ones, 2, MPI_LONG, next, start, 1, two, win) && !MPI_Win_fence(0, win) && words[0] == 1 && words[9] == 1);
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(ones, 8192, MPI_LONG, next, start + 80, 8192, MPI_LONG, win));
    MPI_Win_free(&win), MPI_Type_free(&two);
    CHECK(words[10] == 0);
}

static void a_forked_child_has_its_own_blocks(void) {
    int *word, status;
    MPI_Alloc_mem(sizeof *word, MPI_INFO_NULL, &word), *word = 1;
    if (fork() == 0) _exit(++*word);
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 2 && *word == 1);
    MPI_Free_mem(word);
}

/* A GPU's memory looks like this to the CPU. */
static void unreadable_memory_is_left_to_the_host(void) {
    void *memory = mmap(NULL, 4096, me == 0 ? PROT_NONE : PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Win win;
    MPI_Win_create(memory, 4096, 1, MPI_INFO_NULL, comm, &win);
    CHECK(!is_ours(win) && attribute(win, MPI_WIN_BASE) == memory);
    /* A program may find the forms with large counts here, though its host has none. */
    int (*put)(const void *, MPI_Count, MPI_Datatype, int, MPI_Aint, MPI_Count, MPI_Datatype, MPI_Win) = dlsym(RTLD_DEFAULT, "MPI_Put_c");
    MPI_Win_fence(0, win);
    CHECK(me != 0 || !put(&ranks, 1, MPI_INT, 1, 0, 1, MPI_INT, win));
    MPI_Win_fence(0, win), MPI_Win_free(&win);
    CHECK(me != 1 || *(int *)memory == ranks);
}

/* Libraries free their windows from such a callback. */
static int free_at_finalize(MPI_Comm self, int key, void *w, void *state) {
    (void)self, (void)key, (void)state;
    close_window(*(window *)w);
    return MPI_SUCCESS;
}

/* With an argument, the host may be unable to make a window of its own. */
int main(int argc, char **argv) {
    (void)argv;
    int key;
    start();
    EACH_KIND(kind) it_describes_itself(kind), mistakes_write_nothing(kind), any_flavour_may_be_queried(kind);
    hints_are_kept(), one_bad_argument_fails_every_rank(), many_regions(), regions_change_under_a_peer(), a_forked_child_has_its_own_blocks();
    if (!has_nodes()) shared_memory_is_adjacent();
    for (int givers = 0; givers < 8 && !has_nodes(); givers++) an_empty_share_has_its_place(givers, 24), an_empty_share_has_its_place(givers, 2 << 20);
    if (ranks > 1 && !has_nodes() && argc == 1) unreadable_memory_is_left_to_the_host();
    window last = open_window(CREATE, 8);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_at_finalize, &key, NULL), MPI_Comm_set_attr(MPI_COMM_SELF, key, &last);
    open_window(ALLOCATE, 8); /* It is never freed. */
    return finish();
}
