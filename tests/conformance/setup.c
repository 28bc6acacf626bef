/* Nested init, init after finalize, and the queries. */
#include "check.h"
#include <shmemx.h>

static long word;
static shmem_team_t in_an_initializer = SHMEM_TEAM_WORLD;

static int is_initialized(void) {
    int answer = -1;
    shmem_query_initialized(&answer);
    return answer;
}

int main(void) {
    char name[SHMEM_MAX_NAME_LEN];
    int major, minor, level;
    shmem_info_get_name(name), shmem_info_get_version(&major, &minor);
    CHECK(!strcmp(name, SHMEM_VENDOR_STRING) && major == 1 && minor == _SHMEM_MINOR_VERSION && minor == 6);

    for (int life = 0; life < 8; life++) {
        CHECK(!is_initialized());
        start_with(life % 4);
        shmem_query_thread(&level);
        CHECK(is_initialized() && level == life % 4 && _my_pe() == me && _num_pes() == pes);
        CHECK(shmem_pe_accessible(pes - 1) && !shmem_pe_accessible(pes) && !shmem_pe_accessible(-1));

        /* Finalize must free all of these, or a later init would run out. */
        static long *first_block;
        long *block = shmem_calloc(1000, sizeof *block);
        CHECK(block == (life ? first_block : (first_block = block)) && block[999] == 0);
        shmem_team_t team;
        shmem_ctx_t ctx;
        for (int i = 0; i < 200; i++) CHECK(!shmem_team_split_strided(in_an_initializer, 0, 1, pes, NULL, 0, &team));
        for (int i = 0; i < 3000; i++) CHECK(!shmem_team_create_ctx(team, 0, &ctx));

        shmem_init();
        shmem_long_p(block + 999, 5, next);
        shmem_finalize();
        CHECK(is_initialized() && block[999] == 5 && !shmem_team_sync(team));
        shmem_pcontrol(2, "ignored", 1.5), shmem_udcflush();

        double before = shmemx_wtime();
        shmem_ctx_long_atomic_inc(ctx, &word, next);
        shmem_finalize();
        CHECK(word >= life + 1 && shmem_my_pe() == me && shmemx_wtime() > before);
    }
    start();
    CHECK(word == 8);
    return finish();
}
