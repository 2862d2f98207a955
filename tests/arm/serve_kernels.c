/* Runs the kernels for emulation.py, on memory that both map at the same address.
 *
 * Usage: serve_kernels INSTRUCTION_SET THREADS DESCRIPTOR ADDRESS BYTES
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "kernels.h"

/* Arm passes integers and floats in separate registers, so this calls any of the kernels. */
typedef int (*Kernel)(Pool *, long, long, long, long, long, long, long, float);

int main(int argc, char **argv) {
    const char *kernels = (const char *)find_kernels(argv[1]);
    Pool *pool = pool_create(atoi(argv[2]));
    void *address = (void *)atol(argv[4]);
    int access = PROT_READ | PROT_WRITE;
    if (mmap(address, atol(argv[5]), access, MAP_SHARED, atoi(argv[3]), 0) != address) return 1;

    struct {
        long offset, words[7];
        double number;
    } call;
    while (fread(&call, sizeof call, 1, stdin)) {
        Kernel kernel = *(const Kernel *)(kernels + call.offset);
        const long *w = call.words;
        pool_wake(pool);
        int status = kernel(pool, w[0], w[1], w[2], w[3], w[4], w[5], w[6], call.number);
        pool_rest(pool);
        fwrite(&status, sizeof status, 1, stdout);
        fflush(stdout);
    }
}
