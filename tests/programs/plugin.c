/* With -DPLUGIN, a shared object that uses the library. Otherwise a host that loads it, as Python does. */
#ifdef PLUGIN
#include "check.h"

int run(void) {
    start();
    int *word = shmem_calloc(1, sizeof *word);
    shmem_int_p(word, me, next);
    shmem_barrier_all();
    /* A shared object's own variables are not symmetric. */
    CHECK(*word == previous && !shmem_addr_accessible(&me, next));
    return finish();
}
#else
#include <dlfcn.h>

int main(int argc, char **argv) {
    void *plugin = dlopen(argv[argc - 1], RTLD_NOW);
    int status = ((int (*)(void))dlsym(plugin, "run"))();
    return status + dlclose(plugin);
}
#endif
