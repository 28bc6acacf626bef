/* Linked with -Wl,--wrap=main, it runs a program's main on a thread with the smallest stack there is. */
#include <limits.h>
#include <pthread.h>
#include <stdint.h>

int __real_main(int argc, char **argv);

static int count;

static void *run(void *arguments) { return (void *)(intptr_t)__real_main(count, arguments); }

int __wrap_main(int argc, char **argv) {
    pthread_attr_t attributes;
    pthread_t thread;
    void *status;
    count = argc;
    if (pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN) ||
        pthread_create(&thread, &attributes, run, argv) || pthread_join(thread, &status))
        return 99;
    return (int)(intptr_t)status;
}
