// Calls a library's functions for another process, whose memory it borrows a page at a time.
// arm.py is that process, and describes the messages.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MAX_PAGES = 1 << 18, WORDS = 8 };
enum { NEEDS_PAGE, CHANGED_PAGE, RETURNED };

static char *pages[MAX_PAGES], *originals;
static int count;

static void receive(void *to, size_t size) {
    for (ssize_t got; size; size -= got, to = (char *)to + got)
        if ((got = read(0, to, size)) <= 0) _exit(0);
}

static void send(int64_t kind, int64_t value) { write(1, (int64_t[]){kind, value}, 16); }

static void borrow(int signal, siginfo_t *fault, void *context) {
    char *page = (char *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (count == MAX_PAGES || mmap(page, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != page) abort();
    send(NEEDS_PAGE, (int64_t)page);
    receive(page, PAGE);
    memcpy(originals + (size_t)count * PAGE, page, PAGE);
    pages[count++] = page;
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    originals = malloc((size_t)MAX_PAGES * PAGE);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, 0);
    for (;;) {
        struct { char name[32]; int64_t words[WORDS]; double real; } call;
        receive(&call, sizeof call);
        // Integers and floats go in registers of their own, so one type fits every function.
        typedef int64_t I;
        I (*function)(I, I, I, I, I, I, I, I, double) = dlsym(library, call.name);
        const I *w = call.words;
        const I result = function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], call.real);
        for (; count; munmap(pages[count], PAGE)) {
            count--;
            if (!memcmp(pages[count], originals + (size_t)count * PAGE, PAGE)) continue;
            send(CHANGED_PAGE, (int64_t)pages[count]);
            write(1, pages[count], PAGE);
        }
        send(RETURNED, result);
    }
}
